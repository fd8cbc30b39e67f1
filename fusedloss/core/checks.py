"""Checks of single arguments, shared by the functions and by the modules' attributes."""

import math
import numbers
import sys
from typing import SupportsFloat, SupportsInt, TypeGuard

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64)
_REALS = (*FLOATS, *_INTEGERS, torch.bool)

REDUCTIONS = ("none", "sum", "mean")
BACKENDS = ("auto", "torch", "triton")
TAILS = ("ceil", "exact")
NORMALIZERS = ("weights", "valid", "numel")


def is_real(value: object) -> TypeGuard[SupportsFloat]:
    return isinstance(value, (int, float, numbers.Real, torch.SymInt, torch.SymFloat)) and not isinstance(value, bool)


def real(name: str, value: object) -> float:
    if not is_real(value):
        raise TypeError(f"{name} must be a real number or a tensor, got {type(value).__name__}")
    if isinstance(value, int) and not torch.compiler.is_compiling() and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value)


def choice(name: str, value: object, options: tuple[str, ...], others: str = "") -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(repr(x) for x in options)}{others}, got {value!r}")


def is_integer(value: object) -> TypeGuard[SupportsInt]:
    return isinstance(value, (int, numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def tensor(name: str, value: object, *, floating: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}; convert it with torch.as_tensor")
    if value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got a nested one; join its rows with torch.cat({name}.unbind()), "
            f"or pad it with {name}.to_padded_tensor(0.0) and mask the padding"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {value.layout} one; convert it with .to_dense()")
    if value.dtype not in (FLOATS if floating else _REALS):
        allowed = "float16, bfloat16, float32 or float64" + ("" if floating else ", an integer or bool")
        raise TypeError(f"{name} must have dtype {allowed}, got {value.dtype}")
    return value


def same_device(name: str, value: Tensor, lead_name: str, lead: Tensor) -> None:
    if value.device != lead.device:
        raise ValueError(
            f"{name} must be on the device of {lead_name}, {lead.device}, got {value.device}; move it there with .to()"
        )


def normalizer(value: object) -> None:
    if isinstance(value, Tensor):
        tensor("normalize", value)
        if value.dim():
            raise ValueError(f"normalize must be a 0-d tensor, got shape {list(value.shape)}; use .sum() or .squeeze()")
    elif isinstance(value, str) or value is None:
        if value not in NORMALIZERS:
            raise ValueError(f"normalize must be 'weights', 'valid', 'numel', a number or a 0-d tensor, got {value!r}")
    elif not is_integer(value) and not -math.inf < real("normalize", value) < math.inf:
        raise ValueError(f"normalize must be a finite number, got {value!r}")


def axes(dim: object) -> None:
    if dim is not None:
        given = dim if isinstance(dim, (tuple, list)) else (dim,)
        if not all(is_integer(axis) for axis in given):
            raise TypeError(f"dim must be an int or a tuple of ints, got {dim!r}")
        if not given:
            raise ValueError(f"dim must name at least one axis, got {dim!r}; use dim=None to reduce them all")


def process_group(group: object) -> None:
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group or None, got {type(group).__name__}")


def options(reduction: str, dim: object, normalize: object, group: object, backend: str) -> None:
    """The options that every loss takes, alone and together."""
    choice("reduction", reduction, REDUCTIONS)
    choice("backend", backend, BACKENDS)
    normalizer(normalize)
    axes(dim)
    process_group(group)
    if dim is not None and reduction == "none":
        raise ValueError(f"dim={dim!r} needs reduction='mean' or 'sum', got reduction='none'")
    if reduction != "mean" and not (isinstance(normalize, str) and normalize == "weights"):
        raise ValueError(f"normalize={normalize!r} needs reduction='mean', got reduction={reduction!r}")
    if group is not None and (reduction == "none" or dim is not None):
        raise ValueError(f"group needs a full 'mean' or 'sum', got reduction={reduction!r} and dim={dim!r}")


def number(name: str, value: object) -> float:
    """An argument that cannot be a tensor."""
    if not is_real(value):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    return real(name, value)


def _fraction_tensor(name: str, value: Tensor) -> Tensor:
    """Its value is never read on the host."""
    tensor(name, value, floating=True)
    if value.numel() != 1:
        raise ValueError(f"{name} must be a number or a tensor of one element, got shape {list(value.shape)}")
    if value.requires_grad:
        raise ValueError(f"{name} sets a count and cannot be learned, got a tensor that requires a gradient; detach it")
    return value


def tail_fraction(alpha: object) -> Tensor | float:
    if type(alpha) is not float and isinstance(alpha, Tensor):
        return _fraction_tensor("alpha", alpha)
    fraction = real("alpha", alpha)
    if not 0 < fraction <= 1:
        raise ValueError(f"alpha must be above 0 and at most 1, got {alpha!r}")
    return fraction


def dropped_fraction(name: str, value: object) -> Tensor | float:
    if type(value) is not float and isinstance(value, Tensor):
        return _fraction_tensor(name, value)
    fraction = real(name, value)
    if not 0 <= fraction < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}")
    return fraction


def tail_length(k: object) -> int:
    if not is_integer(k):
        raise TypeError(f"k must be an integer, got {type(k).__name__}")
    if int(k) < 1:
        raise ValueError(f"k must be at least 1, got {k!r}")
    return int(k)
