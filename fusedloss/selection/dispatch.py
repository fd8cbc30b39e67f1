"""Which selection serves which tensor, eagerly and in a traced graph."""

import functools
import warnings

import torch
from torch import Tensor
from torch._functorch.autograd_function import VmapInfo

from .cpu import select_cpu
from .cuda import library_problem, select_cuda
from .reference import select_torch
from .tail import CUT_LENGTH, Tail, value_dtype


def select(items: Tensor, count: Tensor | None, tail: Tail) -> tuple[Tensor, Tensor]:
    """Run the fastest eager selection for the items' device."""
    if items.is_cpu:
        return select_cpu(items, count, tail)
    if items.is_cuda and _library_runs_on(items.get_device()):
        return select_cuda(items, count, tail)
    return select_torch(items, count, tail)


def select_traced(items: Tensor, count: Tensor | None, tail: Tail) -> tuple[Tensor, Tensor]:
    """Select under ``torch.compile`` or ``torch.export``.

    The graph calls `select` through the operator ``fusedloss::select``. A graph exported from CPU tensors in the
    default, non-strict mode sorts instead, so that it loads without this package.
    """
    if items.is_cuda or (items.is_cpu and torch.compiler.is_dynamo_compiling()):
        return select_operator(items, count, tail.alpha, tail.item_limit(), tail.exact, tail.mean)
    return select_torch(items, count, tail)


@functools.cache
def _library_runs_on(device: int) -> bool:
    problem = library_problem(device)
    if problem is not None:
        _warn_once(problem)
    return problem is None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"fusedloss is selecting CVaR's tail with a slower sort: {problem}", RuntimeWarning, stacklevel=2)


@torch.library.custom_op("fusedloss::select", mutates_args=(), device_types=("cpu", "cuda"))
def select_operator(
    items: Tensor, count: Tensor | None, alpha: float | None, k: int, exact: bool, mean: bool
) -> tuple[Tensor, Tensor]:
    """`select` as one node of a graph. ``k`` is 0 if ``alpha`` is given."""
    return select(items.contiguous(), count, Tail(alpha, k or None, exact, mean))


@select_operator.register_fake
def _(items: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return items.new_empty((), dtype=value_dtype(items)), items.new_empty(CUT_LENGTH, dtype=torch.float64)


@select_operator.register_vmap
def _(
    info: VmapInfo,
    in_dims: tuple[int | None, ...],
    items: Tensor,
    count: Tensor | None,
    alpha: float | None,
    k: int,
    exact: bool,
    mean: bool,
) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    rows = items.expand(info.batch_size, -1) if in_dims[0] is None else items.movedim(in_dims[0], 0)
    return select_torch(rows, count, Tail(alpha, k or None, exact, mean)), (0, 0)
