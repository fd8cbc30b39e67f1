"""Barron's general loss in Triton. Its twin, `fusedloss/engine/barron.py`, derives the formulas."""

import triton
import triton.language as tl

from . import tables
from .elementary import (
    INF,
    LN2,
    LOG2E,
    both,
    greater,
    largest,
    lesser,
    polynomial,
    rescaled,
    row,
    split_log1p_square,
    with_sign,
)

EXPREL_WIDE = tl.constexpr(tables.EXPREL_WIDE)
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
    root_e = tl.exp2(z)
    rho = tl.where(
        tl.abs(z) < 0.175 * LOG2E, double_g * polynomial(z, HALF_EXPREL, ROUGH), gain * root_e * root_e - gain
    )
    if ROUGH:
        # Here 1/√scale joins the exponent. That costs a few ulps and saves three multiplications.
        fade = tl.exp2(bounded * (side * (0.25 * LOG2E)) - 0.5 * tl.log2(scale))
        h = fade * tl.sqrt(scale)
        psi, d_scale = x * fade * fade, (x * fade) * -(x * fade)
    else:
        root_h = tl.exp2(bounded * (side * (0.125 * LOG2E)))
        h = root_h * root_h
        xh = x * root_h * root_h
        psi, d_scale = xh * root_h * (root_h * inverse), xh * (xh * -inverse)
    d_alpha = _alpha_slope(alpha, b, side, f * p + k * unit, 0.5 * bounded, root_e, h, cosine, ROUGH)
    d_alpha = tl.where(quadratic, tl.where(x == 0, 0, tl.abs(x) * INF), d_alpha)

    infinite = tl.abs(x) == INF
    psi_limit = tl.where(alpha < 1, 0, tl.where(alpha == 1, inverse, INF))
    scale_limit = tl.where(alpha < 0, 0, tl.where(alpha == 0, -2 * inverse, -INF))
    return (
        tl.where(infinite, tl.where(alpha < 0, -gain, INF), rho),
        tl.where(infinite, with_sign(psi_limit, x), psi),
        tl.where(infinite, tl.where(alpha < 0, 2 / alpha / alpha, INF), d_alpha),
        tl.where(infinite, scale_limit, d_scale),
    )


@triton.jit
def _alpha_slope(
    alpha: tl.tensor,
    b: tl.tensor,
    side: tl.tensor,
    log: tl.tensor,
    g: tl.tensor,
    root_e: tl.tensor,
    h: tl.tensor,
    cosine: tl.tensor,
    ROUGH: tl.constexpr,
) -> tl.tensor:
    widest = greater(0.5 * b, 0.5 * alpha)
    gap = log * widest
    SERIES: tl.constexpr = row(EXP_DIFFERENCE, log.dtype, ROUGH)
    weights: tl.tuple = ()
    power = tl.full(alpha.shape, 1, log.dtype)
    weight = power
    for k in tl.static_range(len(SERIES)):
        weights += (weight * (0.5 * SERIES[k]),)
        power *= -1 / widest
        weight = power - weight * (0.5 * alpha / widest)
    series = weights[len(SERIES) - 1]
    for k in tl.static_range(len(SERIES) - 2, -1, -1):
        series = series * gap + weights[k]
    square = log * log
    series *= g * square

    steep = alpha >= 1
    kappa = 2 / alpha / alpha
    slant = tl.where(steep, -b / alpha / alpha, 1 / alpha)
    w = log * tl.where(steep, 0.5 * side * b, 0.5 * alpha)
    near = tl.abs(w) < 1
    RISE: tl.constexpr = row(EXPREL_WIDE, log.dtype, ROUGH)
    BEND: tl.constexpr = row(EXPREL_SLOPE, log.dtype, ROUGH)
    smooth = tl.zeros(alpha.shape, log.dtype)
    for k in tl.static_range(len(BEND)):
        coefficient = tl.where(steep, kappa * 0.5 * b * RISE[k], tl.full((), 0.5 * BEND[k], log.dtype))
        smooth = coefficient if k == 0 else smooth * w + coefficient
    rest = tl.where(
        near,
        tl.where(steep, log, square) * smooth,
        h * h * tl.where(steep, kappa * side, 0) + tl.where(steep, -kappa * side, kappa),
    )
    tail = tl.where(log < 1, square * polynomial(log, EXP_TAIL, ROUGH), cosine * cosine + (log - 1))
    line = tl.where(both(alpha < 1, near), 0, slant * log - tl.where(steep, 0, kappa))
    close = gap < 1
    factor = tl.where(close, series, tail * tl.where(steep, 0.5 * b / alpha - slant, -0.5) + line)
    return factor * root_e * root_e + tl.where(close, 0, rest)
