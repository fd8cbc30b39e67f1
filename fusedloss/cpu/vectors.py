"""Vector residuals on a block: their norms, and the gradient along each."""

import torch
from torch import Tensor

from ..core.arithmetic import as_tensor
from ..core.types import Operand
from ..core.vectors import polar
from .arithmetic import IN_BLOCK, gate
from .sums import is_finite

# Up to this many components are taken one at a time, if they lie apart or if they lie side by side. Taken together,
# the first kind would move between the threads' caches, and the second would give torch very short inner loops.
_MOST_APART, _MOST_ADJACENT = 16, 5
# `vector_norm` takes one pass along adjacent components, but its sum drifts on longer vectors than this.
_MOST_FOR_VECTOR_NORM = 512
# Within these norms no square has overflowed or vanished, and a slope over the norm loses no digit that matters.
_LEAST, _MOST = 2.0**-40, 2.0**24


class Residuals:
    """The differences of two blocks whose last axis holds vectors, and their `norm`."""

    def __init__(self, y_pred: Tensor, target: Tensor, unmasked: Tensor | None) -> None:
        """`unmasked` holds flags for `gate`, one for each vector."""
        if y_pred.shape != target.shape:
            y_pred, target = torch.broadcast_tensors(y_pred, target)
        length, is_adjacent = y_pred.shape[-1], y_pred.stride(-1) == 1
        self._is_split = length <= (_MOST_ADJACENT if is_adjacent else _MOST_APART)
        self._parts = list(map(torch.sub, self._split(target), self._split(y_pred)))
        self._are_directions = False
        squares, least, most = self._squares()
        if not most < _MOST**2 and unmasked is not None:
            # Most likely that is a hole in the target, which the mask covers.
            self._parts = [gate(part, self._per_part(unmasked)) for part in self._parts]
            squares, least, most = self._squares()
        if most < _MOST**2 and least > _LEAST**2:
            self.norm = self._divisor = squares.sqrt_()
        elif most < _MOST**2 and self._are_hits(is_small := IN_BLOCK.indicator(torch.le, squares, _LEAST**2)):
            self._divisor = squares.add_(is_small).sqrt_()
            self.norm = self._divisor - is_small
        else:
            self.norm = self._normalize()

    def _squares(self) -> tuple[Tensor, float, float]:
        """Each vector's sum of squares, and the least and the greatest of those."""
        first, *others = self._parts
        if self._is_split:
            squares = first * first
            for part in others:
                squares.addcmul_(part, part)
        elif first.stride(-1) == 1 and first.shape[-1] <= _MOST_FOR_VECTOR_NORM:
            squares = torch.linalg.vector_norm(first, dim=-1).square_()
        else:
            squares = (first * first).sum(-1)
        least, most = squares.aminmax()
        return squares, least.item(), most.item()

    def _are_hits(self, chosen: Tensor) -> bool:
        """Whether the vectors that an indicator picks are exactly 0."""
        return all(IN_BLOCK.known_within(part * self._per_part(chosen), 0, 0) for part in self._parts)

    def _split(self, vectors: Tensor) -> tuple[Tensor, ...]:
        return vectors.unbind(-1) if self._is_split else (vectors,)

    def _per_part(self, x: Tensor) -> Tensor:
        """One value for each vector, in a shape that lines up with a part."""
        return x if self._is_split else x.unsqueeze(-1)

    def _normalize(self) -> Tensor:
        """Put the directions in place of the differences, and return norms that are right at any size."""
        if self._is_split:
            self._parts = [torch.stack(self._parts).movedim(0, -1)]
        norm, direction = polar(self._parts[0])
        # The slope at a NaN norm is NaN unless the element is dropped, and then its direction must not bring NaN back.
        self._parts, self._are_directions = list(self._split(direction.nan_to_num_())), True
        return norm.squeeze(-1)

    def gradient(self, psi: Tensor, gain: Operand, into: Tensor) -> Tensor:
        """That of the vectors, if the result's slope by their norms is ψ · gain."""
        if self._are_directions:
            factor = psi * gain
        elif isinstance(gain, Tensor):
            factor = (psi * gain).div_(self._divisor)
        else:
            factor = torch.addcdiv(as_tensor(psi, 0.0), psi, self._divisor, value=gain)
        if not is_finite(factor):
            # The quotient may have overflowed. And an exact hit has no direction, while its slope need not be finite.
            if not self._are_directions:
                self._normalize()
            factor = torch.where(self.norm == 0, 0, psi * gain)
        for part, out in zip(self._parts, self._split(into), strict=True):
            torch.mul(part, self._per_part(factor), out=out)
        return into
