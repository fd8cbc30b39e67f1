"""A family from a user's ρ.

signature    which of its arguments are parameters
trace        runs it and its backward under `recorder`, with `spellings` and `tensor_math`, and gives a `graph.Program`
simplify     shortens that program's slopes
source       writes the program as a torch and a Triton formula, from the table in `operators`
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...core.arithmetic import Arithmetic
from ...core.types import Operand
from ..family import Family, Parameter
from . import signature, source, trace
from .graph import Program, needed_for


class Definition(NamedTuple):
    """All that is kept of the user's function. Unlike a lambda, it can be pickled."""

    name: str
    parameters: tuple[str, ...]
    single: Program
    double: Program


@dataclass(frozen=True, eq=False)
class CustomFamily(Family):
    definition: Definition = field(kw_only=True, repr=False)

    @property
    def name(self) -> str:
        return f"CustomLoss({self.definition.name})"

    def screen(self, r: Tensor, values: Sequence[Operand], ops: Arithmetic) -> tuple[Tensor, tuple[Operand, ...]]:
        """A NaN parameter makes the residual NaN, as in the kernels. It stays NaN, since ρ may ignore the residual."""
        for value in values:
            if isinstance(value, Tensor) and not ops.known_never(value.isnan()):
                r = torch.where(value.isnan(), math.nan, r)
        return r, tuple(values)

    def __reduce__(self) -> tuple[Callable[[Definition], Family], tuple[Definition]]:
        return _family, (self.definition,)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def _any_number(info: torch.finfo) -> tuple[float, float]:
    return -math.inf, math.inf


def _foreign(program: Program) -> tuple[str, ...]:
    """The operators that only torch can run: those that the user wrote, or else those in their derivatives."""
    written = [program.steps[node] for node in needed_for(program.steps, program.results[:1])]
    found = [step for step in written if step.is_foreign] or [step for step in program.steps if step.is_foreign]
    return tuple(dict.fromkeys(step.operator for step in found))


def _family(definition: Definition) -> CustomFamily:
    _, names, single, double = definition
    return CustomFamily(
        source.torch_formula(single, double),
        lambda kernels: kernels.from_source(source.triton_source(single, double)),
        tuple(Parameter(name, "a number", _any_number) for name in names),
        finite_at_zero=False,
        unsupported=_foreign(single) or _foreign(double),
        definition=definition,
    )


def family_of(rho: Callable[..., Tensor], given: Mapping[str, object]) -> tuple[CustomFamily, dict[str, object]]:
    """The family, and the values of its parameters: those that are given, or else the function's defaults."""
    values, by_position = signature.parameters(rho, given)
    return _family(Definition(signature.name(rho), tuple(values), *trace.programs(by_position, len(values)))), values
