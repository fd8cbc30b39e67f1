"""A formula as a list of steps, each of which applies one operator to the results of earlier ones."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from .operators import OPERATORS

# A step's place in the list.
Node: TypeAlias = int
# The first step reads the residual, and the next ones read the parameters.
RESIDUAL: Node = 0


class Step(NamedTuple):
    # One of `OPERATORS`, "input", "constant", or the name of an ATen operator that only torch can run.
    operator: str
    operands: tuple[Node, ...] = ()
    # An input's name, a constant's digits, or the line of torch that calls such a foreign operator.
    text: str = ""

    @property
    def is_foreign(self) -> bool:
        return self.operator not in (*OPERATORS, "input", "constant")


class Program(NamedTuple):
    """A finished graph. It is plain data, so it can be compared and pickled."""

    steps: tuple[Step, ...]
    # ρ, ψ and then ∂ρ/∂parameter for each parameter.
    results: tuple[Node, ...]


def needed_for(steps: Sequence[Step], results: Iterable[Node]) -> list[Node]:
    """The results and all that they depend on, in order."""
    needed = set(results)
    for node in reversed(range(len(steps))):
        if node in needed:
            needed.update(steps[node].operands)
    return sorted(needed)


def varying(steps: Sequence[Step]) -> set[Node]:
    """The nodes that depend on the residual."""
    found = {RESIDUAL}
    for node, step in enumerate(steps):
        if found.intersection(step.operands):
            found.add(node)
    return found


class Graph:
    """A growing list of steps, in which none occurs twice."""

    def __init__(self, inputs: Sequence[str], double: bool) -> None:
        self.double = double
        self.steps: list[Step] = []
        self._nodes: dict[Step, Node] = {}
        # The nodes that can have a derivative other than 0.
        self.sloped: set[Node] = set()
        self.inputs = [self.add(Step("input", text=name)) for name in inputs]

    def add(self, step: Step) -> Node:
        if step not in self._nodes:
            node = self._nodes[step] = len(self.steps)
            self.steps.append(step)
            is_flat = step.operator in ("sign", "detach") or self.is_condition(node)
            if step.operator == "input" or (self.sloped.intersection(step.operands) and not is_flat):
                self.sloped.add(node)
        return self._nodes[step]

    def constant(self, value: float) -> Node:
        return self.add(Step("constant", text=repr(float(value) if self.double else ctypes.c_float(value).value)))

    def value(self, node: Node) -> float | None:
        """That of a constant."""
        step = self.steps[node]
        return float(step.text) if step.operator == "constant" else None

    def is_condition(self, node: Node) -> bool:
        operator = OPERATORS.get(self.steps[node].operator)
        return operator is not None and operator.is_condition

    def as_condition(self, node: Node) -> Node:
        return node if self.is_condition(node) else self.apply("ne", node, self.constant(0))

    def as_number(self, node: Node) -> Node:
        return self.apply("number", node) if self.is_condition(node) else node

    def apply(self, name: str, *operands: Node) -> Node:
        """One of `OPERATORS`. Numbers and conditions are converted into each other as it needs them."""
        conditions = OPERATORS[name].conditions
        operands = (*map(self.as_condition, operands[:conditions]), *map(self.as_number, operands[conditions:]))
        return self.add(Step(name, tuple(sorted(operands)) if name in ("add", "mul") else operands))

    def power(self, base: Node, exponent: Node) -> Node:
        """Roots and small whole powers cost far less than `pow`."""
        n = self.value(exponent)
        if n in (0.5, -0.5):
            return self.apply("sqrt" if n == 0.5 else "rsqrt", base)
        if n is None or not (n.is_integer() and abs(n) <= 16):
            return self.apply("pow", base, exponent)
        if n < 0:
            return self.apply("div", self.constant(1), self.power(base, self.constant(-n)))
        if n < 2:
            return self.as_number(base) if n else self.constant(1)
        root = self.power(base, self.constant(n // 2))
        square = self.apply("mul", root, root)
        return self.apply("mul", square, base) if n % 2 else square

    def program(self, results: Sequence[Node]) -> Program:
        """The inputs, and the steps that lead from them to the results."""
        places = {node: place for place, node in enumerate(needed_for(self.steps, (*self.inputs, *results)))}
        kept = (self.steps[node] for node in places)
        steps = tuple(step._replace(operands=tuple(places[x] for x in step.operands)) for step in kept)
        return Program(steps, tuple(places[node] for node in results))
