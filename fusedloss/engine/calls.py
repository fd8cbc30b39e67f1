"""The engine's two entry points: a loss, and the tail of one."""

from typing import Any

from torch import Tensor

from .. import selection
from . import checks, dispatch, distributed
from .families import Family
from .hints import Hint


def loss(
    family: Family, inputs: list[Any], reduction: str, dim: Any, group: Any, backend: str, hint: Hint | None = None
) -> Tensor:
    """`inputs` is y_pred, target, mask, weights, normalize and the family's parameters. The list is consumed."""
    if group is None:
        return dispatch.loss(family, inputs, reduction, dim, backend, hint)
    checks.options(reduction, dim, "weights", group, backend)
    return distributed.loss(family, inputs, reduction, group, backend, hint)


def cvar(
    family: Family, inputs: list[Any], dim: Any, tail: selection.Tail, group: Any, backend: str, alone: str = ""
) -> Tensor:
    """The tail of the means over `dim`, or of the elements if it is None."""
    if group is None:
        return dispatch.cvar(family, inputs, dim, tail, None, backend, alone)
    checks.process_group(group)
    return distributed.cvar(family, inputs, dim, tail, group, backend, alone)
