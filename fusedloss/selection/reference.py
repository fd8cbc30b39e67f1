"""The reference selection: a sort, in operators that every device and every torch transform supports."""

import math

import torch
from torch import Tensor

from .cut import Boundary, conclude, sum_without_overflow
from .scalars import Scalar
from .window import Window, kept_ranks


def select_torch(items: Tensor, count: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
    """Select by sorting, without reading any value on the host."""
    # One more masked item gives an empty row a lower end, with no branch on the length.
    padded = torch.nn.functional.pad(items, (0, 1), value=-math.inf)
    length = torch.full(items.shape[:-1], items.shape[-1], dtype=torch.float64, device=items.device)
    n = length if count is None else count.expand_as(length)
    kept = kept_ranks(n, window)
    descending = padded.sort(descending=True).values

    def item_of(rank: Scalar) -> Tensor:
        position = (torch.zeros_like(n) + rank - 1).long().clamp(min=0)
        return descending.gather(-1, position.unsqueeze(-1))

    def counted(marks: Tensor) -> Tensor:
        return marks.sum(-1).double()

    low = item_of(kept.last)
    high = item_of(kept.dropped + 1).masked_fill((torch.zeros_like(n) == kept.dropped).unsqueeze(-1), math.inf)
    is_between = (padded > low) & (padded < high)
    boundary = Boundary(
        low.squeeze(-1).double().masked_fill(padded.isnan().any(-1), math.nan),
        counted(is_between),
        counted(padded == low),
        *sum_without_overflow(padded.where(is_between, 0)),
        high=high.squeeze(-1).double(),
        above_high=counted(padded > high),
        at_high=counted(padded == high),
    )
    return conclude(items, boundary, kept, length + 1 - n)
