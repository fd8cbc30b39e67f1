"""A family's ρ as a differentiable torch operation whose first derivatives are the analytic ones.

Autograd through the accurate formulas for ρ would be wrong at their clamps and selects. Higher derivatives come from
autograd through the formulas for ψ and ∂ρ/∂parameter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast, overload

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.function import FunctionCtx

from ..core import probes
from ..core.arithmetic import COMPILED, EAGER, TRACED, Arithmetic, smallest, widest
from ..core.types import Operand
from ..families import Family

# Where something holds, or None for everywhere.
_Where = Tensor | None
# `torch.compile` needs a fixed number of arguments, so there are always three for the parameters.
_Slot = Operand | None


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]
    rule: "_Rule"
    numbers: list[float | None]


@dataclass(frozen=True)
class _Rule:
    family: Family
    in_tail: bool


def arithmetic() -> Arithmetic:
    return EAGER if probes.is_eager() else TRACED


@overload
def both(first: _Where, second: Tensor) -> Tensor: ...
@overload
def both(first: _Where, second: _Where) -> _Where: ...
def both(first: _Where, second: _Where) -> _Where:
    return second if first is None else first if second is None else first & second


def detached(values: Sequence[Operand]) -> list[Operand]:
    return [x.detach() if isinstance(x, Tensor) else x for x in values]


def _parts(
    rule: _Rule,
    kept: _Where,
    live: _Where,
    spare: _Where,
    variables: Sequence[Operand],
    psi: Tensor | None = None,
    ops: Arithmetic | None = None,
) -> Callable[[int, Tensor | None], Tensor]:
    """A function that gives ρ (part 0) or its derivative by variable `part - 1`, times a factor."""
    ops = ops or arithmetic()
    r, parameters = rule.family.screen(cast(Tensor, variables[0]), variables[1:], ops)
    if not torch.compiler.is_compiling():
        kept, live = both(kept, live), None
    # A dropped element is evaluated at 0, so that nothing it holds can reach a higher derivative.
    r = r if kept is None else torch.where(kept, r, 0)
    # If the formula may not be finite there, its parameters and its results must be shielded too.
    shield = None if rule.family.finite_at_zero else kept
    if shield is not None:
        parameters = tuple([torch.where(shield, x, 0) if isinstance(x, Tensor) else x for x in parameters])
    curve = rule.family.formula(r, *parameters, ops)

    def part(index: int, factor: Tensor | None) -> Tensor:
        value = psi if index == 1 and psi is not None else curve[index]()
        if shield is not None:
            value = torch.where(shield, value, 0)
        if spare is not None:
            value = torch.where(spare & ~value.isfinite(), 0, value)
        if factor is not None:
            if spare is not None:
                factor = torch.where(spare & ~factor.isfinite(), 0, factor)
            if rule.in_tail:
                value = torch.where((factor == 0) & ~value.isfinite(), 0, value)
            value = factor * value
        counted = both(kept, live)
        return value if counted is None else torch.where(counted, value, 0)

    return part


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    axes = [axis for axis in range(like.dim()) if not probes.surely(gradient.shape[axis] == like.shape[axis])]
    return gradient.to(widest(like.device)).sum(axes, keepdim=True).to(like.dtype) if axes else gradient


def _tensors(inputs: tuple[object, ...]) -> list[Tensor]:
    """What a context saves. torch takes None there too, though its annotation does not say so."""
    return cast(list[Tensor], [x if isinstance(x, Tensor) else None for x in inputs[1:]])


def _restored(ctx: _Context) -> tuple[_Where, _Where, _Where, list[Operand]]:
    kept, live, spare, *tensors = ctx.saved_tensors[:7]
    slots = [number if tensor is None else tensor for number, tensor in zip(ctx.numbers, tensors, strict=True)]
    return kept, live, spare, [x for x in slots if x is not None]


def _gradients(ctx: _Context, upstream: Tensor | None, psi: Tensor | None = None) -> tuple[Tensor | None, ...]:
    kept, live, spare, variables = _restored(ctx)
    # For a parameter's gradient the compiler evaluates ψ anew, and that needs the mask.
    if psi is not None and kept is not None and not any(ctx.needs_input_grad[5:]):
        kept = psi != smallest(psi)
    part = _parts(ctx.rule, kept, live, spare, variables, psi)
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for i, x in enumerate(variables):
        if ctx.needs_input_grad[4 + i] and upstream is not None and isinstance(x, Tensor):
            gradients[4 + i] = _summed(part(1 + i, upstream), x)
    return tuple(gradients)


class _Reverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        rule: _Rule, kept: _Where, live: _Where, spare: _Where, r: Tensor, first: _Slot, second: _Slot, third: _Slot
    ) -> Tensor:
        variables = [x for x in (r, first, second, third) if x is not None]
        rho = _parts(rule, kept, None, spare, variables)(0, None)
        return rho.clone() if any(rho is x for x in variables) else rho

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[object, ...], output: Tensor) -> None:
        ctx.rule = cast(_Rule, inputs[0])
        ctx.numbers = [x if isinstance(x, float) else None for x in inputs[4:]]
        ctx.save_for_backward(*_tensors(inputs))

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, upstream)


class _Both(_Reverse):
    """Adds forward mode, which `torch.compile` refuses to trace."""

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[object, ...], output: Tensor) -> None:
        _Reverse.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*_tensors(inputs))
        # A tangent filled with zeros would turn an infinite derivative into NaN.
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: _Context, *tangents: Tensor | None) -> Tensor:
        kept, live, spare, variables = _restored(ctx)
        with probes.nested_forward_ad():
            variables = [unpack_dual(x).primal if isinstance(x, Tensor) else x for x in variables]
            part = _parts(ctx.rule, kept, live, spare, variables)
            first, *rest = [part(1 + i, tangent) for i, tangent in enumerate(tangents[4:]) if tangent is not None]
            return sum(rest, first)


class _Compiled(_Reverse):
    """Finds ψ before ρ, and saves it.

    Inductor would save ψ anyway. But it stores that in the loop which sums ρ only if it meets ψ first, and otherwise
    reads the inputs twice.

    The saved ψ also tells backward which elements were dropped, by holding the least normal number there. On a CPU,
    Inductor takes longer to store and load a tensor of booleans than to compute the whole loss.
    """

    @staticmethod
    def forward(  # type: ignore[override]
        rule: _Rule, kept: _Where, live: _Where, spare: _Where, r: Tensor, first: _Slot, second: _Slot, third: _Slot
    ) -> tuple[Tensor, Tensor]:
        variables = [x for x in (r, first, second, third) if x is not None]
        psi = _parts(rule, kept, None, spare, variables, ops=COMPILED)(1, None).clone()
        if kept is not None:
            psi = torch.where(kept, torch.where(psi == smallest(psi), 0, psi), smallest(psi))
        return psi, _Reverse.forward(rule, kept, live, spare, r, first, second, third)

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:  # type: ignore[override]
        _Reverse.setup_context(ctx, inputs, output[1])
        ctx.save_for_backward(*_tensors(inputs), output[0])
        ctx.mark_non_differentiable(output[0])

    @staticmethod
    def backward(ctx: _Context, _: Tensor, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _gradients(ctx, upstream, ctx.saved_tensors[7])


class Weighted(torch.autograd.Function):
    """ρ times fixed weights that are 0 where an element is dropped, in a compiled graph.

    Backward takes the weights as `given`, and so needs no mask: `_Compiled` discards what reaches such an element.
    """

    @staticmethod
    def forward(ctx: _Context, rho: Tensor, weights: Tensor, given: Tensor) -> Tensor:
        ctx.save_for_backward(given)
        return weights * rho

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream * cast(Tensor, ctx.saved_tensors[0]), None, None


# Gauss-Legendre points and weights on [0, 1]. With n of them, `_expansion` is exact to derivatives of order 2n.
_QUADRATURE = [
    [((x + 1) / 2, w / 2) for x, w in zip(*(a.tolist() for a in leggauss(n)), strict=True)] for n in range(1, 9)
]


def _times_slope(step: Tensor, slope: Tensor) -> Tensor:
    """Their product, in which an infinite slope is two huge factors: they overflow any upstream gradient but 0."""
    huge = torch.finfo(slope.dtype).max
    slope = torch.where((step == 0) & slope.isnan(), 0, slope)
    return step * slope.clamp(-huge, huge) * torch.ones_like(slope).masked_fill(slope.isinf(), huge)


def _expansion(rule: _Rule, kept: Tensor | None, spare: Tensor | None, variables: Sequence[Operand]) -> Tensor:
    """ρ plus terms of value 0 that carry its derivatives, for tracers that keep no custom backward.

    Those terms integrate the analytic slopes along the step from each variable's detached value to the variable.
    """
    moving = {i: x for i, x in enumerate(variables[: 1 + len(rule.family.parameters)]) if isinstance(x, Tensor)}
    fixed = detached(variables)
    part = _parts(rule, kept, None, spare, fixed)
    result = rho = part(0, None)
    steps = {i: x - torch.where(x.isfinite(), x.detach(), 0) for i, x in moving.items()}
    # Only the first derivative is kept where something is not finite, since the others would turn it into NaN.
    regular = rho.isfinite() & moving[0].isfinite()
    for i, step in steps.items():
        regular = regular & part(1 + i, step).isfinite().detach()
    irregular = _parts(rule, both(kept, ~regular), None, spare, fixed)
    for i, step in steps.items():
        change = _times_slope(step, irregular(1 + i, None)) if rule.in_tail else irregular(1 + i, step)
        # An infinite residual is its own step. That is of use where it leaves an infinite ρ unchanged.
        result = result + torch.where((change == 0) | (change == rho), change, 0)
    steps = {i: torch.where(regular, step, 0) for i, step in steps.items()}
    points = _QUADRATURE[probes.transform_depth() // 2]
    for point, weight in points:
        along = [x + point * steps[i] if i in steps else x for i, x in enumerate(fixed)]
        part = _parts(rule, both(kept, regular), None, spare, along)
        for i, step in steps.items():
            result = result + part(1 + i, weight * step)
    if probes.is_recorded():
        # Nothing bounds the order that will be asked of a recorded program. At 0, this power and its derivatives are
        # 0 as far as the quadrature is exact, and NaN from there on.
        result = result + cast(Tensor, sum(steps.values())).abs() ** (2 * len(points) + 0.5)
    return result


def rho(
    family: Family,
    r: Tensor,
    parameters: Sequence[Operand],
    kept: Tensor | None = None,
    live: Tensor | None = None,
    spare: Tensor | None = None,
    in_tail: bool = False,
) -> Tensor:
    """ρ(r) where `kept` holds, else 0.

    Where `live` does not hold, the derivatives are 0 and the value is the caller's to discard. That leaves a compiler
    free to find a mean's denominator in the same pass as its sum.

    A derivative that is not finite counts as 0 where `spare` holds (the weight is 0) and, if `in_tail`, where the
    upstream gradient is 0 (the item lies outside the tail).
    """
    rule = _Rule(family, in_tail)
    compiling = torch.compiler.is_compiling()
    if probes.is_recorded() or (compiling and probes.is_transformed()):
        return _expansion(rule, both(kept, live), spare, [r, *parameters])
    slots = [*parameters, None, None, None][:3]
    if compiling:
        return _Compiled.apply(rule, kept, live, spare, r, *slots)[1]
    return _Both.apply(rule, kept, live, spare, r, *slots)
