"""The selection over the items of all ranks of a process group."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .radix import radix_boundary
from .tail import Tail, conclude, tail_size


def select_across(items: Tensor, count: Tensor | None, tail: Tail, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    """Select as if the ranks' items were joined, exchanging only counts and one sum.

    Every rank of ``group`` must call it, with the same dtype and ``tail``, and gets the same result.
    """
    pool = partial(dist.all_reduce, group=group)
    length = items.new_full((), items.shape[0], dtype=torch.float64)
    sizes = torch.stack([length, length if count is None else count])
    pool(sizes)
    length, n = sizes
    k, rank = tail_size(n, tail)
    return conclude(items, radix_boundary(items, rank, pool), k, length - n, tail)
