"""The reference: each loss in whole-tensor torch operations, on any device and under any tracer or transform."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, PRED, TARGET, WEIGHTS
from . import analytic, probes
from .analytic import both
from .elementary import Curve, Value, at_most, indicator, multiply_add, thread, widest
from .families import Family
from .problem import Inputs, Problem, check_divisor
from .ranking import Ranking

# Adds to a sum its counterparts from the other shards of a sharded tensor.
Pool = Callable[[Tensor], Tensor]
# More than any number of terms, so that finite terms which are divided by it have a finite sum.
_HEADROOM = 2.0**64


def _aligned(problem: Problem, inputs: Inputs, slot: int) -> Any:
    """An input at the full rank: a mask as bool, any other in the arithmetic dtype."""
    extent = problem.extents[slot]
    if extent is None:
        return None
    tensor = inputs[slot] if inputs[slot].dim() == len(extent) else inputs[slot].reshape(extent)
    return tensor.to(torch.bool if slot == MASK else problem.dtype)


def _broadcast(problem: Problem, x: Tensor) -> Tensor:
    """`x`, such that the sum in its gradient is taken in float64. torch's float32 sum over several axes can drift."""
    if x.shape == problem.shape or not (x.requires_grad or probes.is_transformed() or probes.is_recorded()):
        return x
    return x.to(widest(x.device)).expand(problem.shape).to(x.dtype)


def _sum(problem: Problem, terms: Tensor, pool: Pool | None) -> Tensor:
    """The sum over the reduced axes, of terms that may be broadcast along some of them."""
    total = terms.sum(problem.axes, keepdim=True, dtype=widest(terms.device))
    for axis in problem.axes or ():
        if terms.shape[axis] != problem.shape[axis]:
            total = total * problem.shape[axis]
    return total if pool is None else pool(total)


def _saved_exactly() -> AbstractContextManager[None]:
    """Keep counts and shares from saved-tensor hooks, which may round what they are given, or compute it anew."""
    hooked = not torch.compiler.is_compiling() and probes.has_saved_tensor_hooks()
    return saved_tensors_hooks(Tensor.detach, Tensor.detach) if hooked else nullcontext()


def exponent_above(size: Tensor) -> Tensor:
    """That of a power of two just above `size`, as far as its dtype has one. Dividing by such a power is exact."""
    limit = -math.log2(torch.finfo(size.dtype).tiny)
    return torch.where(size > 0, size.log2().ceil().clamp(-limit, limit), 0)


def divide(total: Tensor, denominator: Tensor) -> Tensor:
    """A mean, which is 0 where there is nothing to average."""
    empty = denominator == 0
    with _saved_exactly():
        return torch.where(empty, 0, total / torch.where(empty, 1, denominator))


def _number_dtype(problem: Problem) -> torch.dtype:
    return problem.dtype if torch.compiler.is_compiling() else thread.number_dtype or problem.dtype


def _parameters(problem: Problem, inputs: Inputs) -> list[Value]:
    return [
        parameter.check(inputs[slot], _number_dtype(problem))
        if problem.extents[slot] is None
        else _aligned(problem, inputs, slot)
        for slot, parameter in zip(PARAMETERS, problem.family.parameters, strict=False)
    ]


def psi(problem: Problem, inputs: Inputs) -> Tensor:
    r, parameters = problem.family.screen(_aligned(problem, inputs, TARGET), _parameters(problem, inputs))
    return problem.family.formula(r, *parameters)[1]().to(problem.result_dtype)


def loss(problem: Problem, inputs: Inputs, pool: Pool | None = None) -> Tensor:
    y_pred, r, mask, weights = (_aligned(problem, inputs, slot) for slot in (PRED, TARGET, MASK, WEIGHTS))
    if y_pred is not None:
        r = _broadcast(problem, r) - _broadcast(problem, y_pred)
    parameters = _parameters(problem, inputs)

    wide = widest(r.device)
    keep, spare = mask, None
    if weights is not None:
        keep = both(mask, weights != 0)
        if weights.requires_grad or probes.is_transformed():
            # A weight of 0 keeps its element in the graph, for the sake of its own gradient, if ρ is finite.
            fixed = analytic.rho(problem.family, r.detach(), analytic.detached(parameters))
            spare = both(mask, weights == 0) & fixed.isfinite()
            keep = keep | spare
        # Products and quotients of float32 numbers all fit in float64. With no wider dtype, the weights are scaled.
        weights = torch.where(keep, weights, 0).to(wide)
        if problem.dtype == wide and problem.normalize == "weights":
            weights = weights / exponent_above(_sum(problem, weights.detach().abs(), pool)).exp2()

    denominator = None
    if problem.normalize in ("weights", "valid"):
        denominator = _sum(problem, weights if problem.normalize == "weights" else mask, pool)
    elif problem.extents[DENOMINATOR] is not None:
        denominator = _aligned(problem, inputs, DENOMINATOR)
    elif problem.normalize == "given":
        denominator = r.new_full((), check_divisor(inputs[DENOMINATOR], problem.dtype))
    alive = None if denominator is None else denominator != 0
    if spare is not None:
        keep = both(keep, alive)

    terms = analytic.rho(problem.family, r, parameters, keep, alive, spare, problem.ranked)
    weighted = terms if weights is None else weights * terms
    if problem.axes is None:
        return weighted.to(problem.result_dtype)
    total = _sum(problem, weighted, pool)
    may_overflow = problem.dtype == wide and problem.normalize is not None
    if may_overflow:
        # A mean can be finite where its sum is not. Smaller terms serve only then, since tiny ones would lose bits.
        smaller, fits = terms / _HEADROOM, total.abs() < math.inf
        total = torch.where(fits, total, _sum(problem, smaller if weights is None else weights * smaller, pool))
    if denominator is not None:
        total = divide(total, denominator)
    elif problem.normalize == "numel":
        # As a tensor, because a tracer cannot branch on a size that depends on the data.
        total = divide(total, total.new_full((), problem.slice_size))
    if may_overflow:
        total = torch.where(fits, total, total * _HEADROOM)
    return total.reshape(problem.result_shape).to(problem.result_dtype, copy=True)


def read_cut(cut: Any) -> tuple[Any, Any, Any]:
    """The threshold and the two shares. A tail of less than one item has none above it, however large that share."""
    return cut[0], at_most(cut[1], 1.0), cut[2]


def shares(ranked: Tensor, threshold: Value, above: Value, at: Value) -> Tensor:
    """Each item's weight in the tail."""
    return multiply_add(indicator(torch.eq, ranked, threshold), at, indicator(torch.gt, ranked, threshold) * above)


def tail_sum(items: Tensor, ranked: Tensor, cut: Tensor) -> Tensor:
    """The differentiable `items`, weighted by the shares of their `ranked` values."""
    share = shares(ranked, *read_cut(cut.to(ranked.dtype)))
    with _saved_exactly():
        return (torch.where(share != 0, items.to(share.dtype), 0) * share).sum()


def _stand_in(total: Tensor, value: Tensor) -> Curve:
    return lambda: value, lambda: torch.ones_like(total)


_STAND_IN = Family(_stand_in)


def cvar(
    problem: Problem, items: Tensor, mask: Tensor | None, rank: Callable[[Tensor, Tensor | None], Ranking]
) -> Tensor:
    """The tail of `items`, which are the `loss` of `problem`."""
    ranked, count = items.detach(), None
    if mask is not None:
        mask = mask.reshape(problem.extents[MASK] or ()).bool()
        valid = (mask.any(problem.axes, keepdim=True) if problem.axes else mask).expand(problem.result_extent)
        ranked = torch.where(valid.reshape(items.shape), ranked, -torch.inf)
        count = valid.sum().to(widest(items.device))
    ranked, value, cut = rank(ranked.reshape(-1).contiguous(), count)
    total = tail_sum(items, ranked.reshape(items.shape).to(problem.dtype), cut)
    # The selection's own value is kept: it is exact where that sum would meet infinities of both signs.
    return analytic.rho(_STAND_IN, total, [value])
