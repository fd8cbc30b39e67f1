"""Turn a job's shapes and strides into tiles and a grid."""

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


class Tiling(NamedTuple):
    """Compile-time facts about the axes, slowest first."""

    block: Shape
    # A program steps along the walked axes and stays at one tile of the others.
    walked: tuple[bool, ...]
    # Elements in a 128-bit access to the inputs.
    vector: int
    # `vector` if that divides the size of the last axis, else 1.
    multiple: int
    # Tiles that are whole along the last axis get a loop of their own, with no mask to break up wide accesses.
    ragged: bool


class Access(NamedTuple):
    """Compile-time facts about one tensor."""

    position: int  # among the kernel's tensors
    moves: tuple[bool, ...]
    contiguous: int  # the last axis if its stride is 1, else -1
    multiple: int  # a power of two that divides its other strides
    steady: bool  # it stands still along every walked axis
    far: bool  # offsets within one tile need 64 bits; those between tiles always have them


class Geometry(NamedTuple):
    tiling: Tiling
    accesses: tuple[Access, ...]
    sizes: Shape
    strides: tuple[tuple[int | None, ...], ...]
    kept_tiles: int
    # Programs that share the walk of one kept tile.
    splits: int


def opaque(value: int, multiple: int = 1) -> int:
    """Encode a positive size or stride as an odd number other than 1.

    Triton compiles again whenever an integer inside a tuple becomes 1 or a multiple of 16, and `do_not_specialize`
    does not reach there. `Tiling` and `Access` carry the few such facts that matter.
    """
    return 2 * (value // multiple) + 1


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
        return min(room, 1 << (size - 1).bit_length())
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


def lay_out(
    shape: Shape, order: list[int], strides: list[Shape], itemsize: int, sliced: int | None, config: Config
) -> Geometry:
    """Tile `shape` for tensors with these strides. `sliced` is the position of a sum that keeps some axes."""
    sizes, merged = _merge_axes(shape, order, strides)
    # A single element is a tile of one lane.
    sizes, strides = sizes or [1], merged or [(0,) for _ in strides]
    walked = tuple(sliced is None or strides[sliced][axis] == 0 for axis in range(len(sizes)))
    # Square tiles suit a transposed tensor, and shrink the partial sums when the fastest axis is kept.
    transposed = any(tensor[-1] > 1 and 1 in tensor for tensor in strides)
    widest = max(128 // itemsize, 32) if transposed or (any(walked) and not walked[-1]) else config.block
    vector = 16 // itemsize
    if len(sizes) > 1 and sizes[-1] % vector and sizes[-1] < 4 * widest:
        # The ragged tile at the end of each row cannot use wide accesses, so it should be a small part of the row.
        widest = min(widest, 256 if sizes[-1] >= 1024 else 64)
    block = _block(sizes, config.block, widest) if merged else (1,)

    aligned = len(sizes) > 1 and sizes[-1] % vector == 0 and block[-1] >= vector
    ragged = not aligned and (len(sizes) == 1 or sizes[-1] > max(block[-1], 64))
    tiling = Tiling(block, walked, vector, vector if aligned else 1, ragged)

    accesses, encoded = [], []
    for position, tensor in enumerate(strides):
        contiguous = len(sizes) - 1 if tensor[-1] == 1 else -1
        multiple = vector if contiguous >= 0 and all(stride % vector == 0 for stride in tensor[:-1]) else 1
        moves = tuple(stride != 0 for stride in tensor)
        steady = not any(moving and walking for moving, walking in zip(moves, walked, strict=True))
        far = sum(stride * extent for stride, extent in zip(tensor, block, strict=True) if extent > 1) >= 2**31
        accesses.append(Access(position, moves, contiguous, multiple, steady, far))
        encoded.append(tuple(opaque(s, multiple) if s and a != contiguous else None for a, s in enumerate(tensor)))

    counts = [-(-size // extent) for size, extent in zip(sizes, block, strict=True)]
    steps = math.prod(count for count, walking in zip(counts, walked, strict=True) if walking)
    kept_tiles = math.prod(counts) // steps
    kept_size = math.prod(size for size, walking in zip(sizes, walked, strict=True) if not walking)
    shared = min(steps, config.programs // kept_tiles, MOST_PARTIALS // kept_size) if steps > LONE_STEPS else 1
    splits = max(shared, -(-steps // MOST_STEPS))
    encoded_sizes = (*map(opaque, sizes[:-1]), opaque(sizes[-1], tiling.multiple))
    return Geometry(tiling, tuple(accesses), encoded_sizes, tuple(encoded), kept_tiles, splits)
