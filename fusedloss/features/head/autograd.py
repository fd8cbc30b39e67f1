"""The autograd function around the walk.

Every gradient is linear in the upstream one. So forward finds them for an upstream value of 1, in at least float32,
and backward only multiplies. Nothing is predicted, since a GPU could not skip a product without telling the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ...core import probes
from ...fused.autograd import Gradients, needs_reference
from ...problem.describe import Problem, describe
from ...reference import losses as reference
from . import walk
from .call import Call, Name


def _scaled(call: Call, name: Name, gradient: Tensor, upstream: Tensor) -> Tensor:
    """A gradient from the walk times the upstream value, in the dtype of its variable. It is used up.

    What was dropped keeps its gradient of 0 even if that value is infinite, as it is for the root of an empty mean.
    """
    dtype, upstream, is_zero = call.tensors()[name].dtype, upstream.to(gradient.dtype), None
    if call.may_drop and name in ("hidden", "weight"):
        upstream = torch.where(gradient.any(-1, keepdim=True), upstream, 0)
    elif call.may_drop:
        is_zero = gradient == 0
    if gradient.is_cpu or gradient.dtype == dtype:
        result = gradient.mul_(upstream).to(dtype)
    else:
        # A GPU rounds as it multiplies. The CPU would make a temporary for that.
        result = torch.mul(gradient, upstream, out=torch.empty_like(gradient, dtype=dtype))
    return result if is_zero is None else result.masked_fill_(is_zero, 0)


def _from_reference(call: Call, wanted: Sequence[Name], upstream: Tensor) -> tuple[Tensor, ...]:
    """Gradients from the whole prediction: differentiable, and right for any kind of upstream tensor."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
        # Aliases keep apart the inputs that are one tensor, or that were computed from each other.
        aliases = {name: x.view_as(x) for name, x in call.tensors().items() if name in wanted}
        call = call.having(aliases)
        inputs = replace(call.inputs, y_pred=call.layer.predict())
        result = reference.loss(describe(call.family, inputs, call.reduction, None, "torch"), inputs)
        return torch.autograd.grad(result, [aliases[name] for name in wanted], upstream, create_graph=differentiable)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    # It lacks the tensors, which are saved in the order of `names`.
    call: Call
    names: list[Name]
    wanted: list[Name]
    early: list[Tensor] | None


class Head(torch.autograd.Function):
    """A head's loss. `variables` are the call's tensors that are `wanted`."""

    @staticmethod
    def forward(ctx: _Context, call: Call, wanted: list[Name], *variables: Tensor) -> Tensor:
        # Checkpointing is there to save memory between forward and backward, so it gets no early gradients.
        loss, early = walk.evaluate(call, [] if probes.has_saved_tensor_hooks() else wanted)
        tensors, normalize = call.tensors(), call.inputs.normalize
        if isinstance(normalize, Tensor):
            # A copy, since a saved-tensor hook may round what it is given, and a count must stay exact.
            call = replace(call, inputs=replace(call.inputs, normalize=normalize.clone()))
        ctx.call, ctx.names, ctx.wanted = call.having(dict.fromkeys(tensors)), list(tensors), wanted
        ctx.early = early or None
        ctx.save_for_backward(*tensors.values())
        return loss

    @staticmethod
    @probes.never_compiled
    def backward(ctx: _Context, upstream: Tensor) -> Gradients:
        # The first backward takes the early gradients away and multiplies them in place. Any other walks again.
        early, ctx.early = ctx.early, None
        call = ctx.call.having(dict(zip(ctx.names, ctx.saved_tensors, strict=True)))
        if needs_reference(upstream) or (early is None and isinstance(call.route(), Problem)):
            del early
            return None, None, *_from_reference(call, ctx.wanted, upstream)
        early = early or walk.evaluate(call, ctx.wanted)[1]
        return None, None, *[_scaled(call, name, early.pop(0), upstream) for name in ctx.wanted]


def loss(call: Call, apply: Callable[..., Tensor] | None = None) -> Tensor:
    """`apply` is given the autograd function and its arguments, if autograd itself is not to run it."""
    wanted, tensors = call.wanted(), call.tensors()
    if not wanted:
        return walk.evaluate(call, ())[0]
    arguments = call, wanted, *[tensors[name] for name in wanted]
    return Head.apply(*arguments) if apply is None else apply(Head, *arguments)
