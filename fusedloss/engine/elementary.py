"""Helpers for the torch formulas, whose parameters may be numbers or tensors.

On the CPU `torch.where` costs as much as 25 multiplications, and a comparison as much as 4, so inside the CPU
engine these avoid both, and look at the values to skip care that is not needed. The reference reads no tensor.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import tables
from . import probes

LOG2E = 1 / math.log(2)
Value = Tensor | float
# ρ, ψ and then ∂ρ/∂parameter for each parameter, each computed when it is called.
Curve = tuple[Callable[[], Any], ...]

# Beyond this size 1 + y² equals y² in every dtype, and up to it y² stays far from overflow.
FAR = 2.0**60


class _Thread(threading.local):
    in_block = False
    # `fusedloss.testing` sets this, so that a float64 reference rounds numeric parameters as the checked call does.
    number_dtype: torch.dtype | None = None


thread = _Thread()


def in_block() -> bool:
    """Whether the CPU engine is at work: values can be read freely, and nothing is differentiated or traced."""
    return not torch.compiler.is_compiling() and thread.in_block


def at_most(x: Any, bound: float) -> Any:
    return x.clamp(max=bound) if isinstance(x, Tensor) else min(x, bound)


def at_least(x: Any, bound: float) -> Any:
    return x.clamp(min=bound) if isinstance(x, Tensor) else max(x, bound)


def magnitude(x: Value) -> Value:
    return x.abs() if isinstance(x, Tensor) else abs(x)


def clip(x: Tensor, bound: Value) -> Tensor:
    """`x` within ±bound, with a slope of 1 at the bound itself."""
    if not in_block():
        bound = as_tensor(x, bound)
        return torch.where(x > bound, bound, torch.where(x < -bound, -bound, x))
    return x.clamp(max=bound).clamp_(min=-bound) if isinstance(bound, Tensor) else x.clamp(-bound, bound)


def largest(like: Tensor) -> float:
    return torch.finfo(like.dtype).max


def smallest(like: Tensor) -> float:
    """The least normal number."""
    return torch.finfo(like.dtype).tiny


def as_tensor(like: Tensor, x: Value) -> Tensor:
    return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=like.dtype, device=like.device)


def select(like: Tensor, condition: Tensor | bool, chosen: Value, other: Value) -> Any:
    """`torch.where` for parameters. A tensor result has the dtype of `like`."""
    if not isinstance(condition, Tensor):
        return chosen if condition else other
    return torch.where(condition, as_tensor(like, chosen), as_tensor(like, other))


def known_below(x: Value, limit: float) -> bool:
    """True only if all of `x` is below `limit`, so that the care for larger values can be skipped."""
    if not isinstance(x, Tensor):
        return x < limit
    return in_block() and x.amax().item() < limit


def known_never(condition: Tensor | bool) -> bool:
    """True only if a condition on the parameters holds nowhere."""
    if not isinstance(condition, Tensor):
        return not condition
    return in_block() and not condition.any()


def indicator(compare: Callable[..., Tensor], x: Tensor, other: Value) -> Tensor:
    """A comparison as 0 or 1 in the dtype of `x`."""
    if in_block():
        return compare(x, other, out=torch.empty_like(x))
    return compare(x, other).to(x.dtype)


def multiply_add(a: Tensor, b: Value, c: Value) -> Tensor:
    """a · b + c, in one pass where that is up to us."""
    if not in_block():
        return a * b + c
    c = as_tensor(a, c)
    return torch.addcmul(c, a, b) if isinstance(b, Tensor) else torch.add(c, a, alpha=b)


def square_over(x: Tensor, divisor: Value) -> Tensor:
    """x² / divisor, in one pass where that is up to us."""
    if isinstance(divisor, Tensor) or not in_block():
        return x * x / divisor
    return torch.addcmul(as_tensor(x, 0.0), x, x, value=1 / divisor)


def blend(flag: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where` on an indicator, for two sides that are finite everywhere."""
    return torch.lerp(other, chosen, flag) if in_block() else torch.where(flag > 0, chosen, other)


def row(table: tuple[tuple[float, ...], ...], like: Tensor) -> tuple[float, ...]:
    """The coefficients in a table of `kernels/tables.py` for the dtype of `like`."""
    return table[2 if like.dtype == torch.float64 else 1]


def polynomial(x: Tensor, coefficients: Sequence[Value]) -> Tensor:
    """Highest power first."""
    result = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = multiply_add(result, x, coefficient)
    return result


def log1p_square(r: Tensor, scale: Value, b: Value, u: Tensor, far: Tensor | None) -> Tensor:
    """log(1 + u) for u = (r / scale)² / b, with one logarithm.

    Where `far` holds, u is not used. Even r / scale may overflow there, but its square root cannot.
    """
    if far is None:
        return u.log1p()
    root = r.abs().clamp(min=smallest(r)).sqrt() * scale**-0.5
    log = torch.where(far, root - 1, u).log1p()
    return torch.where(far, 4 * log - as_tensor(r, b).log(), log)


def expm1(x: Tensor) -> Tensor:
    """eˣ - 1. Inductor's vectorised loops compute `Tensor.expm1` as exp(x) - 1, so no traced graph may hold it."""
    if in_block() or probes.is_eager():
        return x.expm1()
    small = x.abs() < tables.EXPREL_REACH[1]
    held = torch.where(small, x, 0)
    return torch.where(small, held * polynomial(held, row(tables.EXPREL, x)), (x * LOG2E).exp2() - 1)


def sign(x: Tensor) -> Tensor:
    """`torch.sign`, except that NaN stays NaN."""
    return x.sign() + x.detach().clamp(0, 0)


def widest(device: torch.device) -> torch.dtype:
    """The most precise dtype that a device computes in."""
    return torch.float32 if device.type == "mps" else torch.float64
