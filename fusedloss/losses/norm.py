"""A loss of the length of each vector residual."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core import checks
from ..core.types import Dim, Group, Normalize, Value
from ..families import Family
from ..problem.describe import joint_shape
from ..problem.inputs import Inputs
from . import base_losses
from .base import ReducedLoss
from .base_losses import BaseLoss


def _check_axis(axis: object) -> int:
    if not checks.is_integer(axis):
        raise TypeError(f"axis must be an int, got {axis!r}")
    return int(axis)


def _components_last(y_pred: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Views of both, as `Inputs.holds_vectors` has them. Errors speak of the shapes that the caller knows."""
    shape = joint_shape(checks.tensor("y_pred", y_pred, floating=True), checks.tensor("target", target))
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis must be one of the {len(shape)} axes of inputs of shape {list(shape)}, got {axis}")
    if axis % len(shape) != len(shape) - 1:
        y_pred, target = y_pred.movedim(axis, -1), target.movedim(axis, -1)
    if shape[axis] == 0:
        # A vector with no components has the norm of a single 0.
        y_pred, target = (torch.nn.functional.pad(x[..., :0], (0, 1)) for x in (y_pred, target))
    return y_pred, target


class NormLoss(ReducedLoss):
    """`base_loss` of the residual ‖target - y_pred‖₂, taken along `axis`: end-point error, with an L1 base.

    That axis is gone from the loss's shape, to which masks, weights, parameters and `dim` refer. So flow of shape
    [B, 2, H, W] with `axis=1` takes a [B, H, W] mask. At an exact hit the gradient is 0. `base_loss` is a family's
    module or a `CustomLoss`, and supplies only its ρ and its parameters, which a call may replace.

    >>> NormLoss(fusedloss.WeightedL1Loss())(torch.zeros(2, 2), torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
    tensor(2.5000)
    """

    attribute_checks = {**ReducedLoss.attribute_checks, "axis": _check_axis, "base_loss": base_losses.check}

    def __init__(
        self,
        base_loss: BaseLoss,
        axis: int = -1,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.base_loss, self.axis = base_loss, axis

    def curve(self) -> tuple[Family, tuple[Value, ...]]:
        return base_losses.curve(self.base_loss)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        base_losses.reset_parameters(self.base_loss)

    def _posed(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        normalize: Normalize,
        given: Mapping[str, Value],
    ) -> tuple[Family, Inputs]:
        family, values = self._curve_with(given)
        y_pred, target = _components_last(y_pred, target, self.axis)
        return family, Inputs(y_pred, target, mask, weights, normalize, values, holds_vectors=True)
