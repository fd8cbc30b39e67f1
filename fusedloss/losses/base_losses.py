"""Base losses: the modules that supply a ρ and its parameters to another loss, which ignores their other options."""

import torch

from .. import families, nn
from ..core import checks
from ..core.types import Value
from ..families import Family
from .base import FamilyLoss, Loss

# The families that a loss with attributes for their parameters lets its user choose by name.
NAMED = {
    "mse": families.MSE,
    "mae": families.L1,
    "huber": families.HUBER,
    "pseudo_huber": families.PSEUDO_HUBER,
    "log_cosh": families.LOG_COSH,
    "cauchy": families.CAUCHY,
    "tukey": families.TUKEY_BIWEIGHT,
}
# The classes of `fusedloss.nn` are subclasses of these. Their attributes have the names of the families' parameters.
_OF_TORCH = {
    torch.nn.MSELoss: families.MSE,
    torch.nn.L1Loss: families.L1,
    torch.nn.HuberLoss: families.HUBER,
    torch.nn.SmoothL1Loss: families.SMOOTH_L1,
}
BaseLoss = FamilyLoss | torch.nn.MSELoss | torch.nn.L1Loss | torch.nn.HuberLoss | torch.nn.SmoothL1Loss


def overrides(base: torch.nn.Module) -> list[str]:
    """The methods that make `base` compute something other than its family's ρ."""
    known = (FamilyLoss, *_OF_TORCH, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
    found = list(base.replaced) if isinstance(base, Loss) else []
    for name in ("__call__", "forward"):
        if name in vars(base) or all(getattr(type(base), name) is not getattr(cls, name) for cls in known):
            found.append(name)
    return found


def check(base: object, argument: str = "base_loss") -> BaseLoss:
    if not isinstance(base, BaseLoss):
        raise TypeError(
            f"{argument} must be a module of one family such as WeightedHuberLoss(), got {type(base).__name__}"
        )
    if own := overrides(base):
        raise TypeError(
            f"{argument} has its own {' and '.join(own)}, which would be ignored because only its family's "
            f"formulas are run; for a tail, pass the unreduced losses of {type(base).__name__} to functional.cvar"
        )
    return base


def check_name_or_module(base: object) -> str | BaseLoss:
    if isinstance(base, BaseLoss):
        return check(base)
    if not isinstance(base, str):
        raise TypeError(
            f"base_loss must be a name such as 'huber' or a module of one family such as WeightedHuberLoss(), "
            f"got {type(base).__name__}"
        )
    checks.choice("base_loss", base.lower(), tuple(NAMED), ", or a family's module such as CauchyLoss()")
    return base.lower()


def curve(base: BaseLoss, argument: str = "base_loss") -> tuple[Family, tuple[Value, ...]]:
    """The family of a base loss that has passed `check`, and the current values of its parameters."""
    if "forward" in base.__dict__ or (isinstance(base, FamilyLoss) and base.replaced):
        # These can be assigned after the check.
        check(base, argument)
    if isinstance(base, FamilyLoss):
        return base.curve()
    family = next(family for cls, family in _OF_TORCH.items() if isinstance(base, cls))
    return family, tuple([getattr(base, parameter.name) for parameter in family.parameters])


def reset_parameters(base: str | BaseLoss) -> None:
    """A name has no parameters to reset, and nor has a module of torch's."""
    if isinstance(base, FamilyLoss):
        base.reset_parameters()
