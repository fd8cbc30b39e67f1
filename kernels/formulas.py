"""The families in Triton: residual and parameters -> (ρ, ψ, ∂ρ/∂parameter, ...).

Each has a twin of the same name in `fusedloss/engine/formulas.py`, which states its definition. The compiler drops the
results that a launch does not use and lifts work on the parameters out of the loop. A NaN residual must make every
result NaN, and an infinite one must give the limit.
"""

import triton
import triton.language as tl

from . import tables
from .barron import barron
from .elementary import (
    INF,
    LN2,
    LOG1P,
    LOG2E,
    clip,
    constant,
    greater,
    largest,
    lesser,
    over,
    polynomial,
    sign,
    split_log1p_square,
    with_sign,
)

LOG_COSH = tl.constexpr(tables.LOG_COSH)
TANH = tl.constexpr(tables.TANH)


@triton.jit
def mse(r: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    return r * r, 2 * r


@triton.jit
def l1(r: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    return tl.abs(r), sign(r)


@triton.jit
def _scaled_huber(r: tl.tensor, delta: tl.tensor, factor: tl.tensor) -> tl.tuple:
    """Huber's curve times a positive factor, which goes in first so that ρ cannot overflow before it."""
    size = tl.abs(r)
    inner = lesser(size, delta) * factor
    rho = inner * (size - 0.5 * lesser(size, lesser(delta, largest(r))))
    return rho, with_sign(inner, r), tl.where(size <= delta, 0, size - delta) * factor


@triton.jit
def huber(r: tl.tensor, delta: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    return _scaled_huber(r, delta, 1)


@triton.jit
def smooth_l1(r: tl.tensor, beta: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    size = tl.abs(r)
    psi = tl.where(size < beta, r * (1 / greater(beta, constant(r, 2.0**-126, 2.0**-1022))), sign(r))
    return tl.abs(psi) * (size - 0.5 * lesser(size, beta)), psi, -0.5 * psi * psi


@triton.jit
def _hyperbola(r: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """r, clipped where √(1 + y²) equals |y|; y = r / scale for that r; and 1 / √(1 + y²)."""
    clipped = clip(r, lesser(scale * 1e18, largest(r)))
    y = clipped * (1 / scale)
    return clipped, y, tl.rsqrt(1 + y * y)


@triton.jit
def pseudo_huber(r: tl.tensor, delta: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    clipped, y, cosine = _hyperbola(r, delta)
    psi = clipped * cosine
    # ∂ρ/∂δ cubes the cosine, and with it the error of a GPU's rsqrt. One Newton step takes that error out.
    refined = cosine * (1.5 - 0.5 * ((1 + y * y) * cosine) * cosine)
    sine = y * refined
    tangent = sine / (1 + refined)
    return r * over(psi, 1 + cosine), psi, r * tangent * tangent * sine


@triton.jit
def cauchy(r: tl.tensor, c: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    inverse = 1 / c
    y = r * inverse
    infinite = tl.abs(y) == INF
    y = clip(y, constant(r, 2.0**125, 2.0**1021))
    _, f, p, k, ln2, cosine = split_log1p_square(y, ROUGH)
    sine = y * cosine
    rho = tl.where(infinite, INF, f * p + k * ln2)
    return rho, tl.where(infinite, 0, sine * cosine * (2 * inverse)), sine * (sine * (-2 * inverse))


@triton.jit
def tukey_biweight(r: tl.tensor, c: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    inverse = 1 / c
    clipped = clip(r, c)
    y = clipped * inverse
    v = (c - tl.abs(clipped)) * inverse * (1 + tl.abs(y))
    rho = clipped * (clipped * ((v * v + v) * (1 / 6) + 1 / 6))
    return rho, clipped * v * v, clipped * y * y * y * (v * (2 / 3) + 1 / 3)


@triton.jit
def barron_likelihood(
    r: tl.tensor, alpha: tl.tensor, scale: tl.tensor, offset: tl.tensor, ROUGH: tl.constexpr
) -> tl.tuple:
    rho, psi, d_alpha, d_scale = barron(r, alpha, scale, ROUGH)
    return rho + offset, psi, d_alpha, d_scale, tl.full(r.shape, 1, r.dtype)


@triton.jit
def log_cosh(r: tl.tensor, scale: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    size = tl.abs(r * scale)
    near = size < 1
    square = size * size
    decay = tl.exp2(size * (-2 * LOG2E))
    rho = tl.where(
        near,
        square * polynomial(square, LOG_COSH, ROUGH),
        size - LN2 + decay * polynomial(decay, LOG1P, ROUGH),
    )
    tanh = tl.where(near, size * polynomial(square, TANH, ROUGH), over(1 - decay, 1 + decay))
    return rho, with_sign(tanh * scale, r), tanh * tl.abs(r)


@triton.jit
def charbonnier(r: tl.tensor, eps: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    _, y, cosine = _hyperbola(r, eps)
    rho = greater(tl.abs(r), eps * ((1 + y * y) * cosine))
    return rho, y * cosine, eps / rho


@triton.jit
def _tilt(r: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.where(r < 0, 1 - level, level)


@triton.jit
def quantile(r: tl.tensor, level: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    psi = level + (0.5 * sign(r) - 0.5)
    return tl.abs(psi * r), psi, r


@triton.jit
def expectile(r: tl.tensor, level: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    half_psi = _tilt(r, level) * 2 * r
    return half_psi * r, 2 * half_psi, 2 * r * tl.abs(r)


@triton.jit
def quantile_huber(r: tl.tensor, level: tl.tensor, delta: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    rho, psi, d_delta = _scaled_huber(r, delta, _tilt(r, level))
    return rho, psi, with_sign(huber(r, delta, ROUGH)[0], r), d_delta


@triton.jit
def identity(r: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    return r, tl.full(r.shape, 1, r.dtype)


@triton.jit
def unit(r: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    return tl.full(r.shape, 1, r.dtype), tl.full(r.shape, 0, r.dtype)
