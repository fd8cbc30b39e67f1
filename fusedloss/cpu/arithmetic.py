"""The formulas' arithmetic on a block, where values can be read freely and nothing is differentiated or traced.

On the CPU `torch.where` costs as much as 25 multiplications, and a comparison as much as 4. So this avoids both, takes
one pass where torch has an operator for two, and looks at the values to skip care that is not needed.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic, as_tensor
from ..core.types import Operand

# The integers that are as wide as each float.
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_hardshrink_backward = torch.ops.aten.hardshrink_backward.default


def flags(x: Tensor, dtype: torch.dtype) -> Tensor:
    """1 where `x` is not 0, and else 0. torch converts booleans to floats several times faster by way of bytes."""
    return (x.to(torch.uint8) if x.dtype == torch.bool else IN_BLOCK.indicator(torch.ne, x, 0)).to(dtype)


def gate(x: Tensor, kept: Tensor) -> Tensor:
    """0 where `kept` is 0, whatever `x` holds there, and else `x`. Where `kept` is NaN it may be either.

    That is what this operator of torch's computes, and it is over ten times faster than `where`.
    """
    return _hardshrink_backward(x, kept, 0)


@functools.lru_cache(maxsize=256)
def constant(number: float, dtype: torch.dtype) -> Tensor:
    """A number as a tensor, which must not be written to. Making one takes as long as a small operation."""
    # The cache takes -0 for 0, so both must give the same.
    return torch.scalar_tensor(number + 0.0, dtype=dtype, device="cpu")


class BlockArithmetic(Arithmetic):
    differentiable = False
    in_block = True

    def clip(self, x: Tensor, bound: Operand) -> Tensor:
        return x.clamp(max=bound).clamp_(min=-bound) if isinstance(bound, Tensor) else x.clamp(-bound, bound)

    def known_below(self, x: Operand, limit: float) -> bool:
        return (x.amax().item() if isinstance(x, Tensor) else x) < limit

    def known_within(self, x: Operand, low: float, high: float) -> bool:
        if not isinstance(x, Tensor):
            return super().known_within(x, low, high)
        least, most = x.aminmax()
        return low <= least.item() and most.item() <= high

    def known_never(self, condition: Tensor | bool) -> bool:
        return not (condition.any() if isinstance(condition, Tensor) else condition)

    def indicator(self, compare: Callable[..., Tensor], x: Tensor, other: Operand) -> Tensor:
        return compare(x, other, out=torch.empty_like(x))

    def blend(self, flag: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.lerp(other, chosen, flag)

    def condition(self, compare: Callable[..., Tensor], x: Tensor, other: Tensor) -> Tensor:
        return compare(x, other, out=x.new_empty(0)).to(_BITS[x.dtype])

    def choose(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        # On the numbers' bits, as integers that wrap around, this is exact.
        bits = other.view(condition.dtype)
        return torch.addcmul(bits, chosen.view(condition.dtype) - bits, condition).view(other.dtype)

    def multiply_add(self, a: Tensor, b: Operand, c: Operand) -> Tensor:
        c = c if isinstance(c, Tensor) else constant(c, a.dtype)
        return torch.addcmul(c, a, b) if isinstance(b, Tensor) else torch.add(c, a, alpha=b)

    def product(self, a: Tensor, b: Tensor, factor: Operand, plus: float = 0.0) -> Tensor:
        if isinstance(factor, Tensor):
            a, factor = factor * a, 1.0
        return torch.addcmul(constant(plus, a.dtype), a, b, value=factor)

    def over_temporary(self, x: Tensor, divisor: Tensor) -> Tensor:
        # The divisor is still in the cache, and fresh memory is not.
        return torch.div(x, divisor, out=divisor)

    def polynomial(self, x: Tensor, coefficients: Sequence[Operand]) -> Tensor:
        result = self.multiply_add(x, coefficients[0], coefficients[1])
        for coefficient in coefficients[2:]:
            torch.addcmul(as_tensor(x, coefficient), result, x, out=result)
        return result


IN_BLOCK = BlockArithmetic()
