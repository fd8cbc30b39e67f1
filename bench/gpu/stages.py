"""The stages, most valuable first, and the commands that they consist of. docs/performance.md derives the limits."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

from fusedloss import parallel

from .journal import Journal
from .steps import ROOT, Step

# Lists of steps, one after the other. The steps in a list share the machine, so a timing has a list to itself.
Stage = Sequence[Sequence[Step]]

PYTHON = [sys.executable, "-u", "-m"]
ACCURACY_TESTS = [f"tests/test_{name}.py" for name in ("accuracy", "cases", "masks", "layouts")]
ACCURACY_TESTS += [f"tests/custom/test_{name}.py" for name in ("operators", "random_formulas")]
REHEARSED_ACCURACY = ["tests/test_masks.py", "-k", "torch"]
# These take up to 30 GiB each, so they run one by one.
LARGE_TESTS = "more_than or more_items"
SANITIZERS = ("memcheck", "racecheck")


def build(kind: str, scratch: Path) -> Step:
    """The selection library for this GPU alone. A rehearsal builds it for an H100, outside the checkout."""
    major, minor = torch.cuda.get_device_capability() if kind == "gpu" else (9, 0)
    # CMake and ninja are installed beside Python.
    path = f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    where = ["--inplace"] if kind == "gpu" else ["--build-lib", str(scratch)]
    command = [path, f"CUDAARCHS={major}{minor}-real", sys.executable, "setup.py", "build_ext"]
    possible = kind == "gpu" or os.environ.get("CUDACXX") or shutil.which("nvcc")
    return Step("build", [*command, *where, "--build-temp", str(scratch)], 120, "" if possible else "no nvcc")


def stages(kind: str, out: Path, scratch: Path) -> dict[str, Stage]:
    real = kind == "gpu"
    # A process that checks holds up to 2 GiB on the GPU, and one that compiles the large cases about twice that.
    jobs, compilers = parallel.default_jobs(2**31), parallel.default_jobs(2**32)
    # Inductor's own pool of compilers would still be starting while the first cases are timed.
    environment = [f"TORCHINDUCTOR_CACHE_DIR={scratch / 'inductor'}", "TORCHINDUCTOR_COMPILE_THREADS=1"]
    # Unless this is set, the first torch.compile moves Triton's cache, and what was compiled ahead is not found.
    environment += [f"TRITON_CACHE_DIR={triton.knobs.cache.dir}"]
    environment += [] if real else ["TRITON_INTERPRET=1", "CUDA_VISIBLE_DEVICES="]

    def command_of(name: str, processes: int) -> list[str]:
        return [*PYTHON, "bench.gpu.tasks", name, kind, str(out), str(processes)]

    def task(name: str, seconds: float, processes: int = 1) -> Step:
        return Step(name, [*environment, *command_of(name, processes)], seconds, prepares=name.startswith("compile-"))

    def tests(name: str, seconds: float, *arguments: str) -> Step:
        record = ["-p", "bench.gpu.recorder", f"--journal={Journal.at(out, kind).path}", f"--journal-step={name}"]
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", *record]
        return Step(name, [*environment, "OMP_NUM_THREADS=1", *PYTHON, "pytest", *options, *arguments], seconds)

    def sanitized(tool: str, name: str, target: Sequence[str]) -> Step:
        # torch and Triton probe CUDA with calls that are allowed to fail, and our own calls check their status.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
        # With torch's caching allocator, an overrun would stay inside a larger allocation.
        command = ["PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *target]
        return Step(f"{tool}-{name}", command, 90, "" if real else "compute-sanitizer needs a GPU")

    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text(encoding="utf-8"))
    marked = ["-m", "gpu", *map(str, files)]
    # A replacement for a crashed worker would collect other tests than the rest did, so the step starts anew instead.
    workers = ["-n", str(jobs), "--max-worker-restart=0"]
    targets = {"kernels": command_of("launches", 1), "selection": [*PYTHON, "tests.selection.sanitizer_target"]}
    return {
        "verify": [[task("verify", 50, max(jobs, 2)), Step("info", [*PYTHON, "fusedloss", "info"], 50)]],
        "headline": [[task("compile-headline", 45, compilers)], [task("headline", 70)]],
        "tests": [
            [
                tests("gpu-tests", 120, *marked, "-k", f"not ({LARGE_TESTS})", *(workers if real else [])),
                tests("large-tests", 120, *marked, "-k", LARGE_TESTS),
            ]
        ],
        "sanitizer": [
            [task("compile-launches", 30, jobs)],
            [sanitized(tool, name, target) for tool in SANITIZERS for name, target in targets.items()],
        ],
        "features": [[task("compile-features", 45, compilers)], [task("features", 90)]],
        "tune": [[task("tune", 180, jobs)]],
        "suite": [[task("compile-suite", 45, compilers)], [task("suite", 240)]],
        "accuracy": [[tests("accuracy", 300, *(ACCURACY_TESTS if real else REHEARSED_ACCURACY), *workers)]],
    }
