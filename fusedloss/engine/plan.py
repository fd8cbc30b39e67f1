"""Which sweeps a problem needs, forward and backward, on either engine."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.job import (
    CENTER,
    COUNT,
    CUT,
    DENOMINATOR,
    ITEMS,
    LOSS,
    MASK,
    SLOTS,
    UPSTREAM,
    WEIGHTS,
    Job,
    Operands,
    Output,
    Shape,
)
from . import blocked
from .families import UNIT, Family
from .problem import Inputs, Problem

# Makes the sweep for a job and its operands' strides: `blocked.Sweep` or the kernels'.
Engine = Callable[[Family, Job, Operands], Any]


class Step:
    """A job, and its sweep for each layout of the operands met so far."""

    def __init__(self, engine: Engine, family: Family, job: Job) -> None:
        self.engine, self.family, self.job = engine, family, job
        self.quantities = [output.quantity for output in job.outputs]
        self._slots = [slot for slot, extent in enumerate(job.extents) if extent is not None]
        self._sweeps: dict[tuple[Shape, ...], Any] = {}

    def sweep(self, operands: Operands) -> Any:
        layout = tuple([operands[slot].stride() for slot in self._slots])
        sweep = self._sweeps.get(layout)
        if sweep is None:
            if len(self._sweeps) >= 16:
                self._sweeps.clear()
            sweep = self._sweeps[layout] = self.engine(self.family, self.job, operands)
        return sweep

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.sweep(operands)(operands)


class Plan:
    """The steps for a problem whose inputs at the slots in `needs` want gradients.

    `value` yields the loss, its COUNT if it has one, and then the summed gradients in `early`, for an upstream value
    of 1. `fused` yields those and then the elementwise gradients in `predicted`. Both take their denominator from
    `count` if there is one. The `late` steps yield all other gradients in backward.
    """

    def __init__(self, problem: Problem, inputs: Inputs, needs: Sequence[int], engine: Engine) -> None:
        self.problem, self.needs, self.engine, self._inputs = problem, needs, engine, inputs
        ranks = problem.ranked
        self.padding = [None] * (SLOTS - len(inputs))
        self.counts = problem.normalize in ("weights", "valid")
        ones, result_extent = (1,) * len(problem.shape), problem.result_extent
        extents: list[Any] = [*problem.extents, *self.padding]

        summed = problem.axes is not None
        loss = Output(LOSS, problem.result_shape, result_extent, problem.result_dtype, summed)
        results = [loss]
        weighs = problem.normalize == "weights"
        count_dtype = torch.float64 if weighs else problem.dtype
        if self.counts:
            results.append(loss._replace(quantity=COUNT, dtype=count_dtype))
        elif ranks and inputs[MASK] is not None:
            results.append(Output(COUNT, (), ones, torch.float64, True))

        groups = self._group(extents)
        self.early: list[int] = []
        self.predicted: list[int] = []
        if problem.is_full and not ranks:
            self.predicted = groups.pop(problem.shape, [])
            self.early = groups.pop(ones, [])
            if groups:
                self.early += groups.pop(next(iter(groups)))

        self.count = None
        # A CPU problem of one block has its count in hand before its gradients.
        whole = engine is blocked.Sweep and blocked.is_one_block(problem.shape, problem.dtype)
        # No dtype is wide enough for any product of float64 weights and losses, so those weights are scaled first.
        scales = weighs and problem.dtype == torch.float64
        self._divisor = 2.0 ** problem.slice_size.bit_length() if scales else 1.0
        if scales or (self.counts and (self.early or self.predicted) and not whole):
            self.count = self._count_step(extents, results.pop())
            extents[DENOMINATOR], self.counts = result_extent, False
        results += [self._gradient(slot, extents)._replace(dtype=problem.dtype) for slot in self.early]
        self._value = self._step(extents, results, ranked=ranks and not summed and inputs[MASK] is not None)
        predicted = [self._gradient(slot, extents) for slot in self.predicted]
        self.fused = self._step(extents, results + predicted, predicts=True) if predicted else None

        if self.counts:
            extents[DENOMINATOR] = result_extent
        extents[UPSTREAM] = ones if ranks else result_extent
        if ranks:
            extents[ITEMS], extents[CUT] = result_extent, ones
        # Elementwise gradients and totals share a sweep with one group of other sums.
        shared = groups.pop(problem.shape, []) + groups.pop(ones, [])
        late = list(groups.values()) or [[]]
        late[0] = shared + late[0]
        self.late = [self._backward_step(extents, slots) for slots in late if slots]
        self.centers = WEIGHTS in needs and problem.normalize == "weights"
        if WEIGHTS in needs:
            extents[CENTER] = result_extent if self.centers else None
            self.late.append(self._backward_step(extents, [WEIGHTS]))
        self.saved = [slot for slot, extent in enumerate(extents) if extent is not None and slot != UPSTREAM]
        del self._inputs

    def _group(self, extents: list[Any]) -> dict[Shape, list[int]]:
        """The wanted gradients by extent. Those of the weights and the denominator need the finished value."""
        groups: dict[Shape, list[int]] = {}
        for slot in self.needs:
            if slot not in (WEIGHTS, DENOMINATOR):
                groups.setdefault(extents[slot], []).append(slot)
        return groups

    def _gradient(self, slot: int, extents: list[Any]) -> Output:
        tensor = self._inputs[slot]
        return Output(slot, tuple(tensor.shape), extents[slot], tensor.dtype, extents[slot] != self.problem.shape)

    def _step(self, extents: list[Any], outputs: list[Output], **options: bool) -> Step:
        problem = self.problem
        halves = all(x is None or x.element_size() == 2 and x.is_floating_point() for x in self._inputs[:MASK])
        job = Job(
            problem.family.name,
            tuple(parameter.bounds(problem.dtype) for parameter in problem.family.parameters),
            problem.shape,
            problem.dtype,
            tuple(extents),
            tuple(outputs),
            divisor=self._divisor,
            counts_weights=problem.normalize == "weights",
            rough=halves and all(output.summed or output.dtype.itemsize == 2 for output in outputs),
            **options,
        )
        return Step(self.engine, problem.family, job)

    def _backward_step(self, extents: list[Any], slots: list[int]) -> Step:
        gradients = [self._gradient(slot, extents) for slot in slots]
        return self._step(extents, gradients, sparse=self.problem.ranked and self.problem.axes is not None)

    def _count_step(self, extents: list[Any], count: Output) -> Step:
        """The denominator, from the mask and weights alone and at their own size."""
        self._counted = (MASK, WEIGHTS) if self.problem.normalize == "weights" else (MASK,)
        kept = [extent if slot in self._counted else None for slot, extent in enumerate(extents)]
        shape = tuple(map(max, zip(count.extent, *(extent for extent in kept if extent is not None), strict=True)))
        self._fraction = math.prod(shape) / math.prod(self.problem.shape) * self._divisor
        total = count._replace(quantity=LOSS)
        return Step(self.engine, UNIT, Job(UNIT.name, (), shape, self.problem.dtype, tuple(kept), (total,)))

    def value(self, operands: list[Any]) -> list[Tensor]:
        if self.count is not None and operands[DENOMINATOR] is None:
            operands[DENOMINATOR] = self.denominator(operands)
        return self._value(operands)

    def denominator(self, operands: Operands) -> Tensor:
        assert self.count is not None
        counted = [operand if slot in self._counted else None for slot, operand in enumerate(operands)]
        counted[DENOMINATOR] = self._fraction
        return self.count(counted)[0]
