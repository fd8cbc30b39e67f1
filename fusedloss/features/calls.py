"""The entry points of the public functions and modules: a loss, and one that is ranked, with or without a group."""

from functools import partial

from torch import Tensor

from ..core import checks
from ..core.hints import Hint
from ..core.types import Dim, Group
from ..families import Family
from ..problem import sharded
from ..problem.inputs import Inputs
from . import direct, distributed, dtensors, plain, subclasses, tails
from .request import Request, ready


def loss(
    family: Family, inputs: Inputs, reduction: str, dim: Dim, group: Group, backend: str, hint: Hint | None = None
) -> Tensor:
    if inputs.has_subclass():
        if subclasses.among(inputs):
            again = partial(loss, family, reduction=reduction, dim=dim, group=group, backend=backend, hint=hint)
            return subclasses.unwrapped(again, inputs)
        if group is None and sharded.among(inputs.tensors()):
            return dtensors.loss(family, inputs, reduction, dim, backend, hint)
    if group is None:
        is_bare = inputs.mask is None and inputs.weights is None and dim is None and not inputs.holds_vectors
        if is_bare and backend == "auto" and type(inputs.normalize) is str and inputs.normalize == "weights":
            result = direct.loss(family, inputs.y_pred, inputs.target, reduction, inputs.parameters)
            if result is not None:
                return result
        return plain.loss(family, inputs, reduction, dim, backend, hint)
    checks.options(reduction, dim, "weights", group, backend)
    return distributed.loss(family, inputs, reduction, group, backend, hint)


def psi(family: Family, inputs: Inputs, backend: str) -> Tensor:
    if subclasses.among(inputs):
        return subclasses.unwrapped(partial(psi, family, backend=backend), inputs)
    return (dtensors if sharded.among(inputs.tensors()) else plain).psi(family, inputs, backend)


def ranked(family: Family, inputs: Inputs, request: Request, group: Group, backend: str) -> Tensor:
    """A tail, a trimmed mean or a scale."""
    if any(isinstance(x, Tensor) for x in request.window[:2]):
        request = request._replace(window=ready(request.window, inputs.target))
    if inputs.has_subclass():
        if subclasses.among(inputs):
            return subclasses.unwrapped(partial(ranked, family, request=request, group=group, backend=backend), inputs)
        if group is None and sharded.among(inputs.tensors()):
            return dtensors.ranked(family, inputs, request, backend)
    if group is None:
        return tails.solve(family, inputs, request, backend)
    checks.process_group(group)
    return distributed.ranked(family, inputs, request, group, backend)
