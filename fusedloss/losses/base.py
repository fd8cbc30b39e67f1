"""What the modules share: checked attributes, and the call into the engine."""

import copy
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..core import checks
from ..core.hints import Hint
from ..core.types import Dim, Group, Normalize, Value
from ..families import Family, Parameter
from ..features import calls, samples
from ..problem.inputs import Inputs
from . import overrides
from .group import GroupReference
from .state import State, overwrite

Check = Callable[[object], object]


def check_parameter(parameter: Parameter, value: object) -> Value:
    """A number is checked now. A tensor's values are never read on the host."""
    if not isinstance(value, Tensor):
        return parameter.check(value)
    checks.tensor(parameter.name, value)
    return value


def parameter_checks(family: Family) -> dict[str, Check]:
    """Last first, since `extra_repr` shows the attributes in reverse."""
    return {parameter.name: partial(check_parameter, parameter) for parameter in reversed(family.parameters)}


def _loses_precision(tensor: Tensor, replacement: Tensor) -> bool:
    return replacement.element_size() < min(tensor.element_size(), 4)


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
    # These describe the loss, but the fused pass has formulas of its own and never calls them.
    descriptions: ClassVar[tuple[str, ...]] = ("rho", "psi")
    # Those of them that a subclass or an assignment has replaced.
    replaced: tuple[str, ...] = ()
    reduction: str
    backend: str
    _group: GroupReference | None = None
    # The values for `reset_parameters`. Shallow copies share the dict, so it is replaced and never edited.
    _starts: dict[str, Tensor] = {}
    __call__: Callable[..., Tensor]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # This package defines each description once for a class, so a second definition is an override.
        cls.replaced = tuple(name for name in cls.descriptions if sum(name in vars(c) for c in cls.__mro__) > 1)

    @property
    def group(self) -> Group:
        """The process group whose batches are joined, or None."""
        if self._group is None:
            return None
        group = self._group.get()
        if group is None:
            raise ValueError(
                "this loss's group has been destroyed, or did not come with it out of a pickle; "
                "set its .group to a live process group, or to None for a loss of this process alone"
            )
        return group

    @group.setter
    def group(self, group: Group) -> None:
        self._group = None if group is None else GroupReference(group)

    def _settings(self) -> dict[str, object]:
        """The checked attributes. Unlike a call, showing or loading them needs no live group."""
        return {name: self._group if name == "group" else getattr(self, name) for name in self.attribute_checks}

    def _ignored(self, names: tuple[str, ...], by: str) -> TypeError:
        return TypeError(
            f"{type(self).__name__} has its own {' and '.join(names)}, which the inherited {by} would ignore because "
            f"it runs built-in formulas; write a subclass whose own {by} computes the result"
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.descriptions and callable(value):
            self.replaced = tuple(dict.fromkeys((*self.replaced, name)))
        check = self.attribute_checks.get(name)
        if check is not None:
            checked = check(value)
            value = value if checked is None else checked
            self._note_start(name, value)
            # A value of the same kind keeps its place, since averaged copies pair buffers by their order.
            stores: dict[type, Container[str]]
            stores = {nn.Parameter: self._parameters, Tensor: self._buffers, nn.Module: self._modules}
            home = next((store for kind, store in stores.items() if isinstance(value, kind)), self.__dict__)
            if any(name in store and store is not home for store in (*stores.values(), self.__dict__)):
                delattr(self, name)
            if isinstance(value, Tensor) and home is self._buffers and not hasattr(self, name):
                return self.register_buffer(name, value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _note_start(self, name: str, value: object) -> None:
        """Remember an attribute's first tensor. Later ones of its shape are steps of a schedule, or loaded state."""
        start = self._starts.get(name)
        if not isinstance(value, Tensor):
            if start is not None:
                self._starts = {other: x for other, x in self._starts.items() if other != name}
        elif start is None or start.shape != value.shape:
            self._starts = {**self._starts, name: value.detach().clone()}

    def reset_parameters(self) -> None:
        """Give each tensor the value that it started with, in place. `to_empty` needs this afterwards."""
        for name, start in self._starts.items():
            if start.is_meta and not getattr(self, name).is_meta:
                raise ValueError(
                    f"{name} was given on the meta device, so it has no value to return to; "
                    "make it with device='cpu', or load a state_dict instead"
                )
        for name, start in self._starts.items():
            if is_parametrized(self, name):
                setattr(self, name, start.to(getattr(self, name), copy=True))
            else:
                overwrite(getattr(self, name), start)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.half()` on a model must not round a threshold or a latent, so casts to fewer bits only move the tensor.
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if _loses_precision(tensor, converted) else converted

        # A module that leaves a GPU must keep nothing there.
        self._starts = {name: x if x.is_meta else x.cpu() for name, x in self._starts.items()}
        return super()._apply(convert, recurse)

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            self._prepare_to_load(state_dict, prefix)
        except ValueError as error:
            # torch raises these even under `strict=False`.
            error_msgs.append(str(error))
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _prepare_to_load(self, state: State, prefix: str) -> None:
        """Fit the module and torch's copy of the state to each other, or refuse the state with a ValueError."""
        for name, own in self._settings().items():
            stored = state.get(prefix + name)
            if isinstance(stored, Tensor) and not isinstance(own, Tensor):
                # A parameter that was stored as a tensor loads into a module that was built with a number.
                setattr(self, name, stored.detach().clone())
                if isinstance(own, float):
                    start = torch.full(stored.shape, own, dtype=torch.float64, device="cpu")
                    self._starts = {**self._starts, name: start}
        for name, own in (*self._parameters.items(), *self._buffers.items()):
            stored = state.get(prefix + name)
            if isinstance(stored, Tensor) and own is not None and _loses_precision(own, stored):
                # With `assign=True` the module would take on the dtype of a checkpoint in half precision.
                state[prefix + name] = stored.to(own.dtype)

    @property
    def __deepcopy__(self) -> Callable[[dict[int, object]], Self] | None:
        # None selects Python's usual copy. `torch.compile`'s wrapper forwards this name, so a method that was always
        # there would copy the module without its wrapper.
        return self._copy if self.group is not None or is_parametrized(self) else None

    def _copy(self, memo: dict[int, object]) -> Self:
        clone = memo[id(self)] = type(self).__new__(type(self))
        # The state leaves out what `compile()` made, which is bound to the original. A parametrized class refuses to
        # give its state, so that it cannot be pickled.
        state = nn.Module.__getstate__(self) if is_parametrized(self) else self.__getstate__()
        clone.__setstate__(copy.deepcopy(state, memo))
        return clone

    def extra_repr(self) -> str:
        defaults = {"dim": None, "normalize": "weights", "group": None, "backend": "auto"}
        shown = []
        for name, value in reversed(self._settings().items()):
            if isinstance(value, Tensor):
                shown.append(f"{name}=tensor of shape {list(value.shape)}")
            elif not isinstance(value, nn.Module) and (name not in defaults or value != defaults[name]):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def curve(self) -> tuple[Family, tuple[Value, ...]]:
        """The family of ρ and the current values of its parameters."""
        raise NotImplementedError

    def _curve_with(self, given: Mapping[str, Value]) -> tuple[Family, tuple[Value, ...]]:
        """`curve`, with the parameters that a call gives in place of the module's own."""
        family, values = self.curve()
        return family, overrides.applied(self, family, values, given) if given else values

    def rho(self, r: Tensor) -> Tensor:
        """The loss at each residual r = target - y_pred."""
        family, values = self.curve()
        return calls.loss(
            family, Inputs(None, r, parameters=values, residual_name="r"), "none", None, None, self.backend
        )

    def psi(self, r: Tensor) -> Tensor:
        """The influence dρ/dr at each residual."""
        if "rho" in self.replaced and "psi" not in self.replaced:
            raise self._ignored(("rho",), "psi")
        family, values = self.curve()
        return calls.psi(family, Inputs(None, r, parameters=values, residual_name="r"), self.backend)


class ReducedLoss(Loss):
    """A loss that is summed or averaged over its elements."""

    attribute_checks = {**Loss.attribute_checks, "normalize": checks.normalizer, "dim": checks.axes}
    dim: Dim
    normalize: Normalize

    def __init__(
        self,
        reduction: str = "mean",
        *,
        dim: Dim = None,
        normalize: Normalize = "weights",
        group: Group = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        checks.options(reduction, dim, normalize, group, backend)
        self.reduction, self.dim, self.normalize, self.group, self.backend = reduction, dim, normalize, group, backend
        self._hint = Hint()

    def _posed(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        normalize: Normalize,
        given: Mapping[str, Value],
    ) -> tuple[Family, Inputs]:
        """The family of what is summed, and its inputs."""
        family, values = self._curve_with(given) if given else self.curve()
        return family, Inputs(y_pred, target, mask, weights, normalize, values)

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        normalize: Normalize | None = None,
        return_samples: bool = False,
        **parameters: Value,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The loss of `y_pred` against `target`. `normalize` and `parameters` replace the module's for this call.

        With `return_samples`, a full sum or mean comes in a pair with each sample's own loss: Σ mask · ρ over Σ mask
        for each index of the first axis, without the weights, and detached.
        """
        if self.replaced:
            raise self._ignored(self.replaced, "forward")
        normalize = self.normalize if normalize is None else normalize
        family, inputs = self._posed(y_pred, target, mask, weights, normalize, parameters)
        if return_samples:
            return samples.loss(family, inputs, self.reduction, self.dim, self.group, self.backend, self._hint)
        return calls.loss(family, inputs, self.reduction, self.dim, self.group, self.backend, self._hint)


class FamilyLoss(ReducedLoss):
    """A loss of one family, whose parameters are the module's attributes."""

    family: ClassVar[Family]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.attribute_checks = {**cls.attribute_checks, **parameter_checks(cls.family)}

    def curve(self) -> tuple[Family, tuple[Value, ...]]:
        values: tuple[Value, ...] = ()
        # This runs in every step, and before Python 3.12 a comprehension costs a call.
        for parameter in self.family.parameters:
            values += (getattr(self, parameter.name),)
        return self.family, values
