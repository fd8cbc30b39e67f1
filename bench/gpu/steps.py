"""Run commands in stages, each within a time budget, whatever became of the ones before."""

import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# After its interrupt, a command has this long to report before it is killed.
GRACE_SECONDS = 4


class Step(NamedTuple):
    name: str
    # Leading NAME=value words set its environment.
    command: Sequence[str]
    # If given, why the step is not run.
    skip: str = ""


class Stage(NamedTuple):
    """Steps that run at the same time."""

    seconds: float
    steps: Sequence[Step]


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float = 0.0
    stdout: str = ""
    stderr: str = ""

    @property
    def failed(self) -> bool:
        return not self.status.startswith(("passed", "skipped"))


def without_paths(text: str) -> str:
    """Make paths in the checkout relative, and cut others down to their last part."""
    return re.sub(r"(?<![\w.)\]/])/(?:[\w.+@-]+/)+", "", text.replace(f"{ROOT}/", "").replace(str(ROOT), "."))


def _run(step: Step, seconds: float) -> Outcome:
    if step.skip:
        return Outcome(step.name, f"skipped: {step.skip}")
    # `timeout` signals the command's children too. Files, unlike pipes, do not wait for one that survives.
    limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{seconds:.1f}", "env"]
    start = time.monotonic()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        code = subprocess.call(
            [*limit, *step.command], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        texts = []
        for file in (stdout, stderr):
            file.seek(0)
            texts.append(without_paths(file.read().decode(errors="replace")))
    took = time.monotonic() - start
    status = "passed" if code == 0 else "timed out" if took >= seconds else f"failed with exit status {code}"
    return Outcome(step.name, status, took, *texts)


def run(stage: Stage) -> Iterator[Outcome]:
    """The outcomes, as the steps finish."""
    with ThreadPoolExecutor(len(stage.steps)) as pool:
        for future in as_completed([pool.submit(_run, step, stage.seconds) for step in stage.steps]):
            yield future.result()
