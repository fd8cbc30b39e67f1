"""The CUDA source under the sanitizers and the stand-in's check between blocks, and proof that they would speak up."""

import os
import re
import subprocess

import pytest
import torch

from fusedloss.selection import Tail, cuda
from fusedloss.selection.cut import value_dtype

from .data import BRACKET_MIN, DTYPES, ONE_BLOCK_MAX, Sorted, cuda_sample_positions, make_items, misleading_items
from .emulation import CSRC, build

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted(CSRC.iterdir())
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"__(syncthreads|syncwarp|threadfence)\(", line)
]
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "UBSAN_OPTIONS": "halt_on_error=1",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


def run(sanitizer, folder, cases, shortfall=0, **environment):
    """Run ``(items, alpha)`` cases in one process, every other one misaligned."""
    lines = []
    for number, (items, alpha) in enumerate(cases):
        path = folder / f"items{number}"
        items.view(torch.uint8).numpy().tofile(path)
        layout = f"{cuda.FORMATS[items.dtype]} {items.element_size()} {len(items)} {number % 2}"
        lines.append(f"{layout} {alpha} {shortfall} {path}\n")
    command = [build(sanitizer)]
    environment = os.environ | OPTIONS | environment
    return subprocess.run(command, input="".join(lines), env=environment, capture_output=True, text=True, timeout=300)


def overflowing_items():
    return misleading_items("bracket-overflows", BRACKET_MIN, cuda_sample_positions(BRACKET_MIN), torch.bfloat16)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_clean_on_every_path(standin, tmp_path, sanitizer):
    cases = [(make_items("random", n, dtype), 0.05) for dtype in DTYPES for n in (1, 1031, ONE_BLOCK_MAX + 3)]
    cases += [(make_items(kind, ONE_BLOCK_MAX + 3), 0.5) for kind in ("nan", "infinite", "subnormal")]
    cases += [(make_items("ascending", BRACKET_MIN + 3), 0.5), (overflowing_items(), 0.5)]
    if sanitizer == "address":
        cases += [(make_items("descending", BRACKET_MIN + 3, dtype), 0.05) for dtype in (torch.float16, torch.float64)]
        cases += [(make_items(kind, BRACKET_MIN), 1e-6) for kind in ("nan", "saturated", "random")]
    result = run(sanitizer, tmp_path, cases)
    assert (result.returncode, result.stderr) == (0, "")
    for (items, alpha), line in zip(cases, result.stdout.splitlines(), strict=True):
        value, *cut = map(float.fromhex, line.split())
        selected = torch.tensor(value, dtype=value_dtype(items)), torch.tensor(cut, dtype=torch.float64)
        Sorted(items).check(selected, Tail(alpha, None, exact=False, mean=True))


def test_a_workspace_one_item_short_is_caught(standin, tmp_path):
    result = run("address", tmp_path, [(overflowing_items(), 0.5)], shortfall=2)
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_removed_barrier_or_fence_is_caught(tmp_path, barrier):
    length = {"bracket.cuh": BRACKET_MIN, "turns.cuh": ONE_BLOCK_MAX + 1}.get(barrier.split(":")[0], 5000)
    result = run("thread", tmp_path, [(make_items("random", length), 0.5)], STANDIN_REMOVE_BARRIER=barrier)
    assert re.search("ThreadSanitizer: data race|CUDA stand-in: a race between blocks", result.stderr)


@pytest.mark.parametrize("length", [ONE_BLOCK_MAX + 1, BRACKET_MIN])
@pytest.mark.parametrize("miscount, complaint", [("1", "a race between blocks"), ("-1", "may never start")])
def test_a_wait_for_one_block_too_few_or_too_many_is_caught(tmp_path, length, miscount, complaint):
    result = run("address", tmp_path, [(make_items("random", length), 0.5)], STANDIN_MISCOUNT=miscount)
    assert complaint in result.stderr
