"""Memory for the CPU engine: cache-sized blocks of a problem, and large outputs."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Iterator, Sequence

import numpy
import torch
from torch import Tensor

from ..core.types import Shape

# Bytes in one temporary of a block. Smaller blocks spend their time in Python and on waking threads, and larger ones
# fall out of the cache.
BLOCK_BYTES = 2**20
# torch's loops are several times slower along rows that are shorter than this.
SHORT_ROW = 16
Index = tuple[slice | Tensor, ...]

_HUGE_PAGE = 2**21
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


@functools.cache
def keep_temporaries_mapped() -> None:
    """glibc hands freed memory back to the system unless it has seen a larger block freed, so show it one.

    Otherwise the temporaries of each block are faulted in afresh, which can double the time. No page is touched here.
    """
    numpy.empty(24 * BLOCK_BYTES, numpy.uint8)


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor. A large one asks Linux for huge pages, as NumPy's arrays do.

    Faulting in fresh 4 KB pages takes longer than all the arithmetic of a loss.
    """
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if _madvise is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def split(shape: Shape, order: list[int], room: int) -> Iterator[Index]:
    """Even blocks of at most `room` elements that cover `shape`. `order` lists its axes from slowest to fastest."""
    ranges: list[list[slice]] = [[] for _ in shape]
    for axis in reversed(order):
        pieces = -(-shape[axis] // max(room, 1))
        step = -(-shape[axis] // pieces)
        ranges[axis] = [slice(start, start + step) for start in range(0, shape[axis], step)]
        room = room // step if pieces == 1 else 0
    places = [order.index(axis) for axis in range(len(shape))]
    for combination in itertools.product(*(ranges[axis] for axis in order)):
        yield tuple(combination[place] for place in places)


def split_rows(rows: Tensor, shape: Shape, order: list[int], room: int) -> Iterator[Index]:
    """Like `split`, for the given entries of the first axis alone."""
    if len(rows):
        for first, *rest in split((len(rows), *shape[1:]), [0, *(axis for axis in order if axis)], room):
            chosen = rows[first]
            yield (slice(int(chosen), int(chosen) + 1) if len(chosen) == 1 else chosen, *rest)


def narrowed(index: Index, extent: Sequence[int]) -> Index:
    """`index` for a tensor that may be broadcast along some axes."""
    return tuple(slice(None) if size == 1 else part for part, size in zip(index, extent, strict=True))
