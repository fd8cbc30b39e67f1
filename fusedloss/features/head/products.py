"""The two matrix products that carry a chunk's gradient back to `hidden` and `weight`.

Both add to sums of at least float32, so the number of chunks costs no accuracy in half precision.
"""

import torch
from torch import Tensor

# A scaled gradient stays below 2 to this power. The largest float16 is just below 2¹⁶.
_FLOAT16_TOP = 15


def sums_halves_in_float32(device: torch.device) -> bool:
    """Whether torch has a product of half-precision matrices with a float32 result. Elsewhere they are widened."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


class Products:
    """For a prediction of `dtype` on `device`."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.factor_dtype = dtype if sums_halves_in_float32(device) else self.sum_dtype
        # That in which the pass writes a chunk's gradient. A mean's would underflow in float16, and the loss scale
        # that is meant to prevent this does not arrive until backward.
        self.gradient_dtype = self.sum_dtype if dtype == torch.float16 else self.factor_dtype

    def factor(self, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """A chunk's gradient in the dtype of the factors, and the power of two that it was divided by, if any."""
        if gradient.dtype == self.factor_dtype:
            return gradient, None
        largest = torch.linalg.vector_norm(gradient.nan_to_num(0, 0, 0), torch.inf)
        unit = (largest.log2().ceil() - _FLOAT16_TOP).exp2().clamp(min=torch.finfo(gradient.dtype).tiny)
        return torch.div(gradient, unit, out=torch.empty_like(gradient, dtype=self.factor_dtype)), unit

    def add(self, total: Tensor, left: Tensor, right: Tensor, unit: Tensor | None, is_first: bool) -> None:
        """Add unit · left @ right to `total`, which holds nothing yet if this `is_first`."""
        if unit is None:
            _multiply(total, left, right, adds=not is_first)
        elif is_first:
            _multiply(total, left, right, adds=False).mul_(unit)
        else:
            # A product takes its coefficient from the host, and `unit` is on the device.
            total.addcmul_(_multiply(torch.empty_like(total), left, right, adds=False), unit)


def _multiply(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> Tensor:
    if left.dtype == out.dtype:
        return torch.addmm(out, left, right, beta=int(adds), out=out)
    return torch.addmm(out, left, right, out.dtype, beta=int(adds), out=out)
