"""The eager selection for CPU tensors: a sampled bracket around the threshold, then one sweep in cache-sized blocks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .cut import Boundary, conclude, value_dtype
from .radix import count_first_digit, radix_boundary, sums_above
from .tail import Tail
from .window import kept_ranks, read_on_host

DIRECT_MAX = 2**14
SHORT_TAIL_DIRECT_MAX = 2**17
BLOCK = 2**18
SAMPLE_MAX = 2**16


class _Found(NamedTuple):
    """A `Boundary` that has been read on the host."""

    threshold: float
    above: float
    ties: float
    sum_above: float


_NAN = _Found(math.nan, math.nan, math.nan, math.nan)


def select_cpu(items: Tensor, count: Tensor | None, tail: Tail) -> tuple[Tensor, Tensor]:
    """Select from a CPU tensor, reading values on the host."""
    length = items.shape[0]
    n = length if count is None else count.item()
    kept = kept_ranks(n, read_on_host(tail))
    found = _boundary(items, int(kept.last)) if kept.last else _Found(-math.inf, 0, length, 0.0)
    shrunk = None
    if math.isfinite(found.threshold) and not math.isfinite(abs(found.sum_above) + kept.k * abs(found.threshold)):
        shrunk = sums_above(items, found.threshold)[1].item()
    return conclude(items, Boundary(*found, shrunk), kept, length - n)


def sample_positions(length: int) -> Tensor:
    """One position in each of many equal stretches. They are scattered, as a fixed stride fails on periodic data."""
    size = min(SAMPLE_MAX, int(length ** (2 / 3)))
    stretch = length / size
    scatter = torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return torch.arange(size, dtype=torch.float64, device="cpu").add_(scatter).mul_(stretch).long()


def _boundary(items: Tensor, rank: int) -> _Found:
    length = items.shape[0]
    # For up to a 64th of the items, topk keeps a heap instead of partitioning, and stays ahead for longer.
    if length <= (SHORT_TAIL_DIRECT_MAX if rank * 64 <= length else DIRECT_MAX):
        return _direct_boundary(items, rank)
    # Autocast refuses to join float16 pieces when its own dtype is bfloat16, and the reverse.
    with torch.autocast("cpu", enabled=False):
        found = _bracketed_boundary(items, rank)
    if found is not None:
        return found
    boundary = radix_boundary(items, items.new_tensor(rank, dtype=torch.int64), count_first_digit(items))
    return _Found(float(boundary.low), float(boundary.between), float(boundary.at_low), float(boundary.sum_between))


def _direct_boundary(items: Tensor, rank: int) -> _Found:
    top = items.topk(rank, sorted=False).values
    lowest = top.min()  # NaN if any item is, since topk ranks NaN first.
    threshold = lowest.item()
    if math.isnan(threshold):
        return _NAN
    ties = torch.count_nonzero(items == lowest).item()
    above = rank - 1 if ties == 1 else torch.count_nonzero(top > lowest).item()
    return _Found(threshold, above, ties, torch.threshold(top, threshold, 0).sum(dtype=torch.float64).item())


def _bracketed_boundary(items: Tensor, rank: int) -> _Found | None:
    """Return None if the sample misled: the threshold is outside the bracket, or too much is inside."""
    low, high = _pivots(items, rank)
    if math.isnan(low) or math.isnan(high):
        return _NAN
    if low == high:
        return _boundary_at(items, rank, low)

    room = min(items.shape[0] // 2, items.shape[0] // 40 + BLOCK)
    under_high = items.new_tensor(high, dtype=value_dtype(items)).nextafter(items.new_tensor(-math.inf)).item()
    inside, pieces, per_block = 0, [], []
    for block, (marks, other_marks) in _blocks(items):
        per_block.append(_count_and_sum_above(block, under_high, marks))
        pieces.append(_marked(block, torch.gt(block, low, out=other_marks).sub_(marks)).to(items.dtype))
        inside += pieces[-1].shape[0]
        if inside > room:
            return None

    reached, sum_reached = _totals(per_block)
    if math.isnan(sum_reached) and _has_nan(items):
        return _NAN
    if rank <= reached:
        return _boundary_at(items, rank, high)
    if rank > reached + inside:
        return _boundary_at(items, rank, low)
    threshold, above, ties, sum_above = _boundary(torch.cat(pieces), rank - reached)
    return _Found(threshold, reached + above, ties, sum_reached + sum_above)


def _pivots(items: Tensor, rank: int) -> tuple[float, float]:
    """Two values that lie either side of the item of ``rank``, unless the sample is five deviations off."""
    sample = items.index_select(0, sample_positions(items.shape[0]))
    size, fraction = sample.shape[0], rank / items.shape[0]
    expected = size * fraction
    margin = 5 * math.sqrt(expected * (1 - fraction)) + 8
    low_rank, high_rank = math.ceil(expected + margin), math.floor(expected - margin)
    low = -math.inf
    if low_rank <= size:
        sample = sample.topk(low_rank, sorted=False).values
        low = sample.min().item()
    high = sample.topk(high_rank, sorted=False).values.min().item() if high_rank >= 1 else math.inf
    return low, high


def _boundary_at(items: Tensor, rank: int, pivot: float) -> _Found | None:
    """The boundary if its threshold is ``pivot``, as it is where many items tie."""
    ties, per_block = 0, []
    for block, (marks, _) in _blocks(items):
        per_block.append(_count_and_sum_above(block, pivot, marks))
        ties += int(torch.eq(block, pivot, out=marks).sum())
    above, sum_above = _totals(per_block)
    if math.isnan(sum_above) and _has_nan(items):
        return _NAN
    return _Found(pivot, above, ties, sum_above) if above < rank <= above + ties else None


def _blocks(items: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each block in the arithmetic dtype, with two scratch tensors like it.

    Torch vectorises a comparison only if its result has the operands' dtype, so marks are floats. A block is short
    enough for their sum to be exact.
    """
    dtype = value_dtype(items)
    scratch: tuple[Tensor, ...] = ()
    for block in items.split(BLOCK):
        if not scratch or scratch[0].shape != block.shape:
            scratch = block.new_empty((2, block.shape[0]), dtype=dtype).unbind()
        yield block.to(dtype), scratch


def _count_and_sum_above(block: Tensor, floor: float, marks: Tensor) -> tuple[int, float]:
    """Also leave 1 in ``marks`` at the items above ``floor`` and 0 elsewhere. A NaN item makes the sum NaN."""
    kept = torch.threshold(block, floor, 0, out=marks)
    total = kept.sum().item()
    if not math.isfinite(total):
        total = kept.sum(dtype=torch.float64).item()
    return int(torch.gt(block, floor, out=marks).sum()), total


def _totals(per_block: list[tuple[int, float]]) -> tuple[int, float]:
    """Add up with torch's cascade sum: a running total over thousands of blocks would cost float64 its last digits."""
    counts, sums = zip(*per_block, strict=True)
    return sum(counts), torch.tensor(sums, dtype=torch.float64, device="cpu").sum().item()


def _marked(block: Tensor, marks: Tensor) -> Tensor:
    """``block[marks != 0]`` for sparse marks, several times faster: it first skips empty runs of eight."""
    flags = marks.bool()
    if flags.shape[0] % 8:
        return block[flags]
    runs = flags.view(torch.int64)
    occupied = runs.nonzero().squeeze(1)
    within = runs.index_select(0, occupied).view(torch.bool).nonzero().squeeze(1)
    return block.index_select(0, occupied.index_select(0, within >> 3).mul_(8).add_(within & 7))


def _has_nan(items: Tensor) -> bool:
    """Tell a NaN item from a float64 sum that overflowed in both directions."""
    return math.isnan(items.max().item())
