"""Masks, weights, sums and means around a family's ρ, in the words of the two engines."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..core import probes
from ..core.arithmetic import Arithmetic, divide, widest
from ..core.types import Operand
from ..core.vectors import polar
from ..families import Family
from ..families.family import Curve, Parameter
from ..problem.describe import Problem, check_denominator
from ..problem.inputs import Inputs, extent_of
from . import analytic, vectors
from .analytic import both

# More than any number of terms, so that finite terms which are divided by it have a finite sum.
_HEADROOM = 2.0**64


def _aligned(problem: Problem, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An input at the full rank, by default in the arithmetic dtype."""
    rank = len(problem.shape)
    return (x if x.dim() == rank else x.reshape(extent_of(x, rank))).to(dtype or problem.dtype)


def _unmasked(problem: Problem, mask: Tensor | None) -> Tensor | None:
    """As booleans. On a CPU, Inductor finds them up to ten times faster by comparing floats than by a cast."""
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        return _aligned(problem, mask, torch.bool)
    return _aligned(problem, mask, torch.promote_types(mask.dtype, torch.float32)) != 0


def _may_be_differentiated(x: Tensor) -> bool:
    return x.requires_grad or probes.is_transformed() or probes.is_recorded()


def _broadcast(problem: Problem, x: Tensor) -> Tensor:
    """`x`, such that the sum in its gradient is taken in float64. torch's float32 sum over several axes can drift."""
    if probes.same_shape(x.shape, problem.data_shape) or not _may_be_differentiated(x):
        return x
    return x.to(widest(x.device)).expand(problem.data_shape).to(x.dtype)


def _sum(problem: Problem, terms: Tensor) -> Tensor:
    """The sum over the reduced axes, of terms that may be broadcast along some of them."""
    total = terms.sum(problem.axes, keepdim=True, dtype=widest(terms.device))
    for axis in problem.axes or ():
        if not probes.surely(terms.shape[axis] == problem.shape[axis]):
            total = total * problem.shape[axis]
    return total


def _product(weights: Tensor, terms: Tensor, ops: Arithmetic) -> Curve:
    return lambda: weights * terms, lambda: terms, lambda: weights


_PRODUCT = Family(_product, lambda kernels: None, (Parameter("terms", "a number", lambda _: (-math.inf, math.inf)),))


def _weighted(problem: Problem, weights: Tensor | None, given: Tensor | None, terms: Tensor) -> Tensor:
    """`given` is None, or the same as `weights` except that it may hold anything where an element is dropped."""
    if weights is None:
        return terms
    if problem.yields_items:
        # Where a dropped item has an infinite factor, autograd would give the other one a gradient of 0 · inf.
        return analytic.rho(_PRODUCT, weights, [terms], in_tail=True)
    if given is not None and probes.is_only_compiled() and not weights.requires_grad:
        return analytic.Weighted.apply(terms, weights, given)
    return weights * terms


def exponent_above(size: Tensor) -> Tensor:
    """That of a power of two just above `size`, as far as its dtype has one. Dividing by such a power is exact."""
    limit = -math.log2(torch.finfo(size.dtype).tiny)
    return torch.where(size > 0, size.log2().ceil().clamp(-limit, limit), 0)


def _parameters(problem: Problem, inputs: Inputs) -> list[Operand]:
    return [
        _aligned(problem, value) if isinstance(value, Tensor) else parameter.check(value, problem.number_dtype)
        for parameter, value in zip(problem.family.parameters, inputs.parameters, strict=True)
    ]


def psi(problem: Problem, inputs: Inputs) -> Tensor:
    ops = analytic.arithmetic()
    r, parameters = problem.family.screen(_aligned(problem, inputs.target), _parameters(problem, inputs), ops)
    return problem.family.formula(r, *parameters, ops)[1]().to(problem.result_dtype)


def denominator(problem: Problem, inputs: Inputs) -> Tensor:
    """That of a mean by "weights" or "valid" alone, with no gradient."""
    counted = _unmasked(problem, inputs.mask)
    if problem.normalize == "weights" and inputs.weights is not None:
        weights = _aligned(problem, inputs.weights.detach(), inputs.weights.dtype)
        counted = weights if counted is None else torch.where(counted, weights, 0)
    assert counted is not None
    return _sum(problem, counted).expand(problem.result_extent)


def loss(problem: Problem, inputs: Inputs) -> Tensor:
    r = difference = inputs.target.to(problem.dtype)
    if inputs.y_pred is not None:
        r = difference = _broadcast(problem, r) - _broadcast(problem, inputs.y_pred.to(problem.dtype))
    if problem.components:
        norm, direction = polar(difference.detach())
        r = norm.squeeze(-1)
    unmasked = _unmasked(problem, inputs.mask)
    weights_dtype = torch.float64 if problem.has_float64_weights(inputs) else problem.dtype
    weights = None if inputs.weights is None else _aligned(problem, inputs.weights, weights_dtype)
    parameters = _parameters(problem, inputs)

    wide = widest(r.device)
    kept, spare, given = unmasked, None, weights
    if weights is not None:
        kept = both(unmasked, weights != 0)
        if weights.requires_grad or probes.is_transformed():
            # A weight of 0 keeps its element in the graph, for the sake of its own gradient, if ρ is finite.
            fixed = analytic.rho(problem.family, r.detach(), analytic.detached(parameters))
            spare = both(unmasked, weights == 0) & fixed.isfinite()
            kept = kept | spare
        # Products and quotients of float32 numbers all fit in float64. With no wider dtype, the weights are scaled.
        weights = torch.where(kept, weights, 0).to(wide)
        if weights_dtype == wide and problem.normalize == "weights":
            weights, given = weights / exponent_above(_sum(problem, weights.detach().abs())).exp2(), None

    denominator = None
    counted = weights if problem.normalize == "weights" else unmasked if problem.normalize == "valid" else None
    if counted is not None:
        denominator = _sum(problem, counted)
    elif problem.normalize == "given" and isinstance(inputs.normalize, Tensor):
        denominator = _aligned(problem, inputs.normalize, wide)
    elif problem.normalize == "given":
        denominator = r.new_full((), check_denominator(inputs.normalize, problem.dtype))
    live = None if denominator is None else denominator != 0
    if spare is not None:
        kept = both(kept, live)
    if problem.components and _may_be_differentiated(difference):
        r = vectors.with_derivatives(difference, norm, direction, both(kept, live))

    terms = analytic.rho(problem.family, r, parameters, kept, live, spare, problem.yields_items)
    weighted = _weighted(problem, weights, given, terms)
    if problem.axes is None:
        return weighted.to(problem.result_dtype)
    total = _sum(problem, weighted)
    may_overflow = problem.dtype == wide and problem.normalize is not None
    if may_overflow:
        # A mean can be finite where its sum is not. Smaller terms serve only then, since tiny ones would lose bits.
        smaller, fits = terms / _HEADROOM, total.abs() < math.inf
        total = torch.where(fits, total, _sum(problem, _weighted(problem, weights, given, smaller)))
    if denominator is not None:
        total = divide(total, denominator)
    elif problem.normalize == "numel":
        # As a tensor, because a tracer cannot branch on a size that depends on the data.
        total = divide(total, total.new_full((), problem.slice_size))
    if may_overflow:
        total = torch.where(fits, total, total * _HEADROOM)
    return total.reshape(problem.result_shape).to(problem.result_dtype, copy=True)


def samples(problem: Problem, inputs: Inputs) -> Tensor:
    """Σ mask · ρ over Σ mask for each index of the first axis, with no gradient."""
    axes = tuple(range(1, len(problem.shape))) or None
    normalize = None if axes is None else "numel" if inputs.mask is None else "valid"
    each = problem._replace(axes=axes, normalize=normalize, result_dtype=problem.dtype)
    return loss(each, replace(inputs, weights=None).map(Tensor.detach))
