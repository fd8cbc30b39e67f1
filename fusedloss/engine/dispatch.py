"""Route each call: to the kernels, to the blocked CPU engine, or to the reference."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import selection
from ..kernels.job import DENOMINATOR, MASK, PARAMETERS, TARGET, UPSTREAM, Job, Operands
from . import autograd, blocked, operators, probes, ranking, reference, sharded
from .families import IDENTITY, Family, Parameter
from .hints import Hint
from .plan import Engine, Plan
from .problem import Inputs, Problem, autocasts, check_divisor, describe

_MOST_ROUTES = 512


class Route(NamedTuple):
    problem: Problem
    # None stands for the reference.
    plan: Plan | None
    # The device of the kernels, if the plan runs on them.
    device: torch.device | None
    # The parameters given as numbers, by slot.
    numbers: tuple[tuple[int, Parameter], ...]
    # The denominator, if the shape alone decides it.
    divisor: float | None


_routes: dict[tuple[Any, ...], Route] = {}
_shared_hints: dict[Family, Hint] = {}


def forget() -> None:
    """Drop the cached routes and the shared hints, so that the next call starts as the first one did."""
    _routes.clear()
    _shared_hints.clear()


def _kernel_sweep(family: Family, job: Job, operands: Operands) -> Any:
    from ..kernels.launch import Sweep

    return Sweep(job, operands)


def uses_kernels(backend: str, device: torch.device) -> bool:
    """Whether eager calls on `device` run the Triton kernels. Raises if they must and cannot."""
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    try:
        from ..kernels.device import INTERPRETED
    except ImportError as error:
        raise ValueError(
            f"backend={backend!r} on {device} needs Triton, which failed to import ({error}); "
            "install it or use backend='torch'"
        ) from error
    if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
        raise ValueError(
            f"backend='triton' needs CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Triton is "
            f"imported, got tensors on {device}; use backend='auto'"
        )
    return True


def _new_route(problem: Problem, inputs: Inputs, backend: str) -> Route:
    device = inputs[TARGET].device
    engine: Engine | None = None
    if device.type != "meta" and all(probes.is_plain(x) for x in inputs if isinstance(x, Tensor)):
        if uses_kernels(backend, device):
            engine = _kernel_sweep
        elif backend == "auto" and device.type == "cpu" and not probes.may_cache_operations():
            engine = blocked.Sweep
    if engine is None or math.prod(problem.shape) == 0:
        return Route(problem, None, None, (), None)
    if (
        problem.ranked
        and backend == "triton"
        and device.type == "cuda"
        and (why := selection.library_problem(device.index))
    ):
        raise ValueError(f"backend='triton' cannot select CVaR's tail: {why}; or use backend='auto'")
    needs = [
        slot
        for slot, x in enumerate(inputs)
        if isinstance(x, Tensor) and x.requires_grad and slot != MASK and torch.is_grad_enabled()
    ]
    slots = zip(PARAMETERS, problem.family.parameters, strict=False)
    return Route(
        problem,
        Plan(problem, inputs, needs, engine),
        device if engine is _kernel_sweep else None,
        tuple((slot, parameter) for slot, parameter in slots if problem.extents[slot] is None),
        float(problem.slice_size) if problem.normalize == "numel" else None,
    )


def _problem(
    family: Family, inputs: Inputs, reduction: str, dim: Any, backend: str, alone: str, ranks: bool
) -> Problem:
    problem = describe(family, inputs, reduction, dim, backend, alone)
    if not ranks:
        return problem
    # Given losses are ranked as they are, and computed ones before they are rounded to half precision.
    return problem._replace(ranked=True, result_dtype=inputs[TARGET].dtype if family is IDENTITY else problem.dtype)


def _route(family: Family, inputs: Inputs, reduction: str, dim: Any, backend: str, alone: str, ranks: bool) -> Route:
    """The route for a call. In eager mode it is found once for each combination of shapes, dtypes and options."""
    if not probes.is_eager():
        return Route(_problem(family, inputs, reduction, dim, backend, alone, ranks), None, None, (), None)
    try:
        key = (
            family,
            reduction,
            dim if dim is None else repr(dim),
            backend,
            alone,
            ranks,
            torch.is_grad_enabled(),
            probes.may_cache_operations(),
            reduction == "none" and autocasts(inputs[TARGET]),
            *[
                (x.shape, x.dtype, x.device, x.requires_grad, probes.is_plain(x))
                if isinstance(x, Tensor)
                else (x if type(x) is str else type(x))
                for x in inputs
            ],
        )
        return _routes[key]
    except KeyError:
        pass
    except (TypeError, AttributeError, RuntimeError):
        # Only bad arguments have no key, and `describe` says what is wrong with them.
        describe(family, inputs, reduction, dim, backend, alone)
        raise
    if len(_routes) >= _MOST_ROUTES:
        _routes.clear()
    problem = _problem(family, inputs, reduction, dim, backend, alone, ranks)
    route = _routes[key] = _new_route(problem, inputs, backend)
    return route


_rounded = functools.lru_cache(maxsize=256)(Parameter.check)


def _fill_numbers(route: Route, inputs: list[Any]) -> None:
    """Replace each number and option in `inputs` by the float, or None, that a sweep takes."""
    problem = route.problem
    for slot, parameter in route.numbers:
        inputs[slot] = _rounded(parameter, inputs[slot], problem.dtype)
    if problem.normalize != "given":
        inputs[DENOMINATOR] = route.divisor
    elif problem.extents[DENOMINATOR] is None:
        inputs[DENOMINATOR] = check_divisor(inputs[DENOMINATOR], problem.dtype)


def check(family: Family, inputs: Inputs, reduction: str, dim: Any, backend: str) -> Problem:
    """Raise what `loss` would raise for these tensors and options, and launch nothing."""
    problem = _route(family, inputs, reduction, dim, backend, "", False).problem
    if problem.normalize == "given" and problem.extents[DENOMINATOR] is None:
        check_divisor(inputs[DENOMINATOR], problem.dtype)
    return problem


def loss(
    family: Family, inputs: list[Any], reduction: str, dim: Any, backend: str, hint: Hint | None, alone: str = ""
) -> Tensor:
    """A loss on one process. Calls with no hint of their own share one for each family."""
    route = _route(family, inputs, reduction, dim, backend, alone, False)
    plan = route.plan
    if plan is None:
        return (sharded.loss if sharded.among(inputs) else reference.loss)(route.problem, inputs)
    _fill_numbers(route, inputs)
    denominator = inputs[DENOMINATOR]
    if DENOMINATOR in plan.needs:
        # The sweeps take the denominator as fixed. A factor of exactly 1 carries its gradient.
        inputs[DENOMINATOR] = denominator.detach()
        denominator = denominator.to(route.problem.dtype)
        return loss(family, inputs, reduction, dim, backend, hint) * reference.divide(denominator.detach(), denominator)
    if type(denominator) is float and denominator == 0:
        # The kernels test only a tensor for being 0.
        inputs[DENOMINATOR] = inputs[TARGET].new_zeros(())
        return loss(family, inputs, reduction, dim, backend, hint)
    if not plan.needs:
        return plan.value(inputs + plan.padding)[0]
    if plan.fused is None:
        return autograd.Loss.apply(plan, None, *inputs)
    if hint is None:
        hint = _shared_hints.get(family) or _shared_hints.setdefault(family, Hint())
    return autograd.Loss.apply(plan, hint.host if route.device is None else hint.on(route.device), *inputs)


def psi(family: Family, inputs: list[Any], backend: str) -> Tensor:
    """ψ of the residuals in the target's slot: the backward of their loss for an upstream gradient of 1."""
    route = _route(family, inputs, "none", None, backend, "r", False)
    if route.plan is None or route.plan.needs or route.problem.result_dtype != inputs[TARGET].dtype:
        return (sharded.psi if sharded.among(inputs) else reference.psi)(route.problem, inputs)
    plan = Plan(route.problem, inputs, [TARGET], route.plan.engine)
    _fill_numbers(route, inputs)
    operands = inputs + plan.padding
    operands[UPSTREAM] = inputs[TARGET].new_ones(()).expand(route.problem.shape)
    return plan.late[0](operands)[0]


def cvar(
    family: Family, inputs: list[Any], dim: Any, tail: selection.Tail, group: Any, backend: str, alone: str
) -> Tensor:
    """The tail of the means over `dim`, or of the elements if it is None. With a group, this rank's view of it."""
    route = _route(family, inputs, "none" if dim is None else "mean", dim, backend, alone, True)
    plan = route.plan

    def select(items: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
        if group is not None:
            return selection.select_across(items, count, tail, group)
        return selection.select(items, count, tail)

    def rank(items: Tensor, count: Tensor | None) -> ranking.Ranking:
        return ranking.rank(items, count, tail, backend == "torch") if group is None else (items, *select(items, count))

    if plan is None:
        problem = route.problem
        if sharded.among(inputs):
            # Every rank gathers the items and selects from all of them.
            items, mask = sharded.whole(sharded.loss(problem, inputs)), sharded.whole(inputs[MASK])
            return sharded.replicated(reference.cvar(problem, items, mask, rank), inputs)
        return reference.cvar(problem, reference.loss(problem, inputs), inputs[MASK], rank)
    is_bare = family is IDENTITY and route.device is None and group is None and inputs[MASK] is None
    # `topk` would hand its indices to any saved-tensor hooks.
    if is_bare and not probes.has_saved_tensor_hooks():
        value = operators.short_tail(inputs[TARGET], tail)
        if value is not None:
            return value
    _fill_numbers(route, inputs)
    if not plan.needs:
        return autograd.rank(plan, inputs + plan.padding, select)
    return autograd.Cvar.apply(plan, select, *inputs)
