"""The families in torch: residual and parameters -> (ρ, ψ, ∂ρ/∂parameter, ...).

Each has a twin of the same name in `kernels/formulas.py`. `ops` does the operations whose best form differs between the
reference and the CPU engine. A NaN residual must make every result NaN, and an infinite one must give the limit.
Autograd never differentiates ρ, but it does differentiate the rest, so those must be written smoothly through r = 0:
no `abs` times `sign`. `torch.compile` cannot subtract a tensor subclass from a number, or divide a number by one.
"""

import math

import torch
from torch import Tensor

from ..core.arithmetic import (
    FAR,
    TAME,
    Arithmetic,
    as_tensor,
    at_most,
    is_tame,
    largest,
    log1p_square,
    scaled,
    select,
    smallest,
)
from ..core.types import Operand
from .barron import barron_curve
from .family import Curve, once


def mse(r: Tensor, ops: Arithmetic) -> Curve:
    """r²."""
    return lambda: r * r, lambda: r + r


def l1(r: Tensor, ops: Arithmetic) -> Curve:
    """|r|, with ψ(0) = 0."""
    return r.abs, lambda: ops.sign(r)


def _huber_factors(r: Tensor, delta: Operand, ops: Arithmetic) -> Curve:
    """Huber's ρ / ψ, then ψ and ∂ρ/∂δ."""
    psi, is_bounded = ops.clip(r, delta), ops.known_below(delta, largest(r))

    def reach() -> Tensor:
        return torch.add(r, psi if is_bounded else psi.clamp(-largest(r), largest(r)), alpha=-0.5)

    def d_delta() -> Tensor:
        return (r - psi).abs() if is_bounded else torch.where(r.abs() <= delta, 0, r.abs() - delta)

    return reach, lambda: psi, d_delta


def huber(r: Tensor, delta: Operand, ops: Arithmetic) -> Curve:
    """r²/2 up to δ, then δ(|r| - δ/2)."""
    reach, psi, d_delta = _huber_factors(r, delta, ops)
    return lambda: psi() * reach(), psi, d_delta


def smooth_l1(r: Tensor, beta: Operand, ops: Arithmetic) -> Curve:
    """Huber's loss over β, which is |r| at β = 0."""
    clipped = ops.clip(r, beta)
    # Some backends divide by a number through its reciprocal, which a subnormal β does not have.
    sharp = beta < smallest(r)
    psi = clipped / select(r, sharp, 1.0, beta)
    if not ops.known_never(sharp):
        psi = select(r, sharp, ops.sign(r), psi)
    return lambda: psi * torch.add(r, clipped, alpha=-0.5), lambda: psi, lambda: -0.5 * psi * psi


def pseudo_huber(r: Tensor, delta: Operand, ops: Arithmetic) -> Curve:
    """δ²(√(1 + (r/δ)²) - 1), which is r²/2 near 0. Multiplying out the root avoids the cancellation there."""
    clipped = ops.clip(r, at_most(delta * FAR, largest(r)))
    cosine = ops.squared_ratio(clipped, delta, plus=1.0).rsqrt()
    psi = clipped * cosine

    def d_delta() -> Tensor:
        sine = psi / delta
        tangent = sine / (1 + cosine)
        return r * tangent * tangent * sine

    return lambda: ops.over_temporary(psi, 1 + cosine) * r, lambda: psi, d_delta


def cauchy(r: Tensor, c: Operand, ops: Arithmetic) -> Curve:
    """log(1 + (r/c)²), which is (r/c)² near 0."""
    square = ops.squared_ratio(r, c)
    if is_tame(c) and ops.known_below(square, TAME**2):
        slope = once(lambda: ops.over_temporary(r, ops.multiply_add(square, c * c / 2, c * c / 2)))
        return square.log1p, slope, lambda: ops.product(r, slope(), -1 / c)

    far, held = None, r
    if not ops.known_below(square, FAR**2):
        far = square > float(FAR**2)
        held = torch.where(far, 0, r)
        square = ops.squared_ratio(held, c)

    def psi() -> Tensor:
        if far is None:
            return r / c / (1 + square) * (2 / c)
        return torch.where(far, 2, held / c) / torch.where(far, r, 1 + square) * select(r, far, 1.0, 2 / c)

    def d_c() -> Tensor:
        # y² can underflow, and y/c overflow, where the result does neither.
        root = held / c * (2 / c) ** 0.5
        slope = -root / (1 + square) * root
        return slope if far is None else torch.where(far, as_tensor(r, -2 / c), slope)

    return lambda: log1p_square(r, c, 1.0, square, far), psi, d_c


def tukey_biweight(r: Tensor, c: Operand, ops: Arithmetic) -> Curve:
    """c²/6 · (1 - v³) with v = 1 - (r/c)² up to c, then constant. Both differences are factored, so neither cancels."""
    clipped = ops.clip(r, c)
    # Near either threshold one of v's factors is small, and its subtraction is exact. Halved, neither overflows.
    if is_tame(c):
        v = ops.product(clipped - c, clipped + c, -1 / c**2)
    else:
        v = (ops.multiply_add(clipped, -0.5, c / 2) / (c / 2)) * (ops.multiply_add(clipped, 0.5, c / 2) / (c / 2))
    damped = clipped * v
    psi = damped * v

    def d_c() -> Tensor:
        y = clipped / c
        return clipped * y * y * y * (v * (2 / 3) + 1 / 3)

    return lambda: ops.product(clipped + damped + psi, clipped, 1 / 6), lambda: psi, d_c


def barron(r: Tensor, alpha: Operand, scale: Operand, ops: Arithmetic) -> Curve:
    """b/α · ((x²/b + 1)^(α/2) - 1) with x = r / scale and b = |α - 2|, which is x²/2 near 0."""
    return barron_curve(r, alpha, scale, wide=True, ops=ops)


def barron_likelihood(r: Tensor, alpha: Operand, scale: Operand, offset: Operand, ops: Arithmetic) -> Curve:
    """Barron's ρ for α in [0, 2] plus an offset, which the adaptive loss sets to log(scale) + log Z(α)."""
    rho, *slopes = barron_curve(r, alpha, scale, wide=False, ops=ops)
    return lambda: rho() + offset, *slopes, lambda: as_tensor(r, 1.0).expand_as(r)


def log_cosh(r: Tensor, scale: Operand, ops: Arithmetic) -> Curve:
    """log cosh(scale · r), which is (scale · r)²/2 near 0 and a straight line from 20 on."""
    x = scaled(r, scale)
    size = x.abs()
    curved = size if ops.known_below(size, 20) else size.clamp(max=20)
    rise = ops.expm1(curved)
    # cosh - 1, which leaves sinh when it is taken from `rise`.
    bend = rise * ops.over_temporary(rise, ops.multiply_add(rise, 2.0, 2.0))

    def rho() -> Tensor:
        return ops.log1p(bend) if curved is size else ops.log1p(bend) + (size - curved)

    def tanh() -> Tensor:
        # torch's own takes three times as long as the exponential that is already there.
        return x.tanh() if ops.differentiable else ops.over_temporary(rise - bend, 1 + bend).copysign_(x)

    return rho, lambda: scaled(tanh(), scale), lambda: tanh() * r


def charbonnier(r: Tensor, eps: Operand, ops: Arithmetic) -> Curve:
    """√(r² + eps²), with no overflow or underflow in the squares."""
    if is_tame(eps) and ops.known_below(square := ops.multiply_add(r, r, eps**2), TAME**2):
        root = square.sqrt_()
        return lambda: root, lambda: r / root, lambda: eps / root

    y = ops.clip(r / eps, FAR)
    cosine = ops.multiply_add(y, y, 1.0).rsqrt()

    def rho() -> Tensor:
        return torch.maximum(r.abs(), as_tensor(r, eps) / cosine)

    return rho, lambda: y * cosine, lambda: torch.where(y.abs() == FAR, eps / rho(), cosine)


def _tilt(r: Tensor, level: Operand, ops: Arithmetic) -> Tensor:
    """|level - [r < 0]|. Autograd would give `abs` no slope at a level of 0 or 1."""
    if ops.differentiable:
        return torch.where(r < 0, as_tensor(r, 1 - level), as_tensor(r, level))
    return (r.sign().clamp_(max=0) + level).abs_()


def _finite_where_free(r: Tensor, level: Operand, ops: Arithmetic) -> Tensor:
    """r, made finite on the side that a level of 0 or 1 leaves free, since 0 · ∞ would be NaN."""
    if ops.known_never((level == 0) | (level == 1)):
        return r
    low, high = select(r, level == 1, -largest(r), -math.inf), select(r, level == 0, largest(r), math.inf)
    return r.clamp(as_tensor(r, low), as_tensor(r, high))


def quantile(r: Tensor, level: Operand, ops: Arithmetic) -> Curve:
    """max(q·r, (q - 1)·r), with ψ(0) = q - 1/2."""
    psi = ops.multiply_add(ops.sign(r) - 1, 0.5, level)
    # Adding 0 turns -0 into 0.
    return lambda: ops.multiply_add(psi, _finite_where_free(r, level, ops), 0.0), lambda: psi, lambda: r


def expectile(r: Tensor, level: Operand, ops: Arithmetic) -> Curve:
    """2·|τ - [r < 0]|·r²."""
    held = _finite_where_free(r, level, ops)
    half_psi = _tilt(r, level, ops) * 2 * held
    return lambda: half_psi * held, lambda: half_psi + half_psi, lambda: 2 * r * r.abs()


def quantile_huber(r: Tensor, level: Operand, delta: Operand, ops: Arithmetic) -> Curve:
    """|q - [r < 0]| times Huber's loss. That factor joins the larger of ρ's other two, which keeps both in range."""
    held = _finite_where_free(r, level, ops)
    reach, psi, d_delta = _huber_factors(held, delta, ops)
    tilt = _tilt(r, level, ops)

    def d_level() -> Tensor:
        whole_reach, whole_psi, _ = (reach, psi, d_delta) if held is r else _huber_factors(r, delta, ops)
        return whole_psi().abs() * whole_reach()

    return lambda: tilt * reach() * psi(), lambda: tilt * psi(), d_level, lambda: tilt * d_delta()


def gaussian_nll(r: Tensor, var: Operand, eps: Operand, offset: Operand, ops: Arithmetic) -> Curve:
    """(log v + r²/v)/2 plus an offset, for v = max(var, eps). As in torch, derivatives pass through that floor."""
    var = as_tensor(r, var)
    v = var.detach().clamp(min=as_tensor(r, eps))
    if ops.differentiable:
        v = v + torch.where(var.isinf(), 0, var - var.detach())
    y = r / v

    def rho() -> Tensor:
        return ops.multiply_add(0.5 * r, y, ops.multiply_add(v.log(), 0.5, offset))

    return (
        rho,
        lambda: y,
        lambda: ops.multiply_add(-0.5 * y, y, 0.5 * v.reciprocal()),
        lambda: torch.zeros_like(r),
        lambda: torch.ones_like(r),
    )


def identity(r: Tensor, ops: Arithmetic) -> Curve:
    """r itself: the losses that `cvar` ranks."""
    return lambda: r, lambda: as_tensor(r, 1.0)


def one(r: Tensor, ops: Arithmetic) -> Curve:
    """1: its weighted sum is a mean's denominator."""
    return lambda: as_tensor(r, 1.0).expand_as(r), lambda: as_tensor(r, 0.0)
