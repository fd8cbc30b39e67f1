"""Losses over the joined batches of a process group, built on the local ones."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import dispatch
from ..core import probes
from ..core.hints import Hint
from ..families import Family
from ..problem import sharded
from ..problem.inputs import Inputs
from . import dtensors, plain, pooled, tails
from .request import Request


class _Context(FunctionCtx):
    ranks: int


class Joined(torch.autograd.Function):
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


def sum_across(group: dist.ProcessGroup, share: Tensor) -> Tensor:
    joined = share.detach().clone()
    dist.all_reduce(joined, group=group)
    return Joined.apply(share, joined, dist.get_world_size(group)) if share.requires_grad else joined


@probes.never_compiled
def loss(
    family: Family,
    inputs: Inputs,
    reduction: str,
    group: dist.ProcessGroup,
    backend: str,
    hint: Hint | None,
    solve: Callable[[Inputs], Tensor] | None = None,
) -> Tensor:
    """The global sum or mean. `solve` may stand in for this rank's plain loss, and is called once."""
    _refuse_transforms()
    pool = partial(sum_across, group)
    if sharded.among(inputs.tensors()):
        return dtensors.loss(family, inputs, reduction, None, backend, hint, pool, solve)
    problem = dispatch.check(family, inputs, reduction, None, backend)
    solve = solve or partial(plain.loss, family, reduction=reduction, dim=None, backend=backend, hint=hint)
    with dispatch.shown(dispatch.route(family, inputs, reduction, None, backend), inputs, backend):
        return pooled.loss(problem, inputs, None, backend, pool, solve).to(problem.dtype, copy=True)


@probes.never_compiled
def ranked(family: Family, inputs: Inputs, request: Request, group: dist.ProcessGroup, backend: str) -> Tensor:
    """What is kept of all ranks' items."""
    _refuse_transforms()
    if request.joins_rows:
        pool = partial(sum_across, group)
        if sharded.among(inputs.tensors()):
            return dtensors.ranked(family, inputs, request, backend, further=pool)
        return tails.solve(family, inputs, request, backend, pool=pool)
    if sharded.among(inputs.tensors()):
        value = dtensors.ranked(family, inputs, request, backend, group)
    else:
        value = tails.solve(family, inputs, request, backend, [group])
    return Joined.apply(value, value.detach(), dist.get_world_size(group))
