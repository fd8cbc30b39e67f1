"""A family and its `Inputs` on their way through the operators, which take only tensors and literals."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from torch import Tensor

from ..core import probes, watch
from ..core.hints import Hint
from ..core.types import Normalize, Value
from ..families import Family
from ..problem.describe import Problem
from ..problem.inputs import Inputs, Settings
from . import operators
from .operators import Apply, Result

# (family, inputs, hint, apply, *options) -> a tensor or a tuple of them
_Operation = TypeVar("_Operation", bound=operators.Operation)
# `Inputs.values`
_Values = tuple[Tensor | None, Tensor, Tensor | None, Tensor | None, Normalize, *tuple[Value, ...]]


def is_wanted(backend: str) -> bool:
    """Whether a call is being compiled and must keep the kernels. Export and `torch.func` get the reference."""
    return backend == "triton" and probes.is_only_compiled()


def operation(name: str) -> Callable[[_Operation], _Operation]:
    """Register the eager code that `call` runs under this name."""

    def register(function: _Operation) -> _Operation:
        @operators.operation(name)
        def run(
            values: _Values, hint: Hint, apply: Apply, key: str, settings: Settings, *options: object
        ) -> Tensor | tuple[Tensor, ...]:
            family, (y_pred, target, mask, weights, normalize, *parameters) = Family.with_key(key), values
            inputs = Inputs(y_pred, target, mask, weights, normalize, tuple(parameters), *settings)
            with watch.unlisted(family.name) if watch.is_due() else nullcontext():
                return function(family, inputs, hint, apply, *options)

        return function

    return register


def call(name: str, family: Family, inputs: Inputs, options: tuple[object, ...], *results: Result) -> Sequence[Tensor]:
    return operators.call(name, inputs.values(), (family.key, inputs.settings(), *options), results)


def result_of(problem: Problem, inputs: Inputs) -> Result:
    """A problem's result. The engines lay out an elementwise one like its inputs."""
    full = [x for x in (inputs.y_pred, inputs.target) if x is not None and probes.same_shape(x.shape, problem.shape)]
    return Result(problem.result_shape, problem.result_dtype, full[0] if full and problem.axes is None else None)
