"""The loss of the worst samples or elements."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import selection
from ..engine import calls, checks, families
from ..engine.families import Family
from ..engine.types import Group, Value
from .base import FamilyLoss, Loss, check_parameter

_BASES = {
    "mse": families.MSE,
    "mae": families.L1,
    "huber": families.HUBER,
    "pseudo_huber": families.PSEUDO_HUBER,
    "log_cosh": families.LOG_COSH,
    "cauchy": families.CAUCHY,
    "tukey": families.TUKEY_BIWEIGHT,
}


def _check_base(base: Any) -> str | FamilyLoss:
    if isinstance(base, FamilyLoss):
        return base
    if not isinstance(base, str):
        raise TypeError(
            f"base_loss must be a name such as 'huber' or a module of one family such as WeightedHuberLoss(), "
            f"got {type(base).__name__}"
        )
    checks.choice("base_loss", base.lower(), tuple(_BASES))
    return base.lower()


class CVaRLoss(Loss):
    """The mean loss of the worst fraction `alpha` of the samples, or of the elements.

    `base_loss` names a family, which takes its parameter from `delta`, `c` or `scale`; or it is a family's module,
    which supplies only its ρ. `over="sample"` ranks each sample's Σ mask · weights · ρ over its Σ mask, and "element"
    ranks weights · ρ. `reduction="none"` returns those items unranked. `functional.cvar` describes `tail` and ties.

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
        "base_loss": _check_base,
        "alpha": checks.tail_fraction,
    }

    def __init__(
        self,
        alpha: float = 0.1,
        base_loss: str | FamilyLoss = "mse",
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

    def curve(self) -> tuple[Family, list[Value]]:
        if not isinstance(self.base_loss, str):
            return self.base_loss.curve()
        family = _BASES[self.base_loss]
        return family, [getattr(self, parameter.name) for parameter in family.parameters]

    def forward(
        self, y_pred: Tensor, target: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        family, values = self.curve()
        rank = y_pred.dim() if isinstance(y_pred, Tensor) else 0
        dim = tuple(range(1, rank)) if self.over == "sample" and rank > 1 else None
        inputs = [y_pred, target, mask, weights, "weights" if dim is None else "valid", *values]
        if self.reduction == "none":
            checks.options("none", None, "weights", self.group, self.backend)
            return calls.loss(family, inputs, "none" if dim is None else "mean", dim, None, self.backend)
        worst = selection.Tail(self.alpha, None, self.tail == "exact", self.reduction == "mean")
        return calls.cvar(family, inputs, dim, worst, self.group, self.backend)
