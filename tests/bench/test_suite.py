"""The benchmarks' logic. Nothing here depends on how long anything takes."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.suite import cases, catalog, contests, measure, report, timing
from bench.suite.cases import BOTH, COMPILED, Case
from bench.suite.timing import Timing
from bench.suite.topics import cvar
from fusedloss.catalog import FAMILIES

CPU = torch.device("cpu")


def measured(case, contest=None, replay=False):
    return measure.measure(case, contest or catalog.build(case, CPU), 2, timing.plain_clock, 1e-9, replay)


def result_of(case, peak=0, **seconds):
    seconds = dict.fromkeys([*case.rivals, "copy"], 100.0) | seconds
    timings = {name: Timing(value, value, value) for name, value in seconds.items()}
    return measure.Result(case, (case.elements,), timings, dict.fromkeys(timings, 10**12) | {"ours": peak}, None)


def verdict_on(subject, results, kind="cpu"):
    return next((verdict for verdict in catalog.verdicts(results, kind) if verdict.subject.startswith(subject)), None)


def one_case_of_each_loss():
    """The first that a run has, made small and with nothing compiled."""
    listed = [*catalog.select("cpu", False), *catalog.select("gpu", False)]
    small = {}
    for case in (case for case in listed if case.way != "compiled"):
        small.setdefault(case.loss, case._replace(elements=2**12).without("compiled"))
    return {case.loss: Case(case.loss, 2**12) for case in listed} | small


def test_every_rival_agrees_with_ours():
    chosen = [
        case for case in catalog.select("rehearsal", full=True) if case.elements == 2**10 or case.dtype == "float16"
    ]
    for case in dict.fromkeys([*chosen, *one_case_of_each_loss().values()]):
        contest, backward = catalog.build(case, CPU), case.upstream != "forward"
        ours, *rivals = (measure.outputs(loss, contest, backward) for loss in contest.contenders.values())
        assert set(map(contests.rival_of, contest.contenders)) == {"ours", *case.rivals}
        for rival in rivals:
            measure.require_equal(case.name, rival, ours, measure.TOLERANCES[contest.inputs[0].element_size()])


@pytest.mark.parametrize(
    "case", [Case("barron", 256, rivals=BOTH), Case("masked", 256, way="compiled", rivals=COMPILED)]
)
def test_compiled_contenders_trace_whole(case, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert set(measured(case).timings) == {"ours", "copy", *case.rivals}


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
    contest = catalog.build(case, CPU)
    contest.contenders["wrong"] = rival
    with pytest.raises(measure.Disagreement, match=f"wrong: {complaint}"):
        measured(case, contest)


@pytest.mark.parametrize("kind", cases.SCALES)
def test_a_default_run_has_every_family_and_distinct_names(kind):
    chosen = catalog.select(kind, full=False)
    assert {case.loss for case in chosen if case.elements == cases.SCALES[kind].headline} >= set(FAMILIES)
    assert len({case.name for case in chosen}) == len(chosen)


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
def test_weighing_counts_what_is_held_at_once(where):
    def step():
        held = torch.empty(1000, device=where)
        for _ in range(3):
            torch.empty(500, device=where)
        return held

    earlier = step()
    assert timing.weigh(step, earlier.device)[1] == (6000, 4000)


def test_the_fastest_form_of_a_rival_counts(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.timeit, "timeit", partial(timing.timeit.timeit, timer=lambda: now[0]))

    def taking(seconds):
        def loss(y_pred, target):
            now[0] += seconds
            return (y_pred - target).square().mean()

        return loss

    case = Case("mse", 256)
    contenders = {"ours": taking(1), "eager/slow": taking(8), "eager/quick": taking(2), "eager/fair": taking(4)}
    result = measured(case, catalog.build(case, CPU)._replace(contenders=contenders, streams=False))
    assert result.forms == {"eager": "quick"} and result.speedup("eager") == 2


def test_an_early_gradient_counts_as_held():
    held = measured(Case("cauchy", 4096)).held_bytes
    assert held["ours"] // 4096 == 4


def test_no_two_topics_share_a_loss():
    losses = [loss for topic in catalog.TOPICS for loss in topic.contests]
    assert len(set(losses)) == len(losses)


def test_targets_name_the_worst_case():
    small = [result_of(Case(loss, 256), ours=t, eager=10e-6) for loss, t in (("barron", 42e-6), ("cauchy", 43e-6))]
    assert verdict_on("Any smaller size", small[:1]).outcome == "undecided"
    assert verdict_on("Any smaller size", small)[5:7] == ("cauchy-2p8-float32", "**missed** in 1 of 2")


@pytest.mark.parametrize(("kind", "outcome"), [("cpu", "met"), ("gpu", "**missed**")])
def test_targets_differ_by_device(kind, outcome):
    results = [result_of(Case("cauchy", cases.SCALES[kind].headline, rivals=BOTH), peak=3 * 10**6, ours=1.0, eager=6.0)]
    assert verdict_on("Over eager cauchy", results, kind).outcome == outcome
    assert verdict_on("Peak memory", results, kind).outcome == outcome.replace("met", "undecided")
    assert verdict_on("Over eager barron", results, kind) is None


@pytest.mark.parametrize(("seconds", "outcome"), [(11.9, "met"), (12.1, "**missed**")])
def test_growth_compares_ten_times_the_elements(seconds, outcome):
    size = cases.SCALES["cpu"].uncached
    results = [result_of(Case("huber", n * size, way="nn"), ours=t) for n, t in ((1, 1.0), (10, seconds))]
    assert verdict_on("Time for ten times", results).outcome == outcome


def test_the_report_has_results_and_absences():
    run = report.Run(
        "cpu", {"hardware": "Abacus", "versions": "1"}, [measured(Case("l1", 256))], {"big": "out of time"}
    )
    assert all(text in report.markdown(run) for text in ("Abacus", "| l1-2p8-float32 |", "| big | out of time |"))
    assert set(json.loads(report.as_json(run))["results"][0]["timings"]) == {"ours", "eager", "copy"}


def test_results_come_back_from_json(tmp_path):
    run = report.Run("rehearsal", {"hardware": "Abacus"}, [measured(Case("l1", 256), replay=True)], {"big": "why"})
    (tmp_path / "run.json").write_text(report.as_json(run))
    assert report.load(tmp_path / "run.json") == run
    assert set(run.results[0].replays) == set(run.results[0].timings)


def test_a_cut_run_meets_no_target_that_lacks_a_case():
    far_ahead = partial(result_of, ours=1.0)
    results = [far_ahead(case) for case in catalog.select("gpu", full=False)]
    whole = catalog.verdicts(results, "gpu")
    assert {verdict.outcome for verdict in whole} == {"met"} and len(whole) == len(catalog.all_targets("gpu"))
    coverage = {verdict.subject: verdict.coverage for verdict in whole}
    for count in range(0, len(results), 7):
        for verdict in catalog.verdicts(results[:count], "gpu"):
            assert (verdict.outcome == "met") == (verdict.coverage == coverage[verdict.subject])
    assert verdict_on("Adaptive", [far_ahead(Case("adaptive_channels", 2**27))], "gpu")[2::4] == (
        "1 of 2 measured",
        "undecided",
    )
    headline = catalog.verdicts([far_ahead(case) for case in catalog.headline("gpu")], "gpu")
    leads = {lead.subject for topic in catalog.TOPICS if topic.headline for lead in topic.leads if lead.gpu}
    assert {verdict.subject for verdict in headline if verdict.outcome == "met"} >= leads


@pytest.mark.parametrize(("replayed", "cause"), [(1.0, "host"), (1.9, "kernel")])
def test_a_miss_is_laid_on_the_host_or_the_kernel(replayed, cause):
    case = Case("cauchy", 2**27, rivals=BOTH)
    replays = result_of(case, ours=replayed, eager=9.0).timings
    verdict = verdict_on("Over eager cauchy", [result_of(case, ours=2.0, eager=8.0)._replace(replays=replays)], "gpu")
    assert verdict.outcome == f"**missed**, 1 by the {cause}"
    # The rival keeps the better of its two times.
    assert (verdict.measured, verdict.replayed) == ("4.00×", f"{8 / replayed:.2f}×")


def test_a_failed_capture_keeps_the_wall_times(monkeypatch):
    monkeypatch.setattr(measure, "capture", mock.Mock(side_effect=RuntimeError("called a synchronizing operation")))
    result = measured(Case("l1", 256), replay=True)
    assert result.timings and not result.replays and result.replay_fault == "ours: called a synchronizing operation"


@pytest.mark.gpu
def test_a_replay_runs_the_steps_and_a_wait_is_refused():
    device = torch.device("cuda", 0)
    with timing.own_stream(device):
        count = torch.zeros((), device=device)
        with pytest.raises(RuntimeError, match="synchroniz"):
            timing.capture(count.item, device)
        replay = timing.capture(lambda: count.add_(1), device)
        count.zero_()
        replay()
        assert count.item() == timing.GRAPH_STEPS


def test_no_rival_makes_the_host_wait():
    """On a GPU each of these operators would copy from the host or read from the device."""
    blocking = {"lift_fresh", "_local_scalar_dense", "nonzero", "masked_select"}
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    for loss, case in one_case_of_each_loss().items():
        contest = catalog.build(case, CPU)
        for name in (name for name in contest.contenders if contests.rival_of(name) == "eager"):
            with Watch():
                measure.outputs(contest.contenders[name], contest, case.upstream != "forward")
        assert not seen & blocking, loss
    assert "topk" in seen


@pytest.mark.parametrize("loss", cvar.LOSSES)
def test_a_sort_is_never_timed_as_ours(loss, monkeypatch):
    monkeypatch.setattr(contests.selection, "library_problem", lambda: "it is not built")
    with pytest.raises(contests.NotOurs, match="it is not built"):
        catalog.build(Case(loss, 256), torch.device("cuda"))
