"""Inputs for the selections, and the check of a result against a sort."""

import functools
import math

import numpy as np
import torch

from fusedloss.selection import Tail, cuda

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ONE_BLOCK_MAX = 2**15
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


def cuda_sample_positions(length):
    library = cuda.load_library(cuda.LIBRARY_PATH)
    positions = torch.empty(library.fusedloss_sample_positions(length, None), dtype=torch.int64)
    library.fusedloss_sample_positions(length, positions.data_ptr())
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


class Sorted:
    """The unmasked items in descending order, from which every result follows by its definition."""

    def __init__(self, items):
        self.dtype = items.dtype
        self.descending = np.sort(items.cpu().double().numpy())[::-1]

    def check(self, result, tail):
        value, cut = result
        assert value.shape == () and value._base is None
        assert value.dtype == (torch.float64 if self.dtype == torch.float64 else torch.float32)
        assert cut.dtype == torch.float64
        expected_value, magnitude, expected_cut = self._expect(tail)
        np.testing.assert_allclose(cut.tolist()[1:3], expected_cut[1:3], rtol=1e-15, atol=0, err_msg=str(tail))
        exact = [0, 3, 4, 5]
        np.testing.assert_array_equal(cut.cpu().numpy()[exact], np.array(expected_cut)[exact], err_msg=str(tail))

        limits = torch.finfo(value.dtype)
        if abs(expected_value) > limits.max:
            # A mean of finite items can pass the limit only by the rounding of this check's own sum.
            finite_mean = tail.mean and np.isfinite(expected_value)
            expected_value = math.copysign(limits.max if finite_mean else math.inf, expected_value)
        # A result that is itself subnormal cannot be closer than its spacing.
        spacing = limits.smallest_normal * limits.eps
        tolerance = (1e-13 if value.dtype == torch.float64 else 1e-5) * magnitude + 2 * spacing
        tolerance = float(tolerance) if math.isfinite(expected_value) else 0
        np.testing.assert_allclose(value.item(), float(expected_value), rtol=0, atol=tolerance, err_msg=str(tail))

    def _expect(self, tail):
        n = len(self.descending)
        if n == 0:
            return 0.0, 0.0, [-math.inf, 0, 0, 0, 0, 0]
        rank = min(tail.k, n) if tail.k else max(1, math.ceil(tail.alpha * n * (1 - 1e-14)))
        k = tail.alpha * n if tail.exact and not tail.k and abs(tail.alpha * n - rank) > 1e-14 * rank else rank
        if math.isnan(self.descending[0]):
            return math.nan, 0.0, [math.nan, math.nan, math.nan, k, math.nan, math.nan]

        threshold = float(self.descending[rank - 1])
        above, ties = int((self.descending > threshold).sum()), int((self.descending == threshold).sum())
        divisor = k if tail.mean else 1
        cut = [threshold, 1 / divisor, (k - above) / ties / divisor, k, above, ties]
        if math.isinf(threshold):
            return threshold, 0.0, cut
        whole, last = self.descending[: rank - 1], np.longdouble(k - (rank - 1)) * threshold
        value = (whole.sum(dtype=np.longdouble) + last) / divisor
        return value, (np.abs(whole).sum(dtype=np.longdouble) + abs(last)) / divisor, cut


@functools.lru_cache(maxsize=1)
def case(kind, length, dtype):
    """Items and their `Sorted`, kept for the next test, which runs another selection on them."""
    items = make_items(kind, length, dtype)
    return items, Sorted(items)
