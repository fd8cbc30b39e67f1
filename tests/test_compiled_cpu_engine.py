"""Under `torch.compile`, large CPU calls that trace badly run the CPU engine, with the bits of an eager call."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fusedloss
from fusedloss import dispatch, functional

from .test_compile import batch
from .test_operators import assert_same_bits, outcome

ROWS = dispatch.LEAST_FOR_AN_OPERATOR // 6 + 1
WORST_SAMPLES = fusedloss.CVaRLoss(0.2)


def norms_and_samples():
    loss = fusedloss.NormLoss(fusedloss.WeightedHuberLoss())
    return lambda y, t, mask, weights: sum(x.sum() for x in loss(y, t, mask.all(1), weights, return_samples=True))


LOSSES = {
    "adaptive": lambda: fusedloss.AdaptiveRobustLoss(shape=(1, 6)),
    "adaptive slices": lambda: fusedloss.AdaptiveRobustLoss(learn_alpha=False, learn_scale=False, dim=1),
    "worst of each sample": lambda: fusedloss.CVaRLoss(0.2, "huber", over="within_sample"),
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


@pytest.mark.parametrize(
    ("call", "is_traced"),
    [
        (lambda y, t, m, w: functional.cauchy_loss(y, t, mask=m), True),
        (lambda y, t, m, w: functional.cauchy_loss(y.T, t.T, mask=m.T, weights=w[:6]), True),
        (lambda y, t, m, w: functional.cvar(y, 0.2, m, backend="torch"), True),
        (lambda y, t, m, w: WORST_SAMPLES(y, t, m), True),
        (lambda y, t, m, w: functional.cauchy_loss(y, t, mask=m, weights=w), False),
        (lambda y, t, m, w: functional.cauchy_loss(y.double(), t.double(), mask=m), False),
        (lambda y, t, m, w: functional.cauchy_loss(y, t, mask=m, weights=y.sigmoid()), False),
    ],
    ids=["dense", "long rows", "the reference", "samples", "short rows", "float64", "learned weights"],
)
def test_which_large_calls_are_traced(call, is_traced):
    counter, inputs = CompileCounterWithBackend("aot_eager"), batch(ROWS)
    found = outcome(torch.compile(call, backend=counter, fullgraph=True), *inputs)
    torch.testing.assert_close(found, outcome(call, *inputs), rtol=1e-5, atol=1e-11)
    assert calls_the_engine(counter) != is_traced
