"""Drop-ins for the regression losses of `torch.nn`."""

from . import functional
from .modules import GaussianNLLLoss, HuberLoss, L1Loss, MSELoss, SmoothL1Loss

__all__ = ["GaussianNLLLoss", "HuberLoss", "L1Loss", "MSELoss", "SmoothL1Loss", "functional"]
