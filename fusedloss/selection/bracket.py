"""Find the item of a rank in each row by counting: narrow a bracket around it, and sort only what is left inside.

A pivot is a guess, but the count above it is exact and decides which bound it replaces. So a poor guess costs time and
never loses the item. All rows take each step together.
"""

import functools
import math

import torch
from torch import Tensor

from . import blocks
from .radix import Places, count_first_digit, radix_select

# The most pivots that are tried. Ordinary rows take four to nine.
STEPS = 18


def find(rows: Tensor, ranks: list[Tensor], least: Tensor) -> list[Places]:
    """Each row's items of one rank, or of two neighbouring ones in ascending order, given its smallest item."""
    length, bracket = rows.shape[1], _Bracket(rows, ranks[-1], least)
    for step in range(1, STEPS + 1):
        suspects_ties = step % 6 == 0
        bracket.narrow(bracket.guess(from_sample=suspects_ties))
        if suspects_ties:
            bracket.close_on_ties()
        # The longer this goes on, the more items are worth sorting. A few stragglers are not worth a pass over all.
        is_crowded = bracket.sizes() > min(length / 8, 64) + length * min(step, 8) / 1024
        if is_crowded.sum() <= len(rows) // 256:
            break

    found = bracket.places(ranks, skipped=is_crowded)
    for rank, places in zip(ranks, found, strict=True):
        # A pivot may also have fallen between the two ranks.
        for i in (is_crowded | (rank <= bracket.above)).nonzero()[:, 0].tolist():
            places.item[i], places.above[i], places.ties[i] = _without_bracket(rows[i], rank[i])
    return found


class _Bracket:
    """Each row's item of ``rank`` is above ``low`` and at most ``high``.

    ``through`` items are above ``low``, and ``above`` items above ``high``. If the bounds meet, the bracket is closed:
    they are the item, and ``through`` takes in its ties. A NaN item makes ``high`` NaN, which closes it too.
    """

    def __init__(self, rows: Tensor, rank: Tensor, least: Tensor) -> None:
        self.rows, self.rank, self.least = rows, rank, least
        self.low, self.high = torch.full_like(least, -math.inf), rows.amax(1, keepdim=True).to(least.dtype)
        self.through, self.above = torch.full_like(rank, rows.shape[1]), torch.zeros_like(rank)
        positions = sample_positions(rows.shape[1]).expand(len(rows), -1)
        self.sample = rows.gather(1, positions).to(least.dtype).sort().values
        if least.isneginf().any():
            # Such items are not above `low`, so the counts must leave them out.
            self.narrow(self.low)

    def sizes(self) -> Tensor:
        """How many items are inside, or 0 if the bracket is closed."""
        return (self.through - self.above) * (self.low < self.high)

    def guess(self, from_sample: bool) -> Tensor:
        """A pivot: a sampled item while the bracket is wide, and after that a value in proportion to the counts."""
        size, sample_size = self.through - self.above, self.sample.shape[1]
        share = (self.rank - self.above) / size
        end = torch.searchsorted(self.sample, self.high)
        sampled = (end - torch.searchsorted(self.sample, self.low, right=True)).double()
        # Erring towards the middle by a little more than the guess's own error cuts off the larger side.
        position = end - sampled * (share + (0.5 - share) * 1.5 / sampled.clamp(min=4).sqrt())
        item = self.sample.gather(1, position.long().clamp_(0, sample_size - 1))
        share = share + (0.5 - share) * 4 / size.sqrt()
        value = self.high.lerp(self.low.maximum(self.least), share.to(item.dtype)).nan_to_num_()
        # A bound that is still the row's largest or smallest item may be an outlier.
        is_wide = (sampled > (0 if from_sample else sample_size / 16)) | (self.above == 0) | self.low.isneginf()
        return item.where(is_wide & (sampled > 0), value)

    def narrow(self, pivot: Tensor) -> None:
        pivot = pivot.clamp(self.low, self.high)
        count = blocks.count(self.rows, torch.gt, pivot)
        is_low = count >= self.rank
        self.low, self.through = pivot.where(is_low, self.low), count.where(is_low, self.through)
        self.high, self.above = self.high.where(is_low, pivot), self.above.where(is_low, count)

    def close_on_ties(self) -> None:
        """Close if ``high`` is the item. No pivot gets a bracket smaller than a run of ties."""
        reached = blocks.count(self.rows, torch.ge, self.high)
        is_found = reached >= self.rank
        self.low, self.through = self.high.where(is_found, self.low), reached.where(is_found, self.through)

    def places(self, ranks: list[Tensor], skipped: Tensor) -> list[Places]:
        """Sort the items inside. The result is wrong for the ``skipped`` rows, and for a rank that is outside."""
        low, sizes = self.high.where(skipped, self.low), (self.sizes() * ~skipped).int()
        is_open, filled = sizes > 0, torch.arange(int(sizes.max()) + 1, dtype=sizes.dtype, device="cpu") < sizes
        inside = low.new_full(filled.shape, -math.inf)
        if is_open.any():
            inside.masked_scatter_(filled, blocks.items_within(self.rows, low, self.high))
        descending, found = inside.sort(descending=True).values, []
        for rank in ranks:
            position = ((rank - self.above - 1) * is_open).long().clamp_(min=0)
            item, above, ties = blocks.places_of(inside, descending.gather(1, position))
            ties = ties.where(is_open, self.through - self.above)
            found.append(Places(item.where(is_open, self.high), self.above + above, ties))
        return found


def _without_bracket(row: Tensor, rank: Tensor) -> Places:
    if len(row) > blocks.BLOCK:
        return radix_select(row, rank, count_first_digit(row))
    item = blocks.item_of(row, int(rank))
    return Places(item, (row > item).count_nonzero(), (row == item).count_nonzero())


@functools.lru_cache(maxsize=4)
def sample_positions(length: int) -> Tensor:
    """One position in each of many equal stretches. They are scattered, as a fixed stride fails on periodic data."""
    size = math.isqrt(length)
    scatter = torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return torch.arange(size, dtype=torch.float64, device="cpu").add_(scatter).mul_(length / size).long()
