"""The eager selection for CPU tensors: find the window's ends in each row, and add up what lies between them."""

import math

import torch
from torch import Tensor

from . import blocks, bracket
from .cut import Boundary, conclude, value_dtype
from .radix import Places
from .reference import select_torch
from .scalars import Scalar, where
from .window import Window, kept_ranks, read_on_host

# Up to so many items in all, the many small operations of a bracket cost more than they save.
DIRECT_MAX = 2**16
# Rows up to this length are laid side by side, so that torch's vectors run across them.
_SHORT_MAX = 32
# In a shorter row, a bracket's few items would be too large a part.
_BRACKET_MIN = 128


def select_cpu(items: Tensor, count: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
    """Select from a CPU tensor, reading values on the host."""
    if not items.numel():
        return select_torch(items, count, window)
    length, window = items.shape[-1], read_on_host(window)
    if items.dim() == 1:
        return _select(items[None], length if count is None else count.item(), window, as_floats=True)
    # Taking only so many rows at once bounds the memory for their own numbers.
    step = max(2**20 // max(length, 16), 2**12)
    groups, shape = items.view(-1, length).split(step), items.shape[:-1]
    counts = [length] * len(groups) if count is None else count.reshape(-1, 1).split(step)
    values, cuts = zip(*[_select(rows, n, window) for rows, n in zip(groups, counts, strict=True)], strict=True)
    # Autograd would not let a caller change a view in place.
    return torch.cat(values).view(shape).clone(), torch.cat(cuts).view(*shape, -1)


def _select(rows: Tensor, n: Scalar, window: Window, as_floats: bool = False) -> tuple[Tensor, Tensor]:
    """Select from a matrix whose rows have ``n`` unmasked items. A lone row is quicker to conclude in floats."""
    length, kept = rows.shape[1], kept_ranks(n, window)
    if length <= _SHORT_MAX and rows.numel() > DIRECT_MAX:
        # Torch would transpose a plain matrix on one thread.
        rows = rows[None].mT.contiguous().mT[0]
    least = rows.amin(1, keepdim=True).to(value_dtype(rows))
    zero = torch.zeros_like(least, dtype=torch.float64)

    # An end at which no row drops anything is infinite, and needs no search.
    drops_low, drops_high = _any(kept.k + kept.dropped != n), _any(kept.dropped > 0)
    has_low = drops_low or _any(least.isneginf())
    ends = (kept.dropped + 1, drops_high), (where(kept.last > 0, kept.last, 1), drops_low)
    ranks = [rank for rank, drops in ends if drops]
    found = _find(rows, ranks, least) if ranks else []
    high = found[0] if drops_high else Places(zero + math.inf, zero, zero)
    if drops_low:
        low = found[-1]
    elif has_low:
        low = blocks.places_of(rows, torch.full_like(least, -math.inf))
    else:
        low = Places(zero - math.inf, zero + length, zero)

    between = (low.above - high.above - high.ties).clamp_(min=0)
    sums = blocks.sums_between(rows, low.item, high.item, has_low, drops_high) if between.any() else (zero, zero)
    columns = low.item.masked_fill(least.isnan(), math.nan), between, low.ties, *sums, *high
    return conclude(rows, Boundary(*map(float, columns)) if as_floats else Boundary(*columns), kept, length - n)


def _any(condition: bool | Tensor) -> bool:
    return bool(condition.any()) if isinstance(condition, Tensor) else condition


def _find(rows: Tensor, ranks: list[Scalar], least: Tensor) -> list[Places]:
    """The items of one or two ascending ranks. A rank is one for all rows, or a column."""
    if len(ranks) == 2 and not _any(ranks[0] != ranks[1]):
        return _find(rows, ranks[:1], least) * 2
    length, is_large = rows.shape[1], rows.numel() > DIRECT_MAX
    columns = (torch.zeros_like(least, dtype=torch.float64) + rank for rank in ranks)
    if is_large and length >= _BRACKET_MIN:
        if _any(ranks[-1] > ranks[0] + 1):
            return [bracket.find(rows, [rank], least)[0] for rank in columns]
        return bracket.find(rows, list(columns), least)
    is_short = is_large and length <= _SHORT_MAX
    if is_short or isinstance(ranks[0], Tensor):
        ascending = _sorted_side_by_side(rows) if is_short else rows.sort().values
        items = [ascending.gather(1, (length - rank).long()) for rank in columns]
    else:
        items = [blocks.item_of(rows, int(rank)) for rank in ranks]
    return [blocks.places_of(rows, item.to(least.dtype)) for item in items]


def _sorted_side_by_side(rows: Tensor) -> Tensor:
    """An odd-even transposition sort, which puts neighbours in order in all the rows at once."""
    rows = rows.clone()
    for turn in range(rows.shape[1]):
        left, right = rows[:, turn % 2 : -1 : 2], rows[:, turn % 2 + 1 :: 2]
        smaller = left.minimum(right)
        torch.maximum(left, right, out=right)
        left.copy_(smaller)
    return rows
