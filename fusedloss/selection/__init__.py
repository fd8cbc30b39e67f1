"""Average a range of ranks in each row of a batch, without ranking the items.

Every selection is ``select_*(items, count, window) -> (value, cut)``.

``items``
    A detached, contiguous floating-point tensor, in which masked items have been replaced by -inf. Each row along its
    last axis is a selection of its own. The other axes, if there are any, are written ``*rows`` below.
``count``
    None, or a float64 tensor of shape ``rows`` beside ``items`` that holds the number of unmasked items in each row.
``window``
    Which ranks are kept: a `Tail`, a `Trim` or the `Median`.
``value``
    The kept items' mean, or a tail's sum, of shape ``rows``: float64 for float64 items and float32 otherwise.
``cut``
    float64, of shape ``(*rows, 6)``: ``[low, share_between, share_at_low, high, share_at_high, k]``. The derivative of
    ``value`` is ``share_at_low`` for an unmasked item equal to ``low``, else ``share_at_high`` for one equal to
    ``high``, else ``share_between`` for one strictly between them, and else 0. ``k`` is the kept items' total weight.

``low`` and ``high`` are usually the smallest and the largest item kept. At an end where nothing is dropped a selection
may give an infinity instead, which saves it a search; a tail's ``high`` is always +inf. `select_across` may move an end
outwards to a number that this rank can compare with.

A row with no unmasked item has 0 for its value, its shares and ``k``. If an item is NaN, so are its row's value and
every entry but ``k``. A fraction that is a tensor cannot be checked without reading it, so one that is out of range
makes ``k`` NaN as well.
"""

from .across import select_across
from .cpu import select_cpu
from .cuda import library_problem, select_cuda
from .dispatch import select
from .reference import select_torch
from .tail import Tail
from .window import Median, Trim, Window

__all__ = [
    "Median",
    "Tail",
    "Trim",
    "Window",
    "library_problem",
    "select",
    "select_across",
    "select_cpu",
    "select_cuda",
    "select_torch",
]
