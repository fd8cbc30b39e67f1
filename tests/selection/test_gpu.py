"""The CUDA library on a real device."""

import math

import pytest
import torch

from fusedloss.selection import Tail, library_problem, select, select_cuda, select_torch

from .data import (
    BRACKET_MIN,
    DTYPES,
    KINDS,
    MISSES,
    ONE_BLOCK_MAX,
    TAILS,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
    cuda_sample_positions,
    make_items,
    mask_items,
    misaligned,
    misleading_items,
)
from .test_traced import select_operator, select_traced

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

DEVICE = "cuda"
every_path = pytest.mark.parametrize("length", [1000, ONE_BLOCK_MAX + 1, BRACKET_MIN + 5])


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
