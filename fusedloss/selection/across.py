"""The selection over the items of all ranks of a process group."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .cut import Boundary, conclude, value_dtype
from .radix import count_first_digit, radix_select, sums_between
from .tail import Tail
from .window import Window, kept_ranks


def sum_across(x: Tensor, groups: Sequence["dist.ProcessGroup"]) -> Tensor:
    """Add to ``x``, in place, its counterparts on the other ranks."""
    for group in groups:
        dist.all_reduce(x, group=group)
    return x


def select_across(
    items: Tensor, count: Tensor | None, window: Window, *groups: "dist.ProcessGroup"
) -> tuple[Tensor, Tensor]:
    """Select from one row as if the ranks' items were joined, exchanging only counts and sums.

    Several ``groups`` are the axes of a mesh. Every rank must call it with the same ``window``. Their dtypes may
    differ: what they exchange does not depend on it, because a rank could not learn the others' without waiting for its
    device. All get the same value, rounded to the `value_dtype` of their own items.
    """
    pool = partial(sum_across, groups=groups)
    unmasked = items.new_full((1,), items.shape[0], dtype=torch.int64) if count is None else count.long().reshape(1)
    counts = torch.cat([unmasked, count_first_digit(items)])
    pool(counts)
    n, histogram = counts[0].double(), counts[1:]
    kept, has_high = kept_ranks(n, window), not isinstance(window, Tail)
    ranks = [torch.zeros_like(n) + rank for rank in ([kept.last, kept.dropped + 1] if has_high else [kept.last])]
    ends, above, ties = radix_select(items, torch.stack(ranks), histogram, pool)

    sums = sums_between(items, ends[0], ends[1] if has_high else None)
    pool(sums)
    plain, shrunk, nans = sums
    boundary = Boundary(torch.where(nans > 0, math.nan, ends[0]), above[0], ties[0], plain, shrunk)
    if has_high:
        between = (above[0] - above[1] - ties[1]).clamp(min=0)
        boundary = boundary._replace(between=between, high=ends[1], above_high=above[1], at_high=ties[1])
    value, cut = conclude(items, boundary, kept, histogram.sum() - n)

    low, share_between, share_at_low, high, share_at_high, k = cut
    low, share_at_low = _outwards(value_dtype(items), low, share_at_low, -math.inf)
    high, share_at_high = _outwards(value_dtype(items), high, share_at_high, math.inf)
    return value, torch.stack([low, share_between, share_at_low, high, share_at_high, k])


def _outwards(dtype: torch.dtype, end: Tensor, share: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """An end and its share for a rank that compares in ``dtype``, which may not hold an item from another rank.

    Rounded to the nearest, that end could tie with this rank's items. It moves towards ``limit`` and loses its share.
    """
    nearest = end.to(dtype)
    is_inside = nearest > end if limit < 0 else nearest < end
    moved = torch.where(is_inside, nearest.nextafter(nearest.new_full((), limit)), nearest).double()
    return moved, torch.where((moved < end) | (moved > end), 0.0, share)
