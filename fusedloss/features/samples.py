"""A full sum or mean together with each sample's own loss, for every kind of tensor and with or without a group."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from .. import dispatch
from ..core import checks
from ..core.hints import Hint
from ..core.types import Dim, Group
from ..families import Family
from ..problem import sharded
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from . import distributed, dtensors, plain, subclasses


def _across_shards(whole: Problem, inputs: Inputs, local: Inputs, means: Tensor, backend: str) -> Tensor:
    """The samples as a DTensor, from this rank's `means` of its parts of them."""
    within = tuple(range(1, len(whole.shape)))
    shards = sharded.Shards(whole._replace(axes=within), inputs)
    if shards.splits_a_sum:
        unweighted = replace(local, weights=None, normalize="valid", is_pooled=False)
        counts = plain.denominator(whole.family, unweighted, within, backend).flatten()
        means = shards.pool(means * (counts / shards.pool(counts).clamp(min=1))).to(whole.dtype)
    return shards.joined(means)


def loss(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, group: Group, backend: str, hint: Hint | None
) -> tuple[Tensor, Tensor]:
    if inputs.has_subclass() and subclasses.among(inputs):
        again = partial(loss, family, reduction=reduction, dim=dim, group=group, backend=backend, hint=hint)
        return subclasses.unwrapped(again, inputs)
    checks.options(reduction, dim, "weights", group, backend)
    if reduction == "none" or dim is not None:
        raise ValueError(f"return_samples needs a full 'mean' or 'sum', got reduction={reduction!r} and dim={dim!r}")
    if isinstance(inputs.y_pred, Tensor) and inputs.y_pred.dim() == int(inputs.holds_vectors):
        raise ValueError("return_samples needs a first axis to hold the samples, but the loss's shape has no axes")
    is_sharded = sharded.among(inputs.tensors())
    if group is None and not is_sharded:
        return plain.loss_and_samples(family, inputs, reduction, backend, hint)

    solved: list[tuple[Inputs, Tensor]] = []

    def solve(local: Inputs) -> Tensor:
        share, means = plain.loss_and_samples(family, local, reduction, backend, hint)
        solved.append((local, means))
        return share

    if group is None:
        result = dtensors.loss(family, inputs, reduction, None, backend, hint, solve=solve)
    else:
        result = distributed.loss(family, inputs, reduction, group, backend, hint, solve)
    ((local, means),) = solved
    if is_sharded:
        means = _across_shards(dispatch.check(family, inputs, reduction, None, backend), inputs, local, means, backend)
    return result, means
