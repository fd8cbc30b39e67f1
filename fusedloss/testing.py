"""Check a loss on your own tensors against the float64 reference."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from . import functional
from .core import checks
from .core.types import Value
from .losses import CVaRLoss, LinearLoss, TrimmedLoss
from .losses.linear_checks import HeadAsLoss
from .problem.inputs import Widened

__all__ = ["Deviation", "assert_matches_reference", "deviations"]

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_HALF_INPUT_TOLERANCE = 1e-4
_NUDGE = 1e-4
_Argument = TypeVar("_Argument")


class Deviation(NamedTuple):
    """The worst element of the value, or of one gradient.

    >>> Deviation("value", error=3e-4, tolerance=1e-5, position=(), actual=1.0003, expected=1.0).passed
    False
    """

    name: str
    error: float
    tolerance: float
    position: tuple[int, ...]
    actual: float
    expected: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        where = f" at index {list(self.position)}" if self.position else ""
        return (
            f"{self.name}{where} is {self.actual!r} where the reference has {self.expected!r}: "
            f"an error of {self.error:.2g}, with {self.tolerance:.2g} allowed"
        )


class _Comparison(NamedTuple):
    actual: Tensor
    expected: Tensor
    # What each element's error is relative to.
    size: Tensor
    tolerance: float


def assert_matches_reference(
    loss: Callable[..., Tensor],
    y_pred: Tensor,
    target: Tensor,
    *args: object,
    upstream: Tensor | float = 1.0,
    tolerance: float | None = None,
    **kwargs: object,
) -> None:
    """Raise an AssertionError that names the worst element, unless `loss` agrees with the float64 reference.

    It takes the arguments of `deviations`.

    >>> assert_matches_reference(fusedloss.CauchyLoss(c=2.0), torch.randn(64, 3), torch.randn(64, 3))
    """
    every = deviations(loss, y_pred, target, *args, upstream=upstream, tolerance=tolerance, **kwargs)
    failed = [found for found in every if not found.passed]
    if failed:
        failed.sort(key=lambda found: found.tolerance / found.error)
        raise AssertionError("\n".join(["The loss does not match the reference.", *map(str, failed)]))


@torch.inference_mode(False)
def deviations(
    loss: Callable[..., Tensor],
    y_pred: Tensor,
    target: Tensor,
    *args: object,
    upstream: Tensor | float = 1.0,
    tolerance: float | None = None,
    **kwargs: object,
) -> list[Deviation]:
    """The worst error in the value of `loss(y_pred, target, *args, **kwargs)`, and in each of its gradients.

    `loss` is any module or function of this package that takes `y_pred` and `target`, or a callable built from any
    of them, such as `lambda y_pred, target: cvar(y_pred - target, 0.1)`. The gradients, under `upstream`,
    are those of `y_pred`, of each other argument that requires one, and of a module's parameters. No `.grad` changes.
    For a `LinearLoss`, pass its `hidden` as `y_pred`.

    An error is relative to the reference's size plus its sensitivity to the residuals, so that a result near a zero
    crossing raises no false alarm. `tolerance` replaces the default for the result's dtype.

    >>> [found.name for found in deviations(functional.huber_loss, torch.randn(8), torch.randn(8), delta=0.5)]
    ['value', 'gradient of y_pred']
    """
    checks.tensor("y_pred", y_pred, floating=True)
    checks.tensor("target", target)
    owner = loss.loss if isinstance(loss, LinearLoss) else loss
    if getattr(owner, "group", None) is not None or kwargs.get("group") is not None:
        raise ValueError("the check runs on one process, got a loss with a group; check it with group=None")
    y_pred, target = _ordinary(y_pred), _ordinary(target)
    args, kwargs = tuple(map(_ordinary, args)), {name: _ordinary(x) for name, x in kwargs.items()}
    compare = _compare_head if isinstance(loss, LinearLoss) else _compare
    return [
        _worst(name, actual, expected, size, allowed if tolerance is None else tolerance)
        for name, (actual, expected, size, allowed) in compare(loss, y_pred, target, args, kwargs, upstream).items()
    ]


def _compare_head(
    head: Callable[..., Tensor],
    hidden: Tensor,
    target: Tensor,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    upstream: Tensor | float,
) -> dict[str, _Comparison]:
    loss = HeadAsLoss(cast(LinearLoss, head), hidden, target)
    y_pred, gradients = loss.run(upstream, target, *args, **kwargs)
    found = _compare(loss, y_pred, target, args, kwargs, upstream)
    _, slope, sizes, allowed = found.pop("gradient of y_pred")
    for name, expected, size in loss.carried_back(slope, sizes):
        if name in gradients:
            found[f"gradient of {name}"] = _Comparison(gradients[name], expected, size, allowed)
    return found


def _compare(
    loss: Callable[..., Tensor],
    y_pred: Tensor,
    target: Tensor,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    upstream: Tensor | float,
) -> dict[str, _Comparison]:
    declared = list(inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters)[2:]
    names = declared if len(declared) >= len(args) else [f"argument {3 + i}" for i in range(len(args))]
    given = {"y_pred": y_pred, "target": target, **dict(zip(names, args, strict=False)), **kwargs}
    arithmetic = torch.float64 if torch.float64 in (y_pred.dtype, target.dtype) else torch.float32
    weights = given.get("weights")
    sizes = weights.abs() if isinstance(weights, Tensor) and weights.is_signed() else weights
    cancels = isinstance(weights, Tensor) and bool((weights < 0).any())

    def evaluate(reshape: Callable[[Tensor], Tensor] | None) -> dict[str, Tensor]:
        """Value and gradients: as called, or from the reference with each residual passed through `reshape`."""
        inputs = {name: _leaf(x, reshape is not None, name == "y_pred") for name, x in given.items()}
        if reshape is torch.abs and cancels:
            inputs["weights"] = _leaf(sizes, True, False)
        variables = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.requires_grad}
        if isinstance(loss, nn.Module):
            variables |= {name: x for name, x in loss.named_parameters() if x.requires_grad}
        positional, named = list(inputs.values())[: 2 + len(args)], {name: inputs[name] for name in kwargs}
        if reshape is None:
            returned = loss(*positional, **named)
        else:
            rounded = target.detach().to(arithmetic) - y_pred.detach().to(arithmetic)
            pair = _with_residual(variables["y_pred"], cast(Tensor, inputs["target"]), reshape(rounded.double()))
            positional[:2] = [x.as_subclass(Widened) for x in pair] if arithmetic == torch.float32 else pair
            # Forward AD sends every loss to the reference, whatever its backend and however it is wrapped.
            with forward_ad.dual_level():
                returned = loss(*positional, **named)
        parts = returned if isinstance(returned, tuple) else (returned,)
        value, *samples = parts if reshape is None else [x.as_subclass(Tensor) for x in parts]
        if loss is functional.robust_scale:
            # It has no gradient.
            return {"value": value}
        vector = torch.as_tensor(upstream, device=value.device, dtype=results.get("value", value).dtype)
        gradients = torch.autograd.grad(
            value, list(variables.values()), vector.to(value.dtype).expand_as(value), materialize_grads=True
        )
        values = dict(zip(("value", "samples"), (value.detach(), *samples), strict=False))
        return values | {f"gradient of {name}": x for name, x in zip(variables, gradients, strict=True)}

    results: dict[str, Tensor] = {}
    with torch.enable_grad():
        results = evaluate(None)
        exact, nudged, unsigned = map(evaluate, (lambda r: r, lambda r: r * (1 - _NUDGE), torch.abs))

    elements = torch.broadcast_shapes(y_pred.shape, target.shape).numel()
    least = _HALF_INPUT_TOLERANCE if y_pred.element_size() == 2 else TOLERANCES[arithmetic]
    undecided = (
        _undecided(loss, y_pred, target, args, kwargs, least) if isinstance(loss, CVaRLoss | TrimmedLoss) else None
    )
    found = {}
    for name, actual in results.items():
        expected = exact[name].double()
        size = expected.abs() + _finite((nudged[name] - expected).abs() / _NUDGE)
        if actual.numel() < elements and (name != "value" or cancels):
            # A sum is measured against its terms, which cannot cancel once residuals and weights share a sign.
            size = size + _finite(unsigned[name].abs())
        if name == "gradient of weights" and isinstance(sizes, Tensor):
            # In a weighted mean each of these is a difference from that mean.
            size = size + _finite((exact["value"] * upstream).abs().sum() / sizes.detach().sum())
        if undecided is not None and name != "value" and actual.dim():
            exempt = undecided.reshape(undecided.shape + (1,) * (actual.dim() - undecided.dim()))
            spread = actual.shape + (1,) * (exempt.dim() - actual.dim())
            exempt = exempt.expand(torch.broadcast_shapes(exempt.shape, spread)).sum_to_size(spread) > 0
            expected = torch.where(exempt.reshape(actual.shape), actual, expected)
        found[name] = _Comparison(actual, expected, size, max(TOLERANCES[actual.dtype], least))
    return found


def _ordinary(x: _Argument) -> _Argument:
    """Autograd cannot use a tensor that was made in inference mode."""
    return cast(_Argument, x.clone()) if isinstance(x, Tensor) and x.is_inference() else x


def _leaf(x: object, widen: bool, differentiate: bool) -> object:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return x
    return (x.detach().double() if widen else x.detach()).requires_grad_(differentiate or x.requires_grad)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _with_residual(y_pred: Tensor, target: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Stand-ins whose difference is `r`, and whose gradients flow to the originals."""
    wanted = (y_pred.detach() + r) - target.detach()
    return y_pred, target + torch.where(wanted.isnan() | target.isinf() | y_pred.isinf(), 0, wanted)


def _undecided(
    loss: CVaRLoss | TrimmedLoss,
    y_pred: Tensor,
    target: Tensor,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    tolerance: float,
) -> Tensor | None:
    """The items that lie so close to the threshold that rounding decides their share, if there are several."""
    if loss.reduction == "none":
        return None
    unranked = copy.copy(loss)
    unranked.reduction, unranked.backend = "none", "torch"
    mask = args[0] if args else kwargs.get("mask")
    with torch.no_grad():
        items = unranked(y_pred.double(), target, *args, **kwargs)
        blank = y_pred.new_zeros(torch.broadcast_shapes(y_pred.shape, target.shape))
        valid = CVaRLoss(over=loss.over, reduction="none", backend="torch")(blank, blank + 1, mask) != 0
    if not items.numel():
        return None
    # Each row is ranked by itself.
    rows = len(items) if loss.over == "within_sample" and items.dim() else 1
    shape, items, valid = items.shape, items.reshape(rows, -1), valid.reshape(rows, -1)
    with torch.enable_grad():
        if isinstance(loss, CVaRLoss):
            alpha = cast(Value | None, kwargs.get("alpha"))
            keep = partial(functional.cvar, alpha=loss.alpha if alpha is None else alpha, tail=loss.tail)
        else:
            trim = cast(Value | None, kwargs.get("trim"))
            keep = partial(functional.trimmed_mean, trim=loss.trim if trim is None else trim)
        (share,) = torch.autograd.grad(keep(items.requires_grad_(), mask=valid, dim=1, backend="torch").sum(), items)
    # With this sign, the threshold is the least item kept.
    signed = items.detach() * (1 if isinstance(loss, CVaRLoss) else -1)
    threshold = signed.where(share != 0, torch.inf).amin(1, keepdim=True)
    near = valid & ((signed - threshold).abs() <= tolerance * _finite(threshold).abs())
    return (near & (near.sum(1, keepdim=True) > 1)).reshape(shape)


def _worst(name: str, actual: Tensor, expected: Tensor, size: Tensor, tolerance: float) -> Deviation:
    if actual.numel() == 0:
        return Deviation(name, 0.0, tolerance, (), 0.0, 0.0)
    info = torch.finfo(actual.dtype)
    # A format's spacing stops shrinking below its normal range, and float32 intermediates lose bits a little above.
    error = (actual.double() - expected).abs() / (size + info.tiny * (1 if actual.dtype == torch.float16 else 1e7))
    equal = (actual == expected.to(actual.dtype)) & ~actual.isfinite() | (actual.isnan() & expected.isnan())
    error = torch.where(equal, 0, error.nan_to_num(torch.inf, torch.inf))
    position = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape)) if error.dim() else ()
    return Deviation(
        name, error[position].item(), tolerance, position, actual[position].item(), expected[position].item()
    )
