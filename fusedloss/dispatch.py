"""Route each call: to the kernels, to the CPU engine, or to the reference. No other module chooses an engine."""

import math

import torch
from torch import Tensor

from . import selection
from .core import probes
from .core.arithmetic import divide
from .core.hints import Hint
from .core.types import Dim
from .cpu.sweep import Sweep as CpuSweep
from .families import Family
from .fused import autograd
from .fused.plans import Plan, TotalPlan
from .fused.tails import TailPlan
from .problem.describe import Problem, autocasts, check_denominator, describe
from .problem.inputs import Inputs
from .problem.jobs import Engine, Variable
from .reference import losses as reference
from .reference import sharded

_MOST_ROUTES = 512
# A plan, or the bare problem if the reference is to solve it.
_routes: dict[tuple[object, ...], Plan | Problem] = {}
# Calls with no hint of their own share one for each family.
_shared_hints: dict[Family, Hint] = {}


def forget() -> None:
    """Drop the cached routes and the shared hints, so that the next call starts as the first one did."""
    _routes.clear()
    _shared_hints.clear()


def uses_kernels(backend: str, device: torch.device) -> bool:
    """Whether eager calls on `device` run the Triton kernels. Raises if they must and cannot."""
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    try:
        from .kernels import device as launcher
    except ImportError as error:
        raise ValueError(
            f"backend={backend!r} on {device} needs Triton, which failed to import ({error}); "
            "install it or use backend='torch'"
        ) from error
    if device.type != "cuda" and not (device.type == "cpu" and launcher.INTERPRETED):
        raise ValueError(
            f"backend='triton' needs CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Triton is "
            f"imported, got tensors on {device}; use backend='auto'"
        )
    return True


def _engine(inputs: Inputs, backend: str) -> Engine | None:
    device = inputs.target.device
    if device.type == "meta" or not all(map(probes.is_plain, inputs.tensors())):
        return None
    if uses_kernels(backend, device):
        from .kernels import launch

        return launch.Sweep
    return CpuSweep if backend == "auto" and device.type == "cpu" and not probes.may_cache_operations() else None


def _new_route(problem: Problem, inputs: Inputs, backend: str) -> Plan | Problem:
    engine, device = _engine(inputs, backend), inputs.target.device
    if engine is None or math.prod(problem.shape) == 0:
        return problem
    named: list[tuple[Variable, object]] = [("y_pred", inputs.y_pred), ("target", inputs.target)]
    named += [("weights", inputs.weights), *enumerate(inputs.parameters)]
    variables = {name: x for name, x in named if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()}
    if not problem.yields_items:
        return (TotalPlan if problem.is_total else Plan)(problem, inputs, engine, variables)
    if backend == "triton" and device.type == "cuda" and (why := selection.library_problem(device.index)):
        raise ValueError(f"backend='triton' cannot select CVaR's tail: {why}; or use backend='auto'")
    return TailPlan(problem, inputs, engine, variables)


def route(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str, yields_items: bool = False
) -> Plan | Problem:
    """Check a call and find its route. In eager mode that is done once for each set of shapes, dtypes and options."""
    if not probes.is_eager():
        return describe(family, inputs, reduction, dim, backend, yields_items)
    try:
        key = (
            family,
            reduction,
            dim if dim is None else repr(dim),
            backend,
            yields_items,
            inputs.residual_name,
            torch.is_grad_enabled(),
            probes.may_cache_operations(),
            reduction == "none" and autocasts(inputs.target),
            *[
                x
                if x is None or type(x) is str
                else (x.shape, x.dtype, x.device, x.requires_grad, probes.is_plain(x) or type(x))
                if isinstance(x, Tensor)
                else type(x)
                for x in inputs.values()
            ],
        )
        return _routes[key]
    except KeyError:
        pass
    except (TypeError, AttributeError, RuntimeError):
        # Only bad arguments have no key, and `describe` says what is wrong with them.
        describe(family, inputs, reduction, dim, backend, yields_items)
        raise
    if len(_routes) >= _MOST_ROUTES:
        _routes.clear()
    found = _routes[key] = _new_route(describe(family, inputs, reduction, dim, backend, yields_items), inputs, backend)
    return found


def check(family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str) -> Problem:
    """Raise what `loss` would raise for these tensors and options, and launch nothing."""
    found = route(family, inputs, reduction, dim, backend)
    problem = found if isinstance(found, Problem) else found.problem
    if problem.normalize == "given" and not isinstance(inputs.normalize, Tensor):
        check_denominator(inputs.normalize, problem.dtype)
    return problem


def loss(family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str, hint: Hint | None = None) -> Tensor:
    """A loss on one process."""
    plan = route(family, inputs, reduction, dim, backend)
    if isinstance(plan, Problem):
        return (sharded.loss if sharded.among(inputs.tensors()) else reference.loss)(plan, inputs)
    operands = plan.operands(inputs)
    if plan.variables:
        hint = hint or _shared_hints.get(family) or _shared_hints.setdefault(family, Hint())
        result = autograd.apply_loss(plan, hint, operands, *map(operands.variable, plan.variables))
    else:
        result = plan.forward(operands, None)[0]
    if plan.learns_denominator and isinstance(inputs.normalize, Tensor):
        # The sweeps take the denominator as fixed. A factor of exactly 1 carries its gradient.
        denominator = inputs.normalize.to(plan.problem.dtype)
        return result * divide(denominator.detach(), denominator)
    return result


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    """ψ of the residuals: the backward of their loss for an upstream gradient of 1."""
    plan = route(family, inputs, "none", None, backend)
    problem = plan if isinstance(plan, Problem) else plan.problem
    if isinstance(plan, Problem) or plan.variables or problem.result_dtype != inputs.target.dtype:
        return (sharded.psi if sharded.among(inputs.tensors()) else reference.psi)(problem, inputs)
    plan = Plan(problem, inputs, plan.engine, {"target": inputs.target})
    upstream = inputs.target.new_ones(()).expand(problem.shape)
    return plan.backward(plan.operands(inputs), upstream, (), None)["target"]
