"""One module for each family. `fusedloss.functional` describes the arguments."""

from dataclasses import replace
from typing import TYPE_CHECKING

from .. import families
from ..core.types import Dim, Group, Normalize, Value
from .base import FamilyLoss, check_parameter


class WeightedMSELoss(FamilyLoss):
    """`functional.mse_loss` as a module.

    >>> WeightedMSELoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(6.7500)
    """

    family = families.MSE


class WeightedL1Loss(FamilyLoss):
    """`functional.l1_loss` as a module.

    >>> WeightedL1Loss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(2.1667)
    """

    family = families.L1


WeightedMAELoss = WeightedL1Loss


class WeightedHuberLoss(FamilyLoss):
    """`functional.huber_loss` as a module.

    >>> WeightedHuberLoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(1.7083)
    """

    family = families.HUBER

    def __init__(
        self,
        reduction: str = "mean",
        delta: Value = 1.0,
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.delta = delta


class WeightedSmoothL1Loss(FamilyLoss):
    """`functional.smooth_l1_loss` as a module.

    >>> WeightedSmoothL1Loss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(1.7083)
    """

    family = families.SMOOTH_L1

    def __init__(
        self,
        reduction: str = "mean",
        beta: Value = 1.0,
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.beta = beta


class PseudoHuberLoss(FamilyLoss):
    """`functional.pseudo_huber_loss` as a module.

    >>> PseudoHuberLoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(1.4924)
    """

    family = families.PSEUDO_HUBER

    def __init__(
        self,
        delta: Value = 1.0,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.delta = delta


class CauchyLoss(FamilyLoss):
    """`functional.cauchy_loss` as a module. `scale` is another name for `c`, which defaults to 1.

    >>> CauchyLoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(1.5553)
    """

    family = families.CAUCHY

    def __init__(
        self,
        c: Value | None = None,
        scale: Value | None = None,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        if c is not None and scale is not None:
            raise ValueError(f"scale is another name for c, so give only one, got c={c!r} and scale={scale!r}")
        if scale is None:
            self.c = 1.0 if c is None else c
        else:
            self.scale = scale

    @property
    def scale(self) -> Value:
        return self.c

    @scale.setter
    def scale(self, value: Value) -> None:
        self.c = check_parameter(replace(self.family.parameters[0], name="scale"), value)

    def __setattr__(self, name: str, value: object) -> None:
        # `nn.Module` would register an `nn.Parameter` under this name and never reach the property.
        (object.__setattr__ if name == "scale" else FamilyLoss.__setattr__)(self, name, value)


class TukeyBiweightLoss(FamilyLoss):
    """`functional.tukey_biweight_loss` as a module.

    >>> TukeyBiweightLoss(c=3.0)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(0.9548)
    """

    family = families.TUKEY_BIWEIGHT

    def __init__(
        self,
        c: Value = 4.685,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.c = c


class BarronLoss(FamilyLoss):
    """`functional.barron_loss` as a module.

    >>> BarronLoss(alpha=-2.0)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(0.9059)
    """

    family = families.BARRON

    def __init__(
        self,
        alpha: Value = 1.0,
        scale: Value = 1.0,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.alpha = alpha
        self.scale = scale


class LogCoshLoss(FamilyLoss):
    """`functional.log_cosh_loss` as a module.

    >>> LogCoshLoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(1.5841)
    """

    family = families.LOG_COSH

    def __init__(
        self,
        scale: Value = 1.0,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.scale = scale


class CharbonnierLoss(FamilyLoss):
    """`functional.charbonnier_loss` as a module.

    >>> CharbonnierLoss()(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(2.1667)
    """

    family = families.CHARBONNIER

    def __init__(
        self,
        eps: Value = 1e-3,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.eps = eps


class QuantileLoss(FamilyLoss):
    """`functional.quantile_loss` as a module.

    >>> QuantileLoss(quantile=0.75)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(0.9583)
    """

    family = families.QUANTILE

    def __init__(
        self,
        quantile: Value = 0.5,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.quantile = quantile


class ExpectileLoss(FamilyLoss):
    """`functional.expectile_loss` as a module.

    >>> ExpectileLoss(expectile=0.75)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(4.7917)
    """

    family = families.EXPECTILE

    def __init__(
        self,
        expectile: Value = 0.5,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.expectile = expectile


class QuantileHuberLoss(FamilyLoss):
    """`functional.quantile_huber_loss` as a module.

    >>> QuantileHuberLoss(quantile=0.75)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(0.6979)
    """

    family = families.QUANTILE_HUBER

    def __init__(
        self,
        quantile: Value = 0.5,
        delta: Value = 1.0,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        self.quantile = quantile
        self.delta = delta


if not TYPE_CHECKING:
    __all__ = [name for name in dir() if name.endswith("Loss") and name != "FamilyLoss"]
