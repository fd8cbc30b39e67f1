"""The loss of all but the worst samples or elements."""

from functools import partial

from torch import Tensor

from .. import selection
from ..core import checks
from ..core.types import Group, Operand, Value
from .base_losses import BaseLoss
from .ranked import RankedLoss


class TrimmedLoss(RankedLoss):
    """The mean loss after dropping the worst fraction `trim` of the samples, or of the elements. For noisy labels.

    `base_loss`, its parameters and `over` are those of `CVaRLoss`. `functional.trimmed_mean` describes the count and
    ties. `trim` may be a 0-d tensor.

    >>> TrimmedLoss(trim=0.25)(torch.zeros(4), torch.tensor([1.0, 2.0, 4.0, 1000.0]))
    tensor(7.)
    """

    attribute_checks = {
        **RankedLoss.attribute_checks,
        "reduction": partial(checks.choice, "reduction", options=("mean", "none")),
        "trim": partial(checks.dropped_fraction, "trim"),
    }
    trim: Operand

    def __init__(
        self,
        trim: Value = 0.1,
        base_loss: str | BaseLoss = "mse",
        delta: Value = 1.0,
        c: Value = 1.0,
        scale: Value = 1.0,
        *,
        over: str = "sample",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(base_loss, delta, c, scale, "mean", over, group, backend)
        self.trim = checks.dropped_fraction("trim", trim)

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        trim: Value | None = None,
        **parameters: Value,
    ) -> Tensor:
        """`trim` and the base loss's `parameters` replace the module's for this call."""
        fraction = self.trim if trim is None else checks.dropped_fraction("trim", trim)
        return self._kept(selection.Trim(fraction), y_pred, target, mask, weights, parameters)
