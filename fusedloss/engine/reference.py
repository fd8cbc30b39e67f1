"""The reference: each loss in whole-tensor torch operations, on any device and under any tracer or transform."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, PRED, TARGET, WEIGHTS
from . import analytic, probes
from .analytic import both
from .elementary import Curve, Value, at_most, indicator, multiply_add, thread, widest
from .families import Family
from .problem import Inputs, Problem, check_divisor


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


def _sum(problem: Problem, terms: Tensor) -> Tensor:
    """The sum over the reduced axes, of terms that may be broadcast along some of them."""
    total = terms.sum(problem.axes, keepdim=True, dtype=widest(terms.device))
    for axis in problem.axes or ():
        if terms.shape[axis] != problem.shape[axis]:
            total = total * problem.shape[axis]
    return total


def divide(total: Tensor, denominator: Tensor) -> Tensor:
    """A mean, which is 0 where there is nothing to average."""
    empty = denominator == 0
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


def loss(problem: Problem, inputs: Inputs) -> Tensor:
    y_pred, r, mask, weights = (_aligned(problem, inputs, slot) for slot in (PRED, TARGET, MASK, WEIGHTS))
    if y_pred is not None:
        r = _broadcast(problem, r) - _broadcast(problem, y_pred)
    parameters = _parameters(problem, inputs)

    keep, spare = mask, None
    if weights is not None:
        keep = both(mask, weights != 0)
        if weights.requires_grad or probes.is_transformed():
            # A weight of 0 keeps its element in the graph, for the sake of its own gradient, if ρ is finite.
            fixed = analytic.rho(problem.family, r.detach(), analytic.detached(parameters))
            spare = both(mask, weights == 0) & fixed.isfinite()
            keep = keep | spare
        weights = torch.where(keep, weights, 0)

    denominator = None
    if problem.normalize in ("weights", "valid"):
        denominator = _sum(problem, weights if problem.normalize == "weights" else mask)
    elif problem.extents[DENOMINATOR] is not None:
        denominator = _aligned(problem, inputs, DENOMINATOR)
    elif problem.normalize == "given":
        denominator = r.new_full((), check_divisor(inputs[DENOMINATOR], problem.dtype))
    alive = None if denominator is None else denominator != 0
    if spare is not None:
        keep = both(keep, alive)

    terms = analytic.rho(problem.family, r, parameters, keep, alive, spare, problem.ranked)
    if weights is not None:
        # In float32, backward could overflow between dividing by tiny weights and multiplying by them.
        terms = weights.to(widest(r.device)) * terms
    if problem.axes is None:
        return terms.to(problem.result_dtype)
    total = _sum(problem, terms)
    if denominator is not None:
        total = divide(total, denominator)
    elif problem.normalize == "numel":
        # As a tensor, because a tracer cannot branch on a size that depends on the data.
        total = total / total.new_full((), problem.slice_size).clamp(min=1)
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
    return (torch.where(share != 0, items.to(share.dtype), 0) * share).sum()


def _stand_in(total: Tensor, value: Tensor) -> Curve:
    return lambda: value, lambda: torch.ones_like(total)


_STAND_IN = Family(_stand_in)

Select = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


def cvar(problem: Problem, inputs: Inputs, select: Select) -> Tensor:
    """The tail of the items that `problem` describes."""
    items = loss(problem, inputs)
    ranked, count = items.detach(), None
    mask = _aligned(problem, inputs, MASK)
    if mask is not None:
        valid = (mask.any(problem.axes, keepdim=True) if problem.axes else mask).expand(problem.result_extent)
        ranked = torch.where(valid.reshape(items.shape), ranked, -torch.inf)
        count = valid.sum().to(widest(items.device))
    value, cut = select(ranked.reshape(-1).contiguous(), count)
    total = tail_sum(items, ranked.to(problem.dtype), cut)
    # The selection's own value is kept: it is exact where that sum would meet infinities of both signs.
    return analytic.rho(_STAND_IN, total, [value])
