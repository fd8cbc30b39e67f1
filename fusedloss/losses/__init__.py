"""The losses as modules, with the class names, constructors and call of `torchregress.losses`."""

from .adaptive import AdaptiveRobustLoss
from .cvar import CVaRLoss
from .families import (
    BarronLoss,
    CauchyLoss,
    CharbonnierLoss,
    ExpectileLoss,
    LogCoshLoss,
    PseudoHuberLoss,
    QuantileHuberLoss,
    QuantileLoss,
    TukeyBiweightLoss,
    WeightedHuberLoss,
    WeightedL1Loss,
    WeightedMAELoss,
    WeightedMSELoss,
    WeightedSmoothL1Loss,
)

__all__ = [
    "AdaptiveRobustLoss",
    "BarronLoss",
    "CVaRLoss",
    "CauchyLoss",
    "CharbonnierLoss",
    "ExpectileLoss",
    "LogCoshLoss",
    "PseudoHuberLoss",
    "QuantileHuberLoss",
    "QuantileLoss",
    "TukeyBiweightLoss",
    "WeightedHuberLoss",
    "WeightedL1Loss",
    "WeightedMAELoss",
    "WeightedMSELoss",
    "WeightedSmoothL1Loss",
]
