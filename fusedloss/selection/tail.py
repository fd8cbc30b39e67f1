"""The size of the tail, and its value and shares once the threshold is known.

The arithmetic takes Python floats, which keeps small CPU calls cheap, or 0-d float64 tensors, which need no host read.
``csrc/tail.cuh`` is its twin on the GPU.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

CUT_LENGTH = 6

Scalar = Any  # A float or a 0-d float64 tensor, the same kind throughout one call.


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
    """The item of a given rank and what surrounds it. All four are NaN if any item is."""

    threshold: Scalar
    above: Scalar
    ties: Scalar
    sum_above: Scalar


def value_dtype(items: Tensor) -> torch.dtype:
    """The dtype of the value selected from ``items``."""
    return torch.float64 if items.dtype == torch.float64 else torch.float32


def tail_size(n: Scalar, tail: Tail) -> tuple[Scalar, Scalar]:
    """Return the tail's total weight k and the threshold's rank, 1 being the largest item. Both are 0 if n is."""
    if tail.alpha is None:
        limit = tail.item_limit()
        k = _where(n < limit, n, limit)
        return k, k
    size = tail.alpha * n
    # 0.07 * 100 is 7.000000000000001, which must not reach for an eighth item.
    nudged = size * (1 - 1e-14)
    rank = nudged.ceil() if isinstance(nudged, Tensor) else math.ceil(nudged)
    return (size if tail.exact else rank), rank


def conclude(items: Tensor, boundary: Boundary, k: Scalar, masked: Scalar, tail: Tail) -> tuple[Tensor, Tensor]:
    """Return ``(value, cut)``. The boundary's ties include the ``masked`` items if its threshold is -inf."""
    threshold, above, ties, sum_above = boundary
    ties = _where(threshold == -math.inf, ties - masked, ties)
    divisor = _where(k > 0, k, 1.0) if tail.mean else 1.0
    weight_at = (k - above) / divisor
    value = _where(abs(threshold) == math.inf, threshold, sum_above / divisor + weight_at * threshold)
    value = _where(k > 0, value, k)
    share_above = _where(threshold != threshold, threshold, _where(k > 0, 1.0 / divisor, k))
    share_at = weight_at / _where(ties == 0, 1.0, ties)
    cut = [_where(threshold == 0, 0.0, threshold), share_above, share_at, k, above, ties]
    if isinstance(value, Tensor):
        return value.to(value_dtype(items)), torch.stack(cut, dim=-1)
    return items.new_tensor(value, dtype=value_dtype(items)), items.new_tensor(cut, dtype=torch.float64)


def _where(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Scalar:
    if condition is True:
        return chosen
    if condition is False:
        return otherwise
    return torch.where(condition, chosen, otherwise)
