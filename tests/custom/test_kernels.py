"""What a `CustomLoss` costs on a GPU, and what Triton compiles for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.analysis import machine_code, offline, traffic
from bench.suite import contests, textbook
from fusedloss import CustomLoss, verify

from ..kernels.test_machine_code import compiler  # noqa: F401
from .formulas import berhu, student

N = 2**14


@pytest.mark.interpreted
@pytest.mark.parametrize("name", machine_code.CUSTOM)
def test_a_mean_and_its_gradient_move_12_bytes(name):
    loss = CustomLoss(textbook.RHO[name], backend="triton", **contests.parameters(name))
    y_pred, target = torch.randn(N, requires_grad=True), torch.randn(N)
    assert traffic.count(lambda: loss(y_pred, target).backward()).requested / N == pytest.approx(12, abs=0.1)


@pytest.mark.interpreted
def test_a_predicted_scale_adds_one_read_and_one_write():
    loss = CustomLoss(student, backend="triton", log_scale=0.0, nu=4.0)
    y_pred, log_scale = (torch.randn(N, requires_grad=True) for _ in range(2))
    found = traffic.count(lambda: loss(y_pred, torch.randn(N), log_scale=log_scale).backward())
    assert found.requested / N == pytest.approx(20, abs=0.1)


def test_a_new_value_or_a_new_module_asks_for_the_same_kernels():
    y_pred, target = torch.randn(N, requires_grad=True), torch.randn(N)
    loss = CustomLoss(berhu, backend="triton", c=0.2)

    def launches(loss, **parameters):
        return offline.launches_of(lambda: loss(y_pred, target, **parameters).backward())

    first = launches(loss)
    loss.c = 1
    assert first == launches(loss) == launches(loss, c=-16.0) == launches(CustomLoss(berhu, backend="triton", c=0))
    assert first != launches(CustomLoss(lambda r, c: 2 * berhu(r, c), backend="triton", c=0.2))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", machine_code.CUSTOM)
def test_instructions_are_near_those_of_the_built_in_kernel(name, dtype, compiler):  # noqa: F811
    cost, built_in = (compiler(machine_code.dense_cost, x, dtype) for x in (f"custom_{name}", name))
    assert cost.instructions <= machine_code.CUSTOM_BUDGET * built_in.instructions
    assert (cost.load_bits, cost.store_bits, cost.spilled_bytes) == ((128,), (128,), 0)


def binary_size(target):
    loss = CustomLoss(verify._every_function, backend="triton", c=1.0)
    return len(offline.compile_launch(machine_code.main_launch(loss, torch.zeros(N), torch.zeros(N)), target).kernel)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_function_compiles_for_other_targets(target, compiler):  # noqa: F811
    assert compiler(binary_size, target) > 0


@pytest.mark.slow
def test_the_cache_on_disk_serves_the_same_formula_and_no_other(tmp_path):
    script = """
import sys, torch, triton
from bench.analysis import machine_code, offline
from fusedloss import CustomLoss

triton.knobs.compilation.listener = lambda cache_hit, **others: print(cache_hit)
for factor in map(float, sys.argv[1:]):
    loss = CustomLoss(lambda r: factor * r * r, backend="triton")
    offline.compile_launch(machine_code.main_launch(loss, torch.zeros(64), torch.zeros(64)))
"""

    def hits(*factors):
        settings = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
        command, root = [sys.executable, "-c", script, *factors], Path(__file__).parents[2]
        return subprocess.run(
            command, env=settings, cwd=root, capture_output=True, text=True, check=True
        ).stdout.split()

    assert hits("3") == ["False"]
    assert hits("5", "3") == ["False", "True"]
