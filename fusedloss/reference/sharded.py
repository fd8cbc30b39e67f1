"""Losses of DTensors: the reference runs on each rank's own shard, and its sums are added up across the ranks.

A plain tensor beside a DTensor stands for the whole tensor, which every rank holds. `torch.distributed.tensor` is
imported only once a DTensor is met, because that import takes seconds and brings in the compiler.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor

from ..problem.describe import Problem
from ..problem.inputs import Inputs, extent_of
from . import losses as reference

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement

_Value = TypeVar("_Value")
# For each axis of the mesh, the axis of the loss that it splits, or None.
_Splits = Sequence[int | None]


def _dtensors(inputs: Sequence[object]) -> list["DTensor"]:
    return [cast("DTensor", x) for x in inputs if isinstance(x, Tensor) and hasattr(x, "device_mesh")]


def among(inputs: Sequence[Tensor]) -> bool:
    """Whether any input is a DTensor."""
    return len(_dtensors(inputs)) > 0


def whole(value: _Value) -> _Value:
    """A DTensor gathered into a plain tensor, and anything else as it is."""
    return cast(_Value, cast("DTensor", value).full_tensor()) if _dtensors([value]) else value


def _mesh(inputs: Sequence[Tensor]) -> "DeviceMesh":
    mesh, *others = [x.device_mesh for x in _dtensors(inputs)]
    for other in others:
        if other != mesh:
            raise ValueError(
                f"DTensor inputs must share one device mesh, got {mesh} and {other}; "
                "pass the one that differs as a plain tensor, from .full_tensor()"
            )
    return mesh


def replicated(tensor: Tensor, inputs: Sequence[Tensor]) -> "DTensor":
    """A tensor that every rank holds whole, as a DTensor on the mesh of `inputs`."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = _mesh(inputs)
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _splits(inputs: Sequence[Tensor]) -> _Splits:
    """Along each axis of the mesh, the work is split as the first input that is sharded there."""
    from torch.distributed.tensor import Shard

    splits: list[int | None] = [None] * _mesh(inputs).ndim
    for x in reversed(_dtensors(inputs)):
        for i, placement in enumerate(x.placements):
            # An axis of size 1 may be broadcast, so it is no axis to split by.
            if type(placement) is Shard and x.shape[placement.dim] > 1:
                splits[i] = placement.dim % x.dim()
    return splits


def _shards(axes: _Splits) -> list["Placement"]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if axis is None else Shard(axis) for axis in axes]


def _local(problem: Problem, inputs: Inputs, splits: _Splits) -> tuple[Problem, Inputs]:
    """This rank's part of a call."""
    from torch.distributed.tensor import DTensor, Partial

    shape, tensors = list(problem.shape), inputs.tensors()

    def shard(x: _Value, differentiable: bool = True, is_denominator: bool = False) -> _Value:
        if not isinstance(x, Tensor):
            return x
        spread, extent = x if isinstance(x, DTensor) else replicated(x, tensors), extent_of(x, len(shape))
        own = [None if axis is None or extent[axis] == 1 else axis for axis in splits]
        spread, gradient = spread.redistribute(placements=_shards(own)), _shards(own)
        for i, axis in enumerate(splits):
            # A denominator divides sums that are already pooled, so each rank finds all of its gradient from those.
            pooled = is_denominator and axis in (problem.axes or ())
            if axis is not None and own[i] is None and differentiable and not pooled:
                # The ranks' gradients for an input that they share are added before they are rounded.
                spread, gradient[i] = cast(DTensor, spread.to(torch.promote_types(x.dtype, problem.dtype))), Partial()
        local = spread.to_local(grad_placements=gradient)
        for axis in own:
            if axis is not None:
                shape[axis] = local.shape[axis]
        return cast(_Value, local)

    data = shard(inputs.y_pred), shard(inputs.target), shard(inputs.mask, differentiable=False), shard(inputs.weights)
    normalize, denominator = problem.normalize, shard(inputs.normalize, is_denominator=True)
    if normalize == "numel":
        normalize, denominator = "given", problem.slice_size
    local = Inputs(*data, denominator, tuple([shard(x) for x in inputs.parameters]))
    return problem._replace(shape=tuple(shape), normalize=normalize), local


def _joined(local: Tensor, problem: Problem, mesh: "DeviceMesh", splits: _Splits) -> Tensor:
    """The ranks' results as one, which is sharded along the split axes that were not reduced."""
    from torch.distributed.tensor import DTensor

    kept = [axis for axis in range(len(problem.shape)) if axis not in (problem.axes or ())]
    placements = _shards([kept.index(axis) if axis is not None and axis in kept else None for axis in splits])
    shape = problem.result_shape
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides)


def loss(problem: Problem, inputs: Inputs) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, splits = _mesh(inputs.tensors()), _splits(inputs.tensors())
    # Ranks that hold different slices exchange nothing, as if they were replicas.
    parts = [Partial() if axis in (problem.axes or ()) else Replicate() for axis in splits]

    def pool(total: Tensor) -> Tensor:
        return DTensor.from_local(total, mesh, parts).full_tensor()

    return _joined(reference.loss(*_local(problem, inputs, splits), pool), problem, mesh, splits)


def psi(problem: Problem, inputs: Inputs) -> Tensor:
    splits = _splits(inputs.tensors())
    return _joined(reference.psi(*_local(problem, inputs, splits)), problem, _mesh(inputs.tensors()), splits)
