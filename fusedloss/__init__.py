"""Robust regression losses for PyTorch, fused into one pass over memory."""

from typing import TYPE_CHECKING

from . import functional as functional
from . import losses as losses
from . import nn as nn
from . import special as special
from . import testing as testing
from .core.watch import explain as explain
from .losses import AdaptiveRobustLoss as AdaptiveRobustLoss
from .losses import CustomLoss as CustomLoss
from .losses import CVaRLoss as CVaRLoss
from .losses import LinearLoss as LinearLoss
from .losses import NormLoss as NormLoss
from .losses import TrimmedLoss as TrimmedLoss
from .losses.families import *  # noqa: F403

__version__ = "0.2.0"

# A type checker cannot read a computed list, and finds the public names from the imports.
if not TYPE_CHECKING:
    __all__ = [*losses.__all__, "explain", "functional", "losses", "nn", "special", "testing"]
