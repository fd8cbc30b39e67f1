"""The reference's selection, which also hands back the very values that it ranked.

A compiler may compute the items once for the selection and again for the gradient, and round them differently: Inductor
skips casts to half precision, and recomputes cheap operations in backward. An item would then no longer equal the
threshold that it set. So the shares are found from values that come out of an operator that no compiler looks into.
"""

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo

from .. import selection
from ..core import probes
from ..reference.losses import Ranking
from ..selection.cut import CUT_LENGTH, value_dtype
from ..selection.tail import Tail

# A tail's alpha, k (0 if alpha is given), exact and mean, and whether to select by sorting.
_Option = float | bool | None


def rank(items: Tensor, count: Tensor | None, tail: Tail, sorts: bool) -> Ranking:
    """Select from `items`. With `sorts`, a compiled graph uses the reference's sort and not the fastest selection."""
    if torch.compiler.is_compiling():
        # A program that is exported with a sort has only torch's operators, so it loads without this package.
        portable = sorts or not (items.is_cuda or (items.is_cpu and torch.compiler.is_dynamo_compiling()))
        if not (portable and probes.is_recorded()):
            return _operator(items, count, tail.alpha, tail.item_limit(), tail.exact, tail.mean, sorts)
    if probes.is_traced():
        values, places = items.sort()
        items = torch.zeros_like(items).scatter(0, places, values)
    return items, *selection.select_torch(items, count, tail)


# With one operator for all three results, backward cannot pair a saved cut with recomputed items.
@torch.library.custom_op("fusedloss::select_and_copy", mutates_args=())
def _operator(
    items: Tensor, count: Tensor | None, alpha: float | None, k: int, exact: bool, mean: bool, sorts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    select = selection.select_torch if sorts else selection.select
    items = items.clone(memory_format=torch.contiguous_format)
    return items, *select(items, count, Tail(alpha, k or None, exact, mean))


@_operator.register_fake
def _(items: Tensor, count: Tensor | None, *options: _Option) -> Ranking:
    rows = items.shape[:-1]
    value = items.new_empty(rows, dtype=value_dtype(items))
    cut = items.new_empty((*rows, CUT_LENGTH), dtype=torch.float64)
    return items.new_empty(items.shape), value, cut


@_operator.register_vmap
def _(
    batch: VmapInfo, axes: tuple[int | None, ...], items: Tensor, count: Tensor | None, *options: _Option
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    rows = items.expand(batch.batch_size, *items.shape) if axes[0] is None else items.movedim(axes[0], 0)
    if count is not None:
        count = count.expand(batch.batch_size, *count.shape) if axes[1] is None else count.movedim(axes[1], 0)
    # Only the sort takes several rows at once.
    return _operator(rows, count, *options[:-1], True), (0, 0, 0)
