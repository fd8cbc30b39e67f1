"""The loss of the worst samples or elements."""

from functools import partial

from torch import Tensor

from .. import families, selection
from ..core import checks
from ..core.types import Group, Value
from ..families import Family
from ..features import calls
from ..problem.inputs import Inputs
from . import base_losses
from .base import Loss, check_parameter
from .base_losses import BaseLoss


class CVaRLoss(Loss):
    """The mean loss of the worst fraction `alpha` of the samples, or of the elements.

    `base_loss` names a family, which takes its parameter from `delta`, `c` or `scale`; or it is a family's module,
    one of `fusedloss.nn` or its original in `torch.nn`, which supplies only its ρ. `over="sample"` ranks each sample's
    Σ mask · weights · ρ over its Σ mask, and "element" ranks weights · ρ. `reduction="none"` returns those items
    unranked. `functional.cvar` describes `tail` and ties.

    >>> CVaRLoss(alpha=0.5)(torch.zeros(4), torch.tensor([1.0, 2.0, 3.0, 4.0]))
    tensor(12.5000)
    """

    attribute_checks = {
        **Loss.attribute_checks,
        "tail": partial(checks.choice, "tail", options=checks.TAILS),
        "over": partial(checks.choice, "over", options=("sample", "element")),
        "scale": partial(check_parameter, families.LOG_COSH.parameters[0]),
        "c": partial(check_parameter, families.CAUCHY.parameters[0]),
        "delta": partial(check_parameter, families.HUBER.parameters[0]),
        "base_loss": base_losses.check_name_or_module,
        "alpha": checks.tail_fraction,
    }

    def __init__(
        self,
        alpha: float = 0.1,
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
        super().__init__()
        checks.options(reduction, None, "weights", group, backend)
        self.alpha, self.base_loss, self.over, self.tail = alpha, base_loss, over, tail
        self.delta, self.c, self.scale = delta, c, scale
        self.reduction, self.group, self.backend = reduction, group, backend

    def curve(self) -> tuple[Family, tuple[Value, ...]]:
        base = self.base_loss
        if not isinstance(base, str):
            return base_losses.curve(base)
        family = base_losses.NAMED[base]
        return family, tuple([getattr(self, parameter.name) for parameter in family.parameters])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        base_losses.reset_parameters(self.base_loss)

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        alpha: float | None = None,
        **parameters: Value,
    ) -> Tensor:
        """`alpha`, which is the tail's, and the base loss's `parameters` replace the module's for this call."""
        if self.replaced:
            raise self._ignored(self.replaced, "forward")
        alpha = self.alpha if alpha is None else checks.tail_fraction(alpha)
        family, values = self._curve_with(parameters)
        rank = y_pred.dim() if isinstance(y_pred, Tensor) else 0
        dim = tuple(range(1, rank)) if self.over == "sample" and rank > 1 else None
        inputs = Inputs(y_pred, target, mask, weights, "weights" if dim is None else "valid", values)
        if self.reduction == "none":
            checks.options("none", None, "weights", self.group, self.backend)
            return calls.loss(family, inputs, "none" if dim is None else "mean", dim, None, self.backend)
        worst = selection.Tail(alpha, None, self.tail == "exact", self.reduction == "mean")
        return calls.cvar(family, inputs, dim, worst, self.group, self.backend)
