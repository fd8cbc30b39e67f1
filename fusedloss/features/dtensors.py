"""Losses of DTensors: each rank runs the pass on its own shard, and only sums are exchanged."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .. import dispatch
from ..core import probes
from ..core.hints import Hint
from ..core.types import Dim, Group
from ..families import Family
from ..problem import sharded
from ..problem.describe import Problem, describe
from ..problem.inputs import Inputs
from ..problem.sharded import Shards
from ..reference import losses as reference
from ..reference import tails as reference_tails
from . import plain, pooled, ranking, tails
from .request import Request


def _pool(shards: Shards, further: pooled.Pool | None) -> pooled.Pool:
    """Over the mesh, and then over a process group if there is one."""
    return shards.pool if further is None else lambda x: further(shards.pool(x))


def loss(
    family: Family,
    inputs: Inputs,
    reduction: str,
    dim: Dim,
    backend: str,
    hint: Hint | None,
    further: pooled.Pool | None = None,
    solve: Callable[[Inputs], Tensor] | None = None,
) -> Tensor:
    """`further` pools over a process group, each of whose members holds DTensors of its own.

    `solve` may stand in for the plain loss of this rank's shard, and is called once.
    """
    whole = dispatch.check(family, inputs, reduction, dim, backend)
    shards = Shards(whole, inputs)
    local = shards.local(inputs)
    if whole.normalize == "numel" and further is None:
        local.normalize = whole.slice_size
    solve = solve or partial(plain.loss, family, reduction=reduction, dim=dim, backend=backend, hint=hint)
    if not shards.splits_a_sum and further is None:
        return shards.joined(solve(local).to(whole.result_dtype))

    problem = dispatch.check(family, local, reduction, dim, backend)
    with dispatch.shown(dispatch.route(family, local, reduction, dim, backend), local, backend):
        result = pooled.loss(problem, local, dim, backend, _pool(shards, further), solve)
    return shards.joined(result.to(whole.result_dtype, copy=True))


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    whole = dispatch.check(family, inputs, "none", None, backend)
    shards = Shards(whole, inputs)
    return shards.joined(plain.psi(family, shards.local(inputs), backend).to(whole.result_dtype))


def ranked(
    family: Family,
    inputs: Inputs,
    request: Request,
    backend: str,
    group: Group = None,
    further: pooled.Pool | None = None,
) -> Tensor:
    """Rows are ranked where they lie, and a single row across the mesh.

    Each member of `group` holds a further part of that row, and `further` pools the mean of rows likewise.
    """
    whole = describe(family, inputs, *request.posed(backend))
    if request.within is not None and whole.window == "median":
        result = whole._replace(shape=whole.row_extent)
    else:
        result = whole._replace(axes=tuple(range(len(whole.shape))) if request.joins_rows else whole.ranked_axes)
    # No row is split, and no sample whose mean is an item.
    apart = whole.row_axes or tuple(axis for axis in range(len(whole.shape)) if axis not in (whole.axes or ()))
    across_mesh = not whole.row_axes and not request.joins_rows
    if across_mesh and not (probes.is_eager() or _is_compiled_across(whole, backend)):
        return _gathered(whole, inputs, request, backend, apart)
    shards = Shards(result, inputs, apart)
    groups = [shards.mesh.get_group(i) for i, axis in enumerate(shards.splits) if axis is not None and across_mesh]

    groups += [] if group is None else [group]
    return shards.joined(tails.solve(family, shards.local(inputs), request, backend, groups, _pool(shards, further)))


def _is_compiled_across(whole: Problem, backend: str) -> bool:
    """Whether `torch.compile` is to trace the selection across ranks.

    The kernels' operator cannot exchange anything, and samples' means are so few that it is cheaper to gather them.
    """
    return probes.is_only_compiled() and backend != "triton" and whole.axes is None


def _gathered(whole: Problem, inputs: Inputs, request: Request, backend: str, apart: tuple[int, ...]) -> Tensor:
    """A single row in a graph that does not select across ranks. Each rank selects from all of it."""
    if whole.axes is None or backend == "triton":
        return sharded.replicated(
            tails.solve(whole.family, inputs.map(sharded.whole), request, backend), inputs.tensors()
        )
    # The samples' means are far fewer than the inputs.
    shards = Shards(whole, inputs, apart)
    local = shards.local(inputs)
    items = shards.joined(reference.loss(describe(whole.family, local, *request.posed(backend)), local))
    rank = partial(ranking.rank, window=request.window, sorts=backend == "torch")
    value = reference_tails.value(whole, sharded.whole(items), sharded.whole(inputs.mask), rank)
    return sharded.replicated(value, inputs.tensors())
