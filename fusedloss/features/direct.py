"""A plain sum or mean of small CPU tensors, by torch's own operator and under torch's own autograd."""

import math

import torch
from torch import Tensor

from ..core import probes, watch
from ..core.types import Value
from ..families import Family

# Up to this size the inputs stay in the cache, so one pass would save less than the engine's Python costs.
MOST_BYTES = 2**23
_SUM = 2  # torch's code for that reduction.


def _are_small(y_pred: Tensor, target: Tensor) -> bool:
    """Whether these are valid inputs that the operator takes as they are, and computes as accurately as the engine."""
    return (
        (y_pred.dtype is torch.float32 or y_pred.dtype is torch.float64)
        and (y_pred.layout is torch.strided and not y_pred.is_nested and y_pred.nbytes <= MOST_BYTES)
        and (target.layout is torch.strided and not target.is_nested and target.is_cpu)
        and (target.dtype is y_pred.dtype and target.shape == y_pred.shape)
    )


def loss(
    family: Family, y_pred: object, target: object, reduction: str, parameters: tuple[Value, ...]
) -> Tensor | None:
    """The loss with no mask and no weights, or None if it is left to an engine."""
    operator = family.operator
    if operator is None or type(y_pred) is not Tensor or type(target) is not Tensor or not y_pred.is_cpu:
        return None
    is_total = type(reduction) is str and reduction in ("mean", "sum")
    if not (is_total and probes.is_eager() and operator.accepts(parameters) and _are_small(y_pred, target)):
        return None
    # torch's mean would divide the residuals before a loss scale reaches them, which can underflow. And its scalar
    # keeps the memory of all the terms, whereas a quotient is a tensor of its own.
    with watch.event(family.name):
        result = operator.rho(y_pred, target, _SUM, *parameters) / (y_pred.numel() if reduction == "mean" else 1)
    if not math.isfinite(result.item()):
        # The sum may have overflowed where the mean does not.
        return None
    if watch.is_due():
        watch.note(watch.Call(family.name, tuple(y_pred.shape), y_pred.dtype, "cpu", ""))
    return result
