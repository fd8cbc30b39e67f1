"""The loss that learns its own shape and scale."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import dispatch, families
from ..core import checks
from ..core.types import Dim, Group, Normalize, Value
from ..families import Family
from ..features import adaptive
from ..problem.inputs import Inputs, beside
from . import latents, overrides
from .base import ReducedLoss
from .state import State, overwrite


class AdaptiveRobustLoss(ReducedLoss):
    """Barron's negative log-likelihood ρ(r; α, scale) + log(scale) + log Z(α), with α and scale learned.

    Pass its parameters to the optimiser. `shape=(1, C, 1, 1)` learns one pair for each channel. `alpha_init` and
    `scale_init` may be tensors, whose shape is then the default. The value may be negative. `rho` and `psi` give
    Barron's curves at the current α and scale. A call may give `alpha` or `scale` in place of the learned one.

    Barron (2019), A general and adaptive robust loss function.

    >>> loss = AdaptiveRobustLoss()
    >>> loss(torch.zeros(2), torch.tensor([0.0, 3.0])).backward()
    >>> loss.latent_alpha.grad > 0, loss.latent_scale.grad < 0  # The outlier asks for a heavier tail and a wider scale.
    (tensor(True), tensor(True))
    """

    descriptions = (*ReducedLoss.descriptions, "alpha", "scale")
    latent_alpha: Tensor
    latent_scale: Tensor

    def __init__(
        self,
        alpha_init: Value = 1.0,
        scale_init: Value = 1.0,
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
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        low, high = checks.number("alpha_min", alpha_min), checks.number("alpha_max", alpha_max)
        if not low >= 0:
            raise ValueError(f"alpha_min must be at least 0, below which Z diverges, got {alpha_min!r}")
        if not high <= 2:
            raise ValueError(f"alpha_max must be at most 2, got {alpha_max!r}")
        if low > high or (learn_alpha and low == high):
            raise ValueError(f"alpha_min must be below alpha_max, got {alpha_min!r} and {alpha_max!r}")
        self._limits = adaptive.Limits(low, high, adaptive.LEARNED_ALPHA_CAP if learn_alpha else 2.0)
        self._initial = latents.initial(alpha_init, scale_init, self._limits, learn_alpha)
        shape = latents.joint_shape(shape, self._initial)
        for name, learned in zip(latents.NAMES, (learn_alpha, learn_scale), strict=True):
            if learned:
                dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
                self.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype)))
            else:
                # float64, so that a fixed value comes out of its transform exactly as it was given.
                self.register_buffer(name, torch.empty(shape, dtype=torch.float64))
        self._reset_latents()

    def _reset_latents(self) -> None:
        for name, values in zip(latents.NAMES, self._initial, strict=True):
            overwrite(getattr(self, name), torch.tensor(values, dtype=torch.float64, device="cpu"))

    def reset_parameters(self) -> None:
        """Return to `alpha_init` and `scale_init`, in place. `to_empty` needs this afterwards."""
        super().reset_parameters()
        self._reset_latents()

    @property
    def _learns_alpha(self) -> bool:
        return self._limits.cap < 2

    def get_extra_state(self) -> Tensor:
        # It is no buffer, which DistributedDataParallel would broadcast in every step.
        record = latents.Record(self.alpha_min, self.alpha_max, self._learns_alpha)
        return record.encode().to(self.latent_alpha.device, non_blocking=True)

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set: `_prepare_to_load` has refused any bounds but this module's."""

    def _prepare_to_load(self, state: State, prefix: str) -> None:
        latents.refuse_foreign_keys(state, prefix)
        stored = state.setdefault(prefix + "_extra_state", self.get_extra_state())
        was_fixed = False
        # In place of a record that format 1 lacks, torch.distributed.checkpoint may pass an object of its own.
        if isinstance(stored, Tensor) and not stored.is_meta:
            record = latents.Record.decode(stored, prefix)
            record.require_bounds(self._limits, prefix)
            was_fixed = not record.learned
        super()._prepare_to_load(state, prefix)
        latent = state.get(prefix + "latent_alpha")
        if self._learns_alpha and isinstance(latent, Tensor):
            state[prefix + "latent_alpha"] = latents.movable(latent, self._limits, was_fixed)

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

    def curve(self) -> tuple[Family, tuple[Value, ...]]:
        return families.BARRON, (self.alpha, self.scale)

    def _posed(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        normalize: Normalize,
        given: Mapping[str, Value],
    ) -> tuple[Family, Inputs]:
        stored = beside(y_pred, self.latent_alpha, True), beside(y_pred, self.latent_scale, True)
        values = overrides.applied(self, families.BARRON, stored, given) if given else stored
        # The transform is a launch, so the call is checked first, with the latents in place of its results.
        inputs = Inputs(y_pred, target, mask, weights, normalize, values)
        dtype = dispatch.check(families.BARRON, inputs, self.reduction, self.dim, self.backend).dtype
        if given:
            alpha = inputs.parameters[0] if "alpha" in given else adaptive.alpha_of(stored[0], self._limits, dtype)
            scale = inputs.parameters[1] if "scale" in given else adaptive.scale_of(stored[1], dtype)
            inputs.parameters = adaptive.from_values(alpha, scale, dtype, y_pred.device)
        else:
            inputs.parameters = adaptive.transform(*stored, self._limits, dtype, self.backend)
        return families.BARRON_LIKELIHOOD, inputs
