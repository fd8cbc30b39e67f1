"""The CPU engine's work on one block: what `_evaluate` in `kernels/sweep.py` does on one tile, in the same words."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from ..core.arithmetic import as_tensor, magnitude
from ..core.cut import Cut, read_cut, share_factors, shares
from ..core.types import Operand, Shape
from ..families import IDENTITY, ONE
from ..families.family import Curve, Family, Operator
from ..problem.jobs import NOT_GRADIENTS, Job, Operands, Output, Results
from . import blocks
from .arithmetic import BITS, IN_BLOCK, gate
from .vectors import Residuals

_NO_REDUCTION = 0
# The quantities that are made of ρ.
_VALUES = "loss", "items"
_LARGEST = torch.finfo(torch.float32).max


def _curve(family: Family, r: Tensor, parameters: Sequence[Operand], kept: Tensor | None) -> Curve:
    """A formula's results, which are finite at each dropped element, so that it can be multiplied by 0."""
    if kept is None or family is ONE:
        return family.formula(r, *parameters, IN_BLOCK)
    if family.finite_at_zero:
        return family.formula(gate(r, kept), *parameters, IN_BLOCK)
    return _gated(family.formula(r, *parameters, IN_BLOCK), kept)


def _gated(curve: Curve, kept: Tensor) -> Curve:
    return tuple(partial(lambda part: gate(part(), kept), part) for part in curve)


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Flags for where two others are set. None stands for everywhere."""
    return second if first is None else first if second is None else first * second


def _dense(x: Tensor) -> Tensor:
    """torch sums accurately along one stride. Across gaps or broadcast axes it adds one term after another."""
    return x if x.is_contiguous() else x.clone()


def _deliver(term: Tensor, into: Tensor | None) -> Tensor:
    return term if into is None else into.copy_(term)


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
    first = "target" if o.y_pred is None else "y_pred"
    return all(x.quantity in known or (x.quantity == first and x.dtype == job.dtype) for x in job.outputs)


class Terms:
    """Evaluates a job's outputs on a block, whose operands are in the arithmetic dtype or are numbers."""

    def __init__(self, job: Job, operands: Operands, careful: bool) -> None:
        self.job, self.careful, self.bits = job, careful, BITS[job.dtype]
        quantities = {output.quantity for output in job.outputs}
        self.counts, self.of_weights = "count" in quantities, "weights" in quantities
        self.differentiates = not quantities.issubset(NOT_GRADIENTS)
        self.samples = next((output for output in job.outputs if output.quantity == "samples"), None)
        # What ρ is multiplied by in a sample's sum, to keep that in range. A float32 sum can be widened instead.
        self.sample_unit = 2.0**-32 if job.dtype == torch.float64 else 1.0
        # Summing terms before they are multiplied pays only for many. In float64 nothing could rescue an overflow.
        is_large = math.prod(job.shape) > blocks.BLOCK_BYTES // 16
        self.sums_first = is_large and job.dtype == torch.float32 and not careful
        self.screens = any(isinstance(x, Tensor) for x in operands.parameters)
        self.operator = job.family.operator if not careful and _suits_an_operator(job, operands) else None

    def __call__(self, block: Operands, outputs: Sequence[Output], predicted: float, into: Results) -> Results:
        """Each output's terms, or partial sums of them. They are its entry in `into`, if it has one."""
        job, weights, denominator = self.job, block.weights, block.denominator
        unmasked = None if block.mask is None else self._flags(block.mask)
        # `weight` is mask · weights, or None for 1.
        weight = weights
        if unmasked is not None:
            weight = unmasked.to(job.dtype) if weights is None else gate(weights, unmasked.to(BITS[weights.dtype]))
        if block.target is None:
            assert weight is not None
            return {"loss": self._over(weight, denominator) if self.careful else _dense(weight)}
        terms: Results = {}
        if self.counts and outputs[0].quantity in _VALUES:
            count = weight if job.counts_weights or weights is None or unmasked is None else unmasked.to(job.dtype)
            assert count is not None
            shape = _shape_of(block, job)
            terms["count"] = _dense(count if count.shape == shape else count.expand(shape))
            if self.differentiates:
                # A job that has both a count and gradients is one block.
                denominator = total(terms["count"])
        # With tiny or huge weights, upstream / denominator can leave the range where weight / denominator cannot.
        extreme = (
            weights is not None
            and self.differentiates
            and (weights.dtype != job.dtype or _is_extreme(denominator, job.denominator_unit))
        )
        is_simple = not (extreme or isinstance(denominator, Tensor) or denominator == 0)
        if self.operator is not None and is_simple and self.operator.accepts(block.parameters):
            gain = predicted if block.upstream is None else block.upstream
            gain = _in_range(block.target, gain / ((denominator or 1) * job.denominator_unit))
            return terms | self._from_operator(self.operator, block, outputs, into, weight, gain)
        return terms | self._from_formula(block, outputs, predicted, into, unmasked, weight, denominator, extreme)

    def _from_operator(
        self,
        operator: Operator,
        block: Operands,
        outputs: Sequence[Output],
        into: Results,
        weight: Tensor | None,
        gain: Operand,
    ) -> Results:
        """Dropped elements are multiplied by 0, and need gating only if that shows one of them not to be finite."""
        first, second = block.y_pred, block.target
        assert second is not None
        if first is None:
            # Given residuals are compared with 0. Each of these losses is symmetric.
            first, second = second, as_tensor(second, 0.0).expand_as(second)
        terms, arguments = Results(), (first, second, _NO_REDUCTION, *block.parameters)
        is_clean = False
        for output in outputs:
            quantity = output.quantity
            if quantity in _VALUES:
                out = into.get(quantity)
                term = operator.rho(*arguments, out=out if out is not None and out.dtype == first.dtype else None)
                if weight is not None and output.summed and self.sums_first:
                    term = _summed_first(term, weight, (self.samples or output).extent)
                if self.samples in outputs:
                    terms |= self._of_samples(term, None)
                if weight is not None:
                    term = term.mul_(weight) if self.samples is None else term * weight
                    summed = term.sum()
                    is_clean = math.isfinite(summed.item())
                    if not is_clean:
                        term = gate(term, self._flags(weight).to(BITS[term.dtype]))
                    elif output.is_total:
                        term = summed
                terms[quantity] = _deliver(term, out)
            elif quantity in ("y_pred", "target"):
                gradient = into[quantity]
                scale = as_tensor(first, gain) if weight is None else weight * gain
                operator.backward(scale, *arguments, grad_input=gradient)
                # Where ρ is finite, so is ψ.
                is_clean = is_clean and type(gain) is float and math.isfinite(gain)
                if weight is not None and not is_clean and not math.isfinite(gradient.sum().item()):
                    gradient.copy_(gate(gradient, self._flags(weight)))
        return terms

    def _flags(self, x: Tensor) -> Tensor:
        """1 where `x` is not 0, for `gate`."""
        return (x if x.dtype == torch.bool else IN_BLOCK.indicator(torch.ne, x, 0)).to(self.bits)

    def _of_samples(self, rho: Tensor, unmasked: Tensor | None) -> Results:
        """The terms of the samples and, with a mask, of their counts, which are summed at the mask's own size."""
        assert self.samples is not None
        term = rho if self.sample_unit == 1 else rho * self.sample_unit
        if unmasked is None:
            return {"samples": term}
        extent = self.samples.extent
        repeats = math.prod(n // m for n, m, kept in zip(rho.shape, unmasked.shape, extent, strict=True) if kept == 1)
        return {"samples": gate(term, unmasked), "sample_counts": sum_to(unmasked.to(rho.dtype), extent) * repeats}

    def _from_formula(
        self,
        block: Operands,
        outputs: Sequence[Output],
        predicted: float,
        into: Results,
        unmasked: Tensor | None,
        weight: Tensor | None,
        denominator: Operand | None,
        extreme: bool,
    ) -> Results:
        assert block.target is not None
        job, family, weights = self.job, self.job.family, block.weights
        r, parameters = block.target, block.parameters
        if block.y_pred is not None and job.components:
            residuals = Residuals(block.y_pred, block.target, unmasked)
            r = residuals.norm
        elif block.y_pred is not None:
            r = block.target - block.y_pred
        if self.screens:
            r, parameters = family.screen(r, parameters, IN_BLOCK)
        terms: Results = {}
        portion = self._over(weight, denominator).to(job.dtype) if extreme and weight is not None else weight
        factor, live = self._factor(block, r, denominator, self.differentiates and not extreme)
        if block.items is not None and block.cut is not None:
            cut = block_cut(block.cut, job)
            if family is not IDENTITY or not IN_BLOCK.known_below(magnitude(factor), _LARGEST):
                share = shares(block.items, cut, IN_BLOCK)
                factor, live = share * factor, _both(self._flags(share), live)
            # Otherwise ψ is 1, so a share of 0 needs no gate, and with no mask the share is the whole gradient.
            elif unmasked is not None:
                factor = shares(block.items, cut.times(factor), IN_BLOCK)
            else:
                factors = share_factors(block.items, cut.times(factor), IN_BLOCK)
                return {"target": torch.mul(*factors, out=into.get("target"))}
        kept = _both(unmasked if weights is None or weight is None else self._flags(weight), live)
        if self.of_weights:
            rho, live = family.formula(r, *parameters, IN_BLOCK)[0](), _both(live, unmasked)
            counted = (kept != 0) | (rho.isfinite() if live is None else rho.isfinite() & (live != 0))
            excess = rho if block.mean is None else rho - block.mean
            term = torch.where(counted, (self._over(excess, denominator) if extreme else excess) * factor, 0)
            return {"weights": _deliver(term, into.get("weights"))}
        # An element of weight 0 counts in its sample, so it is evaluated too, and dropped from the rest afterwards.
        curve = _curve(family, r, parameters, kept if self.samples is None else unmasked)
        if self.samples is not None:
            if self.samples in outputs:
                rho = curve[0]()
                terms |= self._of_samples(rho, unmasked)
                curve = (lambda: rho, *curve[1:])
            if kept is not None and kept is not unmasked and (kept.numel() == r.numel() or not kept.all()):
                curve = _gated(curve, kept)

        gain: Operand | None
        for output in outputs:
            quantity, summed = output.quantity, output.summed
            if quantity in ("count", "samples", "sample_counts"):
                continue
            if quantity in _VALUES:
                term, gain = curve[0](), weight
                if self.careful:
                    term, gain = term.double(), self._over(as_tensor(r, 1.0) if weight is None else weight, denominator)
                elif quantity == "items" and weight is not None and unmasked is not None:
                    # 1 - 1/mask is 0 or -inf.
                    term, gain = term * weight + (1 - unmasked.to(job.dtype).reciprocal()), None
            else:
                sign = (predicted if job.predicts and not summed else 1.0) * (-1 if quantity == "y_pred" else 1)
                gain = factor if sign == 1 else _in_range(r, factor * sign)
                bounded = type(gain) is float and math.isfinite(gain) and live is None
                gain = gain if portion is None else portion * gain
                if kept is not None and not bounded and isinstance(gain, Tensor):
                    gain = gate(gain, kept)
                term = curve[2 + quantity if isinstance(quantity, int) else 1]()
                if term.shape != r.shape:
                    term = term.expand_as(r)
            if summed and gain is not None and self.sums_first:
                term = _summed_first(term, gain, output.extent)
            out = into.get(quantity)
            if out is not None and gain is not None and job.holds_vectors(quantity):
                terms[quantity] = residuals.gradient(term, gain, out)
            else:
                terms[quantity] = _deliver(term, out) if gain is None else torch.mul(term, gain, out=out)
        return terms

    def _over(self, x: Tensor, denominator: Operand | None) -> Tensor:
        """`x` over a denominator of any size, in float64."""
        assert denominator is not None
        return x.double() / denominator / self.job.denominator_unit

    def _factor(
        self, block: Operands, r: Tensor, denominator: Operand | None, divides: bool
    ) -> tuple[Operand, Tensor | None]:
        """What multiplies every gradient, and flags for the elements that have one, or None for all."""
        factor, live = 1.0 if block.upstream is None else block.upstream, None
        if isinstance(denominator, Tensor) or denominator == 0:
            denominator = as_tensor(r, denominator)
            live = self._flags(denominator)
            if divides:
                factor = factor / (denominator * self.job.denominator_unit).to(r.dtype)
        elif denominator is not None and divides:
            factor = _in_range(r, factor / (denominator * self.job.denominator_unit))
        return factor, live


def block_cut(cut: Tensor, job: Job) -> Cut:
    """The cut of a block's rows. That of a single row is read as numbers, which torch's CPU kernels handle fastest."""
    if cut.numel() == cut.shape[-1]:
        return read_cut((cut if cut.dim() == 1 else cut.flatten()).tolist(), job.two_sided)
    return read_cut(tuple(entry.to(job.dtype, copy=True) for entry in cut.unbind(-1)[:5]), job.two_sided)


def _is_extreme(denominator: Operand | None, unit: float) -> bool:
    if isinstance(denominator, Tensor):
        return any(_is_extreme(x.item(), unit) for x in (denominator.abs() + (denominator == 0)).aminmax())
    return denominator is not None and denominator != 0 and not 1e-10 < abs(denominator * unit) < 1e15


def _in_range(like: Tensor, x: Operand) -> Operand:
    """A number too large for the dtype of `like` as the infinity that it would round to."""
    return x * math.inf if type(x) is float and abs(x) > _LARGEST and like.dtype == torch.float32 else x


def total(terms: Tensor) -> float:
    """The sum of a block. Finite terms can overflow a float32 sum, so that case is summed again in float64."""
    result = terms.sum().item()
    return result if math.isfinite(result) else terms.sum(dtype=torch.float64).item()


def _summed_first(terms: Tensor, gain: Operand, extent: Shape) -> Tensor:
    """Of terms that are to be multiplied by `gain` and summed to `extent`, the sums of those that share a gain."""
    if isinstance(gain, Tensor) and gain.dim():
        extent = tuple(map(max, extent, gain.shape))
    is_long = math.prod(map(min, extent, terms.shape)) * 16 <= terms.numel()
    return slice_sums(terms, extent).double() if is_long else terms


def slice_sums(terms: Tensor, extent: Shape) -> Tensor:
    """`sum_to`, again in float64 if that overflows."""
    sums = sum_to(terms, extent)
    return sums if math.isfinite(sums.sum().item()) else sum_to(terms.double(), extent)


def sum_to(terms: Tensor, extent: Shape) -> Tensor:
    """Sum over the axes where `extent` is 1. One axis at a time is what keeps torch's sums accurate."""
    axes = [axis for axis, size in enumerate(terms.shape) if extent[axis] == 1 and size > 1]
    for axis in sorted(axes, key=lambda axis: (terms.shape[axis], axis), reverse=True):
        # torch is slow to sum many very short rows.
        is_short = terms.shape[axis] <= 4 and terms.stride(axis) == 1 and terms.numel() > 2**10
        terms = reduce(torch.add, terms.split(1, axis)) if is_short else terms.sum(axis, keepdim=True)
    return terms
