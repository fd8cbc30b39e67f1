"""The CPU selection's work on one cache-sized block of rows.

It is done in NumPy, whose vectorised `partition` is about ten times as fast as `torch.kthvalue` and `torch.topk`, which
carry an index with every item.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .cut import SHRINK

Array: TypeAlias = NDArray[np.float64]
Ranks: TypeAlias = int | NDArray[np.int64]

# Items in one block. With fewer, threads spend much of their time handing over Python's lock.
BLOCK = 2**19
# NumPy vectorises along the axis that is contiguous. Rows up to this length fill its vectors better side by side.
_SHORT_ROW = 64


class Tally(NamedTuple):
    """How each row falls around two values. The tallies of a row's pieces add up."""

    above_low: Array
    at_low: Array
    above_high: Array
    at_high: Array
    sum_between: Array
    # The same sum of the items times SHRINK, which cannot overflow.
    shrunk_sum_between: Array
    # 0 unless an item is NaN.
    nans: Array


def as_array(items: Tensor) -> Array:
    """A view of the items, to be read through `widened`. NumPy has no bfloat16, so it gets their bits."""
    return (items.view(torch.uint16) if items.dtype == torch.bfloat16 else items).numpy()


def widened(block: Array) -> Array:
    """Part of `as_array` in float32, or float64 if it has that."""
    if block.itemsize > 2:
        return block
    return np.left_shift(block, 16, dtype=np.uint32).view("f") if block.dtype.kind == "u" else block.astype("f")


def items_of_ranks(rows: Array, ranks: list[Ranks]) -> list[Array]:
    """Each row's items of some ranks, of which the largest comes first. A rank is one for all rows, or one for each.

    This reorders the rows, so that each of those items lies where a sort would put it.
    """
    if isinstance(ranks[0], np.ndarray) or (rows.ndim > 1 and rows.shape[-1] <= _SHORT_ROW):
        rows.sort()
        return [rows[np.arange(len(rows)), -rank] for rank in ranks]
    found: dict[int, Array] = {}
    # One rank at a time, because a partition at several is not vectorised.
    for rank in dict.fromkeys(map(int, ranks)):
        rows.partition(-rank)
        found[rank], rows = rows[..., -rank].copy(), rows[..., rows.shape[-1] - rank + 1 :]
    return [found[int(rank)] for rank in ranks]


def side_by_side(rows: Array) -> Array:
    """The rows in the layout that suits a tally."""
    return np.asfortranarray(rows) if rows.shape[-1] <= _SHORT_ROW else rows


def tally_by_place(rows: Array, low_rank: int | None, high_rank: int | None) -> Tally | None:
    """The tally of rows that `items_of_ranks` has reordered, unless an item ties with an end or is NaN.

    It takes few operations, so that threads seldom wait for Python's lock. A rank of None stands for an infinite end.
    """
    length, none = rows.shape[-1], np.zeros(rows.shape[:-1])
    first, last = -1 if low_rank is None else length - low_rank, length - (high_rank or 0)
    between = rows[..., first + 1 : last]
    low, high = -np.inf if low_rank is None else rows[..., first], np.inf if high_rank is None else rows[..., last]
    is_clear = between.min(-1, initial=np.inf) > low
    if low_rank is not None:
        is_clear &= rows[..., :first].max(-1, initial=-np.inf) < low
    if high_rank is not None:
        is_clear &= (between.max(-1, initial=-np.inf) < high) & (rows[..., last + 1 :].min(-1, initial=np.inf) > high)
    if not np.all(is_clear & ((low < high) | (first == last))):
        return None
    counts = length - 1 - first, low_rank is not None, (high_rank or 1) - 1, high_rank is not None
    return Tally._make([*(none + count for count in counts), *_sums(between), none])


def tally(rows: Array, low: Array, high: Array | None) -> Tally:
    """Without ``high``, all that is above ``low`` is between."""
    if rows.ndim > 1:
        low, high = low[:, None], None if high is None else high[:, None]
    least = rows.min(-1, keepdims=rows.ndim > 1)
    none = above_high = at_high = np.zeros(rows.shape[:-1])
    if high is not None and (least > low).all():
        between, above_low, at_low = None, none + rows.shape[-1], none
    else:
        between = rows > low
        above_low, at_low = _count(between), _count(rows == low)
    if high is not None:
        below, at_high = rows < high, _count(rows == high)
        above_high = rows.shape[-1] - at_high - _count(below)
        between = below if between is None else np.logical_and(between, below, out=below)
    assert between is not None
    sums = none, none
    if np.count_nonzero(between):
        # Multiplying the bits clears an infinity too, and is several times as fast as `where`.
        sums = _sums((rows.view(f"i{rows.itemsize}") * between).view(rows.dtype))
    return Tally(above_low, at_low, above_high, at_high, *sums, np.isnan(least).reshape(none.shape))


def _count(flags: NDArray[np.bool_]) -> Array:
    if flags.ndim == 1:
        return np.array(np.count_nonzero(flags), np.float64)
    return flags.view(np.uint8).sum(-1, np.min_scalar_type(flags.shape[-1])).astype(np.float64)


def _sums(terms: Array) -> tuple[Array, Array]:
    """The float64 sums of the terms, and of the terms times SHRINK."""
    with np.errstate(all="ignore"):
        total = terms.sum(-1).astype(np.float64)
        if np.isfinite(total).all():
            return total, total * SHRINK
        terms = terms.astype(np.float64)
        return terms.sum(-1), (terms * SHRINK).sum(-1)
