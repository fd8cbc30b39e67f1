"""The GPU's report says which backend its times favour under torch.compile, and no more than they show."""

from functools import partial

import pytest
import torch

from bench.analysis import offline
from bench.suite import catalog, measure, report
from bench.suite.timing import Timing
from bench.suite.topics import compile_default

from .test_suite import result_of

CASES = [case for case in catalog.features("gpu") if case.loss in compile_default.LAYERS]


@pytest.mark.parametrize(
    ("kernels", "spread", "verdict"),
    [
        ([9.0, 0.7, 0.8, 1.1], 0.01, "favours the kernels"),
        ([0.1, 0.9, 1.0, 1.3], 0.01, "favours tracing"),
        ([0.9, 0.9, 0.9, 0.9], 0.2, "favours tracing"),
        ([0.5, 0.5, 0.5], 0.01, "Undecided: 2 of the 3"),
    ],
)
def test_the_verdict_follows_the_times(kernels, spread, verdict):
    results = [result_of(case, ours=1.0) for case in CASES[: len(kernels)]]
    for result, seconds in zip(results, kernels, strict=True):
        result.timings["kernels"] = Timing(seconds - spread, seconds, seconds + spread)
    assert verdict in report.markdown(report.Run("gpu", {"hardware": "Abacus", "versions": "1"}, results, {}))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.loss)
def test_all_agree_and_only_one_launches_the_kernels(case, device, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    contest = catalog.build(case._replace(elements=2**12), device)
    found = {name: measure.outputs(loss, contest) for name, loss in contest.contenders.items()}
    assert set(found) == {"ours", "kernels", "compiled"}
    for name, loss in contest.contenders.items():
        measure.require_equal(name, found[name], found["ours"], measure.TOLERANCES[4])
        assert bool(offline.launches_of(partial(loss, *contest.inputs))) == (name == "kernels")
