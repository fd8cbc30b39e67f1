"""The adaptive loss's latents: where they start, and the stored record that gives them their meaning."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..core import checks
from ..core.types import Value
from ..features.adaptive import SCALE_FLOOR, Limits
from ..problem import sharded
from .state import State

NAMES = ("latent_alpha", "latent_scale")
# A number or nested lists of them. Unlike a tensor's, their values survive the meta device.
Numbers: TypeAlias = "float | list[Numbers]"

# A learned α starts 1e-3 inside its bounds, where the sigmoid still has a slope. The hair more is for rounding.
_START_MARGIN = 1e-3 * 1.001
# In float64 the sigmoid of this latent, or of its negative, is exactly 1 or 0. It stands for an α fixed at a bound.
_SATURATED = 750
# Values of α this close count as equal, since one of them may have passed through float32.
_ROUNDING = 2e-7
_RECORD = struct.Struct("<dd?")


def _latent_alpha(alpha: float, limits: Limits, learned: bool) -> float:
    low, high = limits.low, limits.high
    if not low - _ROUNDING <= alpha <= high + _ROUNDING:
        raise ValueError(f"alpha_init must be within [{low}, {high}], got {alpha!r}")
    margin = min(_START_MARGIN, (high - low) / 2) if learned else 0
    fraction = (min(max(alpha, low + margin), high - margin) - low) / (high - low or 1)
    return math.log(fraction / (1 - fraction)) if 0 < fraction < 1 else math.copysign(_SATURATED, fraction - 0.5)


def _latent_scale(scale: float) -> float:
    if not SCALE_FLOOR < scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale_init must be finite and above {SCALE_FLOOR}, got {scale!r}")
    excess = scale - SCALE_FLOOR
    return excess + math.log(-math.expm1(-excess))


def _numbers(name: str, value: Value) -> Numbers:
    if not isinstance(value, Tensor):
        return checks.real(name, value)
    checks.tensor(name, value)
    if value.is_meta or value.numel() == 0:
        raise ValueError(f"{name} must hold values, got an empty or meta tensor; make it with device='cpu'")
    return sharded.whole(value).tolist()


def initial(alpha: Value, scale: Value, limits: Limits, learn_alpha: bool) -> tuple[Numbers, Numbers]:
    """The latents that give `alpha` and `scale`."""
    return (
        _mapped(lambda x: _latent_alpha(x, limits, learn_alpha), _numbers("alpha_init", alpha)),
        _mapped(_latent_scale, _numbers("scale_init", scale)),
    )


def _mapped(function: Callable[[float], float], numbers: Numbers) -> Numbers:
    return [_mapped(function, x) for x in numbers] if isinstance(numbers, list) else function(numbers)


def joint_shape(shape: Sequence[int], latents: tuple[Numbers, Numbers]) -> tuple[int, ...]:
    """The shape of both latents: `shape`, or that of their initial values if it is empty."""
    if not isinstance(shape, (tuple, list)) or not all(checks.is_integer(n) and int(n) > 0 for n in shape):
        raise ValueError(f"shape must be a tuple of positive sizes, such as (1, C, 1, 1), got {shape!r}")
    given = [np.array(values).shape for values in latents]
    rank = max(map(len, given))
    joint = tuple(shape) or tuple(map(max, zip(*(own for own in given if len(own) == rank), strict=True)))
    for name, own in zip(("alpha_init", "scale_init"), given, strict=True):
        # As with a loss's parameters, a lower rank is refused, because its axes could line up in two ways.
        fits = len(own) == len(joint) and all(n in (1, size) for n, size in zip(own, joint, strict=True))
        if not fits and (math.prod(own) > 1 or len(own) > len(joint)):
            raise ValueError(
                f"{name} must have one element, or the rank of and broadcast to shape {list(joint)}, "
                f"got shape {list(own)}"
            )
    return joint


def movable(latent: Tensor, limits: Limits, was_fixed: bool) -> Tensor:
    """A stored latent of α, for a module that learns it. A fixed α gets the margin that a new module would give it."""
    edge = _latent_alpha(limits.high, limits, learned=True)
    inside = latent.clamp(-abs(edge), abs(edge))
    # Format 1 does not say whether α was fixed, but no gradient leads as far as a saturated latent.
    return inside if was_fixed else torch.where(latent.abs() >= _SATURATED, inside, latent)


class Record(NamedTuple):
    """What format 2 stores beside the latents."""

    low: float
    high: float
    learned: bool

    def encode(self) -> Tensor:
        """One float32 for each bit. Zeros and ones survive a checkpoint's being averaged, cast to 16 bits, or both."""
        return torch.tensor(
            np.unpackbits(np.frombuffer(_RECORD.pack(*self), np.uint8)), dtype=torch.float32, device="cpu"
        )

    @classmethod
    def decode(cls, stored: Tensor, prefix: str) -> Self:
        values = stored.tolist()
        if stored.shape != (8 * _RECORD.size,) or not all(-0.5 < x < 1.5 for x in values):
            raise ValueError(f"{prefix}_extra_state must be the record that AdaptiveRobustLoss stores, got {stored}")
        return cls(*_RECORD.unpack(np.packbits([round(x) for x in values]).tobytes()))

    def require_bounds(self, limits: Limits, prefix: str) -> None:
        if not (abs(self.low - limits.low) <= _ROUNDING and abs(self.high - limits.high) <= _ROUNDING):
            raise ValueError(
                f"{prefix}latent_alpha was stored with alpha_min={self.low} and alpha_max={self.high}, and would mean "
                f"another α within this module's [{limits.low}, {limits.high}]. Build the module with the stored "
                "bounds. To change them, load it that way and pass its alpha and scale to a new module as alpha_init "
                "and scale_init."
            )


def refuse_foreign_keys(state: State, prefix: str) -> None:
    if found := [prefix + name for name in ("_alpha_logits", "_scale_raw") if prefix + name in state]:
        raise ValueError(
            f"The state holds torchregress's {' and '.join(found)}, which fusedloss cannot read. To carry the values "
            "over, load them in torchregress, pass the α and scale that they give there to "
            "AdaptiveRobustLoss(alpha_init=..., scale_init=...), delete those keys and load the rest with strict=False."
        )
