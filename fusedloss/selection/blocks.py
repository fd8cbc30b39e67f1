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

BLOCK = 2**18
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

    This reorders the rows.
    """
    if isinstance(ranks[0], np.ndarray) or (rows.ndim > 1 and rows.shape[-1] <= _SHORT_ROW):
        rows.sort()
        return [rows[:, -rank] if isinstance(rank, int) else rows[np.arange(len(rows)), -rank] for rank in ranks]
    found = []
    for rank in ranks:
        # One rank at a time, because a partition at several is not vectorised.
        rows.partition(-rank)
        found.append(rows[..., -rank].copy())
        rows = rows[..., -rank:]
    return found


def tally(rows: Array, low: Array, high: Array | None) -> Tally:
    """Without ``high``, all that is above ``low`` is between."""
    if rows.ndim > 1:
        low, high = low[:, None].copy(), None if high is None else high[:, None].copy()
        rows = np.asfortranarray(rows) if rows.shape[-1] <= _SHORT_ROW else rows
    between = rows > low
    above_low, at_low = _count(between), _count(rows == low)
    above_high = at_high = 0 * at_low
    if high is not None:
        above_high, at_high = _count(rows > high), _count(rows == high)
        between &= rows < high
    total, shrunk = _sums(rows, between) if np.count_nonzero(between) else (0.0 * at_low, 0.0 * at_low)
    return Tally(above_low, at_low, above_high, at_high, total, shrunk, np.isnan(rows.max(-1)))


def _count(flags: NDArray[np.bool_]) -> Array:
    if flags.ndim == 1:
        return np.float64(np.count_nonzero(flags))
    return flags.view(np.uint8).sum(-1, np.min_scalar_type(flags.shape[-1])).astype(np.float64)


def _sums(rows: Array, flags: NDArray[np.bool_]) -> tuple[Array, Array]:
    """The float64 sums of the flagged items, and of those items times SHRINK."""
    # Multiplying the bits clears an infinity too, and is several times as fast as `where`.
    terms = (rows.view(f"i{rows.itemsize}") * flags).view(rows.dtype)
    with np.errstate(all="ignore"):
        total = terms.sum(-1).astype(np.float64)
        if np.isfinite(total).all():
            return total, total * SHRINK
        terms = terms.astype(np.float64)
        return terms.sum(-1), (terms * SHRINK).sum(-1)
