"""A robust estimate of the residuals' standard deviation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import dispatch, selection
from ..core.arithmetic import divide, widest
from ..core.types import Dim
from ..cpu.sweep import Sweep as CpuSweep
from ..families import L1
from ..fused import compiled
from ..fused.plans import Plan
from ..fused.tails import TailPlan
from ..problem.describe import Problem, Ranked, describe
from ..problem.inputs import Inputs
from ..reference import losses as reference
from ..reference import tails as reference_tails
from ..selection.across import sum_across
from . import ranking, short
from .request import Request


def of_rows(found: Plan | Problem, inputs: Inputs, backend: str, groups: Sequence[ProcessGroup]) -> Tensor:
    """The scale of each row, from the route of its |r|."""
    if isinstance(found, TailPlan):
        operands = found.operands(inputs)
        quick = short.median(found.problem, operands) if found.engine is CpuSweep and not groups else None
        if quick is not None:
            return _per_median() * quick
        sizes, count, mean = found.rows(operands)
        assert mean is not None
        median = selection.select(sizes, count, selection.Median(), groups)[0]
    else:
        assert isinstance(found, Problem)
        sizes, count = reference_tails.rows(found, reference.loss(found, inputs), inputs.mask)
        mean = divide(sizes.clamp(min=0), _counted(sizes, count).unsqueeze(-1)).sum(-1)
        median = ranking.rank(sizes, count, selection.Median(), backend == "torch", groups)[1]
    if groups:
        own = _counted(sizes, count)
        mean = sum_across(mean * divide(own, sum_across(own.clone(), groups)), groups)
    # Gaussian noise has this standard deviation if its mean size is 1.
    fallback = (1.253314 * mean).to(median.dtype)
    return torch.where(median != 0, _per_median() * median, torch.where(fallback != 0, fallback, 1))


def _per_median() -> float:
    """The standard deviation of Gaussian noise whose median size is 1. A global would trip `dynamic=True`."""
    return 1.482602


def _counted(sizes: Tensor, count: Tensor | None) -> Tensor:
    return sizes.new_full(sizes.shape[:-1], sizes.shape[-1], dtype=widest(sizes.device)) if count is None else count


def is_compiled(inputs: Inputs, backend: str) -> bool:
    """Whether a call goes into a graph as one operator. Traced, it would need a second copy of the residuals."""
    return compiled.is_wanted("triton" if backend == "auto" and not inputs.has_subclass() else backend)


def in_graph(inputs: Inputs, within: tuple[int, ...] | None, backend: str) -> Tensor:
    return _operator(inputs.y_pred, inputs.target, inputs.mask, within, backend)


def _posed(dim: list[int] | None, backend: str) -> tuple[str, Dim, str, Ranked]:
    return Request(selection.Median(), None, None if dim is None else tuple(dim)).posed(backend)


@torch.library.custom_op("fusedloss::robust_scale", mutates_args=())
def _operator(y_pred: Tensor, target: Tensor, mask: Tensor | None, dim: list[int] | None, backend: str) -> Tensor:
    inputs = Inputs(y_pred, target, mask)
    return of_rows(dispatch.route(L1, inputs, *_posed(dim, backend)), inputs, backend, ()).contiguous()


@_operator.register_fake
def _(y_pred: Tensor, target: Tensor, mask: Tensor | None, dim: list[int] | None, backend: str) -> Tensor:
    problem = describe(L1, Inputs(y_pred, target, mask), *_posed(dim, backend))
    return y_pred.new_empty(problem.row_extent if problem.row_axes else (), dtype=problem.dtype)
