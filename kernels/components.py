"""How the kernels reach the components of vector residuals, which lie along a last axis that the job's shape lacks.

To `geometry.py` a vector is one element, so a tile has one lane for each vector. The components come in three ways:

    planes   up to 16, not side by side, as in channels: one tile is read for each component
    runs     up to 16, side by side: a thread reads a run of whole vectors that ends where a wide access does
    chunks   any more: the tile gets a further axis and walks along it, once for the norm and again for the gradient
"""

import math
from typing import NamedTuple

from fusedloss.core.types import Shape
from fusedloss.problem.jobs import Job, Operands

from .geometry import opaque, tile_length
from .tuning import Config

# Vectors up to this long stay in registers from their norm to their gradient.
MOST_HELD = 16
# The registers that a thread may fill with such components.
MOST_REGISTERS = 64


class Layout(NamedTuple):
    """Compile-time facts about the components of one tensor."""

    entry: int  # of their stride, in `Arrangement.encoded`
    adjacent: bool  # that stride is 1
    multiple: int  # a power of two that divides it
    unit: int  # the tensor's other strides count in this many elements
    runs: bool


class Vectors(NamedTuple):
    """Compile-time facts about a job's vectors."""

    length: int  # 0 if they are read in chunks
    chunk: int
    multiple: int  # a power of two that divides their length
    width: int  # the most elements in one access
    first_gradient: int  # the first output that consists of vectors, or -1
    layouts: tuple[Layout | None, ...]  # for each of the kernel's tensors

    @property
    def crowded(self) -> bool:
        """Whether the components that a thread holds take most of its registers."""
        return self.length >= 4


class Arrangement(NamedTuple):
    """A job's vectors, and in place of its own what `geometry.py` is to choose the tiles by."""

    vectors: Vectors
    # Its lanes count vectors.
    config: Config
    # 16 over the neighbouring vectors that a thread takes.
    itemsize: int
    strides: list[Shape]
    # A further entry for the kernel's strides: the vectors' length, and then each tensor's stride between components.
    encoded: tuple[Shape, ...]


def _layout(entry: int, outer: Shape, stride: int, length: int, width: int) -> Layout:
    unit = length if length <= MOST_HELD else width
    whole = stride == 1 and not any(x % unit for x in outer)
    multiple = 1 if stride % width else width
    return Layout(entry, stride == 1, multiple, unit if whole else 1, whole and length <= MOST_HELD)


def _tile(length: int, lead: Layout, itemsize: int, config: Config) -> tuple[int, int, int]:
    """The lanes of a tile, how many neighbouring ones a thread takes, and the components in a chunk."""
    width = 16 // itemsize
    if length > MOST_HELD:
        # Where the components are far apart, 128 bytes of neighbouring vectors are read with each.
        chunk = tile_length(length, config.lanes) if lead.adjacent else max(config.lanes // (8 * width), 2)
        return config.lanes // chunk, 1 if lead.adjacent else width, chunk
    together = width // math.gcd(length, width) if lead.runs else width
    while together * length * max(itemsize // 4, 1) > MOST_REGISTERS:
        together //= 2
    enough = config.lanes >> (length - 1).bit_length()
    return min(config.lanes, max(32 * config.warps * together, enough)), together, 0


def arrange(
    job: Job, operands: Operands, output_strides: list[Shape], strides: list[Shape], itemsize: int, config: Config
) -> Arrangement:
    """`strides` are those of the kernel's tensors along the job's axes. y_pred and target come first, outputs last."""
    length, width = job.components, 16 // itemsize
    pair = operands.variable("y_pred"), operands.variable("target")
    gradients = [i for i, output in enumerate(job.outputs) if job.holds_vectors(output.quantity)]
    # The stride between components, by the tensor's position.
    apart = {i: x.stride(-1) if x.shape[-1] > 1 else 0 for i, x in enumerate(pair)}
    apart |= {len(strides) - len(job.outputs) + i: output_strides[i][-1] * (length > 1) for i in gradients}
    found = {p: _layout(entry, strides[p], apart[p], length, width) for entry, p in enumerate(apart, 1)}

    lanes, together, chunk = _tile(length, found[int(pair[1].numel() > pair[0].numel())], itemsize, config)
    multiple = width if chunk and length % width == 0 else 1
    layouts = tuple(map(found.get, range(len(strides))))
    return Arrangement(
        Vectors(0 if chunk else length, chunk, multiple, width, min(gradients, default=-1), layouts),
        config._replace(lanes=lanes),
        16 // together,
        [tuple(x // found[p].unit for x in outer) if p in found else outer for p, outer in enumerate(strides)],
        ((opaque(length, multiple), *(opaque(apart[p], found[p].multiple) for p in found)),),
    )
