"""Check a call's tensors against each other, and describe the call by all but its values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, PRED, TARGET, WEIGHTS, Shape
from . import checks
from .elementary import widest
from .families import Family, real
from .types import Dim, Value

# The first slots of `kernels/job.py`: y_pred, target, mask, weights, normalize, then the family's parameters.
Inputs = Sequence[Any]
_Value = TypeVar("_Value", bound=Value)


class Problem(NamedTuple):
    family: Family
    shape: Shape
    # Each input's shape at the full rank, or None if it is no tensor.
    extents: tuple[Shape | None, ...]
    dtype: torch.dtype
    result_dtype: torch.dtype
    # The reduced axes, or None for reduction="none".
    axes: tuple[int, ...] | None
    # "weights", "valid", "numel" or "given" for a mean, in the cheapest form that is equal; else None.
    normalize: str | None
    # The results are the items of a CVaR, and the gradients are those of their tail.
    ranked: bool = False

    @property
    def is_full(self) -> bool:
        return self.axes is not None and len(self.axes) == len(self.shape)

    @property
    def slice_size(self) -> int:
        return math.prod([self.shape[axis] for axis in self.axes or ()])

    @property
    def result_extent(self) -> Shape:
        return tuple(1 if axis in (self.axes or ()) else size for axis, size in enumerate(self.shape))

    @property
    def result_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in (self.axes or ()))


def _fits(extent: Shape, shape: Shape) -> bool:
    return len(extent) == len(shape) and all(n == size or n == 1 for n, size in zip(extent, shape, strict=True))


def _suggestion(given: Shape, shape: Shape) -> str:
    """The full-rank shape that a tensor which does not fit was probably meant to have."""
    sizes = [size for size in given if size != 1]
    extent = [sizes.pop(0) if sizes and sizes[0] == size else 1 for size in shape]
    if sizes:
        return f"it needs shape {list(shape)}, or that with some sizes replaced by 1"
    return f"reshape it to {extent}"


def _joint_shape(y_pred: Tensor, target: Tensor) -> Shape:
    first, second = tuple(y_pred.shape), tuple(target.shape)
    got = "got y_pred of shape {} and target of shape {}"
    if len(first) != len(second):
        name, lower, higher = ("target", second, first) if len(second) < len(first) else ("y_pred", first, second)
        raise ValueError(
            f"y_pred and target must have the same rank, {got.format(list(first), list(second))}; "
            f"as for {name}, {_suggestion(lower, higher)}"
        )
    shape = tuple(a if a == b or b == 1 else b for a, b in zip(first, second, strict=True))
    if not _fits(first, shape):
        raise ValueError(
            "y_pred and target must have equal sizes, or size 1, on every axis, "
            + got.format(list(first), list(second))
        )
    return shape


def _extent(name: str, tensor: Tensor, shape: Shape, leading: bool) -> Shape:
    """The tensor's shape at the loss's rank. A mask or weights line up with the `leading` axes."""
    extent = given = tuple(tensor.shape)
    rank = len(shape)
    if len(given) != rank and all(size == 1 for size in (given[rank:] if leading else given)):
        extent = (given + (1,) * rank)[:rank]
    if not _fits(extent, shape):
        rule = "line up with the leading axes of" if leading else "have one element, or the rank of and broadcast to"
        raise ValueError(
            f"{name} must {rule} the loss's shape {list(shape)}, got shape {list(given)}; {_suggestion(given, shape)}"
        )
    return extent


def _axes(dim: Dim, rank: int) -> tuple[int, ...]:
    if dim is None:
        return tuple(range(rank))
    given = [int(axis) for axis in (dim if isinstance(dim, Sequence) else (dim,))]
    limit = max(rank, 1)
    if not all(-limit <= axis < limit for axis in given):
        raise ValueError(f"dim must be within [{-limit}, {limit - 1}] for inputs of rank {rank}, got {dim!r}")
    axes = [axis % limit for axis in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim must name each axis once, got {dim!r}")
    return tuple(axis for axis in range(rank) if axis in axes)


def describe(family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str, alone: str = "") -> Problem:
    """Check everything but the parameters' numbers. `alone` names a tensor that is the residual, with no y_pred."""
    y_pred, target, mask, weights, normalize = inputs[: PARAMETERS.start]
    checks.options(reduction, dim, normalize, None, backend)
    names = ["y_pred", alone or "target", "mask", "weights", "normalize", *(p.name for p in family.parameters)]
    lead = TARGET if alone else PRED
    checks.tensor(names[lead], inputs[lead], floating=True)
    checks.tensor(names[TARGET], target)
    shape = tuple(target.shape) if alone else _joint_shape(y_pred, target)

    extents: list[Shape | None] = []
    for slot, value in enumerate(inputs):
        if isinstance(value, Tensor) or (slot in (MASK, WEIGHTS) and value is not None):
            checks.tensor(names[slot], value)
            if value.device != inputs[lead].device:
                raise ValueError(
                    f"{names[slot]} must be on the device of {names[lead]}, {inputs[lead].device}, got {value.device}; "
                    "move it there with .to()"
                )
            extents.append(_extent(names[slot], value, shape, leading=slot < DENOMINATOR))
        else:
            if slot >= PARAMETERS.start:
                real(names[slot], value)
            extents.append(None)

    promoted = torch.promote_types(inputs[lead].dtype, target.dtype) if target.is_floating_point() else y_pred.dtype
    dtype = torch.promote_types(promoted, torch.float32)
    if reduction == "none":
        return Problem(family, shape, tuple(extents), dtype, dtype if autocasts(target) else promoted, None, None)
    if not isinstance(normalize, str):
        normalize = "given"
    if normalize == "weights" and weights is None:
        normalize = "valid"
    if normalize == "valid" and mask is None:
        normalize = "numel"
    axes = _axes(dim, len(shape))
    return Problem(family, shape, tuple(extents), dtype, dtype, axes, normalize if reduction == "mean" else None)


def beside(data: Tensor, parameter: _Value) -> _Value:
    """The parameter, brought to the device of `data` if it is a 0-d CPU tensor. `describe` judges all else."""
    if type(parameter) is float or not (isinstance(parameter, Tensor) and isinstance(data, Tensor)):
        return parameter
    if data.is_cpu or not parameter.is_cpu or parameter.dim():
        return parameter
    dtype = widest(data.device) if parameter.dtype == torch.float64 else parameter.dtype
    # torch hands a 0-d CPU operand to its kernel by value, whereas a copy would make the host wait.
    return cast(_Value, torch.zeros((), dtype=dtype, device=data.device) + parameter.to(dtype))


def autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def check_divisor(value: float, dtype: torch.dtype) -> float:
    """A numeric `normalize` as a float that `dtype` can hold."""
    if torch.compiler.is_compiling() and checks.is_integer(value):
        # It may be a symbolic size, which a comparison or `float` would pin to one value.
        return value
    checks.normalizer(value)
    number, info = real("normalize", value), torch.finfo(dtype)
    if number != 0 and not info.tiny <= abs(number) <= info.max:
        raise ValueError(f"normalize must be 0 or of a size within [{info.tiny:.3g}, {info.max:.3g}], got {value!r}")
    return number
