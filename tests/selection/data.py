"""Inputs for the selections, and the check of a result against a sort."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import torch

from fusedloss.selection import Median, Tail, Trim, cuda

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHORT_MAX = 512
ONE_BLOCK_MAX = 2**15
VERY_LONG_MIN = 2**21
BRACKET_MIN = 2**22

WORST_5_PERCENT = Tail(0.05, None, exact=False, mean=True)
WORST_HALF = Tail(0.5, None, exact=False, mean=True)
TAILS = [
    WORST_5_PERCENT,
    Tail(0.5003, None, exact=True, mean=True),
    Tail(None, 3, exact=False, mean=False),
    Tail(1.0, None, exact=False, mean=True),
    Tail(0.07, None, exact=True, mean=False),
    Tail(1e-9, None, exact=True, mean=True),
    Tail(None, 10**30, exact=True, mean=True),
]
BOTH_ENDS = Trim(0.1, 0.25)
MIDDLES = [BOTH_ENDS, Median(), Trim(0.07), Trim(0.0, 0.3), Trim(0.499, 0.499), Trim(0.0)]
WINDOWS = TAILS + MIDDLES
# The fractions that masks keep, row by row.
MASKS = (0.7, 0, 1, 0.003, 0.5)

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _with(values, where, replacement):
    values[where] = replacement
    return values


def _one_ulp_apart(uniform, dtype):
    one = torch.ones((), dtype=dtype).view(_INTEGERS[dtype.itemsize])
    return (one + (uniform * 7).to(one.dtype)).view(dtype)


def _negative_nan(uniform, dtype):
    items = uniform.to(dtype)
    items.view(_INTEGERS[dtype.itemsize])[-1:] = -1
    return items


# Each takes float64 values drawn uniformly from [0, 1), and the dtype that its result is then rounded to.
KINDS = {
    "random": lambda u, dtype: -torch.log1p(-u) - 0.3,
    "ascending": lambda u, dtype: torch.linspace(-1, 50, len(u), dtype=u.dtype),
    "descending": lambda u, dtype: torch.linspace(50, -1, len(u), dtype=u.dtype),
    "periodic": lambda u, dtype: torch.arange(len(u)) % 128 + u,
    "all-equal": lambda u, dtype: torch.full_like(u, 0.1),
    "90%-zero": lambda u, dtype: (u - 0.9).clamp(min=0),
    "saturated": lambda u, dtype: (u * 5).clamp(max=3.658),
    "one-ulp-apart": _one_ulp_apart,
    "negative": lambda u, dtype: -1 - 100 * u,
    "signed-zeros": lambda u, dtype: _with((u - 0.6) * 0, slice(None, None, 97), -1.0),
    "huge": lambda u, dtype: (2 * u - 1) * torch.finfo(dtype).max,
    "largest": lambda u, dtype: torch.finfo(dtype).max * (1 - (u < 0.01).double() * torch.finfo(dtype).eps),
    "two-huge": lambda u, dtype: _with(u * 1e-3, slice(len(u) // 3, len(u) // 3 + 2), torch.finfo(dtype).max),
    "subnormal": lambda u, dtype: (2 * u - 1) * torch.finfo(dtype).smallest_normal,
    "infinite": lambda u, dtype: _with(_with(u.clone(), u > 0.99, math.inf), u < 0.01, -math.inf),
    "one-infinity": lambda u, dtype: _with(u, slice(len(u) // 3, len(u) // 3 + 1), math.inf),
    "nan": lambda u, dtype: _with(u, slice(None, None, 1001), math.nan),
    "one-negative-nan": _negative_nan,
}


def make_items(kind, length, dtype=torch.float32):
    uniform = torch.from_numpy(np.random.default_rng(length).random(length))
    return KINDS[kind](uniform, dtype).to(dtype)


def misaligned(items, by=1):
    """A copy that starts ``by`` items past an aligned address, with NaN on either side to show a stray read."""
    padded = torch.nn.functional.pad(items, (by, 8), value=math.nan)
    return padded[by : by + len(items)]


def mask_items(items, kept_fraction):
    """Return the items as a selection takes them under a random mask, their count, and the kept items alone."""
    keep = torch.from_numpy(np.random.default_rng(1).random(len(items)) < kept_fraction)
    return items.masked_fill(~keep, -math.inf), keep.sum().double(), items[keep]


def cuda_sample_positions(length, rows=1):
    library = cuda.load_library(cuda.LIBRARY_PATH)
    positions = torch.empty(library.fusedloss_sample_positions(rows, length, None), dtype=torch.int64)
    library.fusedloss_sample_positions(rows, length, positions.data_ptr())
    return positions


MISSES = ["sample-too-high", "sample-too-low", "bracket-overflows"]


def misleading_items(miss, length, positions, dtype=torch.float32):
    """Items on which a bracket drawn from those at ``positions`` fails for `WORST_HALF`."""
    items = make_items("random", length, dtype)
    if miss == "bracket-overflows":
        items[positions[0::2]], items[positions[1::2]] = 100, -100
    else:
        items[positions] += 100 if miss == "sample-too-high" else -100
    return items


def by_sorting(losses, k):
    """The mean of the k worst, where k may be fractional, and its gradient with ties shared."""
    x = losses.detach().double()
    threshold = x.flatten().sort(descending=True).values[math.ceil(k) - 1]
    above, tied = x > threshold, x == threshold
    share = (above + tied * (k - above.sum().double()) / tied.sum()) / k
    return (share * x)[share > 0].sum(), share


def kept_by_definition(n, window):
    """How many of the largest of n > 0 items are dropped, the last rank kept, and the kept items' total weight."""
    if isinstance(window, Median):
        return (n - 1) // 2, n // 2 + 1, 2 - n % 2
    if isinstance(window, Trim):
        above, below = (math.floor(Fraction(str(fraction)) * n) for fraction in window)
        return above, n - below, n - below - above
    size = min(window.k, n) if window.k else Fraction(str(window.alpha)) * n
    return 0, math.ceil(size), float(size) if window.exact else math.ceil(size)


class Sorted:
    """The unmasked items of one row in descending order, from which every result follows by its definition."""

    def __init__(self, items):
        self.dtype = items.dtype
        self.ascending = np.sort(items.cpu().double().numpy())
        self.descending = self.ascending[::-1]

    def check(self, result, window):
        value, cut = result
        assert value.shape == () and cut.shape == (6,)
        assert value.dtype == (torch.float64 if self.dtype == torch.float64 else torch.float32)
        assert cut.dtype == torch.float64
        *ends_and_shares, found_k = cut.tolist()
        if len(self.descending) == 0:
            assert [value.item(), *cut[[1, 2, 4, 5]].tolist()] == [0] * 5, window
            return
        dropped, last, k = kept_by_definition(len(self.descending), window)
        assert math.isclose(found_k, k, rel_tol=1e-15), window
        if math.isnan(self.descending[0]):
            assert np.isnan([value.item(), *ends_and_shares]).all(), window
            return
        assert not isinstance(window, Tail) or cut[3] == math.inf
        divisor = 1 if isinstance(window, Tail) and not window.mean else k
        self._check_shares(ends_and_shares, dropped, last, k, divisor, window)
        self._check_value(value, self.descending[dropped:last], k, divisor, window)

    def _run_of(self, item):
        """The positions from which and up to which the descending items equal ``item``."""
        return tuple(len(self.ascending) - int(self.ascending.searchsorted(item, side)) for side in ("right", "left"))

    def _check_shares(self, cut, dropped, last, k, divisor, window):
        """The shares can change only at the ends of the window or of the cut, so those items speak for all."""
        low, share_between, share_at_low, high, share_at_high = cut
        ends = low, high, self.descending[dropped], self.descending[last - 1]
        positions = {edge - step for end in ends for edge in self._run_of(end) for step in (0, 1)}
        for item in {self.descending[at] for at in positions if 0 <= at < len(self.descending)}:
            start, end = self._run_of(item)
            expected = max(0, min(end, dropped + k) - max(start, dropped)) / (end - start) / divisor
            found = share_at_low if item == low else share_at_high if item == high else 0
            found = share_between if low < item < high else found
            # The fractional part of a long exact tail has the rounding error of its whole length.
            slack = 1e-15 * k / divisor / (end - start) if k % 1 else 0
            assert math.isclose(found, expected, rel_tol=1e-15, abs_tol=slack), (window, item, cut)

    def _check_value(self, value, kept, k, divisor, window):
        if not isinstance(window, Tail) and (kept[0], kept[-1]) == (math.inf, -math.inf):
            assert value.isnan(), (window, value)
            return
        expected, magnitude = kept[-1], 0.0
        if math.isfinite(kept[-1]):
            whole, part = kept[:-1], np.longdouble(k - (len(kept) - 1)) * kept[-1]
            expected = (whole.sum(dtype=np.longdouble) + part) / divisor
            magnitude = (np.abs(whole).sum(dtype=np.longdouble) + abs(part)) / divisor

        limits = torch.finfo(value.dtype)
        if abs(expected) > limits.max:
            # A mean of finite items can pass the limit only by the rounding of this check's own sum.
            finite_mean = divisor == k and np.isfinite(expected)
            expected = math.copysign(limits.max if finite_mean else math.inf, expected)
        # A result that is itself subnormal cannot be closer than its spacing.
        spacing = limits.smallest_normal * limits.eps
        tolerance = (1e-13 if value.dtype == torch.float64 else 1e-5) * magnitude + 2 * spacing
        tolerance = float(tolerance) if math.isfinite(expected) else 0
        assert math.isclose(value.item(), float(expected), rel_tol=0, abs_tol=tolerance), (window, value, expected)


def batch_of(kinds, length, dtype=torch.float32, kept_fractions=None):
    """A row of each kind, masked to the fractions in turn. Returns the items, their counts and each row's `Sorted`."""
    rows = [make_items(kind, length, dtype).roll(number) for number, kind in enumerate(kinds)]
    if kept_fractions is None:
        return torch.stack(rows), None, [Sorted(row) for row in rows]
    items, counts, kept = zip(*map(mask_items, rows, itertools.cycle(kept_fractions)), strict=True)
    return torch.stack(items), torch.stack(counts), [Sorted(row) for row in kept]


def check_rows(result, by_sort, window):
    for row, value, cut in zip(by_sort, *(part.cpu() for part in result), strict=True):
        row.check((value, cut), window)


@functools.lru_cache(maxsize=1)
def case(kind, length, dtype):
    """Items and their `Sorted`, kept for the next test, which runs another selection on them."""
    items = make_items(kind, length, dtype)
    return items, Sorted(items)
