"""Which ranks a selection keeps. ``csrc/window.cuh`` is the twin of this file.

A fraction is a float or a 0-d tensor. The numbers worked out from it are floats if it and the count both are.
"""

import math
from typing import NamedTuple

from torch import Tensor

from .fraction import items_in
from .scalars import Scalar, floor, where, widened
from .tail import Tail, tail_size


class Trim(NamedTuple):
    """Drop the ⌊upper·n⌋ largest and the ⌊lower·n⌋ smallest of n items, and average the rest."""

    upper: Scalar
    lower: Scalar = 0.0


class Median(NamedTuple):
    """Keep the middle item, or average the middle two."""


Window = Tail | Trim | Median


class Kept(NamedTuple):
    """The ranks ``dropped + 1`` to ``last`` of a row, 1 being its largest item. All are 0 in a row with no item."""

    dropped: Scalar
    last: Scalar
    # Their total weight, which is short of their number if the last has a fractional share. NaN for a bad fraction.
    k: Scalar
    mean: bool
    is_tail: bool = False


def kept_ranks(n: Scalar, window: Window) -> Kept:
    """What ``window`` keeps of n items. The ranks exist even if a fraction is out of range."""
    if isinstance(window, Median):
        dropped = where(n > 0, floor((n - 1) / 2), n)
        return Kept(dropped, n - dropped, n - 2 * dropped, mean=True)
    if isinstance(window, Trim):
        return _trimmed(n, window)
    if window.alpha is None:
        k, last = tail_size(n, window)
        return Kept(0, last, k, window.mean, is_tail=True)
    valid = (window.alpha > 0) & (window.alpha <= 1)
    k, last = tail_size(n, Tail(where(valid, window.alpha, 1.0), None, window.exact, window.mean))
    return Kept(0, last, where(valid, k, math.nan), window.mean, is_tail=True)


def _trimmed(n: Scalar, trim: Trim) -> Kept:
    valid = (trim.upper >= 0) & (trim.lower >= 0) & (widened(trim.upper) + widened(trim.lower) < 1)
    upper, lower = where(valid, trim.upper, 0.0), where(valid, trim.lower, 0.0)
    # Fractions whose sum is within rounding of 1 must still leave an item.
    dropped = floor(items_in(upper, n))
    dropped = where((dropped >= n) & (n > 0), n - 1, dropped)
    last = n - floor(items_in(lower, n))
    last = where((last <= dropped) & (n > 0), dropped + 1, last)
    return Kept(dropped, last, where(valid, last - dropped, math.nan), mean=True)


def read_on_host(window: Window) -> Window:
    """``window`` with floats for its tensors, for a selection that may wait for their values."""
    if isinstance(window, Trim):
        return Trim(float(window.upper), float(window.lower))
    if isinstance(window, Tail) and isinstance(window.alpha, Tensor):
        return window._replace(alpha=float(window.alpha))
    return window
