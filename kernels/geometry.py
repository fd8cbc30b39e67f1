"""Turn a job's shapes and strides into tiles and a grid.

A tile is usually a *box*: a tensor with a power of two of lanes along each of the problem's axes. Rows of 3 or 9
elements would leave many of its lanes idle, and rule out 128-bit accesses. They get a *packed* tile, which is one
vector of lanes that holds as many whole rows as fit.

A mask that can end inside a 128-bit access breaks all of a tile's accesses into single elements. So where the size
along the *edge axis* is arbitrary, the problem has two regions: a bulk of whole tiles, and an edge of narrow ones.
"""

import math
from typing import NamedTuple

from fusedloss.core.types import Shape

from .tuning import Config

# A lane adds at most this many terms in the arithmetic dtype, which keeps a float32 sum within 4e-6.
MOST_STEPS = 128
# Partial sums for one output, unless MOST_STEPS needs more. Three such outputs take 1.5 MB.
MOST_PARTIALS = 2**16
# One program walks this many tiles alone, to save the launch that would add up partial sums.
LONE_STEPS = 8
# A box that fills less than this fraction of its lanes gives way to a packed tile that does better.
WELL_FILLED = 0.9


class Tiling(NamedTuple):
    """Compile-time facts about the tiles of one region. Axes are listed slowest first."""

    # The box, or the smallest one around a packed tile.
    box: Shape
    # Of the tensors that hold a tile.
    shape: Shape
    # A program steps along the walked axes and stays at one tile of the others.
    walked: tuple[bool, ...]
    # The axis along which the bulk ends and the edge begins. A tile holds the whole of each later axis.
    edge_axis: int
    # Elements in one access to the inputs.
    vector: int
    # `vector` if that divides the size of the last axis, else 1.
    multiple: int = 1
    # The lanes of a packed tile, or 0 for a box.
    packed: int = 0
    # This is the bulk, which ends with the last tile that is whole along the edge axis.
    whole: bool = False


class Region(NamedTuple):
    tiling: Tiling
    # The elements of a tile along each axis. A packed tile's are known only at run time.
    lengths: Shape


class Access(NamedTuple):
    """Compile-time facts about one tensor."""

    position: int  # among the kernel's tensors
    moves: tuple[bool, ...]
    dense: bool  # its part of a packed tile is one stretch of memory
    contiguous: int  # an axis that is known to have stride 1, else -1
    multiple: int  # a power of two that divides its other strides
    steady: bool  # it stands still throughout a program's walk
    far: bool  # offsets within one tile need 64 bits; those between tiles always have them


def opaque(value: int, multiple: int = 1) -> int:
    """Encode a positive size or stride as an odd negative number.

    Triton compiles again whenever an integer inside a tuple becomes 1 or a multiple of 16, and `do_not_specialize`
    does not reach there. `Tiling` and `Access` carry the few such facts that matter. The number is negative because
    the interpreter misreads those from 2³¹ to 2³², which it holds as unsigned.
    """
    return ~(2 * (value // multiple))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def merge_axes(shape: Shape, order: list[int], strides: list[Shape]) -> tuple[list[int], list[Shape]]:
    """Drop axes of size 1 and join neighbours that every tensor crosses in one stride."""
    sizes: list[int] = []
    columns: list[Shape] = []
    for axis in order:
        size, column = shape[axis], tuple(tensor[axis] for tensor in strides)
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(columns[-1], column, strict=True)):
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    return sizes or [1], list(zip(*columns, strict=True)) or [(0,) for _ in strides]


def tile_length(size: int, room: int) -> int:
    """A tile's length along an axis: one of few powers of two, so that few kernels are compiled."""
    if size <= 64:
        return min(room, _power_of_two(size))
    for length in (room, 256):
        if length <= room and -size % length <= size // 8:
            return length
    return min(room, 64)


def _box(sizes: list[int], elements: int, widest: int) -> Shape:
    """Fill a tile from the fastest axis outwards. The slowest axis takes what is left."""
    box: list[int] = []
    for size in reversed(sizes[1:]):
        box.insert(0, tile_length(size, elements if box else min(elements, widest)))
        elements //= box[0]
    if len(sizes) > 1 and sizes[0] < elements and box[-1] < min(sizes[-1], widest):
        # Few, long rows: lengthen the tile, or most of its lanes would lie beyond the last row.
        longer = min(box[-1] * elements // tile_length(sizes[0], elements), widest)
        elements, box[-1] = elements * box[-1] // longer, longer
    return (elements, *box)


def _boxes(sizes: list[int], strides: list[Shape], walked: tuple[bool, ...], itemsize: int, lanes: int) -> list[Region]:
    vector, last = 16 // itemsize, len(sizes) - 1
    # Square tiles suit a transposed tensor, and shrink the partial sums when the fastest axis is fixed.
    transposed = any(tensor[-1] > 1 and 1 in tensor for tensor in strides)
    widest = max(128 // itemsize, 32) if transposed or (any(walked) and not walked[-1]) else lanes
    if last and sizes[-1] % vector and sizes[-1] < 4 * widest:
        # The edge at the end of each row cannot use wide accesses, so it should be a small part of the row.
        widest = min(widest, 256 if sizes[-1] >= 1024 else 64)
    # A single element is a tile of one lane.
    box = _box(sizes, lanes, widest) if sizes != [1] else (1,)
    tiling = Tiling(box, box, walked, last - 1 if last and sizes[-1] <= box[-1] else last, vector)
    if last and sizes[-1] % vector == 0 and box[-1] >= vector:
        return [Region(tiling._replace(multiple=vector), box)]
    aligned_rows = any(tensor[-1] == 1 and not any(stride % vector for stride in tensor[:-1]) for tensor in strides[:2])
    if not walked[-1] or box[-1] < 4 * vector or (last and not (aligned_rows and sizes[-1] > box[-1])):
        return [Region(tiling, box)]
    # A full tile of single accesses would need twice the registers of the bulk's loop.
    narrow = (*box[:-1], box[-1] // 4)
    return [
        Region(tiling._replace(whole=True), box),
        Region(tiling._replace(box=narrow, shape=narrow, vector=1), narrow),
    ]


def _packed(sizes: list[int], walked: tuple[bool, ...], edge_axis: int, vector: int, lanes: int) -> list[Region]:
    """Tiles of whole rows, where a row is all that lies after the edge axis; none if the rows are too long."""
    row = math.prod(sizes[edge_axis + 1 :])
    # This many rows end where a vector does.
    aligned = vector // math.gcd(row, vector)
    if aligned * row > lanes:
        return []

    def region(rows: int, width: int, packed: int, whole: bool) -> Region:
        lengths = (*[1] * edge_axis, rows, *sizes[edge_axis + 1 :])
        return Region(
            Tiling(tuple(map(_power_of_two, lengths)), (packed,), walked, edge_axis, width, 1, packed, whole), lengths
        )

    narrow = max(lanes // 4, _power_of_two(row))
    return [region(lanes // row // aligned * aligned, vector, lanes, True), region(narrow // row, 1, narrow, False)]


def _counts(sizes: list[int], regions: list[Region]) -> list[list[int]]:
    """The tiles of each region along each axis."""
    edge_axis, start, counts = regions[0].tiling.edge_axis, 0, []
    for tiling, lengths in regions:
        counts.append([-(-size // length) for size, length in zip(sizes, lengths, strict=True)])
        left = sizes[edge_axis] - start
        counts[-1][edge_axis] = left // lengths[edge_axis] if tiling.whole else -(-left // lengths[edge_axis])
        start += counts[-1][edge_axis] * lengths[edge_axis]
    return counts


def filled(sizes: list[int], regions: list[Region]) -> float:
    """The fraction of all tiles' lanes that hold an element."""
    lanes = (math.prod(tiling.shape) for tiling, _ in regions)
    return math.prod(sizes) / sum(
        n * math.prod(counts) for n, counts in zip(lanes, _counts(sizes, regions), strict=True)
    )


def _is_dense(strides: Shape, sizes: list[int], edge_axis: int) -> bool:
    return all(strides[axis] == math.prod(sizes[axis + 1 :]) for axis in range(edge_axis, len(sizes)))


def tile(
    sizes: list[int], strides: list[Shape], walked: tuple[bool, ...], itemsize: int, config: Config
) -> list[Region]:
    """Boxes, unless packed tiles would have wider accesses or fewer idle lanes."""
    vector = 16 // itemsize
    # A lane of a packed tile has its own offsets and parameters, so a thread takes only one vector of them.
    packed_lanes = min(config.lanes, 32 * config.warps * vector)
    best = _boxes(sizes, strides, walked, itemsize, config.lanes)
    # Single accesses cost about as much as leaving half the lanes idle.
    to_beat = filled(sizes, best) * (1 if best[0].tiling.multiple > 1 or best[0].tiling.whole else 0.5)
    for edge_axis in reversed(range(len(sizes) - 1)):
        streamed = [tensor for tensor in strides if all(tensor[edge_axis:])]
        if (
            to_beat >= WELL_FILLED
            or not streamed
            or not all(_is_dense(tensor, sizes, edge_axis) for tensor in streamed)
        ):
            break
        packed = _packed(sizes, walked, edge_axis, vector, packed_lanes)
        # Most of the rows must lie in the bulk, and begin where a vector does.
        if packed and walked[edge_axis] and sizes[edge_axis] >= 4 * packed[0].lengths[edge_axis]:
            aligned = not any(stride % vector for tensor in streamed for stride in tensor[:edge_axis])
            if aligned and filled(sizes, packed) > to_beat:
                best, to_beat = packed, filled(sizes, packed)
    return best


def access(position: int, strides: Shape, sizes: list[int], tiling: Tiling) -> Access:
    last = len(sizes) - 1
    dense = bool(tiling.packed) and _is_dense(strides, sizes, tiling.edge_axis)
    if tiling.packed:
        contiguous = strides.index(1) if 1 in strides else -1
        aligned = dense and not any(stride % tiling.vector for stride in strides[: tiling.edge_axis])
    else:
        contiguous = last if strides[last] == 1 else -1
        aligned = contiguous >= 0 and not any(stride % tiling.vector for stride in strides[:last])
    moves = tuple(stride != 0 for stride in strides)
    steady = not any(moves[axis] and tiling.walked[axis] for axis in range(tiling.edge_axis + 1))
    far = sum(stride * length for stride, length in zip(strides, tiling.box, strict=True) if length > 1) >= 2**31
    return Access(position, moves, dense, contiguous, tiling.vector if aligned else 1, steady, far)


def grid(sizes: list[int], regions: list[Region], config: Config) -> tuple[int, int]:
    """The tiles along the fixed axes, and how many programs share the walk at each of them."""
    walked, counts = regions[0].tiling.walked, _counts(sizes, regions)
    steps = max(math.prod(n for n, walking in zip(region, walked, strict=True) if walking) for region in counts)
    fixed_tiles = math.prod(n for n, walking in zip(counts[0], walked, strict=True) if not walking)
    fixed_size = math.prod(size for size, walking in zip(sizes, walked, strict=True) if not walking)
    shared = min(steps, config.programs // fixed_tiles, MOST_PARTIALS // fixed_size) if steps > LONE_STEPS else 1
    return fixed_tiles, max(shared, -(-steps // MOST_STEPS))


def encode(
    sizes: list[int], strides: list[Shape], regions: list[Region], accesses: list[Access]
) -> tuple[tuple[tuple[int | None, ...], ...], Shape, Shape]:
    """What the kernel learns at run time: the strides that it needs, the sizes, and the rows in each region's tiles."""
    tiling = regions[0].tiling
    return (
        tuple(
            tuple(opaque(s, access.multiple) if s and a != access.contiguous else None for a, s in enumerate(tensor))
            for access, tensor in zip(accesses, strides, strict=True)
        ),
        (*map(opaque, sizes[:-1]), opaque(sizes[-1], tiling.multiple)),
        tuple(opaque(region.lengths[tiling.edge_axis]) for region in regions),
    )
