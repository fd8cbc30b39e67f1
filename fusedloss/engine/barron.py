"""Barron's general loss in torch. Its twin is `kernels/barron.py`.

With x = r / scale and b = |α - 2|, write

    L = log(1 + x²/b)    g = bL/2    t = αL/2    side = sign(α - 2)    h = exp(side · g/2)

Then ρ = g · (eᵗ - 1)/t, which needs no case for α = 0; ψ = (xh)(h / scale); and ∂ρ/∂scale = -(xh)²/scale. As α goes
to 2 or to -∞, g goes to x²/2. An α of -1e30 stands in for -∞: float64 cannot tell them apart.

∂ρ/∂α = (b/4) · ∫₀ᴸ exp(αl/2) (l - 1 + exp(-l)) dl = (gL²/2) · exp[0, t, t, t - L], a divided difference. It is a
series while those four points lie close together. Otherwise it is a closed form that divides by their widest gap,
which is about g for α < 1 and about t from there on. With tail = L - 1 + exp(-L) and κ = 2/α², these are

    α < 1:   eᵗ · (-tail/2 + κ(t - 1)) + κ                                    w = t
    α ≥ 1:   eᵗ · (b/2α · tail - b/α² · (L - tail)) + κ · side · (h² - 1)     w = side · g

Both have the form eᵗ · (c · tail + line) + rest, so one evaluation serves every α. For |w| < 1 the terms in κ would
cancel, and a polynomial in w stands in for them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels import tables
from .elementary import (
    FAR,
    LOG2E,
    Curve,
    Value,
    at_least,
    at_most,
    blend,
    expm1,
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


def barron(r: Tensor, alpha: Value, scale: Value) -> Curve:
    """b/α · ((x²/b + 1)^(α/2) - 1), which is x²/2 near 0."""
    alpha = at_least(at_most(alpha, 1e30), -1e30)
    quadratic = alpha == 2
    b = select(r, quadratic, 1.0, abs(alpha - 2))
    side, ratio = (alpha - 2) / b, select(r, quadratic, 0.0, alpha / b)

    x = unbounded = r / scale
    y = x * b**-0.5
    square = y * y
    tame = known_below(square, FAR**2)
    if not tame:
        infinite = x.abs() == math.inf  # Inductor does not vectorise `isinf`.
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

    decayed: list[tuple[Tensor, Tensor]] = []

    def decay() -> tuple[Tensor, Tensor]:
        """√h and xh. h itself can underflow where xh does not."""
        if not decayed:
            root_h = (bounded * (side * (LOG2E / 4))).exp2()
            decayed.append((root_h, x * root_h * root_h))
        return decayed[0]

    def rho() -> Tensor:
        # eᵗ alone can overflow where ρ does not, so it is formed in two halves. The nudge keeps t from being 0.
        half_t = multiply_add(bounded, ratio / 2, select(r, alpha < 0, -1e-30, 1e-30))
        rise = expm1(half_t)
        value = g * (rise / half_t) * multiply_add(rise, 0.5, 1.0)
        return limit(value, lambda: select(r, alpha < 0, b / at_least(-alpha, 1e-37), math.inf))

    def psi() -> Tensor:
        root_h, xh = decay()
        return limit(
            xh * root_h * (root_h / scale),
            lambda: unbounded.detach().sign() * select(r, alpha < 1, 0.0, select(r, alpha == 1, 1 / scale, math.inf)),
        )

    def d_scale() -> Tensor:
        xh = decay()[1]
        return limit(
            xh * (xh / -scale), lambda: select(r, alpha < 0, 0.0, select(r, alpha == 0, -2 / scale, -math.inf))
        )

    def d_alpha() -> Tensor:
        slope = _alpha_slope(
            alpha, b, side, log, bounded, (bounded * (ratio * (LOG2E / 2))).exp2(), decay()[0].square()
        )
        if not known_never(quadratic):
            slope = torch.where((x.abs() > 0) & quadratic, math.inf, slope)
        return limit(slope, lambda: select(r, alpha < 0, 2 / at_most(alpha, -1e-19) ** 2, math.inf))

    return rho, psi, d_alpha, d_scale


def _alpha_slope(alpha: Any, b: Any, side: Any, log: Tensor, g: Tensor, root_e: Tensor, h: Tensor) -> Tensor:
    """Each polynomial sees its argument clamped to the range where it is used, so it stays finite elsewhere."""
    widest = select(log, alpha < 1, b / 2, select(log, alpha == 2, 1.0, alpha / 2))
    gap = log * widest
    weights, power, weight = [], 1.0, 1.0
    for coefficient in row(tables.EXP_DIFFERENCE, log):
        weights.append(weight * (coefficient / 2))
        power = -power / widest
        weight = power - weight * (alpha / 2 / widest)
    square = log * log
    series = polynomial(gap.clamp(max=1), weights[::-1]) * g * square

    steep = alpha >= 1
    # Where α is nearer to 0 than this, w is small and neither of these two is used.
    safe = select(log, abs(alpha) < 1e-4, 1e-4, alpha)
    kappa, slant = 2 / safe / safe, select(log, steep, -b / safe / safe, 1 / safe)
    w = log * select(log, steep, side * b / 2, alpha / 2)
    near = indicator(torch.lt, w.abs(), 1)
    rows = zip(row(tables.EXPREL_WIDE, log), row(tables.EXPREL_SLOPE, log), strict=True)
    smooth = polynomial(w.clamp(-1, 1), [select(log, steep, kappa * b / 2 * rise, bend / 2) for rise, bend in rows])
    flat = select(log, steep, 0.0, 1.0)
    lead = select(log, steep, log, square) if isinstance(steep, bool) else blend(flat, square, log)
    # The power of h may be infinite, so this is no `blend`. Where w is small it is finite.
    beyond = multiply_add(h * h, (1 - flat) * kappa * side, select(log, steep, -kappa * side, kappa))
    rest = multiply_add(1 - near, beyond, near * lead * smooth)
    tail = blend(
        indicator(torch.lt, log, 1),
        square * polynomial(log.clamp(max=1), row(tables.EXP_TAIL, log)),
        log - 1 + (log * -LOG2E).exp2(),
    )
    line = multiply_add(log, slant, -flat * kappa)
    if not known_never(alpha < 1):
        line = line * multiply_add(near, -flat, 1.0)
    far = indicator(torch.ge, gap, 1)
    factor = blend(far, multiply_add(tail, select(log, steep, b / 2 / safe - slant, -0.5), line), series)
    return multiply_add(far, rest, factor * root_e * root_e)
