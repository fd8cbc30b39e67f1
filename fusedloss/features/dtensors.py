"""Losses of DTensors: each rank runs the pass on its own shard, and only sums are exchanged."""

from functools import partial

from torch import Tensor

from .. import dispatch
from ..core.hints import Hint
from ..core.types import Dim
from ..families import Family
from ..problem.inputs import Inputs
from ..reference.sharded import Shards
from . import pooled


def loss(
    family: Family,
    inputs: Inputs,
    reduction: str,
    dim: Dim,
    backend: str,
    hint: Hint | None,
    further: pooled.Pool | None = None,
) -> Tensor:
    """`further` pools over a process group, each of whose members holds DTensors of its own."""
    whole = dispatch.check(family, inputs, reduction, dim, backend)
    shards = Shards(whole, inputs)
    local = shards.local(inputs)
    if whole.normalize == "numel" and further is None:
        local.normalize = whole.slice_size
    solve = partial(dispatch.loss, family, reduction=reduction, dim=dim, backend=backend, hint=hint)
    if not shards.splits_a_sum and further is None:
        return shards.joined(solve(local).to(whole.result_dtype))

    def pool(x: Tensor) -> Tensor:
        return shards.pool(x) if further is None else further(shards.pool(x))

    problem = dispatch.check(family, local, reduction, dim, backend)
    with dispatch.shown(dispatch.route(family, local, reduction, dim, backend), local, backend):
        result = pooled.loss(problem, local, dim, backend, pool, solve)
    return shards.joined(result.to(whole.result_dtype, copy=True))


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    whole = dispatch.check(family, inputs, "none", None, backend)
    shards = Shards(whole, inputs)
    return shards.joined(dispatch.psi(family, shards.local(inputs), backend).to(whole.result_dtype))
