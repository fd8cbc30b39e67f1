"""Each loss as a paper states it, with no tuning and no guards. This is the code that torch.compile is given."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Value = float | Tensor


def huber(r: Tensor, delta: Value) -> Tensor:
    size = r.abs()
    return torch.where(size <= delta, 0.5 * r**2, delta * (size - 0.5 * delta))


def smooth_l1(r: Tensor, beta: Value) -> Tensor:
    size = r.abs()
    return torch.where(size < beta, 0.5 / beta * r**2, size - 0.5 * beta)


def tukey_biweight(r: Tensor, c: Value) -> Tensor:
    return torch.where(r.abs() <= c, c**2 / 6 * (1 - (1 - (r / c) ** 2) ** 3), c**2 / 6)


def barron(r: Tensor, alpha: Value, scale: Value) -> Tensor:
    b = (alpha - 2).abs() if isinstance(alpha, Tensor) else abs(alpha - 2)
    return b / alpha * (((r / scale) ** 2 / b + 1) ** (alpha / 2) - 1)


def lookup(function: Callable[[Tensor], Tensor], end: float, device: torch.device) -> Callable[[Tensor], Tensor]:
    """`function` on [0, end], interpolated in a table that stays on the device, as Barron's own code does for log Z."""
    pieces = 2**14
    exact = function(torch.linspace(0, end, pieces + 1, dtype=torch.float64))
    values, rises = exact.to(device, torch.float32), exact.diff().to(device, torch.float32)

    def interpolated(x: Tensor) -> Tensor:
        position = x * (pieces / end)
        piece = position.detach().flatten().long().clamp(max=pieces - 1)
        # Indexing with a 0-d tensor would read it on the host.
        return (values[piece] + rises[piece] * (position.flatten() - piece)).view_as(x)

    return interpolated


# ρ(r, *parameters), by family.
RHO: dict[str, Callable[..., Tensor]] = {
    "mse": lambda r: r**2,
    "l1": lambda r: r.abs(),
    "huber": huber,
    "smooth_l1": smooth_l1,
    "pseudo_huber": lambda r, delta: delta**2 * (torch.sqrt(1 + (r / delta) ** 2) - 1),
    "cauchy": lambda r, c: torch.log(1 + (r / c) ** 2),
    "tukey_biweight": tukey_biweight,
    "barron": barron,
    "log_cosh": lambda r, scale: torch.log(torch.cosh(scale * r)),
    "charbonnier": lambda r, eps: torch.sqrt(r**2 + eps**2),
    "quantile": lambda r, q: torch.maximum(q * r, (q - 1) * r),
    "expectile": lambda r, tau: 2 * (tau - (r < 0).to(r.dtype)).abs() * r**2,
    "quantile_huber": lambda r, q, delta: (q - (r < 0).to(r.dtype)).abs() * huber(r, delta),
}

# torch's own operators, and the names of their modules.
OPERATORS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "mse": (F.mse_loss, "MSELoss"),
    "l1": (F.l1_loss, "L1Loss"),
    "huber": (F.huber_loss, "HuberLoss"),
    "smooth_l1": (F.smooth_l1_loss, "SmoothL1Loss"),
}
