"""Everything that needs a GPU, in one offline command. Without a GPU it rehearses the same steps on the CPU."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import machine
from ..suite.report import table
from . import steps
from .steps import Outcome, Stage, Step

# Nine minutes, less the time to start and to stop.
TOTAL_SECONDS = 520
# The benchmarks start no case this close to their limit.
LAST_CASE_SECONDS = 25
LOG_CHARACTERS = 30_000
NATIVE_TESTS = [f"tests/test_{name}.py" for name in ("accuracy", "cases", "masks", "layouts")]
# What the rehearsal keeps of the tests and of the benchmarks.
REHEARSED_TESTS = "huber and float32 and not pseudo and not quantile"
REHEARSED_BENCHMARKS = "not compiled"


def _sanitizer(tool: str, real: bool) -> Step:
    # With torch's caching allocator, an overrun would stay inside a larger allocation.
    command = ["PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    target = [sys.executable, "-m", "tests.selection.sanitizer_target"]
    return Step(tool, [*command, *target], "" if real else "compute-sanitizer needs a GPU")


def _build(real: bool, scratch: str) -> Step:
    # CMake and ninja are installed beside Python.
    path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [path, sys.executable, "setup.py", "build_ext"]
    if real:
        return Step("build", [*command, "--inplace"])
    elsewhere = ["CUDAARCHS=90-real", *command, "--build-lib", scratch, "--build-temp", scratch]
    return Step("build", elsewhere, "" if os.environ.get("CUDACXX") or shutil.which("nvcc") else "no nvcc")


def stages(kind: str, out: Path, scratch: str) -> Iterator[Stage]:
    """Checks share the machine. The sweep and the benchmarks have it to themselves, and the latter all time left."""
    deadline, real = time.monotonic() + TOTAL_SECONDS, kind == "gpu"
    python = [sys.executable, "-u", "-m"]
    pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    workers = ["-n", str(min(len(os.sched_getaffinity(0)), 16))]
    yield Stage(45, [_build(real, scratch)])
    checks = [
        Step("info", [*python, "fusedloss", "info"]),
        Step("verify", [*python, "fusedloss", "verify", "--json", *([] if real else ["-k", "mse"])]),
        Step(
            "accuracy", ["OMP_NUM_THREADS=1", *pytest, *NATIVE_TESTS, *(workers if real else ["-k", REHEARSED_TESTS])]
        ),
    ]
    yield Stage(120, checks)
    # The GPU tests take most of the device's memory, so they run one by one. Without a GPU they skip themselves.
    gpu_tests = Step("gpu-tests", [*pytest, "-m", "gpu", "tests"])
    yield Stage(100, [gpu_tests, _sanitizer("memcheck", real), _sanitizer("racecheck", real)])
    where = ["--kind", kind, "--out", str(out)]
    yield Stage(110, [Step("sweep", [*python, "bench", "sweep", *where])])
    left = deadline - time.monotonic()
    limits = ["--seconds", f"{left - LAST_CASE_SECONDS:.0f}", "-k", "" if real else REHEARSED_BENCHMARKS]
    yield Stage(left, [Step("benchmarks", [*python, "bench", *where, *limits])])


def _keep_json(outcome: Outcome, description: dict[str, str], path: Path) -> Outcome:
    try:
        result = json.loads(outcome.stdout)
    except json.JSONDecodeError:
        return outcome if outcome.failed else outcome._replace(status="failed to print JSON")
    path.write_text(json.dumps({**description, "result": result}, indent=1) + "\n", encoding="utf-8")
    return outcome._replace(stdout="")


def run(plan: Iterable[Stage], kind: str, description: dict[str, str], out: Path) -> int:
    """Save the summary and the log as each step ends. Returns 1 if any step failed."""
    heading = ". ".join(description.values()) + "."
    outcomes: list[Outcome] = []
    log, summary = heading + "\n", ""
    for stage in plan:
        print(f"Running {', '.join(step.name for step in stage.steps)} for at most {stage.seconds:.0f} s", flush=True)
        for outcome in steps.run(stage):
            if outcome.name == "verify":
                outcome = _keep_json(outcome, description, out / f"{kind}-verify.json")
            outcomes.append(outcome)
            print(f"  {outcome.name}: {outcome.status} ({outcome.seconds:.0f} s)", flush=True)
            log += f"\n==== {outcome.name}: {outcome.status}\n"
            log += outcome.stdout[-LOG_CHARACTERS:] + outcome.stderr[-LOG_CHARACTERS:]
            rows = [(done.name, done.status, f"{done.seconds:.0f}") for done in outcomes]
            summary = f"# Steps\n\n{heading}\n\n{table(['Step', 'Outcome', 'Seconds'], rows)}\n"
            (out / f"{kind}-log.txt").write_text(log, encoding="utf-8")
            (out / f"{kind}-steps.md").write_text(summary, encoding="utf-8")
    failed = [outcome.name for outcome in outcomes if outcome.failed]
    print(f"\n{summary}\n" + (f"Failed: {', '.join(failed)}. See {kind}-log.txt." if failed else "No step failed."))
    return int(bool(failed))


def main(kind: str, out: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        return run(stages(kind, out.resolve(), scratch), kind, machine.describe(kind), out)
