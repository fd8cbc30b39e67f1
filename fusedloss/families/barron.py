"""Barron's general loss in torch. Its twin is `kernels/barron.py`.

With x = r / scale, a = α/2 and b = |α - 2|, write

    u = x²/b    L = log(1 + u)    t = aL    E = eᵗ    sine = x / √(1 + u)

Then ρ = b/2 · L · (E - 1)/t, which needs no case for α = 0; ψ = sine · exp((a - 1/2)L) / scale; and ∂ρ/∂scale is
-sine² · E / scale. `sine` is bounded, so x may be clipped, and only L has to know how far out r lies. An exponential
is formed from its square root, because it can leave the dtype's range where the result does not.

As α goes to ±∞, L vanishes and t does not. So the working variable is gap = stretch · L, with stretch = max(1, |a|).
An α of -1e30 stands in for -∞: float64 cannot tell them apart. At α = 2 the gap is x², and the exponents are 0.

∂ρ/∂α = b/4 · ∫₀ᴸ exp(al) (l - 1 + exp(-l)) dl = b/4 · L³ · exp[0, t, t, t - L], a divided difference. For a gap below
1 it is a series, whose factors come from a fit of exp. Beyond that, with W = E · b/2, rise = exp((a - 1)L) - 1,
tail(L) = exp(-L) - 1 + L and Q(t) = tail(t)/t², twice the slope is

    |a| ≤ 1, small t:   W · L · ((1 + a) · L · Q(t) - 1) - rise
    |a| ≤ 1:            (W · (t - 1 - a) + (1 + a)(1 - a)) / a² - rise
    |a| > 1:            W/a · (tail(L) - (L - tail(L))/a) + rise / (a · |a|)

The kernels take ρ = W · L · (1 - t · Q(t)) from the same polynomial Q. `wide` is false where α is known to lie in
[0, 2]. That drops the last form and the stretch, and shortens the series.
"""

import math

import torch
from torch import Tensor

from ..core.arithmetic import (
    FAR,
    TAME,
    Arithmetic,
    as_tensor,
    at_least,
    at_most,
    largest,
    log1p_square,
    log2e,
    magnitude,
    row,
    select,
)
from ..core.types import Operand
from .family import Curve, once


def barron_curve(r: Tensor, alpha: Operand, scale: Operand, wide: bool, ops: Arithmetic) -> Curve:
    """ρ and its slopes by r, α and the scale."""
    if _are_tame(alpha, scale, ops):
        u = ops.product(r, r, 1 / ((2 - alpha) * scale**2))
        if ops.known_below(u, TAME**2):
            return _tame_curve(r, u.log1p_(), alpha / 2, scale, wide, ops)

    alpha = at_least(at_most(alpha, 1e30), -1e30)
    a, quadratic = alpha / 2, alpha == 2
    b = select(r, quadratic, 1.0, magnitude(alpha - 2))
    stretched = wide and not ops.known_never(magnitude(a) > 1)
    stretch = select(r, magnitude(a) > 1, magnitude(a), 1.0) if stretched else 1.0
    # The exponents in E and in ψ, over the gap.
    rate, psi_rate = select(r, quadratic, 0.0, a / stretch), select(r, quadratic, 0.0, (a - 0.5) / stretch)

    x = r / scale
    u = ops.product(x, x, 1 / b)
    far = None
    if not ops.known_below(u, FAR**2 / 2):
        bound = select(r, quadratic, math.inf, at_most(b, 64) ** 0.5 * FAR)
        far = x.abs() > bound
        x = ops.clip(x, bound)
        u = ops.product(x, x, 1 / b)
    linear = not ops.known_never(quadratic | (b > 1e6))
    if linear:
        u = select(r, quadratic, torch.zeros_like(u), u)
    gap = log1p_square(r, scale, b, u, far)
    if stretched:
        gap = gap * stretch
    if linear:
        gap = ops.choose(ops.condition(torch.lt, u, as_tensor(u, 1e-20)), ops.product(x, x, stretch / b), gap)
    # With a finite gap, ρ, ψ and ∂ρ/∂scale reach their limits at an infinite residual by themselves.
    bounded = gap if far is None else gap.clamp(max=largest(r) / 8)
    height = b / 2 / stretch

    sine = once(lambda: x * (u + 1).rsqrt())
    root_e = once(lambda: (bounded * (rate * (log2e() / 2))).exp2())

    def rho() -> Tensor:
        if ops.known_within(rate, 0, 0):
            return gap * height
        # The nudge keeps t from being 0. For α < 0 the gap cancels against t, so both must be finite.
        half_t = ops.multiply_add(bounded, rate / 2, select(r, alpha < 0, -_nudge(r), _nudge(r)))
        rise = ops.expm1(half_t)
        length = gap if far is None else select(r, alpha < 0, bounded, gap)
        return length * (rise / half_t) * ops.multiply_add(rise, height / 2, height)

    def psi() -> Tensor:
        root = (bounded * (psi_rate * (log2e() / 2))).exp2()
        return sine() * root * (root / scale)

    def d_scale() -> Tensor:
        root = sine() * root_e()
        return root * (root / -scale)

    def d_alpha() -> Tensor:
        slope = _alpha_slope(a, stretch, height, bounded, root_e(), wide, ops)
        if far is not None:
            limit = select(r, alpha < 0, 2 / at_most(alpha, -1e-19) ** 2, math.inf)
            slope = torch.where(gap == math.inf, limit, slope)
        return slope if ops.known_never(quadratic) else torch.where((x.abs() > 0) & quadratic, math.inf, slope)

    return rho, psi, d_alpha, d_scale


def _are_tame(alpha: Operand, scale: Operand, ops: Arithmetic) -> bool:
    """Whether the scale is of ordinary size, and α between -2 and 2 but not near 0."""
    is_gentle = ops.known_within(alpha, 1 / 128, 2 - 1 / TAME) or ops.known_within(alpha, -2, -1 / 128)
    return is_gentle and ops.known_within(scale, 1 / TAME, TAME)


def _tame_curve(r: Tensor, log: Tensor, a: Operand, scale: Operand, wide: bool, ops: Arithmetic) -> Curve:
    """The same from L, where nothing can leave the range and α is not near 0. That saves half the operations.

    Only the CPU engine can know that. It may work in place, which would upset selective checkpointing in the reference.
    """
    rho = once(lambda: (log * a).expm1_().mul_((1 - a) / a))
    decay = once(lambda: (log * ((a - 1) * log2e())).exp2_())
    psi = once(lambda: ops.product(r, decay(), 1 / scale**2))

    def d_alpha() -> Tensor:
        if wide:
            return _alpha_slope(a, 1.0, 1 - a, log, (log * (a * log2e() / 2)).exp2_(), wide, ops)
        # Without the series, the forms above cancel near r = 0. But a likelihood adds the slope of log Z, which dwarfs
        # that error. Away from α = 0 the second form serves alone.
        if not ops.known_within(a, 1 / 16, 1):
            line, rest = _gentle_slope(a, log, ops)
            return ops.multiply_add(line, (log * (a * log2e())).exp2_(), rest)
        line = ops.product(rho(), log - (1 + a) / a, 0.5, plus=0.5).sub_(decay(), alpha=0.5)
        return ops.multiply_add(log, (1 - a) / a / 2, line)

    return rho, psi, d_alpha, lambda: ops.product(r, psi(), -1 / scale)


def _nudge(like: Tensor) -> float:
    """A number too small to change a sum that matters, whose reciprocal is far from overflow."""
    return 1e-30 if like.dtype == torch.float32 else 1e-250


def _alpha_slope(
    a: Operand, stretch: Operand, height: Operand, gap: Tensor, root_e: Tensor, wide: bool, ops: Arithmetic
) -> Tensor:
    """∂ρ/∂α, as line · E + rest. Each form sees its argument clamped, so that it stays finite where it is not used."""
    # No finite residual has so large an L, and the caller replaces the result at an infinite one.
    log = (gap / stretch if wide else gap).clamp(max=1e4)
    steep = wide and magnitude(a) > 1
    if ops.known_never(steep):
        line, rest = _gentle_slope(a, log, ops)
    elif not isinstance(steep, Tensor):
        line, rest = _steep_slope(a, log, ops)
    else:
        gentle = _gentle_slope(select(gap, steep, 0.5, a), log, ops)
        other = _steep_slope(select(gap, steep, a, -2.0), log, ops)
        line, rest = torch.where(steep, other[0], gentle[0]), torch.where(steep, other[1], gentle[1])

    weights: list[Operand] = []
    power: Operand = 1.0
    weight: Operand = 1.0
    for k, factor in enumerate(row("EXP" if wide else "EXP_NEGATIVE", gap)[::-1]):
        weights.append(weight * height * (factor / (2 * (k + 1) * (k + 2) * (k + 3))))
        power = -power / stretch
        weight = power - weight * (a / stretch)
    held = gap.clamp(max=1)
    series = ops.polynomial(held, weights[::-1]) * held * log * log
    beyond = ops.indicator(torch.ge, gap, 1)
    return ops.multiply_add(beyond, rest, ops.blend(beyond, line, series) * root_e * root_e)


def _gentle_slope(a: Operand, log: Tensor, ops: Arithmetic) -> tuple[Tensor, Tensor]:
    t = log * a
    near = ops.indicator(torch.lt, t.abs(), 1)
    bend = ops.polynomial(t.clamp(-1, 1), row("EXP_TAIL", t))
    quarter_b = (1 - a) / 2
    small = log * ops.multiply_add(log * bend, (1 + a) * quarter_b, -quarter_b)
    # Where a is below this floor, t is small and kappa is not used.
    kappa = quarter_b / at_least(a * a, 1e-8)
    line = ops.blend(near, small, ops.multiply_add(t, kappa, -(1 + a) * kappa))
    constant = (near - 1) * (-(1 + a) * kappa)
    return line, ops.multiply_add(ops.expm1(log * (a - 1)), -0.5, constant)


def _steep_slope(a: Operand, log: Tensor, ops: Arithmetic) -> tuple[Tensor, Tensor]:
    small = log * log * ops.polynomial(log.clamp(max=1), row("EXP_TAIL", log))
    tail = ops.blend(ops.indicator(torch.lt, log, 1), small, (log * -log2e()).exp2() + (log - 1))
    line = (tail - (log - tail) / a) * (magnitude(a - 1) / a / 2)
    # rise = half · (half + 2), which takes its small factor before it can overflow.
    half = ops.expm1(log * ((a - 1) / 2))
    return line, half / a * ((half + 2) / magnitude(a) / 2)
