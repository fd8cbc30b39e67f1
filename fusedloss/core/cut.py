"""A cut tells each ranked item its share in the result. `fusedloss.selection` makes cuts, and this reads them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import Arithmetic, at_most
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


def shares(items: Tensor, cut: Cut, ops: Arithmetic) -> Tensor:
    """Each item's weight in the result."""
    low, between, at_low, high, at_high = cut
    # Unless ties split a share, all items within the bounds have the same.
    if ops.known_never(at_low != between) and (high is None or ops.known_never(at_high != between)):
        within = ops.indicator(torch.ge, items, low)
        return (within if high is None else within.mul_(ops.indicator(torch.le, items, high))).mul_(between)
    share = ops.indicator(torch.gt, items, low)
    if high is None:
        share = share * between
    else:
        below_high = ops.indicator(torch.lt, items, high) * between
        share = share * ops.multiply_add(ops.indicator(torch.eq, items, high), at_high, below_high)
    return ops.multiply_add(ops.indicator(torch.eq, items, low), at_low, share)
