"""Barron's general loss in torch. Its twin is `kernels/barron.py`.

With x = r / scale and b = |α - 2|, write

    L = log(1 + x²/b)    g = bL/2    t = αL/2    side = sign(α - 2)    h = exp(side · g/2)

Then ρ = g · (eᵗ - 1)/t, which needs no case for α = 0; ψ = (xh)(h / scale); and ∂ρ/∂scale = -(xh)²/scale. As α goes
to 2 or to -∞, g goes to x²/2. An α of -1e30 stands in for -∞: float64 cannot tell them apart.

∂ρ/∂α = (b/4) · ∫₀ᴸ exp(αl/2) (l - 1 + exp(-l)) dl = (gL²/2) · exp[0, t, t, t - L], a divided difference. It is a
series while those four points lie close together. Otherwise it is a closed form that divides by their widest gap,
which is about g for α < 1 and about t from there on.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import tables
from .elementary import (
    FAR,
    Curve,
    Value,
    at_least,
    at_most,
    blend,
    indicator,
    known_below,
    known_never,
    largest,
    log1p_square,
    multiply_add,
    polynomial,
    row,
    select,
)

LOG2E = 1 / math.log(2)


def barron(r: Tensor, alpha: Value, scale: Value) -> Curve:
    """b/α · ((x²/b + 1)^(α/2) - 1), which is x²/2 near 0."""
    alpha = at_least(at_most(alpha, 1e30), -1e30)
    quadratic = alpha == 2
    b = select(r, quadratic, 1.0, abs(alpha - 2))
    side = (alpha - 2) / b

    x = unbounded = r / scale
    y = x * b**-0.5
    square = y * y
    tame = known_below(square, FAR**2)
    if not tame:
        infinite = x.isinf()
        x = torch.where(infinite, 0, x)
        y = (x * b**-0.5).clamp(-largest(r), largest(r))
        square = y * y
    log = log1p_square(y, square, tame)
    g = bounded = log * (b / 2)
    if not known_never(quadratic | (b > 1e6)):
        g = torch.where((log < 1e-20) | quadratic, x * x / 2, g)
        bounded = g.clamp(max=largest(r))

    def limit(finite: Tensor, at_infinity: Callable[[], Value]) -> Tensor:
        return finite if tame else torch.where(infinite, at_infinity(), finite)

    def exponent() -> Tensor:
        return bounded * select(r, quadratic, 0.0, alpha / b)

    def decay() -> Tensor:
        return (bounded * (side * (LOG2E / 2))).exp2()

    def rho() -> Tensor:
        t = exponent() + select(r, alpha < 0, -1e-30, 1e-30)
        # eᵗ alone can overflow where ρ does not, so it is formed in two halves.
        half = (t * 0.5).expm1()
        return limit(g * (half / t) * (half + 2), lambda: select(r, alpha < 0, b / at_least(-alpha, 1e-37), math.inf))

    def psi() -> Tensor:
        h = decay()
        return limit(
            (x * h) * (h / scale),
            lambda: unbounded.detach().sign() * select(r, alpha < 1, 0.0, select(r, alpha == 1, 1 / scale, math.inf)),
        )

    def d_scale() -> Tensor:
        xh = x * decay()
        return limit(
            xh * (xh / -scale), lambda: select(r, alpha < 0, 0.0, select(r, alpha == 0, -2 / scale, -math.inf))
        )

    def d_alpha() -> Tensor:
        slope = _alpha_slope(alpha, b, side, log, bounded, exponent())
        if not known_never(quadratic):
            slope = torch.where((x.abs() > 0) & quadratic, math.inf, slope)
        return limit(slope, lambda: select(r, alpha < 0, 2 / at_most(alpha, -1e-19) ** 2, math.inf))

    return rho, psi, d_alpha, d_scale


def _alpha_slope(alpha: Value, b: Value, side: Value, log: Tensor, g: Tensor, t: Tensor) -> Tensor:
    # Each polynomial sees its argument clamped to the range where it is used, so it stays finite elsewhere.
    small_t, small_log = t.clamp(-1, 1), log.clamp(max=2)
    small_e = (small_t * LOG2E).exp2()
    first, *rest = row(tables.EXP_DIFFERENCE, t)
    series = inner = t.new_full((), first)
    points = -small_log, -small_t
    for coefficient in rest:
        inner = multiply_add(inner, points[0], coefficient)
        series = multiply_add(series, points[1], inner)
    series = g.clamp(max=1) * 0.5 * small_log * small_log * small_e * series

    tail = blend(
        indicator(torch.lt, log, 1),
        small_log * small_log * polynomial(small_log, tables.EXP_TAIL),
        log - 1 + (log * -LOG2E).exp2(),
    )
    root_e = (t * (LOG2E / 2)).exp2()
    kappa = 2 / at_least(abs(alpha), 1e-4) / at_least(abs(alpha), 1e-4)

    def below_one() -> Tensor:
        near = (log * log * polynomial(small_t, tables.EXPREL_SLOPE) - small_e * tail) * 0.5
        far = torch.add((t - 1) * kappa, tail, alpha=-0.5) * root_e * root_e + kappa
        return blend(indicator(torch.lt, t.abs(), 1), near, far)

    def from_one() -> Tensor:
        steep = at_least(alpha, 1.0)
        rise = (g * side).expm1() * side
        return (tail - (log - tail) * (2 / steep)) * (b / 2 / steep) * root_e * root_e + rise * kappa

    if known_never(alpha >= 1):
        closed = below_one()
    elif known_never(alpha < 1):
        closed = from_one()
    else:
        closed = select(t, alpha < 1, below_one(), from_one())
    return blend(indicator(torch.lt, torch.maximum(g, t), 1), series, closed)
