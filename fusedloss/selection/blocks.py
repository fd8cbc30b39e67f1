"""The CPU selection's passes over a matrix of rows, a cache-sized block at a time.

A value for each row is a column. Comparisons write marks of 0 and 1 as floats, because torch vectorises one only if its
result has the operands' dtype.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from .cut import SHRINK, sum_without_overflow, value_dtype
from .radix import Places

# About so many items make a block, or twice as many where that is little beside all of them.
# A float32 sum of its marks is exact.
BLOCK = 2**19
Side = Literal["above", "below"]


def item_of(rows: Tensor, rank: int | Tensor) -> Tensor:
    """Each row's item of a rank, by `topk` from the nearer end. That copies a whole row, with indices."""
    if isinstance(rank, Tensor):
        # Put as many infinities above each row's item as give all the same rank.
        first, last = map(int, rank.aminmax())
        is_above = torch.arange(last - first, dtype=rank.dtype, device="cpu") < last - rank
        padding = rows.new_full(is_above.shape, -math.inf).masked_fill_(is_above, math.inf)
        return item_of(torch.cat([rows, padding], 1), last)
    from_below = rows.shape[-1] + 1 - rank
    if rank <= from_below:
        return rows.topk(rank, sorted=False).values.amin(-1, keepdim=True)
    return rows.topk(from_below, largest=False, sorted=False).values.amax(-1, keepdim=True)


def count(rows: Tensor, compare: Callable[..., Tensor], pivot: Tensor) -> Tensor:
    """How many items of each row compare so with its pivot, in float64."""
    return _total(rows, [compare(block, at, out=marks).sum(1) for block, marks, at in _blocks(rows, pivot)])


def places_of(rows: Tensor, item: Tensor) -> Places:
    """Count around a given item of each row."""
    return Places(item.double(), count(rows, torch.gt, item), count(rows, torch.eq, item))


def least_above(rows: Tensor, bound: Tensor) -> Tensor:
    """Each row's smallest item that is above its bound."""
    found = [block.where(block > at, math.inf).amin(1) for block, _, at in _blocks(rows, bound)]
    return torch.cat(found).view(len(rows), -1).amin(1, keepdim=True)


def sums_between(rows: Tensor, low: Tensor, high: Tensor, has_low: bool, has_high: bool) -> tuple[Tensor, Tensor]:
    """`sum_without_overflow` of the items strictly between two bounds, of which either may be ignored."""

    def terms() -> Iterator[Tensor]:
        """An item that is left out becomes 0, or NaN if it is infinite."""
        for block, marks, bottom, top in _blocks(rows, low.to(value_dtype(rows)), high.to(value_dtype(rows))):
            kept = torch.gt(block, bottom, out=marks).mul_(block) if has_low else block
            if has_high:
                kept = torch.lt(block, top, out=torch.empty_like(marks) if has_low else marks).mul_(kept)
            yield kept

    total = _total(rows, [block.nansum(1) for block in terms()])
    if math.isfinite(total.sum()):
        return total, total * SHRINK
    sums = [sum_without_overflow(block.nan_to_num(0, math.inf, -math.inf)) for block in terms()]
    return _total(rows, [plain for plain, _ in sums]), _total(rows, [shrunk for _, shrunk in sums])


def sift(rows: Tensor, low: Tensor, high: Tensor, side: Side | None) -> tuple[Tensor, Tensor | None]:
    """The items above ``low`` and up to ``high``, one row's after another's, which is quick if they are few.

    For a ``side``, also each row's sum of the other items on that side. It is finite only if all the row's items are.
    """
    compare, far, near = (torch.le, high, low) if side == "below" else (torch.gt, low, high)
    found, sums = [], []
    for block, marks, outer, inner in _blocks(rows, far, near):
        flags = compare(block, outer, out=marks).char().sub_(compare(block, inner, out=marks).char())
        if side is not None:
            sums.append(marks.mul_(block).sum(1))
        found.append(block.take(_nonzero(flags.view(-1))))
    return torch.cat(found), _total(rows, sums) if sums else None


def _nonzero(flags: Tensor) -> Tensor:
    """The positions of sparse one-byte flags. Skipping the empty runs of eight first is several times as fast."""
    if len(flags) % 8:
        flags = torch.nn.functional.pad(flags, (0, -len(flags) % 8))
    runs = flags.view(torch.int64).nonzero().view(-1)
    run, within = flags.view(-1, 8).index_select(0, runs).nonzero().unbind(1)
    return within.add(runs.index_select(0, run), alpha=8)


def _blocks(rows: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Some rows or a piece of one, in the arithmetic dtype; room for its marks; and its part of each column."""
    room = 2 * BLOCK if rows.numel() >= 32 * BLOCK else BLOCK
    height, dtype, marks = max(round(room / rows.shape[1]), 1), value_dtype(rows), None
    whole = rows, *columns
    for some, *parts in zip(*[x.split(height) for x in whole], strict=True) if len(rows) > height else [whole]:
        for block in some.split(room, 1) if rows.shape[1] > room else [some]:
            if marks is None or marks.shape != block.shape:
                marks = torch.empty_like(block, dtype=dtype)
            yield block.to(dtype), marks, *parts


def _total(rows: Tensor, of_blocks: list[Tensor]) -> Tensor:
    """Add up the blocks' results for each row, in float64."""
    return torch.cat(of_blocks).view(len(rows), -1).sum(1, keepdim=True, dtype=torch.float64)
