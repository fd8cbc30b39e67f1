"""Every family's function and module, for whatever runs over all of them: `verify`, the tests and the benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import functional, losses
from .losses.base import FamilyLoss


class Entry(NamedTuple):
    function: Callable[..., Tensor]
    module: type[FamilyLoss]


FAMILIES = {
    module.family.name: Entry(getattr(functional, f"{module.family.name}_loss"), module)
    for module in FamilyLoss.__subclasses__()
    if module.__module__ == losses.CauchyLoss.__module__
}
