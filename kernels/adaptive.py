"""The adaptive loss's parameter transforms and log Z: one launch forward and one backward.

Its twin is `fusedloss/features/adaptive.py`. There are few parameters, so all of it runs in float64.
"""

import triton
import triton.language as tl
from torch import Tensor

from fusedloss.core import tables

from . import device
from .elementary import LN2, greater, lesser, log2_1p_square, narrow

LOG_Z = tl.constexpr(tables.LOG_Z)
BLOCK = tl.constexpr(128)


@triton.jit
def _log_partition(alpha: tl.tensor) -> tl.tuple:
    """log Z(α) and its slope."""
    MAP: tl.constexpr = LOG_Z[0]
    SERIES: tl.constexpr = LOG_Z[1]
    rise = alpha + MAP[0]
    fall = 2 - alpha + MAP[1]
    z = (tl.log(rise / fall) - MAP[2]) / MAP[3]
    # Clenshaw's recurrence for the Chebyshev series, and the same differentiated.
    b1, b2, d1, d2 = tl.zeros_like(z), tl.zeros_like(z), tl.zeros_like(z), tl.zeros_like(z)
    for k in tl.static_range(len(SERIES) - 1, 0, -1):
        d1, d2 = 2 * (b1 + z * d1) - d2, d1
        b1, b2 = 2 * z * b1 - b2 + SERIES[k], b1
    return z * b1 - b2 + SERIES[0], (b1 + z * d1 - d2) * (1 / rise + 1 / fall) / MAP[3]


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=["count"])
def transform_kernel(
    latent_alpha: tl.tensor,
    latent_scale: tl.tensor,
    alpha: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    d_latent_alpha: tl.tensor,
    d_latent_scale: tl.tensor,
    count: tl.int64,
    low: tl.float64,
    high: tl.float64,
    cap: tl.float64,
    floor: tl.float64,
    BACKWARD: tl.constexpr,
) -> None:
    """Forward writes `alpha`, `scale` and `offset`. Backward reads their gradients there and writes the latents'."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = i < count
    a = tl.load(latent_alpha + i, mask=mask).to(tl.float64)
    s = tl.load(latent_scale + i, mask=mask).to(tl.float64)
    span = tl.full((), high, tl.float64) - low
    # log Z must belong to the very α that the loss will use, so α is rounded first.
    shape = narrow(lesser(span * _sigmoid(a) + low, tl.full((), cap, tl.float64)), offset).to(tl.float64)
    u = tl.exp(-tl.abs(s))
    width = greater(s, 0.0) + log2_1p_square(u, 0.0, False, u, 1.0, u, False) * LN2 + floor
    log_z, slope = _log_partition(shape)
    if BACKWARD:
        d_offset = tl.load(offset + i, mask=mask).to(tl.float64)
        if d_latent_alpha is not None:
            d_shape = tl.load(alpha + i, mask=mask) + d_offset * slope
            tl.store(d_latent_alpha + i, narrow(d_shape * span * _sigmoid(a) * _sigmoid(-a), d_latent_alpha), mask=mask)
        if d_latent_scale is not None:
            d_width = tl.load(scale + i, mask=mask) + d_offset / width
            tl.store(d_latent_scale + i, narrow(d_width * _sigmoid(s), d_latent_scale), mask=mask)
    else:
        tl.store(alpha + i, narrow(shape, alpha), mask=mask)
        tl.store(scale + i, narrow(width, scale), mask=mask)
        tl.store(offset + i, narrow(tl.log(width) + log_z, offset), mask=mask)


def transform(tensors: list[Tensor | None], limits: tuple[float, ...], backward: bool) -> None:
    """Run the kernel on its seven contiguous tensors."""
    first = next(x for x in tensors if x is not None)
    count = first.numel()
    arguments = (*tensors, count, *limits, backward)
    device.launch(transform_kernel, triton.cdiv(count, BLOCK.value), device.Resources(warps=4), first.device, arguments)
