"""What one sweep over the elements reads and computes, and what an engine must offer in order to run it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..core.hints import Hint
from ..core.types import Operand, Shape
from ..families import Family
from .inputs import extent_of

# An input that can have a gradient. A number stands for the family's parameter with that index.
Variable: TypeAlias = Literal["y_pred", "target", "weights"] | int
# What a job can yield: a variable's gradient, the loss, the count that a mean divides by, or the items to be ranked.
# Those are each element's loss, and -inf where it is masked.
# "samples" is Σ mask · ρ over "sample_counts", which is Σ mask.
Quantity: TypeAlias = Variable | Literal["loss", "count", "items", "samples", "sample_counts"]
NOT_GRADIENTS = "loss", "count", "items", "samples", "sample_counts"
Results: TypeAlias = dict[Quantity, Tensor]


@dataclass(slots=True)
class Operands:
    """What a sweep reads. A tensor's `extent_of` broadcasts to the job's shape, and a number is a float."""

    y_pred: Tensor | None = None
    target: Tensor | None = None
    mask: Tensor | None = None
    weights: Tensor | None = None
    denominator: Operand | None = None
    parameters: tuple[Operand, ...] = ()
    # The gradient of the result.
    upstream: Operand | None = None
    # The weighted mean, which the gradient of its weights subtracts.
    mean: Operand | None = None
    # The values that were ranked, and their cut. That is a vector, or one on a further axis for each row of items.
    items: Tensor | None = None
    cut: Tensor | None = None
    # No sweep reads this. A forward that yields the samples leaves them here, out of autograd's sight.
    samples: Tensor | None = None
    # What a job that `leaves_slopes` stored. The CPU engine turns it into the gradient, in place.
    slopes: Tensor | None = None

    def values(self) -> tuple[Operand | None, ...]:
        o = self
        return (o.y_pred, o.target, o.mask, o.weights, o.denominator, o.upstream, o.mean, o.items, o.cut) + o.parameters

    def variable(self, name: Quantity) -> Tensor:
        return getattr(self, name) if type(name) is str else self.parameters[name]  # type: ignore[index, return-value]


class Output(NamedTuple):
    quantity: Quantity
    shape: Shape
    # `shape` at the job's rank.
    extent: Shape
    dtype: torch.dtype
    # Whether the quantity is summed over the axes where `extent` is 1, or stored for each element.
    summed: bool

    @property
    def is_total(self) -> bool:
        return self.summed and math.prod(self.extent) == 1


@dataclass(frozen=True, eq=False)
class Job:
    """One sweep's work, whatever the operands' strides and values.

    A summed loss is divided by the count if the job yields one, and else by the denominator. Gradients are multiplied
    by upstream / denominator, and by their item's share in the tail. The loss comes first among the outputs, and the
    count second. Summed outputs that are not totals all have one extent. The samples' counts come straight after the
    samples, unless those are single elements.
    """

    family: Family
    shape: Shape
    dtype: torch.dtype
    outputs: tuple[Output, ...]
    # The count or denominator adds up the weights, not just the mask. It is float64, as it may exceed any of them.
    counts_weights: bool = False
    # The denominator counts in units of this power of two, where a sum of float64 weights could overflow otherwise.
    denominator_unit: float = 1.0
    # Inputs and results have half precision, so the formula may trade accuracy for speed.
    half: bool = False
    # Elementwise gradients are for a predicted upstream value, and summed ones for an upstream value of 1.
    predicts: bool = False
    # The one elementwise gradient is stored as ψ alone, for backward to finish. Only the CPU engine is asked for this.
    leaves_slopes: bool = False
    # The items are samples, and samples outside the tail are not read.
    sparse: bool = False
    # The cut has an upper bound too.
    two_sided: bool = False
    # These axes tell apart the rows of items. The items are stored row after row.
    row_axes: tuple[int, ...] = ()
    # Unless this is 0, the residuals are norms: y_pred, target and their gradients have a further axis of this size.
    components: int = 0

    def holds_vectors(self, quantity: Quantity | str) -> bool:
        return self.components > 0 and quantity in ("y_pred", "target")

    @property
    def weights_dtype(self) -> torch.dtype:
        """That in which the weights are used, until they have been divided by the denominator."""
        return self.dtype if self.denominator_unit == 1 else torch.float64

    def strides(self, tensor: Tensor) -> Shape:
        """An operand's strides along the job's axes. They are 0 where it is broadcast."""
        return strides_at(extent_of(tensor, len(self.shape)), tensor.shape, tensor.stride())

    def memory_order(self, operands: Operands) -> list[int]:
        """The axes from slowest to fastest, as the largest input stores them."""
        inputs = operands.y_pred, operands.target, operands.mask, operands.weights, *operands.parameters
        layouts = [self.strides(x) for x in inputs if isinstance(x, Tensor)]
        lead = max(layouts, key=lambda strides: math.prod(n for n, s in zip(self.shape, strides, strict=True) if s))
        # Axes along which that input stands still keep their places.
        moving = iter(sorted((axis for axis, stride in enumerate(lead) if stride), key=lambda axis: -lead[axis]))
        return [next(moving) if stride else axis for axis, stride in enumerate(lead)]

    def output_strides(self, output: Output, operands: Operands) -> Shape:
        """Dense strides: a gradient is laid out like its tensor, and an elementwise loss like the inputs."""
        if output.quantity not in NOT_GRADIENTS and operands.variable(output.quantity).shape == output.shape:
            return torch.empty_like(operands.variable(output.quantity), device="meta").stride()
        strides, stride = [0] * len(output.shape), 1
        order = [*self.row_axes, *(axis for axis in self.memory_order(operands) if axis not in self.row_axes)]
        order += range(len(order), len(output.shape))
        for axis in reversed(range(len(output.shape)) if output.summed else order):
            strides[axis] = stride
            stride *= output.shape[axis]
        return tuple(strides)


def strides_at(extent: Shape, shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """A tensor's strides along `extent`, which is its shape with axes of size 1 added or removed."""
    moving = (stride for size, stride in zip(shape, strides, strict=True) if size != 1)
    return tuple(next(moving) if size != 1 else 0 for size in extent)


@dataclass(slots=True)
class Early:
    """Elementwise gradients that forward wrote, for the upstream value that a hint expected."""

    gradients: Results
    # That value, in the sweep's own form.
    guess: Operand
    hint: Hint


class Sweep(Protocol):
    """A job made ready for operands with given shapes, strides, dtypes and device."""

    def __init__(self, job: Job, operands: Operands) -> None: ...

    def run(self, operands: Operands, hint: Hint | None = None) -> tuple[Results, Operand]:
        """The job's outputs, and the guess from `hint` that they assume if the job predicts.

        Such a job yields no elementwise gradient without a hint, and the other outputs keep their bits.
        """

    def settle(self, operands: Operands, upstream: Tensor, early: Early | None) -> Results:
        """The elementwise gradients of a job that predicts: the early ones if their guess was right, else new ones."""

    @staticmethod
    def can_count_inside(shape: Shape, dtype: torch.dtype) -> bool:
        """Whether one sweep of this size can find a mean's count and then divide its gradients by that."""


# An engine is its class of sweeps.
Engine: TypeAlias = type[Sweep]
