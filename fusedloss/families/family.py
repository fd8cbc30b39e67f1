"""What a family of losses consists of: its formulas, its parameters, and perhaps an operator of torch's."""

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.checks import real
from ..core.types import Operand

# ρ, ψ and then ∂ρ/∂parameter for each parameter, each computed when it is called.
Curve = tuple[Callable[[], Tensor], ...]

# Outside this range of its parameter an operator's intermediate results can overflow or underflow.
_LEAST, _MOST = 1e-3, 1e6
_serial_numbers = itertools.count()
_families: "weakref.WeakValueDictionary[str, Family]" = weakref.WeakValueDictionary()


def once(compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`functools.cache`, in a form that `torch.compile` can trace."""
    results: list[Tensor] = []

    def cached() -> Tensor:
        if not results:
            results.append(compute())
        return results[0]

    return cached


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    meaning: str
    # The closed interval of valid values, given the arithmetic dtype's `finfo`.
    limits: Callable[[torch.finfo], tuple[float, float]]

    def bounds(self, dtype: torch.dtype) -> tuple[float, float]:
        return self.limits(torch.finfo(dtype))

    def check(self, value: object, dtype: torch.dtype = torch.float64) -> float:
        """A valid number, rounded to `dtype`."""
        number = real(self.name, value)
        low, high = self.bounds(torch.float64)
        if not low <= number <= high:
            raise ValueError(f"{self.name} must be {self.meaning}, got {value!r}")
        low, high = self.bounds(dtype)
        if abs(number) > torch.finfo(dtype).max:
            number = math.inf if number > 0 else -math.inf
        if not low <= number <= high:
            raise ValueError(
                f"{self.name} must be within [{low:.3g}, {high:.3g}] for {dtype} arithmetic, got {value!r}; "
                "use float64 inputs for a wider range"
            )
        return number if dtype == torch.float64 or torch.compiler.is_compiling() else ctypes.c_float(number).value


class Operator(NamedTuple):
    """One of torch's own fused CPU operators, which gives a family's result in fewer passes than its formula."""

    # (y_pred, target, reduction, *parameters, out=None)
    rho: Callable[..., Tensor]
    # (upstream, y_pred, target, reduction, *parameters, grad_input=)
    backward: Callable[..., Tensor]

    def accepts(self, parameters: Sequence[object]) -> bool:
        return all(type(x) is float and _LEAST <= x <= _MOST for x in parameters)


@dataclass(frozen=True, eq=False)
class Family:
    # (r, *parameters, arithmetic) -> Curve
    formula: Callable[..., Curve]
    # Gives the Triton formula when it is handed `kernels/formulas.py`, since Triton is imported only on first use.
    kernel_formula: Callable[[ModuleType], object]
    parameters: tuple[Parameter, ...] = ()
    operator: Operator | None = None
    # If all its results are finite at r = 0, a dropped element can be evaluated there and multiplied by 0.
    finite_at_zero: bool = True
    # The operators in a user's formula that only the reference can run.
    unsupported: tuple[str, ...] = ()
    # Stands for this very object in a compiled graph, which can hold only literals.
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"{self.name}#{next(_serial_numbers)}")
        _families[self.key] = self

    @staticmethod
    def with_key(key: str) -> "Family":
        return _families[key]

    @property
    def name(self) -> str:
        return self.formula.__name__

    def domains(self, dtype: torch.dtype) -> tuple[tuple[float, float], ...]:
        """The closed interval of valid values for each parameter."""
        return tuple(parameter.bounds(dtype) for parameter in self.parameters)

    def screen(self, r: Tensor, values: Sequence[Operand], ops: Arithmetic) -> tuple[Tensor, tuple[Operand, ...]]:
        """Where a tensor parameter is invalid, make the residual NaN and the parameter harmless."""
        screened = list(values)
        for i, parameter in enumerate(self.parameters):
            value = values[i]
            if isinstance(value, Tensor) and not ops.known_within(value, *parameter.bounds(r.dtype)):
                invalid = value.clamp(*parameter.bounds(r.dtype)) != value
                r = torch.where(invalid, math.nan, r)
                screened[i] = torch.where(invalid, 0.5, value)
        return r, tuple(screened)
