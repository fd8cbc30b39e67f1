"""The CPU engine's work on one block: what `_evaluate` in `kernels/sweep.py` does on one tile, in the same words."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..core.arithmetic import as_tensor, magnitude, scaled
from ..core.cut import Cut, read_cut, share_factors, shares
from ..core.types import Operand, Shape
from ..families import IDENTITY, ONE
from ..families.family import Curve, Operator
from ..problem.jobs import NOT_GRADIENTS, Job, Operands, Output, Quantity, Results
from . import blocks
from .arithmetic import IN_BLOCK, constant, flags, gate
from .sums import dense, is_finite, sum_to, summed_first, total
from .vectors import Residuals
from .weighing import LARGEST, Weighing, both

# Each quantity's terms, or partial sums of them. A total that has been taken already is a float.
Found = dict[Quantity, Operand]
_Operand = TypeVar("_Operand", bound=Operand | None)

_NO_REDUCTION = 0
# The quantities that are made of ρ.
_VALUES = "loss", "items"


def block_cut(cut: Tensor, job: Job) -> Cut:
    """The cut of a block's rows. That of a single row is read as numbers, which torch's CPU kernels handle fastest."""
    if cut.numel() == cut.shape[-1]:
        return read_cut((cut if cut.dim() == 1 else cut.flatten()).tolist(), job.two_sided)
    return read_cut(tuple(entry.to(job.dtype, copy=True) for entry in cut.unbind(-1)[:5]), job.two_sided)


def _gated(curve: Curve, kept: Tensor) -> Curve:
    return tuple(partial(lambda part: gate(part(), kept), part) for part in curve)


def _deliver(term: Tensor, into: Tensor | None) -> Tensor:
    return term if into is None or term is into else into.copy_(term)


def _shape_of(block: Operands, job: Job) -> Shape:
    """That of the block's losses."""
    first, *others = [tuple(x.shape) for x in (block.y_pred, block.target) if x is not None]
    shape = tuple(map(max, first, *others)) if others and others[0] != first else first
    return shape[:-1] if job.components else shape


def _suits_an_operator(job: Job, o: Operands) -> bool:
    """Whether a job asks for no more than torch's own loss and its backward can give."""
    if o.target is None or (o.y_pred is not None and o.y_pred.shape != o.target.shape):
        return False
    if o.items is not None or job.components or job.weights_dtype != job.dtype:
        return False
    known: tuple[str, ...] = NOT_GRADIENTS if o.mask is None and o.weights is None else ("loss", "count")
    if o.mask is None and job.dtype == torch.float32:
        known += ("samples", "sample_counts")
    return all(x.quantity in (*known, "target" if o.y_pred is None else "y_pred") for x in job.outputs)


class Terms:
    """Evaluates a job's outputs on a block, whose operands are in the arithmetic dtype or are numbers."""

    def __init__(self, job: Job, operands: Operands, careful: bool) -> None:
        self.job, self.careful = job, careful
        quantities = {output.quantity for output in job.outputs}
        self.counts, self.of_weights = "count" in quantities, "weights" in quantities
        self.differentiates = not (quantities.issubset(NOT_GRADIENTS) or job.leaves_slopes)
        self.samples = next((output for output in job.outputs if output.quantity == "samples"), None)
        # What ρ is multiplied by in a sample's sum, to keep that in range. A float32 sum can be widened instead.
        self.sample_unit = 2.0**-32 if job.dtype == torch.float64 else 1.0
        # Summing terms before they are multiplied pays only for many. In float64 nothing could rescue an overflow.
        is_large = math.prod(job.shape) > blocks.BLOCK_BYTES // 16
        self.sums_first = is_large and job.dtype == torch.float32 and not careful
        self.screens = any(isinstance(x, Tensor) for x in operands.parameters)
        self.operator = job.family.operator if not careful and _suits_an_operator(job, operands) else None
        fastest = next((axis for axis in reversed(job.memory_order(operands)) if job.shape[axis] > 1), None)
        has_short_rows = is_large and fastest is not None and job.shape[fastest] < blocks.SHORT_ROW
        self.short_axis = fastest if has_short_rows else None

    def __call__(self, block: Operands, outputs: Sequence[Output], predicted: float, into: Results) -> Found:
        """An output that has an entry in `into` is written there."""
        job, weighing = self.job, Weighing(self.job, block)
        if block.target is None:
            assert weighing.weight is not None
            return {"loss": weighing.over(weighing.weight) if self.careful else dense(weighing.weight)}
        found: Found = {}
        if self.counts and outputs[0].quantity in _VALUES:
            count = weighing.weight if job.counts_weights or weighing.unmasked is None else weighing.unmasked
            assert count is not None
            shape = _shape_of(block, job)
            found["count"] = dense(count if count.shape == shape else count.expand(shape))
            if self.differentiates:
                # A job that has both a count and gradients is one block.
                found["count"] = weighing.denominator = total(found["count"])
        extreme = self.differentiates and weighing.is_extreme()
        factor, live = weighing.factor(block.target, self.differentiates and not extreme)
        if self.operator is not None and not extreme and live is None and self.operator.accepts(block.parameters):
            gain = weighing.in_range(factor * predicted) if job.predicts else factor
            return found | self._from_operator(self.operator, block, outputs, into, weighing.weight, gain)
        if block.items is not None and block.cut is not None:
            cut = block_cut(block.cut, job)
            if job.family is IDENTITY and IN_BLOCK.known_below(magnitude(factor), LARGEST):
                # ψ is 1, so the share is the whole gradient, and a share of 0 needs no gate.
                out, factors = into.get("target"), share_factors(block.items, cut.times(factor), IN_BLOCK)
                if weighing.unmasked is None:
                    return {"target": torch.mul(*factors, out=out)}
                return {"target": _deliver(gate(scaled(*factors), weighing.unmasked), out)}
            share = shares(block.items, cut, IN_BLOCK)
            factor, live = share * factor, both(flags(share, job.dtype), live)
        return found | self._from_formula(weighing, outputs, predicted, into, factor, live, extreme)

    def _from_operator(
        self,
        operator: Operator,
        block: Operands,
        outputs: Sequence[Output],
        into: Results,
        weight: Tensor | None,
        gain: Operand,
    ) -> Found:
        """Dropped elements are multiplied by 0, and need gating only if that shows one of them not to be finite."""
        first, second = block.y_pred, block.target
        assert second is not None
        if first is None:
            # Given residuals are compared with 0. Each of these losses is symmetric.
            first, second = second, constant(0.0, second.dtype).expand_as(second)
        found, arguments = Found(), (first, second, _NO_REDUCTION, *block.parameters)
        weight, gain, is_clean = self._along_rows(weight, first), self._along_rows(gain, first), False
        for output in outputs:
            quantity = output.quantity
            out = into.get(quantity)
            # An operator writes only in its inputs' dtype.
            own = out if out is not None and out.dtype == first.dtype else None
            if quantity in _VALUES:
                term = operator.rho(*arguments, out=own)
                if weight is not None and output.summed and self.sums_first:
                    term = summed_first(term, weight, (self.samples or output).extent)
                if self.samples in outputs:
                    found |= self._of_samples(term, None)
                if weight is not None:
                    term = term.mul_(weight) if self.samples is None else term * weight
                    summed = term.sum().item()
                    is_clean = math.isfinite(summed)
                    if is_clean and output.is_total:
                        found[quantity] = summed
                        continue
                    term = term if is_clean else gate(term, flags(weight, term.dtype))
                found[quantity] = _deliver(term, out)
            elif quantity in ("y_pred", "target"):
                scale = as_tensor(first, gain) if weight is None else weight * gain
                term = operator.backward(scale, *arguments, grad_input=torch.empty_like(first) if own is None else own)
                # Where ρ is finite, so is ψ.
                if weight is not None and not (is_clean and is_finite(gain)) and not is_finite(term):
                    term = gate(term, flags(weight, term.dtype))
                found[quantity] = _deliver(term, out)
        return found

    def _from_formula(
        self,
        weighing: Weighing,
        outputs: Sequence[Output],
        predicted: float,
        into: Results,
        factor: Operand,
        live: Tensor | None,
        extreme: bool,
    ) -> Found:
        """If the weights are `extreme`, they are divided by the denominator, and `factor` has not been."""
        job, block, weight = self.job, weighing.block, weighing.weight
        r, vectors = self._residuals(weighing)
        if self.of_weights:
            return {"weights": _deliver(self._of_weights(r, weighing, factor, live, extreme), into.get("weights"))}
        weight = self._along_rows(weight, r)
        # An element is kept where this is not 0.
        kept = both(weight if weight is None or weight.dtype == r.dtype else flags(weight, r.dtype), live)

        found: Found = {}
        if block.slopes is not None:
            curve: Curve = (lambda: r, lambda: r if live is None else gate(r, live))
        elif self.samples is None:
            curve = self._curve(r, block.parameters, kept)
        else:
            curve, found = self._curve_and_samples(r, weighing, kept, self.samples in outputs)

        portion = weighing.over(weight).to(r.dtype) if extreme and weight is not None else weight
        for output in outputs:
            quantity, out = output.quantity, into.get(output.quantity)
            if quantity in _VALUES:
                found[quantity] = self._value(curve[0](), weighing, weight, output, out)
            elif quantity not in NOT_GRADIENTS:
                term = curve[2 + quantity if isinstance(quantity, int) else 1]()
                term = term if term.shape == r.shape else term.expand_as(r)
                if job.leaves_slopes:
                    found[quantity] = _deliver(term, out)
                    continue
                sign = (predicted if job.predicts and not output.summed else 1.0) * (-1 if quantity == "y_pred" else 1)
                gain, times = factor if sign == 1 else weighing.in_range(factor * sign), portion
                if kept is not None and (extreme or live is not None or not is_finite(gain)):
                    # A dropped element's 0 must not meet an infinity.
                    times = as_tensor(r, gain) if portion is None else portion * gain
                    gain, times = 1.0, gate(times, flags(kept, r.dtype))
                if vectors is not None and out is not None and job.holds_vectors(quantity):
                    found[quantity] = vectors.gradient(term, gain if times is None else times * gain, out)
                else:
                    found[quantity] = self._product(term, times, gain, output, out)
        return found

    def _residuals(self, weighing: Weighing) -> tuple[Tensor, Residuals | None]:
        """The residuals, and the vectors whose norms they are. Slopes that forward left stand in for them."""
        y_pred, target, slopes = weighing.block.y_pred, weighing.block.target, weighing.block.slopes
        assert target is not None
        if slopes is not None or y_pred is None:
            return target if slopes is None else slopes, None
        if not self.job.components:
            return target - y_pred, None
        vectors = Residuals(y_pred, target, weighing.unmasked)
        return vectors.norm, vectors

    def _along_rows(self, x: _Operand, like: Tensor) -> _Operand | Tensor:
        """An operand with one value for each short row is spread out once, which makes each use of it fast."""
        if self.short_axis is None or not isinstance(x, Tensor) or not x.dim():
            return x
        is_by_row = x.shape[self.short_axis] == 1 and x.numel() * blocks.SHORT_ROW > like.numel()
        return torch.empty_like(like, dtype=x.dtype).copy_(x) if is_by_row else x

    def _curve(self, r: Tensor, parameters: Sequence[Operand], kept: Tensor | None) -> Curve:
        """The formula's results, which are finite at each dropped element, so that it can be multiplied by 0."""
        family = self.job.family
        if self.screens:
            r, parameters = family.screen(r, parameters, IN_BLOCK)
            parameters = [self._along_rows(x, r) for x in parameters]
        if kept is None or family is ONE:
            return family.formula(r, *parameters, IN_BLOCK)
        if family.finite_at_zero:
            return family.formula(gate(r, kept), *parameters, IN_BLOCK)
        return _gated(family.formula(r, *parameters, IN_BLOCK), kept)

    def _curve_and_samples(
        self, r: Tensor, weighing: Weighing, kept: Tensor | None, are_wanted: bool
    ) -> tuple[Curve, Found]:
        """An element of weight 0 counts in its sample, so it is evaluated too, and dropped afterwards."""
        curve, found = self._curve(r, weighing.block.parameters, weighing.unmasked), Found()
        if are_wanted:
            rho = curve[0]()
            curve, found = (lambda: rho, *curve[1:]), self._of_samples(rho, weighing.unmasked)
        if kept is not None and kept is not weighing.unmasked and (kept.numel() == r.numel() or not kept.all()):
            curve = _gated(curve, kept)
        return curve, found

    def _of_weights(self, r: Tensor, weighing: Weighing, factor: Operand, live: Tensor | None, extreme: bool) -> Tensor:
        """The weights' gradient. An element of weight 0 has one too, if its ρ is finite."""
        block, counted = weighing.block, both(live, weighing.unmasked)
        rho = self._curve(r, block.parameters, counted)[0]()
        if not is_finite(rho):
            counted = both(flags((weighing.weight != 0) | rho.isfinite(), r.dtype), counted)
        excess = rho if block.mean is None else rho - block.mean
        term = (weighing.over(excess) if extreme else excess) * factor
        return term if counted is None else gate(term, counted)

    def _of_samples(self, rho: Tensor, unmasked: Tensor | None) -> Found:
        """The terms of the samples and, with a mask, of their counts, which are summed at the mask's own size."""
        assert self.samples is not None
        term = rho if self.sample_unit == 1 else rho * self.sample_unit
        if unmasked is None:
            return {"samples": term}
        extent = self.samples.extent
        repeats = math.prod(n // m for n, m, kept in zip(rho.shape, unmasked.shape, extent, strict=True) if kept == 1)
        return {"samples": gate(term, unmasked), "sample_counts": sum_to(unmasked, extent) * repeats}

    def _value(
        self, rho: Tensor, weighing: Weighing, weight: Tensor | None, output: Output, out: Tensor | None
    ) -> Operand:
        """The terms of the loss, or the items."""
        if self.careful:
            rho, weight = rho.double(), weighing.over(as_tensor(rho, 1.0) if weight is None else weight)
        elif output.quantity == "items" and weight is not None and weighing.unmasked is not None:
            # 1 - 1/mask is 0 or -inf.
            return torch.add(rho * weight, 1 - weighing.unmasked.reciprocal(), out=out)
        return _deliver(rho, out) if weight is None else self._product(rho, weight, 1.0, output, out)

    def _product(
        self, term: Tensor, times: Tensor | None, gain: Operand, output: Output, out: Tensor | None
    ) -> Operand:
        """(times · gain) · term in as few passes as may be, or sums of that."""
        if times is None:
            if type(gain) is float and output.is_total and term.dtype == torch.float32 and math.isfinite(gain):
                return total(term) * gain
        elif type(gain) is float and gain == 1:
            gain = times
        elif type(gain) is float and times.shape == term.shape:
            # This is not vectorised where `times` is broadcast.
            return torch.addcmul(constant(0.0, term.dtype), times, term, value=gain, out=out)
        else:
            gain = times * gain
        if output.summed and self.sums_first:
            term = summed_first(term, gain, output.extent)
        return torch.mul(term, gain if isinstance(gain, Tensor) else constant(gain, term.dtype), out=out)
