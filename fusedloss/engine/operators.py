"""torch's own fused CPU operators, where they give our result in fewer passes than the formulas."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_NO_REDUCTION = 0


class Operator(NamedTuple):
    rho: Callable[..., Tensor]
    # (upstream, y_pred, target, reduction, *parameters, grad_input=)
    backward: Callable[..., Tensor]
    # Outside this range of the parameter the operator's intermediate results can overflow or underflow.
    limits: tuple[float, float] = (1e-3, 1e6)

    def accepts(self, parameters: list[float | Tensor]) -> bool:
        return all(type(x) is float and self.limits[0] <= x <= self.limits[1] for x in parameters)

    def loss(self, y_pred: Tensor, target: Tensor, parameters: list[float]) -> Tensor:
        return self.rho(y_pred, target, _NO_REDUCTION, *parameters)

    def gradient(self, y_pred: Tensor, target: Tensor, parameters: list[float], gain: Tensor, out: Tensor) -> None:
        self.backward(gain, y_pred, target, _NO_REDUCTION, *parameters, grad_input=out)


_aten = torch.ops.aten
OPERATORS = {
    "mse": Operator(_aten.mse_loss.default, _aten.mse_loss_backward.grad_input),
    "huber": Operator(_aten.huber_loss.default, _aten.huber_loss_backward.out),
    "smooth_l1": Operator(_aten.smooth_l1_loss.default, _aten.smooth_l1_loss_backward.grad_input),
}
