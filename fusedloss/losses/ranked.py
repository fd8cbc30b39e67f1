"""What `CVaRLoss` and `TrimmedLoss` share: a base loss, and the choice of what is ranked."""

from functools import partial

from torch import Tensor

from .. import families, selection
from ..core import checks
from ..core.types import Group, Value
from ..families import Family
from ..features import calls
from ..features.request import Request
from ..problem.inputs import Inputs
from . import base_losses
from .base import Loss, check_parameter
from .base_losses import BaseLoss


class RankedLoss(Loss):
    """A loss that ranks its samples or elements, and keeps some of them."""

    attribute_checks = {
        **Loss.attribute_checks,
        "over": partial(checks.choice, "over", options=("sample", "element", "within_sample")),
        "scale": partial(check_parameter, families.LOG_COSH.parameters[0]),
        "c": partial(check_parameter, families.CAUCHY.parameters[0]),
        "delta": partial(check_parameter, families.HUBER.parameters[0]),
        "base_loss": base_losses.check_name_or_module,
    }

    def __init__(
        self,
        base_loss: str | BaseLoss,
        delta: Value,
        c: Value,
        scale: Value,
        reduction: str,
        over: str,
        group: Group,
        backend: str,
    ) -> None:
        super().__init__()
        checks.options(reduction, None, "weights", group, backend)
        self.base_loss, self.over = base_loss, over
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

    def _kept(
        self,
        window: selection.Window,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        parameters: dict[str, Value],
    ) -> Tensor:
        if self.replaced:
            raise self._ignored(self.replaced, "forward")
        family, values = self._curve_with(parameters)
        rank = y_pred.dim() if isinstance(y_pred, Tensor) else 0
        sample = tuple(range(1, rank))
        dim = sample if self.over == "sample" and sample else None
        inputs = Inputs(y_pred, target, mask, weights, "weights" if dim is None else "valid", values)
        if self.reduction == "none":
            checks.options("none", None, "weights", self.group, self.backend)
            return calls.loss(family, inputs, "none" if dim is None else "mean", dim, None, self.backend)
        within = self.over == "within_sample"
        request = Request(window, dim, sample if within else None, within)
        return calls.ranked(family, inputs, request, self.group, self.backend)
