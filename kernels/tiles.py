"""Addressing inside a kernel: which tile a program is at, and where an operand's part of it lies.

A tile has one axis for each axis of the problem, so no element ever divides an index. Sizes and strides arrive in
the form that `geometry.opaque` gives them.
"""

import triton
import triton.language as tl


@triton.jit
def decode(value: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """Undo `geometry.opaque`."""
    return (value.to(tl.int64) >> 1) * MULTIPLE


@triton.jit
def measure(encoded: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """The size of each axis, in elements and in tiles."""
    sizes: tl.tuple = ()
    counts: tl.tuple = ()
    for axis in tl.static_range(len(TILING.block)):
        size = decode(encoded[axis], TILING.multiple if axis == len(TILING.block) - 1 else 1)
        sizes += (size,)
        counts += ((((size - 1).to(tl.uint64) // TILING.block[axis]) + 1).to(tl.int32),)
    return sizes, counts


@triton.jit
def locate(kept: tl.tensor, walked: tl.tensor, counts: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """Tile coordinates from one flat index over the kept axes and one over the walked axes."""
    place: tl.tuple = ()
    for axis in tl.static_range(len(TILING.block) - 1, -1, -1):
        if TILING.walked[axis]:
            place = (walked % counts[axis],) + place
            walked = walked // counts[axis]
        else:
            place = (kept % counts[axis],) + place
            kept = kept // counts[axis]
    return place


@triton.jit
def advance(place: tl.tuple, step: tl.tuple, counts: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """Add `step` along the walked axes, with carries."""
    moved: tl.tuple = ()
    carry = 0
    for axis in tl.static_range(len(TILING.block) - 1, -1, -1):
        coordinate = place[axis]
        if TILING.walked[axis]:
            coordinate += step[axis] + carry
            if axis > 0:
                carry = (coordinate >= counts[axis]).to(tl.int32)
                coordinate -= carry * counts[axis]
        moved = (coordinate,) + moved
    return moved


@triton.jit
def lanes(AXIS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, TILING.block[AXIS])
    if TILING.block[AXIS] > TILING.vector:
        # Otherwise a thread takes more of a byte mask than of the data, and they meet through shared memory.
        index = tl.max_contiguous(index, tl.constexpr(TILING.vector))
    for axis in tl.static_range(len(TILING.block)):
        if axis != AXIS:
            index = tl.expand_dims(index, axis)
    return index


@triton.jit
def inside(
    place: tl.tuple, sizes: tl.tuple, ACCESS: tl.constexpr, WHOLE: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Which lanes lie within the problem, along the axes where a tensor moves, or all if ACCESS is None.

    WHOLE promises it for the last axis.
    """
    LAST: tl.constexpr = len(TILING.block) - 1
    mask = tl.full((), 1, tl.int1)
    for axis in tl.static_range(LAST + 1):
        if (True if ACCESS is None else ACCESS.moves[axis]) and TILING.block[axis] > 1 and not (WHOLE and axis == LAST):
            left = tl.minimum(sizes[axis] - place[axis].to(tl.int64) * TILING.block[axis], TILING.block[axis])
            left = left.to(tl.int32)
            if axis == LAST:
                # Counting in whole vectors shows the compiler that the mask never cuts one.
                left = left // TILING.multiple * TILING.multiple
            mask &= lanes(axis, TILING) < left
    return mask


@triton.jit
def address(
    pointer: tl.tensor, strides: tl.tuple, place: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Pointers to an operand's part of a tile. They have size 1 along the axes where it is broadcast."""
    LAST: tl.constexpr = len(TILING.block) - 1
    OFFSET: tl.constexpr = tl.int64 if ACCESS.far else tl.int32
    offsets = tl.full((), 0, OFFSET)
    for axis in tl.static_range(LAST + 1):
        if ACCESS.moves[axis]:
            if axis == ACCESS.contiguous:
                stride = tl.full((), 1, tl.int64)
            else:
                stride = decode(strides[axis], ACCESS.multiple)
            pointer += place[axis].to(tl.int64) * TILING.block[axis] * stride
            if TILING.block[axis] > 1:
                if axis == ACCESS.contiguous:
                    offsets += lanes(axis, TILING)
                else:
                    offsets += lanes(axis, TILING) * stride.to(OFFSET)
    return pointer + offsets
