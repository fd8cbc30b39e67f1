"""Calls on one process's ordinary tensors, along the route that `dispatch` finds. The other features build on these.

Each has a twin, `..._in_graph`, which an operator runs when the call has been compiled and keeps its engine.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import dispatch
from ..core import watch
from ..core.arithmetic import divide
from ..core.hints import Hint
from ..core.types import Dim
from ..families import Family
from ..fused import autograd, compiled
from ..fused.operators import Apply, Result
from ..fused.plans import Plan
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..reference import losses as reference


def denominator(family: Family, inputs: Inputs, dim: Dim, backend: str) -> Tensor:
    """What a mean that is not given its denominator would divide by: detached, float64, with the result's extent."""
    found = dispatch.route(family, inputs, "mean", dim, backend)
    problem = found if isinstance(found, Problem) else found.problem
    if problem.normalize == "numel":
        return torch.full(problem.result_extent, problem.slice_size, dtype=torch.float64, device=inputs.target.device)
    if isinstance(found, Plan):
        return found.denominator(inputs)
    if compiled.is_wanted(backend):
        result = Result(problem.result_extent, torch.float64)
        return compiled.call("denominator", family, inputs.map(Tensor.detach), (problem.axes or None,), result)[0]
    return reference.denominator(problem, inputs)


@compiled.operation("denominator")
def _denominator_in_graph(family: Family, inputs: Inputs, hint: Hint, apply: Apply, dim: Dim) -> Tensor:
    return denominator(family, inputs, dim, "triton")


def loss(
    family: Family,
    inputs: Inputs,
    reduction: str,
    dim: Dim,
    backend: str,
    hint: Hint | None = None,
    apply: Callable[..., Tensor] = autograd.apply_loss,
) -> Tensor:
    """A loss of ordinary tensors, on one process. Inside a compiled graph's operator, `apply` is the operator's."""
    plan = dispatch.route(family, inputs, reduction, dim, backend)
    if isinstance(plan, Problem):
        if dispatch.stays_an_operator(plan, inputs, backend):
            options = reduction, plan.axes or None, backend
            (result,) = compiled.call("loss", family, inputs, options, compiled.result_of(plan, inputs))
            return with_denominator_gradient(result, inputs, plan.dtype)
        with dispatch.shown(plan, inputs, backend):
            return reference.loss(plan, inputs)
    if watch.is_due():
        with dispatch.shown(plan, inputs, backend):
            return loss(family, inputs, reduction, dim, backend, hint, apply)
    operands = plan.operands(inputs)
    if plan.variables:
        result = apply(plan, hint or dispatch.shared_hint(family), operands, *map(operands.variable, plan.variables))
    else:
        result = plan.forward(operands, None)[0]
    return with_denominator_gradient(result, inputs, plan.problem.dtype) if plan.learns_denominator else result


def with_denominator_gradient(result: Tensor, inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """The sweeps take a given denominator as fixed. A factor of exactly 1, in `dtype`, carries its gradient."""
    if not (isinstance(inputs.normalize, Tensor) and inputs.normalize.requires_grad):
        return result
    denominator = inputs.normalize.to(dtype)
    return result * divide(denominator.detach(), denominator)


@compiled.operation("loss")
def _loss_in_graph(
    family: Family, inputs: Inputs, hint: Hint, apply: Apply, reduction: str, dim: Dim, backend: str
) -> Tensor:
    if isinstance(inputs.normalize, Tensor):
        inputs.normalize = inputs.normalize.detach()
    return loss(family, inputs, reduction, dim, backend, hint, partial(apply, autograd.Loss))


def loss_and_samples(
    family: Family,
    inputs: Inputs,
    reduction: str,
    backend: str,
    hint: Hint | None = None,
    apply: Callable[..., Tensor] = autograd.apply_loss,
) -> tuple[Tensor, Tensor]:
    """`loss` for a full sum or mean, and from the same pass each sample's unweighted mean, which is detached."""
    inputs = replace(inputs, wants_samples=True)
    plan = dispatch.route(family, inputs, reduction, None, backend)
    problem = plan if isinstance(plan, Problem) else plan.problem
    if dispatch.stays_an_operator(problem, inputs, backend):
        results = compiled.result_of(problem, inputs), Result(problem.shape[:1], problem.dtype)
        result, samples = compiled.call("loss_and_samples", family, inputs, (reduction, backend), *results)
        return with_denominator_gradient(result, inputs, problem.dtype), samples.detach()
    with dispatch.shown(plan, inputs, backend):
        if isinstance(plan, Problem):
            return reference.loss(problem, inputs), reference.samples(problem, inputs)
        operands = plan.operands(inputs)
        if plan.variables:
            result = apply(
                plan, hint or dispatch.shared_hint(family), operands, *map(operands.variable, plan.variables)
            )
        else:
            result = plan.forward(operands, None)[0]
    assert operands.samples is not None
    return with_denominator_gradient(result, inputs, problem.dtype), operands.samples


@compiled.operation("loss_and_samples")
def _samples_in_graph(
    family: Family, inputs: Inputs, hint: Hint, apply: Apply, reduction: str, backend: str
) -> tuple[Tensor, Tensor]:
    if isinstance(inputs.normalize, Tensor):
        inputs.normalize = inputs.normalize.detach()
    return loss_and_samples(family, inputs, reduction, backend, hint, partial(apply, autograd.Loss))


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    """ψ of the residuals: the backward of their loss for an upstream gradient of 1."""
    plan = dispatch.route(family, inputs, "none", None, backend)
    problem = plan if isinstance(plan, Problem) else plan.problem
    name = f"{family.name}_psi"
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs.tensors()):
        with dispatch.shown(problem, inputs, backend, name, "its gradient would be a second derivative"):
            return reference.psi(problem, inputs)
    if compiled.is_wanted(backend):
        return compiled.call("psi", family, inputs, (), compiled.result_of(problem, inputs))[0]
    with dispatch.shown(plan, inputs, backend, name):
        if isinstance(plan, Problem):
            return reference.psi(problem, inputs)
        # Autocast widens the result.
        inputs = replace(inputs, target=inputs.target.to(problem.result_dtype))
        plan = Plan(problem, inputs, plan.engine, {"target": inputs.target})
        upstream = inputs.target.new_ones(()).expand(problem.shape)
        return plan.backward(plan.operands(inputs), upstream, (), None)["target"]


@compiled.operation("psi")
def _psi_in_graph(family: Family, inputs: Inputs, hint: Hint, apply: Apply) -> Tensor:
    return psi(family, inputs, "triton")
