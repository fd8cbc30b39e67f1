"""torch's conventions for the Gaussian likelihood: the shapes of `var`, and the result's dtype."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import families
from ..core import checks
from ..core.hints import Hint
from ..problem.describe import autocasts
from ..problem.inputs import Inputs
from . import adapter


def _aligned(var: Tensor, input: Tensor) -> Tensor:
    """`var` at the rank of `input`. TorchScript compiles this too."""
    if input.dim() > 0 and var.shape == input.shape[:-1]:
        return var.unsqueeze(-1)
    if var.dim() == input.dim():
        differing: list[int] = []
        for i in range(var.dim()):
            if var.shape[i] != input.shape[i]:
                differing.append(var.shape[i])
        if len(differing) == 0 or differing == [1]:
            return var
    raise ValueError(
        f"var is of incorrect size: it must have the shape of input, {list(input.shape)}, or that without its last "
        f"axis, or with one axis of size 1, got {list(var.shape)}"
    )


def scripted(input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str) -> Tensor:
    """The loss in TorchScript, which can compile neither our engine nor torch's own function."""
    if reduction not in ["none", "sum", "mean"]:
        raise ValueError(f"reduction must be one of 'none', 'sum', 'mean', got '{reduction}'")
    given = _aligned(var, input) if isinstance(var, Tensor) else var * torch.ones_like(input)
    # Gradients pass through the floor.
    floored = torch.where(given < eps, eps + (given - given.detach()), given).masked_fill(given < 0, math.nan)
    terms = 0.5 * (floored.log() + (input - target) ** 2 / floored) + (0.5 * math.log(2 * math.pi) if full else 0.0)
    return terms if reduction == "none" else terms.sum() if reduction == "sum" else terms.mean()


class _Kind(NamedTuple):
    """What torch's type promotion looks at."""

    dtype: torch.dtype
    has_axes: bool


def _joined(a: _Kind, b: _Kind) -> _Kind:
    """Among floats, or among integers, a 0-d tensor does not widen one that has axes."""
    if a.has_axes != b.has_axes and a.dtype.is_floating_point == b.dtype.is_floating_point:
        return a if a.has_axes else b
    return _Kind(torch.promote_types(a.dtype, b.dtype), a.has_axes or b.has_axes)


def _result_dtype(input: Tensor, target: Tensor, var: Tensor | float) -> torch.dtype:
    """That of log(var) + (input - target)² / var. torch turns a number `var` into a tensor like `input`."""
    mean, observed, variance = [
        _Kind(x.dtype, x.dim() > 0) for x in (input, target, var if isinstance(var, Tensor) else input)
    ]
    logarithm = variance if variance.dtype.is_floating_point else _Kind(torch.get_default_dtype(), variance.has_axes)
    ratio = _joined(_joined(mean, observed), variance if isinstance(var, Tensor) else logarithm)
    dtype = _joined(logarithm, ratio).dtype
    return torch.float32 if dtype.itemsize < 4 and autocasts(input) else dtype


def loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float, reduction: str, hint: Hint | None
) -> Tensor:
    if any(adapter.defines_functions(x, families.GAUSSIAN_NLL) for x in (input, target, var)):
        options: dict[str, object] = {"full": full, "eps": eps, "reduction": reduction}
        return adapter.hand_over(families.GAUSSIAN_NLL, (input, target, var), options)
    checks.tensor("input", input)
    checks.tensor("target", target)
    rank = max(input.dim(), target.dim())
    if isinstance(var, Tensor):
        var = _aligned(checks.tensor("var", var), input)
    dtype = _result_dtype(input, target, var)
    # The engine computes in float32 or wider by itself, but takes its dtypes from input and target alone.
    if dtype != input.dtype and (dtype == torch.float64 or reduction == "none" or not input.is_floating_point()):
        input = input.to(torch.promote_types(input.dtype, dtype))
    if isinstance(var, Tensor):
        var = adapter.at_rank(var, rank)
    parameters = var, checks.number("eps", eps), 0.5 * math.log(2 * math.pi) if full else 0.0
    inputs = Inputs(adapter.at_rank(input, rank), adapter.at_rank(target, rank), parameters=parameters)
    return adapter.solve(families.GAUSSIAN_NLL, inputs, reduction, dtype, hint)
