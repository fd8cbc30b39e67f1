"""Ranked calls on ordinary tensors: an engine or the reference yields the items, and a selection ranks them."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.distributed import ProcessGroup

from .. import dispatch, selection
from ..core import watch
from ..core.arithmetic import divide, widest
from ..cpu.sweep import Sweep as CpuSweep
from ..families import IDENTITY, Family
from ..fused.plans import Plan
from ..fused.tails import TailPlan, apply_tail
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..reference import losses as reference
from ..reference import tails as reference_tails
from . import ranking, scale, short
from .pooled import Pool
from .request import Request


def solve(
    family: Family,
    inputs: Inputs,
    request: Request,
    backend: str,
    groups: Sequence[ProcessGroup] = (),
    pool: Pool | None = None,
) -> Tensor:
    """The result of a request, or this process's view of it.

    A single row is ranked together with its other parts in `groups`. Rows are joined with those that `pool` adds.
    """
    found = dispatch.route(family, inputs, *request.posed(backend))
    problem = found if isinstance(found, Problem) else found.problem
    if isinstance(found, Problem) or watch.is_due():
        with dispatch.shown(found, inputs, backend, name_of(problem)):
            value = _of_rows(found, inputs, request.window, backend, groups)
    else:
        value = _of_rows(found, inputs, request.window, backend, groups)
    if request.joins_rows:
        return _joined(problem, value, inputs.mask, request.window, pool)
    if request.within is None:
        return value
    return value.reshape(problem.row_extent if problem.window == "median" else problem.row_shape)


def name_of(problem: Problem) -> str:
    """By which `explain` lists a call."""
    if problem.window == "median":
        return "robust_scale"
    name = "cvar" if problem.window == "tail" else "trimmed_mean"
    return name if problem.family is IDENTITY else f"{name}_of_{problem.family.name}"


def _of_rows(
    found: Plan | Problem, inputs: Inputs, window: selection.Window, backend: str, groups: Sequence[ProcessGroup]
) -> Tensor:
    """Each row's value, with the rows' extent. That of a single row is 0-d."""
    if isinstance(window, selection.Median):
        return scale.of_rows(found, inputs, backend, groups)
    if isinstance(found, Problem):
        rank = partial(ranking.rank, window=window, sorts=backend == "torch", groups=groups)
        return reference_tails.value(found, reference.loss(found, inputs), inputs.mask, rank)
    assert isinstance(found, TailPlan)
    operands = found.operands(inputs)
    if found.engine is CpuSweep and not groups:
        value = short.kept_by_topk(found, operands, window)
        if value is not None:
            return value
    select = partial(selection.select, window=window, groups=groups)
    if not found.variables:
        return found.select(operands, select)
    return apply_tail(found, select, operands, *map(operands.variable, found.variables))


def _joined(
    problem: Problem, values: Tensor, mask: Tensor | None, window: selection.Window, pool: Pool | None
) -> Tensor:
    terms = values.to(widest(values.device))
    if not isinstance(window, selection.Tail) or window.mean:
        counted = terms.new_full(terms.shape, problem.row_length) > 0
        if mask is not None:
            counted = counted & reference_tails.any_unmasked(problem, mask, problem.ranked_axes)
        count = counted.sum(dtype=terms.dtype)
        # Dividing first keeps a mean finite where the sum behind it would not be.
        terms = divide(terms, count if pool is None else pool(count))
    return (terms.sum() if pool is None else pool(terms.sum())).to(values.dtype, copy=True)
