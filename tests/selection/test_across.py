"""The selection across three real processes, on gloo over loopback."""

import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fusedloss.functional import cvar
from fusedloss.selection import Median, Tail, select_across
from fusedloss.selection.cut import value_dtype

from .data import DTYPES, KINDS, WINDOWS, WORST_5_PERCENT, Sorted, by_sorting, make_items, mask_items

RANKS = 3

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch was built without torch.distributed")


def cases():
    """Yield all ranks' items, how many each rank holds, the fraction kept by a mask or None, and the tail."""
    for row, kind in enumerate(KINDS):
        for column, dtype in enumerate(DTYPES):
            yield make_items(kind, 1000, dtype), [701, 0, 299], None, WINDOWS[(row + 3 * column) % len(WINDOWS)]
    for tail in WINDOWS:
        yield make_items("infinite", 1000), [1, 600, 399], 0.7, tail
    yield make_items("random", 300_000), [0, 299_000, 1000], None, WORST_5_PERCENT
    yield make_items("random", 30), [10, 10, 10], 0, WORST_5_PERCENT
    yield torch.empty(0), [0, 0, 0], None, WORST_5_PERCENT
    yield torch.empty(0), [0, 0, 0], None, Median()


def mixed_cases():
    """Yield each rank's losses, in dtypes that differ, and k."""
    float16, bfloat16, float32, float64 = DTYPES
    for one, other in [(bfloat16, float32), (float16, bfloat16), (float32, float16), (float64, float32)]:
        yield [make_items("random", 40, one), torch.empty(0, dtype=other), make_items("random", 30, one)], 9
        yield [make_items("random", 40, one), make_items("random", 40, other), make_items("negative", 9, other)], 17
        # The threshold is on the first rank, and may round to an item of the second from above or from below.
        for nudge in (1, -1):
            near = torch.tensor([1 + nudge * torch.finfo(one).eps], dtype=one)
            yield [near, torch.tensor([2, 1, 0], dtype=other), torch.tensor([2.0])], 3 if nudge > 0 else 4
        yield [torch.ones(2, dtype=one), torch.ones(1, dtype=other), torch.zeros(1)], 2


def run_mixed(losses, k, backend):
    value = cvar(losses.requires_grad_(), k=k, group=dist.group.WORLD, backend=backend)
    return value.detach(), torch.autograd.grad(value, losses)[0] / RANKS


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS, timeout=timeout)
    results, sizes, all_reduce = [], [], dist.all_reduce

    # A Mock would keep the group, and so gloo's threads, alive until the interpreter is being torn down.
    def recording_all_reduce(tensor, group):
        sizes.append(tensor.nbytes)
        all_reduce(tensor, group=group)

    for items, lengths, kept_fraction, tail in cases():
        shard, count = items.split(lengths)[rank], None
        if kept_fraction is not None:
            shard, count, _ = mask_items(shard, kept_fraction)
        with mock.patch.object(dist, "all_reduce", recording_all_reduce):
            value, cut = select_across(shard, count, tail, dist.group.WORLD)
        results.append((value, cut, sizes.copy()))
        sizes.clear()
    torch.save(results, folder / f"rank{rank}")
    mixed = [run_mixed(shards[rank], k, backend) for shards, k in mixed_cases() for backend in ("auto", "torch")]
    torch.save(mixed, folder / f"mixed{rank}")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
    return folder


def by_case(folder, name):
    return list(zip(*[torch.load(folder / f"{name}{rank}") for rank in range(RANKS)], strict=True))


@pytest.fixture(scope="module")
def results(folder):
    """For each case, each rank's value, cut and sizes of all-reduced tensors."""
    return by_case(folder, "rank")


def test_every_rank_gets_the_selection_of_the_joined_items(results):
    for (items, lengths, kept_fraction, tail), (first, *others) in zip(cases(), results, strict=True):
        if kept_fraction is not None:
            items = torch.cat([mask_items(shard, kept_fraction)[2] for shard in items.split(lengths)])
        Sorted(items).check(first[:2], tail)
        for other in others:
            torch.testing.assert_close(other[:2], first[:2], rtol=0, atol=0, equal_nan=True)


def test_ranks_may_differ_in_dtype(folder):
    twice = [case for case in mixed_cases() for _ in range(2)]
    for (shards, k), ranks in zip(twice, by_case(folder, "mixed"), strict=True):
        expected, shares = by_sorting(torch.cat([shard.double() for shard in shards]), k)
        for shard, share, (value, gradient) in zip(shards, shares.split([*map(len, shards)]), ranks, strict=True):
            assert value.dtype == value_dtype(shard)
            torch.testing.assert_close(value, expected.to(value.dtype), rtol=1e-15, atol=0)
            torch.testing.assert_close(gradient, share.to(shard.dtype), rtol=2 * torch.finfo(shard.dtype).eps, atol=0)


def test_traffic_is_the_documented_one_for_any_batch_and_dtype(results):
    for (*_, window), ranks in zip(cases(), results, strict=True):
        expected = 294_944 if isinstance(window, Tail) else 524_320
        assert {(len(sizes), sum(sizes)) for _, _, sizes in ranks} == {(6, expected)}
