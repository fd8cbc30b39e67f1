"""`python -m bench gpu` keeps what it has done, resumes, and never claims more than it measured."""

import math
import os
import re
import select
import sys
import time
from unittest import mock

import pytest
import torch

from bench import machine
from bench.analysis import offline
from bench.gpu import command, stages, steps, summary, tasks
from bench.gpu.journal import Journal, Row
from bench.gpu.steps import Step
from bench.suite import report, session
from bench.suite.cases import Case
from fusedloss.kernels import tuning

KIND = "rehearsal"


@pytest.fixture
def journal(tmp_path):
    return Journal.at(tmp_path, KIND)


def python(name, code, seconds=60, **options):
    return Step(name, [sys.executable, "-c", code], seconds, **options)


def run(out, deadline=math.inf, **plan):
    return command.run(plan, list(plan), KIND, out, min(deadline, time.monotonic() + 300))


def note(path, word):
    return f"print({word!r}, file=open({str(path)!r}, 'a'))"


def test_a_failed_step_does_not_stop_the_rest(tmp_path):
    first = [python("fails", "raise SystemExit(3)"), Step("absent", [str(tmp_path / "absent")], 60)]
    last = [python("last", "import os; print('in', os.__file__)"), Step("memcheck", ["false"], 1, skip="no GPU")]
    assert run(tmp_path, first=[first], last=[last]) == command.FAILED
    page = (tmp_path / "rehearsal-stages.md").read_text()
    for text in ("fails | failed with exit status 3", "absent | failed", "last | passed", "| skipped", "in os.py"):
        assert text in page
    assert run(tmp_path, last=[last]) == 0


def test_a_cut_step_gets_a_second_turn_after_the_others(tmp_path):
    order = tmp_path / "order"
    slow = python("slow", f"import time; time.sleep(0.5); {note(order, 'slow')}", seconds=0.05)
    assert run(tmp_path, first=[[slow]], second=[[python("quick", note(order, "quick"))]]) == 0
    assert order.read_text().split() == ["quick", "slow"]


def test_what_time_did_not_allow_is_resumed(tmp_path, capsys):
    order = tmp_path / "order"
    done, later = (
        [[python(f"compile-{name}", note(order, "compile"), prepares=True)], [python(name, note(order, name))]]
        for name in ("done", "later")
    )
    assert run(tmp_path, done=done) == 0
    assert run(tmp_path, deadline=time.monotonic(), done=done, later=later) == command.UNFINISHED
    assert "Not finished: later." in capsys.readouterr().out
    assert run(tmp_path, done=done, later=later) == 0
    assert order.read_text().split() == ["compile", "done", "compile", "later"]


def test_no_child_outlives_its_step(tmp_path, journal):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    steps.run([Step("leaves", ["sh", "-c", f"exec 3> {tmp_path}/pipe; sleep 30 &"], 60)], math.inf, journal)
    os.set_blocking(reader, True)
    # The pipe ends when its last writer does.
    assert select.select([reader], [], [], 20)[0] and os.read(reader, 1) == b""


def test_tests_go_on_past_a_crash_and_only_failures_run_again(tmp_path, journal):
    (tmp_path / "test_some.py").write_text(f"""
import os, pytest
@pytest.mark.parametrize("name", ["passes", "crashes", "fails", "follows"])
def test(name):
    print(name, file=open({str(tmp_path / "order")!r}, "a"), flush=True)
    if not os.path.exists({str(tmp_path / "mended")!r}):
        assert name != "fails"
        name == "crashes" and os._exit(9)
""")
    record = ["-p", "bench.gpu.recorder", f"--journal={journal.path}", "--journal-step=some", str(tmp_path)]
    step = Step("some", ["PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *stages.PYTHON, "pytest", *record], 100)
    assert run(tmp_path, tests=[[step]]) == command.FAILED
    assert summary.progress(step, journal) == "failed with exit status 9: 3 of 4 measured, 1 failed"
    (tmp_path / "mended").touch()
    assert run(tmp_path, tests=[[step]]) == 0
    assert summary.progress(step, journal) == "passed: 4 of 4 measured"
    assert (tmp_path / "order").read_text().split() == "passes crashes fails follows crashes fails crashes".split()


def test_a_failed_item_fails_its_step_whatever_the_exit_status(tmp_path, journal):
    row = "Row('quiet', 'item', 'failed', 'off by one')"
    step = python("quiet", f"from bench.gpu.journal import *; Journal(Path({str(journal.path)!r})).add({row})")
    assert run(tmp_path, only=[[step]]) == command.FAILED
    assert summary.progress(step, journal) == "failed: 1 of 1 measured, 1 failed"
    assert "- quiet, `item`: off by one" in (tmp_path / "rehearsal-stages.md").read_text()


@pytest.mark.parametrize("same", [True, False])
def test_results_are_carried_over_only_from_the_same_gpu_and_source(same, tmp_path, monkeypatch):
    earlier, out = tmp_path / "earlier", tmp_path / "out"
    earlier.mkdir(), out.mkdir()
    command.open_journal(KIND, earlier, None).add(Row("verify", "", "passed"))
    for name in ("rehearsal.json", "rehearsal-tuned.json", "cpu.json"):
        (earlier / name).write_text("{}")
    if not same:
        monkeypatch.setattr(machine, "name", lambda kind: "Another GPU")
    assert command.open_journal(KIND, out, earlier).status("verify").outcome == ("passed" if same else "pending")
    assert len(list(out.iterdir())) == (3 if same else 1) and len(list(earlier.iterdir())) == 4


def test_the_source_is_part_of_the_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "ROOT", tmp_path)
    (tmp_path / "kernels").mkdir()
    identities = []
    for name in ("sweep.py", "tuned.json", "configs.json"):
        (tmp_path / "kernels" / name).write_text(name)
        identities.append(command.identity(KIND))
    assert identities[0] == identities[1] != identities[2]


def test_a_gpu_run_builds_one_architecture_afresh_and_installs_a_carried_table(tmp_path, monkeypatch):
    library, installed, started = tmp_path / "old.so", tmp_path / "installed.json", []
    library.touch()
    monkeypatch.setattr(command, "LIBRARY_PATH", library)
    monkeypatch.setattr(tuning, "TUNED_FILE", installed)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Abacus")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    command.open_journal("gpu", tmp_path, None).add(Row("build", "", "passed"))
    (tmp_path / "gpu-tuned.json").write_text("carried")

    def passes(chosen, deadline, journal):
        assert not library.exists() and installed.read_text() == "carried"
        started.extend(chosen)
        journal.add(*(Row(step.name, "", "passed") for step in chosen))

    monkeypatch.setattr(steps, "run", passes)
    assert command.main("gpu", tmp_path, ["sanitizer"], None, None) == 0
    assert started[0].name == "build" and "CUDAARCHS=86-real" in started[0].command
    sanitized = [step.command for step in started if "compute-sanitizer" in step.command and not step.skip]
    assert len(sanitized) == 4 and sum("launches" in words for words in sanitized) == 2
    assert command.main("gpu", tmp_path, ["sanitiser"], None, None) == command.USAGE


def test_the_first_two_stages_take_at_most_three_minutes_and_six_files(tmp_path):
    plan = stages.stages(KIND, tmp_path, tmp_path)
    assert list(plan)[:2] == ["verify", "headline"] and len(command.FILES) == 6
    seconds = [max(step.seconds for step in together) for name in list(plan)[:2] for together in plan[name]]
    assert sum(seconds) + command.LEAST_SECONDS <= 180


def test_the_sanitizer_sees_every_triton_kernel(monkeypatch):
    monkeypatch.setattr(machine, "device_for", lambda kind: torch.device("cpu"))
    launched = set()
    for case in tasks.launched_cases("gpu"):
        small = case._replace(elements=2**14)
        launched |= {launch.kernel.name for launch in offline.launches_of(lambda c=small: tasks.launch("gpu", c))}
    sources = "".join(path.read_text(encoding="utf-8") for path in (steps.ROOT / "kernels").glob("*.py"))
    assert launched == set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))


@pytest.fixture
def timed(monkeypatch):
    """The losses that get timed, of a suite with two cases."""
    chosen, timed = [Case("mse", 256), Case("l1", 256)], []
    # pytest-benchmark switches itself off where it sees this.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr(tasks.catalog, "select", lambda kind, full: chosen)
    monkeypatch.setattr(tasks.catalog, "headline", lambda kind: chosen[:1])
    monkeypatch.setattr(machine, "describe", lambda kind: {"hardware": "Abacus", "versions": "1"})
    monkeypatch.setattr(session.plot, "save", mock.Mock())
    measure = session.measure
    monkeypatch.setattr(session, "measure", lambda case, *rest: timed.append(case.loss) or measure(case, *rest))
    return timed


def test_a_broken_capture_ends_the_process_and_keeps_its_case(timed, tmp_path, journal):
    with mock.patch("bench.suite.measure.capture", side_effect=RuntimeError("not permitted")):
        assert tasks.main("suite", KIND, tmp_path, 1) == 1
    assert journal.counts("suite") == {"failed": 1, "pending": 1}
    assert tasks.main("suite", KIND, tmp_path, 1) == 0 and timed == ["mse", "l1"]
    assert [r.replay_fault for r in report.load(tmp_path / "rehearsal.json").results] == ["ours: not permitted", ""]


def test_timing_resumes_and_starts_over_under_a_new_table(timed, tmp_path, journal):
    assert tasks.main("headline", KIND, tmp_path, 1) == tasks.main("suite", KIND, tmp_path, 1) == 0
    assert tasks.main("suite", KIND, tmp_path, 1) == 0 and timed == ["mse", "l1"]
    with tuning.trying({"mse": {"4": tuning.Config(256, 2, 77)}}):
        assert tasks.main("suite", KIND, tmp_path, 1) == 0
    assert timed == ["mse", "l1"] * 2 and journal.counts("suite") == {"passed": 2}
    assert [bool(result.table) for result in report.load(tmp_path / "rehearsal.json").results] == [True, True]
