"""A head's call on one process."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ... import dispatch
from ...families import Family
from ...fused.plans import Plan
from ...problem.describe import Problem
from ...problem.inputs import Inputs
from .layer import Layer

# One of a call's tensors. A number stands for the family's parameter with that index.
Name: TypeAlias = Literal["hidden", "weight", "bias", "target", "mask", "weights"] | int
OF_LAYER: tuple[Name, ...] = ("hidden", "weight", "bias")
_Given = TypeVar("_Given")


@dataclass(frozen=True)
class Call:
    family: Family
    layer: Layer
    # `y_pred` is the layer's blank. By the time of the walk, a tensor that is given as `normalize` is detached.
    inputs: Inputs
    reduction: str
    backend: str

    def route(self) -> Plan | Problem:
        """The one that the loss of the whole prediction would take."""
        return dispatch.route(self.family, self.inputs, self.reduction, None, self.backend)

    def tensors(self) -> dict[Name, Tensor]:
        layer, inputs = self.layer, self.inputs
        every: list[tuple[Name, object]] = [("hidden", layer.hidden), ("weight", layer.weight), ("bias", layer.bias)]
        every += [("target", inputs.target), ("mask", inputs.mask), ("weights", inputs.weights)]
        return {name: x for name, x in (*every, *enumerate(inputs.parameters)) if isinstance(x, Tensor)}

    def wanted(self) -> list[Name]:
        """The tensors that want gradients."""
        tensors = self.tensors() if torch.is_grad_enabled() else {}
        return [name for name, x in tensors.items() if x.requires_grad and name != "mask"]

    def having(self, tensors: Mapping[Name, Tensor | None]) -> "Call":
        """With these in place of its own."""

        def pick(name: Name, own: _Given) -> _Given:
            return cast(_Given, tensors.get(name, own))

        (hidden, weight, bias, dtype), old = self.layer, self.inputs
        layer = Layer(pick("hidden", hidden), pick("weight", weight), pick("bias", bias), dtype)
        target, mask, weights = pick("target", old.target), pick("mask", old.mask), pick("weights", old.weights)
        parameters = tuple([pick(i, x) for i, x in enumerate(old.parameters)])
        inputs = replace(old, target=target, mask=mask, weights=weights, parameters=parameters)
        return replace(self, layer=layer, inputs=inputs)

    def gradient_dtype(self, name: Name) -> torch.dtype:
        """That in which a gradient is added up, and kept until backward."""
        dtypes = [self.layer.dtype]
        if name not in OF_LAYER:
            dtypes += [self.inputs.target.dtype, self.tensors()[name].dtype]
        return torch.float64 if torch.float64 in dtypes else torch.float32

    @property
    def divides_by_weights(self) -> bool:
        """Whether the weights' gradient subtracts the mean, because their sum is its denominator."""
        return self.reduction == "mean" and self.inputs.normalize == "weights"

    @property
    def may_drop(self) -> bool:
        """Whether a mask, a weight or the denominator could be 0."""
        normalize = self.inputs.normalize
        is_empty = isinstance(normalize, Tensor) or normalize == 0
        return is_empty or self.inputs.mask is not None or self.inputs.weights is not None
