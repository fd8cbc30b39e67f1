"""`python -m bench`: a process for each allocator, which adds its results to one report."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from pytest import ExitCode

from .. import machine
from . import catalog, report, session

# glibc reads these as a process starts. With them it takes all memory from the heap, and never shrinks that.
KEPT_MAPPED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# Aligned allocations fragment the heap, so it keeps growing for a while. This much is touched before anything is timed.
_WARM_BYTES = 2**31


def _session(run: report.Run, out: Path, allocator: str, keyword: str, seconds: float) -> tuple[int, report.Run]:
    if run.kind == "cpu" and allocator == "mapped":
        torch.ones(_WARM_BYTES, dtype=torch.uint8)
    chosen = [case for case in catalog.select(run.kind, run.full) if case.allocator == allocator]
    return session.run_cases(session.Suite(run, chosen, out, seconds), "-k", keyword), run


def process_with(allocator: str) -> ProcessPoolExecutor:
    """A fresh process, whatever allocator this one has. It inherits the environment, which is changed for that."""
    for name in KEPT_MAPPED:
        os.environ.pop(name, None)
    if allocator == "mapped":
        os.environ.update(KEPT_MAPPED)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def starting_point(kind: str, full: bool, keep: Path | None) -> report.Run:
    """An empty run, or the one in `keep` without the cases that no longer exist. It must be from this machine."""
    run = report.Run(kind, machine.describe(kind), [], {}, full)
    if keep is None:
        return run
    if not (saved := keep / f"{kind}.json").exists():
        raise ValueError(f"--keep needs a folder that holds {saved.name}, got {keep}")
    try:
        earlier = report.load(saved)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"--keep cannot read {saved}, which this version of the benchmarks did not write") from error
    if earlier.machine != run.machine:
        there, here = (". ".join(r.machine.values()) for r in (earlier, run))
        raise ValueError(f"--keep would mix machines. {saved} is from {there}, and this is {here}")
    names = {case.name for case in catalog.select(kind, full or earlier.full)}
    results = [result for result in earlier.results if result.case.name in names]
    missing = {name: why for name, why in earlier.missing.items() if name in names}
    return run._replace(results=results, missing=missing, full=full or earlier.full)


def main(kind: str, out: Path, full: bool, keyword: str, seconds: float, keep: Path | None) -> int:
    deadline = time.monotonic() + seconds
    try:
        run = starting_point(kind, full, keep)
    except ValueError as error:
        print(error, file=sys.stderr)
        return ExitCode.USAGE_ERROR
    statuses = []
    for allocator in dict.fromkeys(case.allocator for case in catalog.select(kind, run.full)):
        with process_with(allocator) as process:
            status, run = process.submit(_session, run, out, allocator, keyword, deadline - time.monotonic()).result()
        if status == ExitCode.USAGE_ERROR:
            return status
        if status != ExitCode.NO_TESTS_COLLECTED:
            statuses.append(status)
    if not statuses:
        print(f"No case matches -k {keyword!r}. Names look like {catalog.select(kind, full)[0].name}.", file=sys.stderr)
        return ExitCode.NO_TESTS_COLLECTED
    print(f"\n{run.machine['hardware']}\n\n{report.targets_table(run)}\n\nSee {out / kind}.md")
    return max(statuses)
