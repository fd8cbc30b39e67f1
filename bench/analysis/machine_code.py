"""What the fused pass costs in sm_90 machine code. It needs Triton but no GPU."""

import itertools
import math
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast
from unittest import mock

import torch
import triton
from torch import Tensor

import fusedloss
from fusedloss import dispatch
from fusedloss.catalog import FAMILIES
from fusedloss.families import GAUSSIAN_NLL
from fusedloss.features import plain
from fusedloss.kernels import geometry
from fusedloss.kernels import launch as launcher
from fusedloss.problem.inputs import Inputs

from ..suite import contests, textbook
from . import offline

# An H100 issues about 10 instructions for each byte it moves, so 8 leave the pass bound by memory.
BUDGET = {torch.float32: 96, torch.bfloat16: 48, torch.float16: 48}
# The adaptive loss finds two more gradients, and in half precision that is more than memory can hide.
ADAPTIVE_BUDGET = {torch.float32: 96, torch.bfloat16: 72, torch.float16: 72}
# Points, boxes and quantile forecasts, each with a family that suits it.
SHORT_ROWS = [("huber", (20_001, 3)), ("smooth_l1", (20_001, 4)), ("quantile", (301, 24, 9))]
# The textbook formulas that are also measured as a `CustomLoss`, which may take this many times the instructions.
CUSTOM, CUSTOM_BUDGET = ("huber", "cauchy", "tukey_biweight"), 1.5
# Shapes of vectors, and their axis. Those of more than 16 components are read in chunks.
VECTORS: list[tuple[tuple[int, ...], int]] = [((20_001, n), -1) for n in (2, 3, 9, 16, 768)]
VECTORS += [((4, n, 64, 96), 1) for n in (2, 3, 16, 64)]
EXTRAS = ("row mask", "row weights", "column parameters")

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)(.*?);", re.MULTILINE)
# HFMA2.MMA is missing because the compiler uses it to set a register.
_ARITHMETIC = re.compile(r"[FD](ADD|MUL|FMA|MNMX|SETP|SEL)|HADD2|F2F|MUFU")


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
    # Floating-point instructions that come before the last of the widest loads. A warp waits at the first of them, so
    # the loads behind it start one trip to memory late.
    early_arithmetic: int
    # The share of a tile's lanes that hold an element, where that is asked for.
    filled: float = 1.0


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
    spec = cast(launcher.Spec, launch.arguments[-1])
    components = 1 if spec.vectors is None else spec.vectors.length or spec.vectors.chunk
    elements = math.prod(spec.tilings[0].shape) * components / spec.threads
    loads = {i: _bits(op) for i, op in enumerate(loop) if op.startswith("LDG")}
    last_load = max(loads, key=lambda i: (loads[i], i))
    return Cost(
        len(loop) / elements,
        sum(op.startswith("MUFU") for op in loop) / elements,
        int(usage["REG"]),
        int(usage["STACK"]) + int(usage["LOCAL"]),
        tuple(sorted(set(loads.values()))),
        tuple(sorted({_bits(op) for op in loop if op.startswith("STG")})),
        sum(op.startswith("I2F") and ".RP" in op for op in loop),
        sum(bool(_ARITHMETIC.match(op)) for op in loop[:last_load]),
    )


def main_launch(loss: Callable[..., Tensor], y_pred: Tensor, target: Tensor, **options: object) -> offline.Launch:
    """The launch in which the forward of a loss reads its inputs."""
    launches = offline.launches_of(lambda: loss(y_pred.requires_grad_(), target, **options))
    return [launch for launch in launches if launch.kernel.name == "sweep_kernel"][-1]


def budget(name: str, dtype: torch.dtype) -> int:
    return (ADAPTIVE_BUDGET if name == "adaptive" else BUDGET)[dtype]


_MODULES: dict[str, Callable[..., Callable[..., Tensor]]] = {name: entry.module for name, entry in FAMILIES.items()}
_MODULES["adaptive"] = fusedloss.AdaptiveRobustLoss
for _name in CUSTOM:
    _MODULES[f"custom_{_name}"] = partial(fusedloss.CustomLoss, textbook.RHO[_name], **contests.parameters(_name))  # type: ignore[arg-type]


def dense_cost(name: str, dtype: torch.dtype) -> Cost:
    """For the mean and gradient of one of `_MODULES`, over a dense vector of odd length."""
    y_pred, target = torch.zeros(2, 2**16 + 16, dtype=dtype)[:, : 2**16 + 1]
    return cost(main_launch(_MODULES[name](backend="triton"), y_pred, target))


def short_rows_cost(name: str, dtype: torch.dtype, shape: tuple[int, ...], extra: str) -> Cost:
    """The same for dense short rows, with one of EXTRAS."""
    rows, columns = torch.ones(shape[:-1]), torch.full((1,) * (len(shape) - 1) + shape[-1:], 0.5)
    parameters = FAMILIES[name].module.family.parameters if extra == "column parameters" else ()
    loss = _MODULES[name](**{parameter.name: columns for parameter in parameters}, backend="triton")
    options = {"row mask": {"mask": rows > 0}, "row weights": {"weights": rows}}.get(extra, {})
    with mock.patch.object(geometry, "grid", side_effect=geometry.grid) as spy:
        dispatch.forget()
        found = cost(main_launch(loss, torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype), **options))
    sizes, regions, _ = spy.call_args.args
    return found._replace(filled=geometry.filled(sizes, regions))


def norm_cost(shape: tuple[int, ...], axis: int, dtype: torch.dtype) -> Cost:
    """For Huber's loss of masked vectors, per component. Of long vectors' two loops, this is the shorter."""
    y_pred, target = torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)
    loss = fusedloss.NormLoss(fusedloss.WeightedHuberLoss(), axis, backend="triton")
    return cost(main_launch(loss, y_pred, target, mask=target.select(axis, 0) == 0))


def samples_cost(dtype: torch.dtype) -> Cost:
    """For a mean of Huber's loss with a weight for each image, and with `return_samples`."""
    y_pred, target = torch.zeros(2, 8, 4, 64, 64, dtype=dtype)
    loss = fusedloss.WeightedHuberLoss(normalize="numel", backend="triton")
    return cost(main_launch(loss, y_pred, target, weights=torch.ones(8), return_samples=True))


def gaussian_cost(dtype: torch.dtype) -> Cost:
    """For the likelihood's mean with both gradients. The drop-in takes no backend, so this is its inner call."""

    def loss(y_pred: Tensor, target: Tensor) -> Tensor:
        inputs = Inputs(y_pred, target, parameters=(torch.ones_like(target, requires_grad=True), 1e-6, 0.0))
        return plain.loss(GAUSSIAN_NLL, inputs, "mean", None, "triton")

    return cost(main_launch(loss, *torch.zeros(2, 2**16, dtype=dtype)))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def report() -> str:
    lines = [
        f"Triton {triton.__version__}, sm_90. The main loop of a mean with its gradient. Instructions and special "
        "functions are per element.",
        "",
        "## A dense vector of odd length",
        "",
        "| Family | dtype | Instructions | Budget | Special functions | Registers | Spills | Load bits | Store bits "
        "| Arithmetic before the last load |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, dtype in itertools.product((*FAMILIES, "adaptive"), BUDGET):
        found = dense_cost(name, dtype)
        lines.append(
            f"| {name} | {_dtype_name(dtype)} | {found.instructions:.1f} | {budget(name, dtype)} "
            f"| {found.special_functions:.1f} | {found.registers} | {found.spilled_bytes} | {min(found.load_bits)} "
            f"| {min(found.store_bits)} | {found.early_arithmetic} |"
        )
    lines += [
        "",
        "## `CustomLoss` of the textbook formula",
        "",
        "| Family | dtype | Instructions | Times the built-in kernel's | Registers | Spills |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, dtype in itertools.product(CUSTOM, BUDGET):
        found = dense_cost(f"custom_{name}", dtype)
        lines.append(
            f"| {name} | {_dtype_name(dtype)} | {found.instructions:.1f} "
            f"| {found.instructions / dense_cost(name, dtype).instructions:.2f} | {found.registers} "
            f"| {found.spilled_bytes} |"
        )
    lines += [
        "",
        "## Short rows",
        "",
        "A row's mask or weight is read singly, and the inputs by the widest load.",
        "",
        "| Family | Shape | With | dtype | Instructions | Registers | Spills | Load bits | Store bits | Lanes in use |",
        "|---|---|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    rows = [*SHORT_ROWS, ("barron", (20_001, 3))]
    for (name, shape), extra, dtype in itertools.product(rows, EXTRAS, (torch.float32, torch.bfloat16)):
        found = short_rows_cost(name, dtype, shape, extra)
        lines.append(
            f"| {name} | {list(shape)} | {extra} | {_dtype_name(dtype)} | {found.instructions:.1f} | {found.registers} "
            f"| {found.spilled_bytes} | {', '.join(map(str, found.load_bits))} | {min(found.store_bits)} "
            f"| {found.filled:.0%} |"
        )
    lines += [
        "",
        "## Norms, samples and the Gaussian likelihood",
        "",
        "A norm's instructions are per component. Beyond 16 components they are those of the shorter of two loops.",
        "",
        "| Call | dtype | Instructions | Registers | Spills | Load bits | Store bits |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    calls = {f"`NormLoss` of {list(shape)}, axis {axis}": partial(norm_cost, shape, axis) for shape, axis in VECTORS}
    calls |= {"`return_samples`": partial(samples_cost), "`GaussianNLLLoss`": partial(gaussian_cost)}
    for (call, find), dtype in itertools.product(calls.items(), (torch.float32, torch.bfloat16)):
        found = find(dtype)
        lines.append(
            f"| {call} | {_dtype_name(dtype)} | {found.instructions:.1f} | {found.registers} | {found.spilled_bytes} "
            f"| {', '.join(map(str, found.load_bits))} | {min(found.store_bits)} |"
        )
    return "\n".join(lines) + "\n"
