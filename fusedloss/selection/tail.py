"""CVaR's tail and its size."""

from typing import NamedTuple

from .fraction import items_in
from .scalars import Scalar, ceil, where


class Tail(NamedTuple):
    """Keep the largest items, by ``alpha`` or by ``k``, and take their mean or their sum."""

    alpha: Scalar | None
    k: int | None
    exact: bool
    mean: bool

    def item_limit(self) -> int:
        """``k``, cut down to what every integer type on the way can hold, or 0 if ``alpha`` sizes the tail."""
        return 0 if self.k is None else min(self.k, 2**53)


def tail_size(n: Scalar, tail: Tail) -> tuple[Scalar, Scalar]:
    """Return the tail's total weight k and its smallest item's rank, 1 being the largest item. Both are 0 if n is."""
    if tail.alpha is None:
        limit = tail.item_limit()
        k = where(n < limit, n, limit)
        return k, k
    size = items_in(tail.alpha, n)
    rank = ceil(size)
    return (size if tail.exact else rank), rank
