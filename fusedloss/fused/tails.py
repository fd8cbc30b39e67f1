"""The plan and the autograd function for the tail of a loss's items."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core import probes
from ..families import IDENTITY
from ..problem.inputs import Inputs
from ..problem.jobs import Operands, Output
from .autograd import Context, Gradients, differentiate, restore, save
from .plans import Groups, Plan

# From the items and their count to the tail's value and cut. `fusedloss.selection` describes these.
Select = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class TailPlan(Plan):
    """For CVaR. Forward yields the items and selects from them, and backward compares the very same ones."""

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        marks = inputs.mask is not None and self.problem.axes is None
        items = outputs[0]._replace(quantity="loss" if outputs[0].summed else "items", shape=self.problem.result_extent)
        count = [Output("count", (), self._ones, torch.float64, True)] if marks else outputs[1:]
        self._forward = self._job([items, *count])

    def select(self, operands: Operands, select: Select) -> Tensor:
        """The tail's value. `operands` gets the items and their cut."""
        items, count = operands.variable("target"), None
        if self.problem.family is not IDENTITY or operands.mask is not None or not _is_dense(items):
            results = self.sweep(self._forward, operands).run(operands)[0]
            items, count = results[self._forward.outputs[0].quantity], results.get("count")
            if count is not None and self.problem.axes is not None:
                # That count is each sample's own. The selection wants to know how many samples have any.
                operands.denominator, valid = count, count != 0
                items, count = torch.where(valid, items, -torch.inf), valid.sum(dtype=torch.float64)
        value, operands.cut = select(items.detach().as_strided((items.numel(),), (1,)), count)
        operands.items = items
        return value


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


class Tail(torch.autograd.Function):
    """The tail of a loss's items."""

    @staticmethod
    def forward(ctx: Context, plan: TailPlan, select: Select, operands: Operands, *variables: Tensor) -> Tensor:
        value, hooked = plan.select(operands, select), probes.has_saved_tensor_hooks()
        if hooked and operands.items is not None and operands.cut is not None:
            # The hooks are there to save memory and will not get the items, so those are kept in their smallest form.
            operands.items, operands.cut = _sides(operands.items.to(plan.problem.dtype), operands.cut)
        ctx.plan, ctx.early = plan, None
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


def _sides(items: Tensor, cut: Tensor) -> tuple[Tensor, Tensor]:
    """A ranking in one byte for each item: 0 below the threshold, 1 at it and 2 above it, and the cut for those."""
    sides = (items >= cut[0]).to(torch.int8).add_(items > cut[0])
    # Unlike an assignment, the clamp keeps a NaN.
    return sides, torch.cat([cut[:1].clamp(1, 1), cut[1:]])
