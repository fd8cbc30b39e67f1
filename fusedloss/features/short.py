"""A shortcut for small CPU calls, where `topk` and torch's own backward beat the fixed cost of a plan."""

import math

import numpy as np
from torch import Tensor

from ..core import probes
from ..families import IDENTITY
from ..fused.tails import TailPlan
from ..problem.jobs import Operands
from ..selection import Window
from ..selection.window import kept_ranks, read_on_host

_MOST_ITEMS = 2**14
_NO_REDUCTION = 0


def _items(plan: TailPlan, o: Operands) -> Tensor | None:
    """The items under torch's autograd, if they are given or one operator of torch's yields them."""
    problem, y_pred, target = plan.problem, o.y_pred, o.target
    if o.mask is not None or o.weights is not None or problem.row_axes or target is None:
        return None
    if target.dtype != problem.dtype or target.numel() > _MOST_ITEMS:
        return None
    if problem.family is IDENTITY:
        return target
    operator = problem.family.operator
    if operator is None or y_pred is None or y_pred.dtype != target.dtype or y_pred.shape != target.shape:
        return None
    if not operator.accepts(o.parameters):
        return None
    losses = operator.rho(y_pred, target, _NO_REDUCTION, *o.parameters)
    return losses if problem.axes is None else losses.mean(problem.axes)


def kept_by_topk(plan: TailPlan, operands: Operands, window: Window) -> Tensor | None:
    """None unless that is exactly right: one end drops whole items, none ties across it, and all is finite."""
    # `topk` would hand its indices to any saved-tensor hooks.
    items = None if probes.has_saved_tensor_hooks() else _items(plan, operands)
    if items is None:
        return None
    n = items.numel()
    dropped, last, k, mean = kept_ranks(n, read_on_host(window))
    if k != last - dropped or (dropped and last < n):
        return None
    kept = (items if items.dim() == 1 else items.flatten()).topk(int(k), largest=not dropped, sorted=False).values
    value, every, chosen = kept.mean() if mean else kept.sum(), items.numpy(force=True), kept.numpy(force=True)
    if not math.isfinite(value.item()) or (dropped and not every.max() < math.inf):
        return None
    return value if np.count_nonzero(every <= chosen.max() if dropped else every >= chosen.min()) == k else None
