"""Run the cases as a pytest-benchmark session, and save the report after each one."""

import gc
import math
import os
import time
from pathlib import Path
from typing import Any

import pytest
import torch

from .. import machine
from . import cases, contests, plot, report
from .measure import measure
from .timing import BATCH_SECONDS, Step

# Inputs, the copy's buffers, and the temporaries of the hungriest eager rival.
BYTES_PER_ELEMENT = 80
ROUNDS = {"cpu": 9, "gpu": 7, "rehearsal": 2}


def test_case(case: cases.Case, suite: "Suite", benchmark: Any, record_property: Any) -> None:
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
    result = measure(case, contests.build(case, suite.device), ROUNDS[kind], clock, batch_seconds)
    suite.run.results.append(result)
    record_property("result", report.one_line(result))


class Suite:
    """The pytest plugin that supplies the cases and keeps their results."""

    def __init__(self, kind: str, full: bool, out: Path, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.cases, self.device, self.stem = cases.select(kind, full), machine.device_for(kind), out / kind
        self.run = report.Run(kind, machine.describe(kind), [], {})
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.memory = torch.cuda.mem_get_info()[0] if kind == "gpu" else host_memory // 2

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
        if call.excinfo is not None:
            skipped = call.excinfo.errisinstance(pytest.skip.Exception)
            reason = str(call.excinfo.value) if skipped else f"failed with {call.excinfo.typename}"
            self.run.missing[item.callspec.id] = reason
        elif call.when == "call":
            self.save()

    def save(self) -> None:
        self.stem.with_suffix(".json").write_text(report.as_json(self.run), encoding="utf-8")
        self.stem.with_suffix(".md").write_text(report.markdown(self.run), encoding="utf-8")


def main(kind: str, out: Path, full: bool = False, keyword: str = "", seconds: float = math.inf) -> int:
    """Write `kind`.md, .json and .png into `out`, and return pytest's exit status."""
    suite = Suite(kind, full, out, seconds)
    options = ["-v", "--no-header", "--tb=short", "--assert=plain", "--disable-warnings", "-p", "no:cacheprovider"]
    # pytest's log handlers would switch on torch.compile's slow trace log.
    options += ["-p", "no:logging", "-o", "addopts=", "--benchmark-quiet", "--benchmark-disable-gc"]
    status = pytest.main([__file__, "-k", keyword, *options], plugins=[suite])
    if suite.run.results:
        suite.save()
        plot.save(suite.run, suite.stem.with_suffix(".png"))
        print(f"\n{suite.run.machine['hardware']}\n\n{report.targets_table(suite.run)}\n\nSee {suite.stem}.md")
    return int(status)
