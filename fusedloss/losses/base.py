"""What the modules share: checked attributes, and the call into the engine."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..engine import calls, checks, dispatch
from ..engine.families import Family, Parameter
from ..engine.hints import Hint
from ..engine.types import Dim, Group, Normalize, Value

Check = Callable[[Any], Any]


def check_parameter(parameter: Parameter, value: Any) -> Value:
    """A number is checked now. A tensor's values are never read on the host."""
    if not isinstance(value, Tensor):
        return parameter.check(value)
    checks.tensor(parameter.name, value)
    return value


class Loss(nn.Module):
    """A module whose options and parameters are checked whenever they are set.

    One that is given as a tensor becomes a buffer, or a parameter if it is an `nn.Parameter`.
    """

    # By attribute. A check may return the form in which to keep the value.
    attribute_checks: ClassVar[dict[str, Check]] = {
        "reduction": partial(checks.choice, "reduction", options=checks.REDUCTIONS),
        "backend": partial(checks.choice, "backend", options=checks.BACKENDS),
        "group": checks.process_group,
    }
    reduction: str
    group: Group
    backend: str
    __call__: Callable[..., Tensor]

    def __setattr__(self, name: str, value: Any) -> None:
        check = self.attribute_checks.get(name)
        if check is not None:
            checked = check(value)
            value = value if checked is None else checked
            # A value of the same kind keeps its place, since averaged copies pair buffers by their order.
            stores: dict[type, Any] = {nn.Parameter: self._parameters, Tensor: self._buffers, nn.Module: self._modules}
            home = next((store for kind, store in stores.items() if isinstance(value, kind)), self.__dict__)
            if any(name in store and store is not home for store in (*stores.values(), self.__dict__)):
                delattr(self, name)
            if home is self._buffers and not hasattr(self, name):
                return self.register_buffer(name, value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.half()` on a model must not round a threshold or a latent, so casts to fewer bits only move the tensor.
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if self._loses_precision(tensor, converted.dtype) else converted

        return super()._apply(convert, recurse)

    def _loses_precision(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return dtype.itemsize < min(tensor.element_size(), 4)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # A parameter that was stored as a tensor loads into a module that was built with a number.
        for name in self.attribute_checks:
            if prefix + name in state_dict and not isinstance(getattr(self, name), Tensor):
                setattr(self, name, state_dict[prefix + name].detach().clone())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so copies share it.
        memo[id(self.group)] = self.group
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return clone

    def extra_repr(self) -> str:
        defaults = {"dim": None, "normalize": "weights", "group": None, "backend": "auto"}
        shown = []
        for name in reversed(self.attribute_checks):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                shown.append(f"{name}=tensor of shape {list(value.shape)}")
            elif not isinstance(value, nn.Module) and (name not in defaults or value != defaults[name]):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def curve(self) -> tuple[Family, list[Value]]:
        """The family of ρ and the current values of its parameters."""
        raise NotImplementedError

    def rho(self, r: Tensor) -> Tensor:
        """The loss at each residual r = target - y_pred."""
        family, values = self.curve()
        return dispatch.loss(family, [None, r, None, None, "weights", *values], "none", None, self.backend, None, "r")

    def psi(self, r: Tensor) -> Tensor:
        """The influence dρ/dr at each residual."""
        family, values = self.curve()
        return dispatch.psi(family, [None, r, None, None, "weights", *values], self.backend)


class ReducedLoss(Loss):
    """A loss that is summed or averaged over its elements."""

    attribute_checks = {**Loss.attribute_checks, "normalize": checks.normalizer, "dim": checks.axes}
    dim: Dim
    normalize: Normalize

    def __init__(self, reduction: str, dim: Dim, normalize: Normalize, group: Group, backend: str) -> None:
        super().__init__()
        checks.options(reduction, dim, normalize, group, backend)
        self.reduction, self.dim, self.normalize, self.group, self.backend = reduction, dim, normalize, group, backend
        self._hint = Hint()

    def terms(self, inputs: list[Any]) -> tuple[Family, list[Value]]:
        """The family and parameters of what is summed."""
        return self.curve()

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        normalize: Normalize | None = None,
    ) -> Tensor:
        """The loss of `y_pred` against `target`. `normalize` overrides the module's for this call."""
        inputs = [y_pred, target, mask, weights, self.normalize if normalize is None else normalize]
        family, values = self.terms(inputs)
        return calls.loss(family, inputs + values, self.reduction, self.dim, self.group, self.backend, self._hint)


class FamilyLoss(ReducedLoss):
    """A loss of one family, whose parameters are the module's attributes."""

    family: ClassVar[Family]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = {parameter.name: partial(check_parameter, parameter) for parameter in reversed(cls.family.parameters)}
        cls.attribute_checks = {**cls.attribute_checks, **own}

    def curve(self) -> tuple[Family, list[Value]]:
        return self.family, [getattr(self, parameter.name) for parameter in self.family.parameters]
