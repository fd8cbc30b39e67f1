"""A sum or mean whose elements lie in several processes.

The denominator is pooled first. Each process then divides by it in its own pass, whose upstream gradient therefore
stays as steady as the caller's. The processes may differ in backend, dtype and size: what they exchange does not.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..core.types import Dim
from ..families import ONE
from ..problem.describe import Problem
from ..problem.inputs import Inputs, extent_of
from ..reference import losses as reference
from . import plain

# Adds to a float64 tensor its counterparts from the other processes, and passes the gradient back.
Pool = Callable[[Tensor], Tensor]

# A sum of float64 weights can lie outside float64's range, and no process knows the size of the others'. So it is
# exchanged times 2 to the power of each of these, and the largest that is still finite is used.
_LEVELS = range(900, -2700, -900)


def _scaled_weights(problem: Problem, mask: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weights over the power of two that brings each slice's largest unmasked one near 1, and its exponent."""
    weights = weights.reshape(extent_of(weights, len(problem.shape))).double()
    counted = weights.detach()
    if mask is not None:
        unmasked = mask.reshape(extent_of(mask, len(problem.shape))).bool()
        # Where many elements share a weight it is looked at once, or this would make a tensor of the loss's size.
        shared = [axis for axis in problem.axes or () if weights.shape[axis] == 1]
        counted = torch.where(unmasked.any(shared, keepdim=True) if shared else unmasked, counted, 0)
    exponent = reference.exponent_above(counted.abs().amax(problem.axes or (), keepdim=True))
    return (weights / exponent.exp2()).to(problem.dtype), exponent


def with_denominator(problem: Problem, inputs: Inputs, dim: Dim, backend: str, pool: Pool) -> Inputs:
    """The inputs of a mean that counts its denominator, with that of all processes as their `normalize`."""
    levels = torch.arange(_LEVELS.start, _LEVELS.stop, _LEVELS.step, dtype=torch.float64, device=inputs.target.device)
    levels = levels.view(-1, *[1] * len(problem.shape))
    if problem.has_float64_weights(inputs) and problem.slice_size and inputs.weights is not None:
        weights, exponent = _scaled_weights(problem, inputs.mask, inputs.weights)
        inputs, levels = replace(inputs, weights=weights), levels + exponent
    scales = levels.exp2()
    counts = pool(plain.denominator(problem.family, inputs, dim, backend) * scales)
    level = counts.isfinite().byte().argmax(0, keepdim=True)
    count = counts.gather(0, level)
    denominator = torch.where(count == 0, 0, count / scales.expand_as(counts).gather(0, level))
    return replace(inputs, normalize=denominator[0].contiguous(), is_pooled=True)


def portion(problem: Problem, inputs: Inputs, dim: Dim, backend: str) -> Tensor:
    """This process's part of a pooled sum of weights, as a fraction of it. It carries that sum's gradient."""
    assert inputs.y_pred is not None and inputs.weights is not None
    bare = replace(inputs, y_pred=inputs.y_pred.detach(), target=inputs.target.detach())
    # An element of weight 0 whose ρ is not finite gives its weight no gradient, through the denominator either.
    with torch.no_grad():
        each = replace(bare, mask=None, weights=None, normalize="weights", is_pooled=False)
        rho = plain.loss(problem.family, each, "none", None, backend)
    mask = (inputs.weights.reshape(extent_of(inputs.weights, rho.dim())) != 0) | rho.isfinite()
    if inputs.mask is not None:
        mask = mask & inputs.mask.reshape(extent_of(inputs.mask, rho.dim())).bool()
    return plain.loss(ONE, replace(bare, mask=mask, parameters=()), "mean", dim, backend)


def mean_of(share: Tensor, part: Tensor | None, pool: Pool) -> Tensor:
    """The exchange that ends a counted mean: of this process's `share` in it, and its `portion` if weights learn."""
    mean, whole = pool(torch.stack([share, torch.zeros_like(share) if part is None else part]))
    # The passes took the denominator as fixed. A divisor of exactly 1 carries its gradient.
    return mean if part is None else mean / (1 + (whole - whole.detach()))


def loss(
    problem: Problem, inputs: Inputs, dim: Dim, backend: str, pool: Pool, solve: Callable[[Inputs], Tensor]
) -> Tensor:
    """The result over all processes, in float64. `problem` and `inputs` are this one's, and `solve` gives its loss."""
    if problem.normalize in (None, "given"):
        return pool(solve(replace(inputs, is_pooled=True)).double())
    inputs = with_denominator(problem, inputs, dim, backend, pool)
    share = solve(inputs).double()
    weights = inputs.weights if problem.normalize == "weights" else None
    learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    return mean_of(share, portion(problem, inputs, dim, backend) if learns_weights else None, pool)
