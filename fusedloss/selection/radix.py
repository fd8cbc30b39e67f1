"""A radix select in torch operators: bounded memory, no host read, and counts that add up across processes."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .tail import Boundary

DIGIT_BITS = 11
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def radix_boundary(items: Tensor, rank: Tensor, pool: Callable[[Tensor], object] = lambda local: None) -> Boundary:
    """Find the item of ``rank`` one digit at a time, from the most significant.

    ``pool`` adds to a tensor, in place, its counterparts for the items held elsewhere. With no item anywhere the
    threshold is -inf.
    """
    bits = 8 * items.element_size()
    remaining = rank.long().clamp(min=1)
    above = torch.zeros_like(remaining)
    prefix = None
    for top in range(bits, 0, -DIGIT_BITS):
        width = min(DIGIT_BITS, top)
        histogram = _count_digits(items, prefix, top - width, width)
        pool(histogram)
        in_higher_bins = histogram.sum() - histogram.cumsum(0)
        digit = (in_higher_bins >= remaining).sum()
        passed, ties = in_higher_bins.take(digit), histogram.take(digit)
        above, remaining = above + passed, remaining - passed
        prefix = digit - 2 ** (width - 1) if prefix is None else prefix * 2**width + digit
    assert prefix is not None
    threshold = torch.where(ties > 0, _item_of(prefix, items.dtype), -math.inf)

    sums = [items.new_zeros(2, dtype=torch.float64)]
    for block in _blocks(items):
        sums.append(torch.stack([block.where(block > threshold, 0).sum(dtype=torch.float64), block.isnan().any()]))
    totals = torch.stack(sums).sum(0)
    pool(totals)
    sum_above, nans = totals
    return Boundary(*[torch.where(nans > 0, math.nan, part.double()) for part in (threshold, above, ties, sum_above)])


def _blocks(items: Tensor) -> Iterator[Tensor]:
    # A CPU wants its temporaries in cache; an accelerator wants few launches.
    yield from items.split(2**17 if items.is_cpu else 2**23)


def _count_digits(items: Tensor, prefix: Tensor | None, shift: int, width: int) -> Tensor:
    """Count the values of one digit among the keys whose higher digits are ``prefix``."""
    histogram = items.new_zeros(2**width, dtype=torch.int64)
    for block in _blocks(items):
        leading = _keys_of(block) >> shift
        if prefix is None:
            digits = leading + 2 ** (width - 1)
            counted = histogram.new_ones(()).expand_as(digits)
        else:
            digits = leading & (2**width - 1)
            counted = (leading >> width == prefix).long()
        histogram.index_add_(0, digits.int(), counted)
    return histogram


def _keys_of(items: Tensor) -> Tensor:
    """Signed integers in the order of the items, with one key for both zeros."""
    pattern = items.view(_INTEGERS[items.element_size()])
    return (pattern & torch.iinfo(pattern.dtype).max) * pattern.sign()


def _item_of(key: Tensor, dtype: torch.dtype) -> Tensor:
    magnitude = key.abs().to(_INTEGERS[dtype.itemsize]).view(dtype)
    return torch.where(key < 0, -magnitude, magnitude)
