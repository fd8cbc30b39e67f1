"""The selection across three real processes, on gloo over loopback."""

import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fusedloss.selection import select_across

from .data import DTYPES, KINDS, TAILS, WORST_5_PERCENT, Sorted, make_items, mask_items

RANKS = 3

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="torch was built without torch.distributed")


def cases():
    """Yield all ranks' items, how many each rank holds, the fraction kept by a mask or None, and the tail."""
    for row, kind in enumerate(KINDS):
        for column, dtype in enumerate(DTYPES):
            yield make_items(kind, 1000, dtype), [701, 0, 299], None, TAILS[(row + column) % len(TAILS)]
    for tail in TAILS:
        yield make_items("infinite", 1000), [1, 600, 399], 0.7, tail
    yield make_items("random", 300_000), [0, 299_000, 1000], None, WORST_5_PERCENT
    yield make_items("random", 30), [10, 10, 10], 0, WORST_5_PERCENT
    yield torch.empty(0), [0, 0, 0], None, WORST_5_PERCENT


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
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, each rank's value, cut and sizes of all-reduced tensors."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)
    return list(zip(*[torch.load(folder / f"rank{rank}") for rank in range(RANKS)], strict=True))


def test_every_rank_gets_the_selection_of_the_joined_items(results):
    for (items, lengths, kept_fraction, tail), (first, *others) in zip(cases(), results, strict=True):
        if kept_fraction is not None:
            items = torch.cat([mask_items(shard, kept_fraction)[2] for shard in items.split(lengths)])
        Sorted(items).check(first[:2], tail)
        for other in others:
            torch.testing.assert_close(other[:2], first[:2], rtol=0, atol=0, equal_nan=True)


def test_traffic_is_the_documented_one_for_any_batch(results):
    documented = {2: (4, 16_672), 4: (5, 40_992), 8: (8, 86_048)}
    for (items, *_), ranks in zip(cases(), results, strict=True):
        for _, _, sizes in ranks:
            assert (len(sizes), sum(sizes)) == documented[items.element_size()]
