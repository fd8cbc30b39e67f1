"""The Triton formula of a user's ρ: the functions that it may call, and the step from its source to a jitted function.

Unlike those in `elementary.py`, these take any argument, and give what torch gives at 0, ±∞ and NaN.
"""

import hashlib
import linecache
import math

import triton
import triton.language as tl

from fusedloss.core import tables

from .elementary import INF, LN2, clip, constant, greater, lesser, log2, polynomial, row, with_sign  # noqa: F401

EXPREL, EXPREL_REACH = tl.constexpr(tables.EXPREL), tl.constexpr(tables.EXPREL_REACH)
TANH = tl.constexpr(tables.TANH)
# Taylor series in the form of `tables.py`: log(1 + x) / x for |x| < 1/4, and sin(√x) / √x for √x up to π/2.
LOG1P = tl.constexpr((tuple((-1) ** n / (n + 1) for n in reversed(range(10))),) * 2)
SIN = tl.constexpr(
    tuple(tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(terms))) for terms in (7, 7, 11))
)
# π is the sum of these. The first two have 26 bits, so their products with a number of half turns are exact.
PI = tl.constexpr((3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16))


def from_source(source: str) -> triton.KernelInterface:
    """The function `formula` in `source`, as a member of this module. Its name is then a hash of that source."""
    name = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    if name not in globals():
        source, file = source.replace("formula", name, 1), f"<{name}>"
        # Triton reads a function's source through `inspect`, which looks here.
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        defined: dict[str, object] = {}
        exec(compile(source, file, "exec"), globals(), defined)
        globals()[name] = triton.jit(defined[name])
    return globals()[name]


@triton.jit
def sign_or_zero(x: tl.tensor) -> tl.tensor:
    """-1 or 1, or 0 where `x` is 0 or NaN."""
    return with_sign(tl.where(tl.abs(x) > 0, 1.0, 0.0).to(x.dtype), x)


@triton.jit
def times_sign(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`factor` times the sign of `x`, or `x` itself where it is 0 or NaN."""
    BITS: tl.constexpr = tl.uint64 if x.dtype == tl.float64 else tl.uint32
    sign_bit = x.to(BITS, bitcast=True) & tl.full((), 1 << (BITS.primitive_bitwidth - 1), BITS)
    return tl.where(tl.abs(x) > 0, (factor.to(BITS, bitcast=True) ^ sign_bit).to(x.dtype, bitcast=True), x)


@triton.jit
def times_reciprocal(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """x / divisor. In float32 a GPU multiplies by the reciprocal anyway, and here that can leave the loop."""
    if x.dtype == tl.float64:
        return x / divisor
    else:
        return x * (1 / divisor)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, so that √(r² + ε²) - ε is 0 at 0."""
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """The instruction takes a subnormal number for 0."""
    small = tl.abs(x) < 2.0**-100
    return tl.rsqrt(x * tl.where(small, 2.0**64, 1.0)) * tl.where(small, 2.0**32, 1.0)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < row(EXPREL_REACH, x.dtype, False), x * polynomial(x, EXPREL, False), tl.exp(x) - 1)


@triton.jit
def _float32_log(u: tl.tensor, excess: tl.tensor, log2_u: tl.tensor) -> tl.tensor:
    """log u, given u - 1 and log₂|u|. Near 1 the latter has few correct digits."""
    far = log2_u * tl.where(u < 0, INF - INF, LN2)
    return tl.where(tl.abs(excess) < 0.25, excess * polynomial(excess, LOG1P, False), far)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.log(x)
    else:
        return _float32_log(x, x - 1, tl.where(x < 2.0**-126, log2(x * 2.0**24) - 24, log2(x)))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    u = 1 + x
    if x.dtype == tl.float64:
        # The second term makes up for the rounding of u.
        return tl.log(u) + tl.where(tl.abs(x) < 0.75, (x - (u - 1)) / u, 0)
    else:
        return _float32_log(u, x, log2(u))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(tl.abs(x) < 1, x * polynomial(x * x, TANH, False), with_sign(1 - 2 * decay / (1 + decay), x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    lower = decay / (1 + decay)
    return tl.where(x < 0, lower, 1 - lower)


@triton.jit
def _is_odd(whole: tl.tensor) -> tl.tensor:
    return whole - 2 * tl.floor(0.5 * whole) == 1


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    size = tl.exp2(y * tl.log2(tl.abs(x)))
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, size)
    has_no_root = (x < 0) & (x > -INF) & (tl.floor(y) != y)
    return tl.where(has_no_root, INF - INF, tl.where(_is_odd(y), with_sign(size, x), size))


@triton.jit
def _sine(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """sin(x + SHIFT · π). `tl.sin` keeps a table in local memory for huge arguments, which slows the whole kernel."""
    wide = x.to(tl.float64)
    half_turns = tl.floor(wide * (1 / (PI[0] + PI[1])) + (SHIFT + 0.5))
    for i in tl.static_range(3):
        wide -= (half_turns - SHIFT) * PI[i]
    # Only an argument too large to have a phase leaves more than π/2.
    rest = clip(wide.to(x.dtype), constant(x, 1.5708, 1.5708))
    sine = rest * polynomial(rest * rest, SIN, False)
    return tl.where(_is_odd(half_turns), -sine, sine)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return _sine(x, 0.0)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return _sine(x, 0.5)
