"""Elementary functions for the Triton formulas.

They use no libdevice call that the interpreter lacks, so it runs what a GPU runs. `ROUGH` allows the shorter
polynomials that half-precision results need. A bare float literal is float32 wherever Triton makes a tensor of
it, so constants that must hold in float64 go through `constant`.
"""

import math

import triton
import triton.language as tl

from . import tables

LOG1P = tl.constexpr(tables.LOG1P)
LN2 = tl.constexpr(math.log(2))
LOG2E = tl.constexpr(1 / math.log(2))
INF = tl.constexpr(math.inf)
# NaN is spelled INF - INF: Triton checks at each launch that its globals still equal themselves.


@triton.constexpr_function
def float_type(double: bool) -> tl.dtype:
    return tl.float64 if double else tl.float32


@triton.jit
def constant(like: tl.tensor, SINGLE: tl.constexpr, DOUBLE: tl.constexpr) -> tl.tensor:
    """One of two numbers, by the dtype of `like`."""
    if like.dtype == tl.float64:
        return tl.full((), DOUBLE, tl.float64)
    else:
        return tl.full((), SINGLE, tl.float32)


@triton.jit
def largest(like: tl.tensor) -> tl.tensor:
    return constant(like, 3.4028234663852886e38, 1.7976931348623157e308)


@triton.jit
def both(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a & b`. The interpreter cannot broadcast a scalar comparison of floats under `&`."""
    return tl.where(a, b, False)


@triton.jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clip(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return with_sign(lesser(tl.abs(x), bound), x)


@triton.jit
def with_sign(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A magnitude whose sign bit is clear, given the sign of `x`."""
    BITS: tl.constexpr = tl.uint64 if x.dtype == tl.float64 else tl.uint32
    sign_bit = tl.full((), 1 << (BITS.primitive_bitwidth - 1), BITS)
    return (magnitude.to(BITS, bitcast=True) | (x.to(BITS, bitcast=True) & sign_bit)).to(x.dtype, bitcast=True)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    """-1 or 1, or `x` itself where it is 0 or NaN."""
    return tl.where(tl.abs(x) > 0, with_sign(tl.full((), 1, x.dtype), x), x)


@triton.jit
def over(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Division by a positive normal number. In float32 it takes 3 instructions, where `/` takes about 8."""
    if denominator.dtype == tl.float64:
        return numerator / denominator
    else:
        root = tl.rsqrt(denominator)
        return numerator * root * root


@triton.constexpr_function
def row(table: tuple, dtype: tl.dtype, rough: bool) -> tuple[float, ...]:
    """The coefficients in a table of `tables.py` for this precision."""
    return table[2 if dtype == tl.float64 else 0 if rough else 1]


def rescaled(table: tuple[tuple[float, ...], ...], inner: float, outer: float) -> tl.constexpr:
    """The table of `outer * p(inner * x)`, which saves those two multiplications."""
    return tl.constexpr(tuple(tuple(outer * c * inner ** (len(p) - 1 - i) for i, c in enumerate(p)) for p in table))


@triton.jit
def polynomial(x: tl.tensor, TABLE: tl.constexpr, ROUGH: tl.constexpr) -> tl.tensor:
    COEFFICIENTS: tl.constexpr = row(TABLE, x.dtype, ROUGH)
    result = x * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, len(COEFFICIENTS)):
        result = result * x + COEFFICIENTS[i]
    return result


@triton.jit
def split_log1p_square(y: tl.tensor, ROUGH: tl.constexpr) -> tl.tuple:
    """log(1 + y²) as `f * p + k * unit`, with no overflow up to |y| = 2¹²⁵ (float64: 2¹⁰²¹).

    Returns (near, f, p, k, unit, 1 / √(1 + y²)). Where `near` holds, NaN included, f is y² itself and k is 0.
    """
    DOUBLE: tl.constexpr = y.dtype == tl.float64
    BITS: tl.constexpr = tl.int64 if DOUBLE else tl.int32
    MANTISSA: tl.constexpr = 52 if DOUBLE else 23
    # 1 + y² is formed at the bottom of the exponent range, which leaves all of that range for y².
    shrink = constant(y, 2.0**-62, 2.0**-510)
    one = shrink * shrink
    shrunk = y * shrink
    total = tl.fma(shrunk, shrunk, one)
    near = ~(total >= one * 1.4142135623730951)
    bits = total.to(BITS, bitcast=True)
    exponent = (bits - (one * 0.7071067811865476).to(BITS, bitcast=True)) & -(1 << MANTISSA)
    unshrink = tl.full((), 1, y.dtype).to(BITS, bitcast=True) - one.to(BITS, bitcast=True)
    f = tl.where(near, y * y, (bits - exponent + unshrink).to(y.dtype, bitcast=True) - 1)
    unit = tl.full((), LN2 / (1 << MANTISSA), y.dtype)
    return near, f, polynomial(f, LOG1P, ROUGH), exponent.to(y.dtype), unit, tl.rsqrt(total) * shrink


@triton.jit
def narrow(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`values` in the dtype that `pointer` stores. The way from float64 to half precision leads through float32."""
    if pointer.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return values.to(pointer.dtype.element_ty)
