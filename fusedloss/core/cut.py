"""A cut tells each ranked item its share in the result. `fusedloss.selection` makes cuts, and this reads them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import Arithmetic, at_most, scaled
from .types import Operand


class Cut(NamedTuple):
    """The bounds of the items that count, and their shares. Each is a number, or has an entry for each row."""

    low: Operand
    between: Operand
    at_low: Operand
    # None for CVaR's tail, which has no upper bound.
    high: Operand | None = None
    at_high: Operand = 0.0

    def times(self, factor: Operand) -> "Cut":
        return Cut(self.low, self.between * factor, self.at_low * factor, self.high, self.at_high * factor)


def read_cut(entries: list[float] | tuple[Tensor, ...], two_sided: bool) -> Cut:
    """From the first entries of a selection's cut."""
    # A tail of less than one item has none above its threshold, however large that share.
    low, between, at_low = entries[0], at_most(entries[1], 1.0), entries[2]
    return Cut(low, between, at_low, entries[3], entries[4]) if two_sided else Cut(low, between, at_low)


def share_factors(items: Tensor, cut: Cut, ops: Arithmetic) -> tuple[Tensor, Operand]:
    """Two factors of each item's weight in the result."""
    low, between, at_low, high, at_high = cut
    # An end needs a term of its own only where ties split a share.
    splits_low = not ops.known_never(at_low != between)
    splits_high = high is not None and not ops.known_never(at_high != between)
    within = None if high is None else ops.indicator(torch.lt if splits_high else torch.le, items, high)
    if within is None or splits_low or not ops.known_never(low != -math.inf):
        above = ops.indicator(torch.gt if splits_low else torch.ge, items, low)
        within = above if within is None else within * above
    if not (splits_low or splits_high):
        return within, between
    share = within * between
    if splits_low:
        share = ops.multiply_add(ops.indicator(torch.eq, items, low), at_low, share)
    if high is not None and splits_high:
        at_high = at_high * (low != high) if splits_low else at_high
        share = ops.multiply_add(ops.indicator(torch.eq, items, high), at_high, share)
    return share, 1.0


def shares(items: Tensor, cut: Cut, ops: Arithmetic) -> Tensor:
    """Each item's weight in the result."""
    return scaled(*share_factors(items, cut, ops))
