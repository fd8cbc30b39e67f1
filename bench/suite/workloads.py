"""Seven losses from real training code: each as one fusedloss call, and as the plain torch that it replaces."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import functional

from .tuned import pseudo_huber, quantile_huber, quick_mean, squares


class Workload(NamedTuple):
    # The first is y_pred, which requires a gradient.
    inputs: tuple[Tensor, ...]
    # Takes the inputs and a keyword `backend`.
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    # The same with the fewest passes over memory that eager torch allows.
    tuned: Callable[..., Tensor]


class Draw:
    """Seeded random tensors on one device."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=self.dtype)


def image_shape(elements: int, batch: int, channels: int) -> tuple[int, int, int, int]:
    """[B, C, H, W] with about that many elements, and a power of two for W."""
    pixels = max(1, elements // (batch * channels))
    width = 1 << (pixels.bit_length() // 2)
    return batch, channels, max(1, pixels // width), width


def depth(elements: int, device: torch.device) -> Workload:
    """L1 on [B, 1, H, W] depth maps with NaN holes, over the count of valid pixels."""
    draw, shape = Draw(device), image_shape(elements, 8, 1)
    valid = draw.uniform(*shape) > 0.2
    measured = (1 + 9 * draw.uniform(*shape)).masked_fill_(~valid, math.nan)

    def ours(y_pred: Tensor, target: Tensor, valid: Tensor, backend: str = "auto") -> Tensor:
        return functional.l1_loss(y_pred, target, valid, normalize="valid", backend=backend)

    def plain(y_pred: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        return torch.where(valid, y_pred - target, 0).abs().sum() / valid.sum()

    def tuned(y_pred: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        error, kept = (y_pred - target.nan_to_num()).flatten(), valid.flatten().float()
        return error.dot(error.detach().sign().mul_(kept)) / kept.sum()

    return Workload(((5 + draw.normal(*shape)).requires_grad_(), measured, valid), ours, plain, tuned)


def diffusion(elements: int, device: torch.device) -> Workload:
    """Pseudo-Huber on [B, 4, H, W] latents, with one δ and one result for each sample."""
    draw, shape = Draw(device), image_shape(elements, 16, 4)

    def ours(y_pred: Tensor, target: Tensor, delta: Tensor, backend: str = "auto") -> Tensor:
        return functional.pseudo_huber_loss(y_pred, target, delta, dim=(1, 2, 3), backend=backend)

    def plain(y_pred: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        return (delta**2 * (torch.sqrt(1 + ((y_pred - target) / delta) ** 2) - 1)).mean(dim=(1, 2, 3))

    def tuned(y_pred: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        return pseudo_huber(y_pred, target, lambda losses: quick_mean(losses, (1, 2, 3), True), delta).flatten()

    inputs = (draw.normal(*shape).requires_grad_(), draw.normal(*shape), 0.1 + draw.uniform(shape[0], 1, 1, 1))
    return Workload(inputs, ours, plain, tuned)


def weather(elements: int, device: torch.device) -> Workload:
    """Squared error on [B, C, H, W] fields, weighted by variable and latitude, over the element count."""
    draw, shape = Draw(device), image_shape(elements, 2, 16)
    latitude = torch.linspace(-1.5, 1.5, shape[2], device=device)
    weights = (0.5 + draw.uniform(1, shape[1], 1, 1)) * latitude.cos()[:, None]

    def ours(y_pred: Tensor, target: Tensor, weights: Tensor, backend: str = "auto") -> Tensor:
        return functional.mse_loss(y_pred, target, weights=weights, normalize="numel", backend=backend)

    def plain(y_pred: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        return (weights * (y_pred - target) ** 2).mean()

    def tuned(y_pred: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        return (weights * squares(y_pred, target).sum(3, keepdim=True)).sum() / y_pred.numel()

    return Workload((draw.normal(*shape).requires_grad_(), draw.normal(*shape), weights), ours, plain, tuned)


def detection(elements: int, device: torch.device) -> Workload:
    """Smooth L1 on [boxes, 4], weighted for positive boxes, over their count on the device. There may be no boxes."""
    draw, boxes = Draw(device), elements // 4
    positive = (draw.uniform(boxes, 1) < 0.25).float()

    def ours(y_pred: Tensor, target: Tensor, weights: Tensor, avg_factor: Tensor, backend: str = "auto") -> Tensor:
        return functional.smooth_l1_loss(y_pred, target, 1 / 9, weights=weights, normalize=avg_factor, backend=backend)

    def plain(y_pred: Tensor, target: Tensor, weights: Tensor, avg_factor: Tensor) -> Tensor:
        losses = F.smooth_l1_loss(y_pred, target, beta=1 / 9, reduction="none")
        return (weights * losses).sum() / avg_factor.clamp(min=1)

    def tuned(y_pred: Tensor, target: Tensor, weights: Tensor, avg_factor: Tensor) -> Tensor:
        losses = F.smooth_l1_loss(y_pred, target, beta=1 / 9, reduction="none")
        return losses.flatten().dot(weights.flatten()) / avg_factor.clamp(min=1)

    inputs = (draw.normal(boxes, 4).requires_grad_(), draw.normal(boxes, 4), positive.repeat(1, 4), positive.sum())
    return Workload(inputs, ours, plain, tuned)


def forecasting(elements: int, device: torch.device) -> Workload:
    """The pinball loss of nine quantiles [B, T, 9] against [B, T, 1]."""
    draw, horizon = Draw(device), 24
    levels = torch.linspace(0.1, 0.9, 9, device=device)[None, None]
    batch = max(1, elements // (horizon * 9))

    def ours(y_pred: Tensor, target: Tensor, levels: Tensor, backend: str = "auto") -> Tensor:
        return functional.quantile_loss(y_pred, target, levels, backend=backend)

    def plain(y_pred: Tensor, target: Tensor, levels: Tensor) -> Tensor:
        error = target - y_pred
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    def tuned(y_pred: Tensor, target: Tensor, levels: Tensor) -> Tensor:
        error = target - y_pred
        slopes = levels - (error < 0).to(error.dtype)
        return error.flatten().dot(slopes.flatten()) / error.numel()

    inputs = (draw.normal(batch, horizon, 9).requires_grad_(), draw.normal(batch, horizon, 1), levels)
    return Workload(inputs, ours, plain, tuned)


def qr_dqn(elements: int, device: torch.device) -> Workload:
    """Quantile Huber of [B, n, 1] against [B, 1, n]. The elements are the B·n² pairs."""
    draw, n = Draw(device), min(200, max(2, math.isqrt(elements // 4)))
    levels = ((torch.arange(n, device=device) + 0.5) / n)[None, :, None]
    batch = max(1, elements // n**2)

    def ours(y_pred: Tensor, target: Tensor, levels: Tensor, backend: str = "auto") -> Tensor:
        return functional.quantile_huber_loss(y_pred, target, levels, backend=backend)

    def plain(y_pred: Tensor, target: Tensor, levels: Tensor) -> Tensor:
        error = target - y_pred
        huber = torch.where(error.abs() <= 1, 0.5 * error**2, error.abs() - 0.5)
        return ((levels - (error < 0).float()).abs() * huber).mean()

    def tuned(y_pred: Tensor, target: Tensor, levels: Tensor) -> Tensor:
        y_pred, target = torch.broadcast_tensors(y_pred, target)
        return quantile_huber(y_pred, target, quick_mean, levels, 1.0)

    return Workload((draw.normal(batch, n, 1).requires_grad_(), draw.normal(batch, 1, n), levels), ours, plain, tuned)


def forces(elements: int, device: torch.device) -> Workload:
    """Huber on float64 forces [atoms, 3], with one δ for each atom."""
    draw, atoms = Draw(device, torch.float64), max(1, elements // 3)

    def ours(y_pred: Tensor, target: Tensor, delta: Tensor, backend: str = "auto") -> Tensor:
        return functional.huber_loss(y_pred, target, delta, backend=backend)

    def plain(y_pred: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        error = (y_pred - target).abs()
        return torch.where(error <= delta, 0.5 * error**2, delta * (error - 0.5 * delta)).mean()

    def tuned(y_pred: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        # With c the clipped error, the loss is c·(error − c/2) and its slope is c.
        error = y_pred - target
        clipped = error.detach().clamp(-delta, delta).flatten()
        return (clipped.dot(error.flatten()) - 0.5 * clipped.dot(clipped)) / error.numel()

    inputs = (draw.normal(atoms, 3).requires_grad_(), draw.normal(atoms, 3), 0.1 + draw.uniform(atoms, 1))
    return Workload(inputs, ours, plain, tuned)


WORKLOADS: dict[str, Callable[[int, torch.device], Workload]] = {
    build.__name__: build for build in (depth, diffusion, weather, detection, forecasting, qr_dqn, forces)
}
