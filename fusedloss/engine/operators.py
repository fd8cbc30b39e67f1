"""torch's own fused CPU operators, where they give our result in fewer passes than the formulas."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..selection.tail import Tail, tail_size

_NO_REDUCTION = 0
# Outside this range of its parameter an operator's intermediate results can overflow or underflow.
_LEAST, _MOST = 1e-3, 1e6


class Operator(NamedTuple):
    rho: Callable[..., Tensor]
    # (upstream, y_pred, target, reduction, *parameters, grad_input=)
    backward: Callable[..., Tensor]

    def accepts(self, parameters: list[float | Tensor]) -> bool:
        return all(type(x) is float and _LEAST <= x <= _MOST for x in parameters)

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


# Up to this many losses, `topk` and its own backward beat the fixed cost of our selection and autograd function.
_MOST_FOR_TOPK = 2**15


def short_tail(losses: Tensor, tail: Tail) -> Tensor | None:
    """The tail by `topk`, or None unless that is exactly right: whole items, no tie at the threshold, all finite."""
    n = losses.numel()
    if n > _MOST_FOR_TOPK or tail.exact or losses.element_size() < 4:
        return None
    k = int(tail_size(n, tail)[1])
    top = (losses if losses.dim() == 1 else losses.flatten()).topk(k, sorted=False).values
    value = top.mean() if tail.mean else top.sum()
    with torch.no_grad():
        exact = math.isfinite(value.item()) and torch.count_nonzero(losses >= top.min()).item() == k
    return value if exact else None
