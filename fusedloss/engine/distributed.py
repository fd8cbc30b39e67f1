"""Losses over the joined batches of a process group, built on the local ones."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import selection
from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, WEIGHTS
from . import dispatch, probes, reference
from .analytic import detached
from .families import UNIT, Family
from .hints import Hint
from .problem import describe


class _Joined(torch.autograd.Function):
    """The group's result in place of this rank's share of it.

    All ranks hold the same upstream gradient, so backward exchanges nothing. It multiplies by the number of ranks,
    which DistributedDataParallel's averaging takes out again.
    """

    @staticmethod
    def forward(ctx: Any, share: Tensor, joined: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise ValueError("group supports first derivatives only, got create_graph=True; use group=None")
        return upstream * ctx.ranks, None, None


def _refuse_transforms() -> None:
    if probes.is_transformed():
        raise ValueError("group works in eager mode only, got a call under torch.func or forward AD; use group=None")


def _local_denominator(family: Family, inputs: list[Any], normalize: str, backend: str) -> Tensor:
    counted = detached(inputs[: PARAMETERS.start])
    counted[WEIGHTS] = weights = inputs[WEIGHTS] if normalize == "weights" else None
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        # An element of weight 0 whose ρ is not finite gives its weight no gradient, through the denominator either.
        rho = dispatch.loss(
            family, detached([*inputs[:MASK], None, None, *inputs[DENOMINATOR:]]), "none", None, backend, None
        )
        alive = dispatch.loss(UNIT, [*counted[:WEIGHTS], None, "weights"], "none", None, backend, None) != 0
        weighted = weights.reshape(weights.shape + (1,) * (rho.dim() - weights.dim())) != 0
        counted[MASK] = alive & (weighted | rho.isfinite())
    return dispatch.loss(UNIT, counted, "sum", None, backend, None)


@probes.never_compiled
def loss(family: Family, inputs: list[Any], reduction: str, group: Any, backend: str, hint: Hint | None) -> Tensor:
    """The global sum or mean, with one all-reduce of two numbers."""
    _refuse_transforms()
    problem = describe(family, inputs, reduction, None, backend)
    # The local sum is divided by a power of two and multiplied again in float64, so that it cannot overflow between.
    shrink = 1
    if problem.normalize != "given":
        inputs[DENOMINATOR] = shrink = 2 ** problem.slice_size.bit_length()
    total = dispatch.loss(family, inputs.copy(), "mean", None, backend, hint).double() * shrink
    inputs[DENOMINATOR] = "weights"
    if problem.normalize in ("weights", "valid"):
        count = _local_denominator(family, inputs, problem.normalize, backend).double()
    else:
        count = total.new_full((), problem.slice_size)
    share = torch.stack([total, count])
    joined = share.detach().clone()
    dist.all_reduce(joined, group=group)
    total, count = _Joined.apply(share, joined, dist.get_world_size(group))
    if problem.normalize not in (None, "given"):
        total = reference.divide(total, count)
    return total.to(problem.dtype, copy=True)


@probes.never_compiled
def cvar(
    family: Family, inputs: list[Any], dim: Any, tail: selection.Tail, group: Any, backend: str, alone: str
) -> Tensor:
    """The tail of all ranks' items."""
    _refuse_transforms()
    value = dispatch.cvar(family, inputs, dim, tail, group, backend, alone)
    return _Joined.apply(value, value.detach(), dist.get_world_size(group))
