"""Losses over the joined batches of a process group, built on the local ones."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import dispatch, selection
from ..core import probes
from ..core.arithmetic import divide
from ..core.hints import Hint
from ..core.types import Dim
from ..families import ONE, Family
from ..problem.describe import Problem, describe
from ..problem.inputs import Inputs, extent_of
from ..reference import losses as reference
from ..reference import sharded
from . import tails

# A mean's sum and denominator can both lie outside the range of float64, and no rank knows the others' sizes. So they
# are exchanged times 2 to the power of each of these, and the largest pair that is still finite is used.
_LEVELS = range(900, -2700, -900)


class _Context(FunctionCtx):
    ranks: int


class _Joined(torch.autograd.Function):
    """The group's result in place of this rank's share of it.

    All ranks hold the same upstream gradient, so backward exchanges nothing. It multiplies by the number of ranks,
    which DistributedDataParallel's averaging takes out again.
    """

    @staticmethod
    def forward(ctx: _Context, share: Tensor, joined: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return joined.clone()

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise ValueError("group supports first derivatives only, got create_graph=True; use group=None")
        return upstream * ctx.ranks, None, None


def _refuse_transforms() -> None:
    if probes.is_transformed():
        raise ValueError("group works in eager mode only, got a call under torch.func or forward AD; use group=None")


def _gathered(inputs: Inputs) -> Inputs:
    whole = sharded.whole
    data = whole(inputs.y_pred), whole(inputs.target), whole(inputs.mask), whole(inputs.weights)
    return Inputs(*data, whole(inputs.normalize), tuple(map(whole, inputs.parameters)), inputs.residual_name)


def _local_denominator(family: Family, inputs: Inputs, weighs: bool, backend: str) -> Tensor:
    """This rank's sum of mask · weights, or of the mask alone. Only the weights get a gradient from it."""
    assert inputs.y_pred is not None
    y_pred, target = inputs.y_pred.detach(), inputs.target.detach()
    mask, weights = inputs.mask, inputs.weights if weighs else None
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        # An element of weight 0 whose ρ is not finite gives its weight no gradient, through the denominator either.
        with torch.no_grad():
            rho = dispatch.loss(family, Inputs(y_pred, target, parameters=inputs.parameters), "none", None, backend)
        unmasked = dispatch.loss(ONE, Inputs(y_pred, target, mask), "none", None, backend) != 0
        mask = unmasked & ((weights.reshape(extent_of(weights, rho.dim())) != 0) | rho.isfinite())
    return dispatch.loss(ONE, Inputs(y_pred, target, mask, weights), "sum", None, backend)


def _scaled_weights(problem: Problem, mask: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weights over the power of two that brings the largest unmasked one near 1, and that power's exponent."""
    weights = weights.to(torch.promote_types(weights.dtype, problem.dtype))
    counted = weights.detach().reshape(extent_of(weights, len(problem.shape)))
    if mask is not None:
        counted = torch.where(mask.reshape(extent_of(mask, len(problem.shape))).bool(), counted, 0)
    exponent = reference.exponent_above(torch.linalg.vector_norm(counted, torch.inf))
    return weights / exponent.exp2(), exponent


def _mean_share(
    family: Family, inputs: Inputs, problem: Problem, group: dist.ProcessGroup, backend: str, hint: Hint | None
) -> tuple[Tensor, Tensor]:
    """A number whose gradient is this rank's part of the global mean's, and that mean."""
    levels = torch.arange(_LEVELS.start, _LEVELS.stop, _LEVELS.step, dtype=torch.float64, device=inputs.target.device)
    if problem.normalize == "weights" and problem.slice_size and inputs.weights is not None:
        weights, exponent = _scaled_weights(problem, inputs.mask, inputs.weights)
        inputs = replace(inputs, weights=weights)
        levels += exponent
    scales = levels.exp2()
    # The local sum is divided by a power of two, so that it cannot overflow.
    shrink = 2 ** problem.slice_size.bit_length()
    total = dispatch.loss(family, replace(inputs, normalize=shrink), "mean", None, backend, hint).double()
    if problem.normalize in ("weights", "valid"):
        count = _local_denominator(family, inputs, problem.normalize == "weights", backend).double()
    else:
        count = total.new_full((), problem.slice_size)

    joined = torch.stack([total.detach() * (shrink * scales), count.detach() * scales])
    dist.all_reduce(joined, group=group)
    finite = joined.isfinite()
    # If a loss is itself infinite or NaN, no pair is finite, and the denominator alone decides.
    level = (finite[0] + 2 * finite[1]).argmax()
    denominator = joined[1].take(level)
    mean = divide(joined[0].take(level), denominator)
    portion = divide(scales.take(level), denominator)
    return total * (shrink * portion) - count * (mean * portion), mean


@probes.never_compiled
def loss(
    family: Family, inputs: Inputs, reduction: str, group: dist.ProcessGroup, backend: str, hint: Hint | None
) -> Tensor:
    """The global sum or mean, with one all-reduce of a few numbers."""
    _refuse_transforms()
    if sharded.among(inputs.tensors()):
        return sharded.replicated(loss(family, _gathered(inputs), reduction, group, backend, hint), inputs.tensors())
    problem = describe(family, inputs, reduction, None, backend)
    if problem.normalize in (None, "given"):
        shrink = 1
        if problem.normalize is None:
            # The local sum is divided by a power of two and multiplied again in float64, so that it cannot overflow.
            shrink = 2 ** problem.slice_size.bit_length()
            inputs = replace(inputs, normalize=shrink)
        share = dispatch.loss(family, inputs, "mean", None, backend, hint).double() * shrink
        joined = share.detach().clone()
        dist.all_reduce(joined, group=group)
    else:
        share, joined = _mean_share(family, inputs, problem, group, backend, hint)
    return _Joined.apply(share, joined, dist.get_world_size(group)).to(problem.dtype, copy=True)


@probes.never_compiled
def cvar(
    family: Family, inputs: Inputs, dim: Dim, tail: selection.Tail, group: dist.ProcessGroup, backend: str
) -> Tensor:
    """The tail of all ranks' items."""
    _refuse_transforms()
    if sharded.among(inputs.tensors()):
        return sharded.replicated(cvar(family, _gathered(inputs), dim, tail, group, backend), inputs.tensors())
    value = tails.cvar(family, inputs, dim, tail, group, backend)
    return _Joined.apply(value, value.detach(), dist.get_world_size(group))
