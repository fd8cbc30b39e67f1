"""Arithmetic on Python floats, which keep small CPU calls cheap, or on float64 tensors, which need no host read."""

import math
from typing import TypeVar, overload

import torch
from torch import Tensor

Scalar = float | Tensor
SameScalar = TypeVar("SameScalar", float, Tensor)


@overload
def where(condition: bool, chosen: float, otherwise: float) -> float: ...
@overload
def where(condition: Tensor, chosen: Scalar, otherwise: Scalar) -> Tensor: ...
@overload
def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar: ...
def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def is_finite(number: Scalar) -> bool | Tensor:
    return math.isfinite(number) if isinstance(number, (float, int)) else number.isfinite()


def nearest_whole(number: SameScalar) -> SameScalar:
    return round(number) if isinstance(number, (float, int)) else number.round()


def ceil(number: SameScalar) -> SameScalar:
    return math.ceil(number) if isinstance(number, (float, int)) else number.ceil()
