"""The CPU engine's arithmetic on one block: what `kernels/sweep.py` does on one tile."""

import math
from collections.abc import Sequence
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
    Shape,
)
from . import reference
from .elementary import as_tensor, indicator
from .families import IDENTITY, UNIT, Family
from .operators import OPERATORS

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_LARGEST = torch.finfo(torch.float32).max


def _gate(x: Tensor, flags: Tensor) -> Tensor:
    """`x` where the integer `flags` is 1 and 0 elsewhere, whatever it holds. It is 15 times faster than `where`."""
    return (x.view(flags.dtype) * flags).view(x.dtype)


def _dense(x: Tensor) -> Tensor:
    """torch sums accurately along one stride. Across gaps or broadcast axes it adds one term after another."""
    return x if x.is_contiguous() else x.clone()


class Terms:
    """Evaluates a job's outputs on a block, whose operands are in the arithmetic dtype or are numbers."""

    def __init__(self, family: Family, job: Job, careful: bool) -> None:
        self.family, self.job, self.careful = family, job, careful
        self.bits = _BITS[job.dtype]
        self.quantities = [output.quantity for output in job.outputs]
        self.parameters = slice(PARAMETERS.start, PARAMETERS.start + len(job.domains))
        self.screens = any(extent is not None for extent in job.extents[self.parameters])
        self.differentiates = min(self.quantities) < LOSS
        self.predicts = [job.predicts and not output.summed for output in job.outputs]
        # With no denominator of its own, a job that has a count and gradients is one block, and divides by that count.
        self.counts_first = COUNT in self.quantities and job.extents[DENOMINATOR] is None and self.differentiates
        bare = job.extents[PRED] == job.extents[TARGET] and not any(job.extents[i] is not None for i in (MASK, WEIGHTS))
        simple = all(o.quantity == LOSS or (o.quantity == PRED and o.dtype == job.dtype) for o in job.outputs)
        self.operator = (
            OPERATORS.get(job.formula) if bare and simple and job.extents[ITEMS] is None and not careful else None
        )

    def __call__(self, block: list[Any], wanted: Sequence[int], predicted: float, outs: list[Any]) -> list[Any]:
        """Write each wanted output to its entry of `outs`, or else put a tensor of the block's shape there."""
        y_pred, target, _, _, denominator = block[: PARAMETERS.start]
        parameters = block[self.parameters]
        operator = self.operator
        if operator is None or not operator.accepts(parameters) or isinstance(denominator, Tensor) or denominator == 0:
            return self._from_formula(block, wanted, predicted, outs)
        for i in wanted:
            if self.quantities[i] == LOSS:
                loss = operator.loss(y_pred, target, parameters)
                outs[i] = loss if outs[i] is None else outs[i].copy_(loss)
            else:
                gain = predicted if block[UPSTREAM] is None else block[UPSTREAM]
                gain = _in_range(y_pred, gain / (denominator or 1))
                operator.gradient(y_pred, target, parameters, as_tensor(y_pred, gain), outs[i])
        return outs

    def _flags(self, x: Tensor) -> Tensor:
        """1 where `x` is not 0, for `_gate`. A bool's byte need not be 1: PIL's images store 255."""
        return (x.view(torch.uint8).clamp(max=1) if x.dtype == torch.bool else indicator(torch.ne, x, 0)).to(self.bits)

    def _from_formula(self, block: list[Any], wanted: Sequence[int], predicted: float, outs: list[Any]) -> list[Any]:
        job = self.job
        y_pred, r, mask, weights, denominator = block[: PARAMETERS.start]
        unmasked: Any = None if mask is None else self._flags(mask)
        # `weight` is mask · weights, or None for 1.
        weight: Any = weights
        if mask is not None:
            weight = unmasked.to(job.dtype) if weights is None else _gate(weights, unmasked)
        if r is None:
            outs[0] = self._over(weight, denominator) if self.careful else _dense(weight)
            return outs
        if y_pred is not None:
            r = r - y_pred
        parameters = block[self.parameters]
        if self.screens:
            r, parameters = self.family.screen(r, parameters)
        if COUNT in self.quantities:
            count = weight if job.counts_weights or weights is None else unmasked.to(job.dtype)
            outs[self.quantities.index(COUNT)] = count = _dense(count if count.shape == r.shape else count.expand_as(r))
            if self.counts_first:
                denominator = total(count)

        # With tiny or huge weights, upstream / denominator can leave the range where weight / denominator cannot.
        extreme = weights is not None and self.differentiates and _is_extreme(denominator, job.divisor)
        portion = self._over(weight, denominator).to(job.dtype) if extreme else weight
        factor, live = self._factor(block, r, denominator, not extreme and self.differentiates)
        kept = unmasked if weights is None else self._flags(weight)
        if live is not None:
            kept = live if kept is None else kept * live
        if WEIGHTS in self.quantities:
            live = unmasked if live is None else live if unmasked is None else live * unmasked
            return self._of_weights(block, r, parameters, factor, live, kept, denominator if extreme else None, outs)
        # A dropped element is evaluated at 0, where every formula is finite, and then multiplied by 0.
        if kept is not None and self.family is not UNIT:
            r = _gate(r, kept)
        curve = self.family.formula(r, *parameters)

        for i in wanted:
            quantity = self.quantities[i]
            if quantity == LOSS:
                term, gain = curve[0](), weight
                if self.careful:
                    gain = self._over(as_tensor(r, 1.0) if weight is None else weight, denominator)
                    term = term.double()
                elif job.ranked:
                    # 1 - 1/mask is 0 or -inf.
                    term, gain = term * weight + (1 - unmasked.to(job.dtype).reciprocal()), None
            elif quantity == COUNT:
                continue
            else:
                sign = (predicted if self.predicts[i] else 1.0) * (-1 if quantity == PRED else 1)
                gain = factor if sign == 1 else _in_range(r, factor * sign)
                bounded = type(gain) is float and math.isfinite(gain) and live is None
                gain = gain if weight is None else portion * gain
                if kept is not None and not bounded and isinstance(gain, Tensor):
                    gain = _gate(gain, kept)
                term = curve[1 if quantity <= TARGET else 2 + quantity - PARAMETERS.start]()
                if not term.dim():
                    term = term.expand_as(r)
            if gain is not None:
                outs[i] = torch.mul(term, gain, out=outs[i])
            else:
                outs[i] = term if outs[i] is None else outs[i].copy_(term)
        return outs

    def _over(self, x: Tensor, denominator: Tensor | float) -> Tensor:
        """`x` over a denominator of any size, in float64."""
        return x.double() / denominator / self.job.divisor

    def _factor(self, block: list[Any], r: Tensor, denominator: Any, divides: bool) -> tuple[Any, Any]:
        """What multiplies every gradient, and flags for the elements that have one, or None for all."""
        factor = 1.0 if block[UPSTREAM] is None else block[UPSTREAM]
        live = None
        if isinstance(denominator, Tensor) or denominator == 0:
            denominator = as_tensor(r, denominator)
            live = self._flags(denominator)
            if divides:
                factor = factor / (denominator * self.job.divisor).to(r.dtype)
        elif denominator is not None and divides:
            factor = _in_range(r, factor / (denominator * self.job.divisor))
        if block[ITEMS] is None:
            return factor, live
        threshold, above, at = block[CUT]
        if self.family is IDENTITY and abs(factor) <= _LARGEST:
            # Here ψ is 1, so a share of 0 needs no gate.
            return reference.shares(block[ITEMS], threshold, above * factor, at * factor), live
        share = reference.shares(block[ITEMS], threshold, above, at)
        return share * factor, self._flags(share) if live is None else self._flags(share) * live

    def _of_weights(
        self,
        block: list[Any],
        r: Tensor,
        parameters: list[Any],
        factor: Any,
        live: Any,
        kept: Tensor,
        denominator: Any,
        outs: list[Any],
    ) -> list[Any]:
        rho = self.family.formula(r, *parameters)[0]()
        counted = (kept != 0) | (rho.isfinite() if live is None else rho.isfinite() & (live != 0))
        excess = rho if block[CENTER] is None else rho - block[CENTER]
        term = torch.where(counted, (excess if denominator is None else self._over(excess, denominator)) * factor, 0)
        return [term if outs[0] is None else outs[0].copy_(term)]


def _is_extreme(denominator: Tensor | float | None, divisor: float) -> bool:
    if isinstance(denominator, Tensor):
        return any(_is_extreme(x.item(), divisor) for x in (denominator.abs() + (denominator == 0)).aminmax())
    return denominator is not None and denominator != 0 and not 1e-10 < abs(denominator * divisor) < 1e15


def _in_range(like: Tensor, x: Any) -> Any:
    """A number too large for the dtype of `like` as the infinity that it would round to."""
    return x * math.inf if type(x) is float and abs(x) > _LARGEST and like.dtype == torch.float32 else x


def total(terms: Tensor) -> float:
    """The sum of a block. Finite terms can overflow a float32 sum, so that case is summed again in float64."""
    result = terms.sum().item()
    return result if math.isfinite(result) else terms.sum(dtype=torch.float64).item()


def sum_to(terms: Tensor, extent: Shape) -> Tensor:
    """Sum over the axes where `extent` is 1. One axis at a time is what keeps torch's sums accurate."""
    axes = [axis for axis, size in enumerate(terms.shape) if extent[axis] == 1 and size > 1]
    for axis in sorted(axes, key=terms.size, reverse=True):
        terms = terms.sum(axis, keepdim=True)
    return terms
