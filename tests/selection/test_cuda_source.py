"""What the CUDA source does besides finding the right answer, observed on the stand-in runtime."""

import pytest
import torch

from fusedloss.selection import Tail, cuda, select, select_cuda

from . import sanitizer_target
from .data import (
    BRACKET_MIN,
    DTYPES,
    KINDS,
    MISSES,
    ONE_BLOCK_MAX,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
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


@pytest.mark.parametrize("length", [1, BRACKET_MIN])
def test_every_failed_runtime_call_is_reported_and_stops_the_work(standin, length):
    items = torch.zeros(length)
    select_cuda(items, None, WORST_5_PERCENT)
    for call in range(1, standin.calls + 1):
        standin.calls, standin.failing_call, standin.failure = 0, call, 700
        with pytest.raises(RuntimeError, match="CUDA error 700"):
            select_cuda(items, None, WORST_5_PERCENT)
        assert standin.calls == call


@pytest.mark.parametrize("alpha", [0.0, 1.5, float("nan")])
def test_the_c_interface_refuses_an_impossible_tail(standin, alpha):
    with pytest.raises(RuntimeError, match="CUDA error 1:"):
        select_cuda(torch.zeros(4), None, Tail(alpha, None, exact=False, mean=True))
    assert standin.launches == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_workspace_is_a_sixteenth_of_the_items_and_a_constant(standin, dtype):
    library = cuda.load_library(cuda.LIBRARY_PATH)
    assert library.fusedloss_workspace_bytes(ONE_BLOCK_MAX, cuda.FORMATS[dtype]) == 0
    for length in (ONE_BLOCK_MAX + 1, BRACKET_MIN, 2**33):
        assert 0 < library.fusedloss_workspace_bytes(length, cuda.FORMATS[dtype]) < length * dtype.itemsize / 16 + 2**19


@pytest.mark.parametrize("length", [BRACKET_MIN, BRACKET_MIN + 12345, 2**31 + 7, 2**40])
def test_the_sample_takes_distinct_items_from_the_whole_input(standin, length):
    positions = cuda_sample_positions(length)
    assert 0 <= positions[0] and 0.999 * length < positions[-1] < length
    assert (positions.diff() > 0).all()


def test_the_target_for_compute_sanitizer_runs(standin, capsys):
    sanitizer_target.main("cpu")
    assert "match a sort" in capsys.readouterr().out
