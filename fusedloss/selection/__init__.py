"""Find the worst items of a vector without ranking them.

Every selection is ``select_*(items, count, tail) -> (value, cut)``.

``items``
    A detached, contiguous, 1-D floating-point tensor, in which masked items have been replaced by -inf.
``count``
    None, or a 0-d float64 tensor beside ``items`` that holds the number of unmasked items.
``value``
    The tail's mean or sum: 0-d, float64 for float64 items and float32 otherwise.
``cut``
    float64 ``[threshold, share_above, share_at, k, above, ties]``. The derivative of ``value`` is ``share_above`` for
    each of the ``above`` items greater than the threshold, ``share_at`` for each of the ``ties`` equal to it, and 0
    for the rest. If an item is NaN, so is every entry but ``k``. With no unmasked item the threshold is -inf and the
    other entries are 0. `select_across` may round the threshold down to a number that this rank can compare with.
"""

from .across import select_across
from .cpu import select_cpu
from .cuda import library_problem, select_cuda
from .dispatch import select
from .reference import select_torch
from .tail import Tail

__all__ = ["Tail", "library_problem", "select", "select_across", "select_cpu", "select_cuda", "select_torch"]
