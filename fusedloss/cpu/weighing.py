"""How much each element of a block counts: its mask, its weight, the denominator and the upstream gradient."""

import math

import torch
from torch import Tensor

from ..core.arithmetic import as_tensor
from ..core.types import Operand
from ..problem.jobs import Job, Operands
from .arithmetic import IN_BLOCK, flags, gate

LARGEST = torch.finfo(torch.float32).max


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """`first`, made 0 where the flags of `second` are. None stands for 1 everywhere."""
    return second if first is None else first if second is None else gate(first, second)


def _is_extreme(denominator: Operand | None, unit: float) -> bool:
    if isinstance(denominator, Tensor):
        return any(_is_extreme(x.item(), unit) for x in (denominator.abs() + (denominator == 0)).aminmax())
    return denominator is not None and denominator != 0 and not 1e-10 < abs(denominator * unit) < 1e15


class Weighing:
    """`unmasked` is the mask as flags, and `weight` is mask · weights. Either may be None, for 1."""

    def __init__(self, job: Job, block: Operands) -> None:
        self.job, self.block, self.denominator = job, block, block.denominator
        self.unmasked = None if block.mask is None else flags(block.mask, job.dtype)
        self.weight = both(block.weights, self.unmasked)

    def is_extreme(self) -> bool:
        """With tiny or huge weights, upstream / denominator can leave the range where weight / denominator cannot."""
        weights, job = self.block.weights, self.job
        return weights is not None and (
            weights.dtype != job.dtype or _is_extreme(self.denominator, job.denominator_unit)
        )

    def over(self, x: Tensor) -> Tensor:
        """`x` over a denominator of any size, in float64."""
        assert self.denominator is not None
        return x.double() / self.denominator / self.job.denominator_unit

    def factor(self, like: Tensor, divides: bool) -> tuple[Operand, Tensor | None]:
        """What multiplies every gradient, and flags for the elements that have one, or None for all."""
        upstream, denominator, unit = self.block.upstream, self.denominator, self.job.denominator_unit
        factor = 1.0 if upstream is None else upstream
        if not isinstance(denominator, Tensor) and denominator != 0:
            return self.in_range(factor / (denominator * unit)) if divides and denominator else factor, None
        denominator = as_tensor(like, denominator)
        live = flags(denominator, like.dtype)
        factor = factor / (denominator * unit).to(like.dtype) if divides else factor
        return factor, None if IN_BLOCK.known_within(live, 1, 1) else live

    def in_range(self, x: Operand) -> Operand:
        """A number too large for the arithmetic dtype as the infinity that it would round to."""
        return x * math.inf if type(x) is float and abs(x) > LARGEST and self.job.dtype == torch.float32 else x
