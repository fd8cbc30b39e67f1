"""The size of the tail, and its value and shares once the threshold is known.

Within one call the numbers are all floats or all tensors. ``csrc/tail.cuh`` is its twin on the GPU.
"""

import math
import sys
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .fraction import read_fraction
from .scalars import SameScalar, Scalar, ceil, is_finite, nearest_whole, where

CUT_LENGTH = 6
# Times this, 2⁴⁰ float64 items cannot overflow a sum.
SHRINK = 2.0**-64


class Tail(NamedTuple):
    """Which items make the tail, by ``alpha`` or by ``k``, and how they are reduced."""

    alpha: float | None
    k: int | None
    exact: bool
    mean: bool

    def item_limit(self) -> int:
        """``k``, cut down to what every integer type on the way can hold, or 0 if ``alpha`` sizes the tail."""
        return 0 if self.k is None else min(self.k, 2**53)


class Boundary(NamedTuple):
    """The item of a given rank and what surrounds it. All entries are NaN if any item is."""

    threshold: Scalar
    above: Scalar
    ties: Scalar
    sum_above: Scalar
    # The same sum of the items times SHRINK. None if nothing can overflow.
    shrunk_sum_above: Scalar | None = None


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


def tail_size(n: SameScalar, tail: Tail) -> tuple[SameScalar, SameScalar]:
    """Return the tail's total weight k and the threshold's rank, 1 being the largest item. Both are 0 if n is."""
    if tail.alpha is None:
        limit = tail.item_limit()
        k = where(n < limit, n, limit)
        return k, k
    alpha, error = read_fraction(tail.alpha)
    product = alpha * n
    whole = nearest_whole(product)
    # 0.07 * 100 is 7.000000000000001, which must not reach for an eighth item.
    size = where(abs(product - whole) <= product * error, whole, product)
    rank = ceil(size)
    return (size if tail.exact else rank), rank


def conclude(items: Tensor, boundary: Boundary, k: Scalar, masked: Scalar, tail: Tail) -> tuple[Tensor, Tensor]:
    """Return ``(value, cut)``. The boundary's ties include the ``masked`` items if its threshold is -inf."""
    threshold, above, ties, sum_above, shrunk_sum_above = boundary
    ties = where(threshold == -math.inf, ties - masked, ties)
    divisor = where(k > 0, k, 1.0) if tail.mean else 1.0
    weight_at = (k - above) / divisor
    value = sum_above / divisor + weight_at * threshold
    if shrunk_sum_above is not None:
        shrunk = shrunk_sum_above / divisor + weight_at * (threshold * SHRINK)
        value = where(is_finite(value), value, _grown(shrunk, tail.mean))
    value = where(abs(threshold) == math.inf, threshold, value)
    value = where(k > 0, value, k)
    share_above = where(threshold != threshold, threshold, where(k > 0, 1.0 / divisor, k))
    share_at = weight_at / where(ties == 0, 1.0, ties)
    cut = [where(threshold == 0, 0.0, threshold), share_above, share_at, k, above, ties]
    if isinstance(value, Tensor):
        return value.to(value_dtype(items)), torch.stack(cast(list[Tensor], cut), dim=-1)
    return items.new_tensor(value, dtype=value_dtype(items)), items.new_tensor(cut, dtype=torch.float64)


def _grown(shrunk: Scalar, mean: bool) -> Scalar:
    value = shrunk / SHRINK
    if not mean:
        return value
    # Rounding must not carry a mean of finite items past the largest finite number.
    largest = sys.float_info.max
    bounded = value.clamp(-largest, largest) if isinstance(value, Tensor) else max(-largest, min(value, largest))
    return where(is_finite(shrunk), bounded, value)
