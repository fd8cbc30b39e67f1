"""Run the cases as a pytest-benchmark session, and save the report after each one."""

import gc
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from .. import machine
from . import cases, catalog, contests, plot, report
from .measure import measure
from .timing import BATCH_SECONDS, Step, own_stream

# Inputs, the copy's buffers, and the temporaries of the hungriest eager rival.
BYTES_PER_ELEMENT = 80
ROUNDS = {"cpu": 9, "gpu": 7, "rehearsal": 2}
# Each failed capture ends the session. After this many the rest are timed by the wall clock alone.
MOST_REPLAY_FAULTS = 3


class BrokenCapture(Exception):
    """A contender could not be captured in a CUDA graph. Its case keeps its wall times."""


def _device_works(device: torch.device) -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


def test_case(
    case: cases.Case, suite: "Suite", benchmark: BenchmarkFixture, record_property: Callable[[str, str], None]
) -> None:
    if time.monotonic() > suite.deadline:
        pytest.skip("out of time")
    if case.elements * BYTES_PER_ELEMENT > suite.memory:
        pytest.skip("too large for this machine's memory")
    if case.elements > 2**22:
        # Compiled functions and failed cases hold their tensors in reference cycles.
        gc.collect()

    def clock(batches: list[Step]) -> list[float]:
        # pytest-benchmark times one target for each test, so its rounds take turns among the contenders.
        turns = iter(batches)
        benchmark.pedantic(lambda batch: batch(), setup=lambda: ((next(turns),), {}), rounds=len(batches))
        return benchmark.stats.stats.data

    kind = suite.run.kind
    batch_seconds = BATCH_SECONDS / 100 if kind == "rehearsal" else BATCH_SECONDS
    results = suite.run.results
    replay = kind != "cpu" and sum(bool(result.replay_fault) for result in results) < MOST_REPLAY_FAULTS
    result = measure(case, catalog.build(case, suite.device), ROUNDS[kind], clock, batch_seconds, replay)
    results[:] = [*(earlier for earlier in results if earlier.case.name != case.name), result]
    record_property("result", report.one_line(result))
    if result.replay_fault:
        raise BrokenCapture(result.replay_fault)


def node_id(case: cases.Case) -> str:
    """pytest's name for a case."""
    return f"bench/suite/session.py::test_case[{case.name}]"


class Suite:
    """The pytest plugin that supplies the cases and keeps their results."""

    def __init__(self, run: report.Run, chosen: list[cases.Case], out: Path, seconds: float = math.inf) -> None:
        self.deadline = time.monotonic() + seconds
        self.run, self.cases, self.device, self.stem = run, chosen, machine.device_for(run.kind), out / run.kind
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.memory = torch.cuda.mem_get_info()[0] if run.kind == "gpu" else host_memory // 2

    @pytest.fixture
    def suite(self) -> "Suite":
        return self

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("case", self.cases, ids=[case.name for case in self.cases])

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.when == "call" and report.passed:
            return "passed", ".", str(dict(report.user_properties)["result"])
        return None

    def pytest_runtest_makereport(self, item: pytest.Function, call: pytest.CallInfo[None]) -> None:
        if call.when != "call":
            return
        name, raised = item.callspec.id, call.excinfo
        if raised is not None and not raised.errisinstance((pytest.skip.Exception, BrokenCapture)):
            # An earlier run's result must not stand in for a case that now fails.
            self.run.results[:] = [result for result in self.run.results if result.case.name != name]
        if any(result.case.name == name for result in self.run.results):
            self.run.missing.pop(name, None)
        elif raised is not None:
            explained = raised.errisinstance((pytest.skip.Exception, contests.NotOurs))
            self.run.missing[name] = str(raised.value) if explained else f"failed with {raised.typename}"
        self.save()
        if raised is not None and (raised.errisinstance(BrokenCapture) or not _device_works(self.device)):
            item.session.shouldfail = "after a CUDA error or a broken capture, later times could not be trusted"

    def save(self) -> None:
        for suffix, text in ((".json", report.as_json(self.run)), (".md", report.markdown(self.run))):
            # A run that is killed here must leave the earlier results whole.
            draft = self.stem.with_suffix(".draft")
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.stem.with_suffix(suffix))


def run_cases(suite: Suite, *arguments: str) -> int:
    """Write the run's .md, .json and .png, and return pytest's exit status. `arguments` are pytest's."""
    options = ["-v", "--no-header", "--tb=short", "--assert=plain", "--disable-warnings", "-p", "no:cacheprovider"]
    # pytest's log handlers would switch on torch.compile's slow trace log.
    options += ["-p", "no:logging", "-o", "addopts=", "--benchmark-quiet", "--benchmark-disable-gc"]
    with own_stream(suite.device):
        status = pytest.main([__file__, *options, *arguments], plugins=[suite])
    if suite.run.results and status not in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR):
        suite.save()
        plot.save(suite.run, suite.stem.with_suffix(".png"))
    return int(status)
