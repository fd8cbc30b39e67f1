"""The CPU engine: the torch formulas, run block by block so that temporaries stay in the cache.

It runs the same jobs as `kernels/launch.py`, through the same three methods.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.job import (
    CENTER,
    COUNT,
    CUT,
    DENOMINATOR,
    ITEMS,
    LOSS,
    MASK,
    PARAMETERS,
    PRED,
    TARGET,
    UPSTREAM,
    WEIGHTS,
    Job,
    Operands,
    memory_order,
    output_strides,
)
from . import blocks, reference
from .elementary import Value, as_tensor, indicator
from .families import Family
from .hints import HostHint, same

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _nonzero(x: Tensor, bits: torch.dtype) -> Tensor:
    """1 where `x` is not 0, as an integer for `_gate`."""
    return (x.view(torch.uint8) if x.dtype == torch.bool else indicator(torch.ne, x, 0)).to(bits)


def _gate(x: Tensor, flags: Tensor) -> Tensor:
    """`x` where `flags` is 1 and exactly 0 elsewhere, whatever it holds. It is 15 times faster than `torch.where`."""
    return (x.view(flags.dtype) * flags).view(x.dtype)


class Sweep:
    """A job, for CPU operands with given strides."""

    def __init__(self, family: Family, job: Job, operands: Operands) -> None:
        self.family, self.job = family, job
        self.order = memory_order(job, operands)
        self.is_small = math.prod(job.shape) <= blocks.BLOCK and not job.sparse
        tensors = [(slot, extent) for slot, extent in enumerate(job.extents) if extent is not None and slot != CUT]
        # Single values are read into numbers, which torch's CPU kernels handle fastest.
        self.single = [slot for slot, extent in tensors if DENOMINATOR <= slot < ITEMS and math.prod(extent) == 1]
        self.tensors = [(slot, extent) for slot, extent in tensors if slot not in self.single]
        self.reshaped = [(slot, extent) for slot, extent in self.tensors if operands[slot].shape != extent]
        self.converted = [slot for slot, _ in self.tensors if slot != MASK and operands[slot].dtype != job.dtype]
        self.layouts = [output_strides(job, operands, output) for output in job.outputs]
        self.axes = [
            [axis for axis, size in enumerate(output.extent) if size != job.shape[axis]] for output in job.outputs
        ]
        self.every = range(len(job.outputs))
        self.summed = [i for i in self.every if job.outputs[i].summed]
        self.elementwise = [i for i in self.every if not job.outputs[i].summed]
        self.totals = [output.is_total for output in job.outputs]
        self.quantities = [output.quantity for output in job.outputs]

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

    def _run(
        self, operands: Operands, wanted: Sequence[int], predicted: float, sum_dtype: torch.dtype | None = None
    ) -> list[Any]:
        job = self.job
        values = list(operands)
        for slot in self.single:
            values[slot] = values[slot].to(job.dtype).item() if slot < UPSTREAM else values[slot].item()
            if slot in PARAMETERS:
                low, high = job.domains[slot - PARAMETERS.start]
                if not low <= values[slot] <= high:
                    values[slot] = operands[slot].to(job.dtype).reshape(())
        for slot, extent in self.reshaped:
            values[slot] = values[slot].view(extent)

        results: list[Any] = [None] * len(job.outputs)
        if self.is_small:
            for i, term, factor in self._terms(values.copy(), wanted, predicted):
                if job.outputs[i].summed:
                    results[i] = self._sum(i, term, factor, sum_dtype)
                else:
                    results[i] = self._allocate(i)
                    torch.mul(term, factor, out=self._at_rank(i, results[i]))
        else:
            self._run_blocks(values, wanted, predicted, sum_dtype, results)

        sums = [results[i] for i in self.summed if results[i] is not None]
        if sum_dtype is None and not all(math.isfinite(x if type(x) is float else x.sum().item()) for x in sums):
            # Finite terms may have overflowed their sum.
            return self._run(operands, wanted, predicted, torch.float64)
        if sums:
            self._finish(results, values[DENOMINATOR])
        return results

    def _run_blocks(
        self, values: list[Any], wanted: Sequence[int], predicted: float, sum_dtype: Any, results: list[Any]
    ) -> None:
        job = self.job
        if job.sparse:
            rows = reference.shares(values[ITEMS], values[CUT]).flatten().nonzero().squeeze(1)
            indices = list(blocks.split_rows(rows, job.shape, self.order))
        else:
            indices = list(blocks.split(job.shape, self.order))
        for i in wanted:
            output = job.outputs[i]
            if not output.summed:
                results[i] = self._allocate(i).zero_() if job.sparse else self._allocate(i)
            elif self.totals[i]:
                results[i] = 0.0
            else:
                short = math.prod(job.shape) <= 64 * math.prod(output.extent) and sum_dtype is None
                results[i] = torch.zeros(output.extent, dtype=job.dtype if short else torch.float64, device="cpu")

        for index in indices:
            block = values.copy()
            for slot, extent in self.tensors:
                block[slot] = values[slot][index if extent == job.shape else blocks.narrowed(index, extent)]
            for i, term, factor in self._terms(block, wanted, predicted):
                if self.totals[i]:
                    results[i] += self._sum(i, term, factor, sum_dtype)
                elif job.outputs[i].summed:
                    results[i][blocks.narrowed(index, job.outputs[i].extent)] += self._sum(i, term, factor, sum_dtype)
                elif job.sparse:
                    self._at_rank(i, results[i])[index] = (term * factor).to(results[i].dtype)
                else:
                    torch.mul(term, factor, out=self._at_rank(i, results[i])[index])

    def _terms(self, block: list[Any], wanted: Sequence[int], predicted: float) -> Iterator[tuple[int, Tensor, Value]]:
        """Each wanted output in one block, as a tensor of the block's shape and a factor."""
        job = self.job
        for slot in self.converted:
            block[slot] = block[slot].to(job.dtype)
        y_pred, r, mask, weight, denominator = block[: PARAMETERS.start]
        if r is None:
            shape = torch.broadcast_shapes(*(x.shape for x in (mask, weight) if x is not None))
            r = torch.zeros((), dtype=job.dtype, device="cpu").expand(shape)
        elif y_pred is not None:
            r = r - y_pred
        r, parameters = self.family.screen(r, block[PARAMETERS.start : PARAMETERS.start + len(job.domains)])

        bits = _BITS[job.dtype]
        live = unmasked = None if mask is None else _nonzero(mask, bits)
        if unmasked is not None:
            weight = unmasked.to(job.dtype) if weight is None else _gate(weight, unmasked)
        factor, live = self._factor(block, r, live)
        kept = live
        if job.extents[WEIGHTS] is not None:
            kept = _nonzero(weight, bits)
            if live is not unmasked:
                kept = kept * live
        # Dropped elements are evaluated at 0, where every formula is finite, and then multiplied by 0.
        gate = live if WEIGHTS in self.quantities else kept
        if gate is not None and job.formula != "unit":
            r = _gate(r, gate)
        curve = self.family.formula(r, *parameters)

        for i in wanted:
            quantity = self.quantities[i]
            if quantity == LOSS:
                if job.ranked:
                    yield i, (curve[0]() * weight).masked_fill_(unmasked == 0, -math.inf), 1.0
                else:
                    yield i, curve[0](), 1.0 if weight is None else weight
            elif quantity == COUNT:
                yield i, (weight if job.counts_weights else unmasked.to(job.dtype)).expand_as(r), 1.0
            elif quantity == WEIGHTS:
                rho = curve[0]()
                counted = (kept != 0) | (rho.isfinite() if live is None else rho.isfinite() & (live != 0))
                yield (
                    i,
                    torch.where(counted, (rho - (block[CENTER] if block[CENTER] is not None else 0)) * factor, 0),
                    1.0,
                )
            else:
                gain = factor * predicted if job.predicts and not job.outputs[i].summed else factor
                gain = -gain if quantity == PRED else gain
                if weight is not None:
                    finite = type(gain) is float and abs(gain) <= torch.finfo(job.dtype).max
                    gain = weight * gain if finite else _gate(weight * gain, kept)
                elif kept is not None and type(gain) is not float:
                    gain = _gate(gain, kept)
                slope = curve[1 if quantity <= TARGET else 2 + quantity - PARAMETERS.start]()
                yield i, slope if slope.dim() else slope.expand_as(r), gain

    def _factor(self, block: list[Any], r: Tensor, live: Tensor | None) -> tuple[Value, Any]:
        """What multiplies every gradient, and `live` without the elements that this rules out."""
        factor = 1.0 if block[UPSTREAM] is None else block[UPSTREAM]
        denominator, bits = block[DENOMINATOR], _BITS[self.job.dtype]
        flags = []
        if isinstance(denominator, Tensor) or denominator == 0:
            denominator = as_tensor(r, denominator)
            flags.append(_nonzero(denominator, bits))
        if denominator is not None:
            factor = factor / denominator
        if block[ITEMS] is not None:
            share = reference.shares(block[ITEMS], block[CUT])
            flags.append(_nonzero(share, bits))
            factor = share * factor
        for flag in flags:
            live = flag if live is None else live * flag
        return factor, live

    def _allocate(self, i: int) -> Tensor:
        return blocks.allocate(self.job.outputs[i].shape, self.layouts[i], self.job.outputs[i].dtype)

    def _at_rank(self, i: int, result: Tensor) -> Tensor:
        return result if result.dim() == len(self.job.shape) else result.view(self.job.outputs[i].extent)

    def _sum(self, i: int, term: Tensor, factor: Value, dtype: torch.dtype | None) -> Any:
        if type(factor) is not float or factor != 1:
            term = term * factor
        if self.totals[i]:
            return term.sum(dtype=dtype).item()
        return term.sum(self.axes[i], keepdim=True, dtype=dtype) if self.axes[i] else term.clone()

    def _finish(self, results: list[Any], denominator: Any) -> None:
        """Divide the loss by its denominator, and give each sum its shape and dtype."""
        if COUNT in self.quantities:
            denominator = results[self.quantities.index(COUNT)]
        for i in self.summed:
            output, result = self.job.outputs[i], results[i]
            if output.quantity == LOSS and isinstance(denominator, Tensor):
                result = reference.divide(result, denominator)
            elif output.quantity == LOSS and denominator is not None:
                result = result / denominator if denominator else 0.0 if self.totals[i] else torch.zeros_like(result)
            if self.totals[i]:
                results[i] = torch.tensor(result, dtype=output.dtype, device="cpu")
                if output.shape:
                    results[i] = results[i].expand(output.shape).clone()
            else:
                results[i] = self._allocate(i).copy_(result.view(output.shape))
