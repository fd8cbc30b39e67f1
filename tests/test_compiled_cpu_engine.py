"""Under `torch.compile`, large CPU calls that trace badly run the CPU engine, with the bits of an eager call."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedloss
from fusedloss import dispatch, functional

from .test_compile import batch
from .test_operators import assert_same_bits, outcome

ROWS = dispatch.LEAST_FOR_AN_OPERATOR // 6 + 1


def norms_and_samples():
    loss = fusedloss.NormLoss(fusedloss.WeightedHuberLoss())
    return lambda y, t, mask, weights: sum(x.sum() for x in loss(y, t, mask.all(1), weights, return_samples=True))


LOSSES = {
    "adaptive": lambda: fusedloss.AdaptiveRobustLoss(shape=(1, 6)),
    "adaptive slices": lambda: fusedloss.AdaptiveRobustLoss(learn_alpha=False, learn_scale=False, dim=1),
    "worst samples": lambda: fusedloss.CVaRLoss(0.2, "huber"),
    "trimmed elements": lambda: fusedloss.TrimmedLoss(0.2, "cauchy", over="element"),
    "rows": lambda: lambda y_pred, target, mask, weights: functional.cvar(y_pred, 0.3, mask, dim=0),
    "norms and samples": norms_and_samples,
}


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    dispatch.forget()


def calls_the_engine(counter):
    return "fusedloss.forward" in counter.graphs[-1].code


@pytest.mark.parametrize("name", LOSSES)
def test_large_calls_run_the_engine_and_small_ones_are_traced(name):
    loss, counter = LOSSES[name](), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for rows, stance in ((ROWS, "default"), (ROWS + 9, "fail_on_recompile")):
        inputs = batch(rows)
        with torch.compiler.set_stance(stance):
            found = outcome(compiled, *inputs)
        assert_same_bits(found, outcome(loss, *inputs))
    assert calls_the_engine(counter)
    inputs = batch(20)
    torch.testing.assert_close(outcome(compiled, *inputs), outcome(loss, *inputs))
    assert not calls_the_engine(counter)


def test_a_tail_that_an_eager_call_would_shortcut_keeps_its_gradient(monkeypatch):
    monkeypatch.setattr(dispatch, "LEAST_FOR_AN_OPERATOR", 0)
    compiled = torch.compile(lambda x: functional.cvar(x, k=2), backend="aot_eager", fullgraph=True)
    value, (gradient,) = outcome(compiled, torch.tensor([1.0, 5, 3, 2]))
    torch.testing.assert_close((value, gradient), (torch.tensor(4.0), torch.tensor([0, 0.15, 0.15, 0])))


@pytest.mark.parametrize("loss", [fusedloss.CauchyLoss(), fusedloss.CVaRLoss(0.2, backend="torch")], ids=str)
def test_other_large_calls_are_traced(loss):
    counter = CompileCounterWithBackend("eager")
    torch.compile(loss, backend=counter, fullgraph=True)(*batch(ROWS))
    assert not calls_the_engine(counter)
