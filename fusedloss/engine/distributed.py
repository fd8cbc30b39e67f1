"""Losses over the joined batches of a process group, built on the local ones."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import selection
from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, TARGET, WEIGHTS
from . import dispatch, probes, reference, sharded
from .analytic import detached
from .families import UNIT, Family
from .hints import Hint
from .problem import Problem, describe

# A mean's sum and denominator can both lie outside the range of float64, and no rank knows the others' sizes. So they
# are exchanged times 2 to the power of each of these, and the largest pair that is still finite is used.
_LEVELS = range(900, -2700, -900)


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
        weighted = weights.reshape((weights.shape + (1,) * rho.dim())[: rho.dim()]) != 0
        counted[MASK] = alive & (weighted | rho.isfinite())
    return dispatch.loss(UNIT, counted, "sum", None, backend, None)


def _scaled_weights(problem: Problem, mask: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weights over the power of two that brings the largest unmasked one near 1, and that power's exponent."""
    weights = weights.to(problem.dtype)
    counted = weights.detach().reshape(problem.extents[WEIGHTS] or ())
    if mask is not None:
        counted = torch.where(mask.reshape(problem.extents[MASK] or ()).bool(), counted, 0)
    exponent = reference.exponent_above(torch.linalg.vector_norm(counted, torch.inf))
    return weights / exponent.exp2(), exponent


def _mean_share(
    family: Family, inputs: list[Any], problem: Problem, group: dist.ProcessGroup, backend: str, hint: Hint | None
) -> tuple[Tensor, Tensor]:
    """A number whose gradient is this rank's part of the global mean's, and that mean."""
    levels = torch.arange(_LEVELS.start, _LEVELS.stop, _LEVELS.step, dtype=torch.float64, device=inputs[TARGET].device)
    if problem.normalize == "weights" and problem.slice_size:
        inputs[WEIGHTS], exponent = _scaled_weights(problem, inputs[MASK], inputs[WEIGHTS])
        levels += exponent
    scales = levels.exp2()
    # The local sum is divided by a power of two, so that it cannot overflow.
    inputs[DENOMINATOR] = shrink = 2 ** problem.slice_size.bit_length()
    total = dispatch.loss(family, inputs.copy(), "mean", None, backend, hint).double()
    inputs[DENOMINATOR] = "weights"
    if problem.normalize in ("weights", "valid"):
        count = _local_denominator(family, inputs, problem.normalize, backend).double()
    else:
        count = total.new_full((), problem.slice_size)

    joined = torch.stack([total.detach() * (shrink * scales), count.detach() * scales])
    dist.all_reduce(joined, group=group)
    finite = joined.isfinite()
    # If a loss is itself infinite or NaN, no pair is finite, and the denominator alone decides.
    level = (finite[0] + 2 * finite[1]).argmax()
    denominator = joined[1].take(level)
    mean = reference.divide(joined[0].take(level), denominator)
    portion = reference.divide(scales.take(level), denominator)
    return total * (shrink * portion) - count * (mean * portion), mean


@probes.never_compiled
def loss(family: Family, inputs: list[Any], reduction: str, group: Any, backend: str, hint: Hint | None) -> Tensor:
    """The global sum or mean, with one all-reduce of a few numbers."""
    _refuse_transforms()
    if sharded.among(inputs):
        return sharded.replicated(loss(family, [*map(sharded.whole, inputs)], reduction, group, backend, hint), inputs)
    problem = describe(family, inputs, reduction, None, backend)
    if problem.normalize in (None, "given"):
        shrink = 1
        if problem.normalize is None:
            # The local sum is divided by a power of two and multiplied again in float64, so that it cannot overflow.
            inputs[DENOMINATOR] = shrink = 2 ** problem.slice_size.bit_length()
        share = dispatch.loss(family, inputs, "mean", None, backend, hint).double() * shrink
        joined = share.detach().clone()
        dist.all_reduce(joined, group=group)
    else:
        share, joined = _mean_share(family, inputs, problem, group, backend, hint)
    return _Joined.apply(share, joined, dist.get_world_size(group)).to(problem.dtype, copy=True)


@probes.never_compiled
def cvar(
    family: Family, inputs: list[Any], dim: Any, tail: selection.Tail, group: Any, backend: str, alone: str
) -> Tensor:
    """The tail of all ranks' items."""
    _refuse_transforms()
    if sharded.among(inputs):
        return sharded.replicated(cvar(family, [*map(sharded.whole, inputs)], dim, tail, group, backend, alone), inputs)
    value = dispatch.cvar(family, inputs, dim, tail, group, backend, alone)
    return _Joined.apply(value, value.detach(), dist.get_world_size(group))
