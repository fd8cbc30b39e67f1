"""The kernels compile for real GPUs, and their sm_90 machine code keeps within its budgets."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton

import fusedloss
from bench.analysis import machine_code, offline
from fusedloss.kernels import device

from ..calls import COVER, LOSSES, make_call
from ..families import module

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiler():
    """Runs a function in a process where Triton compiles, since here it may be interpreting."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def binary_sizes(launches, target):
    return [len(offline.compile_launch(launch, target).kernel) for launch in launches]


def launches(name, dtype, call):
    criterion, inputs = make_call(name, dtype, call, "triton")
    inputs["y_pred"].requires_grad_()
    return offline.launches_of(lambda: criterion(**inputs).sum().backward())


@pytest.mark.parametrize("target", [target for target in offline.TARGETS if target != "sm_90"])
def test_a_sample_compiles_for_other_targets(target, compiler):
    """For sm_90 the whole cover is compiled and run, in test_layouts.py."""
    sample = [launch for row in COVER[::17] for launch in launches(*row)]
    sample += launches("adaptive", torch.float32, "short rows, column parameters")
    sample += offline.launches_of(lambda: fusedloss.NormLoss(module("huber"), backend="triton")(*torch.zeros(2, 99, 8)))
    huge = torch.zeros(1, 1).expand(3, 2**32 + 1)
    sample += offline.launches_of(lambda: module("huber", dim=1, backend="triton")(huge, huge[:1]))
    assert min(compiler(binary_sizes, sample, target)) > 0


@pytest.mark.parametrize("dtype", machine_code.BUDGET, ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_dense_inputs_of_odd_length(name, dtype, compiler):
    cost = compiler(machine_code.dense_cost, name, dtype)
    assert (cost.load_bits, cost.store_bits) == ((128,), (128,))
    assert (cost.spilled_bytes, cost.divisions, cost.early_arithmetic) == (0, 0, 0)
    assert 5 < cost.instructions <= machine_code.budget(name, dtype)
    assert cost.special_functions <= 1.2 * 3 * dtype.itemsize
    assert cost.registers <= 72 or name == "adaptive"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("extra", machine_code.EXTRAS)
@pytest.mark.parametrize(("name", "shape"), machine_code.SHORT_ROWS, ids=str)
def test_short_rows(name, shape, extra, dtype, compiler):
    cost = compiler(machine_code.short_rows_cost, name, dtype, shape, extra)
    assert (cost.store_bits, cost.spilled_bytes, cost.divisions) == ((128,), 0, 0)
    assert cost.load_bits == {"row mask": (8, 128), "row weights": (32, 128), "column parameters": (128,)}[extra]
    assert cost.filled >= 0.9 and cost.registers <= 96


@pytest.mark.parametrize("call", ["short rows, column parameters", "channels last"])
@pytest.mark.parametrize("name", ["barron", "adaptive"])
def test_parameters_learned_for_each_lane_do_not_spill(name, call, compiler):
    sweeps = [launch for launch in launches(name, torch.bfloat16, call) if launch.kernel.name == "sweep_kernel"]
    assert compiler(machine_code.cost, sweeps[-1]).spilled_bytes == 0


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((20_001, 3), -1, torch.float32),
        ((20_001, 3), -1, torch.bfloat16),
        ((20_001, 16), -1, torch.float32),
        ((4, 2, 64, 96), 1, torch.bfloat16),
        ((4, 3, 64, 96), 1, torch.float32),
        ((4, 4, 64, 96), 1, torch.float32),
        ((4, 8, 64, 96), 1, torch.float32),
        ((500, 768), -1, torch.float32),
    ],
    ids=str,
)
def test_norms_keep_wide_accesses(shape, axis, dtype, compiler):
    cost = compiler(machine_code.norm_cost, shape, axis, dtype)
    assert (max(cost.load_bits), cost.store_bits) == (128, (128,))
    assert (cost.spilled_bytes, cost.divisions, cost.early_arithmetic) == (0, 0, 0)
    assert 5 < cost.instructions <= machine_code.BUDGET[dtype] and cost.registers <= 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("find", "streams"), [(machine_code.samples_cost, 3), (machine_code.gaussian_cost, 5)])
def test_samples_and_the_gaussian_likelihood_are_bound_by_memory(find, streams, dtype, compiler):
    cost = compiler(find, dtype)
    assert (cost.load_bits, cost.store_bits, cost.spilled_bytes, cost.early_arithmetic) == ((128,), (128,), 0, 0)
    assert 5 < cost.instructions <= machine_code.BUDGET[dtype] * streams / 3


def ranked_costs(dtype):
    """Of the sweeps that yield the items of a scale and of a trimmed loss, and the latter's gradient."""
    y_pred, target = torch.zeros(2, 8, 4, 64, 64, dtype=dtype)
    trimmed = fusedloss.TrimmedLoss(0.1, "huber", over="within_sample", backend="triton")

    def step():
        fusedloss.functional.robust_scale(y_pred, target, target == 0, dim=(1, 2, 3), backend="triton")
        trimmed(y_pred.requires_grad_(), target, target == 0).backward()

    return [machine_code.cost(x) for x in offline.launches_of(step) if x.kernel.name == "sweep_kernel"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_of_items_keep_wide_accesses(dtype, compiler):
    costs = compiler(ranked_costs, dtype)
    assert len(costs) == 3
    for cost in costs:
        assert (max(cost.load_bits), cost.store_bits, cost.spilled_bytes, cost.divisions) == (128, (128,), 0, 0)
        assert 5 < cost.instructions <= machine_code.BUDGET[dtype]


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
    # A row's weight is read singly, and those of the channels before the loop.
    assert cost.load_bits == ((32, 128) if layout == "weights per row" else (128,))
    # A gradient with rows of odd length cannot be aligned.
    assert cost.store_bits == (128,) or layout == "sliced rows of odd length"


def direct_and_searched_launches():
    """What reaches the driver from the cached binaries, and from Triton's own search, for the same calls."""
    reached, launch = [], device.launch

    def both_ways(kernel, programs, resources, where, arguments, cache=None):
        with mock.patch.object(device, "INTERPRETED", False):
            for binaries in (cache, None):
                launch(kernel, programs, resources, where, arguments, binaries)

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


def test_a_count_that_is_the_same_across_a_tile_does_not_spill(compiler):
    y_pred, target = torch.zeros(2, 8, 4, 64, 64, device="cpu")
    loss, mask = (
        fusedloss.WeightedHuberLoss(dim=(1, 2, 3), backend="triton"),
        torch.ones(8, dtype=torch.bool, device="cpu"),
    )
    (launch, *_) = offline.launches_of(lambda: loss(y_pred, target, mask))
    assert compiler(machine_code.cost, launch).spilled_bytes == 0
