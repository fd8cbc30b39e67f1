"""Barron's general loss in Triton. Its twin, `fusedloss/engine/barron.py`, derives the formulas."""

import triton
import triton.language as tl

from . import tables
from .elementary import (
    INF,
    LN2,
    LOG2E,
    greater,
    largest,
    lesser,
    polynomial,
    rescaled,
    row,
    split_log1p_square,
    with_sign,
)

EXPREL = tl.constexpr(tables.EXPREL)
# Half of (eᵗ - 1)/t, in terms of z = log₂ √eᵗ.
HALF_EXPREL = rescaled(tables.EXPREL, 2 * LN2.value, 0.5)
EXPREL_SLOPE = tl.constexpr(tables.EXPREL_SLOPE)
EXP_TAIL = tl.constexpr(tables.EXP_TAIL)
EXP_DIFFERENCE = tl.constexpr(tables.EXP_DIFFERENCE)


@triton.jit
def barron(r: tl.tensor, alpha: tl.tensor, scale: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    alpha = greater(lesser(alpha, 1e30), -1e30)
    quadratic = alpha == 2
    b = tl.abs(alpha - 2)
    inverse = 1 / scale
    side = tl.where(alpha < 2, -1, tl.where(quadratic, 0, 1)).to(r.dtype)
    gain = b / alpha

    x = r * inverse
    near, f, p, k, unit, cosine = split_log1p_square(x * tl.where(quadratic, 0, tl.rsqrt(b)), ROUGH)
    double_g = tl.where(near, x * x, f * b) * p + k * (b * unit)
    bounded = lesser(double_g, largest(r))
    z = bounded * tl.where(quadratic, 0, alpha / b * (0.25 * LOG2E))
    t = z * (2 * LN2)
    root_e = tl.exp2(z)
    h = tl.exp2(bounded * (side * (0.25 * LOG2E)))
    rho = tl.where(
        tl.abs(z) < 0.175 * LOG2E, double_g * polynomial(z, HALF_EXPREL, ROUGH), gain * root_e * root_e - gain
    )
    xh = x * h
    d_alpha = _alpha_slope(alpha, b, side, f * p + k * unit, 0.5 * bounded, t, root_e, h, cosine, ROUGH)
    d_alpha = tl.where(quadratic, tl.where(x == 0, 0, tl.abs(x) * INF), d_alpha)

    infinite = tl.abs(x) == INF
    psi_limit = tl.where(alpha < 1, 0, tl.where(alpha == 1, inverse, INF))
    scale_limit = tl.where(alpha < 0, 0, tl.where(alpha == 0, -2 * inverse, -INF))
    return (
        tl.where(infinite, tl.where(alpha < 0, -gain, INF), rho),
        tl.where(infinite, with_sign(psi_limit, x), xh * (h * inverse)),
        tl.where(infinite, tl.where(alpha < 0, 2 / alpha / alpha, INF), d_alpha),
        tl.where(infinite, scale_limit, xh * (xh * -inverse)),
    )


@triton.jit
def _alpha_slope(
    alpha: tl.tensor,
    b: tl.tensor,
    side: tl.tensor,
    log: tl.tensor,
    g: tl.tensor,
    t: tl.tensor,
    root_e: tl.tensor,
    h: tl.tensor,
    cosine: tl.tensor,
    ROUGH: tl.constexpr,
) -> tl.tensor:
    e = root_e * root_e
    square = log * log
    SERIES: tl.constexpr = row(EXP_DIFFERENCE, t.dtype, ROUGH)
    inner = tl.full((), SERIES[0], t.dtype)
    series = inner
    for i in tl.static_range(1, len(SERIES)):
        inner = SERIES[i] - inner * log
        series = inner - series * t
    series = 0.5 * g * log * log * e * series

    tail = tl.where(log < 1, square * polynomial(log, EXP_TAIL, ROUGH), log - 1 + cosine * cosine)
    kappa = 2 / alpha / alpha
    below_one = tl.where(
        tl.abs(t) < 1,
        0.5 * (square * polynomial(t, EXPREL_SLOPE, ROUGH) - e * tail),
        e * ((t - 1) * kappa - 0.5 * tail) + kappa,
    )
    rise = tl.where(g < 0.35, g * polynomial(side * g, EXPREL, ROUGH), side * (h * h - 1))
    half_gain = 0.5 * b / alpha
    from_one = (half_gain * tail - half_gain * 2 / alpha * (log - tail)) * root_e * root_e + kappa * rise
    return tl.where(greater(g, t) < 1, series, tl.where(alpha < 1, below_one, from_one))
