"""A robust estimate of the residuals' standard deviation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import selection
from ..core.arithmetic import divide, widest
from ..fused.plans import Plan
from ..fused.tails import TailPlan
from ..problem.describe import Problem
from ..problem.inputs import Inputs
from ..reference import losses as reference
from ..reference import tails as reference_tails
from ..selection.across import sum_across
from . import ranking


def of_rows(found: Plan | Problem, inputs: Inputs, backend: str, groups: Sequence[ProcessGroup]) -> Tensor:
    """The scale of each row, from the route of its |r|."""
    if isinstance(found, TailPlan):
        sizes, count, mean = found.rows(found.operands(inputs))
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
    # The factors make both estimates equal the standard deviation of Gaussian noise.
    fallback = (1.253314 * mean).to(median.dtype)
    return torch.where(median != 0, 1.482602 * median, torch.where(fallback != 0, fallback, 1))


def _counted(sizes: Tensor, count: Tensor | None) -> Tensor:
    return sizes.new_full(sizes.shape[:-1], sizes.shape[-1], dtype=widest(sizes.device)) if count is None else count
