"""Loads and stores, counted in the interpreter."""

import pytest
import torch

import fusedloss
from bench.analysis import traffic
from bench.suite.workloads import WORKLOADS

pytestmark = pytest.mark.interpreted

N = 2**14
# Predictions, partial sums and other scalars: a few numbers for each of 16 programs.
SCALARS = 0.1


def bytes_per_element(loss, upstreams, together=False):
    """For one call for each upstream value: one after the other, or as terms of one sum."""
    y_pred, target = torch.randn(N, requires_grad=True), torch.randn(N)

    def step():
        terms = (loss(y_pred, target) * upstream for upstream in upstreams)
        for total in [sum(terms)] if together else terms:
            total.backward()

    return traffic.count(step).requested / N / len(upstreams)


@pytest.mark.parametrize("upstream", [1.0, 1 / 8, 65536.0])
def test_steady_upstream_moves_12_bytes(upstream):
    loss = fusedloss.WeightedHuberLoss(backend="triton")
    steps = [bytes_per_element(loss, [upstream]) for _ in range(4)]
    expected = [12, 12, 12, 12] if upstream == 1 else [24, 20, 12, 12]
    assert steps == pytest.approx(expected, abs=SCALARS)


def test_varying_upstream_moves_20_bytes():
    loss = fusedloss.WeightedHuberLoss(backend="triton")
    steps = [bytes_per_element(loss, [2.0 + i]) for i in range(4)]
    assert steps[1:] == pytest.approx([20] * 3, abs=SCALARS)


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("upstreams", [(1.0, 1.0, 0.1), (0.1, 1.0, 1.0), (1.0, 0.5), (2.0, 2.0, 2.0, 3.0, 3.0)])
def test_calls_that_share_a_hint_settle_at_20_bytes(upstreams, together):
    loss = fusedloss.WeightedHuberLoss(backend="triton")
    steps = [bytes_per_element(loss, upstreams, together) for _ in range(5)]
    assert max(steps[-2:]) <= 20 + SCALARS


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_stay_near_their_floor(name):
    found, floor = traffic.of_workload(name, 2**15)
    assert 0.6 * floor < found.moved <= 1.1 * floor


def test_cvar_backward_reads_only_the_selected_samples():
    y_pred, target = torch.randn(40, 512, requires_grad=True), torch.randn(40, 512)
    value = fusedloss.CVaRLoss(0.05, backend="triton")(y_pred, target)
    written_and_read = 4 + 8 * 0.05
    assert traffic.count(value.backward).requested / y_pred.numel() == pytest.approx(written_and_read, abs=SCALARS)


@pytest.mark.parametrize("shape", [(), (1, 4, 1)])
def test_adaptive_gradients_come_from_the_same_pass(shape):
    y_pred, target = torch.randn(4, 4, 2048, requires_grad=True), torch.randn(4, 4, 2048)
    adaptive = fusedloss.AdaptiveRobustLoss(shape=shape, backend="triton")
    found = traffic.count(lambda: adaptive(y_pred, target).backward())
    fixed = traffic.count(lambda: fusedloss.BarronLoss(backend="triton")(y_pred, target).backward())
    assert found.requested / y_pred.numel() < 12.25
    assert found.launches == fixed.launches + 2
