"""The families in Triton: residual and parameters -> (ρ, ψ, ∂ρ/∂parameter, ...).

Each has a twin of the same name in `fusedloss/families/formulas.py`, which states its definition. The compiler drops
the results that a launch does not use and lifts work on the parameters out of the loop. A NaN residual must make every
result NaN, and an infinite one must give the limit. `HALF` is true where half-precision accuracy will do.
"""

import triton
import triton.language as tl

from fusedloss.core import tables

from .barron import barron_curve
from .custom import from_source as from_source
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
    log2,
    log2_1p_square,
    over,
    polynomial,
    sign,
    with_sign,
)

LOG_COSH = tl.constexpr(tables.LOG_COSH)
TANH = tl.constexpr(tables.TANH)


@triton.jit
def mse(r: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return r * r, 2 * r


@triton.jit
def l1(r: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.abs(r), sign(r)


@triton.jit
def _scaled_huber(r: tl.tensor, delta: tl.tensor, factor: tl.tensor) -> tl.tuple:
    """Huber's curve times a factor in [0, 1]. It joins the larger of ρ's two factors, which keeps both in range."""
    size = tl.abs(r)
    inner = lesser(size, delta)
    reach = size - 0.5 * lesser(size, lesser(delta, largest(r)))
    return inner * (reach * factor), with_sign(inner, r) * factor, tl.where(size <= delta, 0, size - delta) * factor


@triton.jit
def huber(r: tl.tensor, delta: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return _scaled_huber(r, delta, 1)


@triton.jit
def smooth_l1(r: tl.tensor, beta: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    size = tl.abs(r)
    psi = tl.where(size < beta, r * (1 / greater(beta, constant(r, 2.0**-126, 2.0**-1022))), sign(r))
    return tl.abs(psi) * (size - 0.5 * lesser(size, beta)), psi, -0.5 * psi * psi


@triton.jit
def pseudo_huber(r: tl.tensor, delta: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    clipped = clip(r, lesser(delta * FAR, largest(r)))
    y = clipped * (1 / delta)
    cosine = tl.rsqrt(1 + y * y)
    psi = clipped * cosine
    # ∂ρ/∂δ cubes the cosine, and with it the error of a GPU's rsqrt. One Newton step takes that error out.
    refined = cosine * (1.5 - 0.5 * ((1 + y * y) * cosine) * cosine)
    sine = y * refined
    tangent = sine / (1 + refined)
    return r * over(psi, 1 + cosine), psi, r * tangent * tangent * sine


@triton.jit
def cauchy(r: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    inverse = 1 / c
    y = r * inverse
    far = tl.abs(y) > FAR
    rho = log2_1p_square(r, tl.log2(c), far, y * y, 1.0, y * y, HALF) * LN2
    # Far out ψ is 2/r, which takes the same steps as 2/c · y/(1 + y²).
    root = tl.rsqrt(tl.where(far, tl.abs(r), 1 + y * y))
    sine = tl.where(far, 1, y * root)
    psi = tl.where(far, with_sign(2 * root, r), y * root * (2 * inverse)) * root
    return rho, psi, sine * (sine * (-2 * inverse))


@triton.jit
def tukey_biweight(r: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    inverse = 1 / c
    clipped = clip(r, c)
    y = clipped * inverse
    v = (c - tl.abs(clipped)) * inverse * (1 + tl.abs(y))
    rho = clipped * (clipped * ((v * v + v) * (1 / 6) + 1 / 6))
    return rho, clipped * v * v, clipped * y * y * y * (v * (2 / 3) + 1 / 3)


@triton.jit
def barron(r: tl.tensor, alpha: tl.tensor, scale: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return barron_curve(r, alpha, scale, tl.zeros_like(scale), True, HALF)


@triton.jit
def barron_likelihood(
    r: tl.tensor, alpha: tl.tensor, scale: tl.tensor, offset: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    rho, psi, d_alpha, d_scale = barron_curve(r, alpha, scale, offset, False, HALF)
    return rho, psi, d_alpha, d_scale, tl.full(r.shape, 1, r.dtype)


@triton.jit
def log_cosh(r: tl.tensor, scale: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    size = tl.abs(r * scale)
    near = size < 1
    square = size * size
    decay = tl.exp2(size * (-2 * LOG2E))
    rho = tl.where(near, square * polynomial(square, LOG_COSH, HALF), size + (log2(1 + decay) - 1) * LN2)
    tanh = tl.where(near, size * polynomial(square, TANH, HALF), over(1 - decay, 1 + decay))
    return rho, with_sign(tanh * scale, r), tanh * tl.abs(r)


@triton.jit
def charbonnier(r: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    y = clip(r * (1 / eps), tl.full((), FAR, r.dtype))
    cosine = tl.rsqrt(1 + y * y)
    rho = greater(tl.abs(r), eps * ((1 + y * y) * cosine))
    return rho, y * cosine, tl.where(tl.abs(y) == FAR, eps / tl.abs(r), cosine)


@triton.jit
def _tilt(r: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.where(r < 0, 1 - level, level)


@triton.jit
def _finite_where_free(r: tl.tensor, level: tl.tensor) -> tl.tensor:
    low = tl.where(level == 1, -largest(r), -INF)
    return lesser(greater(r, low), tl.where(level == 0, largest(r), INF))


@triton.jit
def quantile(r: tl.tensor, level: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    psi = level + (0.5 * sign(r) - 0.5)
    return tl.abs(psi * _finite_where_free(r, level)), psi, r


@triton.jit
def expectile(r: tl.tensor, level: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    held = _finite_where_free(r, level)
    half_psi = _tilt(r, level) * 2 * held
    return half_psi * held, 2 * half_psi, 2 * r * tl.abs(r)


@triton.jit
def quantile_huber(r: tl.tensor, level: tl.tensor, delta: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    rho, psi, d_delta = _scaled_huber(_finite_where_free(r, level), delta, _tilt(r, level))
    return rho, psi, with_sign(huber(r, delta, HALF)[0], r), d_delta


@triton.jit
def gaussian_nll(r: tl.tensor, var: tl.tensor, eps: tl.tensor, offset: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    v = greater(var, eps)
    y = r / v
    # Near v = 1 the result may be small, and the one-instruction `log2` is accurate only in absolute terms.
    rho = 0.5 * r * y + (tl.log2(v) * (0.5 * LN2) + offset)
    return rho, y, 0.5 / v - 0.5 * y * y, tl.full(r.shape, 0, r.dtype), tl.full(r.shape, 1, r.dtype)


@triton.jit
def identity(r: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return r, tl.full(r.shape, 1, r.dtype)


@triton.jit
def one(r: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.full(r.shape, 1, r.dtype), tl.full(r.shape, 0, r.dtype)
