"""The norm of vector residuals, with derivatives that stay in range and are 0 at an exact hit."""

import torch
from torch import Tensor

from ..core import probes


def with_derivatives(residual: Tensor, norm: Tensor, direction: Tensor, counted: Tensor | None) -> Tensor:
    """The `polar` norm of the detached `residual`, plus terms of value 0 that carry its derivatives where `counted`.

    Autograd through `polar` would multiply a gradient by its power of two before it divided by it, and overflow. So
    the norm is written for a step of 0 from the residual: a part of that along the direction adds to it, and a part
    across adds √(norm² + across²) - norm. That is exact, so derivatives of every order are right.
    """
    moves = norm != 0 if counted is None else (norm != 0) & counted.unsqueeze(-1)
    # An infinite component is its own step, which leaves an infinite norm unchanged.
    step = torch.where(moves, residual - torch.where(residual.isinf(), 0, residual.detach()), 0)
    direction = torch.where(moves, direction, 0)
    along = (step * direction).sum(-1, keepdim=True)
    length = norm + along
    if probes.is_only_compiled():
        # A compiled graph is differentiated only once.
        return length.squeeze(-1)
    regular = moves & norm.isfinite()
    across = torch.where(regular, step - torch.where(regular, along, 0) * direction, 0)
    tangent = across / torch.where(regular, length, 1)
    secant = (1 + (tangent * tangent).sum(-1, keepdim=True)).sqrt()
    return (length + (across * tangent).sum(-1, keepdim=True) / (1 + secant)).squeeze(-1)
