"""The operations that the torch formulas are written in. Their parameters may be numbers or tensors.

A formula is handed an `Arithmetic`, which does those operations that have more than one good form. The one here suits
the reference, and `cpu/arithmetic.py` has the CPU engine's.

No formula may read a float from a global. Under `torch.compile(dynamic=True)` that float would become a symbol, which
crashes the second autograd function that uses it. So `FAR` is an int, and tables come through `row`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from . import probes, tables
from .types import Operand

# Beyond this size 1 + y² equals y² in every dtype, and up to it y² stays far from overflow.
FAR = 2**60
# Products of up to four numbers between this and its reciprocal stay within float32's range, and need no care.
TAME = 2**30

_Same = TypeVar("_Same", bound=Operand)


class Arithmetic:
    """On whole tensors. It reads no value, and autograd can differentiate all that it does."""

    differentiable = True
    # Whether it is the CPU engine's, where a formula may write over its own temporaries.
    in_block = False

    def clip(self, x: Tensor, bound: Operand) -> Tensor:
        """`x` within ±bound, with a slope of 1 at the bound itself."""
        bound = as_tensor(x, bound)
        return torch.where(x > bound, bound, torch.where(x < -bound, -bound, x))

    def known_below(self, x: Operand, limit: float) -> bool:
        """True only if all of `x` is below `limit`, so that the care for larger values can be skipped."""
        return not isinstance(x, Tensor) and x < limit

    def known_within(self, x: Operand, low: float, high: float) -> bool:
        """True only if all of `x` lies in this closed interval, and so none of it is NaN."""
        return not isinstance(x, Tensor) and low <= x <= high

    def known_never(self, condition: Tensor | bool) -> bool:
        """True only if a condition on the parameters holds nowhere."""
        return not isinstance(condition, Tensor) and not condition

    def indicator(self, compare: Callable[..., Tensor], x: Tensor, other: Operand) -> Tensor:
        """A comparison as 0 or 1 in the dtype of `x`."""
        return compare(x, other).to(x.dtype)

    def blend(self, flag: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """`torch.where` on an indicator, for two sides that are finite everywhere."""
        return torch.where(flag > 0, chosen, other)

    def condition(self, compare: Callable[..., Tensor], x: Tensor, other: Tensor) -> Tensor:
        """A comparison for `choose`. It is 0 or 1, in a dtype that has `&`, `|` and `^`."""
        return compare(x, other)

    def choose(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """`torch.where` on a condition. Unlike `blend`, it takes sides that are not finite."""
        return torch.where(condition, chosen, other)

    def sign(self, x: Tensor) -> Tensor:
        """`torch.sign`, except that NaN stays NaN."""
        return x.sign() if self.known_below(x, math.inf) else x.sign() + x.detach().clamp(0, 0)

    def multiply_add(self, a: Tensor, b: Operand, c: Operand) -> Tensor:
        return a * b + c

    def product(self, a: Tensor, b: Tensor, factor: Operand, plus: float = 0.0) -> Tensor:
        """(factor · a) · b, in that order, plus a number."""
        return factor * a * b + plus if plus else factor * a * b

    def over_temporary(self, x: Tensor, divisor: Tensor) -> Tensor:
        """x / divisor, for a divisor of the result's shape that nothing else will read."""
        return x / divisor

    def squared_ratio(self, x: Tensor, scale: Operand, plus: float = 0.0) -> Tensor:
        """(x / scale)², plus a number."""
        if is_tame(scale):
            return self.product(x, x, 1 / scale**2, plus)
        ratio = x / scale
        return self.product(ratio, ratio, 1.0, plus)

    def expm1(self, x: Tensor) -> Tensor:
        return x.expm1()

    def log1p(self, x: Tensor) -> Tensor:
        """For an `x` of at least 0."""
        return x.log1p()

    def polynomial(self, x: Tensor, coefficients: Sequence[Operand]) -> Tensor:
        """Highest power first."""
        result = self.multiply_add(x, coefficients[0], coefficients[1])
        for coefficient in coefficients[2:]:
            result = self.multiply_add(result, x, coefficient)
        return result


class TracedArithmetic(Arithmetic):
    """For a graph that a compiler may meet."""

    def expm1(self, x: Tensor) -> Tensor:
        # Inductor's vectorised loops compute `Tensor.expm1` as exp(x) - 1.
        small = x.abs() < cast(float, _entry("EXPREL_REACH", 1))
        held = torch.where(small, x, 0)
        return torch.where(small, held * self.polynomial(held, row("EXPREL", x)), (x * log2e()).exp2() - 1)

    def log1p(self, x: Tensor) -> Tensor:
        # There `Tensor.log1p` is slower than this.
        return (1 + x).log() + _rounded_off(x)


class CompiledArithmetic(TracedArithmetic):
    """For the forward of a compiled graph, which has a backward of its own."""

    differentiable = False


EAGER, TRACED, COMPILED = Arithmetic(), TracedArithmetic(), CompiledArithmetic()


def is_tame(x: Operand) -> bool:
    """Whether a parameter is a number of ordinary size."""
    return not isinstance(x, Tensor) and 1 / TAME < x < TAME


def at_most(x: Operand, bound: float) -> Operand:
    return x.clamp(max=bound) if isinstance(x, Tensor) else min(x, bound)


def at_least(x: Operand, bound: float) -> Operand:
    return x.clamp(min=bound) if isinstance(x, Tensor) else max(x, bound)


def scaled(x: Tensor, factor: Operand) -> Tensor:
    """x · factor, which may be `x` itself."""
    return x if type(factor) is float and factor == 1 else x * factor


def magnitude(x: Operand) -> Operand:
    return x.abs() if isinstance(x, Tensor) else abs(x)


def largest(like: Tensor) -> float:
    return torch.finfo(like.dtype).max


def smallest(like: Tensor) -> float:
    """The least normal number."""
    return torch.finfo(like.dtype).tiny


def as_tensor(like: Tensor, x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=like.dtype, device=like.device)


def select(like: Tensor, condition: Tensor | bool, chosen: _Same, other: _Same) -> _Same | Tensor:
    """`torch.where` for parameters. A tensor result has the dtype of `like`."""
    if not isinstance(condition, Tensor):
        return chosen if condition else other
    return torch.where(condition, as_tensor(like, chosen), as_tensor(like, other))


def log2e() -> float:
    return 1 / math.log(2)


@probes.constant
def _entry(table: str, precision: int) -> tuple[float, ...] | float:
    return getattr(tables, table)[precision]


def row(table: str, like: Tensor) -> tuple[float, ...]:
    """The coefficients in a table of `tables.py` for the dtype of `like`."""
    return cast(tuple[float, ...], _entry(table, 2 if like.dtype == torch.float64 else 1))


def log1p_square(r: Tensor, scale: Operand, b: Operand, u: Tensor, far: Tensor | None) -> Tensor:
    """log(1 + u) for u = (r / scale)² / b, with one logarithm.

    Where `far` holds, u is not used, and even r / scale may overflow.
    """
    if far is None:
        return u.log1p()
    shift = 2 * as_tensor(r, scale).log() + as_tensor(r, b).log()
    log = torch.where(far, r.abs(), 1 + u).log()
    return torch.where(far, 2 * log - shift, log + _rounded_off(u))


def _rounded_off(u: Tensor) -> Tensor:
    """What log(1 + u) loses because that sum is rounded. From 1 on it does not matter."""
    return torch.where(u < 1, u - (1 + u - 1), 0)


def widest(device: torch.device) -> torch.dtype:
    """The most precise dtype that a device computes in."""
    return torch.float32 if device.type == "mps" else torch.float64


def divide(total: Tensor, denominator: Tensor) -> Tensor:
    """A mean, which is 0 where there is nothing to average."""
    empty = denominator == 0
    with probes.saved_exactly():
        return torch.where(empty, 0, total / torch.where(empty, 1, denominator))
