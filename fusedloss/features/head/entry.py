"""The way into a head: whether it runs in chunks, and what a process group exchanges around them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ... import dispatch
from ...core import checks, probes
from ...core.hints import Hint
from ...core.types import Group
from ...fused.plans import Plan
from ...problem.describe import Problem
from ...problem.inputs import Inputs
from .. import calls, distributed, plain, pooled, subclasses
from . import autograd, chunks, compiled, walk
from .call import Call


def loss(call: Call, group: Group, hint: Hint | None) -> Tensor:
    """The loss of the layer's prediction. `hint` serves if that is made whole."""
    checks.options(call.reduction, None, call.inputs.normalize, group, call.backend)
    return _loss(call, None, hint) if group is None else _loss_outside_graphs(call, group, hint)


@probes.never_compiled
def _loss_outside_graphs(call: Call, group: ProcessGroup, hint: Hint | None) -> Tensor:
    return _loss(call, group, hint)


def _loss(call: Call, group: Group, hint: Hint | None) -> Tensor:
    family, layer, inputs, reduction, backend = call.family, call.layer, call.inputs, call.reduction, call.backend
    # The prediction would have had the class of `hidden`, so that takes its place for the unwrapping.
    outer = replace(inputs, y_pred=layer.hidden)
    if subclasses.among(outer):

        def unwrapped(bare: Inputs) -> Tensor:
            inner = replace(call, inputs=replace(bare, y_pred=inputs.y_pred))
            return _loss(inner.having({"hidden": bare.y_pred}), group, hint)

        return subclasses.unwrapped(unwrapped, outer)

    problem = dispatch.check(family, inputs, reduction, None, backend)
    if compiled.is_wanted(call):
        return _solve(call, inputs)
    if (
        probes.is_eager()
        and chunks.save_memory(layer)
        and all(map(probes.is_plain, layer.tensors() + inputs.tensors()))
    ):
        # Selective checkpointing would keep each chunk's product, and with them the whole prediction.
        with probes.uncached():
            if isinstance(plan := call.route(), Plan):
                with dispatch.shown(plan, inputs, backend, f"linear_{family.name}"):
                    return _solve(call, inputs) if group is None else _across(call, problem, group)
    y_pred = torch.nn.functional.linear(layer.hidden, layer.weight, layer.bias)
    return calls.loss(family, replace(inputs, y_pred=y_pred), reduction, None, group, backend, hint)


def _solve(call: Call, inputs: Inputs) -> Tensor:
    """The call's loss on this process, with `inputs` in place of its own: a group's hold the pooled denominator."""
    run, given = compiled.loss if torch.compiler.is_compiling() else autograd.loss, inputs.normalize
    if not isinstance(given, Tensor):
        return run(replace(call, inputs=inputs))
    result = run(replace(call, inputs=replace(inputs, normalize=given.detach())))
    return plain.with_denominator_gradient(result, inputs, result.dtype)


def _across(call: Call, problem: Problem, group: ProcessGroup) -> Tensor:
    """The exchanges are those of a plain loss, so some ranks may run in chunks while others do not."""
    if problem.normalize != "weights" or "weights" not in call.wanted():
        solve = partial(_solve, call)
        return distributed.loss(call.family, call.inputs, call.reduction, group, call.backend, None, solve)
    # The weights' gradient subtracts the mean over all ranks, so its walk has to wait for that.
    pool = partial(distributed.sum_across, group)
    inputs = pooled.with_denominator(problem, call.inputs, None, call.backend, pool)
    assert inputs.weights is not None
    mean = pooled.mean_of(_solve(call, replace(inputs, weights=inputs.weights.detach())), None, pool)
    gradient = walk.of_weights(replace(call, inputs=inputs), mean.detach())
    # This is 0, and has that gradient.
    carrier = distributed.Joined.apply((inputs.weights * gradient).sum(), torch.zeros_like(mean), group.size())
    return (mean + carrier).to(problem.dtype)
