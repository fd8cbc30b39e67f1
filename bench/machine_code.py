"""What the fused pass costs in sm_90 machine code. It needs Triton but no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

import fusedloss
from fusedloss.catalog import FAMILIES

from . import offline

# An H100 issues about 10 instructions for each byte it moves, so 8 leave the pass bound by memory.
BUDGET = {torch.float32: 96, torch.bfloat16: 48, torch.float16: 48}

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)(.*?);", re.MULTILINE)


class Cost(NamedTuple):
    """Of the kernel's main loop. The first two are per element."""

    instructions: float
    special_functions: float
    registers: int
    spilled_bytes: int
    load_bits: tuple[int, ...]
    store_bits: tuple[int, ...]
    # Integer division has no instruction of its own. It starts from a reciprocal that is rounded up.
    divisions: int


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _bits(opcode: str) -> int:
    width = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
    return int(width[1]) if width else 32


def _main_loop(listing: str) -> list[str]:
    """The opcodes of the innermost loop with the widest loads, or of the whole kernel if no loop loads."""
    code = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]
    jumps = [(int(rest.split("0x")[-1], 16), end) for end, opcode, rest in code if opcode.startswith("BRA")]
    loops = [[op for address, op, _ in code if start <= address <= end] for start, end in jumps if start < end]
    loops = [loop for loop in loops if any(op.startswith("LDG") for op in loop)] or [[op for _, op, _ in code]]
    return max(loops, key=lambda loop: (max(_bits(op) for op in loop if op.startswith("LDG")), -len(loop)))


def cost(launch: offline.Launch) -> Cost:
    cubin = offline.compile_launch(launch).asm["cubin"]
    loop = _main_loop(_dump(cubin, "-sass"))
    usage = dict(re.findall(r"([A-Z]+):(\d+)", _dump(cubin, "-res-usage")))
    spec = launch.arguments[-1]
    elements = torch.Size(spec.tiling.block).numel() / spec.threads
    return Cost(
        len(loop) / elements,
        sum(op.startswith("MUFU") for op in loop) / elements,
        int(usage["REG"]),
        int(usage["STACK"]) + int(usage["LOCAL"]),
        tuple(sorted({_bits(op) for op in loop if op.startswith("LDG")})),
        tuple(sorted({_bits(op) for op in loop if op.startswith("STG")})),
        sum(op.startswith("I2F") and ".RP" in op for op in loop),
    )


def main_launch(loss: Callable[..., Tensor], y_pred: Tensor, target: Tensor, **options: object) -> offline.Launch:
    """The launch in which the forward of a loss reads its inputs."""
    launches = offline.launches_of(lambda: loss(y_pred.requires_grad_(), target, **options))
    return [launch for launch in launches if launch.kernel.name == "sweep_kernel"][-1]


def dense_cost(name: str, dtype: torch.dtype) -> Cost:
    """For the mean and gradient of a family, or of "adaptive", over a dense vector of odd length."""
    module: Any = fusedloss.AdaptiveRobustLoss if name == "adaptive" else FAMILIES[name].module
    y_pred, target = torch.zeros(2, 2**16 + 16, dtype=dtype)[:, : 2**16 + 1]
    return cost(main_launch(module(backend="triton"), y_pred, target))


def report() -> str:
    lines = [
        f"Triton {triton.__version__}, sm_90. The main loop of a mean with its gradient, for a vector of odd length.",
        "",
        "| Family | dtype | Instructions per element | Budget | Special functions per element | Registers | Spills "
        "| Load bits | Store bits |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name in (*FAMILIES, "adaptive"):
        for dtype, budget in BUDGET.items():
            found = dense_cost(name, dtype)
            lines.append(
                f"| {name} | {str(dtype).removeprefix('torch.')} | {found.instructions:.1f} "
                f"| {'none' if name == 'adaptive' else budget} | {found.special_functions:.1f} | {found.registers} "
                f"| {found.spilled_bytes} | {min(found.load_bits)} | {min(found.store_bits)} |"
            )
    return "\n".join(lines) + "\n"
