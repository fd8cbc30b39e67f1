"""The families in torch: residual and parameters -> (ρ, ψ, ∂ρ/∂parameter, ...).

Each has a twin of the same name in `kernels/formulas.py`. A NaN residual must make every result NaN, and an infinite
one must give the limit. Autograd never differentiates ρ, but it does differentiate the rest, so those must be
written smoothly through r = 0: no `abs` times `sign`.
"""

import torch
from torch import Tensor

from .barron import barron
from .elementary import (
    FAR,
    Curve,
    Value,
    as_tensor,
    at_most,
    clip,
    in_block,
    known_below,
    known_never,
    largest,
    log1p_square,
    multiply_add,
    select,
    sign,
)


def mse(r: Tensor) -> Curve:
    """r²."""
    return lambda: r * r, lambda: r + r


def l1(r: Tensor) -> Curve:
    """|r|, with ψ(0) = 0."""
    return r.abs, lambda: sign(r)


def _huber_factors(r: Tensor, delta: Value) -> Curve:
    """Huber's ρ / ψ, then ψ and ∂ρ/∂δ."""
    psi = clip(r, delta)

    def reach() -> Tensor:
        finite = psi if known_below(delta, largest(r)) else psi.clamp(-largest(r), largest(r))
        return torch.add(r, finite, alpha=-0.5)

    return reach, lambda: psi, lambda: torch.where(r.abs() <= delta, 0, r.abs() - delta)


def huber(r: Tensor, delta: Value) -> Curve:
    """r²/2 up to δ, then δ(|r| - δ/2)."""
    reach, psi, d_delta = _huber_factors(r, delta)
    return lambda: psi() * reach(), psi, d_delta


def smooth_l1(r: Tensor, beta: Value) -> Curve:
    """Huber's loss over β, which is |r| at β = 0."""
    clipped = clip(r, beta)
    psi = clipped / select(r, beta == 0, 1.0, beta)
    if not known_never(beta == 0):
        psi = select(r, beta == 0, sign(r), psi)
    return lambda: psi * torch.add(r, clipped, alpha=-0.5), lambda: psi, lambda: -0.5 * psi * psi


def _hyperbola(r: Tensor, scale: Value) -> tuple[Tensor, Tensor, Tensor]:
    """r, clipped where √(1 + y²) equals |y|; y = r / scale for that r; and 1 / √(1 + y²)."""
    clipped = clip(r, at_most(scale * 1e18, largest(r)))
    y = clipped / scale
    return clipped, y, multiply_add(y, y, 1.0).rsqrt()


def pseudo_huber(r: Tensor, delta: Value) -> Curve:
    """δ²(√(1 + (r/δ)²) - 1), which is r²/2 near 0. Multiplying out the root avoids the cancellation there."""
    clipped, y, cosine = _hyperbola(r, delta)
    psi = clipped * cosine

    def d_delta() -> Tensor:
        sine = y * cosine
        tangent = sine / (1 + cosine)
        return r * tangent * tangent * sine

    return lambda: psi / (1 + cosine) * r, lambda: psi, d_delta


def cauchy(r: Tensor, c: Value) -> Curve:
    """log(1 + (r/c)²), which is (r/c)² near 0."""
    y = r / c
    square = y * y
    tame = known_below(square, FAR**2)

    def psi() -> Tensor:
        if tame:
            return y / (1 + square) * (2 / c)
        far = y.abs() > FAR
        near = torch.where(far, 1, y)
        return near / torch.where(far, y, 1 + near * near) * (2 / c)

    def d_c() -> Tensor:
        bounded = square if tame else clip(y, FAR).square()
        return bounded / (1 + bounded) * (-2 / c)

    return lambda: log1p_square(y, square, tame), psi, d_c


def tukey_biweight(r: Tensor, c: Value) -> Curve:
    """c²/6 · (1 - v³) with v = 1 - (r/c)² up to c, then constant. Both differences are factored, so neither cancels."""
    clipped = clip(r, c)
    # Near either threshold one of these factors is small, and its subtraction is exact.
    v = ((c - clipped) / c) * ((c + clipped) / c)
    square = v * v

    def d_c() -> Tensor:
        y = clipped / c
        return clipped * y * y * y * (v * (2 / 3) + 1 / 3)

    return lambda: multiply_add(square + v, 1 / 6, 1 / 6) * clipped * clipped, lambda: clipped * square, d_c


def barron_likelihood(r: Tensor, alpha: Value, scale: Value, offset: Value) -> Curve:
    """Barron's ρ plus an offset, which the adaptive loss sets to log(scale) + log Z(α)."""
    rho, *slopes = barron(r, alpha, scale)
    return lambda: rho() + offset, *slopes, lambda: torch.ones_like(r)


def log_cosh(r: Tensor, scale: Value) -> Curve:
    """log cosh(scale · r), which is (scale · r)²/2 near 0 and a straight line from 20 on."""
    x = r * scale
    size = x.abs()
    curved = size.clamp(max=20)
    rise = curved.expm1()

    def rho() -> Tensor:
        return (rise * (rise / multiply_add(rise, 2.0, 2.0))).log1p() + (size - curved)

    def tanh() -> Tensor:
        if not in_block():
            return x.tanh()
        # torch's own takes three times as long as the exponential that is already there.
        doubled = rise * (rise + 2)
        return (doubled / (doubled + 2)).copysign(x)

    return rho, lambda: tanh() * scale, lambda: tanh() * r


def charbonnier(r: Tensor, eps: Value) -> Curve:
    """√(r² + eps²), with no overflow or underflow in the squares."""
    _, y, cosine = _hyperbola(r, eps)

    def rho() -> Tensor:
        return torch.maximum(r.abs(), eps / cosine)

    return rho, lambda: y * cosine, lambda: torch.where(y.abs() > FAR, eps / rho(), cosine)


def _tilt(r: Tensor, level: Value) -> Tensor:
    """|level - [r < 0]|."""
    return (r.sign().clamp(max=0) + level).abs()


def quantile(r: Tensor, level: Value) -> Curve:
    """max(q·r, (q - 1)·r), with ψ(0) = q - 1/2."""
    psi = multiply_add(sign(r) - 1, 0.5, level)
    return lambda: (psi * r).abs(), lambda: psi, lambda: r


def expectile(r: Tensor, level: Value) -> Curve:
    """2·|τ - [r < 0]|·r²."""
    half_psi = _tilt(r, level) * 2 * r
    return lambda: half_psi * r, lambda: half_psi + half_psi, lambda: 2 * r * r.abs()


def quantile_huber(r: Tensor, level: Value, delta: Value) -> Curve:
    """|q - [r < 0]| times Huber's loss."""
    reach, psi, d_delta = _huber_factors(r, delta)
    tilt = _tilt(r, level)
    tilted = tilt * psi()
    return lambda: tilted * reach(), lambda: tilted, lambda: psi().abs() * reach(), lambda: tilt * d_delta()


def identity(r: Tensor) -> Curve:
    """r itself: the losses that `cvar` ranks."""
    return lambda: r, lambda: as_tensor(r, 1.0)


def unit(r: Tensor) -> Curve:
    """1: its weighted sum is a mean's denominator."""
    return lambda: as_tensor(r, 1.0).expand_as(r), lambda: as_tensor(r, 0.0)
