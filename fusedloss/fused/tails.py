"""The plan and the autograd function for a loss whose items are ranked."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core import probes
from ..families import IDENTITY
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..problem.jobs import Job, Operands, Output
from .autograd import Context, Gradients, differentiate, restore, save
from .plans import Groups, Plan

# From the items and their count to each row's value and cut. `fusedloss.selection` describes these.
Select = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class TailPlan(Plan):
    """Forward yields the items and selects from them, and backward compares the very same ones."""

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        problem = self.problem
        # The shape of the counts, of the values, and of the cut but for its last axis.
        self._rows = problem.row_extent if problem.row_axes else ()
        if problem.axes is not None:
            self._forward = self._job([outputs[0]._replace(shape=problem.result_extent), *outputs[1:]])
            return
        items = outputs[0]._replace(quantity="items")
        count = [] if inputs.mask is None else [Output("count", self._rows, problem.row_extent, torch.float64, True)]
        if problem.window != "median":
            self._forward = self._job([items, *count])
            return
        # The scale falls back on each row's mean.
        self._forward = self._job([Output("loss", self._rows, problem.row_extent, problem.dtype, True), *count, items])
        self._denominator = None if count else float(problem.row_length)

    def _job(self, outputs: Sequence[Output], predicts: bool = False, sparse: bool = False) -> Job:
        trims = self.problem.window == "trim"
        # Trimming keeps most samples, so picking those out would cost more than it saves.
        job = super()._job(outputs, predicts, sparse and not trims)
        return replace(job, two_sided=trims, row_axes=self.problem.row_axes)

    def rows(self, operands: Operands) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The items and counts that a selection takes, and for a median the means. `operands` gets the items."""
        problem, items, count, mean = self.problem, operands.variable("target"), None, None
        if problem.family is not IDENTITY or operands.mask is not None or not _lies_in_rows(items, problem.row_axes):
            results = self.sweep(self._forward, operands).run(operands)[0]
            count = results.get("count")
            if problem.axes is None:
                items, mean = results["items"], results.get("loss")
            elif count is None:
                items = results["loss"]
            else:
                # That count is each sample's own. The selection wants to know how many samples have any.
                operands.denominator, valid = count, count != 0
                items, count = torch.where(valid, results["loss"], -torch.inf), valid.sum(dtype=torch.float64)
        operands.items = items
        in_memory_order = items.detach().as_strided((items.numel(),), (1,))
        return in_memory_order.view(*self._rows, -1) if self._rows else in_memory_order, count, mean

    def select(self, operands: Operands, select: Select) -> Tensor:
        """Each row's value. `operands` gets the items and their cut."""
        items, count, _ = self.rows(operands)
        value, operands.cut = select(items, count)
        return value


def _lies_in_rows(tensor: Tensor, row_axes: tuple[int, ...]) -> bool:
    """Whether the rows follow each other in memory with no gap. Within a row the elements may be in any order."""
    if not row_axes and tensor.is_contiguous():
        return True
    return tensor.permute([*row_axes, *(axis for axis in tensor.dim_order() if axis not in row_axes)]).is_contiguous()


class Tail(torch.autograd.Function):
    """The mean or sum of the items that a selection keeps."""

    @staticmethod
    def forward(ctx: Context, plan: TailPlan, select: Select, operands: Operands, *variables: Tensor) -> Tensor:
        value, hooked = plan.select(operands, select), probes.has_saved_tensor_hooks()
        if hooked and operands.items is not None and operands.cut is not None:
            # The hooks are there to save memory and will not get the items, so those are kept in their smallest form.
            operands.items, operands.cut = _sides(plan.problem, operands.items, operands.cut)
        ctx.plan = plan
        save(ctx, operands, (), hooked)
        return value

    @staticmethod
    @probes.never_compiled
    def backward(ctx: Context, upstream: Tensor) -> Gradients:
        operands, sums = restore(ctx)
        if operands.items is not None and operands.items.dtype == torch.int8:
            operands.items = operands.items.to(ctx.plan.problem.result_dtype)
        return differentiate(ctx, operands, sums, upstream)


apply_tail = probes.eager_apply(Tail)


def _sides(problem: Problem, items: Tensor, cut: Tensor) -> tuple[Tensor, Tensor]:
    """A ranking in one byte for each item, from 0 below the cut's low end to 4 above its high end, and their cut."""
    items, (low, between, at_low, high, *rest) = items.to(problem.dtype), cut.unbind(-1)
    bottom, top = low.to(problem.dtype), high.to(problem.dtype)
    is_above = items > bottom
    sides = (items >= bottom).to(torch.int8).add_(is_above)
    if problem.window == "trim":
        sides.add_((items >= top) & is_above).add_(items > top)
    # Unlike an assignment, a clamp keeps a NaN.
    return sides, torch.stack([low.clamp(1, 1), between, at_low, high.clamp(3, 3), *rest], dim=-1)
