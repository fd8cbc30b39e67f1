"""The entry points of the public functions and modules: a loss, and the tail of one, with or without a group."""

from torch import Tensor

from .. import dispatch, selection
from ..core import checks
from ..core.hints import Hint
from ..core.types import Dim, Group
from ..families import Family
from ..problem.inputs import Inputs
from . import distributed, tails


def loss(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, group: Group, backend: str, hint: Hint | None = None
) -> Tensor:
    if group is None:
        return dispatch.loss(family, inputs, reduction, dim, backend, hint)
    checks.options(reduction, dim, "weights", group, backend)
    return distributed.loss(family, inputs, reduction, group, backend, hint)


def cvar(family: Family, inputs: Inputs, dim: Dim, tail: selection.Tail, group: Group, backend: str) -> Tensor:
    """The tail of the means over `dim`, or of the elements if it is None."""
    if group is None:
        return tails.cvar(family, inputs, dim, tail, None, backend)
    checks.process_group(group)
    return distributed.cvar(family, inputs, dim, tail, group, backend)
