"""Route each call: to the kernels, to the CPU engine, or to the reference. No other module chooses an engine."""

import math
import warnings
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from . import selection
from .core import probes, watch
from .core.hints import Hint
from .core.types import Dim
from .cpu.blocks import SHORT_ROW
from .cpu.sweep import Sweep as CpuSweep
from .families import BARRON_LIKELIHOOD, Family
from .fused import compiled, shelf
from .fused.plans import Plan, SlopePlan, TotalPlan
from .fused.tails import TailPlan
from .problem.describe import Problem, Ranked, autocasts, check_denominator, describe
from .problem.inputs import Inputs
from .problem.jobs import Engine, Variable

_MOST_ROUTES = 512
# Below this many elements, the Python around an operator would cost a compiled graph more than the engine saves.
LEAST_FOR_AN_OPERATOR = 2**17
# A plan, or the bare problem if the reference is to solve it.
_routes: dict[tuple[object, ...], Plan | Problem] = {}
# Calls with no hint of their own share one for each family.
_shared_hints: dict[Family, Hint] = {}
_warned: weakref.WeakSet[Family] = weakref.WeakSet()


def forget() -> None:
    """Drop the cached routes, the shared hints and the shelves, so that the next call starts as the first one did."""
    _routes.clear()
    _shared_hints.clear()
    shelf.forget()


def shared_hint(family: Family) -> Hint:
    return _shared_hints.get(family) or _shared_hints.setdefault(family, Hint())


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


def stays_an_operator(problem: Problem, inputs: Inputs, backend: str) -> bool:
    """Whether a call is being compiled, and an engine is to run it from the graph in place of traced formulas.

    The kernels do that when they are asked for, and the CPU engine for the large calls that it is faster at.
    """
    if backend != "auto" or not probes.is_only_compiled():
        return compiled.is_wanted(backend)
    if not inputs.target.is_cpu or inputs.has_subclass() or problem.family.unsupported:
        return False
    return _traces_slowly(problem, inputs) and probes.surely(math.prod(problem.data_shape) >= LEAST_FOR_AN_OPERATOR)


def _traces_slowly(problem: Problem, inputs: Inputs) -> bool:
    """The calls that Inductor's CPU loops typically take two to seven times as long over as the engine does."""
    ranks_elements = problem.yields_items and problem.axes is None
    if ranks_elements or problem.components or problem.family is BARRON_LIKELIHOOD:
        return True
    mask, weights = inputs.mask, inputs.weights
    if weights is not None and weights.requires_grad:
        return True
    if problem.dtype == torch.float64 and (mask is not None or weights is not None):
        return True
    # It does not vectorise short rows, unless it can join them because nothing is broadcast.
    has_short_rows = len(problem.shape) > 1 and probes.is_static_below(problem.shape[-1], SHORT_ROW)
    return has_short_rows and any(x.dim() and not probes.same_shape(x.shape, problem.shape) for x in inputs.tensors())


def _unsupported(family: Family, backend: str) -> str:
    """Why a user's formula needs the reference. That is slower than they expect, so they are told once."""
    why = f"rho uses {' and '.join(family.unsupported)}, which the fused pass lacks"
    if backend == "triton":
        raise ValueError(f"backend='triton' cannot run {family.name}: {why}; use backend='auto'")
    if family not in _warned:
        warnings.warn(f"{family.name} runs unfused: {why}; backend='torch' silences this warning", stacklevel=1)
        _warned.add(family)
    return why


def _obstacle(problem: Problem, inputs: Inputs, backend: str) -> str:
    """Why an eager call must go to the reference, or "" if an engine can take it. Raises if the kernels must."""
    device = inputs.target.device
    if backend == "torch":
        return "backend='torch' asks for it"
    if device.type == "meta":
        return "meta tensors hold no values"
    for x in inputs.tensors():
        if not probes.is_plain(x):
            kind = "a lazily negated tensor (see .resolve_neg())" if x.is_neg() else f"a {type(x).__name__}"
            why = f"an input is {kind}, whose memory does not hold its values"
            if backend == "triton":
                raise ValueError(f"backend='triton' cannot run the kernels: {why}; use backend='auto'")
            return why
    if problem.family.unsupported:
        return _unsupported(problem.family, backend)
    if not uses_kernels(backend, device):
        if device.type != "cpu":
            return f"there is no engine for {device.type}"
        if probes.may_cache_operations():
            return "selective checkpointing may be caching operators' results"
    return "there are no elements" if math.prod(problem.shape) == 0 else ""


def _engine(backend: str, device: torch.device) -> Engine:
    if not uses_kernels(backend, device):
        return CpuSweep
    from .kernels import launch

    return launch.Sweep


def _new_route(problem: Problem, inputs: Inputs, backend: str) -> Plan | Problem:
    if _obstacle(problem, inputs, backend):
        return problem
    device = inputs.target.device
    engine = _engine(backend, device)
    named: list[tuple[Variable, object]] = [("y_pred", inputs.y_pred), ("target", inputs.target)]
    named += [("weights", inputs.weights), *enumerate(inputs.parameters)]
    variables = {name: x for name, x in named if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()}
    if not problem.yields_items:
        keeps_slopes = engine is CpuSweep and SlopePlan.suits(problem, variables)
        kind = TotalPlan if problem.is_total else SlopePlan if keeps_slopes else Plan
        return kind(problem, inputs, engine, variables)
    if backend == "triton" and device.type == "cuda" and (why := selection.library_problem(device.index)):
        raise ValueError(f"backend='triton' cannot select the items to keep: {why}; or use backend='auto'")
    return TailPlan(problem, inputs, engine, variables)


def route(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str, ranked: Ranked | None = None
) -> Plan | Problem:
    """Check a call and find its route. In eager mode that is done once for each set of shapes, dtypes and options."""
    if not probes.is_eager():
        return describe(family, inputs, reduction, dim, backend, ranked)
    try:
        key = (
            family,
            reduction,
            dim if dim is None else repr(dim),
            backend,
            ranked,
            inputs.residual_name,
            inputs.is_pooled,
            inputs.holds_vectors,
            inputs.wants_samples,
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
        describe(family, inputs, reduction, dim, backend, ranked)
        raise
    if len(_routes) >= _MOST_ROUTES:
        _routes.clear()
    found = _routes[key] = _new_route(describe(family, inputs, reduction, dim, backend, ranked), inputs, backend)
    return found


def check(family: Family, inputs: Inputs, reduction: str, dim: Dim, backend: str) -> Problem:
    """Raise what `loss` would raise for these tensors and options, and launch nothing."""
    # A subclass has no route until it has been unwrapped.
    found = (describe if inputs.has_subclass() else route)(family, inputs, reduction, dim, backend)
    problem = found if isinstance(found, Problem) else found.problem
    if problem.normalize == "given" and not isinstance(inputs.normalize, Tensor):
        check_denominator(inputs.normalize, problem.dtype)
    return problem


def shown(
    found: Plan | Problem, inputs: Inputs, backend: str, name: str = "", reason: str = ""
) -> AbstractContextManager[None]:
    """A context in which a call runs as one entry of `explain` and one event of the profiler, whatever it calls.

    `name` replaces that of the family. `reason` is for a caller that has chosen the reference itself.
    """
    if probes.is_traced() or not watch.is_due():
        return nullcontext()
    if isinstance(found, Plan):
        problem, engine = found.problem, "cpu" if found.engine is CpuSweep else "triton"
    else:
        problem, engine = found, "reference"
        if probes.is_transformed():
            reason = "torch.func or forward AD is at work"
        reason = reason or (_obstacle(problem, inputs, backend) if probes.is_eager() else "fake tensors hold no values")
    lead = inputs.target if inputs.y_pred is None else inputs.y_pred
    return watch.showing(watch.Call(name or problem.family.name, problem.shape, lead.dtype, engine, reason))
