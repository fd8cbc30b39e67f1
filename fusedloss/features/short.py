"""Shortcuts for small CPU calls with no mask or weights, where a few plain operators beat the fixed cost of a plan.

Each returns None unless its result is exactly right, and the plan then takes the call.
"""

import math

import torch
from torch import Tensor

from ..core import probes
from ..families import IDENTITY
from ..problem.describe import Problem
from ..problem.jobs import Operands
from ..reference.tails import in_rows
from ..selection import Window
from ..selection.window import kept_ranks, read_on_host

_MOST_ELEMENTS = 2**16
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
    rows, n = items.detach(), items.shape[-1]
    dropped, last, k, mean, is_tail = kept_ranks(n, read_on_host(window))
    if k != last - dropped or not rows.max().item() < math.inf:
        return None
    # The few items at the ends are picked out: those that a tail keeps, or those that any other window drops.
    terms = items
    for size, largest in [(k, True)] if is_tail else [(dropped, True), (n - last, False)]:
        if size:
            picked, places = (items if is_tail else rows).topk(int(size), largest=largest, sorted=False)
            if _splits_a_tie(rows, picked.detach(), largest):
                return None
            terms = picked if is_tail else terms.scatter(-1, places, 0)
    value = terms.sum(-1) / k if mean else terms.sum(-1)
    return value if math.isfinite((value.detach().sum() if value.dim() else value).item()) else None


def _splits_a_tie(rows: Tensor, picked: Tensor, largest: bool) -> bool:
    """Whether an item that was not picked equals one that was."""
    compare, edge = (torch.ge, picked.amin(-1, keepdim=True)) if largest else (torch.le, picked.amax(-1, keepdim=True))
    return compare(rows, edge, out=torch.empty_like(rows)).sum().item() != picked.numel()


def median(problem: Problem, operands: Operands) -> Tensor | None:
    """Each row's median |r|, if none is 0 and nothing is infinite."""
    if not _is_simple(problem, operands) or operands.y_pred is None or operands.target is None:
        return None
    sizes = in_rows(problem, (operands.target - operands.y_pred).abs_())
    if not sizes.max().item() < 2.0**126:
        return None
    # Of two middle items, torch's median is the smaller.
    middle = _lower_median(sizes)
    if sizes.shape[-1] % 2 == 0:
        middle = (middle - _lower_median(sizes.neg_())) / 2
    return middle if middle.all() else None


def _lower_median(rows: Tensor) -> Tensor:
    return rows.median() if rows.dim() == 1 else rows.median(-1).values
