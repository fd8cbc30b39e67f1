"""Faults that other fused losses have had."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fusedloss import AdaptiveRobustLoss, dispatch, functional
from fusedloss.kernels import tuning

from .conftest import INTERPRETED
from .families import loss

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def wide_tiles(monkeypatch, request):
    """The interpreter's time goes by the tile. These make it quick and, with one program, make lane sums longest."""
    if INTERPRETED:
        monkeypatch.setitem(tuning.CONFIGS, "mse", dict.fromkeys("248", tuning.Config(2**14, 16, 1)))
        dispatch.forget()
        request.addfinalizer(dispatch.forget)


def test_a_scaled_float16_gradient_does_not_underflow(backend, wide_tiles):
    y_pred = torch.full((2**20,), 2.0**-7, dtype=torch.float16, requires_grad=True)
    (functional.mse_loss(y_pred, torch.zeros_like(y_pred), backend=backend) * 65536).backward()
    assert (y_pred.grad == 2.0**-10).all()


def test_a_float16_sum_does_not_overflow(backend):
    y_pred = torch.full((70_000,), 3.0, dtype=torch.float16)
    assert functional.mse_loss(y_pred, torch.zeros_like(y_pred), backend=backend).item() == 9


def test_a_float32_sum_does_not_stall(backend, wide_tiles):
    assert functional.mse_loss(torch.full((2**25,), 0.5), torch.zeros(1), backend=backend).item() == 0.25


def test_a_transposed_input(backend):
    y_pred, target = torch.arange(6.0).view(2, 3).T.requires_grad_(), torch.arange(6.0).view(3, 2)
    functional.mse_loss(y_pred, target, reduction="sum", backend=backend).backward()
    assert y_pred.grad.tolist() == [[0, 4], [-2, 2], [-4, 0]]


def test_an_upstream_gradient_of_stride_0(backend):
    y_pred = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    (functional.mse_loss(y_pred, torch.zeros(3), reduction="none", backend=backend).sum() * 5).backward()
    assert y_pred.grad.tolist() == [10, 20, 30]


def test_a_second_backward(backend):
    y_pred = torch.tensor([1.0, 3.0], requires_grad=True)
    value = functional.mse_loss(y_pred, torch.zeros(2), backend=backend)
    value.backward(retain_graph=True)
    value.backward(torch.tensor(10.0))
    assert y_pred.grad.tolist() == [11, 33]


def test_an_input_changed_before_backward_is_an_error(engine):
    y_pred = torch.ones(3, requires_grad=True) * 1
    value = functional.mse_loss(y_pred, torch.zeros(3), backend=engine)
    y_pred += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_the_result_may_be_changed_in_place(backend):
    y_pred, weights = torch.tensor([1.0, 3.0], requires_grad=True), torch.ones(2, requires_grad=True)
    value = functional.mse_loss(y_pred, torch.zeros(2), weights=weights, backend=backend)
    value /= 4
    value.backward()
    assert (y_pred.grad.tolist(), weights.grad.tolist()) == ([0.25, 0.75], [-0.5, 0.5])


def large_allocations(step, size):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() >= size for event in events)


def test_nothing_input_sized_is_allocated_but_the_gradient(engine, wide_tiles):
    # The CPU engine's blocks must be small beside the inputs.
    size = 2**22 if engine == "auto" else 2**20
    y_pred, target = torch.randn(size, requires_grad=True), torch.randn(size)
    mask = target > 0
    with torch.no_grad():
        assert (
            large_allocations(lambda: loss("mse", y_pred, target, mask=mask, backend=engine), y_pred.nbytes // 2) == 0
        )
    assert large_allocations(lambda: loss("mse", y_pred, target, backend=engine).backward(), y_pred.nbytes // 2) == 1


def test_the_adaptive_loss_allocates_only_the_gradient():
    y_pred, target = torch.randn(2, 4, 2**18, device="cpu").unbind()
    adaptive = AdaptiveRobustLoss(shape=(4, 1)).cpu()
    assert large_allocations(lambda: adaptive(y_pred.requires_grad_(), target).backward(), y_pred.nbytes // 2) == 1
