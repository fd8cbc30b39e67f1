"""The benchmarks' logic. Nothing here depends on how long anything takes."""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import offline
from bench.gpu import command as gpu
from bench.gpu import steps, sweep
from bench.suite import cases, contests, measure, report, targets, timing
from bench.suite.cases import Case
from bench.suite.timing import Timing
from fusedloss.catalog import FAMILIES
from fusedloss.kernels import tuning

CPU = torch.device("cpu")


def measured(case, contest=None):
    return measure.measure(case, contest or contests.build(case, CPU), 2, timing.plain_clock, 1e-9)


def result_of(case, peak=0, **seconds):
    timings = {name: Timing(value, value, value) for name, value in seconds.items()}
    return measure.Result(case, (case.elements,), timings, {"ours": peak}, None)


def verdict_on(subject, results, kind="cpu"):
    return next(verdict for verdict in targets.verdicts(results, kind) if verdict.subject.startswith(subject))


def test_every_rival_agrees_with_ours():
    chosen = [
        case for case in cases.select("rehearsal", full=True) if case.elements == 2**10 or case.dtype == "float16"
    ]
    chosen += [Case(case.loss, 2**12) for case in cases.select("rehearsal", full=False)]
    for case in set(chosen):
        contest, backward = contests.build(case._replace(compiles=False), CPU), case.upstream != "forward"
        ours, *rivals = (measure.outputs(loss, contest, backward) for loss in contest.contenders.values())
        assert rivals
        for rival in rivals:
            measure.require_equal(case.name, rival, ours, measure.TOLERANCES[contest.inputs[0].element_size()])


@pytest.mark.parametrize("case", [Case("barron", 256, compiles=True), Case("masked", 256, way="compiled")])
def test_compiled_contenders_trace_whole(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert {"ours", "compiled"} <= set(measured(case).timings)


@pytest.mark.parametrize(
    ("rival", "complaint"),
    [
        (lambda y_pred, target: 1.01 * (y_pred - target).square().mean(), "value is off"),
        (lambda y_pred, target: (y_pred - target).square().mean() * torch.nan, "value is off"),
        (lambda y_pred, target: (y_pred - target).square().mean()[None], "value has shape"),
        (lambda y_pred, target: ((y_pred - target) * (y_pred - target).detach()).mean(), "gradient 1 is off"),
    ],
)
def test_an_unequal_rival_is_refused(rival, complaint):
    case = Case("mse", 256)
    contest = contests.build(case, CPU)
    contest.contenders["wrong"] = rival
    with pytest.raises(measure.Disagreement, match=f"wrong: {complaint}"):
        measured(case, contest)


@pytest.mark.parametrize("kind", cases.SCALES)
def test_a_default_run_has_every_family_and_distinct_names(kind):
    chosen = cases.select(kind, full=False)
    assert {case.loss for case in chosen if case.elements == cases.SCALES[kind].headline} >= set(FAMILIES)
    assert len({case.name for case in chosen}) == len(chosen)


def test_a_default_gpu_run_measures_every_target():
    results = []
    for case in cases.select("gpu", full=False):
        rivals = [*contests.build(case._replace(elements=2**12, compiles=False, way="module"), CPU).contenders, "copy"]
        rivals += ["compiled"] * (case.compiles or case.way == "compiled")
        results.append(result_of(case, **dict.fromkeys(rivals, 1.0)))
    assert [v.subject for v in targets.verdicts(results, "gpu") if v.outcome == "not measured"] == []


@pytest.mark.parametrize(
    ("case", "bytes_per_element"),
    [
        (Case("huber", 4096), 12),
        (Case("huber", 4096, "bfloat16"), 6),
        (Case("huber", 4096, upstream="forward"), 8),
        (Case("masked", 4096), 17),
        (Case("elementwise", 4096), 28),
    ],
)
def test_floor_bytes(case, bytes_per_element):
    assert measured(case).floor_bytes // case.elements == bytes_per_element


def test_rounds_alternate_and_each_contender_gets_its_own_times():
    order = []

    def clock(batches):
        order.clear()
        for batch in batches:
            batch()
        return [1.0, 10.0, 3.0, 30.0, 2.0, 20.0]

    found = timing.race({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 3, clock, 1e-12)
    assert "".join(order) == "ababab"
    assert found == {"a": Timing(1.5, 2.0, 2.5), "b": Timing(15.0, 20.0, 25.0)}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_bytes_counts_what_is_held_at_once(where):
    def step():
        held = torch.empty(1000, device=where)
        for _ in range(3):
            torch.empty(500, device=where)
        return held

    earlier = step()
    assert timing.peak_bytes(step, earlier.device) == 6000


def test_targets_name_the_worst_case():
    small = [result_of(Case("l1", 256), ours=42e-6, eager=10e-6), result_of(Case("mse", 256), ours=43e-6, eager=10e-6)]
    assert verdict_on("Any smaller size", small[:1]).outcome == "met"
    assert verdict_on("Any smaller size", small)[3:] == ("mse-2p8-float32", "**missed** in 1 of 2")


@pytest.mark.parametrize(("kind", "outcome"), [("cpu", "met"), ("gpu", "**missed**")])
def test_targets_differ_by_device(kind, outcome):
    results = [result_of(Case("cauchy", cases.SCALES[kind].headline), peak=3 * 10**6, ours=1.0, eager=6.0)]
    assert verdict_on("Over eager cauchy", results, kind).outcome == outcome
    assert verdict_on("Peak memory", results, kind).outcome == outcome
    assert verdict_on("Over eager barron", results, kind).outcome == "not measured"


@pytest.mark.parametrize(("seconds", "outcome"), [(11.9, "met"), (12.1, "**missed**")])
def test_growth_compares_ten_times_the_elements(seconds, outcome):
    size = cases.SCALES["cpu"].uncached
    results = [result_of(Case("huber", size), ours=1.0), result_of(Case("huber", 10 * size), ours=seconds)]
    assert verdict_on("Time for ten times", results).outcome == outcome


def test_the_report_has_results_and_absences():
    run = report.Run(
        "cpu", {"hardware": "Abacus", "versions": "1"}, [measured(Case("l1", 256))], {"big": "out of time"}
    )
    assert all(text in report.markdown(run) for text in ("Abacus", "| l1-2p8-float32 |", "| big | out of time |"))
    assert set(json.loads(report.as_json(run))["results"][0]["timings"]) == {"ours", "eager", "torch", "copy"}


def test_a_failed_step_does_not_stop_the_rest(tmp_path):
    def python(name, code):
        return steps.Step(name, [sys.executable, "-c", code])

    plan = [
        steps.Stage(60, [python("fails", "raise SystemExit(3)"), steps.Step("absent", [str(tmp_path / "absent")])]),
        steps.Stage(0.2, [python("hangs", "import time; time.sleep(600)")]),
        steps.Stage(60, [python("verify", "print([1])"), python("last", "import os; print('in', os.__file__)")]),
    ]
    assert gpu.run(plan, "rehearsal", {"hardware": "Abacus"}, tmp_path) == 1
    summary = (tmp_path / "rehearsal-steps.md").read_text()
    for row in ("fails | failed with exit status 3", "absent | failed", "hangs | timed out", "last | passed"):
        assert row in summary
    assert "in os.py" in (tmp_path / "rehearsal-log.txt").read_text()
    assert json.loads((tmp_path / "rehearsal-verify.json").read_text()) == {"hardware": "Abacus", "result": [1]}


def test_a_skipped_step_is_no_failure(tmp_path):
    plan = [steps.Stage(1, [steps.Step("memcheck", ["false"], skip="no GPU")])]
    assert gpu.run(plan, "rehearsal", {}, tmp_path) == 0


def test_the_sweep_keeps_the_current_config_within_noise():
    current, other = tuning.Config(1024, 4, 4096), tuning.Config(2048, 8, 4096)
    assert sweep.choose({current: Timing(98, 100, 102), other: Timing(93, 95, 99)}, current) == current
    assert sweep.choose({current: Timing(98, 100, 102), other: Timing(93, 95, 96)}, current) == other
    assert sweep.choose({other: Timing(193, 195, 196)}, current) == other


def test_the_launcher_loads_the_sweeps_table(tmp_path):
    table = {**tuning.CONFIGS, "cauchy": dict.fromkeys("248", tuning.Config(256, 2, 77))}
    (tmp_path / "configs.json").write_text(sweep.table_text(table, "Abacus"))
    (tmp_path / "tuning.py").write_text(Path(tuning.__file__).read_text())
    loaded = runpy.run_path(str(tmp_path / "tuning.py"), run_name=f"{tuning.__name__}_copy")
    assert loaded["CONFIGS"] == table


def test_each_candidate_runs_under_its_own_config():
    contest, module = sweep._contest("huber", 4, 2**16, "cpu")

    with sweep._launcher_restored():
        candidates = [
            sweep._under("huber", tuning.Config(1024, warps, 8), lambda: measure.outputs(module, contest))
            for warps in (2, 8)
        ]
        assert [offline.launches_of(step)[0].warps for step in candidates * 2] == [2, 8, 2, 8]
