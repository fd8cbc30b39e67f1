"""The value and the cut, once the ends of the window have been found. ``csrc/cut.cuh`` is the twin of this file.

Within one call the numbers are all floats, or tensors with an entry for each row.
"""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from .scalars import Scalar, is_finite, where
from .window import Kept

CUT_LENGTH = 6
# Times this, 2⁴⁰ float64 items cannot overflow a sum.
SHRINK = 2.0**-64


class Boundary(NamedTuple):
    """Two values that enclose the kept items, and how a row falls around them. ``low`` is NaN if any item is.

    ``low`` is the item of rank ``last``, or may be -inf if that is the smallest and has a whole share. ``high`` is the
    item of rank ``dropped + 1``, or may be +inf if none is dropped; items at +inf may then count as between. If the two
    are equal, ``at_low`` counts the items there. Masked items count as items at -inf.
    """

    low: Scalar
    between: Scalar
    at_low: Scalar
    sum_between: Scalar
    # The same sum of the items times SHRINK. None if nothing can overflow.
    shrunk_sum_between: Scalar | None = None
    high: Scalar = math.inf
    above_high: Scalar = 0
    at_high: Scalar = 0


def value_dtype(items: Tensor) -> torch.dtype:
    """The dtype of the value selected from ``items``."""
    return torch.float64 if items.dtype == torch.float64 else torch.float32


def sum_without_overflow(terms: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 sums, along the last axis, of the terms and of the terms times SHRINK.

    The second cannot overflow. It loses the smallest terms, so it is used only if the first did, and then they do not
    matter.
    """
    plain = terms.sum(-1, dtype=torch.float64)
    return plain, (terms * SHRINK).sum(-1) if terms.dtype == torch.float64 else plain * SHRINK


def conclude(items: Tensor, boundary: Boundary, kept: Kept, masked: Scalar) -> tuple[Tensor, Tensor]:
    """Return ``(value, cut)`` for rows that have ``masked`` masked items."""
    low, between, at_low, sum_between, shrunk_sum_between, high, above_high, at_high = boundary
    k = kept.k
    at_low = where(low == -math.inf, at_low - masked, at_low)
    divisor = where(k > 0, k, 1.0) if kept.mean else 1.0
    kept_at_high = where(low == high, 0.0, above_high + at_high - kept.dropped)
    weight_high, weight_low = kept_at_high / divisor, (k - kept_at_high - between) / divisor

    # An end that has no weight may be infinite.
    top, bottom = where(weight_high > 0, high, 0.0), where(weight_low > 0, low, 0.0)
    value = sum_between / divisor + weight_low * bottom + weight_high * top
    if shrunk_sum_between is not None:
        shrunk = shrunk_sum_between / divisor + weight_low * (bottom * SHRINK) + weight_high * (top * SHRINK)
        value = where(is_finite(value), value, _grown(shrunk, kept.mean))
    if kept.is_tail:
        # An infinite threshold decides, even against items at the other infinity.
        value = where(abs(bottom) == math.inf, bottom, value)

    share_between = where(k > 0, 1.0 / divisor, 0.0)
    share_at_low = where(at_low > 0, weight_low / where(at_low > 0, at_low, 1.0), share_between)
    share_at_high = where(at_high > 0, weight_high / where(at_high > 0, at_high, 1.0), share_between)
    share_at_high = where(low == high, share_at_low, share_at_high)
    # Adding 0 turns -0 into 0.
    results = [value, low + 0.0, share_between, share_at_low, high + 0.0, share_at_high]
    undefined = (low != low) | (k != k)
    if isinstance(undefined, Tensor):
        value, *cut = [where(undefined, math.nan, result) for result in results]
        return value.to(value_dtype(items)), torch.stack([*cut, torch.zeros_like(value) + k], dim=-1)
    number, *numbers = [math.nan] * len(results) if undefined else results
    return items.new_tensor(number, dtype=value_dtype(items)), items.new_tensor([*numbers, k], dtype=torch.float64)


def _grown(shrunk: Scalar, mean: bool) -> Scalar:
    value = shrunk / SHRINK
    if not mean:
        return value
    # Rounding must not carry a mean of finite items past the largest finite number.
    largest = sys.float_info.max
    bounded = value.clamp(-largest, largest) if isinstance(value, Tensor) else max(-largest, min(value, largest))
    return where(is_finite(shrunk), bounded, value)
