"""The reference's selection, which also hands back the very values that it ranked.

A compiler may compute the items once for the selection and again for the gradient, and round them differently: Inductor
skips casts to half precision, and recomputes cheap operations in backward. An item would then no longer equal the
threshold that it set. So the shares are found from values that come out of an operator that no compiler looks into.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo
from torch.distributed import ProcessGroup

from .. import selection
from ..core import probes
from ..reference.tails import Ranking
from ..selection.cut import CUT_LENGTH, value_dtype
from .request import put_together, taken_apart


def rank(
    items: Tensor, count: Tensor | None, window: selection.Window, sorts: bool, groups: Sequence[ProcessGroup] = ()
) -> Ranking:
    """Select from `items`. With `sorts`, a compiled graph uses the reference's sort and not the fastest selection."""
    if groups:
        items = _copy(items) if torch.compiler.is_compiling() else items
        return items, *selection.select_across(items, count, window, *groups)
    if torch.compiler.is_compiling():
        # A program that is exported with a sort has only torch's operators, so it loads without this package.
        portable = sorts or not (items.is_cuda or (items.is_cpu and torch.compiler.is_dynamo_compiling()))
        if not (portable and probes.is_recorded()):
            return _operator(items, count, *arguments_for(window), sorts)
    if probes.is_traced():
        values, places = items.sort()
        items = torch.zeros_like(items).scatter(-1, places, values)
    return items, *selection.select_torch(items, count, window)


# A selection across ranks cannot hide in one operator, because the compiler must see its exchanges to keep them in the
# same order on every rank. This one only makes sure that each of its passes, and backward, read the same stored items.
@torch.library.custom_op("fusedloss::copy", mutates_args=())
def _copy(items: Tensor) -> Tensor:
    return items.clone(memory_format=torch.contiguous_format)


@_copy.register_fake
def _(items: Tensor) -> Tensor:
    return items.new_empty(items.shape)


def arguments_for(window: selection.Window) -> tuple[Tensor | None, Tensor | None, list[float], list[int]]:
    """The window's fractions if they are tensors, the same if they are numbers, and its integers."""
    fractions, integers = taken_apart(window)
    first, second, *_ = [x if isinstance(x, Tensor) else None for x in fractions] + [None, None]
    return first, second, [0.0 if isinstance(x, Tensor) else x for x in fractions], integers


# With one operator for all three results, backward cannot pair a saved cut with recomputed items.
@torch.library.custom_op("fusedloss::select_and_copy", mutates_args=())
def _operator(
    items: Tensor,
    count: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    numbers: list[float],
    integers: list[int],
    sorts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    select = selection.select_torch if sorts else selection.select
    fractions = [number if x is None else x for number, x in zip(numbers, (first, second), strict=False)]
    items = items.clone(memory_format=torch.contiguous_format)
    return items, *select(items, None if count is None else count.contiguous(), put_together(fractions, integers))


@_operator.register_fake
def _(items: Tensor, *others: object) -> Ranking:
    rows = items.shape[:-1]
    value = items.new_empty(rows, dtype=value_dtype(items))
    cut = items.new_empty((*rows, CUT_LENGTH), dtype=torch.float64)
    return items.new_empty(items.shape), value, cut


@_operator.register_vmap
def _(
    batch: VmapInfo,
    axes: tuple[int | None, ...],
    items: Tensor,
    count: Tensor | None,
    first: Tensor | None,
    second: Tensor | None,
    numbers: list[float],
    integers: list[int],
    sorts: bool,
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    def leading(x: Tensor, axis: int | None) -> Tensor:
        return x.expand(batch.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

    def for_each_row(fraction: Tensor | None, axis: int | None) -> Tensor | None:
        if fraction is None or axis is None:
            return fraction
        fraction = fraction.movedim(axis, 0)
        return fraction.reshape(*fraction.shape, *[1] * (rows.dim() - 1 - fraction.dim()))

    rows, count = leading(items, axes[0]), None if count is None else leading(count, axes[1])
    # Only the sort takes a fraction for each row.
    sorts = sorts or axes[2] is not None or axes[3] is not None
    fractions = for_each_row(first, axes[2]), for_each_row(second, axes[3])
    return _operator(rows, count, *fractions, numbers, integers, sorts), (0, 0, 0)
