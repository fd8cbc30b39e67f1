"""The selection over the items of all ranks of a process group."""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .cut import conclude, value_dtype
from .radix import count_first_digit, radix_boundary
from .tail import Tail
from .window import kept_ranks


def select_across(items: Tensor, count: Tensor | None, tail: Tail, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    """Select as if the ranks' items were joined, exchanging only counts and sums.

    Every rank of ``group`` must call it with the same ``tail``. Their dtypes may differ: what they exchange does not
    depend on it, because a rank could not learn the others' without waiting for its device. All get the same value,
    rounded to the `value_dtype` of their own items.
    """
    pool = partial(dist.all_reduce, group=group)
    unmasked = items.new_full((1,), items.shape[0], dtype=torch.int64) if count is None else count.long().reshape(1)
    counts = torch.cat([unmasked, count_first_digit(items)])
    pool(counts)
    n, histogram = counts[0].double(), counts[1:]
    kept = kept_ranks(n, tail)
    rank = torch.zeros_like(n) + kept.last
    value, cut = conclude(items, radix_boundary(items, rank, histogram, pool), kept, histogram.sum() - n)
    return value, _cut_for(value_dtype(items), cut)


def _cut_for(dtype: torch.dtype, cut: Tensor) -> Tensor:
    """The cut for a rank that compares in ``dtype``, which may not hold a threshold that came from another rank.

    Rounded to the nearest, that threshold could tie with this rank's items. It is rounded down, and gives ties nothing.
    """
    threshold, share_above, share_at, *rest = cut
    nearest = threshold.to(dtype)
    floor = torch.where(nearest > threshold, nearest.nextafter(nearest.new_full((), -math.inf)), nearest).double()
    return torch.stack([floor, share_above, torch.where(floor < threshold, 0.0, share_at), *rest])
