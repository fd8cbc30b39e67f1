"""The reference selection: a sort, in operators that every device and every torch transform supports."""

import math

import torch
from torch import Tensor

from .tail import Boundary, Tail, conclude, sum_without_overflow, tail_size


def select_torch(items: Tensor, count: Tensor | None, tail: Tail) -> tuple[Tensor, Tensor]:
    """Select by sorting, without reading any value on the host. Leading axes, if any, are separate selections."""
    # One more masked item gives an empty input a threshold, with no branch on the length.
    padded = torch.nn.functional.pad(items, (0, 1), value=-math.inf)
    length = torch.full(items.shape[:-1], items.shape[-1], dtype=torch.float64, device=items.device)
    n = length if count is None else count.expand_as(length)
    k, rank = tail_size(n, tail)
    position = (rank.long() - 1).clamp(min=0).unsqueeze(-1)
    threshold = padded.sort(descending=True).values.gather(-1, position)
    is_above = padded > threshold
    sums = sum_without_overflow(padded.where(is_above, 0))
    parts = threshold.squeeze(-1), is_above.sum(-1), (padded == threshold).sum(-1), *sums
    has_nan = padded.isnan().any(-1)
    boundary = Boundary(*[torch.where(has_nan, math.nan, part.double()) for part in parts])
    return conclude(items, boundary, k, length + 1 - n, tail)
