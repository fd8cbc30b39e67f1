"""The eager rivals: each loss as an engineer who had profiled it would write it in plain torch.

Eager time is one pass over memory for each operator, forward and backward. So these use torch's fused operators where
one fits, work in place where autograd allows, and apply constants after the mean. That gives up accuracy near 0, and
like the textbook forms they have no guards.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import textbook
from .textbook import Value

# Averages a tensor of losses, with or without weights. Constants can be moved across it.
Mean = Callable[[Tensor], Tensor]


def quick_mean(losses: Tensor, dim: tuple[int, ...] | None = None, keepdim: bool = False) -> Tensor:
    """The backward of `mean` fills a whole tensor, and that of `sum` only expands a small one."""
    total = losses.sum(dim, keepdim)
    return total / (losses.numel() // total.numel())


def squares(y_pred: Tensor, target: Tensor) -> Tensor:
    """r² in one pass each way."""
    return F.mse_loss(y_pred, target, reduction="none")


def pseudo_huber(y_pred: Tensor, target: Tensor, mean: Mean, delta: Value) -> Tensor:
    return delta * (mean(squares(y_pred, target).add_(delta**2).sqrt_()) - delta)


def cauchy(y_pred: Tensor, target: Tensor, mean: Mean, c: float) -> Tensor:
    return mean(squares(y_pred, target).add_(c**2).log()) - math.log(c**2)


def tukey_biweight(y_pred: Tensor, target: Tensor, mean: Mean, c: float) -> Tensor:
    # Beside a large c the mean of the cubes is close to c⁶, and half precision could not hold their difference.
    return c**2 / 6 - mean(((c**2 - squares(y_pred, target)).relu_() ** 3).float()) / (6 * c**4)


def barron(y_pred: Tensor, target: Tensor, mean: Mean, alpha: Value, scale: Value) -> Tensor:
    """The power is exp(log), whose backward needs no second power."""
    b = 2 - alpha
    knee = b * scale**2
    powers = (squares(y_pred, target).add_(knee).log() * (alpha / 2)).exp_()
    return b / alpha * (mean(powers) * knee ** (-alpha / 2) - 1)


def log_cosh(y_pred: Tensor, target: Tensor, mean: Mean, scale: float) -> Tensor:
    r = target - y_pred
    return mean((r if scale == 1 else r.mul_(scale)).cosh().log())


def quantile(y_pred: Tensor, target: Tensor, mean: Mean, q: float) -> Tensor:
    return q * mean(F.leaky_relu(target - y_pred, (q - 1) / q))


def expectile(y_pred: Tensor, target: Tensor, mean: Mean, tau: float) -> Tensor:
    tilted = F.leaky_relu_(target - y_pred, math.sqrt((1 - tau) / tau))
    return 2 * tau * mean(squares(tilted, tilted.new_zeros(()).expand_as(tilted)))


def quantile_huber(y_pred: Tensor, target: Tensor, mean: Mean, q: Value, delta: float) -> Tensor:
    sides = (target < y_pred).to(y_pred.dtype).sub_(q).abs_()
    return mean(F.huber_loss(y_pred, target, reduction="none", delta=delta).mul_(sides))


def tail_by_topk(losses: Tensor, alpha: float) -> Tensor:
    """CVaR along the last axis."""
    return losses.topk(math.ceil(alpha * losses.shape[-1]), sorted=False).values.mean(-1)


def tail_by_kthvalue(losses: Tensor, alpha: float) -> Tensor:
    """Rockafellar and Uryasev's form: the threshold, plus the mean excess over it."""
    n = losses.shape[-1]
    k = math.ceil(alpha * n)
    threshold = losses.detach().kthvalue(n - k + 1, keepdim=True).values
    return threshold[..., 0] + (losses - threshold).clamp(min=0).sum(-1) / k


# By family. Each takes y_pred, target, a Mean and the family's parameters.
LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": lambda y_pred, target, mean: mean(squares(y_pred, target)),
    "l1": lambda y_pred, target, mean: mean(F.l1_loss(y_pred, target, reduction="none")),
    "huber": lambda y_pred, target, mean, delta: mean(F.huber_loss(y_pred, target, reduction="none", delta=delta)),
    "smooth_l1": lambda y_pred, target, mean, beta: mean(F.smooth_l1_loss(y_pred, target, reduction="none", beta=beta)),
    "pseudo_huber": pseudo_huber,
    "cauchy": cauchy,
    "tukey_biweight": tukey_biweight,
    "barron": barron,
    "log_cosh": log_cosh,
    "charbonnier": lambda y_pred, target, mean, eps: mean(squares(y_pred, target).add_(eps**2).sqrt_()),
    "quantile": quantile,
    "expectile": expectile,
    "quantile_huber": quantile_huber,
}


def forms(family: str, *values: Value, mean: Callable[..., Tensor] = quick_mean) -> dict[str, Callable[..., Tensor]]:
    """A family's eager rivals, textbook first. Each takes y_pred and target, and passes further inputs to `mean`."""
    rho, plain_mean = textbook.RHO[family], torch.mean if mean is quick_mean else mean
    found = {"eager/textbook": lambda y_pred, target, *more: plain_mean(rho(target - y_pred, *values), *more)}
    if tuned := LOSSES.get(family):
        found["eager/tuned"] = lambda y_pred, target, *more: tuned(y_pred, target, lambda x: mean(x, *more), *values)
    return found


def in_every_role(eager: dict[str, Callable[..., Tensor]]) -> dict[str, Callable[..., Tensor]]:
    """The same forms for torch.compile to be given too, and the textbook's as a rival of its own."""
    traced = {f"compiled/{form}": eager[f"eager/{form}"] for form in ("textbook", "tuned") if f"eager/{form}" in eager}
    return eager | traced | {"textbook": eager["eager/textbook"]}
