"""Shortcuts for small CPU calls with no mask or weights, where a few plain operators beat the fixed cost of a plan.

Each returns None unless its result is exactly right, and the plan then takes the call.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..core import probes
from ..families import IDENTITY
from ..problem.describe import Problem
from ..problem.jobs import Operands
from ..reference.tails import in_rows
from ..selection import Window
from ..selection.blocks import items_of_ranks
from ..selection.window import kept_ranks, read_on_host

_MOST_ELEMENTS = 2**15
_NO_REDUCTION = 0


def _is_simple(problem: Problem, o: Operands) -> bool:
    """Whether the call is small, with nothing to mask, weigh, broadcast or convert."""
    y_pred, target = o.y_pred, o.target
    if o.mask is not None or o.weights is not None or target is None:
        return False
    alike = y_pred is None or (y_pred.dtype == target.dtype and y_pred.shape == target.shape)
    return alike and target.dtype == problem.dtype and target.numel() <= _MOST_ELEMENTS


def _items(problem: Problem, o: Operands) -> Tensor | None:
    """The items under torch's autograd, if they are given or one operator of torch's yields them."""
    if problem.family is IDENTITY:
        return o.target
    operator = problem.family.operator
    if operator is None or not operator.accepts(o.parameters):
        return None
    losses = operator.rho(o.y_pred, o.target, _NO_REDUCTION, *o.parameters)
    return losses if problem.axes is None else losses.mean(problem.axes)


def kept(problem: Problem, operands: Operands, window: Window) -> Tensor | None:
    """Each row's value, if the window keeps whole items, no tie straddles its ends, and nothing is infinite."""
    # Saved-tensor hooks would be handed the indices.
    if not _is_simple(problem, operands) or probes.has_saved_tensor_hooks():
        return None
    items = _items(problem, operands)
    if items is None:
        return None
    items = in_rows(problem, items)
    n = items.shape[-1]
    dropped, last, k, mean = kept_ranks(n, read_on_host(window))
    rows = items.numpy(force=True).reshape(-1, n) if problem.row_axes else items.numpy(force=True)
    if k != last - dropped or not rows.max() < math.inf:
        return None
    low, *high = items_of_ranks(rows.copy(), [int(last), int(dropped) + 1] if dropped else [int(last)])
    chosen = rows >= low[..., None]
    places = (chosen & (rows <= high[0][..., None]) if high else chosen).ravel().nonzero()[0]
    if len(places) * n != k * rows.size:
        return None
    if problem.row_axes:
        terms = items.take(torch.from_numpy(places.reshape(*items.shape[:-1], -1)))
    else:
        terms = items.index_select(0, torch.from_numpy(places))
    value = terms.mean(-1) if mean else terms.sum(-1)
    return value if math.isfinite((value.detach().sum() if value.dim() else value).item()) else None


def median(problem: Problem, operands: Operands) -> Tensor | None:
    """Each row's median |r|, if none is 0 and nothing is infinite."""
    if not _is_simple(problem, operands) or operands.y_pred is None or operands.target is None:
        return None
    sizes = in_rows(problem, (operands.target - operands.y_pred).abs_()).numpy()
    n = sizes.shape[-1]
    rows = sizes.reshape(-1, n) if problem.row_axes else sizes
    if not rows.max() < 2.0**126:
        return None
    low, high = items_of_ranks(rows, [n // 2 + 1, (n + 1) // 2])
    middle = np.asarray((low + high) / 2)
    return torch.from_numpy(middle.reshape(sizes.shape[:-1])) if np.count_nonzero(middle) == middle.size else None
