"""A family's ρ as a differentiable torch operation whose first derivatives are the analytic ones.

Autograd through the accurate formulas for ρ would be wrong at their clamps and selects. Higher derivatives come from
autograd through the formulas for ψ and ∂ρ/∂parameter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import probes
from .elementary import widest
from .families import Family


@dataclass(frozen=True)
class _Rule:
    family: Family
    ranked: bool


def both(first: Any, second: Any) -> Any:
    """The conjunction of two conditions, either of which may be None for "always"."""
    return second if first is None else first if second is None else first & second


def detached(values: Sequence[Any]) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in values]


def _parts(
    rule: _Rule, keep: Any, alive: Any, spare: Any, variables: Sequence[Any]
) -> Callable[[int, Tensor | None], Tensor]:
    """A function that gives ρ (part 0) or its derivative by variable `part - 1`, times a factor."""
    r, parameters = rule.family.screen(variables[0], variables[1:])
    if not torch.compiler.is_compiling():
        keep, alive = both(keep, alive), None
    # A dropped element is evaluated at 0, so that nothing it holds can reach a higher derivative.
    curve = rule.family.formula(r if keep is None else torch.where(keep, r, 0), *parameters)

    def part(index: int, factor: Tensor | None) -> Tensor:
        value = curve[index]()
        if spare is not None:
            value = torch.where(spare & ~value.isfinite(), 0, value)
        if factor is not None:
            if rule.ranked:
                value = torch.where((factor == 0) & ~value.isfinite(), 0, value)
            value = factor * value
        return value if keep is None and alive is None else torch.where(both(keep, alive), value, 0)

    return part


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.shape == like.shape:
        return gradient
    return gradient.to(widest(like.device)).sum_to_size(like.shape).to(like.dtype)


def _tensors(inputs: tuple[Any, ...]) -> list[Tensor | None]:
    return [x if isinstance(x, Tensor) else None for x in inputs[1:]]


def _restored(ctx: Any) -> list[Any]:
    return [number if tensor is None else tensor for number, tensor in zip(ctx.numbers, ctx.saved_tensors, strict=True)]


class _Reverse(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        rule: _Rule, keep: Any, alive: Any, spare: Any, r: Tensor, first: Any, second: Any, third: Any
    ) -> Tensor:
        variables = [x for x in (r, first, second, third) if x is not None]
        rho = _parts(rule, keep, None, spare, variables)(0, None)
        return rho.clone() if any(rho is x for x in variables) else rho

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[0]
        ctx.numbers = [x if isinstance(x, float) else None for x in inputs[1:]]
        ctx.save_for_backward(*_tensors(inputs))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        keep, alive, spare, *slots = _restored(ctx)
        part = _parts(ctx.rule, keep, alive, spare, [x for x in slots if x is not None])
        gradients = [
            _summed(part(1 + i, upstream), x) if ctx.needs_input_grad[4 + i] and upstream is not None else None
            for i, x in enumerate(slots)
        ]
        return None, None, None, None, *gradients


class _Both(_Reverse):
    """Adds forward mode, which `torch.compile` refuses to trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Reverse.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*_tensors(inputs))
        # A tangent filled with zeros would turn an infinite derivative into NaN.
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        keep, alive, spare, *slots = _restored(ctx)
        with probes.nested_forward_ad():
            variables = [unpack_dual(x).primal if isinstance(x, Tensor) else x for x in slots if x is not None]
            part = _parts(ctx.rule, keep, alive, spare, variables)
            first, *rest = [part(1 + i, tangent) for i, tangent in enumerate(tangents[4:]) if tangent is not None]
            return sum(rest, first)


# Gauss-Legendre points and weights on [0, 1]. With n of them, `_expansion` is exact to derivatives of order 2n.
_QUADRATURE = [
    [((x + 1) / 2, w / 2) for x, w in zip(*(a.tolist() for a in leggauss(n)), strict=True)] for n in range(1, 9)
]


def _expansion(rule: _Rule, keep: Tensor | None, spare: Tensor | None, variables: Sequence[Any]) -> Tensor:
    """ρ plus terms of value 0 that carry its derivatives, for tracers that keep no custom backward.

    Those terms integrate the analytic slopes along the step from each variable's detached value to the variable.
    """
    moving = [i for i, x in enumerate(variables) if isinstance(x, Tensor)][: 1 + len(rule.family.parameters)]
    fixed = detached(variables)
    part = _parts(rule, keep, None, spare, fixed)
    result = rho = part(0, None)
    steps = {i: variables[i] - torch.where(fixed[i].isfinite(), fixed[i], 0) for i in moving}
    # Only the first derivative is kept where something is not finite, since the others would turn it into NaN.
    regular = rho.isfinite() & fixed[0].isfinite()
    for i, step in steps.items():
        regular = regular & part(1 + i, step).isfinite().detach()
    irregular = _parts(rule, both(keep, ~regular), None, spare, fixed)
    for i, step in steps.items():
        change = irregular(1 + i, step)
        # An infinite residual is its own step. That is of use where it leaves an infinite ρ unchanged.
        result = result + torch.where((change == 0) | (change == rho), change, 0)
    steps = {i: torch.where(regular, step, 0) for i, step in steps.items()}
    points = _QUADRATURE[probes.transform_depth() // 2]
    for point, weight in points:
        along = [x + point * steps[i] if i in steps else x for i, x in enumerate(fixed)]
        part = _parts(rule, both(keep, regular), None, spare, along)
        for i, step in steps.items():
            result = result + part(1 + i, weight * step)
    if probes.is_recorded():
        # Nothing bounds the order that will be asked of a recorded program. At 0, this power and its derivatives are
        # 0 as far as the quadrature is exact, and NaN from there on.
        result = result + abs(sum(steps.values())) ** (2 * len(points) + 0.5)
    return result


def rho(
    family: Family,
    r: Tensor,
    parameters: Sequence[Any],
    keep: Tensor | None = None,
    alive: Tensor | None = None,
    spare: Tensor | None = None,
    ranked: bool = False,
) -> Tensor:
    """ρ(r) where `keep` holds, else 0.

    Where `alive` does not hold, the derivatives are 0 and the value is the caller's to discard. That leaves a compiler
    free to find a mean's denominator in the same pass as its sum.

    A derivative that is not finite counts as 0 where `spare` holds (the weight is 0) and, if `ranked`, where the
    upstream gradient is 0 (the item lies outside the tail).
    """
    rule = _Rule(family, ranked)
    compiling = torch.compiler.is_compiling()
    if probes.is_recorded() or (compiling and probes.is_transformed()):
        return _expansion(rule, both(keep, alive), spare, [r, *parameters])
    slots = [*parameters, None, None, None][:3]
    return (_Reverse if compiling else _Both).apply(rule, keep, alive, spare, r, *slots)
