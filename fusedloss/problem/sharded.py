"""How a call on DTensors is split among the ranks.

A plain tensor beside a DTensor stands for the whole tensor, which every rank holds. `torch.distributed.tensor` is
imported only once a DTensor is met, because that import takes seconds and brings in the compiler.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..core import probes
from .describe import Problem
from .inputs import Inputs, extent_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement

_Value = TypeVar("_Value")
# For each axis of the mesh, the axis of the loss that it splits, or None.
_Splits = Sequence[int | None]


def is_pending(x: Tensor) -> bool:
    """Whether `x` is the result of a collective that may still be running, as from a tensor-parallel layer."""
    return type(x).__name__ == "AsyncCollectiveTensor"


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, pending: Tensor) -> Tensor:
        return pending.wait().detach()  # type: ignore[attr-defined]

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> Tensor:
        return upstream


def awaited(x: Tensor) -> Tensor:
    """The finished result if `x` is pending, and otherwise `x`. A compiler does its own waiting."""
    return _Awaited.apply(x) if probes.is_eager() and is_pending(x) else x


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


class Shards:
    """From a call's inputs to this rank's part of them, and from the ranks' results to the call's."""

    def __init__(self, problem: Problem, inputs: Inputs, allowed: Sequence[int] | None = None) -> None:
        """Inputs that are split along an axis that is not `allowed` are split anew along one that is, or gathered."""
        self.problem, self.mesh, self.splits = problem, _mesh(inputs.tensors()), _splits(inputs.tensors())
        if allowed is None and problem.components:
            # A norm needs all of its components on one rank.
            allowed = range(len(problem.shape))
        if allowed is not None:
            instead = ([axis for axis in allowed if problem.shape[axis] > 1] + [None])[0]
            self.splits = [axis if axis is None or axis in allowed else instead for axis in self.splits]
        # For each axis of the mesh, whether its ranks hold parts of the same sums.
        self.shares_sums = [axis in (problem.axes or ()) for axis in self.splits]
        self.splits_a_sum = any(self.shares_sums)

    def local(self, inputs: Inputs) -> Inputs:
        return inputs.map(self._part)

    def _part(self, x: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        extent = extent_of(x, len(self.problem.shape))
        own = [None if axis is None or extent[axis] == 1 else axis for axis in self.splits]
        spread = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        if not x.requires_grad and all(placement.is_replicate() for placement in spread.placements):
            return self._view(awaited(spread.to_local()), own)
        spread, gradient = spread.redistribute(placements=_shards(own)), _shards(own)
        for i, axis in enumerate(self.splits):
            if axis is not None and own[i] is None and x.requires_grad:
                # The ranks' gradients for an input that they share are added before they are rounded.
                wide = torch.promote_types(x.dtype, self.problem.dtype)
                spread, gradient[i] = cast(DTensor, spread.to(wide)), Partial()
        return awaited(spread.to_local(grad_placements=gradient))

    def _view(self, x: Tensor, axes: _Splits) -> Tensor:
        """This rank's shard of a whole tensor, cut as `torch.chunk` cuts. Redistributing would copy it."""
        for i, axis in enumerate(axes):
            if axis is not None:
                length = (x.shape[axis] + self.mesh.size(i) - 1) // self.mesh.size(i)
                start = min(length * self.mesh.get_local_rank(i), x.shape[axis])
                x = x.narrow(axis, start, min(length, x.shape[axis] - start))
        return x

    def pool(self, total: Tensor) -> Tensor:
        """A sum plus its other parts. Ranks that hold different slices exchange nothing, as if they were replicas."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        parts = [Partial() if shares else Replicate() for shares in self.shares_sums]
        return DTensor.from_local(total, self.mesh, parts).full_tensor()

    def joined(self, local: Tensor) -> Tensor:
        """The ranks' results as one, which is sharded along the split axes that were not reduced."""
        from torch.distributed.tensor import DTensor

        kept = [axis for axis in range(len(self.problem.shape)) if axis not in (self.problem.axes or ())]
        placements = _shards([kept.index(axis) if axis is not None and axis in kept else None for axis in self.splits])
        shape = self.problem.result_shape
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides)
