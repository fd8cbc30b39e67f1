"""Where the prediction of a loss's upstream gradient lives. It affects speed only."""

import math

import torch
from torch import Tensor

# Hints that a captured CUDA graph writes to. They must outlive their modules.
_captured: dict[int, Tensor] = {}


def same(a: float, b: float) -> bool:
    return a == b and math.copysign(1, a) == math.copysign(1, b)


class HostHint:
    """The rule of `kernels/prediction.py`, for the CPU engine.

    A value is expected once it has come `needed` times in a row. Each wrong prediction doubles that number, so that
    terms with different upstream values settle on predicting nothing; a miss that ends a long run of hits resets it.
    """

    def __init__(self) -> None:
        self.expected = self.last = 1.0
        self.run = self.needed = 1

    def observe(self, upstream: float, missed: bool) -> None:
        if missed:
            self.needed = 2 if self.run >= self.needed + 4 else min(2 * self.needed, 64)
        self.run = self.run + 1 if same(self.last, upstream) else 1
        self.last = upstream
        self.expected = upstream if self.run >= self.needed else math.nan


class Hint:
    """One prediction for each device. A copy starts afresh, so modules pickle and move without it."""

    def __init__(self) -> None:
        self.host = HostHint()
        self._devices: dict[torch.device, Tensor] = {}
        self._spare: Hint | None = None

    def __reduce__(self) -> tuple[type["Hint"], tuple[()]]:
        return Hint, ()

    def spare(self) -> "Hint":
        """A second hint, for a term that meets one with this hint in the same step."""
        self._spare = self._spare or Hint()
        return self._spare

    def on(self, device: torch.device) -> Tensor:
        """The kernels' hint. One that would be made inside a graph capture is not kept, and expects nothing."""
        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        hint = self._devices.get(device)
        if hint is None:
            hint = torch.full((4,), math.nan if capturing else 1.0, dtype=torch.float64, device=device)
            return hint if capturing else self._devices.setdefault(device, hint)
        if capturing:
            _captured[id(hint)] = hint
        return hint
