"""Ranked calls on ordinary tensors: an engine or the reference yields the items, and a selection ranks them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor
from torch.distributed import ProcessGroup

from .. import dispatch, selection
from ..core import watch
from ..core.arithmetic import divide, widest
from ..core.hints import Hint
from ..core.types import Operand
from ..cpu.sweep import Sweep as CpuSweep
from ..families import IDENTITY, Family
from ..fused import compiled
from ..fused.operators import Apply, Result
from ..fused.plans import Plan
from ..fused.tails import Tail, TailPlan, apply_tail
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..reference import losses as reference
from ..reference import tails as reference_tails
from . import ranking, scale, short
from .pooled import Pool
from .request import Request, put_together, taken_apart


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
    if isinstance(found, Problem) and problem.window == "median" and not groups and scale.is_compiled(inputs, backend):
        value = scale.in_graph(inputs, request.within, backend)
    elif isinstance(found, Problem) and not groups and dispatch.stays_an_operator(found, inputs, backend):
        fractions, integers = taken_apart(request.window)
        options = tuple(integers), request.averaged, request.within, backend
        result = Result(problem.row_extent if problem.row_axes else (), problem.dtype)
        # The fractions travel behind the family's parameters.
        extended = replace(inputs, parameters=(*inputs.parameters, *fractions))
        (value,) = compiled.call("ranked", family, extended, options, result)
    elif isinstance(found, Problem) or watch.is_due():
        with dispatch.shown(found, inputs, backend, name_of(problem)):
            value = _of_rows(found, inputs, request.window, backend, groups)
    else:
        value = _of_rows(found, inputs, request.window, backend, groups)
    if request.joins_rows:
        return _joined(problem, value, inputs.mask, request.window, pool)
    if request.within is None:
        return value
    return value.reshape(problem.row_extent if problem.window == "median" else problem.row_shape)


@compiled.operation("ranked")
def _of_rows_in_graph(
    family: Family,
    inputs: Inputs,
    hint: Hint,
    apply: Apply,
    integers: tuple[int, ...],
    averaged: tuple[int, ...] | None,
    within: tuple[int, ...] | None,
    backend: str,
) -> Tensor:
    own = len(family.parameters)
    window = put_together(cast(tuple[Operand, ...], inputs.parameters[own:]), integers)
    inputs = replace(inputs, parameters=inputs.parameters[:own])
    found = dispatch.route(family, inputs, *Request(window, averaged, within).posed(backend))
    return _of_rows(found, inputs, window, backend, (), partial(apply, Tail))


def name_of(problem: Problem) -> str:
    """By which `explain` lists a call."""
    if problem.window == "median":
        return "robust_scale"
    name = "cvar" if problem.window == "tail" else "trimmed_mean"
    return name if problem.family is IDENTITY else f"{name}_of_{problem.family.name}"


def _of_rows(
    found: Plan | Problem,
    inputs: Inputs,
    window: selection.Window,
    backend: str,
    groups: Sequence[ProcessGroup],
    apply: Apply = apply_tail,
) -> Tensor:
    """Each row's value, with the rows' extent. That of a single row is 0-d."""
    if isinstance(window, selection.Median):
        return scale.of_rows(found, inputs, backend, groups)
    if isinstance(found, Problem):
        rank = partial(ranking.rank, window=window, sorts=backend == "torch", groups=groups)
        return reference_tails.value(found, reference.loss(found, inputs), inputs.mask, rank)
    assert isinstance(found, TailPlan)
    operands = found.operands(inputs)
    # The shortcut relies on torch's autograd, which does not see into a compiled graph's operator.
    if found.engine is CpuSweep and not groups and apply is apply_tail:
        value = short.kept(found.problem, operands, window)
        if value is not None:
            return value
    select = partial(selection.select, window=window, groups=groups)
    if not found.variables:
        return found.select(operands, select)
    return apply(found, select, operands, *map(operands.variable, found.variables))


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
