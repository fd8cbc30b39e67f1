"""Arithmetic on Python floats, which keep small CPU calls cheap, or on tensors, which need no host read."""

import math
from typing import overload

import torch
from torch import Tensor

Scalar = float | Tensor


@overload
def where(condition: bool, chosen: float, otherwise: float) -> float: ...
@overload
def where(condition: Tensor, chosen: Scalar, otherwise: Scalar) -> Tensor: ...
@overload
def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar: ...
def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    if not isinstance(chosen, Tensor) and not isinstance(otherwise, Tensor):
        # Torch would give two numbers the default dtype.
        chosen = torch.full_like(condition, chosen, dtype=torch.float64)
    return torch.where(condition, chosen, otherwise)


def is_finite(number: Scalar) -> bool | Tensor:
    return math.isfinite(number) if isinstance(number, (float, int)) else number.isfinite()


def nearest_whole(number: Scalar) -> Scalar:
    return round(number) if isinstance(number, (float, int)) else number.round()


def ceil(number: Scalar) -> Scalar:
    return math.ceil(number) if isinstance(number, (float, int)) else number.ceil()


def floor(number: Scalar) -> Scalar:
    return math.floor(number) if isinstance(number, (float, int)) else number.floor()


def log10(number: Scalar) -> Scalar:
    return math.log10(number) if isinstance(number, (float, int)) else number.log10()


def significand(number: Scalar) -> Scalar:
    return math.frexp(number)[0] if isinstance(number, (float, int)) else torch.frexp(number)[0]


def widened(number: Scalar) -> Scalar:
    return number if isinstance(number, (float, int)) else number.double()
