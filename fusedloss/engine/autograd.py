"""The `torch.autograd.Function`s around the plans.

A sweep cannot be traced, so compiled autograd breaks its graph at each backward here and runs it as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.job import CENTER, CUT, DENOMINATOR, ITEMS, MASK, TARGET, UPSTREAM
from . import probes, reference
from .families import IDENTITY
from .plan import Plan

Select = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


def _save(ctx: Any, plan: Plan, operands: list[Any], hooked: bool, *extra: Tensor) -> None:
    slots, ctx.dtypes = plan.saved, None
    if hooked:
        # A saved-tensor hook may round what it is given, or compute it anew. Counts and rankings must stay exact.
        slots = [slot for slot in slots if slot not in (DENOMINATOR, CENTER, ITEMS, CUT)]
        ctx.dtypes = [x.dtype for x in (*[operands[slot] for slot in slots], *extra)]
    ctx.save_for_backward(*[operands[slot] for slot in slots], *extra)
    for slot in slots:
        operands[slot] = None
    ctx.plan, ctx.slots, ctx.unsaved = plan, slots, operands


def _restore(ctx: Any) -> tuple[Plan, list[Any], tuple[Tensor, ...]]:
    slots, operands, saved = ctx.slots, ctx.unsaved.copy(), ctx.saved_tensors
    if ctx.dtypes is not None:
        # The sweeps are made for forward's dtypes, which a hook need not give back.
        saved = [tensor.to(dtype) for tensor, dtype in zip(saved, ctx.dtypes, strict=True)]
    for slot, tensor in zip(slots, saved, strict=False):
        operands[slot] = tensor
    return ctx.plan, operands, saved[len(slots) :]


def needs_torch(upstream: Tensor) -> bool:
    """Whether a backward must use the torch formulas."""
    return torch.is_grad_enabled() or not (probes.is_plain(upstream) and probes.is_eager())


def _torch_backward(plan: Plan, operands: list[Any], upstream: Tensor) -> tuple[Any, ...]:
    """Gradients from the reference: differentiable, and right for any kind of upstream tensor."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the inputs that are one tensor, or that were computed from each other.
        for slot in plan.needs:
            operands[slot] = operands[slot].view_as(operands[slot])
        result = reference.loss(plan.problem, operands)
        if plan.problem.ranked:
            result = reference.tail_sum(result, operands[ITEMS].detach().to(plan.problem.dtype), operands[CUT])
    variables = [operands[slot] for slot in plan.needs]
    gradients: list[Any] = [None] * len(plan.problem.extents)
    found = torch.autograd.grad(result, variables, upstream, create_graph=differentiable)
    for slot, gradient in zip(plan.needs, found, strict=True):
        gradients[slot] = gradient
    return None, None, *gradients


def _late_backward(plan: Plan, operands: list[Any], upstream: Tensor, gradients: list[Any]) -> tuple[Any, ...]:
    operands[UPSTREAM] = upstream
    for step in plan.late:
        for slot, gradient in zip(step.quantities, step(operands), strict=True):
            gradients[slot] = gradient
    return None, None, *gradients


class Loss(torch.autograd.Function):
    """A loss. Given a hint, forward also writes the gradients for the upstream value that the hint expects."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, hint: Any, *inputs: Any) -> Tensor:
        operands = [*inputs, *plan.padding]
        if plan.count is not None:
            operands[DENOMINATOR] = plan.denominator(operands)
        sums = 1 + plan.counts + len(plan.early)
        hooked = probes.has_saved_tensor_hooks()
        # Checkpointing is there to save memory between forward and backward, so it gets no early gradient.
        if plan.fused is None or hint is None or hooked:
            outputs, ctx.early = plan.value(operands), []
        else:
            outputs, record = plan.fused.sweep(operands).forward(operands, hint)
            ctx.early = [(outputs[sums:], record, hint)]
        if plan.counts and plan.count is None:
            operands[DENOMINATOR] = outputs[1]
        if plan.centers:
            operands[CENTER] = outputs[0].clone()
        _save(ctx, plan, operands, hooked, *outputs[1 + plan.counts : sums])
        return outputs[0]

    @staticmethod
    @probes.never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        plan, operands, sums = _restore(ctx)
        # The first backward takes the early gradients away. If the context still held them, autograd would copy them.
        early = ctx.early.pop() if ctx.early else None
        if needs_torch(upstream):
            return _torch_backward(plan, operands, upstream)
        gradients: list[Any] = [None] * len(plan.problem.extents)
        if plan.fused is not None:
            found = plan.fused.sweep(operands).backward(operands, upstream, early)
            for slot, gradient in zip(plan.predicted, found, strict=True):
                gradients[slot] = gradient
        for slot, total in zip(plan.early, sums, strict=True):
            gradients[slot] = total * upstream
        return _late_backward(plan, operands, upstream, gradients)


def rank(plan: Plan, operands: list[Any], select: Select) -> Tensor:
    """The tail's value. The items and their cut are left in `operands` for backward."""
    count = None
    items = operands[TARGET]
    if plan.problem.family is not IDENTITY or operands[MASK] is not None or not _is_dense(items):
        items, *counts = plan.value(operands)
        if plan.counts:
            operands[DENOMINATOR] = counts[0]
            valid = counts[0] != 0
            items, count = torch.where(valid, items, -torch.inf), valid.sum(dtype=torch.float64)
        elif counts:
            count = counts[0]
    value, operands[CUT] = select(items.detach().as_strided((items.numel(),), (1,)), count)
    operands[ITEMS] = items
    return value


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


def _sides(items: Tensor, cut: Tensor) -> tuple[Tensor, Tensor]:
    """A ranking in one byte for each item: 0 below the threshold, 1 at it and 2 above it, and the cut for those."""
    sides = (items >= cut[0]).to(torch.int8).add_(items > cut[0])
    # Unlike an assignment, the clamp keeps a NaN.
    return sides, torch.cat([cut[:1].clamp(1, 1), cut[1:]])


class Cvar(torch.autograd.Function):
    """The tail of a loss's items. Backward compares the very items that forward ranked."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, select: Select, *inputs: Any) -> Tensor:
        operands: list[Any] = [*inputs, *plan.padding]
        value = rank(plan, operands, select)
        hooked = probes.has_saved_tensor_hooks()
        if hooked:
            # The hooks are there to save memory and will not get the items, so those are kept in their smallest form.
            operands[ITEMS], operands[CUT] = _sides(operands[ITEMS].to(plan.problem.dtype), operands[CUT])
        _save(ctx, plan, operands, hooked)
        return value

    @staticmethod
    @probes.never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        plan, operands, _ = _restore(ctx)
        if operands[ITEMS].dtype == torch.int8:
            operands[ITEMS] = operands[ITEMS].to(plan.problem.result_dtype)
        if needs_torch(upstream):
            return _torch_backward(plan, operands, upstream)
        return _late_backward(plan, operands, upstream, [None] * len(plan.problem.extents))
