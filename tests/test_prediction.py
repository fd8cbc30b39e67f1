"""The predicted upstream gradient changes the speed and nothing else."""

import math
import random

import pytest
import torch

from fusedloss.core.hints import HostHint
from fusedloss.cpu import sweep as cpu
from fusedloss.kernels import device as kernels

from . import ptx
from .families import module

pytestmark = pytest.mark.usefixtures("device")


def bits(x):
    return x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_hits_misses_and_recomputation_give_equal_bits(family, dtype, engine):
    loss = module(family, backend=engine)
    y_pred, target = torch.randn(1500, dtype=dtype, requires_grad=True), torch.randn(1500, dtype=dtype)
    upstream, values, gradients = torch.tensor(300.7), [], []
    for _ in range(3):  # A miss, no prediction, a hit.
        values.append(loss(y_pred, target))
        gradients += torch.autograd.grad(values[-1], y_pred, upstream, retain_graph=True)
    gradients += torch.autograd.grad(values[-1], y_pred, upstream)
    assert all(torch.equal(bits(x), bits(gradients[0])) for x in gradients)
    assert all(torch.equal(x, values[0]) for x in values)


@pytest.mark.executor
@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_bits_depend_on_no_order_of_warps_and_no_undefined_lane(dtype, backend, monkeypatch):
    loss, upstream = module("cauchy", backend=backend), torch.tensor(300.7)
    y_pred, target = torch.randn(30_001, dtype=dtype, requires_grad=True), torch.randn(30_001, dtype=dtype)
    results = []
    for step in range(4):  # A miss, no prediction, and two hits. Each second backward recomputes.
        monkeypatch.setattr(ptx.settings, "reverse", step % 2 == 1)
        monkeypatch.setattr(ptx.settings, "poison", [0xFF, 0x00, 0x7F, 0xC1][step])
        value = loss(y_pred, target)
        results += [(value, *torch.autograd.grad(value, y_pred, upstream, retain_graph=True)) for _ in range(2)]
    torch.testing.assert_close(results, results[:1] * 8, rtol=0, atol=0)
    assert loss._hint.on(y_pred.device).tolist() == [upstream.item(), upstream.item(), 4, 2]


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("upstreams", [(3.0, 1.0, 3.0), (1.0, 1.0, 2.0)], ids=str)
def test_a_replayed_backward_trusts_no_earlier_gradient(upstreams, backend, monkeypatch):
    """A captured graph repeats its launches with the same pointers, and later ones may work on a gradient in place."""
    y_pred, upstream = torch.ones(10_000, requires_grad=True), torch.tensor(upstreams[0])
    value = module("mse", reduction="sum", backend=backend)(y_pred, torch.zeros(10_000))
    launch, captured = kernels.launch, []
    monkeypatch.setattr(kernels, "launch", lambda *arguments: captured.append(arguments))
    (gradient,) = torch.autograd.grad(value, y_pred, upstream)
    for number in upstreams:
        upstream.fill_(number)
        for arguments in captured:
            launch(*arguments)
        assert (gradient == 2 * number).all()
        gradient.zero_()


def test_each_call_keeps_its_own_prediction(engine):
    loss = module("mse", reduction="sum", backend=engine)
    y_pred = torch.ones(5, requires_grad=True)
    pending = []
    for upstream in [1.0, 2.0, 2.0, 2.0, 0.0, -0.0, 3.0, math.nan, math.nan, math.inf, 1.0]:
        pending.append((loss(y_pred, torch.zeros(5)), upstream))
        loss(y_pred, torch.zeros(5)).backward(torch.tensor(upstream))
    for value, upstream in pending:
        (gradient,) = torch.autograd.grad(value, y_pred, torch.tensor(upstream))
        torch.testing.assert_close(gradient, torch.full((5,), 2 * upstream), equal_nan=True, rtol=0, atol=0)


def test_the_kernel_and_the_host_follow_one_rule(device):
    generator = random.Random(0)
    upstreams = [x for _ in range(25) for x in [generator.choice([1.0, 0.5, 3.0])] * generator.choice([1, 2, 3, 9])]
    loss, host = module("mse", backend="triton"), HostHint()
    y_pred, needed = torch.ones(2, requires_grad=True), set()
    for upstream in upstreams:
        loss(y_pred, torch.zeros(2)).backward(torch.tensor(upstream))
        host.observe(upstream, host.expected == host.expected != upstream)
        state = [host.expected, host.last, host.run, host.needed]
        assert loss._hint.on(y_pred.device).tolist() == pytest.approx(state, nan_ok=True)
        needed.add(host.needed)
    assert len(needed) > 2


@pytest.mark.parametrize("upstream", [1.0, 1 / 8, 65536.0])
def test_a_steady_backward_on_the_cpu_computes_nothing(upstream, monkeypatch):
    loss = module("cauchy")
    y_pred, target = torch.randn(100, device="cpu", requires_grad=True), torch.randn(100, device="cpu")
    for _ in range(2):
        expected = torch.autograd.grad(loss(y_pred, target) * upstream, y_pred)
    value = loss(y_pred, target) * upstream
    monkeypatch.setattr(cpu.Sweep, "_compute", None)
    assert torch.equal(torch.autograd.grad(value, y_pred)[0], expected[0])


def test_the_gradient_is_handed_over_without_a_copy(engine):
    y_pred = torch.randn(4, 3, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    value = module("huber", backend=engine)(y_pred, torch.randn(4, 3, 5, 5))
    address = value.grad_fn.ticket.early.gradients["y_pred"].data_ptr()
    value.backward()
    assert y_pred.grad.data_ptr() == address
    assert y_pred.grad.stride() == y_pred.stride()
