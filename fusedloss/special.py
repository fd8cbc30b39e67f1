"""Drop-ins for `scipy.special.huber` and `pseudo_huber`.

The arguments broadcast as in NumPy. If either is a tensor, so is the result: differentiable, and on that tensor's
device. All else is treated as a NumPy ufunc treats it, so a masked array keeps its mask and a pandas Series its index.
δ < 0 gives inf, and δ = 0 gives 0.
"""

import math
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from . import families, ufuncs
from .core import checks
from .families import Family
from .features import calls
from .problem import sharded
from .problem.inputs import Inputs, beside

__all__ = ["huber", "pseudo_huber"]

# The arguments' own classes decide that of the result, so there is no narrower type for it.
Result: TypeAlias = Any
_Operand: TypeAlias = Tensor | np.ndarray | float


def huber(
    delta: Tensor | ArrayLike,
    r: Tensor | ArrayLike,
    out: object = None,
    *,
    where: ArrayLike = True,
    dtype: DTypeLike | None = None,
) -> Result:
    """r²/2 up to `delta`, then `delta` · (|r| - `delta`/2).

    >>> huber(1.0, [0.5, 3.0])
    array([0.125, 2.5  ])
    """
    return _evaluate("huber", delta, r, out, where, dtype)


def pseudo_huber(
    delta: Tensor | ArrayLike,
    r: Tensor | ArrayLike,
    out: object = None,
    *,
    where: ArrayLike = True,
    dtype: DTypeLike | None = None,
) -> Result:
    """δ²(√(1 + (r/δ)²) - 1).

    >>> pseudo_huber(3.0, torch.tensor([0.0, 4.0]))
    tensor([0., 6.])
    """
    return _evaluate("pseudo_huber", delta, r, out, where, dtype)


def _on_arrays(name: str, delta: object, r: object, requested: DTypeLike | None) -> np.ndarray:
    """The loss of NumPy's kinds of input, with SciPy's choice of float32 or float64."""
    operands = _array("delta", delta), _array("r", r)
    if requested is None:
        first, second = (x.dtype if isinstance(x, np.ndarray) else type(x) for x in operands)
        dtype = np.promote_types(np.hypot.resolve_dtypes((first, second, None))[-1], np.float32)
    elif (dtype := np.dtype(requested)) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, got {dtype}")
    deltas, residuals = (_from_numpy(x, dtype) for x in operands)
    return _on_tensors(_FAMILIES[name], deltas.item() if deltas.dim() == 0 else deltas, residuals).numpy()


_FAMILIES = {"huber": families.HUBER, "pseudo_huber": families.PSEUDO_HUBER}
# They hold a family's name only, so that a lazy container can pickle them.
_UFUNCS = {name: ufuncs.Ufunc(name, partial(_on_arrays, name)) for name in _FAMILIES}


def _evaluate(name: str, delta: object, r: object, out: object, where: object, dtype: DTypeLike | None) -> object:
    if not (isinstance(delta, Tensor) or isinstance(r, Tensor)):
        return _UFUNCS[name](delta, r, out, where=where, dtype=dtype)
    if where is not True or dtype is not None:
        raise TypeError("where and dtype go with NumPy's inputs only; for tensors use torch.where and .to()")
    result = _on_tensors(_FAMILIES[name], *_as_tensors(_operand("delta", delta), _operand("r", r)))
    out = ufuncs.single(out)
    if out is None:
        return result
    out = checks.tensor("out", out, floating=True)
    if out.shape != result.shape:
        raise ValueError(f"out must have the result's shape {list(result.shape)}, got {list(out.shape)}")
    return out.copy_(result)


def _array(name: str, x: object) -> np.ndarray | float:
    """A Python number as it is, since its dtype is weak, and anything else as an array."""
    if type(x) is int or type(x) is float:
        return x
    array = np.asarray(x)
    if not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"{name} must hold real numbers of at most float64, got dtype {array.dtype}")
    return array


def _operand(name: str, x: object) -> _Operand:
    """An argument of a call whose result is a tensor."""
    if isinstance(x, Tensor):
        return checks.tensor(name, x)
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise TypeError(
            f"{name} has masked entries, and a tensor result cannot keep their mask; "
            f"pass {name}.filled(value), or make the other argument an array"
        )
    return _array(name, x)


def _from_numpy(x: np.ndarray | float, dtype: DTypeLike) -> Tensor:
    # NumPy lets an axis of size 1 keep a negative stride, which torch refuses. The squeeze forgets it.
    return torch.from_numpy(np.require(x, dtype, ["C", "A", "W"]).squeeze().reshape(np.shape(x)))


def _as_tensors(delta: _Operand, r: _Operand) -> tuple[Tensor | float, Tensor]:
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
    r = r.to(dtype) if isinstance(r, Tensor) else torch.full((), r, dtype=dtype, device=device)
    return (beside(r, delta), beside(delta, r)) if isinstance(delta, Tensor) else (delta, r)


def _on_tensors(family: Family, delta: Tensor | float, r: Tensor) -> Tensor:
    dtype = torch.promote_types(r.dtype, torch.float32)
    low, high = family.parameters[0].bounds(dtype)
    if not isinstance(delta, Tensor):
        if low <= delta <= min(high, torch.finfo(dtype).max):
            return calls.loss(
                family, Inputs(None, r, parameters=(delta,), residual_name="r"), "none", None, None, "auto"
            )
        delta = torch.tensor(delta, dtype=torch.float64).to(r.device, dtype)
    try:
        shape = torch.broadcast_shapes(delta.shape, r.shape)
    except RuntimeError:
        raise ValueError(f"delta and r must broadcast, got shapes {list(delta.shape)} and {list(r.shape)}") from None
    delta, r = (x[(None,) * (len(shape) - x.dim())] for x in (delta.to(dtype), r))
    if sharded.among([r]) and not sharded.among([delta]):
        delta = sharded.replicated(delta, [r])
    # A y_pred of zeros gives the loss the axes that only delta has.
    inputs = Inputs(r.new_zeros(()).expand(delta.shape), r, ~(delta <= 0), parameters=(delta.clamp(min=low),))
    return calls.loss(family, inputs, "none", None, None, "auto").masked_fill(delta < 0, math.inf)
