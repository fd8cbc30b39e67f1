"""The CPU selection's ways through a batch, its fallback, its memory, and its independence of global state."""

from unittest import mock

import pytest
import torch

from bench.suite.timing import weigh
from fusedloss.functional import cvar
from fusedloss.selection import Median, Tail, Trim, blocks, bracket, cpu, select_cpu, select_torch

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

LENGTH = blocks.BLOCK + 1
MASKS = pytest.mark.parametrize("kept_fractions", [None, (0.7, 0, 1, 0.03, 0.5)], ids=["whole", "masked"])


@pytest.fixture
def fallback():
    with mock.patch.object(bracket, "radix_select", wraps=bracket.radix_select) as spy:
        yield spy


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(cpu, "DIRECT_MAX", 2**8)
    monkeypatch.setattr(blocks, "BLOCK", 2**11)


@pytest.mark.usefixtures("small_blocks")
@MASKS
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, torch.float32), (17, torch.float32), (32, torch.float16), (33, torch.float64), (300, torch.float32)]
    + [(2**11, torch.bfloat16)]
    + [(5000, dtype) for dtype in DTYPES],
    ids=str,
)
def test_blocks_of_rows_single_rows_and_bracketed_rows(length, dtype, kept_fractions):
    items, count, by_sort = batch_of(KINDS, length, dtype, kept_fractions)
    for window in WINDOWS:
        check_rows(select_cpu(items, count, window), by_sort, window)


@MASKS
def test_a_batch_that_is_too_small_for_a_bracket(kept_fractions):
    items, count, by_sort = batch_of(KINDS, 300, torch.float32, kept_fractions)
    for window in WINDOWS:
        check_rows(select_cpu(items, count, window), by_sort, window)


@pytest.mark.parametrize(("rows", "length"), [(2**16 + 1, 16), (2**12 + 1, 256)])
@pytest.mark.parametrize("masked", [False, True])
def test_more_rows_than_are_taken_at_once(rows, length, masked):
    items, count = make_items("random", rows * length).view(rows, 1, length), None
    if masked:
        count = (items < 1).sum(-1).double()
        items = items.masked_fill(items >= 1, -torch.inf)
    torch.testing.assert_close(select_cpu(items, count, Median()), select_torch(items, count, Median()))


@pytest.mark.usefixtures("small_blocks")
@MASKS
@pytest.mark.parametrize("length", [300, 5000])
def test_rows_whose_bracket_stays_crowded_fall_back_alone(length, kept_fractions, monkeypatch):
    monkeypatch.setattr(bracket, "STEPS", 2)
    items, count, by_sort = batch_of(KINDS, length, torch.float32, kept_fractions)
    for window in (WORST_5_PERCENT, Median(), Trim(0.1, 0.25)):
        check_rows(select_cpu(items, count, window), by_sort, window)


@pytest.mark.parametrize("window", [WORST_5_PERCENT, Trim(0.1), Trim(0.0, 0.3)], ids=str)
@pytest.mark.parametrize("odd_item", [None, torch.nan, torch.inf, -torch.inf, 3e38, -3e38])
def test_smooth_rows_are_added_up_while_their_bracket_is_emptied(window, odd_item):
    items = make_items("random", 2**20).view(4, -1)
    if odd_item is not None:
        items[1, 1000:1002] = odd_item
    with mock.patch.object(blocks, "_blocks", wraps=blocks._blocks) as passes:
        result = select_cpu(items, None, window)
    check_rows(result, [Sorted(row) for row in items], window)
    if odd_item is None:
        assert sum(call.args[0].shape == items.shape for call in passes.call_args_list) == 4


@pytest.mark.parametrize("k", [1, 30, 200])
def test_a_few_largest_items_take_one_count(k):
    items, window = make_items("random", 2**20).view(4, -1), Tail(None, k, exact=False, mean=True)
    with mock.patch.object(blocks, "_blocks", wraps=blocks._blocks) as passes:
        result = select_cpu(items, None, window)
    check_rows(result, [Sorted(row) for row in items], window)
    assert sum(call.args[0].shape == items.shape for call in passes.call_args_list) == 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [2, 700])
def test_medians_that_lie_in_a_gap(rows, dtype):
    length = 2 * (cpu.DIRECT_MAX // rows + 64)
    items = make_items("random", rows * length, dtype).view(rows, length)
    items[::2, ::2] += 100
    check_rows(select_cpu(items, None, Median()), [Sorted(row) for row in items], Median())


@pytest.mark.parametrize("length", [cpu.DIRECT_MAX + 2, LENGTH + 1])
def test_a_median_between_two_runs_of_ties(length):
    items = torch.tensor([1.0, 3.0]).repeat(length // 2)
    Sorted(items).check(select_cpu(items, None, Median()), Median())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("miss", MISSES)
def test_a_misleading_sample_changes_no_result(miss, dtype):
    items = misleading_items(miss, LENGTH, bracket.sample_positions(LENGTH), dtype)
    window = Median() if dtype == torch.float32 else WORST_HALF
    Sorted(items).check(select_cpu(items, None, window), window)


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_data_does_not_fall_back(fallback, kind):
    items = make_items(kind, LENGTH)
    for window in (WORST_5_PERCENT, Median(), Trim(0.1, 0.25)):
        select_cpu(items, None, window)
    fallback.assert_not_called()


@pytest.mark.parametrize("falls_back", [False, True])
def test_extra_memory_is_a_sixteenth_of_the_items_and_a_constant(fallback, falls_back, monkeypatch):
    if falls_back:
        monkeypatch.setattr(bracket, "STEPS", 1)
    items = make_items("random", 2**23)
    _, weight = weigh(lambda: select_cpu(items, None, WORST_HALF), items.device)
    assert 2**20 < weight.peak < items.nbytes / 16 + 6 * 2**20
    assert fallback.called == falls_back


def test_the_global_generator_and_default_device_are_left_out_of_it():
    items = make_items("random", LENGTH + 2)
    state = torch.get_rng_state()
    with torch.device("meta"):
        result = select_cpu(items, None, WORST_HALF)
    Sorted(items).check(result, WORST_HALF)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(12,), (1, 12), (3, 4)], ids=str)
def test_the_value_may_be_changed_in_place(shape):
    losses = torch.arange(12.0).view(shape).requires_grad_()
    cvar(losses, mask=losses >= 0, k=1, dim=-1).mul_(2).sum().backward()
    assert (losses.grad[..., -1] == 2).all() and not losses.grad[..., :-1].any()
