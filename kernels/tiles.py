"""Addressing inside a kernel: which tile a program is at, and where an operand's part of it lies.

`geometry.py` describes the two kinds of tile, and encodes the sizes and strides that arrive here. A `frame` is what
all tiles of a region have in common: (the problem's sizes, a tile's lengths, each lane's coordinates in a tile). A
`corner` is the coordinates of one tile's first element.
"""

import triton
import triton.language as tl


@triton.jit
def decode(value: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """Undo `geometry.opaque`."""
    return (~value.to(tl.int64) >> 1) * MULTIPLE


@triton.jit
def _range(LENGTH: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, LENGTH)
    if LENGTH > VECTOR:
        # Otherwise a thread takes more of a byte mask than of the data, and they meet through shared memory.
        index = tl.max_contiguous(index, VECTOR)
    return index


@triton.jit
def _along(AXIS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Each lane's coordinate along one axis of a box."""
    index = _range(TILING.box[AXIS], TILING.vector)
    for axis in tl.static_range(len(TILING.box)):
        if axis != AXIS:
            index = tl.expand_dims(index, axis)
    return index


@triton.jit
def box_frame(encoded_sizes: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """The frame of a tile that is a tensor with one axis for each of the problem's."""
    LAST: tl.constexpr = len(TILING.box) - 1
    sizes: tl.tuple = ()
    lengths: tl.tuple = ()
    lanes: tl.tuple = ()
    for axis in tl.static_range(LAST + 1):
        sizes += (decode(encoded_sizes[axis], TILING.multiple if axis == LAST else 1),)
        lengths += (tl.full((), TILING.box[axis], tl.int32),)
        lanes += (_along(axis, TILING),)
    return sizes, lengths, lanes


@triton.jit
def make_frame(encoded_sizes: tl.tuple, encoded_rows: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    sizes, lengths, lanes = box_frame(encoded_sizes, TILING)
    EDGE_AXIS: tl.constexpr = TILING.edge_axis
    if TILING.packed:
        # These are the only divisions that a lane makes: all tiles are whole rows, so all have the same coordinates.
        index = tl.arange(0, TILING.packed).to(tl.uint32)
        packed_lengths: tl.tuple = ()
        packed_lanes: tl.tuple = ()
        for axis in tl.static_range(len(TILING.box) - 1, EDGE_AXIS, -1):
            size = sizes[axis].to(tl.uint32)
            packed_lengths = (size.to(tl.int32),) + packed_lengths
            packed_lanes = ((index % size).to(tl.int32),) + packed_lanes
            index = index // size
        packed_lengths = lengths[:EDGE_AXIS] + (decode(encoded_rows, 1).to(tl.int32),) + packed_lengths
        return sizes, packed_lengths, lanes[:EDGE_AXIS] + (index.to(tl.int32),) + packed_lanes
    else:
        return sizes, lengths, lanes


@triton.jit
def count_tiles(frame: tl.tuple, start: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """How many tiles lie along each axis, and along all the walked ones. On the edge axis they begin at `start`."""
    sizes, lengths, _ = frame
    counts: tl.tuple = ()
    steps = tl.full((), 1, tl.int32)
    for axis in tl.static_range(len(TILING.box)):
        size = sizes[axis] - (start if axis == TILING.edge_axis else 0)
        if not (TILING.whole and axis == TILING.edge_axis):
            size += lengths[axis] - 1
        count = (size.to(tl.uint64) // lengths[axis].to(tl.uint64)).to(tl.int32)
        counts += (count,)
        if TILING.walked[axis]:
            steps *= count
    return counts, steps


@triton.jit
def locate(fixed: tl.tensor, walked: tl.tensor, counts: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """A tile's index along each axis, from one flat index over the fixed axes and one over the walked axes."""
    place: tl.tuple = ()
    for axis in tl.static_range(len(TILING.box) - 1, -1, -1):
        # A region may be empty, and then nothing is read at the place that this gives.
        count = tl.maximum(counts[axis], 1)
        if TILING.walked[axis]:
            place = (walked % count,) + place
            walked = walked // count
        else:
            place = (fixed % count,) + place
            fixed = fixed // count
    return place


@triton.jit
def advance(place: tl.tuple, step: tl.tuple, counts: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """Add `step` along the walked axes, with carries."""
    moved: tl.tuple = ()
    carry = 0
    for axis in tl.static_range(len(TILING.box) - 1, -1, -1):
        index = place[axis]
        if TILING.walked[axis] and axis <= TILING.edge_axis:
            index += step[axis] + carry
            if axis > 0:
                carry = (index >= counts[axis]).to(tl.int32)
                index -= carry * counts[axis]
        moved = (index,) + moved
    return moved


@triton.jit
def corner_of(place: tl.tuple, frame: tl.tuple, start: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    corner: tl.tuple = ()
    for axis in tl.static_range(len(TILING.box)):
        if axis > TILING.edge_axis:
            corner += (tl.full((), 0, tl.int64),)
        else:
            corner += (place[axis].to(tl.int64) * frame[1][axis] + (start if axis == TILING.edge_axis else 0),)
    return corner


@triton.jit
def _in_whole_vectors(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`x`, which is a multiple of VECTOR, in a form that shows this to the compiler."""
    return (x >> (VECTOR.bit_length() - 1)) * VECTOR


@triton.jit
def _packed_length(rows: tl.tensor, frame: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """The elements in this many rows of a packed tile."""
    EDGE_AXIS: tl.constexpr = TILING.edge_axis
    for axis in tl.static_range(EDGE_AXIS + 1, len(TILING.box)):
        rows *= frame[1][axis]
    return _in_whole_vectors(rows, TILING.vector)


@triton.jit
def _length_inside(frame: tl.tuple, corner: tl.tuple, AXIS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    sizes, lengths, _ = frame
    if TILING.whole and AXIS == TILING.edge_axis:
        return lengths[AXIS]
    else:
        return tl.minimum(sizes[AXIS] - corner[AXIS], lengths[AXIS]).to(tl.int32)


@triton.jit
def inside_box(frame: tl.tuple, corner: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    LAST: tl.constexpr = len(TILING.box) - 1
    mask = tl.full((), 1, tl.int1)
    for axis in tl.static_range(LAST + 1):
        if (True if ACCESS is None else ACCESS.moves[axis]) and TILING.box[axis] > 1:
            if not (TILING.whole and axis == TILING.edge_axis):
                length = _length_inside(frame, corner, axis, TILING)
                mask &= frame[2][axis] < _in_whole_vectors(length, TILING.multiple if axis == LAST else 1)
    return mask


@triton.jit
def inside(frame: tl.tuple, corner: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Which lanes lie within the problem, along the axes where a tensor moves, or along all if ACCESS is None."""
    if not TILING.packed:
        return inside_box(frame, corner, ACCESS, TILING)
    elif True if ACCESS is None else ACCESS.moves[TILING.edge_axis]:
        rows = _length_inside(frame, corner, TILING.edge_axis, TILING)
        return tl.arange(0, TILING.packed) < _packed_length(rows, frame, TILING)
    else:
        return tl.full((), 1, tl.int1)


@triton.jit
def address(
    pointer: tl.tensor, strides: tl.tuple, frame: tl.tuple, corner: tl.tuple, ACCESS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Pointers to an operand's part of a tile. In a box they have size 1 along the axes where it is broadcast."""
    OFFSET: tl.constexpr = tl.int64 if ACCESS.far else tl.int32
    offsets = tl.full((), 0, OFFSET)
    STRIDED_AXES: tl.constexpr = TILING.edge_axis if ACCESS.dense else len(TILING.box)
    for axis in tl.static_range(STRIDED_AXES):
        if ACCESS.moves[axis]:
            if axis == ACCESS.contiguous:
                stride = tl.full((), 1, tl.int64)
            else:
                stride = decode(strides[axis], ACCESS.multiple)
            pointer += corner[axis] * stride
            if TILING.box[axis] > 1:
                if axis == ACCESS.contiguous:
                    offsets += frame[2][axis]
                else:
                    offsets += frame[2][axis] * stride.to(OFFSET)
    if ACCESS.dense:
        pointer += _packed_length(corner[TILING.edge_axis], frame, TILING)
        offsets += _range(TILING.packed, TILING.vector)
    return pointer + offsets


@triton.jit
def unpack(values: tl.tensor, frame: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """A packed tile's values in the shape of its box, with 0 where the box is larger."""
    _, lengths, _ = frame
    index = tl.full(TILING.box, 0, tl.int32)
    present = tl.full(TILING.box, 1, tl.int1)
    EDGE_AXIS: tl.constexpr = TILING.edge_axis
    for axis in tl.static_range(EDGE_AXIS, len(TILING.box)):
        lanes = _along(axis, TILING)
        index = index * lengths[axis] + lanes
        present &= lanes < lengths[axis]
    gathered = tl.gather(values, tl.ravel(tl.where(present, index, 0)), 0)
    return tl.where(present, tl.reshape(gathered, TILING.box), 0)
