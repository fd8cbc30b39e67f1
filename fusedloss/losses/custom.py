"""A loss from a ρ of the user's own."""

from collections.abc import Callable

from torch import Tensor

from .. import families
from ..core.types import Dim, Group, Normalize, Value
from ..families.custom import CustomFamily, family_of
from .base import FamilyLoss, parameter_checks

# A call could not tell a parameter with one of these names from its own argument.
_CALL_ARGUMENTS = "y_pred", "target", "mask", "weights", "return_samples"


class CustomLoss(FamilyLoss):
    """The loss ρ(target - y_pred) for any elementwise torch function `rho`, in one pass like the built-in losses.

    `rho` takes the residual and up to three parameters. Each is given here by its name, as a number, a tensor or an
    `nn.Parameter`, and becomes an attribute. The function is traced now, with its derivatives, and never called again.

    >>> def berhu(r, c):
    ...     return torch.where(r.abs() <= c, r.abs(), (r * r + c * c) / (2 * c))
    >>> CustomLoss(berhu, c=1.0)(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]))
    tensor(3.8333)
    """

    # Each instance has its own.
    family = families.IDENTITY

    def __init__(
        self,
        rho: Callable[..., Tensor],
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
        **parameters: Value,
    ) -> None:
        super().__init__(reduction, dim=dim, normalize=normalize, group=group, backend=backend)
        family, values = family_of(rho, parameters)
        for name in values:
            if name in _CALL_ARGUMENTS or name in self.attribute_checks or hasattr(self, name):
                raise ValueError(f"a parameter of rho cannot be named {name!r}, which CustomLoss uses; rename it")
        vars(self).update(family=family, attribute_checks={**self.attribute_checks, **parameter_checks(family)})
        for name, value in values.items():
            setattr(self, name, value)

    def extra_repr(self) -> str:
        assert isinstance(self.family, CustomFamily)
        return f"{self.family.definition.name}, {super().extra_repr()}"
