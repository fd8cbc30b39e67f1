"""What only a GPU can show. `python -m bench gpu` runs these."""

import contextlib

import pytest
import torch

import fusedloss
from fusedloss import functional
from fusedloss.testing import assert_matches_reference

from ..families import module

pytestmark = pytest.mark.gpu


class SelfScaling(torch.nn.Module):
    def forward(self, y_pred, target, mask, weights):
        c = 4.685 * functional.robust_scale(y_pred, target, mask, dim=0)
        return functional.tukey_biweight_loss(y_pred, target, c, mask, weights)


LOSSES = {
    "huber": lambda: fusedloss.WeightedHuberLoss(),
    "per sample": lambda: fusedloss.CauchyLoss(torch.tensor(2.0), dim=1),
    "adaptive": lambda: fusedloss.AdaptiveRobustLoss(shape=(1, 2049)),
    "worst samples": lambda: fusedloss.CVaRLoss(0.1, "huber"),
    "worst elements": lambda: fusedloss.CVaRLoss(0.05, over="element"),
    "trimmed within samples": lambda: fusedloss.TrimmedLoss(torch.tensor(0.2), over="within_sample"),
    "self-scaling": SelfScaling,
}


def batch(device="cuda"):
    y_pred, target, noise = torch.randn(3, 300, 2049, device=device).unbind()
    return y_pred.clone().requires_grad_(), target, noise < 1, noise[:, 0].abs()


def step(loss, inputs, upstream):
    value = loss(*inputs)
    return value.detach(), torch.autograd.grad(value, [inputs[0], *loss.parameters()], upstream.expand_as(value))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@pytest.mark.parametrize("shape", [(2**31 + 1025,), (3, 2**30 + 7)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    y_pred, target = (torch.full(shape, x, dtype=torch.bfloat16, device="cuda") for x in (1.0, 0.5))
    y_pred.view(-1)[-1] = 128.0
    n = y_pred.numel()
    value = functional.mse_loss(y_pred.requires_grad_(), target, reduction="sum", dim=-1)
    assert value.sum().item() == pytest.approx(0.25 * (n - 1) + 127.5**2, rel=1e-6)
    for total in (value.sum(), functional.mse_loss(y_pred, target, reduction="sum")):
        gradient = torch.autograd.grad(total, y_pred)[0].view(-1)
        assert gradient[-1] == 255 and [x.item() for x in gradient[:-1].aminmax()] == [1, 1]
    assert functional.cvar(y_pred, k=2).item() == (128 + 1) / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_hit_and_a_miss_give_equal_bits(family, dtype):
    loss, upstream = module(family), torch.tensor(65536.0, device="cuda")
    y_pred, target = (torch.randn(2**22 + 3, dtype=dtype, device="cuda") for _ in range(2))
    miss, unpredicted, hit = (step(loss, (y_pred.requires_grad_(), target), upstream) for _ in range(3))
    assert_equal([miss, unpredicted], [hit, hit])
    assert_matches_reference(loss, y_pred, target, upstream=upstream)


@pytest.mark.parametrize("name", LOSSES)
def test_no_host_synchronisation(name):
    inputs, upstream = batch(), torch.tensor(0.5, device="cuda")
    warm, fresh = (LOSSES[name]().cuda() for _ in range(2))
    expected = step(warm, inputs, upstream)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(fresh, inputs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(found, expected)


@pytest.mark.parametrize("warm_hint", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_graph_replay_with_new_data_and_upstream(name, warm_hint):
    inputs, upstream = batch(), torch.ones((), device="cuda")
    eager, captured = (LOSSES[name]().cuda() for _ in range(2))
    with side_stream():
        # Kernels must be compiled before a capture.
        step(captured if warm_hint else eager, inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(captured, inputs, upstream)
    for value in (1.0, 3.0, 3.0, 3.0, 0.25):
        with torch.no_grad():
            for static, fresh in zip(inputs, batch(), strict=True):
                static.copy_(fresh)
        upstream.fill_(value)
        graph.replay()
        expected = step(eager, [x.detach().requires_grad_(x.requires_grad) for x in inputs], upstream)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("build", [fusedloss.CVaRLoss, fusedloss.TrimmedLoss])
def test_one_capture_serves_a_schedule(build):
    inputs, upstream, fraction = batch(), torch.ones((), device="cuda"), torch.tensor(0.5, device="cuda")
    scheduled = build(fraction, over="element")
    with side_stream():
        step(scheduled, inputs, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(scheduled, inputs, upstream)
    for value in (0.1, 0.29, 0.75):
        fraction.fill_(value)
        graph.replay()
        fresh = inputs[0].detach().requires_grad_(), *inputs[1:]
        assert_equal(found, step(build(value, over="element"), fresh, upstream))


@pytest.mark.parametrize("name", LOSSES)
def test_a_side_stream(name):
    loss, inputs, upstream = LOSSES[name]().cuda(), batch(), torch.tensor(2.0, device="cuda")
    expected = step(loss, inputs, upstream)
    late = torch.zeros_like(inputs[0])
    with side_stream():
        # Work on any other stream would overtake this and read zeros.
        torch.cuda._sleep(50_000_000)
        late.copy_(inputs[0].detach())
        found = step(loss, (late.requires_grad_(), *inputs[1:]), upstream)
    assert_equal(found, expected)


@pytest.mark.parametrize("name", LOSSES)
def test_a_device_that_is_not_the_current_one(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_reference(LOSSES[name]().to("cuda:1"), *batch("cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("name", ["adaptive", "worst elements", "trimmed within samples", "self-scaling"])
def test_compiled(name):
    loss, inputs, upstream = LOSSES[name]().cuda(), batch(), torch.ones((), device="cuda")
    found, expected = step(torch.compile(loss, fullgraph=True), inputs, upstream), step(loss, inputs, upstream)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-8)


def test_without_the_cuda_library_the_triton_backend_raises(monkeypatch, small_tiles):
    monkeypatch.setattr(fusedloss.selection, "library_problem", lambda device: "it is not built")
    with pytest.raises(ValueError, match="it is not built; or use backend='auto'"):
        functional.cvar(batch()[0], 0.1, backend="triton")
