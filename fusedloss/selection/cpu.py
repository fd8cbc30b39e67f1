"""The eager selection for CPU tensors: find the window's ends in each row, and add up what lies between them."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import blocks, bracket
from .blocks import Side
from .bracket import Found
from .cut import SHRINK, Boundary, conclude, value_dtype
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
    zero = torch.zeros((len(rows), 1), dtype=torch.float64, device="cpu")
    least = functools.cache(lambda: rows.amin(1, keepdim=True).to(value_dtype(rows)))

    # An end at which no row drops anything is infinite, and needs no search.
    drops_low, drops_high = _any(kept.k + kept.dropped != n), _any(kept.dropped > 0)
    ends = (kept.dropped + 1, drops_high), (where(kept.last > 0, kept.last, 1), drops_low)
    ranks = [rank for rank, drops in ends if drops]
    # With one end and no mask, the search may add up the kept items on its way.
    side: Side | None = None if len(ranks) != 1 or _any(n != length) else "above" if drops_low else "below"
    found, total = _find(rows, ranks, least, side) if ranks else Found([])
    # A total shows all items to be finite, which is all that is asked of the least.
    lowest = least() if total is None else zero
    has_low = drops_low or _any(lowest.isneginf())
    high = found[0] if drops_high else Places(zero + math.inf, zero, zero)
    if drops_low:
        low = found[-1]
    elif has_low:
        low = blocks.places_of(rows, torch.full_like(lowest, -math.inf))
    else:
        low = Places(zero - math.inf, zero + length, zero)

    between = (low.above - high.above - high.ties).clamp_(min=0)
    if total is not None:
        sums = total, total * SHRINK
    else:
        sums = blocks.sums_between(rows, low.item, high.item, has_low, drops_high) if between.any() else (zero, zero)
    columns = low.item.masked_fill(lowest.isnan(), math.nan), between, low.ties, *sums, *high
    return conclude(rows, Boundary(*map(float, columns)) if as_floats else Boundary(*columns), kept, length - n)


def _any(condition: bool | Tensor) -> bool:
    return bool(condition.any()) if isinstance(condition, Tensor) else condition


def _find(rows: Tensor, ranks: list[Scalar], least: Callable[[], Tensor], side: Side | None) -> Found:
    """The items of one or two ascending ranks. A rank is one for all rows, or a column."""
    if len(ranks) == 2 and not _any(ranks[0] != ranks[1]):
        return Found(_find(rows, ranks[:1], least, None).places * 2)
    length, is_large = rows.shape[1], rows.numel() > DIRECT_MAX
    columns = (torch.zeros((len(rows), 1), dtype=torch.float64, device="cpu") + rank for rank in ranks)
    if is_large and length >= _BRACKET_MIN:
        if _any(ranks[-1] > ranks[0] + 1):
            return Found([bracket.find(rows, [rank], least).places[0] for rank in columns])
        return bracket.find(rows, list(columns), least, side)
    if is_large and length <= _SHORT_MAX:
        ascending = _sorted_side_by_side(rows)
        items = [ascending.gather(1, (length - rank).long()) for rank in columns]
    else:
        items = [blocks.item_of(rows, rank if isinstance(rank, Tensor) else int(rank)) for rank in ranks]
    return Found([blocks.places_of(rows, item.to(value_dtype(rows))) for item in items])


def _sorted_side_by_side(rows: Tensor) -> Tensor:
    """An odd-even transposition sort, which puts neighbours in order in all the rows at once."""
    rows = rows.clone()
    for turn in range(rows.shape[1]):
        left, right = rows[:, turn % 2 : -1 : 2], rows[:, turn % 2 + 1 :: 2]
        smaller = left.minimum(right)
        torch.maximum(left, right, out=right)
        left.copy_(smaller)
    return rows
