"""A last linear layer together with its loss."""

import enum
from collections.abc import Callable
from typing import Self, cast

import torch
from torch import Tensor, nn

from ..core import checks, probes
from ..core.types import Normalize
from ..families import Family
from ..features.head import entry, layer
from ..features.head.call import Call
from ..problem.inputs import Inputs
from . import base_losses
from .adaptive import AdaptiveRobustLoss
from .base import ReducedLoss

HeadLoss = base_losses.BaseLoss | AdaptiveRobustLoss


def _check(loss: object) -> HeadLoss:
    if not isinstance(loss, HeadLoss):
        raise TypeError(
            "loss must be a module of one family such as WeightedHuberLoss(), a CustomLoss or an AdaptiveRobustLoss, "
            f"got {type(loss).__name__}"
        )
    if own := base_losses.overrides(loss):
        raise TypeError(
            f"loss has its own {' and '.join(own)}, which a head would ignore because it runs only the family's "
            "formulas; write its ρ as a CustomLoss, or call it on the whole prediction"
        )
    dim = loss.dim if isinstance(loss, ReducedLoss) else None
    if loss.reduction not in ("mean", "sum") or dim is not None:
        raise ValueError(f"loss must be a full 'mean' or 'sum', got reduction={loss.reduction!r} and dim={dim!r}")
    return loss


def posed(
    loss: HeadLoss,
    y_pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    normalize: Normalize | None,
) -> tuple[Family, Inputs]:
    """What a call of `loss` would sum. A module of torch's has no `normalize` of its own."""
    if isinstance(loss, ReducedLoss):
        return loss._posed(y_pred, target, mask, weights, loss.normalize if normalize is None else normalize, {})
    family, values = base_losses.curve(loss, "loss")
    return family, Inputs(y_pred, target, mask, weights, "weights" if normalize is None else normalize, values)


def _called(
    loss: HeadLoss,
    y_pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    normalize: Normalize | None,
) -> Tensor:
    """The module's own call, which runs its hooks."""
    if isinstance(loss, ReducedLoss):
        return loss(y_pred, target, mask, weights, normalize=normalize)
    if mask is not None or weights is not None or normalize is not None:
        raise TypeError(
            f"loss has forward hooks, so it must be called, but {type(loss).__name__} takes no mask, weights or "
            "normalize; use a family's module such as WeightedHuberLoss()"
        )
    return cast(Tensor, loss(y_pred, target))


def call(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    loss: HeadLoss,
    mask: Tensor | None,
    weights: Tensor | None,
    normalize: Normalize | None,
) -> Tensor:
    """The body of `functional.linear_loss`."""
    _check(loss)
    linear = layer.checked(hidden, weight, bias, target)
    if probes.has_forward_hooks(loss):
        # They may read the prediction, or gather the loss's own sharded parameters.
        return _called(loss, nn.functional.linear(hidden, weight, bias), target, mask, weights, normalize)
    family, inputs = posed(loss, linear.blank(), target, mask, weights, normalize)
    if isinstance(loss, ReducedLoss):
        return entry.loss(Call(family, linear, inputs, loss.reduction, loss.backend), loss.group, loss._hint)
    return entry.loss(Call(family, linear, inputs, loss.reduction, "auto"), None, None)


class _Request(enum.Enum):
    """In place of a target."""

    PREDICTION = enum.auto()


class LinearLoss(nn.Module):
    """`nn.Linear` and `loss` in one, for outputs so wide that the prediction should never be held whole.

    The call equals `loss(F.linear(hidden, weight, bias), target, mask, weights)`. `loss` is a family's module, a
    `CustomLoss` or an `AdaptiveRobustLoss`, with a full sum or mean.

    >>> head = LinearLoss(16, 1000, fusedloss.WeightedHuberLoss())
    >>> hidden, target = torch.randn(8, 16), torch.randn(8, 1000)
    >>> torch.allclose(head(hidden, target), head.loss(head.predict(hidden), target))
    True
    """

    weight: Tensor
    bias: Tensor | None
    __call__: Callable[..., Tensor]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        loss: HeadLoss,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = _size("in_features", in_features), _size("out_features", out_features)
        if dtype is not None and dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype!r}")
        self.loss = _check(loss)
        linear = nn.Linear(self.in_features, self.out_features, bias, device, dtype)
        self._share(linear)
        if device is not None and not linear.weight.is_meta:
            self.loss.to(device)

    @classmethod
    def from_linear(cls, linear: nn.Linear, loss: HeadLoss) -> Self:
        """A head with the very parameters of `linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        if nn.parameter.is_lazy(linear.weight):
            raise ValueError("linear has no weight yet, because it is lazy; call it once first")
        if not (isinstance(linear.weight, nn.Parameter) and isinstance(linear.bias, nn.Parameter | None)):
            raise ValueError(
                "linear computes its weight or bias from other parameters, so a head cannot share them; "
                "parametrize the head instead, or use functional.linear_loss(hidden, linear.weight, linear.bias, ...)"
            )
        if type(linear).forward is not nn.Linear.forward or "forward" in vars(linear):
            raise TypeError(f"linear has its own forward, which a head would ignore, got {type(linear).__name__}")
        head = cls(linear.weight.shape[1], linear.weight.shape[0], loss, linear.bias is not None, "meta")
        head._share(linear)
        if not linear.weight.is_meta:
            head.loss.to(linear.weight.device)
        return head

    def _share(self, linear: nn.Linear) -> None:
        self.register_parameter("weight", linear.weight)  # type: ignore[arg-type]
        self.register_parameter("bias", linear.bias)

    def reset_parameters(self) -> None:
        """Initialise the weight and bias as `nn.Linear` does, and the loss's tensors too. `to_empty` needs this."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]
        if isinstance(self.loss, ReducedLoss):
            self.loss.reset_parameters()

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        normalize: Normalize | None = None,
    ) -> Tensor:
        """The loss of the prediction from `hidden`. `normalize` overrides the loss's own for this call."""
        if isinstance(target, _Request):
            layer.fitting(hidden, self.weight, self.bias)
            return nn.functional.linear(hidden, self.weight, self.bias)
        return call(hidden, self.weight, self.bias, target, self.loss, mask, weights, normalize)

    def predict(self, hidden: Tensor) -> Tensor:
        """The whole prediction. It goes through the module's call, whose hooks are what gathers a sharded weight."""
        return self(hidden, _Request.PREDICTION)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def _size(name: str, value: object) -> int:
    if not checks.is_integer(value):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if int(value) < 0:
        raise ValueError(f"{name} must be at least 0, got {value!r}")
    return int(value)
