"""Drop-ins for `scipy.special.huber` and `pseudo_huber`.

The arguments broadcast as in NumPy. If either is a tensor, so is the result: differentiable, and on that tensor's
device. Numbers, lists and arrays give NumPy results. δ < 0 gives inf, and δ = 0 gives 0.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .engine import checks, dispatch, families
from .engine.families import Family

__all__ = ["huber", "pseudo_huber"]


def huber(delta: Any, r: Any, out: Any = None) -> Any:
    """r²/2 up to `delta`, then `delta` · (|r| - `delta`/2).

    >>> huber(1.0, [0.5, 3.0])
    array([0.125, 2.5  ])
    """
    return _evaluate(families.HUBER, delta, r, out)


def pseudo_huber(delta: Any, r: Any, out: Any = None) -> Any:
    """δ²(√(1 + (r/δ)²) - 1).

    >>> pseudo_huber(3.0, torch.tensor([0.0, 4.0]))
    tensor([0., 6.])
    """
    return _evaluate(families.PSEUDO_HUBER, delta, r, out)


def _evaluate(family: Family, delta: Any, r: Any, out: Any) -> Any:
    delta, r = _operand("delta", delta), _operand("r", r)
    if isinstance(out, tuple):
        (out,) = out
    if isinstance(delta, Tensor) or isinstance(r, Tensor):
        result = _on_tensors(family, *_beside_tensors(delta, r))
        if out is None:
            return result
        checks.tensor("out", out, floating=True)
        if out.shape != result.shape:
            raise ValueError(f"out must have the result's shape {list(result.shape)}, got {list(out.shape)}")
        return out.copy_(result)
    array = _on_tensors(family, *_from_arrays(delta, r)).numpy()
    if out is None:
        return array[()] if array.ndim == 0 else array
    np.copyto(out, array)
    return out


def _operand(name: str, x: Any) -> Any:
    """A tensor or Python number as it is, and anything else as an array."""
    if isinstance(x, Tensor):
        checks.tensor(name, x)
    elif type(x) not in (int, float):
        x = np.asarray(x)
        if not np.can_cast(x.dtype, np.float64):
            raise TypeError(f"{name} must hold real numbers of at most float64, got dtype {x.dtype}")
    return x


def _from_numpy(x: Any, dtype: Any) -> Tensor:
    # NumPy lets an axis of size 1 keep a negative stride, which torch refuses. The squeeze forgets it.
    return torch.from_numpy(np.require(x, dtype, ["C", "A", "W"]).squeeze().reshape(np.shape(x)))


def _beside_tensors(delta: Any, r: Any) -> tuple[Any, Tensor]:
    """`r` as a tensor of the result's dtype, which the tensors alone decide, and `delta` as a number or a tensor."""
    tensors = [x for x in (delta, r) if isinstance(x, Tensor)]
    # As in torch, a 0-d tensor's dtype counts only if no larger tensor is of floating point.
    floats = [x for x in tensors if x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.dim()] or [x.dtype for x in floats] or [torch.get_default_dtype()]
    dtype, device = torch.promote_types(dtypes[0], dtypes[-1]), tensors[0].device
    if isinstance(delta, np.ndarray):
        delta = _from_numpy(delta, np.float64).to(device)
    if isinstance(r, np.ndarray):
        r = _from_numpy(r, np.float64).to(device)
    return delta, r.to(dtype) if isinstance(r, Tensor) else torch.full((), r, dtype=dtype, device=device)


def _from_arrays(delta: Any, r: Any) -> tuple[Any, Tensor]:
    """The same for NumPy's kinds of input, with SciPy's choice of float32 or float64."""
    kinds = [x.dtype if isinstance(x, np.ndarray) else type(x) for x in (delta, r)]
    dtype = np.promote_types(np.hypot.resolve_dtypes((*kinds, None))[-1], np.float32)
    delta, r = _from_numpy(delta, dtype), _from_numpy(r, dtype)
    return delta.item() if delta.dim() == 0 else delta, r


def _on_tensors(family: Family, delta: Any, r: Tensor) -> Tensor:
    dtype = torch.promote_types(r.dtype, torch.float32)
    low, high = family.parameters[0].bounds(dtype)
    if not isinstance(delta, Tensor):
        if low <= delta <= min(high, torch.finfo(dtype).max):
            return dispatch.loss(family, [None, r, None, None, "weights", delta], "none", None, "auto", None, "r")
        delta = torch.tensor(delta, dtype=torch.float64).to(r.device, dtype)
    try:
        shape = torch.broadcast_shapes(delta.shape, r.shape)
    except RuntimeError:
        raise ValueError(f"delta and r must broadcast, got shapes {list(delta.shape)} and {list(r.shape)}") from None
    delta, r = (x[(None,) * (len(shape) - x.dim())] for x in (delta.to(dtype), r))
    # A y_pred of zeros gives the loss the axes that only delta has.
    inputs = [r.new_zeros(()).expand(delta.shape), r, ~(delta <= 0), None, "weights", delta.clamp(min=low)]
    return dispatch.loss(family, inputs, "none", None, "auto", None).masked_fill(delta < 0, math.inf)
