"""Sums of a block's terms that neither drift nor overflow."""

import math
from functools import reduce

import torch
from torch import Tensor

from ..core.types import Operand, Shape


def is_finite(x: Operand) -> bool:
    """False also for a tensor whose sum overflows."""
    return math.isfinite(x.sum().item() if isinstance(x, Tensor) else x)


def dense(x: Tensor) -> Tensor:
    """torch sums accurately along one stride. Across gaps or broadcast axes it adds one term after another."""
    return x if x.is_contiguous() else x.clone()


def total(terms: Operand) -> float:
    """The sum of a block, unless that has been taken already. Where a float32 sum overflows, it is taken in float64."""
    if not isinstance(terms, Tensor):
        return terms
    if terms.dim() and not any(terms.stride()):
        # One value, broadcast.
        return terms[(0,) * terms.dim()].item() * terms.numel()
    result = terms.sum().item()
    return result if math.isfinite(result) else terms.sum(dtype=torch.float64).item()


def summed_first(terms: Tensor, gain: Operand, extent: Shape) -> Tensor:
    """Of terms that are to be multiplied by `gain` and summed to `extent`, the sums of those that share a gain."""
    if isinstance(gain, Tensor) and gain.dim():
        extent = tuple(map(max, extent, gain.shape))
    is_long = math.prod(map(min, extent, terms.shape)) * 16 <= terms.numel()
    return slice_sums(terms, extent).double() if is_long else terms


def slice_sums(terms: Tensor, extent: Shape) -> Tensor:
    """`sum_to`, again in float64 if that overflows."""
    sums = sum_to(terms, extent)
    return sums if is_finite(sums) else sum_to(terms.double(), extent)


def sum_to(terms: Tensor, extent: Shape) -> Tensor:
    """Sum over the axes where `extent` is 1. One axis at a time is what keeps torch's sums accurate."""
    axes = [axis for axis, size in enumerate(terms.shape) if extent[axis] == 1 and size > 1]
    for axis in sorted(axes, key=lambda axis: (terms.shape[axis], axis), reverse=True):
        # torch is slow to sum many very short rows.
        is_short = terms.shape[axis] <= 4 and terms.stride(axis) == 1 and terms.numel() > 2**10
        terms = reduce(torch.add, terms.split(1, axis)) if is_short else terms.sum(axis, keepdim=True)
    return terms
