"""`explain` and the profiler say which path each call took."""

import threading

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fusedloss
from fusedloss import functional

X = torch.linspace(-1, 1, 12).view(4, 3)


def explained(step):
    with fusedloss.explain() as calls:
        step()
    return calls


@pytest.mark.usefixtures("device")
def test_each_call_has_one_entry_with_its_engine(backend):
    x, huber = torch.randn(4, 3).half().requires_grad_(), fusedloss.WeightedHuberLoss(backend=backend)

    def step():
        (huber(x, x + 1, x > 0) + fusedloss.AdaptiveRobustLoss(backend=backend)(x, x + 1)).backward()
        huber.rho(x), huber.psi(x.detach())

    calls = explained(step)
    engine = {"auto": "cpu", "triton": "triton", "torch": "reference"}[backend]
    assert [call.loss for call in calls] == ["huber", "barron_likelihood", "huber", "huber_psi"]
    assert {(call.shape, call.dtype, call.engine) for call in calls} == {((4, 3), torch.float16, engine)}
    assert all(bool(call.reason) == (backend == "torch") for call in calls)
    step()
    assert len(calls) == 4


@pytest.mark.parametrize(
    "step, reason",
    [
        (lambda: functional.mse_loss(X[:0], X[:0]), "no elements"),
        (lambda: functional.mse_loss(X.to("meta"), X.to("meta")), "meta"),
        (lambda: functional.mse_loss(TwoTensor(X, X.clone()), X), "TwoTensor"),
        (lambda: functional.l1_loss(torch.complex(X, X).conj().imag, X), "resolve_neg"),
        (lambda: torch.func.grad(functional.mse_loss)(X, X), "torch.func"),
        (lambda: fusedloss.CauchyLoss().psi(X.clone().requires_grad_()), "second derivative"),
    ],
)
def test_the_reference_comes_with_its_reason(step, reason):
    (call,) = explained(step)
    assert call.engine == "reference" and reason in call.reason


def test_triton_refuses_what_it_cannot_run():
    with pytest.raises(ValueError, match="backend='triton' cannot run the kernels: an input is a TwoTensor"):
        functional.mse_loss(TwoTensor(X, X.clone()), X, backend="triton")


def test_blocks_nest_and_see_other_threads_and_end_on_an_error():
    with pytest.raises(TypeError), fusedloss.explain() as outer:
        thread = threading.Thread(target=fusedloss.nn.L1Loss(), args=(X, X))
        thread.start(), thread.join()
        assert len(explained(lambda: fusedloss.special.huber(1.0, X))) == 1
        functional.mse_loss(X, None)
    functional.mse_loss(X, X)
    assert [call.loss for call in outer] == ["l1", "huber"]


@pytest.mark.usefixtures("device")
def test_compiled_code_adds_no_entry_and_does_not_compile_again(backend):
    torch.compiler.reset()
    compiled, x = torch.compile(fusedloss.CauchyLoss(backend=backend), backend="eager", fullgraph=True), torch.ones(3)
    compiled(x, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert explained(lambda: compiled(x, x)) == []


@pytest.mark.usefixtures("device")
def test_the_profiler_names_the_loss(engine):
    x = torch.randn(5, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        functional.cauchy_loss(x, x.detach() + 1, backend=engine).backward()
    names = [event.name for event in profile.events() if event.name.startswith("fusedloss::")]
    assert names == ["fusedloss::cauchy", "fusedloss::cauchy_backward"]
