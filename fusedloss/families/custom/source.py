"""Write programs out as a family's two formulas.

The torch formula is source code too, because `torch.compile` can trace that with its constants as they are. No text of
the user's goes into either: the names are made up here.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from ...core.arithmetic import Arithmetic, as_tensor
from ...core.types import Operand
from ..family import Curve
from .graph import RESIDUAL, Node, Program, needed_for, varying
from .operators import OPERATORS


def _name(program: Program, node: Node) -> str:
    step = program.steps[node]
    return step.text if step.operator == "input" else f"x{node}"


def _inputs(program: Program) -> str:
    return ", ".join(step.text for step in program.steps if step.operator == "input")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _assignment(program: Program, node: Node, template: str) -> str:
    return f"{_name(program, node)} = {template.format(*(_name(program, x) for x in program.steps[node].operands))}"


def _torch_lines(program: Program, nodes: Sequence[Node], kept: Iterable[Node], in_block: bool) -> list[str]:
    """Compute `nodes`. Those that are not `kept` are freed after their last use, or in a block written over by it."""
    steps = program.steps
    last_use = {x: node for node in nodes for x in steps[node].operands}
    temporary = {x for x in nodes if steps[x].operands}.difference(kept)
    aliased = {x for node, step in enumerate(steps) if step.operator == "detach" for x in (node, *step.operands)}
    # Only what depends on the residual is sure to have the block's shape.
    writable = varying(steps) - aliased if in_block else set()
    lines = []
    for node in nodes:
        operator, operands, text = steps[node]
        done = sorted({x for x in operands if x in temporary and last_use[x] == node})
        if operator == "input":
            lines += [] if node == RESIDUAL else [f"{text} = as_tensor(r, {text})"]
        elif operator == "constant":
            digits = text if math.isfinite(float(text)) else f"float({text!r})"
            lines += [] if in_block else [_assignment(program, node, f"as_tensor(r, {digits})")]
        elif writable.intersection(done) and OPERATORS[operator].has_out:
            out = _name(program, min(writable.intersection(done)))
            lines.append(_assignment(program, node, OPERATORS[operator].torch.removesuffix(")") + f", out={out})"))
        else:
            lines.append(_assignment(program, node, text or OPERATORS[operator].torch))
        lines += [f"del {_name(program, x)}" for x in done]
    return lines


def _torch_body(program: Program, in_block: bool) -> list[str]:
    """What ρ shares with a slope is computed at once, and the rest of each result when it is asked for."""
    needs = [needed_for(program.steps, [result]) for result in program.results]
    inputs = [node for node, step in enumerate(program.steps) if step.operator == "input"]
    shared = sorted({*inputs, *(node for need in needs[1:] for node in need if node in needs[0])})
    own = [[node for node in need if node not in shared] for need in needs]
    used = [*program.results, *(x for nodes in own for node in nodes for x in program.steps[node].operands)]
    lines = _torch_lines(program, shared, used, in_block)
    for i, result in enumerate(program.results):
        value = _name(program, result)
        if RESIDUAL not in needs[i]:
            value += " + torch.zeros_like(r)"
        if any(step.is_foreign for step in program.steps):
            value = f"({value}).to(r.dtype)"
        body = [*_torch_lines(program, own[i], [result], in_block), f"return {value}"]
        lines += [f"def result{i}():", *_indented(body)]
    return [*lines, "return " + ", ".join(f"result{i}" for i in range(len(program.results)))]


def _defined(program: Program, block_dtype: torch.dtype | None = None) -> Callable[..., Curve]:
    """The reference's formula, or that of the CPU engine for one dtype, whose constants are made only once."""
    names: dict[str, object] = {"torch": torch, "as_tensor": as_tensor}
    for node, (operator, _, text) in enumerate(program.steps):
        if block_dtype is not None and operator == "constant":
            names[_name(program, node)] = torch.tensor(float(text), dtype=block_dtype, device="cpu")
    body = _torch_body(program, block_dtype is not None)
    exec("\n".join([f"def formula({_inputs(program)}, ops):", *_indented(body)]), names)
    return cast(Callable[..., Curve], names["formula"])


def _widened(formula: Callable[..., Curve]) -> Callable[..., Curve]:
    def widened(r: Tensor, *others: Operand | Arithmetic) -> Curve:
        curve = formula(r.double(), *[x.double() if isinstance(x, Tensor) else x for x in others])
        return tuple([lambda part=part: part().to(r.dtype) for part in curve])

    return widened


@functools.lru_cache(maxsize=256)
def torch_formula(single: Program, double: Program) -> Callable[..., Curve]:
    for_single, for_double = _defined(single), _defined(double)
    if any(step.operator == f"to({torch.float64})" for step in single.steps):
        # The user asks for float64's range or digits, which the constants of `single` have lost.
        for_single = _widened(for_double)

    @functools.cache
    def for_blocks(dtype: torch.dtype) -> Callable[..., Curve]:
        return _defined(double if dtype == torch.float64 else single, dtype)

    def custom(r: Tensor, *others: Operand | Arithmetic) -> Curve:
        if cast(Arithmetic, others[-1]).in_block:
            return for_blocks(r.dtype)(r, *others)
        return (for_double if r.dtype == torch.float64 else for_single)(r, *others)

    return custom


def _triton_body(program: Program) -> list[str]:
    lines, moving = [], varying(program.steps)
    for node, (operator, operands, text) in enumerate(program.steps):
        if operator == "div" and node in moving and operands[1] not in moving:
            operator = "div_steady"
        if operator == "constant":
            digits = {"inf": "INF", "-inf": "-INF", "nan": "INF - INF"}.get(text, text)
            lines.append(_assignment(program, node, f"tl.full((), {digits}, r.dtype)"))
        elif operator != "input":
            lines.append(_assignment(program, node, OPERATORS[operator].triton))
    return [*lines, "return " + ", ".join(f"tl.broadcast({_name(program, x)}, r)[0]" for x in program.results)]


def triton_source(single: Program, double: Program) -> str:
    """A function that is named `formula`. It makes no use of `HALF`, since a user's formula may cancel."""
    body = ["if r.dtype == tl.float64:", *_indented(_triton_body(double)), "else:", *_indented(_triton_body(single))]
    return "\n".join([f"def formula({_inputs(single)}, HALF: tl.constexpr):", *_indented(body), ""])
