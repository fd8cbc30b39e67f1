"""The kernels compile for real GPUs, and their sm_90 machine code keeps within its budgets."""

import itertools
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton

import fusedloss
from bench import machine_code, offline
from fusedloss.catalog import FAMILIES
from fusedloss.kernels import device

from .families import module, names, usual
from .test_random_calls import FLOATS, LAYOUTS


@pytest.fixture(scope="module")
def compiler():
    """Runs a function in a process where Triton compiles, since here it may be interpreting."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def binary_sizes(launches, target):
    return [len(offline.compile_launch(launch, target).kernel) for launch in launches]


def pairwise(*factors):
    """Rows in which every two values of different factors meet, chosen greedily."""
    rows, cover = list(itertools.product(*factors)), []
    random.Random(0).shuffle(rows)
    pairs = [set(itertools.combinations(enumerate(row), 2)) for row in rows]
    missing = set().union(*pairs)
    while missing:
        best = max(range(len(rows)), key=lambda i: len(pairs[i] & missing))
        cover.append(rows[best])
        missing -= pairs[best]
    return cover


def learned(family, shape):
    values = (torch.nn.Parameter(torch.full(shape, x)) for x in usual(family))
    return dict(zip(names(family), values, strict=True))


OPTIONS = {
    "mean": lambda f, y, t: module(f, backend="triton")(y, t),
    "none": lambda f, y, t: module(f, reduction="none", backend="triton")(y, t.requires_grad_(), t > 0),
    "weights": lambda f, y, t: module(f, backend="triton")(y, t, t > 0, torch.ones(9, requires_grad=True)),
    "dim": lambda f, y, t: module(f, dim=(0, 2), normalize=torch.tensor(3), backend="triton")(y, t),
    "parameters": lambda f, y, t: module(f, **learned(f, (1, 3, 1)), backend="triton")(y, t),
    "worst samples": lambda f, y, t: fusedloss.CVaRLoss(0.5, module(f), backend="triton")(y, t, t > 0),
    "worst elements": lambda f, y, t: fusedloss.CVaRLoss(0.5, module(f), over="element", backend="triton")(y, t, t > 0),
}
COVER = pairwise(FAMILIES, FLOATS, ["dense", "rolled axes", "unaligned", "padded rows"], OPTIONS)


def launches(family, dtype, layout, option):
    y_pred, target = (LAYOUTS[layout](torch.zeros(9, 3, 1000, dtype=dtype)) for _ in range(2))
    return offline.launches_of(lambda: OPTIONS[option](family, y_pred.requires_grad_(), target).sum().backward())


@pytest.mark.parametrize(("family", "dtype", "layout", "option"), COVER, ids=str)
def test_a_pairwise_cover_compiles_for_sm_90(family, dtype, layout, option, compiler):
    assert min(compiler(binary_sizes, launches(family, dtype, layout, option), "sm_90")) > 0


@pytest.mark.parametrize("target", offline.TARGETS)
def test_a_sample_compiles_for_each_target(target, compiler):
    sample = [launch for row in COVER[:7] for launch in launches(*row)]
    adaptive, x = fusedloss.AdaptiveRobustLoss(shape=(1, 3), backend="triton"), torch.zeros(5000, 3)
    sample += offline.launches_of(lambda: adaptive(x.clone().requires_grad_(), x).backward())
    huge = torch.zeros(1, 1).expand(3, 2**32 + 1)
    sample += offline.launches_of(lambda: module("huber", dim=1, backend="triton")(huge, huge[:1]))
    assert min(compiler(binary_sizes, sample, target)) > 0


@pytest.mark.parametrize("dtype", machine_code.BUDGET, ids=str)
@pytest.mark.parametrize("name", [*FAMILIES, "adaptive"])
def test_dense_inputs_of_odd_length(name, dtype, compiler):
    cost = compiler(machine_code.dense_cost, name, dtype)
    assert (cost.load_bits, cost.store_bits, cost.spilled_bytes, cost.divisions) == ((128,), (128,), 0, 0)
    assert 5 < cost.instructions <= (118 if name == "adaptive" else machine_code.BUDGET[dtype])
    assert cost.special_functions <= 1.2 * 3 * dtype.itemsize


def strided_call(layout, dtype):
    image = torch.zeros(4, 16, 40, 96, dtype=dtype)
    last = image.contiguous(memory_format=torch.channels_last)
    rows = torch.zeros(50, 2016, dtype=dtype)
    return {
        "channels last": (last, last, {}),
        "channels last, weights per channel": (last, last, {"weights": torch.ones(1, 16, dtype=dtype)}),
        "broadcast target": (image, image[:, :1], {}),
        "weights per row": (image, image, {"weights": torch.ones(1, 16, 40, 1)}),
        "sliced rows": (rows[:, :2008], rows[:, 8:], {}),
        "sliced rows of odd length": (rows[:, :1999], rows[:, :1999], {}),
    }[layout]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layout",
    [
        "channels last",
        "channels last, weights per channel",
        "broadcast target",
        "weights per row",
        "sliced rows",
        "sliced rows of odd length",
    ],
)
def test_strided_inputs_keep_wide_loads_and_never_divide(layout, dtype, compiler):
    y_pred, target, options = strided_call(layout, dtype)
    cost = compiler(
        machine_code.cost,
        machine_code.main_launch(module("huber", backend="triton"), y_pred.detach(), target, **options),
    )
    assert (cost.spilled_bytes, cost.divisions) == (0, 0)
    # Broadcast weights are read one by one. A gradient with rows of odd length cannot be aligned.
    assert cost.load_bits == ((8 * options["weights"].element_size(), 128) if options else (128,))
    assert cost.store_bits == (128,) or layout == "sliced rows of odd length"


def direct_and_searched_launches():
    """What reaches the driver from the cached binaries, and from Triton's own search, for the same calls."""
    reached, launch = [], device.launch

    def both_ways(kernel, programs, warps, where, arguments, cache=None):
        with mock.patch.object(device, "INTERPRETED", False):
            for binaries in (cache, None):
                launch(kernel, programs, warps, where, arguments, binaries)

    def run(binary):
        return lambda *args: reached.append((binary, args[:4], [id(x) for x in args[9:]]))

    binary_type = triton.compiler.CompiledKernel
    with (
        offline.driver_for("sm_90"),
        offline.launches_replaced(both_ways),
        mock.patch.multiple(binary_type, run=property(run), _init_handles=lambda _: None),
        mock.patch.object(torch.cuda, "current_device", lambda: None),
    ):
        storage, loss = torch.zeros(20_001), module("huber", backend="triton")
        for start in (0, 1, 0):
            loss(storage[start : start + 20_000].requires_grad_(), storage[:-1]).backward(torch.ones(2)[start])
    return reached[::2] == reached[1::2], len(reached), len({id(binary) for binary, *_ in reached})


def test_cached_binaries_are_the_ones_triton_would_pick(compiler):
    # Three steps of three launches, each made twice. Forward and backward share a binary, one for each alignment.
    assert compiler(direct_and_searched_launches) == (True, 18, 4)
