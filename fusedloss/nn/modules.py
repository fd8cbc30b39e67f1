"""Drop-ins for the regression losses of `torch.nn`. Each subclasses its original and replaces only `forward`.

TorchScript cannot hold our engine. It compiles only the first branch of each `forward`, which is in torch alone.
"""

import torch
from torch import Tensor

from .. import families
from ..core.hints import Hint
from . import adapter, gaussian


class _Hinted(torch.nn.Module):
    """Keeps the hint out of a pickle, so that `torch.load` has only the module's own class to trust."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_hint"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({**state, "_hint": Hint()})


class MSELoss(_Hinted, torch.nn.MSELoss):
    """`torch.nn.MSELoss`.

    >>> MSELoss()(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(5.)
    """

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__(size_average, reduce, reduction)
        self._hint = Hint()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.nn.functional.mse_loss(input, target, reduction=self.reduction)
        return adapter.loss(families.MSE, input, target, self.reduction, None, self._hint)


class L1Loss(_Hinted, torch.nn.L1Loss):
    """`torch.nn.L1Loss`.

    >>> L1Loss()(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(2.)
    """

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__(size_average, reduce, reduction)
        self._hint = Hint()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.nn.functional.l1_loss(input, target, reduction=self.reduction)
        return adapter.loss(families.L1, input, target, self.reduction, None, self._hint)


class HuberLoss(_Hinted, torch.nn.HuberLoss):
    """`torch.nn.HuberLoss`.

    >>> HuberLoss()(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(1.5000)
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction, delta)
        self._hint = Hint()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.nn.functional.huber_loss(input, target, reduction=self.reduction, delta=self.delta)
        return adapter.loss(families.HUBER, input, target, self.reduction, None, self._hint, self.delta)


class SmoothL1Loss(_Hinted, torch.nn.SmoothL1Loss):
    """`torch.nn.SmoothL1Loss`.

    >>> SmoothL1Loss(beta=2.0)(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(1.1250)
    """

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction, beta)
        self._hint = Hint()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.nn.functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)
        return adapter.loss(families.SMOOTH_L1, input, target, self.reduction, None, self._hint, self.beta)


class GaussianNLLLoss(_Hinted, torch.nn.GaussianNLLLoss):
    """`torch.nn.GaussianNLLLoss`. A negative entry in `var` gives NaN, so the host never waits.

    >>> GaussianNLLLoss()(torch.zeros(2), torch.tensor([1.0, 3.0]), torch.tensor([1.0, 4.0]))
    tensor(1.1591)
    """

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(full=full, eps=eps, reduction=reduction)
        self._hint = Hint()

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        if torch.jit.is_scripting():
            return gaussian.scripted(input, target, var, self.full, self.eps, self.reduction)
        return gaussian.loss(input, target, var, self.full, self.eps, self.reduction, self._hint)
