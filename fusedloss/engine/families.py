"""The families: each one's formula, and the names and valid values of its parameters."""

import ctypes
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat, TypeGuard

import torch
from torch import Tensor

from . import formulas
from .elementary import Curve, Value, known_never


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


def is_real(value: object) -> TypeGuard[SupportsFloat]:
    return isinstance(value, (int, float, numbers.Real, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool)


def real(name: str, value: object) -> float:
    if not is_real(value):
        raise TypeError(f"{name} must be a real number or a tensor, got {type(value).__name__}")
    if isinstance(value, int) and not torch.compiler.is_compiling() and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value)


def _positive(name: str) -> Parameter:
    return Parameter(name, "positive and finite", lambda info: (info.tiny, info.max))


def _level(name: str) -> Parameter:
    return Parameter(name, "from 0 to 1", lambda info: (0.0, 1.0))


_THRESHOLD = Parameter("delta", "positive (inf is allowed)", lambda info: (info.tiny * info.eps, math.inf))
_BETA = Parameter("beta", "finite and at least 0", lambda info: (0.0, info.max))
_ALPHA = Parameter("alpha", "finite or -inf", lambda info: (-math.inf, info.max))
_OFFSET = Parameter("offset", "a number", lambda info: (-math.inf, math.inf))


@dataclass(frozen=True, eq=False)
class Family:
    formula: Callable[..., Curve]
    parameters: tuple[Parameter, ...] = ()

    @property
    def name(self) -> str:
        """Also the name of the Triton formula."""
        return self.formula.__name__

    def screen(self, r: Tensor, values: Sequence[Value]) -> tuple[Tensor, list[Value]]:
        """Where a tensor parameter is invalid, make the residual NaN and the parameter harmless."""
        screened = list(values)
        for i, parameter in enumerate(self.parameters):
            value = values[i]
            if isinstance(value, Tensor):
                invalid = value.clamp(*parameter.bounds(r.dtype)) != value
                if not known_never(invalid):
                    r = torch.where(invalid, math.nan, r)
                    screened[i] = torch.where(invalid, 0.5, value)
        return r, screened


MSE = Family(formulas.mse)
L1 = Family(formulas.l1)
HUBER = Family(formulas.huber, (_THRESHOLD,))
SMOOTH_L1 = Family(formulas.smooth_l1, (_BETA,))
PSEUDO_HUBER = Family(formulas.pseudo_huber, (_positive("delta"),))
CAUCHY = Family(formulas.cauchy, (_positive("c"),))
TUKEY_BIWEIGHT = Family(formulas.tukey_biweight, (_positive("c"),))
BARRON = Family(formulas.barron, (_ALPHA, _positive("scale")))
LOG_COSH = Family(formulas.log_cosh, (_positive("scale"),))
CHARBONNIER = Family(formulas.charbonnier, (_positive("eps"),))
QUANTILE = Family(formulas.quantile, (_level("quantile"),))
EXPECTILE = Family(formulas.expectile, (_level("expectile"),))
QUANTILE_HUBER = Family(formulas.quantile_huber, (_level("quantile"), _THRESHOLD))

# These serve other features and have no public function of their own.
BARRON_LIKELIHOOD = Family(formulas.barron_likelihood, (*BARRON.parameters, _OFFSET))
IDENTITY = Family(formulas.identity)
UNIT = Family(formulas.unit)
