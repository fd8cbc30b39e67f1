"""What the CUDA source does besides finding the right answer, observed on the stand-in runtime."""

import pytest
import torch

from fusedloss.selection import Median, Tail, Trim, cuda, select, select_cuda

from . import sanitizer_target
from .data import (
    BRACKET_MIN,
    DTYPES,
    KINDS,
    MISSES,
    ONE_BLOCK_MAX,
    SHORT_MAX,
    VERY_LONG_MIN,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    cuda_sample_positions,
    make_items,
    misaligned,
    misleading_items,
)
from .traffic import bytes_per_item


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "length, launches, memsets",
    [(0, 1, 0), (ONE_BLOCK_MAX, 1, 0), (ONE_BLOCK_MAX + 1, 1, 1), (BRACKET_MIN - 1, 1, 1), (BRACKET_MIN, 3, 0)],
)
def test_the_stream_operations_are_the_documented_ones_on_the_current_stream(standin, length, launches, memsets, dtype):
    standin.stream = 2**40 + 8
    select(torch.zeros(length, dtype=dtype), None, WORST_5_PERCENT)
    assert (standin.launches, standin.memsets) == (launches, memsets)


@pytest.mark.parametrize(
    "length, launches", [(SHORT_MAX, 1), (SHORT_MAX + 1, 1), (ONE_BLOCK_MAX + 1, 3), (VERY_LONG_MIN, 3)]
)
def test_a_batch_takes_as_many_launches_whatever_its_rows_and_window(standin, length, launches):
    for rows, window in [(2, WORST_HALF), (3, Trim(0.1, 0.2)), (max(2, 2**17 // length), Median())]:
        standin.launches = 0
        select(torch.zeros(rows, length, dtype=torch.bfloat16), None, window)
        assert (standin.launches, standin.memsets) == (launches, 0)


@pytest.mark.parametrize("rows, length", [(8, 2**17), (4, 2**18), (2, VERY_LONG_MIN)])
@pytest.mark.parametrize("window", [WORST_HALF, Median(), Trim(0.1)], ids=str)
def test_a_batch_reads_at_most_five_bytes_per_float32_item(rows, length, window):
    assert 4 <= bytes_per_item(make_items("random", rows * length).view(rows, length), window) <= 5


def test_two_ends_share_one_read():
    assert 4 <= bytes_per_item(make_items("random", BRACKET_MIN), Trim(0.1, 0.1)) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_reads_at_most_five_bytes_per_float32_item(kind):
    # The median has the widest bracket, and the shortest input spreads the fixed costs least.
    assert 4 <= bytes_per_item(make_items(kind, BRACKET_MIN), WORST_HALF) <= 5


@pytest.mark.parametrize("miss, dtype", [*zip(MISSES, DTYPES[2:] + DTYPES[:1], strict=True)], ids=str)
def test_a_missed_bracket_falls_back_to_all_items(standin, miss, dtype):
    items = misleading_items(miss, BRACKET_MIN, cuda_sample_positions(BRACKET_MIN), dtype)
    Sorted(items).check(select_cuda(items, None, WORST_HALF), WORST_HALF)
    assert standin.bytes_loaded > (3 if dtype.itemsize == 2 else 4) * items.nbytes


@pytest.mark.parametrize("length", [ONE_BLOCK_MAX, 10**5, BRACKET_MIN])
def test_bits_do_not_depend_on_the_order_in_which_threads_run(standin, length):
    items = make_items("random", length, torch.float64)
    # A tail this short is summed from the buffer alone, whose order is what changes.
    for tail in (WORST_HALF, Tail(None, 1000, exact=False, mean=False)):
        standin.reversed = False
        value, cut = select_cuda(items, None, tail)
        standin.reversed = True
        reversed_value, reversed_cut = select_cuda(items, None, tail)
        assert torch.equal(value, reversed_value) and torch.equal(cut, reversed_cut)


@pytest.mark.parametrize("length", [100, SHORT_MAX + 1, 4 * ONE_BLOCK_MAX, VERY_LONG_MIN])
def test_a_batch_ends_with_the_same_bits_in_whatever_order_its_blocks_start(standin, length):
    """Blocks run one at a time here, and one that waits for a block that has not started stops the process."""
    standin.sms, window = 6, Trim(0.1, 0.25)
    items, count, by_sort = batch_of(["random"] * 3, length, torch.float64, kept_fractions=(1, 0, 0.7))
    expected = select_cuda(items, count, window)
    check_rows(expected, by_sort, window)
    for standin.reversed, standin.scattered in [(True, False), (False, True)]:
        torch.testing.assert_close(select_cuda(items, count, window), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [ONE_BLOCK_MAX - 1, BRACKET_MIN + 3])
def test_bits_do_not_depend_on_the_address(standin, length, dtype):
    # Items that cancel leave a sum made of rounding errors, which shows any change of order.
    half = make_items("random", length // 2, torch.float64).mul(2).exp().clamp(max=6e4)
    items = torch.cat([half, -half, half[:1] * 0]).to(dtype)
    tail = Tail(1.0, None, exact=False, mean=False)
    assert len({select_cuda(misaligned(items, by), None, tail)[0].item() for by in (0, 1, 3)}) == 1


@pytest.mark.parametrize("length", [ONE_BLOCK_MAX, BRACKET_MIN])
def test_float32_partial_sums_at_their_worst_stay_within_the_documented_bound(standin, length):
    # Each thread starts each tile with a 1, to which float32 cannot add any of its 31 other items.
    items = torch.full((length,), 2.0**-24, dtype=torch.bfloat16)
    items.view(-1, 4, 512, 8)[:, 0, :, 0] = 1
    items.view(-1, 4, 512, 8)[:, 3, :, 7] = 0
    value, _ = select_cuda(items, None, Tail(1.0, None, exact=False, mean=True))
    assert value.item() == pytest.approx(items.double().mean().item(), rel=2e-6, abs=0)


def test_a_long_run_of_equal_terms_does_not_drift(standin):
    standin.sms = 1
    items = torch.full((BRACKET_MIN,), 0.1, dtype=torch.float64)
    items[::16] = 0
    value, _ = select_cuda(items, None, Tail(1.0, None, exact=False, mean=True))
    assert value.item() == pytest.approx(0.1 * 15 / 16, rel=1e-15, abs=0)


def test_more_sms_than_the_workspace_has_sums_for(standin):
    standin.sms = 1000
    items = make_items("random", BRACKET_MIN, torch.float64)
    Sorted(items).check(select_cuda(items, None, WORST_5_PERCENT), WORST_5_PERCENT)


@pytest.mark.parametrize("shape", [1, SHORT_MAX + 1, ONE_BLOCK_MAX + 1, (2, ONE_BLOCK_MAX + 1), BRACKET_MIN], ids=str)
def test_every_failed_runtime_call_is_reported_and_stops_the_work(standin, shape):
    items = torch.zeros(shape)
    select_cuda(items, None, WORST_5_PERCENT)
    for call in range(1, standin.calls + 1):
        standin.calls, standin.failing_call, standin.failure = 0, call, 700
        with pytest.raises(RuntimeError, match="CUDA error 700"):
            select_cuda(items, None, WORST_5_PERCENT)
        assert standin.calls == call


@pytest.mark.parametrize(
    "rows, length, kind", [(-1, 4, 0), (1, -1, 0), (2**31, 1, 0), (2**20, 2**20 + 1, 0), (1, 4, 3)]
)
def test_the_c_interface_refuses_an_impossible_call(standin, rows, length, kind):
    window, memory = cuda.to_c(WORST_HALF), torch.zeros(6, dtype=torch.float64)
    window.kind, address = kind, memory.data_ptr()
    library = cuda.load_library(cuda.LIBRARY_PATH)
    assert library.fusedloss_select_rows(address, rows, length, 2, None, window, address, address, None, None) == 1
    assert standin.launches == 0


@pytest.mark.parametrize("length", [100, SHORT_MAX + 1, ONE_BLOCK_MAX + 1])
def test_a_count_that_no_row_can_have_is_held_to_the_row(standin, length):
    items = make_items("random", 3 * length).view(3, length)
    _, cut = select_cuda(items, torch.tensor([-5, 1e30, torch.nan], dtype=torch.float64), Trim(0.0))
    assert cut[:, 5].tolist() == [0, length, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_workspace_is_as_small_as_documented(standin, dtype):
    def workspace_bytes(rows, length, window=WORST_HALF):
        library = cuda.load_library(cuda.LIBRARY_PATH)
        return library.fusedloss_workspace_bytes(rows, length, cuda.FORMATS[dtype], cuda.to_c(window))

    assert workspace_bytes(1, ONE_BLOCK_MAX) == workspace_bytes(10**6, ONE_BLOCK_MAX) == 0
    assert 0 < workspace_bytes(1, BRACKET_MIN - 1) <= 201 * 1024
    for window, brackets in [(WORST_HALF, 1), (Median(), 1), (Trim(0.1), 1), (Trim(0.1, 0.1), 2)]:
        for length in (ONE_BLOCK_MAX + 1, VERY_LONG_MIN - 1):
            assert 0 < workspace_bytes(64, length, window) / 64 <= brackets * length * dtype.itemsize / 11
        for rows, length in [(1, BRACKET_MIN), (1, 2**33), (64, VERY_LONG_MIN)]:
            assert 0 < workspace_bytes(rows, length, window) / rows <= brackets * length * dtype.itemsize / 16 + 2**19


@pytest.mark.parametrize(
    "rows, length", [(2, ONE_BLOCK_MAX + 1), (1, BRACKET_MIN), (1, BRACKET_MIN + 12345), (1, 2**31 + 7), (1, 2**40)]
)
def test_the_sample_takes_distinct_items_from_the_whole_row(standin, rows, length):
    positions = cuda_sample_positions(length, rows)
    assert 0 <= positions[0] and 0.999 * length < positions[-1] < length
    assert (positions.diff() > 0).all()


def test_the_target_for_compute_sanitizer_runs(standin, capsys):
    sanitizer_target.main("cpu")
    assert "match a sort" in capsys.readouterr().out
