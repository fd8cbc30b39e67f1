"""The norm and the direction of vector residuals in torch. `kernels/vectors.py` has their Triton form."""

import math

from torch import Tensor

from .arithmetic import smallest

# Stands for an infinite component once it is scaled: far above the finite ones, and far from overflow when squared.
_TOWERING = 2**40


def polar(residual: Tensor) -> tuple[Tensor, Tensor]:
    """The Euclidean norm along the last axis, which is kept, and the unit vector, which is 0 where the norm is.

    The components are divided by a power of two near the largest, so that no square overflows or vanishes.
    """
    limit = -math.log2(smallest(residual))
    size = residual.abs().amax(-1, keepdim=True).clamp(min=smallest(residual)).log2().floor().clamp(max=limit).exp2()
    scaled = (residual / size).clamp(-_TOWERING, _TOWERING)
    root = (scaled * scaled).sum(-1, keepdim=True).sqrt()
    return root * size, scaled / root.clamp(min=smallest(residual))
