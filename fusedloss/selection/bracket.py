"""Find the items of given ranks in a row that is too long to copy, by keeping only those between two sampled pivots."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .blocks import BLOCK, Array, items_of_ranks, widened

SAMPLE_MAX = 2**16
# At most a 40th of a row lies between the pivots, unless it is short enough to have a smaller sample.
_SPARE_ROOM = 2**18

_Result = TypeVar("_Result")


class Map(Protocol):
    """`map`, or that of a pool of threads."""

    def __call__(self, work: Callable[[int], _Result], starts: Iterable[int], /) -> Iterator[_Result]: ...


@functools.lru_cache(maxsize=4)
def sample_positions(length: int) -> NDArray[np.int64]:
    """One position in each of many equal stretches. They are scattered, as a fixed stride fails on periodic data."""
    size = min(SAMPLE_MAX, int(length ** (2 / 3)))
    scatter = np.random.default_rng(0).random(size, np.float32)
    return ((np.arange(size, dtype=np.float64) + scatter) * (length / size)).astype(np.int64)


def guess_items(row: Array, ranks: list[int], each: Map) -> list[Array]:
    """The items of some neighbouring ranks, unless the sample misleads. The caller must check them."""
    low, high = _pivots(row, ranks[0])
    if not low < high:
        return [low] * len(ranks)
    room = len(row) // 40 + _SPARE_ROOM

    def sift(start: int) -> tuple[int, Array]:
        nonlocal room
        block = widened(row[start : start + BLOCK])
        reached = block >= high
        is_inside = (block > low) ^ reached
        room -= int(np.count_nonzero(is_inside))
        return int(np.count_nonzero(reached)), block.take(np.flatnonzero(is_inside) if room >= 0 else [])

    counts, pieces = zip(*each(sift, range(0, len(row), BLOCK)), strict=True)
    inside, left = np.concatenate(pieces), [rank - sum(counts) for rank in ranks]
    # Many items may tie with a pivot, so that is the guess for a rank which is not inside.
    return [high if rank < 1 else low if rank > len(inside) else items_of_ranks(inside, [rank])[0] for rank in left]


def _pivots(row: Array, rank: int) -> tuple[Array, Array]:
    """Two values that lie either side of the item of ``rank``, unless the sample is five deviations off."""
    sample = widened(row.take(sample_positions(len(row))))
    size, fraction = len(sample), rank / len(row)
    expected = size * fraction
    margin = 5 * math.sqrt(expected * (1 - fraction)) + 8
    low_rank, high_rank = math.ceil(expected + margin), math.floor(expected - margin)
    infinity = np.array(math.inf, sample.dtype)
    low = items_of_ranks(sample, [low_rank])[0] if low_rank <= size else -infinity
    return low, items_of_ranks(sample, [high_rank])[0] if high_rank >= 1 else infinity
