"""A radix select in torch operators: bounded memory, no host read, and counts that add up across processes.

The keys are those of the items as float64, whatever their dtype, so that counts from different dtypes add up too.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .cut import sum_without_overflow

# From the most significant. The items are read only for the digits that their dtype can fill: two for 16 bits, three
# for float32.
_DIGIT_WIDTHS = (13, 13, 13, 13, 12)
_SIGN_AND_EXPONENT_BITS = 12


class Places(NamedTuple):
    """For each of some ranks: its item as float64, and how many items are above that one and equal to it."""

    item: Tensor
    above: Tensor
    ties: Tensor


def count_first_digit(items: Tensor) -> Tensor:
    """The histogram with which `radix_select` starts."""
    return _count_digits(items, None, 64 - _DIGIT_WIDTHS[0], _DIGIT_WIDTHS[0])[0]


def radix_select(
    items: Tensor, ranks: Tensor, histogram: Tensor, pool: Callable[[Tensor], object] = lambda local: None
) -> Places:
    """Find the items of a vector of ``ranks``, one digit at a time.

    ``pool`` adds to a tensor, in place, its counterparts for the items held elsewhere. ``histogram`` is that of the
    first digit, already pooled. With no item anywhere, -inf stands in.
    """
    ranks = ranks.long().clamp(min=1).unsqueeze(1)
    digit, above = _pick_digit(histogram.expand(len(ranks), -1), ranks)
    prefix, shift = digit - 2 ** (_DIGIT_WIDTHS[0] - 1), 64 - _DIGIT_WIDTHS[0]
    for width in _DIGIT_WIDTHS[1:]:
        if 64 - shift < _key_bits(items.dtype):
            local = _count_digits(items, prefix, shift - width, width)
        else:
            # The rest of every local key is zeros, so the keys that have matched so far all fall in the first bin.
            local = torch.nn.functional.pad(local.gather(1, digit), (0, 2**width - 1))
        histogram = local.clone()
        pool(histogram)
        digit, passed = _pick_digit(histogram, ranks - above)
        prefix, shift, above = prefix * 2**width + digit, shift - width, above + passed
    ties = histogram.gather(1, digit)
    return Places(*[x.squeeze(1).double() for x in (torch.where(ties > 0, _item_of(prefix), -math.inf), above, ties)])


def sums_between(items: Tensor, low: Tensor, high: Tensor | None) -> Tensor:
    """`sum_without_overflow` of the items strictly between two values, and a number that is 0 unless an item is NaN."""
    sums = [items.new_zeros(3, dtype=torch.float64)]
    for block in _blocks(items):
        wide = block.double()
        plain, shrunk = sum_without_overflow(
            block.where(wide > low if high is None else (wide > low) & (wide < high), 0)
        )
        sums.append(torch.stack([plain, shrunk, block.isnan().any().double()]))
    return torch.stack(sums).sum(0)


def _pick_digit(histograms: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """For each histogram, the bin that holds the key of its rank, and the number of keys in higher bins."""
    in_higher_bins = histograms.sum(1, keepdim=True) - histograms.cumsum(1)
    digit = (in_higher_bins >= ranks).sum(1, keepdim=True)
    return digit, in_higher_bins.gather(1, digit)


def _blocks(items: Tensor) -> Iterator[Tensor]:
    # A CPU wants its temporaries in cache; an accelerator wants few launches. A compiler fuses them away.
    yield from [items] if torch.compiler.is_compiling() else items.split(2**16 if items.is_cpu else 2**23)


def _count_digits(items: Tensor, prefixes: Tensor | None, shift: int, width: int) -> Tensor:
    """For each of ``prefixes``, count the values of one digit among the keys that have those higher digits."""
    histograms = items.new_zeros((1 if prefixes is None else len(prefixes), 2**width), dtype=torch.int64)
    for block in _blocks(items):
        leading = _keys_of(block) >> shift
        if prefixes is None:
            histograms[0].index_add_(0, leading + 2 ** (width - 1), histograms.new_ones(()).expand_as(leading))
        else:
            digits, higher = leading & (2**width - 1), leading >> width
            for histogram, prefix in zip(histograms, prefixes, strict=True):
                histogram.index_add_(0, digits, (higher == prefix).long())
    return histograms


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
