"""A radix select in torch operators: bounded memory, no host read, and counts that add up across processes.

The keys are those of the items as float64, whatever their dtype, so that counts from different dtypes add up too.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .cut import Boundary, sum_without_overflow

# From the most significant. The items are read only for the digits that their dtype can fill: two for 16 bits, three
# for float32.
_DIGIT_WIDTHS = (13, 13, 13, 13, 12)
_SIGN_AND_EXPONENT_BITS = 12


def count_first_digit(items: Tensor) -> Tensor:
    """The histogram with which `radix_boundary` starts."""
    return _count_digits(items, None, 64 - _DIGIT_WIDTHS[0], _DIGIT_WIDTHS[0])


def radix_boundary(
    items: Tensor, rank: Tensor, histogram: Tensor, pool: Callable[[Tensor], object] = lambda local: None
) -> Boundary:
    """Find the item of ``rank`` one digit at a time.

    ``pool`` adds to a tensor, in place, its counterparts for the items held elsewhere. ``histogram`` is that of the
    first digit, already pooled. With no item anywhere the threshold is -inf.
    """
    rank = rank.long().clamp(min=1)
    digit, above = _pick_digit(histogram, rank)
    prefix, shift = digit - 2 ** (_DIGIT_WIDTHS[0] - 1), 64 - _DIGIT_WIDTHS[0]
    for width in _DIGIT_WIDTHS[1:]:
        if 64 - shift < _key_bits(items.dtype):
            local = _count_digits(items, prefix, shift - width, width)
        else:
            # The rest of every local key is zeros, so the keys that have matched so far all fall in the first bin.
            local = torch.nn.functional.pad(local.take(digit).reshape(1), (0, 2**width - 1))
        histogram = local.clone()
        pool(histogram)
        digit, passed = _pick_digit(histogram, rank - above)
        prefix, shift, above = prefix * 2**width + digit, shift - width, above + passed
    ties = histogram.take(digit)
    threshold = torch.where(ties > 0, _item_of(prefix), -math.inf)

    totals = sums_above(items, threshold)
    pool(totals)
    plain, shrunk, nans = totals
    return Boundary(*[torch.where(nans > 0, math.nan, x.double()) for x in (threshold, above, ties, plain, shrunk)])


def sums_above(items: Tensor, threshold: Tensor | float) -> Tensor:
    """`sum_without_overflow` of the items above ``threshold``, and a third number that is 0 unless an item is NaN."""
    sums = [items.new_zeros(3, dtype=torch.float64)]
    for block in _blocks(items):
        plain, shrunk = sum_without_overflow(block.where(block.double() > threshold, 0))
        sums.append(torch.stack([plain, shrunk, block.isnan().any().double()]))
    return torch.stack(sums).sum(0)


def _pick_digit(histogram: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The bin that holds the key of ``rank``, and the number of keys in higher bins."""
    in_higher_bins = histogram.sum() - histogram.cumsum(0)
    digit = (in_higher_bins >= rank).sum()
    return digit, in_higher_bins.take(digit)


def _blocks(items: Tensor) -> Iterator[Tensor]:
    # A CPU wants its temporaries in cache; an accelerator wants few launches.
    yield from items.split(2**16 if items.is_cpu else 2**23)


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
        histogram.index_add_(0, digits, counted)
    return histogram


def _key_bits(dtype: torch.dtype) -> int:
    """How many leading bits of a key can be other than 0."""
    return _SIGN_AND_EXPONENT_BITS - round(math.log2(torch.finfo(dtype).eps))


def _keys_of(items: Tensor) -> Tensor:
    """Signed integers in the order of the items, with one key for both zeros."""
    pattern = items.double().view(torch.int64)
    return (pattern & torch.iinfo(torch.int64).max) * pattern.sign()


def _item_of(key: Tensor) -> Tensor:
    magnitude = key.abs().view(torch.float64)
    return torch.where(key < 0, -magnitude, magnitude)
