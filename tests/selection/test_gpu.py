"""The CUDA library on a real device."""

import math

import pytest
import torch

from fusedloss.selection import Median, Tail, Trim, library_problem, select, select_cuda, select_torch

from .data import (
    BOTH_ENDS,
    BRACKET_MIN,
    DTYPES,
    KINDS,
    MASKS,
    MIDDLES,
    MISSES,
    ONE_BLOCK_MAX,
    SHORT_MAX,
    TAILS,
    VERY_LONG_MIN,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    cuda_sample_positions,
    make_items,
    mask_items,
    misaligned,
    misleading_items,
)
from .test_traced import select_operator, select_traced

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

DEVICE = "cuda"
every_path = pytest.mark.parametrize("length", [100, 1000, ONE_BLOCK_MAX + 1, BRACKET_MIN + 5])
every_batched_path = pytest.mark.parametrize("length", [5, 100, SHORT_MAX + 1, ONE_BLOCK_MAX + 1, VERY_LONG_MIN + 1])


def test_the_library_is_built_and_runs():
    assert library_problem() is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_a_sort(kind, dtype):
    for length in (0, 1, 1031, ONE_BLOCK_MAX, ONE_BLOCK_MAX + 1, BRACKET_MIN - 1, BRACKET_MIN):
        items = make_items(kind, length, dtype)
        by_sort, on_device = Sorted(items), misaligned(items.to(DEVICE), length % 2)
        for tail in TAILS[:4]:
            by_sort.check(select_cuda(on_device, None, tail), tail)


@every_path
@pytest.mark.parametrize("selection", [select_cuda, select_torch])
@pytest.mark.parametrize("kept_fraction", [0, 0.003, 0.7])
def test_masked_items_do_not_count(length, selection, kept_fraction):
    items, count, kept = mask_items(make_items("infinite", length), kept_fraction)
    by_sort = Sorted(kept)
    for tail in TAILS:
        by_sort.check(selection(items.to(DEVICE), count.to(DEVICE), tail), tail)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("miss", MISSES)
def test_a_missed_bracket_falls_back_to_all_items(miss, dtype):
    items = misleading_items(miss, BRACKET_MIN, cuda_sample_positions(BRACKET_MIN), dtype)
    Sorted(items).check(select_cuda(items.to(DEVICE), None, WORST_HALF), WORST_HALF)


@every_batched_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kept_fractions", [None, MASKS], ids=["whole", "masked"])
def test_each_row_of_a_batch_matches_a_sort(length, dtype, kept_fractions):
    kinds = KINDS if length < VERY_LONG_MIN else ["random", "huge", "saturated", "infinite"]
    items, count, by_sort = batch_of(kinds, length, dtype, kept_fractions)
    on_device = items.to(DEVICE), None if count is None else count.to(DEVICE)
    for window in TAILS[:4] + MIDDLES:
        check_rows(select_cuda(*on_device, window), by_sort, window)


@pytest.mark.parametrize("rows, length", [(2**20, 9), (2**14, 300), (4096, 4096), (300, 2**16), (64, 2**18)])
@pytest.mark.parametrize("window", [WORST_5_PERCENT, BOTH_ENDS, Median()], ids=str)
def test_more_rows_than_the_device_holds_at_once(rows, length, window):
    """Each row is masked to another degree, and the sorting selection is the judge."""
    items = make_items("random", rows * length).view(rows, length).to(DEVICE)
    count = torch.arange(rows, device=DEVICE) * 7919 % (length + 1)
    items[torch.arange(length, device=DEVICE) >= count[:, None]] = -math.inf
    value, cut = select_cuda(items, count.double(), window)
    expected_value, expected_cut = select_torch(items, count.double(), window)
    torch.testing.assert_close(value, expected_value, rtol=1e-5, atol=1e-6)
    assert torch.equal(cut[:, 5], expected_cut[:, 5])
    # Either may leave an end at which nothing is dropped open.
    closed = cut[:, 0].isfinite()
    torch.testing.assert_close(cut[closed], expected_cut[closed], rtol=1e-15, atol=0)
    assert torch.equal(value, select_cuda(items, count.double(), window)[0])


@pytest.mark.parametrize("length", [ONE_BLOCK_MAX + 1, VERY_LONG_MIN])
def test_a_row_whose_bracket_fails_falls_back_alone(length):
    positions = cuda_sample_positions(length, rows=4)
    items = torch.stack([make_items("random", length), *[misleading_items(miss, length, positions) for miss in MISSES]])
    for window in (WORST_HALF, Trim(0.4, 0.3)):
        check_rows(select_cuda(items.to(DEVICE), None, window), [Sorted(row) for row in items], window)


@every_batched_path
def test_a_captured_batch_follows_its_fraction_on_the_device(length):
    items, count, by_sort = batch_of(["random", "saturated", "periodic"], length, kept_fractions=MASKS)
    items, count, upper = items.to(DEVICE), count.to(DEVICE), torch.zeros((), device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    # A capture fails if anything in it waits for the device.
    with torch.cuda.graph(graph):
        result = select(items, count, Trim(upper, torch.tensor(0.25, device="cpu")))
    for fraction in (0.1, 0.0, 0.7):
        upper.fill_(fraction)
        graph.replay()
        check_rows(result, by_sort, Trim(fraction, 0.25))
    upper.fill_(0.8)
    graph.replay()
    assert result[0].isnan().all()


@every_path
def test_bits_repeat(length):
    items = make_items("random", length, torch.float64).to(DEVICE)
    tail = Tail(None, 1000, exact=False, mean=False)
    assert len({select_cuda(items, None, tail)[0].item() for _ in range(50)}) == 1


@pytest.mark.parametrize("missed", [False, True])
def test_more_items_than_32_bits_can_count(missed):
    length = 2**32 + 2**20 + 3
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 2.5 * length:
        pytest.skip("needs 11 GB of free device memory")
    items = torch.ones(length, dtype=torch.float16, device=DEVICE)
    items[-5:] = 3
    positions = cuda_sample_positions(length)
    positions = positions[positions < length - 5] if missed else positions[:0]
    items[positions.to(DEVICE)] = 0
    k, ones = 2**31 + 1, length - 5 - len(positions)
    value, cut = select_cuda(items, None, Tail(None, k, exact=False, mean=False))
    assert cut.tolist() == [1, 1, (k - 5) / ones, math.inf, 1, k]
    assert math.isclose(value.item(), k + 10, rel_tol=1e-7)


@every_path
def test_never_waits_for_the_device(length):
    items, count, _ = (tensor.to(DEVICE) for tensor in mask_items(make_items("random", length), 0.7))
    select(items, count, WORST_5_PERCENT)
    torch.cuda.synchronize()
    # Torch's sync debug mode cannot see into our library, so keep the stream busy and check that it still is.
    torch.cuda._sleep(2_000_000_000)
    select(items, count, WORST_5_PERCENT)
    assert not torch.cuda.current_stream().query()


@every_path
def test_a_captured_graph_replays_on_new_items_and_counts(length):
    items = torch.zeros(length, device=DEVICE)
    count = torch.tensor(length, dtype=torch.float64, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = select(items, count, WORST_5_PERCENT)
    for kind, kept_fraction in [("random", 1), ("nan", 1), ("saturated", 0.5), ("negative", 0.1)]:
        new_items, new_count, kept = mask_items(make_items(kind, length), kept_fraction)
        items.copy_(new_items)
        count.copy_(new_count)
        graph.replay()
        Sorted(kept).check(result, WORST_5_PERCENT)


@every_path
def test_runs_on_the_current_stream(length):
    source = make_items("random", length).to(DEVICE)
    items = torch.zeros_like(source)
    select_cuda(items, None, WORST_5_PERCENT)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        items.copy_(source)
        result = select_cuda(items, None, WORST_5_PERCENT)
    torch.cuda.synchronize()
    Sorted(source).check(result, WORST_5_PERCENT)


@every_path
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_items_on_a_device_that_is_not_current(length):
    items = make_items("random", length)
    with torch.cuda.device(0):
        result = select(items.to("cuda:1"), None, WORST_5_PERCENT)
        assert torch.cuda.current_device() == 0
    Sorted(items).check(result, WORST_5_PERCENT)


def test_the_operator_passes_opcheck_and_compiles():
    items = make_items("random", 100_000).to(DEVICE)
    torch.library.opcheck(select_operator, (items, None, 0.1, 0, False, True, False))
    Sorted(items).check(torch.compile(select_traced, fullgraph=True)(items, None, WORST_HALF), WORST_HALF)
