"""The eager selection for CPU tensors: find the window's ends in each row, and then count and add up around them."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .blocks import BLOCK, Array, Ranks, Tally, as_array, items_of_ranks, side_by_side, tally, tally_by_place, widened
from .bracket import Map, guess_items
from .cut import Boundary, conclude, value_dtype
from .radix import count_first_digit, radix_select
from .reference import select_torch
from .scalars import Scalar, where
from .window import Kept, Window, kept_ranks, read_on_host

# Rows up to this length are copied and partitioned.
DIRECT_MAX = 2**19
# NumPy lets go of Python's lock only within each operation, so more threads would wait for each other.
_MOST_THREADS = 8


class _Ends(NamedTuple):
    """The ranks of the smallest and the largest item kept. None for an end at which no row drops anything."""

    low: Ranks | None
    high: Ranks | None

    def of(self, rows: int | slice) -> "_Ends":
        """Those of some rows, or of one."""
        if isinstance(rows, slice):
            return _Ends(*[x[rows] if isinstance(x, np.ndarray) else x for x in self])
        return _Ends(*[int(x[rows]) if isinstance(x, np.ndarray) else x for x in self])


# The two ends of each row, and its tally around them.
_Found = tuple[Array, ...]


def select_cpu(items: Tensor, count: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
    """Select from a CPU tensor, reading values on the host."""
    if not items.numel():
        return select_torch(items, count, window)
    length, is_batch = items.shape[-1], items.dim() > 1
    n = length if count is None else count if is_batch else count.item()
    kept = kept_ranks(n, read_on_host(window))
    ends = _ends(kept, n)
    if not is_batch and length <= DIRECT_MAX:
        found: list[Scalar] = list(map(float, _of_short_rows(as_array(items), ends)))
    else:
        table = _of_rows(items.view(-1, length), ends)
        found = list(torch.from_numpy(table).view(-1, *items.shape[:-1])) if is_batch else table[:, 0].tolist()
    low, high, above_low, at_low, above_high, at_high, total, shrunk, nans = found
    between = (above_low - above_high - at_high) * (low < high)
    boundary = Boundary(where(nans > 0, math.nan, low), between, at_low, total, shrunk, high, above_high, at_high)
    return conclude(items, boundary, kept, length - n)


def _ends(kept: Kept, n: Scalar) -> _Ends:
    drops_low, drops_high = kept.k + kept.dropped != n, kept.dropped > 0
    if not isinstance(n, Tensor):
        return _Ends(max(int(kept.last), 1) if drops_low else None, int(kept.dropped) + 1 if drops_high else None)
    low, high = (
        (torch.zeros_like(n) + x).long().clamp_(min=1).flatten().numpy() for x in (kept.last, kept.dropped + 1)
    )
    return _Ends(low if np.any(np.asarray(drops_low)) else None, high if np.any(np.asarray(drops_high)) else None)


@contextmanager
def _threads(elements: int) -> Iterator[Map]:
    """A `map` on as many threads as torch uses, and as have four blocks to work on."""
    threads = min(torch.get_num_threads(), _MOST_THREADS, elements // (4 * BLOCK))
    if threads < 2:
        yield map
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield pool.map


def _of_rows(items: Tensor, ends: _Ends) -> Array:
    """A `_Found` as a float64 table, with a column for each row of a matrix."""
    rows, step = as_array(items), BLOCK // items.shape[1]
    table = np.empty((2 + len(Tally._fields), len(rows)))

    def fill(start: int) -> None:
        chosen = slice(start, start + step) if step > 1 else start
        table[:, chosen] = _of_short_rows(rows[chosen], ends.of(chosen))

    with _threads(rows.size) as each:
        if items.shape[1] <= DIRECT_MAX:
            list(each(fill, range(0, len(rows), max(step, 1))))
        else:
            for i, row in enumerate(items):
                table[:, i] = _of_long_row(row, ends.of(i), each)
    return table


def _of_short_rows(rows: Array, ends: _Ends) -> _Found:
    rows = rows.copy() if rows.itemsize > 2 else widened(rows)
    ranks = [rank for rank in ends if rank is not None]
    found = items_of_ranks(rows, ranks) if ranks else []
    low = np.full(rows.shape[:-1], -math.inf, rows.dtype) if ends.low is None else found[0]
    high = None if ends.high is None else found[-1]
    rows, counted = side_by_side(rows), None
    if not isinstance(ends.low, np.ndarray) and not isinstance(ends.high, np.ndarray):
        counted = tally_by_place(rows, ends.low, ends.high)
    return low, np.full(rows.shape[:-1], math.inf) if high is None else high, *(counted or tally(rows, low, high))


def _of_long_row(items: Tensor, ends: _Ends, each: Map) -> _Found:
    row, ranks = as_array(items), [int(rank) for rank in ends if rank is not None]

    def around(found: list[Array]) -> tuple[_Found, bool]:
        """The result if those are the items of `ranks`, and whether they are."""
        low = np.array(-math.inf, "f") if ends.low is None else found[0]
        high = None if ends.high is None else found[-1]
        pieces = each(lambda start: tally(widened(row[start : start + BLOCK]), low, high), range(0, len(row), BLOCK))
        with np.errstate(all="ignore"):
            total = Tally(*map(np.sum, zip(*pieces, strict=True)))
        places = (ends.low, total.above_low, total.at_low), (ends.high, total.above_high, total.at_high)
        is_right = bool(total.nans) or all(rank is None or above < rank <= above + at for rank, above, at in places)
        return (low, np.array(math.inf) if high is None else high, *total), is_right

    # The median's two items share a bracket.
    groups = [ranks] if len(ranks) == 2 and ranks[0] - ranks[1] <= 1 else [[rank] for rank in ranks]
    result, is_right = around([item for group in groups for item in guess_items(row, group, each)])
    if is_right:
        return result
    exact = radix_select(items, items.new_tensor(ranks, dtype=torch.int64), count_first_digit(items)).item
    return around(list(exact.to(value_dtype(items)).numpy()))[0]
