"""CVaR: an engine or the reference yields the items, and a selection finds their tail."""

import math

import torch
from torch import Tensor

from .. import dispatch, selection
from ..core import probes
from ..core.types import Dim, Group
from ..cpu.sweep import Sweep as CpuSweep
from ..families import IDENTITY, Family
from ..fused.tails import TailPlan, apply_tail
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..reference import losses as reference
from ..reference import sharded
from ..selection.tail import Tail, tail_size
from . import ranking

# Up to this many losses, `topk` and its own backward beat the fixed cost of our selection and autograd function.
_MOST_FOR_TOPK = 2**15


def _short_tail(losses: Tensor, tail: Tail) -> Tensor | None:
    """The tail by `topk`, or None unless that is exactly right: whole items, no tie at the threshold, all finite."""
    n = losses.numel()
    # `topk` would hand its indices to any saved-tensor hooks.
    if n > _MOST_FOR_TOPK or tail.exact or losses.element_size() < 4 or probes.has_saved_tensor_hooks():
        return None
    k = int(tail_size(n, tail)[1])
    top = (losses if losses.dim() == 1 else losses.flatten()).topk(k, sorted=False).values
    value = top.mean() if tail.mean else top.sum()
    with torch.no_grad():
        exact = math.isfinite(value.item()) and torch.count_nonzero(losses >= top.min()).item() == k
    return value if exact else None


def cvar(family: Family, inputs: Inputs, dim: Dim, tail: Tail, group: Group, backend: str) -> Tensor:
    """The tail of the means over `dim`, or of the elements if it is None. With a group, this rank's view of it."""
    plan = dispatch.route(family, inputs, "none" if dim is None else "mean", dim, backend, yields_items=True)

    def select(items: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
        if group is not None:
            return selection.select_across(items, count, tail, group)
        return selection.select(items, count, tail)

    def rank(items: Tensor, count: Tensor | None) -> reference.Ranking:
        return ranking.rank(items, count, tail, backend == "torch") if group is None else (items, *select(items, count))

    if isinstance(plan, Problem):
        tensors = inputs.tensors()
        if not sharded.among(tensors):
            return reference.cvar(plan, reference.loss(plan, inputs), inputs.mask, rank)
        # Every process gathers the items and selects from all of them.
        items, mask = sharded.whole(sharded.loss(plan, inputs)), sharded.whole(inputs.mask)
        return sharded.replicated(reference.cvar(plan, items, mask, rank), tensors)
    assert isinstance(plan, TailPlan)
    if family is IDENTITY and plan.engine is CpuSweep and group is None and inputs.mask is None:
        value = _short_tail(inputs.target, tail)
        if value is not None:
            return value
    operands = plan.operands(inputs)
    if not plan.variables:
        return plan.select(operands, select)
    return apply_tail(plan, select, operands, *map(operands.variable, plan.variables))
