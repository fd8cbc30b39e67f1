"""The size of the tail is the one that the caller meant, whatever rounding its fraction has been through."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from fusedloss.functional import cvar
from fusedloss.selection import Tail, Trim, select_cuda
from fusedloss.selection.fraction import read_fraction
from fusedloss.selection.tail import tail_size
from fusedloss.selection.window import kept_ranks

LENGTHS = [10, 1000, 10**4, 10**7 + 1, 2**30, 10**10]


def float32(number):
    return float(np.float32(float(number)))


def sizes(alpha, n):
    """The rank, and the weight of the exact tail."""
    k, rank = tail_size(n, Tail(alpha, None, exact=True, mean=True))
    return rank, k


def assert_sizes(alpha, meant, n):
    rank, k = sizes(alpha, n)
    assert rank == math.ceil(meant * n) and math.isclose(k, meant * n, rel_tol=1e-15), (alpha, n)


def test_every_percentage_at_every_length():
    for percent in range(1, 101):
        for n in LENGTHS:
            assert_sizes(percent / 100, Fraction(percent, 100), n)
            assert_sizes(float32(percent / 100), Fraction(percent, 100), n)


def test_one_minus_a_float32_confidence_level():
    for level in [
        *(Fraction(percent, 100) for percent in range(50, 100)),
        *map(Fraction, ("0.975", "0.9975", "0.999")),
    ]:
        for n in LENGTHS:
            assert_sizes(1 - float32(level), 1 - level, n)


def test_one_minus_any_float32_level_of_four_places():
    for digits in range(1, 10**4):
        level = np.float32(digits / 10**4)
        for alpha in (float(1 - level), 1 - float(level)):
            assert [sizes(alpha, n)[0] for n in (10**4, 10**6)] == [10**4 - digits, (10**4 - digits) * 100], level


def test_small_decimals_in_float32():
    for digits in (1, 5, 25, 123):
        for places in range(3, 10):
            for n in LENGTHS:
                assert_sizes(float32(digits / 10**places), Fraction(digits, 10**places), n)


@pytest.mark.parametrize("n", [3, 7, 999, 3001, 4095])
def test_k_over_n_in_float32_takes_k_items(n):
    assert [sizes(float32(k / n), n) for k in range(1, n + 1)] == [(k, k) for k in range(1, n + 1)]


def test_binary_fractions_stay_exact():
    for alpha in (0.5, 0.25, 0.375, 205 / 2048, 2.0**-13, 2.0**-30, 1.0):
        for n in (2**30 - 1, 2**30, 2**30 + 1, 2**40):
            assert_sizes(alpha, Fraction(alpha), n)
    assert all(sizes(k / 2**20, 2**20) == (k, k) for k in range(1, 2**17))


def test_a_float64_fraction_just_above_a_whole_tail_takes_another_item():
    assert sizes(0.1 + 1e-9, 10)[0] == sizes(0.5 + 2**-40, 2)[0] == 2


@pytest.mark.parametrize("alpha", [5e-324, 3001 * 4097 * 2.0**-1060, float32(1e-30)])
def test_the_smallest_fractions_take_one_item(alpha):
    assert sizes(alpha, 1000)[0] == 1


def test_a_trim_drops_the_items_that_its_decimal_means():
    for percent in range(100):
        for n in [*LENGTHS, 100]:
            for fraction in (percent / 100, float32(percent / 100)):
                dropped = percent * n // 100
                assert kept_ranks(n, Trim(fraction))[:2] == (dropped, n), (fraction, n)
                assert kept_ranks(n, Trim(0.0, fraction))[:2] == (0, n - dropped), (fraction, n)


def fractions_of_every_origin():
    uniform = np.random.default_rng(0).random(100)
    levels = np.float32(np.round(uniform, 4))
    decimals = [digits / 10**places for digits in (1, 7, 123) for places in (3, 4, 6, 9, 25)]
    plain = [*uniform, *decimals, *np.round(uniform, 3), *(np.arange(1, 40) / 39), *np.ceil(uniform * 2**18) / 2**18]
    return [float(x) for x in (*plain, *np.float32(plain), *(1 - levels), *(1 - np.float64(levels)), 5e-324)]


def test_a_tensor_is_read_as_its_number_is():
    fractions = [0.0, *fractions_of_every_origin()]
    in_tensors = torch.stack(read_fraction(torch.tensor(fractions, dtype=torch.float64)), dim=1)
    in_floats = torch.tensor([read_fraction(fraction) for fraction in fractions], dtype=torch.float64)
    torch.testing.assert_close(in_tensors, in_floats, rtol=1e-15, atol=0)


def test_the_cuda_source_reads_every_fraction_as_python_does(standin):
    """The weight of an exact tail shows the fraction that was meant, and the whole numbers among them its error."""
    counts = torch.tensor([1, 10, 13, 16], dtype=torch.float64)
    items = torch.where(torch.arange(16) < counts[:, None], 0.0, -math.inf)
    for fraction in fractions_of_every_origin():
        _, cut = select_cuda(items, counts, Tail(torch.tensor(fraction, dtype=torch.float64), None, True, True))
        assert cut[:, 5].tolist() == [sizes(fraction, n)[1] for n in counts.tolist()], fraction


@pytest.mark.parametrize("select", ["cuda", "cpu", "torch"], indirect=True)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("k, n", [(1, 10), (1, 3), (5, 7), (4000, 40_000)])
def test_every_selection_reads_it(select, exact, k, n):
    _, cut = select(torch.arange(float(n)), None, Tail(float32(k / n), None, exact, mean=True))
    assert (cut[0], cut[5]) == (n - k, k)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_compiled_calls_read_it(backend):
    torch.compiler.reset()
    compiled = torch.compile(cvar, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(torch.arange(30.0), float32(0.1), backend=backend) == 28
    assert compiled(torch.arange(30.0), float32(1 / 3), backend=backend) == 24.5
