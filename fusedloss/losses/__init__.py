"""The losses as modules, with the class names, constructors and call of `torchregress.losses`."""

from typing import TYPE_CHECKING

from .adaptive import AdaptiveRobustLoss as AdaptiveRobustLoss
from .custom import CustomLoss as CustomLoss
from .cvar import CVaRLoss as CVaRLoss
from .families import *  # noqa: F403
from .linear import LinearLoss as LinearLoss
from .norm import NormLoss as NormLoss
from .trimmed import TrimmedLoss as TrimmedLoss

# A type checker cannot read a computed list, and finds the public names from the imports.
if not TYPE_CHECKING:
    __all__ = [name for name in dir() if name.endswith("Loss")]
