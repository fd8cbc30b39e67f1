"""Shorten the slopes that autograd gives to about what one would write by hand. ρ itself is left as it was written.

Autograd sends a gradient of 0 down the branch that `where` did not take, multiplies it by that branch's slope, and adds
the two branches up. Here the choice is moved past those products, so that it picks one finished slope. That changes a
result only where autograd's is the NaN of 0 · ∞ or 0 · NaN.
"""

import functools

from .graph import RESIDUAL, Graph, Node, Step, needed_for
from .operators import COMPARISONS

# Constant factors up to this size, and down to its reciprocal, are gathered. Moving others could cause an overflow.
_MODERATE = 16


def shorten(graph: Graph, rho: Node, slope: Node) -> Node:
    """A cheaper form of `slope`. At a NaN residual it is still NaN if autograd's is."""
    poisoned = _is_nan_at_nan(graph, slope)
    shorter = {node: node for node in needed_for(graph.steps, [rho])}
    algebra = _Algebra(graph, set(shorter), poisoned)
    for node in needed_for(graph.steps, [slope]):
        if node not in shorter:
            step = graph.steps[node]
            shorter[node] = algebra.rewrite(step._replace(operands=tuple(shorter[x] for x in step.operands)))
    if poisoned and not _is_nan_at_nan(graph, shorter[slope]):
        return graph.apply("where", graph.apply("ne", RESIDUAL, RESIDUAL), RESIDUAL, shorter[slope])
    return shorter[slope]


def _is_nan_at_nan(graph: Graph, result: Node) -> bool:
    """Whether a NaN residual makes `result` NaN, whatever the parameters."""
    nans, truths = {RESIDUAL}, dict[Node, bool]()
    for node in needed_for(graph.steps, [result]):
        operator, operands, _ = graph.steps[node]
        known = [truths.get(x) for x in operands]
        if operator == "where":
            branches = operands[1:] if known[0] is None else [operands[1 if known[0] else 2]]
            if nans.issuperset(branches):
                nans.add(node)
        elif operator == "logical_not" and known[0] is not None:
            truths[node] = not known[0]
        elif operator in ("logical_and", "logical_or"):
            decisive = operator == "logical_or"
            if decisive in known or None not in known:
                truths[node] = decisive if decisive in known else not decisive
        elif nans.intersection(operands):
            if operator in COMPARISONS:
                truths[node] = operator == "ne"
            elif operator != "sign":
                nans.add(node)
    return result in nans


class _Algebra:
    """Products, quotients and sums that simplify themselves as they are added to a graph."""

    def __init__(self, graph: Graph, of_rho: set[Node], poisoned: bool) -> None:
        """The nodes `of_rho` are computed anyway. The result is `poisoned` if it is to be NaN at a NaN residual."""
        self.graph, self.of_rho, self.poisoned = graph, of_rho, poisoned
        self.zero, self.one = graph.constant(0), graph.constant(1)
        # Branches share their parts, so without these caches the recursions would take exponential time.
        self.product, self.sum = functools.cache(self._product), functools.cache(self._sum)
        self.quotient, self.is_gated = functools.cache(self._quotient), functools.cache(self._is_gated)

    def rewrite(self, step: Step) -> Node:
        match step.operator, step.operands:
            case "mul", (a, b):
                return self.product(a, b)
            case "div", (a, b):
                return self.quotient(a, b)
            case "add", (a, b):
                return self.sum(a, b)
            case "neg", (a,):
                return self.product(a, self.graph.constant(-1))
            case "where", (condition, a, b):
                return self.choice(condition, a, b)
        return self.graph.add(step)

    def choice(self, condition: Node, a: Node, b: Node) -> Node:
        return a if a == b else self.graph.apply("where", condition, a, b)

    def _is_gated(self, node: Node) -> bool:
        """Whether it is a choice, or a choice of choices, that has 0 as a branch."""
        operator, operands, _ = self.graph.steps[node]
        return operator == "where" and any(x == self.zero or self.is_gated(x) for x in operands[1:])

    def _factors(self, node: Node) -> tuple[float, Node]:
        """A moderate constant, and what it multiplies."""
        operator, operands, _ = self.graph.steps[node]
        for factor, rest in (operands, operands[::-1]) if operator == "mul" else [(node, self.one)]:
            value = self.graph.value(factor)
            if value is not None and 1 / _MODERATE <= abs(value) <= _MODERATE:
                return value, rest
        return 1.0, node

    def _scaled(self, factor: float, node: Node) -> Node:
        if node == self.one or factor == 0:
            return self.graph.constant(factor)
        return node if factor == 1 else self.graph.apply("mul", self.graph.constant(factor), node)

    def _product(self, a: Node, b: Node) -> Node:
        if self.zero in (a, b):
            return self.zero
        for gated, other in (a, b), (b, a):
            if self.is_gated(gated):
                condition, *branches = self.graph.steps[gated].operands
                return self.choice(condition, *(self.product(x, other) for x in branches))
        (first, a), (second, b) = self._factors(a), self._factors(b)
        if self.one in (a, b):
            return self._scaled(first * second, b if a == self.one else a)
        for one, other in (a, b), (b, a):
            operator, operands, _ = self.graph.steps[one]
            if self.poisoned and (operator, operands) == ("sign", (RESIDUAL,)):
                return self._scaled(first * second, self.graph.apply("times_sign", other, RESIDUAL))
            if operator == "div" and operands[0] == self.one and one not in self.of_rho:
                return self._scaled(first * second, self.graph.apply("div", other, operands[1]))
        return self._scaled(first * second, self.graph.apply("mul", a, b))

    def _quotient(self, a: Node, b: Node) -> Node:
        if a == self.zero:
            return a
        if self.is_gated(a):
            condition, *branches = self.graph.steps[a].operands
            return self.choice(condition, *(self.quotient(x, b) for x in branches))
        divisor, rest = self._factors(b)
        if rest == self.one:
            return self.product(a, self.graph.constant(1 / divisor))
        factor, rest = self._factors(a)
        if factor != 1 and rest != self.one and RESIDUAL not in needed_for(self.graph.steps, [b]):
            # The divisor is mostly one number, so there the constant costs nothing.
            return self.graph.apply("div", rest, self._scaled(1 / factor, b))
        return self.graph.apply("div", a, b)

    def _sum(self, a: Node, b: Node) -> Node:
        if self.zero in (a, b):
            return b if a == self.zero else a
        left, right = self.graph.steps[a], self.graph.steps[b]
        if left.operator == right.operator == "where" and left.operands[0] == right.operands[0]:
            return self.choice(left.operands[0], *map(self.sum, left.operands[1:], right.operands[1:]))
        (first, x), (second, y) = self._factors(a), self._factors(b)
        if x == y:
            return self._scaled(first + second, x)
        for (operator, operands, _), other in (left, b), (right, a):
            if operator == "where" and self.zero in operands[1:] and not self.is_gated(other):
                return self.choice(operands[0], *(self.sum(x, other) for x in operands[1:]))
            for like, rest in (operands, operands[::-1]) if operator == "add" else ():
                if self._factors(like)[1] == self._factors(other)[1]:
                    return self.sum(rest, self.sum(like, other))
        return self.graph.apply("add", a, b)
