"""What one sweep over the elements computes. The kernels and the blocked CPU engine both run these jobs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]

# A sweep takes a list with these slots. Each holds a tensor, a number or None.
PRED, TARGET, MASK, WEIGHTS, DENOMINATOR = range(5)
PARAMETERS = range(5, 8)
UPSTREAM = 8  # the gradient of the result
CENTER = 9  # the weighted mean, which the gradient of its weights subtracts
ITEMS = 10  # the values that CVaR ranked
CUT = 11  # CVaR's (threshold, share above it, share at it)
SLOTS = 12
Operands = Sequence[Any]

# A sweep yields the gradient of any slot before UPSTREAM, named by that slot, and these two.
LOSS, COUNT = SLOTS, SLOTS + 1


class Output(NamedTuple):
    quantity: int
    shape: Shape
    # `shape` at the job's rank.
    extent: Shape
    dtype: torch.dtype
    # Whether the quantity is summed over the axes where `extent` is 1, or stored for each element.
    summed: bool

    @property
    def is_total(self) -> bool:
        return self.summed and math.prod(self.extent) == 1


class Job(NamedTuple):
    """The part of a sweep that does not depend on the operands' strides or values.

    A summed LOSS is divided by COUNT if the job has it, else by DENOMINATOR. Gradients are multiplied by
    UPSTREAM / DENOMINATOR and by the share that ITEMS have under CUT. Summed outputs that are not totals
    all have one extent.
    """

    formula: str
    # The closed interval of valid values for each parameter.
    domains: tuple[tuple[float, float], ...]
    shape: Shape
    dtype: torch.dtype
    # Each slot's shape at the job's rank, or None where it holds no tensor.
    extents: tuple[Shape | None, ...]
    outputs: tuple[Output, ...]
    # DENOMINATOR counts in units of this power of two, where a sum of float64 weights could overflow otherwise.
    divisor: float = 1.0
    # The denominator adds up the weights, not just the mask. It is float64, since it may exceed any of them.
    counts_weights: bool = False
    # The inputs have half precision, so the formula may trade accuracy for speed.
    rough: bool = False
    # A masked element's LOSS is -inf, so that it ranks last.
    ranked: bool = False
    # Elementwise gradients are for a predicted upstream value, and summed ones for an upstream value of 1.
    predicts: bool = False
    # ITEMS has one entry for each sample, and samples outside the tail are not read.
    sparse: bool = False


def strides_at(extent: Shape, shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """A tensor's strides along `extent`, which is its shape with axes of size 1 added or removed."""
    moving = (stride for size, stride in zip(shape, strides, strict=True) if size != 1)
    return tuple(next(moving) if size != 1 else 0 for size in extent)


def memory_order(job: Job, operands: Operands) -> list[int]:
    """The job's axes from slowest to fastest, as its largest operand stores them."""
    tensors = [
        strides_at(extent, operand.shape, operand.stride())
        for extent, operand in zip(job.extents[:UPSTREAM], operands, strict=False)
        if extent is not None
    ]
    lead = max(tensors, key=lambda strides: math.prod(n for n, s in zip(job.shape, strides, strict=True) if s))
    # Axes along which that operand stands still keep their places.
    moving = iter(sorted((axis for axis, stride in enumerate(lead) if stride), key=lambda axis: -lead[axis]))
    return [next(moving) if stride else axis for axis, stride in enumerate(lead)]


def output_strides(job: Job, operands: Operands, output: Output) -> Shape:
    """Dense strides: a gradient is laid out like its tensor, and an elementwise loss like the inputs."""
    if output.quantity < LOSS:
        return torch.empty_like(operands[output.quantity], device="meta").stride()
    strides, stride = [0] * len(output.shape), 1
    for axis in reversed(range(len(output.shape)) if output.summed else memory_order(job, operands)):
        strides[axis] = stride
        stride *= output.shape[axis]
    return tuple(strides)
