"""Whether a prediction is cut into chunks, and where.

A chunk is some rows by some columns. Each one reads its rows of `hidden` and its columns' rows of `weight`, and adds
to their gradients, so a square chunk moves the least memory for its size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...cpu import blocks
from .layer import Layer

# A chunk's rows and columns. On the CPU it is one block of the engine in float32, and stays in the cache from one
# product to the next. The products there are a little faster on tall matrices than on square ones.
ON_CPU = 1024, 256
# From this many inputs on the products far outweigh the pass, and they are faster on larger matrices.
_MANY_INPUTS, ON_CPU_WITH_MANY_INPUTS = 512, (2048, 1024)
# On a GPU its work must outlast the eight launches that the host makes for it. Products in half precision run on
# tensor cores, many times faster than the others.
ON_GPU, ON_TENSOR_CORES = (2048, 2048), (8192, 8192)
# Matrix products are fastest where every row of an operand starts at a multiple of this.
_ALIGNMENT = 64
_trials: list[tuple[int, int]] = []


@contextmanager
def trying(elements: int) -> Iterator[None]:
    """Square chunks of another size, so that a check can cut a small prediction as a large one would be cut."""
    _trials.append((elements // math.isqrt(elements), math.isqrt(elements)))
    try:
        yield
    finally:
        _trials.pop()


def _usual(layer: Layer) -> tuple[int, int]:
    if _trials:
        return _trials[-1]
    if layer.hidden.is_cpu:
        return ON_CPU if layer.weight.shape[1] < _MANY_INPUTS else ON_CPU_WITH_MANY_INPUTS
    return ON_TENSOR_CORES if layer.dtype.itemsize == 2 else ON_GPU


def room(layer: Layer) -> int:
    """The most elements in a chunk."""
    height, width = _usual(layer)
    return height * width


def save_memory(layer: Layer) -> bool:
    """Whether two chunks, and the layer's gradients, take less memory than a whole prediction and its gradient.

    Chunks need those gradients from forward on, and in at least float32.
    """
    if layer.weight.shape[1] == 0:
        return False
    wide, held = max(layer.dtype.itemsize, 4), 0
    for x in layer.tensors():
        if x.requires_grad and torch.is_grad_enabled():
            # A narrower gradient is a rounded copy of the wide one.
            held += x.numel() * (wide if x.dtype.itemsize == wide else wide + x.dtype.itemsize)
    return held < 2 * (math.prod(layer.shape) - room(layer)) * layer.dtype.itemsize


def _width(layer: Layer) -> int:
    """The columns in a chunk: the usual number, or more if there are too few rows for that."""
    *leading, columns = layer.shape
    most = max(_usual(layer)[1], room(layer) // math.prod(leading))
    if columns <= most:
        return columns
    step = _ALIGNMENT if most >= _ALIGNMENT else 1
    pieces = math.ceil(columns / (most // step * step))
    return math.ceil(columns / (pieces * step)) * step


def columns(layer: Layer) -> Iterator[slice]:
    width = _width(layer)
    return (slice(start, start + width) for start in range(0, layer.shape[-1], width))


def rows(layer: Layer) -> Iterator[blocks.Index]:
    """Indices into the leading axes. Each takes a run of consecutive rows."""
    leading = layer.shape[:-1]
    return blocks.split(leading, list(range(len(leading))), room(layer) // _width(layer))
