"""The losses as functions of the residual r = target - y_pred.

The functions of the families take these arguments:

y_pred, target
    Tensors of one rank. Axes of size 1 broadcast on either side.
the family's parameters
    Each a number, a tensor of one element, or a tensor of full rank that broadcasts, such as `[B, 1, 1, 1]` for one
    per sample. A 0-d tensor may stay on the CPU.
mask, weights
    They broadcast to the loss's shape, lined up with its leading axes: `[B]` is per sample. An element that is masked
    out (0) or has weight 0 adds exactly 0 to the value and the gradients, even if it holds NaN.
reduction
    "none" gives mask · weights · ρ for each element, "sum" their sum, and "mean" that sum over a denominator.
dim
    The axes to reduce; all by default. Each slice has its own denominator.
normalize
    A mean's denominator: "weights" (Σ mask · weights), "valid" (Σ mask), "numel", a number or a 0-d tensor. A
    denominator of 0 gives 0.
group
    A `torch.distributed` process group, for the sum or mean over all its ranks' batches.
backend
    "auto" runs the Triton kernels on CUDA tensors and torch elsewhere, "torch" the reference, and "triton" the
    kernels or else raises.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from . import families, selection
from .core import checks
from .core.types import Dim, Group, Normalize, Value
from .features import calls
from .features.request import Request, checked_trim, ranked_axes
from .losses import linear
from .problem.inputs import Inputs


def mse_loss(
    y_pred: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """Squared error, r². The best choice for Gaussian noise, and the worst for outliers.

    >>> mse_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([16.0000,  0.2500,  4.0000])
    """
    return calls.loss(families.MSE, Inputs(y_pred, target, mask, weights, normalize), reduction, dim, group, backend)


def l1_loss(
    y_pred: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """Absolute error, |r|, which fits the median. Its gradient at r = 0 is 0.

    >>> l1_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([4.0000, 0.5000, 2.0000])
    """
    return calls.loss(families.L1, Inputs(y_pred, target, mask, weights, normalize), reduction, dim, group, backend)


def huber_loss(
    y_pred: Tensor,
    target: Tensor,
    delta: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """r²/2 up to `delta`, then `delta` · (|r| - `delta`/2). `delta` may be inf.

    Huber (1964), Robust estimation of a location parameter.

    >>> huber_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([3.5000, 0.1250, 1.5000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (delta,))
    return calls.loss(families.HUBER, inputs, reduction, dim, group, backend)


def smooth_l1_loss(
    y_pred: Tensor,
    target: Tensor,
    beta: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """Huber's loss at `beta`, divided by `beta`. At `beta` = 0 it is L1.

    Girshick (2015), Fast R-CNN.

    >>> smooth_l1_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([3.5000, 0.1250, 1.5000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (beta,))
    return calls.loss(families.SMOOTH_L1, inputs, reduction, dim, group, backend)


def pseudo_huber_loss(
    y_pred: Tensor,
    target: Tensor,
    delta: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """δ²(√(1 + (r/δ)²) - 1): Huber's loss with every derivative continuous.

    >>> pseudo_huber_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([3.1231, 0.1180, 1.2361])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (delta,))
    return calls.loss(families.PSEUDO_HUBER, inputs, reduction, dim, group, backend)


def cauchy_loss(
    y_pred: Tensor,
    target: Tensor,
    c: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """log(1 + (r/c)²). An outlier's pull fades as 1/r. It is not convex, so warm up with a convex loss.

    >>> cauchy_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([2.8332, 0.2231, 1.6094])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (c,))
    return calls.loss(families.CAUCHY, inputs, reduction, dim, group, backend)


def tukey_biweight_loss(
    y_pred: Tensor,
    target: Tensor,
    c: Value = 4.685,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """c²/6 · (1 - (1 - (r/c)²)³) up to `c`, then constant. Beyond `c` there is no gradient, so warm up first.

    Beaton and Tukey (1974), The fitting of power series, meaning polynomials, illustrated on band-spectroscopic data.

    >>> tukey_biweight_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), c=3.0, reduction="none")
    tensor([1.5000, 0.1216, 1.2428])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (c,))
    return calls.loss(families.TUKEY_BIWEIGHT, inputs, reduction, dim, group, backend)


def barron_loss(
    y_pred: Tensor,
    target: Tensor,
    alpha: Value = 1.0,
    scale: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """b/α · ((x²/b + 1)^(α/2) - 1), with x = r / `scale` and b = |α - 2|.

    α = 2 is x²/2, 1 is pseudo-Huber, 0 is Cauchy, -2 is Geman-McClure and -inf is Welsch.

    Barron (2019), A general and adaptive robust loss function.

    >>> barron_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), alpha=-2.0, reduction="none")
    tensor([1.6000, 0.1176, 1.0000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (alpha, scale))
    return calls.loss(families.BARRON, inputs, reduction, dim, group, backend)


def log_cosh_loss(
    y_pred: Tensor,
    target: Tensor,
    scale: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """log cosh(`scale` · r): quadratic near 0 and linear beyond 1 / `scale`.

    >>> log_cosh_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([3.3072, 0.1201, 1.3250])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (scale,))
    return calls.loss(families.LOG_COSH, inputs, reduction, dim, group, backend)


def charbonnier_loss(
    y_pred: Tensor,
    target: Tensor,
    eps: Value = 1e-3,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """√(r² + `eps`²): L1 with its corner rounded.

    Charbonnier et al. (1994), Two deterministic half-quadratic regularization algorithms for computed imaging.

    >>> charbonnier_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), reduction="none")
    tensor([4.0000, 0.5000, 2.0000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (eps,))
    return calls.loss(families.CHARBONNIER, inputs, reduction, dim, group, backend)


def quantile_loss(
    y_pred: Tensor,
    target: Tensor,
    quantile: Value = 0.5,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """max(q·r, (q - 1)·r), which fits the q-th quantile. Its ψ at r = 0 is q - 1/2.

    Koenker and Bassett (1978), Regression quantiles.

    >>> quantile_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), quantile=0.75, reduction="none")
    tensor([1.0000, 0.3750, 1.5000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (quantile,))
    return calls.loss(families.QUANTILE, inputs, reduction, dim, group, backend)


def expectile_loss(
    y_pred: Tensor,
    target: Tensor,
    expectile: Value = 0.5,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """2·|τ - [r < 0]|·r², which fits the τ-th expectile. At τ = 0.5 it is the squared error.

    Newey and Powell (1987), Asymmetric least squares estimation and testing.

    >>> expectile_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), expectile=0.75, reduction="none")
    tensor([8.0000, 0.3750, 6.0000])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (expectile,))
    return calls.loss(families.EXPECTILE, inputs, reduction, dim, group, backend)


def quantile_huber_loss(
    y_pred: Tensor,
    target: Tensor,
    quantile: Value = 0.5,
    delta: Value = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    *,
    dim: Dim = None,
    normalize: Normalize = "weights",
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """|q - [r < 0]| times Huber's loss.

    Dabney et al. (2018), Distributional reinforcement learning with quantile regression.

    >>> quantile_huber_loss(torch.zeros(3), torch.tensor([-4.0, 0.5, 2.0]), quantile=0.75, reduction="none")
    tensor([0.8750, 0.0938, 1.1250])
    """
    inputs = Inputs(y_pred, target, mask, weights, normalize, (quantile, delta))
    return calls.loss(families.QUANTILE_HUBER, inputs, reduction, dim, group, backend)


def cvar(
    losses: Tensor,
    alpha: Value | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    *,
    k: int | None = None,
    tail: str = "ceil",
    dim: Dim = None,
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """The mean or sum of the worst elements of any loss tensor: the fraction `alpha` of them, or `k` of them.

    Of n unmasked elements, `tail="ceil"` takes ⌈alpha · n⌉, and "exact" takes alpha · n with a fractional share of the
    last. Elements tied at the threshold share their weight equally. `dim` ranks within those axes, and gives one result
    for each slice. `alpha` may be a 0-d tensor.

    Rockafellar and Uryasev (2000), Optimization of conditional value-at-risk.

    >>> cvar(torch.tensor([10.0, 6.0, 3.0, 1.0, 0.0]), alpha=0.4)
    tensor(8.)
    """
    checks.choice("reduction", reduction, ("mean", "sum"))
    checks.choice("tail", tail, checks.TAILS)
    if (alpha is None) == (k is None):
        raise ValueError(f"give exactly one of alpha and k, got alpha={alpha!r} and k={k!r}")
    fraction, k = (checks.tail_fraction(alpha), None) if k is None else (None, checks.tail_length(k))
    request = Request(selection.Tail(fraction, k, tail == "exact", reduction == "mean"), None, ranked_axes(dim, group))
    return calls.ranked(families.IDENTITY, Inputs(None, losses, mask, residual_name="losses"), request, group, backend)


def trimmed_mean(
    losses: Tensor,
    trim: Value,
    mask: Tensor | None = None,
    *,
    lower: Value = 0.0,
    dim: Dim = None,
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """The mean of any loss tensor without the ⌊trim · n⌋ largest and ⌊lower · n⌋ smallest of its n unmasked elements.

    A dropped element gets no gradient, and may be infinite. Elements tied at either end share their weight equally.
    `dim` ranks within those axes, and gives one result for each slice. The fractions may be 0-d tensors.

    >>> trimmed_mean(torch.tensor([1.0, 2.0, 3.0, 6.0, torch.inf]), trim=0.2)
    tensor(3.)
    """
    request = Request(checked_trim(trim, lower), None, ranked_axes(dim, group))
    return calls.ranked(families.IDENTITY, Inputs(None, losses, mask, residual_name="losses"), request, group, backend)


def robust_scale(
    y_pred: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    *,
    dim: Dim = None,
    group: Group = None,
    backend: str = "auto",
) -> Tensor:
    """An estimate of the noise's standard deviation that outliers barely move: 1.482602 times the median |r|.

    Where that is 0 it is 1.253314 times the mean |r|, and where that is 0 too, or all is masked, 1. It is detached.
    The axes in `dim` stay, at size 1, so that a multiple of the result can serve as a loss's parameter.

    >>> robust_scale(torch.zeros(5), torch.tensor([1.0, -2.0, 2.0, 3.0, 1000.0]))
    tensor(2.9652)
    """
    request = Request(selection.Median(), None, ranked_axes(dim, group))
    return calls.ranked(families.L1, Inputs(y_pred, target, mask).map(Tensor.detach), request, group, backend)


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    loss: linear.HeadLoss,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    normalize: Normalize | None = None,
) -> Tensor:
    """`loss(F.linear(hidden, weight, bias), target, mask, weights)`, without ever holding a wide prediction whole.

    `loss` is a family's module, a `CustomLoss` or an `AdaptiveRobustLoss`, with a full sum or mean. Its options count,
    and `normalize` replaces its own for this call. `LinearLoss` is the same as a module.

    >>> linear_loss(torch.ones(4, 2), torch.ones(3, 2), None, torch.zeros(4, 3), fusedloss.WeightedMSELoss())
    tensor(4.)
    """
    return linear.call(hidden, weight, bias, target, loss, mask, weights, normalize)


if not TYPE_CHECKING:
    __all__ = ["cvar", "robust_scale", "trimmed_mean", *(name for name in dir() if name.endswith("_loss"))]
