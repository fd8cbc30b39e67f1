"""Turn a job's shapes and strides into tiles and a grid.

A tile is usually a *box*: a tensor with a power of two of lanes along each of the problem's axes. Rows of 3 or 9
elements would leave many of its lanes idle, and rule out 128-bit accesses. They get a *packed* tile, which is one
vector of lanes that holds as many whole rows as fit.

A mask that can end inside a 128-bit access breaks all of a tile's accesses into single elements. So where the size
along the *cut* axis is arbitrary, the problem has two regions: a bulk of whole tiles, and an edge of narrow ones.
"""

import math
from typing import NamedTuple

from .job import Shape
from .tuning import Config

# A lane adds at most this many terms in the arithmetic dtype, which keeps a float32 sum within 4e-6.
MOST_STEPS = 128
# Partial sums for one output, unless MOST_STEPS needs more. Three such outputs take 1.5 MB.
MOST_PARTIALS = 2**16
# One program walks this many tiles alone, to save the launch that would add up partial sums.
LONE_STEPS = 8
# A box that fills less than this share of its lanes gives way to a packed tile that does better.
WELL_FILLED = 0.9


class Tiling(NamedTuple):
    """Compile-time facts about the tiles of one region. Axes are listed slowest first."""

    # The box, or the smallest one around a packed tile.
    block: Shape
    # Of the tensors that hold a tile.
    shape: Shape
    # A program steps along the walked axes and stays at one tile of the others.
    walked: tuple[bool, ...]
    # A tile holds the whole of each axis after this one.
    cut: int
    # Elements in one access to the inputs.
    vector: int
    # `vector` if that divides the size of the last axis, else 1.
    multiple: int = 1
    # The lanes of a packed tile, or 0 for a box.
    packed: int = 0
    # This is the bulk, which ends with the last tile that is whole along the cut axis.
    whole: bool = False


class Region(NamedTuple):
    tiling: Tiling
    # The elements of a tile along each axis. A packed tile's are known only at run time.
    extents: Shape


class Access(NamedTuple):
    """Compile-time facts about one tensor."""

    position: int  # among the kernel's tensors
    moves: tuple[bool, ...]
    dense: bool  # its part of a packed tile is one stretch of memory
    contiguous: int  # an axis that is known to have stride 1, else -1
    multiple: int  # a power of two that divides its other strides
    steady: bool  # it stands still throughout a program's walk
    far: bool  # offsets within one tile need 64 bits; those between tiles always have them


class Geometry(NamedTuple):
    # The bulk and then the edge, or one for the whole problem.
    tilings: tuple[Tiling, ...]
    accesses: tuple[Access, ...]
    # These three are encoded by `opaque`. `rows` is each region's extent along the cut axis.
    sizes: Shape
    rows: Shape
    strides: tuple[tuple[int | None, ...], ...]
    kept_tiles: int
    # Programs that share the walk of one kept tile.
    splits: int
    # The share of all tiles' lanes that hold an element.
    filled: float


def opaque(value: int, multiple: int = 1) -> int:
    """Encode a positive size or stride as an odd negative number.

    Triton compiles again whenever an integer inside a tuple becomes 1 or a multiple of 16, and `do_not_specialize`
    does not reach there. `Tiling` and `Access` carry the few such facts that matter. The number is negative because
    the interpreter misreads those from 2³¹ to 2³², which it holds as unsigned.
    """
    return ~(2 * (value // multiple))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _merge_axes(shape: Shape, order: list[int], strides: list[Shape]) -> tuple[list[int], list[Shape]]:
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
    return sizes, list(zip(*columns, strict=True))


def _extent(size: int, room: int) -> int:
    """A tile's extent along an axis: one of few powers of two, so that few kernels are compiled."""
    if size <= 64:
        return min(room, _power_of_two(size))
    for extent in (room, 256):
        if extent <= room and -size % extent <= size // 8:
            return extent
    return min(room, 64)


def _block(sizes: list[int], elements: int, widest: int) -> Shape:
    """Fill a tile from the fastest axis outwards. The slowest axis takes what is left."""
    block: list[int] = []
    for size in reversed(sizes[1:]):
        block.insert(0, _extent(size, elements if block else min(elements, widest)))
        elements //= block[0]
    if len(sizes) > 1 and sizes[0] < elements and block[-1] < min(sizes[-1], widest):
        # Few, long rows: lengthen the tile, or most of its lanes would lie beyond the last row.
        longer = min(block[-1] * elements // _extent(sizes[0], elements), widest)
        elements, block[-1] = elements * block[-1] // longer, longer
    return (elements, *block)


def _boxes(sizes: list[int], strides: list[Shape], walked: tuple[bool, ...], itemsize: int, lanes: int) -> list[Region]:
    vector, last = 16 // itemsize, len(sizes) - 1
    # Square tiles suit a transposed tensor, and shrink the partial sums when the fastest axis is kept.
    transposed = any(tensor[-1] > 1 and 1 in tensor for tensor in strides)
    widest = max(128 // itemsize, 32) if transposed or (any(walked) and not walked[-1]) else lanes
    if last and sizes[-1] % vector and sizes[-1] < 4 * widest:
        # The edge at the end of each row cannot use wide accesses, so it should be a small part of the row.
        widest = min(widest, 256 if sizes[-1] >= 1024 else 64)
    # A single element is a tile of one lane.
    block = _block(sizes, lanes, widest) if sizes != [1] else (1,)
    tiling = Tiling(block, block, walked, last - 1 if last and sizes[-1] <= block[-1] else last, vector)
    if last and sizes[-1] % vector == 0 and block[-1] >= vector:
        return [Region(tiling._replace(multiple=vector), block)]
    aligned_rows = any(tensor[-1] == 1 and not any(stride % vector for stride in tensor[:-1]) for tensor in strides[:2])
    if not walked[-1] or block[-1] < 4 * vector or (last and not (aligned_rows and sizes[-1] > block[-1])):
        return [Region(tiling, block)]
    # A full tile of single accesses would need twice the registers of the bulk's loop.
    narrow = (*block[:-1], block[-1] // 4)
    return [
        Region(tiling._replace(whole=True), block),
        Region(tiling._replace(block=narrow, shape=narrow, vector=1), narrow),
    ]


def _packed(sizes: list[int], walked: tuple[bool, ...], cut: int, vector: int, lanes: int) -> list[Region]:
    """Tiles of whole rows, where a row is all that lies after the cut axis; none if the rows are too long."""
    row = math.prod(sizes[cut + 1 :])
    # This many rows end where a vector does.
    aligned = vector // math.gcd(row, vector)
    if aligned * row > lanes:
        return []

    def region(rows: int, width: int, packed: int, whole: bool) -> Region:
        extents = (*[1] * cut, rows, *sizes[cut + 1 :])
        return Region(
            Tiling(tuple(map(_power_of_two, extents)), (packed,), walked, cut, width, 1, packed, whole), extents
        )

    narrow = max(lanes // 4, _power_of_two(row))
    return [region(lanes // row // aligned * aligned, vector, lanes, True), region(narrow // row, 1, narrow, False)]


def _counts(sizes: list[int], regions: list[Region]) -> list[list[int]]:
    """The tiles of each region along each axis."""
    cut, start, counts = regions[0].tiling.cut, 0, []
    for tiling, extents in regions:
        counts.append([-(-size // extent) for size, extent in zip(sizes, extents, strict=True)])
        left = sizes[cut] - start
        counts[-1][cut] = left // extents[cut] if tiling.whole else -(-left // extents[cut])
        start += counts[-1][cut] * extents[cut]
    return counts


def _filled(sizes: list[int], regions: list[Region]) -> float:
    """The share of all tiles' lanes that hold an element."""
    lanes = (math.prod(tiling.shape) for tiling, _ in regions)
    return math.prod(sizes) / sum(
        n * math.prod(counts) for n, counts in zip(lanes, _counts(sizes, regions), strict=True)
    )


def _is_dense(strides: Shape, sizes: list[int], cut: int) -> bool:
    return all(strides[axis] == math.prod(sizes[axis + 1 :]) for axis in range(cut, len(sizes)))


def _regions(
    sizes: list[int], strides: list[Shape], walked: tuple[bool, ...], itemsize: int, lanes: int, packed_lanes: int
) -> list[Region]:
    """Boxes, unless packed tiles would have wider accesses or fewer idle lanes."""
    vector = 16 // itemsize
    best = _boxes(sizes, strides, walked, itemsize, lanes)
    # Single accesses cost about as much as leaving half the lanes idle.
    to_beat = _filled(sizes, best) * (1 if best[0].tiling.multiple > 1 or best[0].tiling.whole else 0.5)
    for cut in reversed(range(len(sizes) - 1)):
        streamed = [tensor for tensor in strides if all(tensor[cut:])]
        if to_beat >= WELL_FILLED or not streamed or not all(_is_dense(tensor, sizes, cut) for tensor in streamed):
            break
        packed = _packed(sizes, walked, cut, vector, packed_lanes)
        # Most of the rows must lie in the bulk, and begin where a vector does.
        if packed and walked[cut] and sizes[cut] >= 4 * packed[0].extents[cut]:
            aligned = not any(stride % vector for tensor in streamed for stride in tensor[:cut])
            if aligned and _filled(sizes, packed) > to_beat:
                best, to_beat = packed, _filled(sizes, packed)
    return best


def _access(position: int, strides: Shape, sizes: list[int], region: Region) -> Access:
    tiling, last = region.tiling, len(sizes) - 1
    dense = bool(tiling.packed) and _is_dense(strides, sizes, tiling.cut)
    if tiling.packed:
        contiguous = strides.index(1) if 1 in strides else -1
        aligned = dense and not any(stride % tiling.vector for stride in strides[: tiling.cut])
    else:
        contiguous = last if strides[last] == 1 else -1
        aligned = contiguous >= 0 and not any(stride % tiling.vector for stride in strides[:last])
    moves = tuple(stride != 0 for stride in strides)
    steady = not any(moves[axis] and tiling.walked[axis] for axis in range(tiling.cut + 1))
    far = sum(stride * extent for stride, extent in zip(strides, tiling.block, strict=True) if extent > 1) >= 2**31
    return Access(position, moves, dense, contiguous, tiling.vector if aligned else 1, steady, far)


def lay_out(
    shape: Shape, order: list[int], strides: list[Shape], itemsize: int, sliced: int | None, config: Config
) -> Geometry:
    """Tile `shape` for tensors with these strides. `sliced` is the position of a sum that keeps some axes."""
    sizes, merged = _merge_axes(shape, order, strides)
    sizes, strides = sizes or [1], merged or [(0,) for _ in strides]
    walked = tuple(sliced is None or strides[sliced][axis] == 0 for axis in range(len(sizes)))
    # A lane of a packed tile has its own offsets and parameters, so a thread takes only one vector of them.
    packed_lanes = min(config.block, 32 * config.warps * 16 // itemsize)
    regions = _regions(sizes, strides, walked, itemsize, config.block, packed_lanes)
    tiling = regions[0].tiling
    accesses = tuple(_access(position, tensor, sizes, regions[0]) for position, tensor in enumerate(strides))

    counts = _counts(sizes, regions)
    steps = [math.prod(n for n, walking in zip(region, walked, strict=True) if walking) for region in counts]
    kept_tiles = math.prod(n for n, walking in zip(counts[0], walked, strict=True) if not walking)
    kept_size = math.prod(size for size, walking in zip(sizes, walked, strict=True) if not walking)
    longest = max(steps)
    shared = min(longest, config.programs // kept_tiles, MOST_PARTIALS // kept_size) if longest > LONE_STEPS else 1
    return Geometry(
        tuple(region.tiling for region in regions),
        accesses,
        (*map(opaque, sizes[:-1]), opaque(sizes[-1], tiling.multiple)),
        tuple(opaque(region.extents[tiling.cut]) for region in regions),
        tuple(
            tuple(opaque(s, access.multiple) if s and a != access.contiguous else None for a, s in enumerate(tensor))
            for access, tensor in zip(accesses, strides, strict=True)
        ),
        kept_tiles,
        max(shared, -(-longest // MOST_STEPS)),
        _filled(sizes, regions),
    )
