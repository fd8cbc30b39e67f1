"""The CPU engine: the torch formulas, run block by block so that temporaries stay in the cache.

It runs the same jobs as `kernels/launch.py`, through the same three methods.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.job import (
    COUNT,
    CUT,
    DENOMINATOR,
    ITEMS,
    LOSS,
    MASK,
    PARAMETERS,
    WEIGHTS,
    Job,
    Operands,
    Shape,
    memory_order,
    output_strides,
)
from . import blocks, reference
from .elementary import thread
from .families import Family
from .hints import HostHint, same
from .terms import Terms, sum_to, total


def is_one_block(shape: Shape, dtype: torch.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize <= blocks.BLOCK_BYTES


class Sweep:
    """A job, for CPU operands with given strides."""

    def __init__(self, family: Family, job: Job, operands: Operands, careful: bool = False) -> None:
        """A `careful` sweep divides each term of its loss before it adds them, and does both in float64."""
        self.job, self.terms = job, Terms(family, job, careful)
        weighted = job.extents[WEIGHTS] is not None
        sums_loss = job.outputs[0].quantity == LOSS and job.outputs[0].summed
        # Sums of float32 terms are safe, but not their products with weights.
        self.checks_range = sums_loss and not careful and (weighted or job.dtype == torch.float64)
        terms = math.prod(job.shape) // math.prod(job.outputs[0].extent)
        self.least_sum = terms * torch.finfo(job.dtype).tiny if weighted else 0.0
        self.order = memory_order(job, operands)
        self.is_whole = is_one_block(job.shape, job.dtype) and not job.sparse
        tensors = [(slot, extent) for slot, extent in enumerate(job.extents) if extent is not None and slot != CUT]
        # Single values are read into numbers, which torch's CPU kernels handle fastest.
        self.single = [slot for slot, extent in tensors if DENOMINATOR <= slot < ITEMS and math.prod(extent) == 1]
        self.tensors = [(slot, extent) for slot, extent in tensors if slot not in self.single]
        self.reshaped = [(slot, extent) for slot, extent in self.tensors if operands[slot].shape != extent]
        # A sum of weights may lie beyond float32's range.
        self.as_given = (MASK, DENOMINATOR) if job.counts_weights else (MASK,)
        self.converted = [s for s, _ in self.tensors if s not in self.as_given and operands[s].dtype != job.dtype]
        self.layouts = [(o.shape, output_strides(job, operands, o), o.dtype) for o in job.outputs]
        self.every = range(len(job.outputs))
        self.summed = [i for i in self.every if job.outputs[i].summed]
        self.elementwise = [i for i in self.every if not job.outputs[i].summed]
        self.is_total = [output.is_total for output in job.outputs]
        self.count = self.terms.quantities.index(COUNT) if COUNT in self.terms.quantities else None
        if math.prod(job.shape) > blocks.BLOCK_BYTES // 32:
            blocks.keep_temporaries_mapped()

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self._run(operands, self.every, 1.0)

    def forward(self, operands: Operands, hint: HostHint) -> tuple[list[Any], float]:
        expected = hint.expected
        return self._run(operands, self.every if expected == expected else self.summed, expected), expected

    def backward(
        self, operands: Operands, upstream: Tensor, early: tuple[list[Tensor], float, HostHint] | None
    ) -> list[Tensor]:
        actual = upstream.item()
        if early is not None:
            gradients, expected, hint = early
            hit = same(expected, actual)
            hint.observe(actual, not hit and expected == expected)
            if hit:
                return gradients
            gradients.clear()
        outputs = self._run(operands, self.elementwise, actual)
        return [outputs[i] for i in self.elementwise]

    def _run(self, operands: Operands, wanted: Sequence[int], predicted: float) -> list[Any]:
        job, values = self.job, list(operands)
        for slot in self.single:
            values[slot] = self._number(slot, values[slot])
        for slot, extent in self.reshaped:
            values[slot] = values[slot].view(extent)
        if values[CUT] is not None:
            values[CUT] = reference.read_cut(values[CUT].tolist())

        results: list[Any] = [None] * len(job.outputs)
        views = results.copy()
        for i in wanted:
            output = job.outputs[i]
            if not output.summed:
                results[i] = view = blocks.allocate(*self.layouts[i])
                views[i] = view if output.shape == output.extent else view.view(output.extent)
        thread.in_block = True
        try:
            if self.is_whole:
                terms = self._evaluate(values, wanted, predicted, views)
                for i in wanted:
                    if results[i] is None:
                        results[i] = self._sum(i, terms[i])
            else:
                self._run_blocks(values, wanted, predicted, views, results)
        finally:
            thread.in_block = False
        if wanted is not self.elementwise:
            denominator = values[DENOMINATOR] if self.count is None else results[self.count]
            lost = self.checks_range and self._left_range(results[0], denominator)
            self._finish(results, denominator)
            if lost:
                results[0] = self._careful_loss(operands, 1.0 if denominator is None else denominator)
        return results

    def _left_range(self, sums: Tensor | float, denominator: Tensor | float | None) -> bool:
        """Whether a sum of the loss may have overflowed, or lost digits to underflow."""
        if not isinstance(sums, Tensor):
            return not self.least_sum <= abs(sums) < math.inf and bool(denominator != 0)
        if not math.isfinite(sums.sum().item()):
            return True
        return self.least_sum > 0 and bool(((sums.abs() < self.least_sum) & (denominator != 0)).any())

    def _careful_loss(self, operands: Operands, denominator: Tensor | float) -> Tensor:
        job, values, extents = self.job, list(operands), list(self.job.extents)
        values[DENOMINATOR] = denominator
        extents[DENOMINATOR] = tuple(denominator.shape) if isinstance(denominator, Tensor) else None
        job = job._replace(extents=tuple(extents), outputs=job.outputs[:1])
        return Sweep(self.terms.family, job, values, careful=True)(values)[0]

    def _number(self, slot: int, tensor: Tensor) -> Any:
        """A single value as a float. An invalid parameter stays a tensor, to be screened like any other."""
        if tensor.dtype != self.job.dtype and slot not in self.as_given:
            tensor = tensor.to(self.job.dtype)
        number = tensor.item()
        if slot in PARAMETERS:
            low, high = self.job.domains[slot - PARAMETERS.start]
            return number if low <= number <= high else tensor.reshape(())
        return number

    def _evaluate(self, block: list[Any], wanted: Sequence[int], predicted: float, outs: list[Any]) -> list[Any]:
        for slot in self.converted:
            if type(block[slot]) is not float:
                block[slot] = block[slot].to(self.job.dtype)
        return self.terms(block, wanted, predicted, outs)

    def _run_blocks(
        self, values: list[Any], wanted: Sequence[int], predicted: float, views: list[Any], results: list[Any]
    ) -> None:
        job, room = self.job, blocks.BLOCK_BYTES // self.job.dtype.itemsize
        for i in wanted:
            output = job.outputs[i]
            if output.summed:
                results[i] = 0.0 if self.is_total[i] else torch.zeros(output.extent, dtype=torch.float64, device="cpu")
            elif job.sparse:
                views[i].zero_()
        if job.sparse:
            rows = reference.shares(values[ITEMS], *values[CUT]).flatten().nonzero().squeeze(1)
            indices = blocks.split_rows(rows, job.shape, self.order, room)
        else:
            indices = blocks.split(job.shape, self.order, room)

        for index in indices:
            block = values.copy()
            for slot, extent in self.tensors:
                block[slot] = values[slot][index if extent == job.shape else blocks.narrowed(index, extent)]
                if slot in PARAMETERS and block[slot].numel() == 1:
                    block[slot] = self._number(slot, block[slot])
            outs = [None if view is None or job.sparse else view[index] for view in views]
            terms = self._evaluate(block, wanted, predicted, outs)
            for i in wanted:
                if self.is_total[i]:
                    results[i] += self._sum(i, terms[i])
                elif views[i] is None:
                    results[i][blocks.narrowed(index, job.outputs[i].extent)] += self._sum(i, terms[i])
                elif job.sparse:
                    views[i][index] = terms[i].to(views[i].dtype)
            del terms

    def _sum(self, i: int, terms: Tensor) -> Any:
        if self.is_total[i]:
            return total(terms)
        sums = sum_to(terms, self.job.outputs[i].extent)
        return sums if math.isfinite(sums.sum().item()) else sum_to(terms.double(), self.job.outputs[i].extent)

    def _mean(self, sums: Any, denominator: Tensor | float) -> Any:
        if self.terms.careful:
            # It has divided already, perhaps by 0.
            return torch.where(denominator == 0, 0, sums) if isinstance(denominator, Tensor) else sums
        if self.job.divisor != 1:
            sums = sums / self.job.divisor
        if isinstance(denominator, Tensor):
            return reference.divide(sums, denominator)
        return sums / denominator if denominator else torch.zeros_like(sums) if isinstance(sums, Tensor) else 0.0

    def _finish(self, results: list[Any], denominator: Any) -> None:
        """Divide the loss by its denominator, and give each sum its shape and dtype."""
        for i in self.summed:
            result, (shape, _, dtype) = results[i], self.layouts[i]
            if denominator is not None and self.terms.quantities[i] == LOSS:
                result = self._mean(result, denominator)
            if not self.is_total[i]:
                results[i] = blocks.allocate(*self.layouts[i]).copy_(
                    result.expand(self.job.outputs[i].extent).view(shape)
                )
            elif not shape and abs(result) <= torch.finfo(dtype).max:
                results[i] = torch.scalar_tensor(result, dtype=dtype, device="cpu")
            else:
                # By way of float64, because torch refuses to round a number up to infinity.
                results[i] = torch.full(shape, result, dtype=torch.float64, device="cpu").to(dtype)
