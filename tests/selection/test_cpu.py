"""The CPU selection's ways through a batch, its fallback, its memory, and its independence of global state."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

from fusedloss.selection import Median, Trim, bracket, cpu, select_cpu

from .data import (
    DTYPES,
    KINDS,
    MISSES,
    WINDOWS,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    make_items,
    misleading_items,
)

LENGTH = cpu.DIRECT_MAX + 1
MASKS = pytest.mark.parametrize("kept_fractions", [None, (0.7, 0, 1, 0.03, 0.5)], ids=["whole", "masked"])


@pytest.fixture
def fallback():
    with mock.patch.object(cpu, "radix_select", wraps=cpu.radix_select) as spy:
        yield spy


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(cpu, "DIRECT_MAX", 2**11)
    monkeypatch.setattr(cpu, "BLOCK", 2**10)
    monkeypatch.setattr(bracket, "BLOCK", 2**10)


@pytest.mark.usefixtures("small_blocks")
@MASKS
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, torch.float32), (64, torch.float16), (65, torch.float64), (300, torch.float32), (2**11, torch.bfloat16)]
    + [(5000, dtype) for dtype in DTYPES],
    ids=str,
)
def test_blocks_of_rows_single_rows_and_bracketed_rows(length, dtype, kept_fractions):
    items, count, by_sort = batch_of(KINDS, length, dtype, kept_fractions)
    for window in WINDOWS:
        check_rows(select_cpu(items, count, window), by_sort, window)


@pytest.mark.usefixtures("small_blocks")
@MASKS
@pytest.mark.parametrize("length", [500, 20_000])
def test_threads_change_no_bit(length, kept_fractions):
    items, count, _ = batch_of(KINDS, length, torch.float32, kept_fractions)
    results = []
    for threads in (1, 2):
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            results.append(select_cpu(items, count, Trim(0.1, 0.2)))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("miss", MISSES)
def test_a_missed_bracket_falls_back_to_a_radix_select(fallback, miss, dtype):
    items = misleading_items(miss, LENGTH, bracket.sample_positions(LENGTH), dtype)
    window = Median() if dtype == torch.float32 else WORST_HALF
    Sorted(items).check(select_cpu(items, None, window), window)
    fallback.assert_called_once()


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_data_does_not_miss(fallback, kind):
    items = make_items(kind, LENGTH)
    for window in (WORST_5_PERCENT, Median(), Trim(0.1, 0.25)):
        select_cpu(items, None, window)
    fallback.assert_not_called()


@pytest.mark.parametrize("miss", [None, "bracket-overflows"])
def test_extra_memory_is_a_sixteenth_of_the_items_and_a_constant(miss):
    length = 2**23
    items = misleading_items(miss, length, bracket.sample_positions(length)) if miss else make_items("random", length)
    tracemalloc.start()
    with mock.patch.object(torch, "get_num_threads", return_value=1):
        select_cpu(items, None, WORST_HALF)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**20 < peak < items.nbytes / 16 + 6 * 2**20


def test_the_global_generators_and_default_device_are_left_out_of_it():
    items = make_items("random", LENGTH + 1)
    states = torch.get_rng_state(), np.random.get_state()
    with torch.device("meta"):
        result = select_cpu(items, None, WORST_HALF)
    Sorted(items).check(result, WORST_HALF)
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()), (states[0].numpy(), states[1]))
