"""Elementary functions for the Triton formulas.

Apart from `log2`, they use nothing that the interpreter lacks, so it runs what a GPU runs. `HALF` allows the shorter
polynomials that half-precision results need. A bare float literal is float32 wherever Triton makes a tensor of
it, so constants that must hold in float64 go through `constant`.
"""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fusedloss.core import tables

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LN2 = tl.constexpr(math.log(2))
LOG2E = tl.constexpr(1 / math.log(2))
INF = tl.constexpr(math.inf)
# From this size of y on, 1 + y² equals y² in every dtype, and up to it y² does not overflow.
FAR = tl.constexpr(2.0**60)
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


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """log₂|x| for a normal x, within 2⁻²² · max(1, |result|). It is one instruction, and `tl.log2` a polynomial."""
    if x.dtype != tl.float64 and not INTERPRETED and is_cuda():
        PTX: tl.constexpr = "abs.f32 $0, $1; lg2.approx.ftz.f32 $0, $0;"
        return tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return tl.log2(tl.abs(x))


@triton.constexpr_function
def row(table: tuple, dtype: tl.dtype, half: bool) -> tuple[float, ...] | float:
    """The coefficients or the reach in a table of `tables.py` for this precision."""
    return table[2 if dtype == tl.float64 else 0 if half else 1]


def rescaled(table: tuple[tuple[float, ...], ...], inner: float, outer: float) -> tl.constexpr:
    """The table of `outer * p(inner * x)`, which saves those two multiplications."""
    return tl.constexpr(tuple(tuple(outer * c * inner ** (len(p) - 1 - i) for i, c in enumerate(p)) for p in table))


@triton.jit
def polynomial(x: tl.tensor, TABLE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    COEFFICIENTS: tl.constexpr = row(TABLE, x.dtype, HALF)
    result = x * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, len(COEFFICIENTS)):
        result = result * x + COEFFICIENTS[i]
    return result


LOG2_1P = rescaled(tables.LOG1P, 1, LOG2E.value)
LOG1P_REACH = tl.constexpr(tables.LOG1P_REACH)


@triton.jit
def log2_1p_square(
    r: tl.tensor,
    log_width: tl.tensor,
    far: tl.tensor,
    u: tl.tensor,
    factor: tl.tensor,
    product: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    """factor · log₂(1 + u) for u = (r / width)².

    Where `far` holds, u may have overflowed, so the logarithms of r and the width serve. `product` is factor · u,
    which the caller may be able to form where u underflows.
    """
    small = u < row(LOG1P_REACH, u.dtype, HALF)
    moderate = tl.where(small, product * polynomial(u, LOG2_1P, HALF), log2(1 + u) * factor)
    return tl.where(far, log2(r) * (2 * factor) - log_width * (2 * factor), moderate)


@triton.jit
def narrow(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`values` in the dtype that `pointer` stores. The way from float64 to half precision leads through float32."""
    if pointer.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return values.to(pointer.dtype.element_ty)
