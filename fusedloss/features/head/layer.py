"""A head's linear layer: its checks, and what its prediction would look like."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...core.types import Shape
from ...problem.describe import autocasts


class Layer(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    # That of the prediction, to which autocast would round the other three.
    dtype: torch.dtype

    @property
    def shape(self) -> Shape:
        """That of the prediction."""
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    def tensors(self) -> list[Tensor]:
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None]

    def blank(self) -> Tensor:
        """A stand-in for the prediction that takes no memory, for all that looks only at its shape and dtype."""
        return torch.zeros((), dtype=self.dtype, device=self.hidden.device).expand(self.shape)

    def predict(self) -> Tensor:
        """The whole prediction, whether or not autocast is still on."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return torch.nn.functional.linear(self.hidden.to(self.dtype), self.weight.to(self.dtype), bias)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    is_cast = autocasts(tensor) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype


def fitting(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    """The layer, if its tensors fit each other."""
    dtype = _product_dtype(checks.tensor("hidden", hidden, floating=True))
    for name, given in [("weight", weight)] if bias is None else [("weight", weight), ("bias", bias)]:
        if _product_dtype(checks.tensor(name, given, floating=True)) != dtype:
            raise TypeError(
                f"{name} must have the dtype of hidden, {hidden.dtype}, got {given.dtype}; "
                "convert one of them with .to(), or use autocast"
            )
        checks.same_device(name, given, "hidden", hidden)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [out_features, in_features], got {list(weight.shape)}")
    outputs, inputs = weight.shape
    if not hidden.dim() or hidden.shape[-1] != inputs:
        raise ValueError(f"hidden must end in an axis of {inputs} features, as weight does, got {list(hidden.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape [{outputs}], one for each row of weight, got {list(bias.shape)}")
    return Layer(hidden, weight, bias, dtype)


def checked(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Layer:
    """The layer, if `target` fits its prediction too."""
    layer = fitting(hidden, weight, bias)
    checks.same_device("target", checks.tensor("target", target), "hidden", hidden)
    sizes = zip(target.shape, layer.shape, strict=False)
    if target.dim() != hidden.dim() or not all(a == b or a == 1 or b == 1 for a, b in sizes):
        raise ValueError(
            f"target must have the prediction's shape {list(layer.shape)}, or that with some sizes replaced by 1, "
            f"got {list(target.shape)}"
        )
    return layer
