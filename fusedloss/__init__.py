"""Robust regression losses for PyTorch, fused into one pass over memory."""

from . import functional, losses, nn, special, testing
from .losses import (
    AdaptiveRobustLoss,
    BarronLoss,
    CauchyLoss,
    CharbonnierLoss,
    CVaRLoss,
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

__version__ = "0.1.0"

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
    "functional",
    "losses",
    "nn",
    "special",
    "testing",
]
