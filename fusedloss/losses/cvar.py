"""The loss of the worst samples or elements."""

from functools import partial

import torch
from torch import Tensor

from .. import families, nn, selection
from ..core import checks
from ..core.types import Group, Value
from ..families import Family
from ..features import calls
from ..problem.inputs import Inputs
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
# The classes of `fusedloss.nn` are subclasses of these. Their attributes have the names of the families' parameters.
_TORCH_BASES = {
    torch.nn.MSELoss: families.MSE,
    torch.nn.L1Loss: families.L1,
    torch.nn.HuberLoss: families.HUBER,
    torch.nn.SmoothL1Loss: families.SMOOTH_L1,
}
_BaseModule = FamilyLoss | torch.nn.MSELoss | torch.nn.L1Loss | torch.nn.HuberLoss | torch.nn.SmoothL1Loss


def _overrides(base: torch.nn.Module) -> list[str]:
    """The methods that make `base` compute something other than its family's ρ."""
    known = (FamilyLoss, *_TORCH_BASES, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
    found = list(base.replaced) if isinstance(base, FamilyLoss) else []
    for name in ("__call__", "forward"):
        if name in vars(base) or all(getattr(type(base), name) is not getattr(cls, name) for cls in known):
            found.append(name)
    return found


def _check_base(base: object) -> str | _BaseModule:
    if isinstance(base, _BaseModule):
        if overrides := _overrides(base):
            raise TypeError(
                f"base_loss has its own {' and '.join(overrides)}, which CVaRLoss would ignore because it runs "
                f"built-in formulas; pass the unreduced losses of {type(base).__name__} to functional.cvar instead"
            )
        return base
    if not isinstance(base, str):
        raise TypeError(
            f"base_loss must be a name such as 'huber' or a module of one family such as WeightedHuberLoss(), "
            f"got {type(base).__name__}"
        )
    checks.choice("base_loss", base.lower(), tuple(_BASES), ", or a family's module such as CauchyLoss()")
    return base.lower()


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
        "base_loss": _check_base,
        "alpha": checks.tail_fraction,
    }

    def __init__(
        self,
        alpha: float = 0.1,
        base_loss: str | _BaseModule = "mse",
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
        if isinstance(base, str):
            family = _BASES[base]
            return family, tuple([getattr(self, parameter.name) for parameter in family.parameters])
        if "forward" in base.__dict__ or (isinstance(base, FamilyLoss) and base.replaced):
            # These can be assigned after the base was checked.
            _check_base(base)
        if isinstance(base, FamilyLoss):
            return base.curve()
        family = next(family for cls, family in _TORCH_BASES.items() if isinstance(base, cls))
        return family, tuple([getattr(base, parameter.name) for parameter in family.parameters])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if isinstance(self.base_loss, FamilyLoss):
            self.base_loss.reset_parameters()

    def forward(
        self, y_pred: Tensor, target: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if self.replaced:
            raise self._ignored(self.replaced, "forward")
        family, values = self.curve()
        rank = y_pred.dim() if isinstance(y_pred, Tensor) else 0
        dim = tuple(range(1, rank)) if self.over == "sample" and rank > 1 else None
        inputs = Inputs(y_pred, target, mask, weights, "weights" if dim is None else "valid", values)
        if self.reduction == "none":
            checks.options("none", None, "weights", self.group, self.backend)
            return calls.loss(family, inputs, "none" if dim is None else "mean", dim, None, self.backend)
        worst = selection.Tail(self.alpha, None, self.tail == "exact", self.reduction == "mean")
        return calls.cvar(family, inputs, dim, worst, self.group, self.backend)
