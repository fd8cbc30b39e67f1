"""The items of a loss as rows for a selection, and the differentiable sum of those that it keeps."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core import probes
from ..core.arithmetic import EAGER, Arithmetic, widest
from ..core.cut import read_cut, shares
from ..families import Family
from ..families.family import Curve
from ..problem.describe import Problem
from ..problem.inputs import extent_of
from . import analytic

# The items as they were ranked, each row's value, and its cut.
Ranking = tuple[Tensor, Tensor, Tensor]


def any_unmasked(problem: Problem, mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Whether the mask leaves an element in each slice over `axes`. The result broadcasts to their extent."""
    mask = mask.reshape(extent_of(mask, len(problem.shape))).bool()
    return mask.any(axes, keepdim=True) if axes else mask


def in_rows(problem: Problem, x: Tensor) -> Tensor:
    """`x`, which has an entry for each item, with each row along the last axis."""
    rows = problem.row_axes
    if not rows:
        return x if x.dim() == 1 else x.reshape(-1)
    return x.movedim(rows, tuple(range(len(rows)))).reshape(*problem.row_extent, problem.row_length)


def _from_rows(problem: Problem, x: Tensor, like: Tensor) -> Tensor:
    rows, front = problem.row_axes, tuple(range(len(problem.row_axes)))
    return x.reshape(like.movedim(rows, front).shape).movedim(front, rows) if rows else x.reshape(like.shape)


def rows(problem: Problem, items: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """What a selection takes: the `loss` of `problem` in rows, with -inf for what is masked, and each row's count."""
    items, count = items.detach(), None
    if mask is not None:
        valid = any_unmasked(problem, mask, problem.axes or ()).expand(problem.result_extent).reshape(items.shape)
        items = torch.where(valid, items, -torch.inf)
        count = in_rows(problem, valid).sum(-1).to(widest(items.device))
    return in_rows(problem, items).contiguous(), count


def kept_sum(problem: Problem, items: Tensor, ranked: Tensor, cut: Tensor) -> Tensor:
    """For each row, the differentiable `items` weighted by the shares of their `ranked` values."""
    entries = cut.to(problem.dtype).unbind(-1)
    share = shares(ranked.to(problem.dtype), read_cut(entries, problem.window != "tail"), EAGER)
    with probes.saved_exactly():
        terms = torch.where(share != 0, items.to(share.dtype), 0) * share
    return in_rows(problem, terms).sum(-1) if problem.row_axes else terms.sum()


def _stand_in(total: Tensor, value: Tensor, ops: Arithmetic) -> Curve:
    return lambda: value, lambda: torch.ones_like(total)


_STAND_IN = Family(_stand_in, lambda kernels: None)


def value(
    problem: Problem, items: Tensor, mask: Tensor | None, rank: Callable[[Tensor, Tensor | None], Ranking]
) -> Tensor:
    """What `rank` keeps of each row of `items`, which are the `loss` of `problem`."""
    ranked, selected, cut = rank(*rows(problem, items, mask))
    total = kept_sum(problem, items, _from_rows(problem, ranked, items), cut)
    # The selection's own value is kept: it is exact where that sum would meet infinities of both signs.
    return analytic.rho(_STAND_IN, total, [selected])
