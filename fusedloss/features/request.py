"""What a call ranks, and which of those items it keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..core import checks
from ..core.types import Dim, Group, Operand
from ..problem import sharded
from ..problem.describe import Ranked, WindowKind
from ..problem.inputs import beside
from ..selection import Median, Tail, Trim, Window
from . import subclasses


class Request(NamedTuple):
    window: Window
    # The items are the means over these axes. With None they are the elements.
    averaged: tuple[int, ...] | None = None
    # Elements are ranked within these axes, so that the others tell rows apart. With None all items are one row.
    within: tuple[int, ...] | None = None
    # The result is the mean over the rows that have an item, or the sum of their tails' sums.
    joins_rows: bool = False

    def posed(self, backend: str) -> tuple[str, Dim, str, Ranked]:
        """The arguments that `route` and `describe` take after the inputs."""
        window = self.window
        kind: WindowKind = "tail" if isinstance(window, Tail) else "trim" if isinstance(window, Trim) else "median"
        return "none" if self.averaged is None else "mean", self.averaged, backend, Ranked(kind, self.within)


def ranked_axes(dim: Dim, group: Group) -> tuple[int, ...] | None:
    """A function's `dim` as a request's `within`."""
    if dim is None:
        return None
    checks.axes(dim)
    if group is not None:
        raise ValueError(f"group ranks all items together and does not go with dim, got dim={dim!r}")
    return tuple([int(axis) for axis in (dim if isinstance(dim, Sequence) else (dim,))])


def checked_trim(trim: object, lower: object) -> Trim:
    upper, least = checks.dropped_fraction("trim", trim), checks.dropped_fraction("lower", lower)
    if not isinstance(upper, Tensor) and not isinstance(least, Tensor) and upper + least >= 1:
        raise ValueError(f"trim + lower must be below 1, got trim={trim!r} and lower={lower!r}")
    return Trim(upper, least)


def ready(window: Window, data: object) -> Window:
    """With each fraction that is a tensor made an ordinary 0-d one, on the device of `data`."""

    def prepared(name: str, x: Operand) -> Operand:
        if not isinstance(x, Tensor) or not isinstance(data, Tensor):
            return x
        x = beside(data, subclasses.plain(sharded.whole(x)).detach().reshape(()))
        if x.device != data.device:
            raise ValueError(f"{name} must be on the CPU or on the inputs' device, {data.device}, got {x.device}")
        return x

    if isinstance(window, Trim):
        return Trim(prepared("trim", window.upper), prepared("lower", window.lower))
    if isinstance(window, Tail) and window.alpha is not None:
        return Tail(prepared("alpha", window.alpha), None, window.exact, window.mean)
    return window


def taken_apart(window: Window) -> tuple[list[Operand], list[int]]:
    """A window's fractions and its integers, for an operator, which cannot take objects."""
    if isinstance(window, Tail):
        alpha = 0.0 if window.alpha is None else window.alpha
        return [alpha], [window.item_limit(), int(window.exact), int(window.mean)]
    return [window.upper, window.lower] if isinstance(window, Trim) else [], []


def put_together(fractions: Sequence[Operand], integers: Sequence[int]) -> Window:
    """The number of fractions tells the kind of window."""
    if len(fractions) != 1:
        return Trim(*fractions) if fractions else Median()
    k, exact, mean = integers
    return Tail(None if k else fractions[0], k or None, bool(exact), bool(mean))
