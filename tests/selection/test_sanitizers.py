"""The CUDA source under the sanitizers and the stand-in's check between blocks, and proof that they would speak up."""

import itertools
import os
import re
import subprocess

import pytest
import torch

from fusedloss.selection import Median, Trim, cuda
from fusedloss.selection.cut import value_dtype

from .data import (
    BOTH_ENDS,
    BRACKET_MIN,
    DTYPES,
    ONE_BLOCK_MAX,
    SHORT_MAX,
    VERY_LONG_MIN,
    WORST_5_PERCENT,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    cuda_sample_positions,
    misleading_items,
)
from .emulation import CSRC, build

pytestmark = pytest.mark.slow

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
LONG = ONE_BLOCK_MAX + 3


def run(sanitizer, folder, cases, shortfall=0, **environment):
    """Run ``(batch, window)`` cases in one process, every other one misaligned."""
    lines = []
    for number, ((items, count, _), window) in enumerate(cases):
        path = folder / f"items{number}"
        path.write_bytes(b"".join(x.view(torch.uint8).numpy().tobytes() for x in (items, count) if x is not None))
        layout = cuda.FORMATS[items.dtype], items.element_size(), *items.shape, number % 2, int(count is not None)
        in_c = cuda.to_c(window)
        lines.append(" ".join(map(str, [*layout, in_c.kind, in_c.upper.value, in_c.lower.value, shortfall, path])))
    command = [build(sanitizer)]
    environment = os.environ | OPTIONS | environment
    return subprocess.run(command, input="\n".join(lines), env=environment, capture_output=True, text=True, timeout=300)


def assert_clean(sanitizer, folder, cases):
    result = run(sanitizer, folder, cases)
    assert (result.returncode, result.stderr) == (0, "")
    lines = [list(map(float.fromhex, line.split())) for line in result.stdout.splitlines()]
    printed = torch.tensor(lines, dtype=torch.float64).split([len(batch[0]) for batch, _ in cases])
    for ((items, _, by_sort), window), rows in zip(cases, printed, strict=True):
        check_rows((rows[:, 0].to(value_dtype(items)), rows[:, 1:]), by_sort, window)


def overflowing(rows, length):
    row = misleading_items("bracket-overflows", length, cuda_sample_positions(length, rows), torch.bfloat16)
    return row.repeat(rows, 1), None, [Sorted(row)] * rows


def random(rows, length):
    return batch_of(["random"] * rows, length)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_one_row_is_clean_on_every_path(standin, tmp_path, sanitizer):
    cases = [(batch_of(["random"], n, dtype), WORST_5_PERCENT) for dtype in DTYPES for n in (1, 1031, LONG)]
    cases += [(batch_of([kind], LONG), WORST_HALF) for kind in ("nan", "infinite", "subnormal")]
    cases += [(batch_of(["ascending"], BRACKET_MIN + 3), WORST_HALF), (overflowing(1, BRACKET_MIN), WORST_HALF)]
    if sanitizer == "address":
        long_rows = [batch_of(["descending"], BRACKET_MIN + 3, dtype) for dtype in (torch.float16, torch.float64)]
        cases += [(batch, WORST_5_PERCENT) for batch in long_rows]
        tiny_tail = WORST_HALF._replace(alpha=1e-6)
        cases += [(batch_of([kind], BRACKET_MIN), tiny_tail) for kind in ("nan", "saturated", "random")]
    assert_clean(sanitizer, tmp_path, cases)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_batch_is_clean_on_every_path(standin, tmp_path, sanitizer):
    kinds, masks = ["random", "infinite", "nan", "saturated", "huge"], (0.7, 0, 1, 0.003, 1)
    windows = itertools.cycle([BOTH_ENDS, Median(), WORST_HALF, Trim(0.1), Trim(0.0)])
    # The formats differ in their sizes, and hardly in their barriers.
    dtypes = DTYPES if sanitizer == "address" else [torch.float32]
    lengths = (3, 100, SHORT_MAX, SHORT_MAX + 1, LONG)
    cases = [(batch_of(kinds, n, dtype, masks), next(windows)) for n in lengths for dtype in dtypes]
    cases += [(batch_of(kinds[:2], VERY_LONG_MIN + 3, torch.float32, masks), BOTH_ENDS)]
    cases += [(random(1, LONG), BOTH_ENDS), (overflowing(2, LONG), Median())]
    assert_clean(sanitizer, tmp_path, cases)


@pytest.mark.parametrize("rows, length", [(1, BRACKET_MIN), (2, LONG)])
def test_a_workspace_one_item_short_is_caught(standin, tmp_path, rows, length):
    result = run("address", tmp_path, [(overflowing(rows, length), WORST_HALF)], shortfall=2)
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_removed_barrier_or_fence_is_caught(tmp_path, barrier):
    long_rows = {"pivots.cuh": (2, LONG), "partition.cuh": (2, 4 * LONG)}
    others = {"short_rows.cuh": (1, 100), "turns.cuh": (1, LONG), "many_blocks.cuh": (1, LONG)}
    shape = (long_rows | others).get(barrier.split(":")[0], (1, 5000))
    result = run("thread", tmp_path, [(random(*shape), BOTH_ENDS)], STANDIN_REMOVE_BARRIER=barrier)
    assert re.search("ThreadSanitizer: data race|CUDA stand-in: a race between blocks", result.stderr)


@pytest.mark.parametrize("rows, length", [(1, LONG), (2, VERY_LONG_MIN)])
@pytest.mark.parametrize("miscount, complaint", [("1", "a race between blocks"), ("-1", "may never start")])
def test_a_wait_for_one_block_too_few_or_too_many_is_caught(tmp_path, rows, length, miscount, complaint):
    result = run("address", tmp_path, [(random(rows, length), WORST_HALF)], STANDIN_MISCOUNT=miscount)
    assert complaint in result.stderr
