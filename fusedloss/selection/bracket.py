"""Find the item of a rank in each row by counting: narrow a bracket around it, and rank only what is left inside.

A pivot is a guess, but the count above it is exact and decides which bound it replaces. So a poor guess costs time and
never loses the item. All rows take each step together.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import blocks
from .blocks import Side
from .cut import value_dtype
from .radix import Places, count_first_digit, radix_select

# The most pivots that are tried. Long rows of smooth data take three, and others up to nine or so.
STEPS = 18
# So many pivots are aimed by the secant method. The later ones gain less where that works, and do not fail elsewhere.
_AIMED = 3
# The first slope is that between two sampled items, this far from the goal in log-odds.
_REACH = 0.7


class Found(NamedTuple):
    places: list[Places]
    # Each row's sum of the items strictly on one side of its item. If it is there, all items are finite.
    beyond: Tensor | None = None


def find(rows: Tensor, ranks: list[Tensor], least: Callable[[], Tensor], side: Side | None = None) -> Found:
    """Each row's items of one rank, or of two neighbouring ones in ascending order.

    ``least`` gives each row's smallest item. With a ``side``, its items are added up too if that comes cheap.
    """
    length, bracket = rows.shape[1], _Bracket(rows, ranks[-1])
    aimed = bracket.aimed_pivots()
    for step in range(1, STEPS + 1):
        if step == _AIMED + 1:
            bracket.learn_extremes(least())
        suspects_ties = step % 6 == 0
        bracket.narrow(next(aimed) if step <= _AIMED else bracket.guess(least(), from_sample=suspects_ties))
        if suspects_ties:
            bracket.close_on_ties()
        # The longer this goes on, the more items are worth taking out. A few stragglers are not worth a pass over all.
        is_crowded = bracket.sizes() > min(length / 8, 64) + length * min(step, 3) / 192
        if step <= _AIMED:
            # Until the extremes are known, such a bracket takes NaN and -inf to be inside it.
            is_crowded |= bracket.low.isneginf()
        if is_crowded.sum() <= len(rows) // 256:
            break

    found = bracket.places(ranks, is_crowded, side)
    # Where a pivot has fallen between the two ranks, the first is the next item above the bracket.
    first, split = found.places[0], (ranks[0] <= bracket.above).nonzero()[:, 0]
    for some in split.split(max(blocks.BLOCK // length, 1)) if len(split) else ():
        few = rows[some] if len(some) > 1 else rows[int(some), None]
        item = blocks.least_above(few, bracket.high[some])
        first.item[some], first.above[some], first.ties[some] = blocks.places_of(few, item)
    for i in is_crowded.nonzero()[:, 0].tolist():
        for rank, places in zip(ranks, found.places, strict=True):
            places.item[i], places.above[i], places.ties[i] = _without_bracket(rows[i], rank[i])
    return found


class _Bracket:
    """Each row's item of ``rank`` is above ``low`` and at most ``high``.

    ``through`` items are above ``low``, and ``above`` items above ``high``. If the bounds meet, the bracket is closed:
    they are the item, and ``through`` takes in its ties.
    """

    def __init__(self, rows: Tensor, rank: Tensor) -> None:
        self.rows, self.rank = rows, rank
        self.high = torch.full_like(rank, math.inf, dtype=value_dtype(rows))
        self.low = -self.high
        self.through, self.above = torch.full_like(rank, rows.shape[1]), torch.zeros_like(rank)
        self.drawn = rows.gather(1, sample_positions(rows.shape[1]).expand(len(rows), -1)).to(self.high.dtype)
        # The latest pivot, and how many items are above it.
        self.pivot, self.count = self.high, self.above

    @functools.cached_property
    def sample(self) -> Tensor:
        return self.drawn.sort().values

    def learn_extremes(self, least: Tensor) -> None:
        """Make the bounds finite where the items are. A NaN item makes ``high`` NaN, which closes the bracket."""
        most = self.rows.amax(1, keepdim=True) if self.high.isposinf().any() else self.high
        self.high = self.high.minimum(most).masked_fill_(least.isnan(), math.nan)
        if (least.isneginf() & self.low.isneginf()).any():
            # Such items are not above `low`, so the counts must leave them out.
            self.narrow(self.low)

    def sizes(self) -> Tensor:
        """How many items are inside, or 0 if the bracket is closed."""
        return (self.through - self.above) * (self.low < self.high)

    def aimed_pivots(self) -> Iterator[Tensor]:
        """The first three pivots, each to be asked for after narrowing by the one before.

        They follow a line through the items over the log-odds of their ranks, which is nearly straight for the usual
        distributions. The first is a sampled item, and the second takes the line's slope from the sample. The third
        takes it from those two, and goes a little too far, so that it and the second enclose the item.
        """
        length, sample_size = self.rows.shape[1], self.drawn.shape[1]

        def odds(count: Tensor) -> Tensor:
            return ((count + 0.5) / (length + 1)).logit()

        def towards(goal: Tensor, slope: Tensor) -> Tensor:
            pivot = self.pivot + slope * (goal - odds(self.count))
            return pivot.to(self.pivot.dtype).nan_to_num_(0, math.inf, -math.inf)

        goal = odds(self.rank - 0.5)
        places = (sample_size * torch.cat([goal - _REACH, goal, goal + _REACH], 1).sigmoid()).long()
        larger, item, smaller = self.drawn.topk(int(places.max()) + 1).values.gather(1, places).split(1, 1)
        if self.rank.max() <= min(length / 256, 2 * sample_size):
            item = self._just_below_a_high_rank()
        yield item.nan_to_num(0, math.inf, -math.inf)
        first, first_odds = self.pivot, odds(self.count)
        yield towards(goal, (smaller - larger) / (2 * _REACH))
        shortfall = self.rank - 0.5 - self.count
        excess = shortfall / 5 + shortfall.sign() * (4 * shortfall.abs().sqrt() + 16)
        slope = (self.pivot - first) / (odds(self.count) - first_odds)
        yield towards(odds((self.rank + excess).clamp_(0, length)), slope)

    def _just_below_a_high_rank(self) -> Tensor:
        """A sample misses the few largest items. But nearly each of those is the largest of its own group of 32."""
        groups = self.rows.shape[1] // 32
        maxima = self.rows[:, : 32 * groups].unflatten(1, (32, groups)).amax(1).to(self.high.dtype)
        return blocks.item_of(maxima, self.rank).nextafter(self.low)

    def guess(self, least: Tensor, from_sample: bool) -> Tensor:
        """A pivot: a sampled item while the bracket is wide, and after that a value in proportion to the counts."""
        size, sample_size = self.through - self.above, self.sample.shape[1]
        share = (self.rank - self.above) / size
        end = torch.searchsorted(self.sample, self.high)
        sampled = (end - torch.searchsorted(self.sample, self.low, right=True)).double()
        # Erring towards the middle by a little more than the guess's own error cuts off the larger side.
        position = end - sampled * (share + (0.5 - share) * 1.5 / sampled.clamp(min=4).sqrt())
        item = self.sample.gather(1, position.long().clamp_(0, sample_size - 1))
        share = share + (0.5 - share) * 4 / size.sqrt()
        value = self.high.lerp(self.low.maximum(least), share.to(item.dtype)).nan_to_num_()
        # A bound that is still the row's largest or smallest item may be an outlier.
        is_wide = (sampled > (0 if from_sample else sample_size / 16)) | (self.above == 0) | self.low.isneginf()
        return item.where(is_wide & (sampled > 0), value)

    def narrow(self, pivot: Tensor) -> None:
        self.pivot = pivot = pivot.clamp(self.low, self.high)
        self.count = count = blocks.count(self.rows, torch.gt, pivot)
        is_low = count >= self.rank
        self.low, self.through = pivot.where(is_low, self.low), count.where(is_low, self.through)
        self.high, self.above = self.high.where(is_low, pivot), self.above.where(is_low, count)

    def close_on_ties(self) -> None:
        """Close if ``high`` is the item. No pivot gets a bracket smaller than a run of ties."""
        reached = blocks.count(self.rows, torch.ge, self.high)
        is_found = reached >= self.rank
        self.low, self.through = self.high.where(is_found, self.low), reached.where(is_found, self.through)

    def places(self, ranks: list[Tensor], skipped: Tensor, side: Side | None) -> Found:
        """Rank the items inside. The result is wrong for the ``skipped`` rows, and for a rank that is outside."""
        sizes = (self.sizes() * ~skipped).int()
        is_open, filled = sizes > 0, torch.arange(int(sizes.max()) + 1, dtype=sizes.dtype, device="cpu") < sizes
        low = self.low.where(is_open, self.high)
        inside, outside = low.new_full(filled.shape, -math.inf), None
        if is_open.any():
            items, outside = blocks.sift(self.rows, low, self.high, side if is_open.all() else None)
            inside.masked_scatter_(filled, items)
        found = []
        for rank in ranks:
            rank_inside = ((rank - self.above) * is_open).clamp_(min=1)
            item, above, ties = blocks.places_of(inside, blocks.item_of(inside, rank_inside))
            ties = ties.where(is_open, self.through - self.above)
            found.append(Places(item.where(is_open, self.high), self.above + above, ties))
        if outside is None:
            return Found(found)
        beyond = outside + blocks.sums_between(inside, item if side == "above" else low, item, True, side == "below")[0]
        return Found(found, beyond if math.isfinite(beyond.sum()) else None)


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
