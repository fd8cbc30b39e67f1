"""Barron's general loss in Triton. Its twin, `fusedloss/families/barron.py`, derives the formulas and names the terms.

Logarithms and exponents are in base 2 here, as the hardware's are. `WIDE` is false where α is known to lie in [0, 2].
"""

import math

import triton
import triton.language as tl

from fusedloss.core import tables

from .elementary import (
    FAR,
    INF,
    LN2,
    LOG2E,
    clip,
    constant,
    greater,
    largest,
    lesser,
    log2_1p_square,
    polynomial,
    rescaled,
    row,
)

# These two take z = log₂ √eᵗ in place of t. They give (eᵗ - 1)/z and -2 (ln 2)² · Q(t).
RISE = rescaled(tables.EXPREL, 2 * LN2.value, 2 * LN2.value)
BEND = rescaled(tables.EXP_TAIL, 2 * LN2.value, -2 * LN2.value**2)
RISE_REACH = tl.constexpr(tuple(t * LOG2E.value / 2 for t in tables.EXPREL_REACH))
BEND_REACH = tl.constexpr(tuple(t * LOG2E.value / 2 for t in tables.EXP_TAIL_REACH))
EXP_TAIL = tl.constexpr(tables.EXP_TAIL)
EXP_TAIL_REACH = tl.constexpr(tables.EXP_TAIL_REACH)


def _series(table: tuple[tuple[float, ...], ...]) -> tl.constexpr:
    """From a fit of exp, the factors of the series for ∂ρ/∂α in base 2, lowest power first."""
    return tl.constexpr(
        tuple(tuple(c * LN2.value ** (k + 3) / math.perm(k + 3, 3) / 2 for k, c in enumerate(p[::-1])) for p in table)
    )


WIDE_SERIES = _series(tables.EXP)
NARROW_SERIES = _series(tables.EXP_NEGATIVE)


@triton.jit
def barron_curve(
    r: tl.tensor, alpha: tl.tensor, scale: tl.tensor, offset: tl.tensor, WIDE: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    """ρ + offset, and the slopes of ρ by r, α and the scale."""
    alpha = greater(lesser(alpha, 1e30), -1e30)
    quadratic = alpha == 2
    # At α = 2 every b gives x²/2.
    b = tl.where(quadratic, 1, tl.abs(alpha - 2))
    a = 0.5 * alpha
    inverse = 1 / scale
    bound = FAR * tl.sqrt(b)
    stretch = tl.full((), 1, r.dtype)
    if WIDE:
        stretch = greater(tl.abs(a), 1.0)
        bound = tl.where(quadratic, INF, lesser(bound, 8 * FAR))

    unclipped = r * inverse
    x = clip(unclipped, bound)
    u = x * x * (1 / b)
    stretched = x * x * (stretch / b)
    # The exponents in E and in ψ, over the gap.
    rate, psi_rate = a / stretch, (a - 0.5) / stretch
    if WIDE:
        # This leaves the gap at x² and the exponents at 0, so that α = 2 loses no digits to them.
        u = tl.where(quadratic, 0, u)
        rate, psi_rate = tl.where(quadratic, 0, rate), tl.where(quadratic, 0, psi_rate)
    log_width = tl.log2(scale) + 0.5 * tl.log2(b)
    gap = log2_1p_square(r, log_width, tl.abs(unclipped) > bound, u, stretch, stretched, HALF)
    # With a finite gap, an infinite residual gives each limit with no case of its own.
    bounded = lesser(gap, largest(r) * 0.125)

    z = bounded * (0.5 * rate)
    root_e = tl.exp2(z)
    height = 0.5 * b / stretch
    power = height * root_e * root_e
    near = tl.abs(z) < row(BEND_REACH, r.dtype, HALF)
    bend = polynomial(z, BEND, HALF)
    rho = tl.where(near, gap * power * (z * bend + LN2) + offset, power * (1 / rate) + (offset - height / rate))

    sine = x * tl.rsqrt(1 + u)
    if HALF:
        # Here 1/scale joins the exponent. That costs a few ulps and saves two multiplications.
        psi = sine * tl.exp2(bounded * psi_rate - tl.log2(scale))
    else:
        root = tl.exp2(bounded * (0.5 * psi_rate))
        psi = sine * root * (root * inverse)
    d_scale = sine * root_e * (sine * root_e * -inverse)

    # The gap at which the series ends. At α = 2 it serves x = 0 alone, and the slope is infinite everywhere else.
    close = bounded < tl.where(quadratic, constant(r, 2.0**-126, 2.0**-1022), tl.full((), LOG2E, r.dtype))
    w = bounded * (0.5 * (a - 1) / stretch)
    d_alpha = _gentle_slope(a, bounded, z, w, power, near, bend, WIDE, HALF)
    if WIDE:
        d_alpha = tl.where(stretch > 1, _steep_slope(a, bounded * (LN2 / stretch), w, root_e, HALF), d_alpha)
    series = _slope_series(a, stretch, bounded, WIDE, HALF) * (gap * power)
    return rho, psi, tl.where(close, series, d_alpha), d_scale


@triton.jit
def _slope_series(
    a: tl.tensor, stretch: tl.tensor, gap: tl.tensor, WIDE: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """∂ρ/∂α over gap · W, for a gap below 1."""
    FACTORS: tl.constexpr = row(WIDE_SERIES if WIDE else NARROW_SERIES, gap.dtype, HALF)
    step = -1 / stretch
    weights: tl.tuple = ()
    power = tl.full(a.shape, 1, gap.dtype)
    weight = power
    for k in tl.static_range(len(FACTORS)):
        weights += (weight * FACTORS[k],)
        power *= step
        weight = power + weight * (a * step)
    series = weights[len(FACTORS) - 1]
    for k in tl.static_range(len(FACTORS) - 2, -1, -1):
        series = series * gap + weights[k]
    return series * (gap * step * (gap * step))


@triton.jit
def _rise(z: tl.tensor, factor: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """factor · (4ᶻ - 1), with no overflow before the factor."""
    root = tl.exp2(z)
    small = tl.abs(z) < row(RISE_REACH, z.dtype, HALF)
    return tl.where(small, z * polynomial(z, RISE, HALF) * factor, root * factor * root - factor)


@triton.jit
def _gentle_slope(
    a: tl.tensor,
    log: tl.tensor,
    z: tl.tensor,
    w: tl.tensor,
    power: tl.tensor,
    near: tl.tensor,
    bend: tl.tensor,
    WIDE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """∂ρ/∂α beyond the series, for |α| ≤ 2."""
    # The floors on a² and z change no result. They keep `line` finite where W is 0.
    kappa = 0.5 / greater(a * a, constant(z, 1e-36, 1e-300))
    pole = tl.where(a == 1, INF, 0).to(z.dtype)
    if WIDE:
        z = greater(z, -72.0)
    line = tl.where(near, log * (log * ((1 + a) * -0.25) * bend - 0.5 * LN2), z * (kappa * (2 * LN2)) - kappa * (1 + a))
    rest = tl.where(near, pole, pole + kappa * (1 + a) * (1 - a))
    return power * line + (rest - 0.5 * _rise(w, 1.0, HALF))


@triton.jit
def _steep_slope(a: tl.tensor, log: tl.tensor, w: tl.tensor, root_e: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """∂ρ/∂α beyond the series, for |α| > 2. Here `log` is L itself."""
    small = log < row(EXP_TAIL_REACH, log.dtype, HALF)
    tail = tl.where(small, log * log * polynomial(log, EXP_TAIL, HALF), tl.exp2(log * -LOG2E) + (log - 1))
    inverse = 1 / a
    line = (tail - (log - tail) * inverse) * (0.5 * tl.abs(a - 1) * inverse)
    return line * root_e * root_e + _rise(w, 0.5 * inverse * tl.abs(inverse), HALF)
