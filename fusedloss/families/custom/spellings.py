"""Calls that are spelled with simple tensor operations while a user's ρ is traced.

`r.clamp(0, c)` and `F.softplus(r, beta=c)` want a Python number, but a parameter is traced as a tensor, so that it can
vary and be learned. Other forms in `torch.nn.functional` are here because the fused pass has no operator for them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.arithmetic import as_tensor
from ...core.types import Operand


class Tracer(Protocol):
    def is_constant(self, x: Tensor) -> bool: ...

    def is_parameter(self, x: Tensor) -> bool:
        """Whether it depends on the parameters and not on the residual."""

    def forbid(self, x: Tensor) -> None:
        """Refuse any operator that is given this tensor."""


class Refusal(ValueError):
    """A function that cannot be a ρ."""


def _clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """torch wants two numbers or two tensors."""
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return torch.clamp(input, *(None if x is None else as_tensor(input, x) for x in (min, max)))
    return torch.clamp(input, min, max)


def _softplus(input: Tensor, beta: Operand = 1.0, threshold: Operand = 20.0) -> Tensor:
    x = input if isinstance(beta, float) and beta == 1 else input * beta
    curve = torch.where(x > threshold, 0, x).exp().log1p()
    return torch.where(x > threshold, input, curve if x is input else curve / beta)


def _huber(input: Tensor, target: Tensor, reduction: str, delta: Operand, weight: Tensor | None = None) -> Tensor:
    r = input - target
    losses = torch.where(r.abs() < delta, 0.5 * r * r, delta * (r.abs() - 0.5 * delta))
    return _unreduced(losses if weight is None else losses * weight, reduction)


def _smooth_l1(input: Tensor, target: Tensor, reduction: str, beta: Operand, **deprecated: object) -> Tensor:
    r = input - target
    return _unreduced(torch.where(r.abs() < beta, 0.5 * r * r / beta, r.abs() - 0.5 * beta), reduction)


def _unreduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction != "none":
        raise Refusal(f"rho must be elementwise, but it calls a loss with reduction={reduction!r}; pass it 'none'")
    return losses


def _mse(input: Tensor, target: Tensor, reduction: str, weight: Tensor | None = None, **deprecated: object) -> Tensor:
    losses = (input - target).square()
    return _unreduced(losses if weight is None else losses * weight, reduction)


def _hardtanh(input: Tensor, min_val: Operand, max_val: Operand) -> Tensor:
    """Unlike `clamp`, it has no slope at its bounds."""
    return torch.where(input <= min_val, min_val, torch.where(input >= max_val, max_val, input))


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *args, **kwargs: input.copy_(function(input.clone(), *args, **kwargs))


def _activation(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, inplace=False, **options: (_in_place(function) if inplace else function)(input, **options)


def _masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return torch.where(mask, value, input)


_RESPELLED: dict[object, Callable[..., Tensor]] = {
    **dict.fromkeys((torch.clamp, torch.clip, Tensor.clamp, Tensor.clip), _clamp),
    **dict.fromkeys((torch.masked_fill, Tensor.masked_fill), _masked_fill),
    **dict.fromkeys((torch.clamp_, torch.clip_, Tensor.clamp_, Tensor.clip_), _in_place(_clamp)),
    Tensor.masked_fill_: _in_place(_masked_fill),
    F.softplus: _softplus,
    F.huber_loss: _huber,
    F.smooth_l1_loss: _smooth_l1,
    F.mse_loss: _mse,
    F.logsigmoid: lambda input: -_softplus(-input, threshold=40.0),
    F.leaky_relu: _activation(lambda x, negative_slope: torch.where(x > 0, x, x * negative_slope)),
    F.hardtanh: _activation(_hardtanh),
    F.relu6: _activation(lambda x: _hardtanh(x, 0.0, 6.0)),
    F.silu: _activation(lambda x: x * x.sigmoid()),
}
# These make a tensor of the number at this position.
_FILLS = {torch.tensor: 0, Tensor.new_tensor: 1, torch.full_like: 1, torch.full: 1, Tensor.new_full: 2}
_READS = Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__


class Respelling(TorchFunctionMode):
    """Also refuses to let the value of a tensor out into Python, unless it is a constant."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in (Tensor.__bool__, *_READS) and isinstance(args[0], Tensor) and not self.tracer.is_constant(args[0]):
            if func is Tensor.__bool__:
                raise Refusal(
                    "rho must not branch on a value, as if, and, or, min() and max() do; "
                    "use torch.where, &, |, torch.minimum or clamp"
                )
            raise Refusal(
                "rho must not read a value into Python or NumPy, as float() and .item() do; "
                "use torch's functions, such as torch.log"
            )
        if func in _FILLS:
            value = args[_FILLS[func]] if len(args) > _FILLS[func] else (kwargs or {}).get("fill_value")
            if isinstance(value, Tensor) and self.tracer.is_parameter(value):
                return value.clone()
        return _RESPELLED.get(func, func)(*args, **(kwargs or {}))


class StandIns(Respelling):
    """Also gets parameters past torch's check of a call's arguments, which comes before any mode.

    In place of a number that check takes only a 0-d tensor without a gradient. So the function is handed such a
    stand-in for each parameter, and for all that it computes from them alone, and each call gets the real ones back.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._real: dict[int, tuple[Tensor, Tensor]] = {}

    def stand_in(self, x: Tensor) -> Tensor:
        stand_in = x.new_full((), math.nan)
        self._real[id(stand_in)] = x, stand_in
        # Compiled code does not come through this mode, and so would compute with the stand-in itself.
        self.tracer.forbid(stand_in)
        return stand_in

    def real(self, x: object) -> object:
        return self._real[id(x)][0] if id(x) in self._real else x

    def _is_nested_in(self, x: object) -> bool:
        return isinstance(x, list | tuple) and any(id(entry) in self._real or self._is_nested_in(entry) for entry in x)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if any(self._is_nested_in(x) for x in (*args, *kwargs.values())):
            raise Refusal("rho must not put a parameter in a list, as torch.tensor([c]) does; use it as it is")
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        swaps = any(id(x) in self._real for x in tensors)
        if swaps and not torch.is_grad_enabled():
            # An autograd function would have been given the stand-in, and so would lose the parameter's gradient.
            raise Refusal("rho must not use a parameter both as a number and under no_grad or an autograd function")
        args, kwargs = tuple(map(self.real, args)), {name: self.real(x) for name, x in kwargs.items()}
        result = super().__torch_function__(func, types, args, kwargs)
        if swaps and isinstance(result, Tensor) and result.is_floating_point() and not any(x.dim() for x in tensors):
            return self.stand_in(result)
        return result
