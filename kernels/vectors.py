"""Vector residuals inside the kernel: the norm that the formula is given, and the gradient along each vector.

`components.py` describes the three ways of reading them. Its `encoded` numbers are the last entry of a view's strides.
The arithmetic is that of `fusedloss/core/vectors.py`: components are brought near 1 by a power of two before they are
squared, so that no square overflows or vanishes.
"""

import math

import triton
import triton.language as tl

from .elementary import both, clip, float_type, narrow
from .slots import TARGET, Y_PRED
from .tiles import address, decode, inside

# Stands for an infinite component once it is scaled: far above the finite ones, and far from overflow when squared.
TOWERING = tl.constexpr(2.0**40)


@triton.jit
def _power_below(x: tl.tensor) -> tl.tuple:
    """The power of two just below a magnitude, and its reciprocal, as far as both are normal numbers."""
    BITS: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    ONE: tl.constexpr = 1 << x.dtype.fp_mantissa_width
    BIAS: tl.constexpr = x.dtype.exponent_bias
    bits = tl.minimum(tl.maximum(x.to(BITS, bitcast=True) & ((2 * BIAS + 1) * ONE), ONE), (2 * BIAS - 1) * ONE)
    return bits.to(x.dtype, bitcast=True), (tl.full((), 2 * BIAS * ONE, BITS) - bits).to(x.dtype, bitcast=True)


@triton.jit
def _scaled(component: tl.tensor, shrink: tl.tensor) -> tl.tensor:
    return clip(component * shrink, tl.full((), TOWERING, component.dtype))


@triton.jit
def _root(squares: tl.tensor) -> tl.tuple:
    """The square root and its reciprocal, which is 0 at 0. A Newton step takes out the error of a GPU's rsqrt."""
    inverse = tl.where(squares == 0, 0, tl.rsqrt(squares))
    root = squares * inverse
    return root + 0.5 * inverse * (squares - root * root), inverse


@triton.jit
def _starts(view: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The offset of each vector of a tile, whether it lies within the problem, and the stride between components."""
    LAYOUT: tl.constexpr = SPEC.vectors.layouts[ACCESS.position]
    tensors, strides, frame, corner = view
    offsets = address(tl.full((), 0, tl.int64), strides[ACCESS.position], frame, corner, ACCESS, TILING)
    stride = 1 if LAYOUT.adjacent else decode(strides[len(tensors)][LAYOUT.entry], LAYOUT.multiple)
    within = tl.broadcast_to(inside(frame, corner, None, TILING), TILING.shape)
    return tl.broadcast_to(offsets * LAYOUT.unit, TILING.shape), within, stride


@triton.constexpr_function
def _halvings(width: int) -> int:
    return width.bit_length() - 1


@triton.jit
def _columns(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Every WIDTH-th lane of `x`, from each of the first WIDTH. This only renames a thread's registers."""
    parts: tl.tuple = (tl.ravel(x),)
    for _ in tl.static_range(_halvings(WIDTH)):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[i], (parts[i].shape[0] // 2, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _woven(columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Undo `_columns`, for WIDTH of them that lie STEP apart."""
    parts: tl.tuple = ()
    for i in tl.static_range(WIDTH):
        parts += (columns[FIRST + i * STEP],)
    for _ in tl.static_range(_halvings(WIDTH)):
        joined: tl.tuple = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.ravel(tl.join(parts[i], parts[len(parts) // 2 + i])),)
        parts = joined
    return parts[0]


@triton.constexpr_function
def _common_divisor(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def _runs(view: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Pointers to the first access of each run of a tile, and their mask. A run's other accesses follow in memory."""
    # A run has several vectors only where they are neighbours, begin on a boundary and lie within the problem together.
    GROUPED: tl.constexpr = ACCESS.multiple == TILING.vector and (TILING.whole or TILING.multiple == TILING.vector)
    ROWS: tl.constexpr = TILING.vector if GROUPED else 1
    WIDTH: tl.constexpr = _common_divisor(ROWS * SPEC.vectors.length, SPEC.vectors.width)
    offsets, within, _ = _starts(view, ACCESS, TILING, SPEC)
    # The offsets are multiples of WIDTH already, and this shows it to the compiler.
    first = (_columns(offsets, ROWS)[0] >> _halvings(WIDTH)) * WIDTH
    pointers = view[0][ACCESS.position] + first[:, None] + tl.arange(0, WIDTH)[None, :]
    return pointers, _columns(within, ROWS)[0][:, None]


@triton.constexpr_function
def _rows_in_run(tile: tuple[int, ...], runs: int) -> int:
    return math.prod(tile) // runs


@triton.jit
def _load_held(view: tl.tuple, SLOT: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """One tile for each component."""
    ACCESS: tl.constexpr = SPEC.inputs[SLOT]
    LENGTH: tl.constexpr = SPEC.vectors.length
    components: tl.tuple = ()
    if SPEC.vectors.layouts[ACCESS.position].runs:
        pointers, mask = _runs(view, ACCESS, TILING, SPEC)
        ROWS: tl.constexpr = _rows_in_run(TILING.shape, pointers.shape[0])
        WIDTH: tl.constexpr = pointers.shape[1]
        run: tl.tuple = ()
        for start in tl.static_range(0, ROWS * LENGTH, WIDTH):
            run += _columns(tl.load(pointers + start, mask=mask).to(float_type(SPEC.double)), WIDTH)
        for i in tl.static_range(LENGTH):
            components += (tl.reshape(_woven(run, i, LENGTH, ROWS), TILING.shape),)
    else:
        offsets, within, stride = _starts(view, ACCESS, TILING, SPEC)
        for i in tl.static_range(LENGTH):
            plane = view[0][ACCESS.position] + i * stride
            components += (tl.load(plane + offsets, mask=within).to(float_type(SPEC.double)),)
    return components


@triton.jit
def _store_held(
    view: tl.tuple, components: tl.tuple, OUTPUT: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr
) -> None:
    ACCESS: tl.constexpr = SPEC.outputs[OUTPUT].access
    LENGTH: tl.constexpr = SPEC.vectors.length
    if SPEC.vectors.layouts[ACCESS.position].runs:
        pointers, mask = _runs(view, ACCESS, TILING, SPEC)
        ROWS: tl.constexpr = _rows_in_run(TILING.shape, pointers.shape[0])
        WIDTH: tl.constexpr = pointers.shape[1]
        by_component: tl.tuple = ()
        for i in tl.static_range(LENGTH):
            by_component += (_columns(components[i], ROWS),)
        run: tl.tuple = ()
        for i in tl.static_range(ROWS * LENGTH):
            run += (by_component[i % LENGTH][i // LENGTH],)
        for start in tl.static_range(0, ROWS * LENGTH, WIDTH):
            values = tl.reshape(_woven(run, start, 1, WIDTH), pointers.shape)
            tl.store(pointers + start, narrow(values, pointers), mask=mask)
    else:
        offsets, within, stride = _starts(view, ACCESS, TILING, SPEC)
        for i in tl.static_range(LENGTH):
            plane = view[0][ACCESS.position] + i * stride
            tl.store(plane + offsets, narrow(components[i], plane), mask=within)


@triton.jit
def _length(view: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    tensors, strides, _, _ = view
    return decode(strides[len(tensors)][0], SPEC.vectors.multiple)


@triton.jit
def _chunk(
    view: tl.tuple, start: tl.tensor, ACCESS: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """Pointers to a chunk of each vector of a tile, and their mask."""
    offsets, within, stride = _starts(view, ACCESS, TILING, SPEC)
    component = start + tl.arange(0, SPEC.vectors.chunk)
    pointers = view[0][ACCESS.position] + tl.expand_dims(offsets, -1) + component * stride
    return pointers, tl.expand_dims(within, -1) & (component < _length(view, SPEC))


@triton.jit
def _residual_chunk(view: tl.tuple, start: tl.tensor, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    DTYPE: tl.constexpr = float_type(SPEC.double)
    OF_Y_PRED: tl.constexpr = SPEC.inputs[Y_PRED]
    OF_TARGET: tl.constexpr = SPEC.inputs[TARGET]
    y_pred, mask = _chunk(view, start, OF_Y_PRED, TILING, SPEC)
    target, _ = _chunk(view, start, OF_TARGET, TILING, SPEC)
    return tl.where(mask, tl.load(target, mask=mask).to(DTYPE) - tl.load(y_pred, mask=mask).to(DTYPE), 0)


@triton.jit
def _store_chunk(
    view: tl.tuple, start: tl.tensor, values: tl.tensor, OUTPUT: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr
) -> None:
    ACCESS: tl.constexpr = SPEC.outputs[OUTPUT].access
    pointers, mask = _chunk(view, start, ACCESS, TILING, SPEC)
    tl.store(pointers, narrow(values, pointers), mask=mask)


@triton.constexpr_function
def _with_last_axis(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return *shape, size


@triton.jit
def _measure_chunks(view: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    # Each lane keeps a sum of squares in units of the largest component that it has met, and what that sum has lost to
    # rounding (Kahan), since it may have thousands of terms.
    squares = tl.full(_with_last_axis(TILING.shape, SPEC.vectors.chunk), 0, float_type(SPEC.double))
    lost, size = squares, squares
    start = tl.full((), 0, tl.int64)
    while start < _length(view, SPEC):
        residual = _residual_chunk(view, start, TILING, SPEC)
        grown, shrink = _power_below(tl.maximum(size, tl.abs(residual)))
        scaled, ratio = _scaled(residual, shrink), size * shrink
        before, term = squares * (ratio * ratio), scaled * scaled + lost * (ratio * ratio)
        squares = before + term
        lost, size = term - (squares - before), grown
        start += SPEC.vectors.chunk
    largest, common = _power_below(tl.max(size, -1))
    portion = size * tl.expand_dims(common, -1)
    root, inverse = _root(tl.sum(squares * (portion * portion), -1))
    return root * largest, (common, inverse)


@triton.jit
def measure(view: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The norms of one tile of residuals, and their directions: the components, or what turns a chunk into those."""
    if SPEC.vectors.chunk:
        return _measure_chunks(view, TILING, SPEC)
    else:
        y_pred = _load_held(view, Y_PRED, TILING, SPEC)
        target = _load_held(view, TARGET, TILING, SPEC)
        largest = tl.abs(target[0] - y_pred[0])
        for i in tl.static_range(1, len(target)):
            largest = tl.maximum(largest, tl.abs(target[i] - y_pred[i]))
        size, shrink = _power_below(largest)
        scaled: tl.tuple = ()
        squares = tl.zeros_like(size)
        for i in tl.static_range(len(target)):
            scaled += (_scaled(target[i] - y_pred[i], shrink),)
            squares += scaled[i] * scaled[i]
        root, inverse = _root(squares)
        direction: tl.tuple = ()
        for i in tl.static_range(len(target)):
            direction += (scaled[i] * inverse,)
        return root * size, direction


@triton.jit
def store_gradients(
    view: tl.tuple,
    norm: tl.tensor,
    direction: tl.tuple,
    slope: tl.tensor,
    kept: tl.tensor,
    TILING: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Store the gradients of y_pred and target that the job wants, from the `slope` of the result by each norm."""
    # An exact hit has no direction, and its slope need not be finite.
    moves = both(kept, norm != 0)
    if SPEC.vectors.chunk:
        shrink, inverse = tl.expand_dims(direction[0], -1), tl.expand_dims(direction[1], -1)
        moving, slopes = tl.expand_dims(moves, -1), tl.expand_dims(slope, -1)
        start = tl.full((), 0, tl.int64)
        while start < _length(view, SPEC):
            along = _scaled(_residual_chunk(view, start, TILING, SPEC), shrink) * inverse
            for i in tl.static_range(len(SPEC.outputs)):
                if SPEC.outputs[i].quantity <= TARGET:
                    gradient = along * (slopes if SPEC.outputs[i].quantity == TARGET else -slopes)
                    _store_chunk(view, start, tl.where(moving, gradient, 0), i, TILING, SPEC)
            start += SPEC.vectors.chunk
    else:
        for i in tl.static_range(len(SPEC.outputs)):
            if SPEC.outputs[i].quantity <= TARGET:
                signed = slope if SPEC.outputs[i].quantity == TARGET else -slope
                components: tl.tuple = ()
                for j in tl.static_range(len(direction)):
                    components += (tl.where(moves, direction[j] * signed, 0),)
                _store_held(view, components, i, TILING, SPEC)
