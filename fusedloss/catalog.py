"""Every family's function and module, for whatever runs over all of them: `verify`, the tests and the benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from . import functional, losses
from .losses.base import FamilyLoss


class Entry(NamedTuple):
    function: Callable[..., Tensor]
    module: type[FamilyLoss]


def _entries() -> dict[str, Entry]:
    modules = {
        module.family.name: module for module in FamilyLoss.__subclasses__() if module.__name__ in losses.__all__
    }
    return {name: Entry(getattr(functional, f"{name}_loss"), module) for name, module in modules.items()}


FAMILIES = _entries()
