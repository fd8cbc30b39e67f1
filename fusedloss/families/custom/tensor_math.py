"""Let a user's ρ call `math.log(c)` and its like on a parameter, which is traced as a tensor.

`math` would read the tensor's value, and it cannot be hooked. So ρ runs as a copy to which `math` is a stand-in.
Neither the user's module nor `math` itself is changed.
"""

import functools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace

import torch
from torch import Tensor

from ...core.arithmetic import as_tensor
from ...core.types import Operand

# A shared name is not enough: `remainder` and `isclose` mean something else in torch.
_SAME_IN_TORCH = (
    *("sqrt", "pow", "hypot", "exp", "exp2", "expm1", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "trunc", "fmod", "copysign", "isfinite", "isinf", "isnan"),
)
_TWINS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH},
    "fabs": torch.abs,
    "log": lambda x, base=None: x.log() if base is None else x.log() / base.log(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
}


def _for_tensors(function: BuiltinFunctionType) -> Callable[..., object]:
    def either(*args: Operand, **kwargs: object) -> object:
        like = next((x for x in args if isinstance(x, Tensor)), None)
        twin = _TWINS.get(function.__name__)
        return function(*args, **kwargs) if like is None or twin is None else twin(*(as_tensor(like, x) for x in args))

    return either


def _is_users(function: FunctionType) -> bool:
    """torch must meet its own functions as they are, since it looks them up."""
    return function.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "fusedloss")


def _swapped(value: object) -> object:
    if value is math:
        return SimpleNamespace(**{name: _swapped(x) for name, x in vars(math).items()})
    if type(value) is BuiltinFunctionType and value.__self__ is math:
        return _for_tensors(value)
    if type(value) is FunctionType and _is_users(value):
        # A helper is copied only if it is called.
        return functools.wraps(value)(lambda *args, **kwargs: with_tensor_math(value)(*args, **kwargs))
    return value


def _swapped_cell(cell: CellType) -> CellType:
    if cell == CellType():
        return cell
    value = _swapped(cell.cell_contents)
    return cell if value is cell.cell_contents else CellType(value)


def with_tensor_math(function: Callable[..., object]) -> Callable[..., object]:
    """A copy of a function, to which and to whose helpers the functions of `math` also take tensors."""
    if isinstance(function, functools.partial):
        return functools.partial(with_tensor_math(function.func), *function.args, **function.keywords)
    if isinstance(function, MethodType):
        return MethodType(with_tensor_math(function.__func__), function.__self__)
    if not isinstance(function, FunctionType):
        # An object of a class with its own `__call__`.
        call = vars(type(function)).get("__call__")
        return with_tensor_math(MethodType(call, function)) if isinstance(call, FunctionType) else function
    if not _is_users(function):
        return function
    names = {name: _swapped(x) for name, x in list(function.__globals__.items())}
    cells = tuple(map(_swapped_cell, function.__closure__ or ()))
    twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
