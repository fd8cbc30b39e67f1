"""Write programs out as a family's two formulas.

The torch formula is source code too, because `torch.compile` can trace that with its constants as they are. No text of
the user's goes into either: the names are made up here.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch

from ...core.arithmetic import as_tensor, sign
from ..family import Curve
from .graph import RESIDUAL, Node, Program, needed_for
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


def _by_dtype(header: str, test: str, single: list[str], double: list[str]) -> str:
    body = single if single == double else [f"if {test}:", *_indented(double), "else:", *_indented(single)]
    return "\n".join([header, *_indented(body), ""])


def _torch_lines(program: Program, nodes: Sequence[Node], kept: Iterable[Node]) -> list[str]:
    """Compute `nodes`, and free each one after its last use unless it is `kept`. A block then stays in the cache."""
    last_use = {x: node for node in nodes for x in program.steps[node].operands}
    temporary = set(nodes).difference(kept)
    lines = []
    for node in nodes:
        operator, operands, text = program.steps[node]
        if operator == "input":
            lines += [] if node == RESIDUAL else [f"{text} = as_tensor(r, {text})"]
            continue
        if operator == "constant":
            text = f"as_tensor(r, {text if math.isfinite(float(text)) else f'float({text!r})'})"
        lines.append(_assignment(program, node, text or OPERATORS[operator].torch))
        done = {x for x in operands if x in temporary and last_use[x] == node and program.steps[x].operands}
        lines += [f"del {_name(program, x)}" for x in sorted(done)]
    return lines


def _torch_body(program: Program) -> list[str]:
    """What ρ shares with a slope is computed at once, and the rest of each result when it is asked for."""
    needs = [needed_for(program.steps, [result]) for result in program.results]
    inputs = [node for node, step in enumerate(program.steps) if step.operator == "input"]
    shared = sorted({*inputs, *(node for need in needs[1:] for node in need if node in needs[0])})
    own = [[node for node in need if node not in shared] for need in needs]
    used = [*program.results, *(x for nodes in own for node in nodes for x in program.steps[node].operands)]
    lines = _torch_lines(program, shared, used)
    for i, result in enumerate(program.results):
        value = _name(program, result)
        if RESIDUAL not in needs[i]:
            value += " + torch.zeros_like(r)"
        if any(step.is_foreign for step in program.steps):
            value = f"({value}).to(r.dtype)"
        lines += [f"def result{i}():", *_indented([*_torch_lines(program, own[i], [result]), f"return {value}"])]
    return [*lines, "return " + ", ".join(f"result{i}" for i in range(len(program.results)))]


@functools.lru_cache(maxsize=256)
def torch_formula(single: Program, double: Program) -> Callable[..., Curve]:
    # Each dtype has its own function, since closures in two branches of one would share their variables.
    header = f"def formula({_inputs(single)}, ops):"
    formulas = []
    for program in single, double:
        names: dict[str, object] = {"torch": torch, "as_tensor": as_tensor, "sign": sign}
        exec("\n".join([header, *_indented(_torch_body(program))]), names)
        formulas.append(cast(Callable[..., Curve], names["formula"]))
    for_single, for_double = formulas

    def custom(r: torch.Tensor, *others: object) -> Curve:
        return (for_double if r.dtype == torch.float64 else for_single)(r, *others)

    return custom


def _triton_body(program: Program) -> list[str]:
    lines, varying = [], {RESIDUAL}
    for node, (operator, operands, text) in enumerate(program.steps):
        if varying.intersection(operands):
            varying.add(node)
            operator = "div_steady" if operator == "div" and operands[1] not in varying else operator
        if operator == "constant":
            digits = {"inf": "INF", "-inf": "-INF", "nan": "INF - INF"}.get(text, text)
            lines.append(_assignment(program, node, f"tl.full((), {digits}, r.dtype)"))
        elif operator != "input":
            lines.append(_assignment(program, node, OPERATORS[operator].triton))
    return [*lines, "return " + ", ".join(f"tl.broadcast({_name(program, x)}, r)[0]" for x in program.results)]


def triton_source(single: Program, double: Program) -> str:
    """A function that is named `formula`. It makes no use of `HALF`, since a user's formula may cancel."""
    header = f"def formula({_inputs(single)}, HALF: tl.constexpr):"
    return _by_dtype(header, "r.dtype == tl.float64", _triton_body(single), _triton_body(double))
