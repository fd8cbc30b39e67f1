"""From the adaptive loss's stored latents to α, scale and the offset log(scale) + log Z(α)."""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import dispatch
from ..core import probes, tables
from ..core.arithmetic import widest
from ..core.hints import Hint
from ..core.types import Value
from ..families import BARRON, Parameter
from ..fused import autograd, compiled, operators
from ..problem import sharded

# The largest float32 that is at most 2 - 1e-6. At 2 itself ∂ρ/∂α is infinite.
LEARNED_ALPHA_CAP = 2 - 9 * 2**-23
SCALE_FLOOR = 1e-8
# Only for these shapes is log Z known. Below them Z diverges.
_ALPHA = Parameter("alpha", "from 0 to 2", lambda info: (0.0, 2.0))


class Limits(NamedTuple):
    low: float
    high: float
    cap: float
    floor: float = SCALE_FLOOR


# α, the scale and the offset.
Transformed = tuple[Tensor, ...]


def _series(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The orders and coefficients of log Z's Chebyshev series."""
    coefficients = torch.tensor(tables.LOG_Z[1], dtype=dtype, device="cpu").to(device, non_blocking=True)
    return torch.arange(len(coefficients), dtype=dtype, device=device), coefficients


# Eager steps share one copy on each device. Autograd could not save a copy that was made in inference mode.
_kept_series = functools.cache(torch.inference_mode(False)(_series))


def log_partition(alpha: Tensor) -> Tensor:
    """log ∫ exp(-ρ(x; α, 1)) dx for α in [0, 2]."""
    low, high, middle, radius = tables.LOG_Z[0]
    angle = ((((alpha + low) / (2 + high - alpha)).log() - middle) / radius).acos()
    # A dispatch mode, such as selective checkpointing's, must see the same operations in every run.
    kept = probes.is_eager() and probes.is_plain(alpha) and not probes.may_cache_operations()
    orders, coefficients = (_kept_series if kept else _series)(alpha.dtype, alpha.device)
    return ((angle[..., None] * orders).cos() * coefficients).sum(-1)


def alpha_of(latent: Tensor, limits: Limits, dtype: torch.dtype) -> Tensor:
    alpha = latent.to(widest(latent.device)).sigmoid() * (limits.high - limits.low) + limits.low
    # The cap leaves the slope alone, or an α that once reached it could never come back.
    return (alpha - (alpha.detach() - limits.cap).clamp(min=0)).to(dtype)


def scale_of(latent: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.nn.functional.softplus(latent.to(widest(latent.device)), threshold=40) + SCALE_FLOOR).to(dtype)


def _torch_transform(latent_alpha: Tensor, latent_scale: Tensor, limits: Limits, dtype: torch.dtype) -> Transformed:
    wide = widest(latent_alpha.device)
    alpha, scale = alpha_of(latent_alpha, limits, dtype), scale_of(latent_scale, wide)
    return alpha, scale.to(dtype), (scale.log() + log_partition(alpha.to(wide))).to(dtype)


def _screened(parameter: Parameter, value: Value, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """A parameter with NaN where it is invalid, and in the widest dtype with 1 there."""
    if not isinstance(value, Tensor):
        value = torch.full((), parameter.check(value, dtype), dtype=dtype, device=device)
    # One element fits a loss of any rank, so its own rank must not reach the offset.
    value = sharded.whole(value.reshape(()) if value.numel() == 1 else value).to(dtype)
    valid = value.clamp(*parameter.bounds(dtype)) == value
    return torch.where(valid, value, torch.nan), torch.where(valid, value, 1).to(widest(device))


def from_values(alpha: Value, scale: Value, dtype: torch.dtype, device: torch.device) -> Transformed:
    """What `transform` returns, from α and the scale themselves."""
    alpha, safe_alpha = _screened(_ALPHA, alpha, dtype, device)
    scale, safe_scale = _screened(BARRON.parameters[1], scale, dtype, device)
    # An invalid entry under the mask must get a gradient of 0, so the offset never meets one.
    return alpha, scale, (safe_scale.log() + log_partition(safe_alpha)).to(dtype)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    limits: Limits
    dtype: torch.dtype


class _KernelTransform(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, latent_alpha: Tensor, latent_scale: Tensor, limits: Limits, dtype: torch.dtype
    ) -> Transformed:
        from ..kernels import adaptive

        results = [latent_alpha.new_empty(latent_alpha.shape, dtype=dtype) for _ in range(3)]
        adaptive.transform([latent_alpha, latent_scale, *results, None, None], limits, backward=False)
        ctx.save_for_backward(latent_alpha, latent_scale)
        ctx.limits, ctx.dtype = limits, dtype
        ctx.mark_non_differentiable(*(results[i] for i in (0, 1) if not ctx.needs_input_grad[i]))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @probes.never_compiled
    def backward(ctx: _Context, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        from ..kernels import adaptive

        latents, needs = ctx.saved_tensors, ctx.needs_input_grad[:2]
        given = [i for i, x in enumerate(upstream) if x is not None]
        if len(given) == 1 + sum(needs) and not any(autograd.needs_reference(x) for x in upstream if x is not None):
            gradients = [x.new_empty(x.shape) if need else None for x, need in zip(latents, needs, strict=True)]
            sources = [x if x is None else x.contiguous() for x in (*latents, *upstream)]
            adaptive.transform([*sources, *gradients], ctx.limits, backward=True)
            return *gradients, None, None
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            results = _torch_transform(latents[0], latents[1], ctx.limits, ctx.dtype)
        wanted = [x for x, need in zip(latents, needs, strict=True) if need]
        outputs, vectors = [results[i] for i in given], [upstream[i] for i in given]
        found = iter(torch.autograd.grad(outputs, wanted, vectors, create_graph=differentiable, allow_unused=True))
        return *(next(found) if need else None for need in needs), None, None


_apply_kernel = probes.eager_apply(_KernelTransform)


@operators.operation("adaptive")
def _transform_in_graph(
    values: tuple[Tensor, Tensor, *tuple[float, ...]], hint: Hint, apply: operators.Apply, dtype: str
) -> Tensor:
    latent_alpha, latent_scale, *limits = values
    dispatch.uses_kernels("triton", latent_alpha.device)
    return apply(_KernelTransform, latent_alpha, latent_scale, Limits(*limits), getattr(torch, dtype))


def transform(
    latent_alpha: Tensor, latent_scale: Tensor, limits: Limits, dtype: torch.dtype, backend: str
) -> Transformed:
    """The parameters of the family `BARRON_LIKELIHOOD`, in `dtype`."""
    latent_alpha, latent_scale = sharded.whole(latent_alpha), sharded.whole(latent_scale)
    if compiled.is_wanted(backend):
        latents = latent_alpha.contiguous(), latent_scale.contiguous()
        results = [operators.Result(latent_alpha.shape, dtype)] * 3
        *pair, offset = operators.call("adaptive", (*latents, *limits), (operators.name_of(dtype),), results)
        return *[x if latent.requires_grad else x.detach() for x, latent in zip(pair, latents, strict=True)], offset
    plain = probes.is_eager() and probes.is_plain(latent_alpha) and probes.is_plain(latent_scale)
    if plain and not latent_alpha.is_meta and dispatch.uses_kernels(backend, latent_alpha.device):
        return cast(Transformed, _apply_kernel(latent_alpha.contiguous(), latent_scale.contiguous(), limits, dtype))
    return _torch_transform(latent_alpha, latent_scale, limits, dtype)
