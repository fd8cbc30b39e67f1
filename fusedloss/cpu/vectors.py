"""Vector residuals on a block: their norms, and the gradient along each."""

import math

import torch
from torch import Tensor

from ..core.arithmetic import smallest
from ..core.vectors import polar

# torch runs its innermost loop along neighbouring components, and with fewer than this that loop is mostly overhead.
_FEWEST_FOR_A_LOOP = 6


def _has_short_loop(vectors: Tensor) -> bool:
    return vectors.shape[-1] < _FEWEST_FOR_A_LOOP and vectors.stride(-1) == 1


def measure(y_pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The norms of the residuals along the last axis, and their directions."""
    planes = None
    if _has_short_loop(y_pred) or _has_short_loop(target):
        *shape, length = map(max, y_pred.shape, target.shape)
        planes = target.new_empty((length, *shape)).movedim(0, -1)
    residual = torch.sub(target, y_pred, out=planes)
    squares = (residual * residual).sum(-1, keepdim=True)
    least, most = squares.aminmax()
    # In this range no square has overflowed, and any that vanished were too small to matter.
    if smallest(squares) * 2**40 < least.item() and most.item() < math.inf:
        norm = squares.sqrt_()
        return norm.squeeze(-1), residual.div_(norm)
    norm, direction = polar(residual)
    # The slope at a NaN norm is NaN unless the element is dropped, and then its direction must not bring the NaN back.
    return norm.squeeze(-1), direction.nan_to_num_()


def spread(slope: Tensor, norm: Tensor, direction: Tensor, into: Tensor) -> Tensor:
    """The gradient of vectors, from the `slope` of the result by their norms."""
    if not math.isfinite(slope.sum().item()):
        # An exact hit has no direction, and its slope need not be finite.
        slope = torch.where(norm == 0, 0, slope)
    if not _has_short_loop(into):
        return torch.mul(direction, slope.unsqueeze(-1), out=into)
    for component, out in zip(direction.unbind(-1), into.unbind(-1), strict=True):
        torch.mul(component, slope, out=out)
    return into
