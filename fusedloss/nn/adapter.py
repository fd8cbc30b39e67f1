"""torch's conventions for broadcasting, result dtypes, weights and empty means, around the engine."""

import math
import warnings

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import families
from ..core import checks, probes
from ..core.hints import Hint
from ..core.types import Normalize
from ..families import Family
from ..features import calls, direct, subclasses
from ..problem.describe import autocasts
from ..problem.inputs import Inputs

_ORDINARY = (Tensor, torch.nn.Parameter, type(None), float, int)


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return torch.nn.MSELoss(size_average, reduce).reduction


def at_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())] if tensor.dim() < rank else tensor


def defines_functions(x: object, family: Family) -> bool:
    """Whether `x` says for itself what torch's functions do with it, as a TensorDict or a tracer's proxy does."""
    if type(x) in _ORDINARY:
        return False
    if isinstance(x, Tensor) and x.is_nested:
        # torch has no other loss for these, and our refusal says what to do about it.
        return family is families.L1 and x.layout == torch.jagged
    # The default of a tensor subclass only keeps the class, and that of a parameter does nothing.
    owner = next((cls for cls in type(x).__mro__ if "__torch_function__" in vars(cls)), Tensor)
    return owner is not Tensor and vars(owner)["__torch_function__"] is not torch.nn.Parameter.__torch_function__


def hand_over(family: Family, arguments: tuple[Tensor | float, ...], options: dict[str, object]) -> Tensor:
    """Leave the call to its arguments' `__torch_function__`."""
    from . import functional

    name = f"{family.name}_loss"
    others = [x for x in (*arguments, options.get("weight")) if type(x) not in _ORDINARY]
    if any(isinstance(x, torch.fx.Proxy) for x in others):
        # The graph records our function, so that it is still ours that runs.
        return handle_torch_function(getattr(functional, name), others, *arguments, **options)
    # Others know torch's function only.
    theirs = getattr(torch.nn.functional, name)
    if probes.is_eager() and all(isinstance(x, Tensor) and probes.is_thin_subclass(x) for x in others):
        with subclasses.Replacing(theirs, getattr(functional, name)):
            return theirs(*arguments, **options)
    return theirs(*arguments, **options)


def loss(
    family: Family,
    input: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    hint: Hint | None,
    *parameters: float,
) -> Tensor:
    ordinary = type(input) is Tensor and type(target) is Tensor and type(weight) in _ORDINARY
    if weight is None and (result := direct.loss(family, input, target, reduction, parameters)) is not None:
        return result
    if not ordinary and any(defines_functions(x, family) for x in (input, target, weight)):
        options: dict[str, object] = {p.name: x for p, x in zip(family.parameters, parameters, strict=True)}
        options |= {"reduction": reduction} if weight is None else {"reduction": reduction, "weight": weight}
        return hand_over(family, (input, target), options)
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
        input, target = at_rank(input, rank), at_rank(target, rank)

    normalize: Normalize = "weights"
    if weight is not None:
        checks.tensor("weight", weight)
        if weight.shape != shape:
            raise ValueError(f"weight must have the shape of input, {list(shape)}, got {list(weight.shape)}")
        # A 0-d weight widens the result only where torch combines it with another 0-d tensor, or with integers.
        divides = reduction == "mean" and family is not families.HUBER
        if weight.is_floating_point() and (weight.dim() or divides or not (input.dim() and dtype.is_floating_point)):
            dtype = torch.promote_types(dtype, weight.dtype)
        weight = at_rank(weight, input.dim())
        if reduction == "mean" and not divides:
            normalize = "numel"
        elif divides and weight.shape != target.shape:
            # torch divides by the weights' sum as they were given, however far they are broadcast.
            normalize = weight.sum(dtype=torch.promote_types(dtype, torch.float32))
    # An integer input, or an elementwise result that is wider than it would otherwise be.
    if dtype.is_floating_point and (not input.is_floating_point() or (weight is not None and reduction == "none")):
        input = input.to(dtype)
    if not dtype.is_floating_point:
        checks.tensor("input", input, floating=True)
    if dtype.itemsize < 4 and autocasts(input):
        dtype = torch.float32

    return solve(family, Inputs(input, target, None, weight, normalize, parameters), reduction, dtype, hint)


def solve(family: Family, inputs: Inputs, reduction: str, dtype: torch.dtype, hint: Hint | None) -> Tensor:
    """The engine's result, as torch would return it."""
    result = calls.loss(family, inputs, reduction, None, None, "auto", hint)
    size = inputs.y_pred.numel() * inputs.target.numel()  # type: ignore[union-attr]
    if reduction == "mean" and (torch.compiler.is_compiling() or size == 0):
        # An empty mean is NaN. A tracer may not know the size, so it gets the test as a tensor operation.
        result = result + torch.where(result.new_full((), size) == 0, math.nan, 0).to(result.dtype)
    return result if result.dtype == dtype else result.to(dtype)
