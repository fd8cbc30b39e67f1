"""Which arguments of a user's ρ are its parameters."""

import functools
import inspect
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from ...core import checks
from .tensor_math import with_tensor_math
from .trace import Rho

# The kernels have this many slots.
MOST_PARAMETERS = 3


def name(rho: Callable[..., Tensor]) -> str:
    return name(rho.func) if isinstance(rho, functools.partial) else getattr(rho, "__name__", type(rho).__name__)


def _after_residual(rho: Callable[..., Tensor], given: Mapping[str, object]) -> list[inspect.Parameter]:
    try:
        arguments = list(inspect.signature(rho.forward if isinstance(rho, nn.Module) else rho).parameters.values())
    except ValueError:
        # Scripted functions and those of torch's C++ have no signature, so the caller's word is taken.
        return [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in given]
    if not arguments or arguments[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
        raise TypeError(f"rho must take the residual as its first argument, but {name(rho)} takes none by position")
    return [x for x in arguments[1:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def _can_vary(value: object) -> bool:
    return checks.is_real(value) or isinstance(value, Tensor)


def parameters(rho: Callable[..., Tensor], given: Mapping[str, object]) -> tuple[dict[str, object], Rho]:
    """The parameters' values by name, and ρ as a function that takes the residual and then these by position.

    An argument that is not given stays as it is if a `functools.partial` binds it, or if its default is no number.
    """
    if not callable(rho) or isinstance(rho, type):
        raise TypeError(f"rho must be a function of the residual, such as lambda r: r * r, got {rho!r}")
    arguments = _after_residual(rho, given)
    names = [x.name for x in arguments]
    if unknown := [key for key in given if key not in names]:
        takes = f"takes {', '.join(names)} after the residual" if names else "takes only the residual"
        raise TypeError(f"CustomLoss got an unexpected keyword argument {unknown[0]!r}: {name(rho)} {takes}")
    bound = rho.keywords if isinstance(rho, functools.partial) else {}
    values: dict[str, object] = {}
    for x in arguments:
        if x.name in given:
            if not _can_vary(given[x.name]):
                raise TypeError(
                    f"{x.name} must be a real number or a tensor, got {type(given[x.name]).__name__}; "
                    "fix any other argument of rho with functools.partial"
                )
            values[x.name] = given[x.name]
        elif x.default is x.empty:
            raise TypeError(f"{name(rho)} needs a value for {x.name}; pass {x.name}=... to CustomLoss")
        elif x.name not in bound and _can_vary(x.default):
            values[x.name] = x.default
    if len(values) > MOST_PARAMETERS:
        raise ValueError(
            f"rho can have at most {MOST_PARAMETERS} parameters, but {name(rho)} has {', '.join(values)}; "
            "fix the others with functools.partial"
        )
    function = with_tensor_math(rho)

    def by_position(r: Tensor, *tensors: Tensor) -> object:
        named = dict(zip(values, tensors, strict=True))
        positional = [named.pop(x.name, x.default) for x in arguments if x.kind is x.POSITIONAL_ONLY]
        return function(r, *positional, **named)

    return values, by_position
