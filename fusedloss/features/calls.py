"""The entry points of the public functions and modules: a loss, and the tail of one, with or without a group."""

from functools import partial

from torch import Tensor

from .. import dispatch, selection
from ..core import checks
from ..core.hints import Hint
from ..core.types import Dim, Group
from ..families import Family
from ..problem.inputs import Inputs
from ..reference import sharded
from . import distributed, dtensors, subclasses, tails


def loss(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, group: Group, backend: str, hint: Hint | None = None
) -> Tensor:
    if inputs.has_subclass():
        if subclasses.among(inputs, backend):
            again = partial(loss, family, reduction=reduction, dim=dim, group=group, backend=backend, hint=hint)
            return subclasses.unwrapped(again, inputs)
        if group is None and sharded.among(inputs.tensors()):
            return dtensors.loss(family, inputs, reduction, dim, backend, hint)
    if group is None:
        return dispatch.loss(family, inputs, reduction, dim, backend, hint)
    checks.options(reduction, dim, "weights", group, backend)
    return distributed.loss(family, inputs, reduction, group, backend, hint)


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    if subclasses.among(inputs, backend):
        return subclasses.unwrapped(partial(psi, family, backend=backend), inputs)
    return (dtensors if sharded.among(inputs.tensors()) else dispatch).psi(family, inputs, backend)


def cvar(family: Family, inputs: Inputs, dim: Dim, tail: selection.Tail, group: Group, backend: str) -> Tensor:
    """The tail of the means over `dim`, or of the elements if it is None."""
    if inputs.has_subclass() and subclasses.among(inputs, backend):
        return subclasses.unwrapped(partial(cvar, family, dim=dim, tail=tail, group=group, backend=backend), inputs)
    if group is None:
        return tails.cvar(family, inputs, dim, tail, None, backend)
    checks.process_group(group)
    return distributed.cvar(family, inputs, dim, tail, group, backend)
