"""Run commands side by side, each within a time limit, and enter in the journal how each ended."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .journal import Journal, Row

ROOT = Path(__file__).resolve().parents[2]
# After its interrupt, a command has this long to report before it is killed.
GRACE_SECONDS = 5
LOG_CHARACTERS = 20_000


class Step(NamedTuple):
    name: str
    # Leading NAME=value words set its environment.
    command: Sequence[str]
    # Its share of the time while other steps are waiting for their first turn.
    seconds: float
    # If given, why the step is not run.
    skip: str = ""
    # It only fills the compilers' caches. Those are empty on a fresh machine, and a cut loses nothing.
    prepares: bool = False


def without_paths(text: str) -> str:
    """Make paths in the checkout relative, and cut others down to their last part."""
    return re.sub(r"(?<![\w.)\]/])/(?:[\w.+@-]+/)+", "", text.replace(f"{ROOT}/", "").replace(str(ROOT), "."))


def _signal(groups: set[int], number: int) -> None:
    for group in list(groups):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


def _attempt(step: Step, deadline: float, groups: set[int]) -> Row:
    start = time.monotonic()
    # `timeout` leads a process group of its own, and signals all of it. To it, a limit of 0 means none.
    limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{max(deadline - start, 0) + 0.01:.3f}"]
    # A file, unlike a pipe, does not wait for a child that outlives the command.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [*limit, "env", *step.command], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        groups.add(process.pid)
        code = process.wait()
        # Such a child would share the GPU with the timings that follow.
        _signal({process.pid}, signal.SIGKILL)
        interrupted = process.pid not in groups
        groups.discard(process.pid)
        output.seek(0)
        log = without_paths(output.read().decode(errors="replace"))[-LOG_CHARACTERS:]
    end = time.monotonic()
    outcome = "passed" if code == 0 else "cut" if interrupted or end >= deadline else f"failed with exit status {code}"
    return Row(step.name, "", outcome, log, {"seconds": [round(end - start, 1)]})


def _run(step: Step, deadline: float, journal: Journal, groups: set[int]) -> None:
    if step.skip:
        journal.add(Row(step.name, "", f"skipped: {step.skip}"))
        return
    while True:
        before = journal.counts(step.name)
        journal.add(Row(step.name, "", "cut"))
        status = _attempt(step, deadline, groups)
        journal.add(status)
        after = journal.counts(step.name)
        # A crash or a CUDA error ends a process. A fresh one goes on with the other items, as long as that helps.
        progressed = after.total() - after["pending"] > before.total() - before["pending"]
        if not (status.outcome.startswith("failed") and progressed and after["pending"]):
            return


def run(steps: Sequence[Step], deadline: float, journal: Journal) -> None:
    """Wait for all of `steps`. None runs past its own limit, or past `deadline` on the monotonic clock."""
    start, groups = time.monotonic(), set[int]()
    with ThreadPoolExecutor(max(len(steps), 1)) as pool:
        futures = [pool.submit(_run, step, min(deadline, start + step.seconds), journal, groups) for step in steps]
        try:
            for future in futures:
                future.result()
        finally:
            # Ctrl-C does not reach other process groups.
            running = groups.copy()
            groups.clear()
            _signal(running, signal.SIGINT)
