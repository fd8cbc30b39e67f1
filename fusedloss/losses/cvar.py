"""The loss of the worst samples or elements."""

from functools import partial

from torch import Tensor

from .. import selection
from ..core import checks
from ..core.types import Group, Operand, Value
from .base_losses import BaseLoss
from .ranked import RankedLoss


class CVaRLoss(RankedLoss):
    """The mean loss of the worst fraction `alpha` of the samples, or of the elements.

    `base_loss` names a family, which takes its parameter from `delta`, `c` or `scale`; or it is a family's module,
    one of `fusedloss.nn` or its original in `torch.nn`, which supplies only its ρ. `over="sample"` ranks each sample's
    Σ mask · weights · ρ over its Σ mask, and "element" ranks weights · ρ. "within_sample" ranks each sample's
    elements among themselves, and averages over the samples that have any. `reduction="none"` returns the items
    unranked. `functional.cvar` describes `alpha`, `tail` and ties.

    >>> CVaRLoss(alpha=0.5)(torch.zeros(4), torch.tensor([1.0, 2.0, 3.0, 4.0]))
    tensor(12.5000)
    """

    attribute_checks = {
        **RankedLoss.attribute_checks,
        "tail": partial(checks.choice, "tail", options=checks.TAILS),
        "alpha": checks.tail_fraction,
    }
    alpha: Operand

    def __init__(
        self,
        alpha: Value = 0.1,
        base_loss: str | BaseLoss = "mse",
        delta: Value = 1.0,
        c: Value = 1.0,
        scale: Value = 1.0,
        reduction: str = "mean",
        *,
        over: str = "sample",
        tail: str = "ceil",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(base_loss, delta, c, scale, reduction, over, group, backend)
        self.alpha, self.tail = checks.tail_fraction(alpha), tail

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        alpha: Value | None = None,
        **parameters: Value,
    ) -> Tensor:
        """`alpha`, which is the tail's, and the base loss's `parameters` replace the module's for this call."""
        fraction = self.alpha if alpha is None else checks.tail_fraction(alpha)
        worst = selection.Tail(fraction, None, self.tail == "exact", self.reduction == "mean")
        return self._kept(worst, y_pred, target, mask, weights, parameters)
