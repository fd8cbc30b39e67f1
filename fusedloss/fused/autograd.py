"""The `torch.autograd.Function`s around the plans.

A sweep cannot be traced, so compiled autograd breaks its graph at each backward here and runs it as it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..core import probes, watch
from ..core.hints import Hint
from ..core.types import Operand
from ..problem.inputs import Inputs
from ..problem.jobs import Early, Operands
from ..reference import losses as reference
from ..reference.tails import kept_sum
from .plans import Plan
from .shelf import Ticket

Gradients = tuple[Tensor | None, ...]


class Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    plan: Plan
    ticket: Ticket | None
    # The denominator and the parameters, with None for those that are saved as tensors.
    numbers: list[float | None]
    # Under saved-tensor hooks: what was kept from them, and the dtypes of what was not.
    exact: dict[str, Operand | None]
    dtypes: list[torch.dtype | None]


def save(ctx: Context, o: Operands, further: Sequence[Operand], hooked: bool) -> None:
    # A saved-tensor hook may round what it is given, or compute it anew. Counts and rankings must stay exact.
    ctx.exact = {"denominator": o.denominator, "mean": o.mean, "items": o.items, "cut": o.cut} if hooked else {}
    for name in ctx.exact:
        setattr(o, name, None)
    tensors, ctx.numbers = [o.y_pred, o.target, o.mask, o.weights, o.mean, o.items, o.cut, *further], []
    for value in (o.denominator, *o.parameters):
        ctx.numbers.append(value if type(value) is float else None)
        tensors.append(None if type(value) is float else value)
    ctx.save_for_backward(*tensors)  # type: ignore[arg-type]
    ctx.dtypes = [x.dtype if isinstance(x, Tensor) else None for x in tensors] if hooked else []


def restore(ctx: Context) -> tuple[Operands, list[Tensor]]:
    saved = ctx.saved_tensors
    if ctx.dtypes:
        # The sweeps are made for forward's dtypes, which a hook need not give back.
        saved = tuple(x if dtype is None else x.to(dtype) for x, dtype in zip(saved, ctx.dtypes, strict=True))
    y_pred, target, mask, weights, mean, items, cut, *further = saved
    values: list[Operand] = []
    for number in reversed(ctx.numbers):
        tensor = further.pop()
        values.insert(0, tensor if number is None else number)
    operands = Operands(y_pred, target, mask, weights, values[0], tuple(values[1:]), None, mean, items, cut)
    for name in ctx.exact:
        setattr(operands, name, ctx.exact[name])
    return operands, further


def needs_reference(upstream: Tensor) -> bool:
    """Whether a backward must use the torch formulas."""
    return torch.is_grad_enabled() or not (probes.is_plain(upstream) and probes.is_eager())


def _reference_backward(plan: Plan, operands: Operands, upstream: Tensor) -> Gradients:
    """Gradients from the reference: differentiable, and right for any kind of upstream tensor."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the inputs that are one tensor, or that were computed from each other.
        alias = {name: x.view_as(x) for name in plan.variables for x in [operands.variable(name)]}
        assert operands.target is not None
        inputs = Inputs(
            alias.get("y_pred", operands.y_pred),
            alias.get("target", operands.target),
            operands.mask,
            alias.get("weights", operands.weights),
            "weights" if operands.denominator is None else operands.denominator,
            tuple(alias.get(i, x) for i, x in enumerate(operands.parameters)),
        )
        result = reference.loss(plan.problem, inputs)
        if operands.items is not None and operands.cut is not None:
            result = kept_sum(plan.problem, result, operands.items.detach().reshape(result.shape), operands.cut)
    return torch.autograd.grad(result, list(alias.values()), upstream, create_graph=differentiable)


def differentiate(
    ctx: Context, operands: Operands, sums: list[Tensor], upstream: Tensor, early: Early | None = None
) -> Gradients:
    plan = ctx.plan
    if type(upstream) is not Tensor and probes.is_thin_subclass(upstream):
        upstream = upstream.as_subclass(Tensor)
    if needs_reference(upstream):
        return None, None, None, *_reference_backward(plan, operands, upstream)
    if probes.is_profiling():
        with watch.event(f"{plan.problem.family.name}_backward"):
            gradients = plan.backward(operands, upstream, sums, early)
    else:
        gradients = plan.backward(operands, upstream, sums, early)
    return None, None, None, *map(gradients.get, plan.variables)


class Loss(torch.autograd.Function):
    """A loss. `variables` are those of the operands that want gradients, in the plan's order."""

    @staticmethod
    def forward(ctx: Context, plan: Plan, hint: Hint, operands: Operands, *variables: Tensor) -> Tensor:
        hooked = probes.has_saved_tensor_hooks()
        # Checkpointing is there to save memory between forward and backward, so it gets no early gradient.
        ticket = None if hooked or plan.early_size is None else plan.shelf.reserve(hint, plan.early_size)
        loss, saved, early = plan.forward(operands, None if ticket is None else ticket.hint)
        if ticket is not None and early is not None:
            ticket.early = early
            if type(early.guess) is not float:
                # A captured backward of a retained graph reads this at each replay, so its memory must not be reused.
                saved.append(early.guess)  # type: ignore[arg-type]
        ctx.plan, ctx.ticket = plan, ticket
        save(ctx, operands, saved, hooked)
        return loss

    @staticmethod
    @probes.never_compiled
    def backward(ctx: Context, upstream: Tensor) -> Gradients:
        ticket = ctx.ticket
        return differentiate(ctx, *restore(ctx), upstream, None if ticket is None else ticket.shelf.claim(ticket))


apply_loss = probes.eager_apply(Loss)
