"""Which selection serves which tensor."""

import functools
import warnings
from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from .across import select_across
from .cpu import select_cpu
from .cuda import library_problem, select_cuda
from .reference import select_torch
from .window import Window


def select(
    items: Tensor, count: Tensor | None, window: Window, groups: Sequence[ProcessGroup] = ()
) -> tuple[Tensor, Tensor]:
    """Run the fastest eager selection for the items' device, or the one across the ranks of ``groups``."""
    if groups:
        return select_across(items, count, window, *groups)
    if items.is_cpu:
        return select_cpu(items, count, window)
    if items.is_cuda and _library_runs_on(items.get_device()):
        return select_cuda(items, count, window)
    return select_torch(items, count, window)


@functools.cache
def _library_runs_on(device: int) -> bool:
    problem = library_problem(device)
    if problem is not None:
        _warn_once(problem)
    return problem is None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"fusedloss is selecting with a slower sort: {problem}", RuntimeWarning, stacklevel=2)
