"""A call's tensors and numbers, as the caller gave them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from ..core.arithmetic import widest
from ..core.types import Normalize, Shape, Value

_Value = TypeVar("_Value", bound=Value)
_Given = TypeVar("_Given")
# See `Inputs.settings`.
Settings = tuple[str, bool, bool, bool]
_ORDINARY = (Tensor, type(None), str, float, torch.nn.Parameter, int)


@dataclass(slots=True)
class Inputs:
    """Nothing here has been checked yet: `describe` does that."""

    y_pred: Tensor | None
    target: Tensor
    mask: Tensor | None = None
    weights: Tensor | None = None
    normalize: Normalize = "weights"
    # In the order of the family's.
    parameters: tuple[Value, ...] = ()
    # If there is no y_pred, `target` is the residual itself, and this is the name by which the caller knows it.
    residual_name: str = ""
    # The result is a share that others will be added to, so it stays in float64. `normalize` has been checked already,
    # or is a float64 count with the extent of the result.
    is_pooled: bool = False
    # The last axis of y_pred and target is no axis of the loss. It holds vectors, and the residual is a norm along it.
    holds_vectors: bool = False
    # This is set by `plain.loss_and_samples`, whose calls have routes of their own.
    wants_samples: bool = False

    def __post_init__(self) -> None:
        for parameter in self.parameters:
            if type(parameter) is not float:
                self.parameters = tuple([beside(self.target, x) for x in self.parameters])
                break

    def values(self) -> tuple[Normalize | None, ...]:
        return self.y_pred, self.target, self.mask, self.weights, self.normalize, *self.parameters

    def settings(self) -> Settings:
        """The fields after the values, in their order."""
        return self.residual_name, self.is_pooled, self.holds_vectors, self.wants_samples

    def tensors(self) -> list[Tensor]:
        return [x for x in self.values() if isinstance(x, Tensor)]

    def has_subclass(self) -> bool:
        """A quick test that is false for an ordinary call. It may be true of a value that is no tensor at all."""
        for x in self.values():
            if type(x) not in _ORDINARY:
                return True
        return False

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """With `function` applied to each tensor, in the order of `tensors`."""

        def apply(x: _Given) -> _Given:
            return cast(_Given, function(x)) if isinstance(x, Tensor) else x

        return replace(
            self,
            y_pred=apply(self.y_pred),
            target=apply(self.target),
            mask=apply(self.mask),
            weights=apply(self.weights),
            normalize=apply(self.normalize),
            parameters=tuple([apply(x) for x in self.parameters]),
        )


class Widened(Tensor):
    """A float64 tensor that stands for a float32 one, so that numeric parameters are still rounded to float32.

    `fusedloss.testing` passes these, and torch keeps the class through whatever a caller does to them on the way.
    """


def extent_of(tensor: Tensor, rank: int) -> Shape:
    """A tensor's shape at the loss's rank: axes of size 1 are added to its end, or taken from there."""
    return (tuple(tensor.shape) + (1,) * rank)[:rank]


def beside(data: Tensor, parameter: _Value, any_shape: bool = False) -> _Value:
    """The parameter, brought to the device of `data` if it is a CPU tensor that is 0-d or may have `any_shape`."""
    if not (isinstance(parameter, Tensor) and isinstance(data, Tensor)):
        return parameter
    if data.is_cpu or not parameter.is_cpu or (parameter.dim() and not any_shape):
        return parameter
    dtype = widest(data.device) if parameter.dtype == torch.float64 else parameter.dtype
    if parameter.dim():
        return cast(_Value, parameter.to(data.device, dtype, non_blocking=True))
    # torch hands a 0-d CPU operand to its kernel by value, whereas a copy would make the host wait.
    return cast(_Value, torch.zeros((), dtype=dtype, device=data.device) + parameter.to(dtype))
