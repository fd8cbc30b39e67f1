"""torch's conventions for broadcasting, result dtypes, weights and empty means, around the engine."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ..engine import calls, checks, families
from ..engine.families import Family
from ..engine.hints import Hint
from ..engine.problem import autocasts


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return torch.nn.MSELoss(size_average, reduce).reduction


def _at_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def loss(
    family: Family,
    input: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    hint: Hint | None,
    *parameters: float,
) -> Tensor:
    checks.tensor("input", input)
    reduction = "mean" if reduction == "elementwise_mean" else reduction
    checks.tensor("target", target)
    shape = input.shape
    dtype = torch.promote_types(input.dtype, target.dtype)
    if family is families.HUBER:
        dtype = input.dtype
    if target.shape != shape:
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size ({shape}). "
            "They are broadcast against each other, which is rarely what was meant.",
            stacklevel=3,
        )
        rank = max(input.dim(), target.dim())
        input, target = _at_rank(input, rank), _at_rank(target, rank)

    normalize: Any = "weights"
    if weight is not None:
        checks.tensor("weight", weight)
        if weight.shape != shape:
            raise ValueError(f"weight must have the shape of input, {list(shape)}, got {list(weight.shape)}")
        # A 0-d weight widens the result only where torch combines it with another 0-d tensor, or with integers.
        divides = reduction == "mean" and family is not families.HUBER
        if weight.is_floating_point() and (weight.dim() or divides or not (input.dim() and dtype.is_floating_point)):
            dtype = torch.promote_types(dtype, weight.dtype)
        weight = _at_rank(weight, input.dim())
        if reduction == "mean" and not divides:
            normalize = "numel"
        elif divides and weight.shape != target.shape:
            # torch divides by the weights' sum as they were given, however far they are broadcast.
            normalize = weight.sum(dtype=torch.promote_types(dtype, torch.float32))
    # An integer input, or an elementwise result that is wider than it would otherwise be.
    if dtype.is_floating_point and (not input.is_floating_point() or (weight is not None and reduction == "none")):
        input = input.to(dtype)
    checks.tensor("input", input, floating=True)
    if dtype.itemsize < 4 and autocasts(input):
        dtype = torch.float32

    result = calls.loss(
        family, [input, target, None, weight, normalize, *parameters], reduction, None, None, "auto", hint
    )
    size = input.numel() * target.numel()
    if reduction == "mean" and (torch.compiler.is_compiling() or size == 0):
        # An empty mean is NaN. A tracer may not know the size, so it gets the test as a tensor operation.
        result = result + torch.where(result.new_full((), size) == 0, math.nan, 0).to(result.dtype)
    return result if result.dtype == dtype else result.to(dtype)
