"""Run a function on several real processes, joined by gloo over loopback."""

import datetime
import multiprocessing
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def _run_rank(rank, function, count, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=120), count, rank)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def run(function, count, folder):
    """Call `function(rank)` on each of `count` ranks."""
    # The ranks share these imports. A forked rank also ends with no interpreter shutdown, which gloo's threads could
    # abort: torch's own caches keep the groups of a DeviceMesh alive past `destroy_process_group`.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "fusedloss"])
    with mock.patch.dict(os.environ, LOOPBACK, TRITON_INTERPRET="1"):
        torch.multiprocessing.start_processes(
            _run_rank, (function, count, folder / "store"), count, start_method="forkserver"
        )
