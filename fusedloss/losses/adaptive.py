"""The loss that learns its own shape and scale."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import adaptive, checks, dispatch, families
from ..engine.families import Family
from ..engine.types import Dim, Group, Normalize, Value
from .base import ReducedLoss

# A learned α starts this far inside its bounds, where the sigmoid still has a slope.
_START_MARGIN = 1e-3


def _logit(fraction: float) -> float:
    """The inverse of the sigmoid. In float64 the sigmoid of ±750 is exactly 0 or 1."""
    return math.log(fraction / (1 - fraction)) if 0 < fraction < 1 else math.copysign(750, fraction - 0.5)


class AdaptiveRobustLoss(ReducedLoss):
    """Barron's negative log-likelihood ρ(r; α, scale) + log(scale) + log Z(α), with α and scale learned.

    Pass its parameters to the optimiser. `shape=(1, C, 1, 1)` learns one pair for each channel. The value may be
    negative. `rho` and `psi` give Barron's curves at the current α and scale.

    Barron (2019), A general and adaptive robust loss function.

    >>> loss = AdaptiveRobustLoss()
    >>> loss(torch.zeros(2), torch.tensor([0.0, 3.0])).backward()
    >>> loss.latent_alpha.grad > 0, loss.latent_scale.grad < 0  # The outlier asks for a heavier tail and a wider scale.
    (tensor(True), tensor(True))
    """

    latent_alpha: Tensor
    latent_scale: Tensor

    def __init__(
        self,
        alpha_init: float = 1.0,
        scale_init: float = 1.0,
        alpha_min: float = 0.0,
        alpha_max: float = 2.0,
        learn_alpha: bool = True,
        learn_scale: bool = True,
        reduction: str = "mean",
        *,
        shape: Sequence[int] = (),
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim, normalize, group, backend)
        low, high = checks.number("alpha_min", alpha_min), checks.number("alpha_max", alpha_max)
        alpha, scale = checks.number("alpha_init", alpha_init), checks.number("scale_init", scale_init)
        if not low >= 0:
            raise ValueError(f"alpha_min must be at least 0, below which Z diverges, got {alpha_min!r}")
        if not high <= 2:
            raise ValueError(f"alpha_max must be at most 2, got {alpha_max!r}")
        if low > high or (learn_alpha and low == high):
            raise ValueError(f"alpha_min must be below alpha_max, got {alpha_min!r} and {alpha_max!r}")
        if not low <= alpha <= high:
            raise ValueError(f"alpha_init must be within [{low}, {high}], got {alpha_init!r}")
        if not adaptive.SCALE_FLOOR < scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"scale_init must be finite and above {adaptive.SCALE_FLOOR}, got {scale_init!r}")
        if not isinstance(shape, (tuple, list)) or not all(checks.is_integer(n) and n > 0 for n in shape):
            raise ValueError(f"shape must be a tuple of positive sizes, such as (1, C, 1, 1), got {shape!r}")

        if learn_alpha:
            # A hair more than the margin, so that rounding the latent cannot eat into it.
            margin = min(_START_MARGIN * 1.001, (high - low) / 2)
            alpha = min(max(alpha, low + margin), high - margin)
        self._limits = adaptive.Limits(low, high, adaptive.LEARNED_ALPHA_CAP if learn_alpha else 2.0)
        excess = scale - adaptive.SCALE_FLOOR
        self._register("latent_alpha", _logit((alpha - low) / (high - low or 1)), shape, learn_alpha)
        self._register("latent_scale", excess + math.log(-math.expm1(-excess)), shape, learn_scale)

    def _register(self, name: str, latent: float, shape: Sequence[int], learned: bool) -> None:
        if learned:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            self.register_parameter(name, nn.Parameter(torch.full(tuple(shape), latent, dtype=dtype)))
        else:
            # float64, so that a fixed value comes out of its transform exactly as it was given.
            self.register_buffer(name, torch.full(tuple(shape), latent, dtype=torch.float64))

    def _loses_precision(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        fixed = any(tensor is buffer for buffer in self.buffers())
        return dtype.itemsize < tensor.element_size() if fixed else super()._loses_precision(tensor, dtype)

    @property
    def alpha_min(self) -> float:
        return self._limits.low

    @property
    def alpha_max(self) -> float:
        return self._limits.high

    @property
    def alpha(self) -> Tensor:
        """The current shape: alpha_min + (alpha_max - alpha_min) · sigmoid(latent_alpha)."""
        return adaptive.alpha_of(self.latent_alpha, self._limits, self._shown_dtype())

    @property
    def scale(self) -> Tensor:
        """The current scale: softplus(latent_scale) + 1e-8."""
        return adaptive.scale_of(self.latent_scale, self._shown_dtype())

    def _shown_dtype(self) -> torch.dtype:
        return torch.promote_types(self.latent_alpha.dtype, self.latent_scale.dtype)

    def curve(self) -> tuple[Family, list[Value]]:
        return families.BARRON, [self.alpha, self.scale]

    def terms(self, inputs: list[Any]) -> tuple[Family, list[Value]]:
        # The transform is a launch, so the call is checked first, with the latents in place of its results.
        latents = [self.latent_alpha, self.latent_scale]
        dtype = dispatch.check(families.BARRON, inputs + latents, self.reduction, self.dim, self.backend).dtype
        values = adaptive.transform(latents[0], latents[1], self._limits, dtype, self.backend)
        return families.BARRON_LIKELIHOOD, list(values)
