"""Drop-ins for the regression losses of `torch.nn.functional`, with torch's signatures and results.

TorchScript cannot hold our engine. It compiles only the first branch of each function, which is in torch alone.
"""

import torch
from torch import Tensor

from .. import families
from . import adapter, gaussian

__all__ = ["gaussian_nll_loss", "huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss"]


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.mse_loss`. A weighted mean divides by the weights' sum.

    >>> mse_loss(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(5.)
    """
    if torch.jit.is_scripting():
        return torch.nn.functional.mse_loss(input, target, size_average, reduce, reduction, weight)  # type: ignore[call-arg]
    reduction = adapter.legacy_reduction(size_average, reduce, reduction)
    return adapter.loss(families.MSE, input, target, reduction, weight, None)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.l1_loss`. A weighted mean divides by the weights' sum.

    >>> l1_loss(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(2.)
    """
    if torch.jit.is_scripting():
        return torch.nn.functional.l1_loss(input, target, size_average, reduce, reduction, weight)  # type: ignore[call-arg]
    reduction = adapter.legacy_reduction(size_average, reduce, reduction)
    return adapter.loss(families.L1, input, target, reduction, weight, None)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """`torch.nn.functional.huber_loss`. A weighted mean divides by the element count.

    >>> huber_loss(torch.zeros(2), torch.tensor([1.0, 3.0]))
    tensor(1.5000)
    """
    if torch.jit.is_scripting():
        return torch.nn.functional.huber_loss(input, target, reduction, delta, weight)  # type: ignore[call-arg]
    return adapter.loss(families.HUBER, input, target, reduction, weight, None, delta)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`torch.nn.functional.smooth_l1_loss`.

    >>> smooth_l1_loss(torch.zeros(2), torch.tensor([1.0, 3.0]), beta=2.0)
    tensor(1.1250)
    """
    if torch.jit.is_scripting():
        return torch.nn.functional.smooth_l1_loss(input, target, size_average, reduce, reduction, beta)
    reduction = adapter.legacy_reduction(size_average, reduce, reduction)
    return adapter.loss(families.SMOOTH_L1, input, target, reduction, None, None, beta)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """`torch.nn.functional.gaussian_nll_loss`. A negative entry in `var` gives NaN, so the host never waits.

    >>> gaussian_nll_loss(torch.zeros(2), torch.tensor([1.0, 3.0]), torch.tensor([1.0, 4.0]))
    tensor(1.1591)
    """
    if torch.jit.is_scripting():
        return gaussian.scripted(input, target, var, full, eps, reduction)
    return gaussian.loss(input, target, var, full, eps, reduction, None)
