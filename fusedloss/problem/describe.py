"""Check a call's tensors against each other, and describe the call by all but its values."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from ..core import checks
from ..core.probes import surely
from ..core.types import Dim, Shape
from ..families import IDENTITY, Family
from .inputs import Inputs, Widened, extent_of

WindowKind: TypeAlias = Literal["tail", "trim", "median"]


class Ranked(NamedTuple):
    """How the results of a call are ranked."""

    window: WindowKind
    # Elements are ranked within these axes. With None, all results are ranked together.
    within: tuple[int, ...] | None


class Problem(NamedTuple):
    family: Family
    shape: Shape
    # That of the arithmetic.
    dtype: torch.dtype
    result_dtype: torch.dtype
    # The reduced axes, or None for reduction="none".
    axes: tuple[int, ...] | None
    # "weights", "valid", "numel" or "given" for a mean, in the cheapest form that is equal; else None.
    normalize: str | None
    # If there is one, the results are items to be ranked, and the gradients are those of what it keeps.
    window: WindowKind | None
    # What numeric parameters are rounded to. It is `dtype`, unless the inputs stand for narrower ones.
    number_dtype: torch.dtype
    # These tell apart the rows of elements, each of which is ranked by itself.
    row_axes: tuple[int, ...] = ()
    # The length of the vectors whose norms are the residuals, or 0 if those are plain differences.
    components: int = 0
    # Each sample's unweighted mean is wanted beside a full sum or mean.
    yields_samples: bool = False

    @property
    def data_shape(self) -> Shape:
        """The shape that y_pred and target broadcast to."""
        return (*self.shape, self.components) if self.components else self.shape

    def has_float64_weights(self, inputs: Inputs) -> bool:
        """Whether a mean divides by the sum of such weights. They keep their range whatever the arithmetic's dtype."""
        return (
            self.normalize == "weights"
            and inputs.weights is not None
            and torch.float64 in (self.dtype, inputs.weights.dtype)
        )

    @property
    def yields_items(self) -> bool:
        return self.window is not None

    @property
    def is_total(self) -> bool:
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

    @property
    def row_extent(self) -> Shape:
        return tuple(size if axis in self.row_axes else 1 for axis, size in enumerate(self.shape))

    @property
    def row_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.row_axes)

    @property
    def ranked_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.row_axes)

    @property
    def row_length(self) -> int:
        return math.prod([self.shape[axis] for axis in self.ranked_axes])


def _fits(extent: Shape, shape: Shape) -> bool:
    return len(extent) == len(shape) and all(surely(n == size) or n == 1 for n, size in zip(extent, shape, strict=True))


def _suggestion(given: Shape, shape: Shape) -> str:
    """The full-rank shape that a tensor which does not fit was probably meant to have."""
    sizes = [size for size in given if size != 1]
    extent = [sizes.pop(0) if sizes and sizes[0] == size else 1 for size in shape]
    if sizes:
        return f"it needs shape {list(shape)}, or that with some sizes replaced by 1"
    return f"reshape it to {extent}"


def joint_shape(y_pred: Tensor, target: Tensor) -> Shape:
    first, second = tuple(y_pred.shape), tuple(target.shape)
    got = "got y_pred of shape {} and target of shape {}"
    if len(first) != len(second):
        name, lower, higher = ("target", second, first) if len(second) < len(first) else ("y_pred", first, second)
        raise ValueError(
            f"y_pred and target must have the same rank, {got.format(list(first), list(second))}; "
            f"as for {name}, {_suggestion(lower, higher)}"
        )
    shape = tuple(a if surely(a == b) or surely(b == 1) else b for a, b in zip(first, second, strict=True))
    if not _fits(first, shape):
        raise ValueError(
            "y_pred and target must have equal sizes, or size 1, on every axis, "
            + got.format(list(first), list(second))
        )
    return shape


def _check_fit(name: str, tensor: Tensor, shape: Shape) -> None:
    """A mask or weights line up with the loss's leading axes. Any other tensor has its rank, or only one element."""
    extent = given = tuple(tensor.shape)
    rank, leading = len(shape), name in ("mask", "weights")
    if len(given) != rank and all(size == 1 for size in (given[rank:] if leading else given)):
        extent = extent_of(tensor, rank)
    if not _fits(extent, shape):
        rule = "line up with the leading axes of" if leading else "have one element, or the rank of and broadcast to"
        raise ValueError(
            f"{name} must {rule} the loss's shape {list(shape)}, got shape {list(given)}; {_suggestion(given, shape)}"
        )


def _axes(dim: Dim, rank: int) -> tuple[int, ...]:
    if dim is None:
        return tuple(range(rank))
    given = [int(axis) for axis in (dim if isinstance(dim, Sequence) else (dim,))]
    limit, shown = max(rank, 1), given[0] if len(given) == 1 else dim
    if not all(-limit <= axis < limit for axis in given):
        raise ValueError(f"dim must be within [{-limit}, {limit - 1}] for inputs of rank {rank}, got {shown!r}")
    axes = [axis % limit for axis in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim must name each axis once, got {shown!r}")
    return tuple(axis for axis in range(rank) if axis in axes)


def describe(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str, ranked: Ranked | None = None
) -> Problem:
    """Check everything but the parameters' numbers."""
    checks.options(reduction, dim, "weights" if inputs.is_pooled else inputs.normalize, None, backend)
    target, target_name = inputs.target, inputs.residual_name or "target"
    # The call's device and dtype are those of its first tensor.
    lead_name, lead = (target_name, target) if inputs.residual_name else ("y_pred", inputs.y_pred)
    lead = checks.tensor(lead_name, lead, floating=True)
    checks.tensor(target_name, target)
    shape = tuple(target.shape) if inputs.residual_name else joint_shape(lead, target)
    shape, components = (shape[:-1], shape[-1]) if inputs.holds_vectors else (shape, 0)

    named: list[tuple[str, object]] = [(target_name, target)]
    named += [(name, x) for name, x in (("mask", inputs.mask), ("weights", inputs.weights)) if x is not None]
    if isinstance(inputs.normalize, Tensor):
        named.append(("normalize", inputs.normalize))
    for parameter, value in zip(family.parameters, inputs.parameters, strict=True):
        if isinstance(value, Tensor):
            named.append((parameter.name, value))
        else:
            checks.real(parameter.name, value)
    for name, given in named:
        tensor = checks.tensor(name, given)
        checks.same_device(name, tensor, lead_name, lead)
        if name != target_name:
            _check_fit(name, tensor, shape)

    promoted = torch.promote_types(lead.dtype, target.dtype) if target.is_floating_point() else lead.dtype
    dtype = result_dtype = torch.promote_types(promoted, torch.float32)
    if ranked is not None:
        # Given losses are ranked as they are, and computed ones before they are rounded to half precision.
        result_dtype = target.dtype if family is IDENTITY else dtype
    elif inputs.is_pooled:
        result_dtype = torch.float64
    elif reduction == "none" and not autocasts(target):
        result_dtype = promoted
    axes = None if reduction == "none" else _axes(dim, len(shape))
    normalize = _normalization(inputs) if reduction == "mean" else None
    number_dtype = torch.float32 if isinstance(lead, Widened) or isinstance(target, Widened) else dtype
    if ranked is None:
        return Problem(
            family,
            shape,
            dtype,
            result_dtype,
            axes,
            normalize,
            None,
            number_dtype,
            (),
            components,
            inputs.wants_samples,
        )
    within = _axes(ranked.within, len(shape))
    row_axes = tuple(axis for axis in range(len(shape)) if axis not in within)
    return Problem(family, shape, dtype, result_dtype, axes, normalize, ranked.window, number_dtype, row_axes)


def _normalization(inputs: Inputs) -> str:
    normalize = inputs.normalize if isinstance(inputs.normalize, str) else "given"
    if normalize == "weights" and inputs.weights is None:
        normalize = "valid"
    return "numel" if normalize == "valid" and inputs.mask is None else normalize


def autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def check_denominator(value: object, dtype: torch.dtype) -> float:
    """A numeric `normalize` as a float that `dtype` can hold."""
    if torch.compiler.is_compiling() and checks.is_integer(value):
        # It may be a symbolic size, which a comparison or `float` would pin to one value.
        return cast(float, value)
    checks.normalizer(value)
    number, info = checks.real("normalize", value), torch.finfo(dtype)
    if number != 0 and not info.tiny <= abs(number) <= info.max:
        raise ValueError(f"normalize must be 0 or of a size within [{info.tiny:.3g}, {info.max:.3g}], got {value!r}")
    return number
