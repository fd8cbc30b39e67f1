"""Launch a job on the kernels. All that depends on shapes and strides is worked out once, in `Sweep`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import device, formulas, prediction
from .geometry import Access, Tiling, lay_out
from .job import (
    COUNT,
    CUT,
    DENOMINATOR,
    LOSS,
    MASK,
    PARAMETERS,
    SLOTS,
    TARGET,
    UPSTREAM,
    WEIGHTS,
    Job,
    Operands,
    memory_order,
    output_strides,
    strides_at,
)
from .sums import SHORT_SUM, finish_kernel
from .sweep import sweep_kernel
from .tuning import config_for

FORWARD, CHECK, RECOMPUTE = prediction.FORWARD.value, prediction.CHECK.value, prediction.RECOMPUTE.value


class Result(NamedTuple):
    quantity: int
    summed: bool
    # Its terms have a weight as a factor, so they may have any size.
    weighted: bool
    access: Access


class Spec(NamedTuple):
    """All that the kernels know at compile time, besides the formula and the dtypes of their tensors."""

    tilings: tuple[Tiling, ...]
    threads: int
    double: bool
    long_slices: bool
    sliced_denominator: bool
    # The loss is divided by COUNT.
    counts: bool
    inputs: tuple[Access | None, ...]
    steady: tuple[bool, ...]
    domains: tuple[tuple[float, float], ...]
    outputs: tuple[Result, ...]
    totals: tuple[int, ...]
    slices: tuple[int, ...]
    counts_weights: bool
    rough: bool
    ranked: bool
    predicts: bool
    sparse: bool


class Sweep:
    """A job, for operands with given strides, dtypes and device."""

    def __init__(self, job: Job, operands: Operands) -> None:
        self.slots = [slot for slot in range(SLOTS) if job.extents[slot] is not None]
        self.device = operands[self.slots[0]].device
        self.formula = getattr(formulas, job.formula)
        totals = tuple(i for i, output in enumerate(job.outputs) if output.is_total)
        slices = tuple(i for i, output in enumerate(job.outputs) if output.summed and not output.is_total)
        # Slices share their offsets, so they share the layout of the first.
        layouts = [output_strides(job, operands, output) for output in job.outputs]
        strides = [strides_at(o.extent, o.shape, layout) for o, layout in zip(job.outputs, layouts, strict=True)]
        for i in slices[1:]:
            strides[i] = strides[slices[0]]
            layouts[i] = strides_at(job.outputs[i].shape, job.outputs[i].extent, strides[i])
        self.outputs = [(o.shape, layout, o.dtype) for o, layout in zip(job.outputs, layouts, strict=True)]
        self.elementwise = [i for i, output in enumerate(job.outputs) if not output.summed]

        inputs = [
            strides_at(extent, operand.shape, operand.stride()) if slot != CUT else (0,) * len(extent)
            for slot, (extent, operand) in enumerate(zip(job.extents, operands, strict=True))
            if extent is not None
        ]
        order = memory_order(job, operands)
        itemsize = _itemsize(job, operands, order)
        config = config_for(job.formula, itemsize, self.device)
        sliced = len(inputs) + slices[0] if slices else None
        geometry = lay_out(job.shape, order, inputs + strides, itemsize, sliced, config)

        accesses = dict(zip(self.slots, geometry.accesses, strict=False))
        rows = math.prod(job.outputs[slices[0]].extent) if slices else 0
        weighted = {LOSS: WEIGHTS in accesses, COUNT: job.counts_weights}
        spec = Spec(
            tilings=geometry.tilings,
            threads=32 * config.warps,
            double=job.dtype == torch.float64,
            long_slices=math.prod(job.shape) > rows * SHORT_SUM.value > 0,
            sliced_denominator=math.prod(job.extents[DENOMINATOR] or ()) > 1,
            counts=job.outputs[0].summed and any(output.quantity == COUNT for output in job.outputs),
            inputs=tuple(accesses.get(slot) for slot in range(SLOTS)),
            steady=tuple(slot in accesses and accesses[slot].steady for slot in range(SLOTS)),
            domains=job.domains,
            outputs=tuple(
                Result(output.quantity, output.summed, weighted.get(output.quantity, False), access)
                for output, access in zip(job.outputs, geometry.accesses[len(inputs) :], strict=True)
            ),
            totals=totals,
            slices=slices,
            counts_weights=job.counts_weights,
            rough=job.rough,
            ranked=job.ranked,
            predicts=job.predicts,
            sparse=job.sparse,
        )
        # A sweep that finds its own count is given a bound on it instead.
        self.divisor = float(math.prod(job.shape) // max(rows, 1)) if spec.counts else job.divisor
        self.warps = config.warps
        self.binaries: dict[tuple[bool, ...], Any] = {}
        self.finish_binaries: dict[tuple[bool, ...], Any] = {}
        self.programs = geometry.kept_tiles * geometry.splits
        partial_rows = rows if geometry.splits > 1 else 0
        span = partial_rows * geometry.splits
        self.static = (geometry.strides, geometry.sizes, geometry.rows, geometry.splits, span, self.formula, spec)

        finishes = bool(partial_rows) or (bool(totals) and self.programs > 1)
        rows_at_once = 4 if geometry.splits > 64 else 64
        self.finish_programs = max(1, -(-partial_rows // rows_at_once)) if finishes else 0
        self.finish_static = (span, self.programs, rows, geometry.splits, rows_at_once if slices else 0, spec)
        self.scratch_size = self.programs * (1 + len(totals)) + span * len(slices) if finishes or job.predicts else 0

        # Stand-ins with the right dtypes for pointers that a launch does not use.
        with torch.inference_mode(False):
            self.no_scratch = torch.empty(0, dtype=torch.float64, device=self.device)
            self.no_upstream = torch.empty(0, dtype=job.dtype, device=self.device)
            self.no_outputs = [torch.empty(0, dtype=output.dtype, device=self.device) for output in job.outputs]

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.forward(operands, None)[0]

    def forward(self, operands: Operands, hint: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the record of the upstream values that their elementwise gradients assume."""
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for shape, strides, dtype in self.outputs
        ]
        scratch = self.no_scratch.new_empty(self.scratch_size) if self.scratch_size else self.no_scratch
        tensors, divisor = self._launch(operands, outputs, scratch, hint, self.no_upstream, FORWARD)
        if self.finish_programs:
            arguments = (tensors, scratch, divisor, *self.finish_static)
            device.launch(finish_kernel, self.finish_programs, 4, self.device, arguments, self.finish_binaries)
        return outputs, scratch

    def backward(
        self, operands: Operands, upstream: Tensor, early: tuple[list[Tensor], Tensor, Tensor] | None
    ) -> list[Tensor]:
        """The elementwise gradients. `early` is those from `forward`, with its record and the hint."""
        if early is None:
            layouts = [self.outputs[i] for i in self.elementwise]
            gradients = [torch.empty_strided(*layout, dtype=dtype, device=self.device) for *layout, dtype in layouts]
            record, hint, phase = self.no_scratch, self.no_scratch, RECOMPUTE
        else:
            (gradients, record, hint), phase = early, CHECK
        outputs = self.no_outputs.copy()
        for i, gradient in zip(self.elementwise, gradients, strict=True):
            outputs[i] = gradient
        self._launch(operands, outputs, record, hint, upstream, phase)
        return gradients

    def _launch(
        self,
        operands: Operands,
        outputs: list[Tensor],
        scratch: Tensor,
        hint: Tensor | None,
        upstream: Tensor,
        phase: int,
    ) -> tuple[tuple[Tensor, ...], float]:
        tensors = (*[operands[slot] for slot in self.slots], *outputs)
        numbers = [value if type(value) is float else 1.0 for value in operands[DENOMINATOR:UPSTREAM]]
        numbers[0] *= self.divisor
        hint = self.no_scratch if hint is None else hint
        arguments = (tensors, scratch, hint, upstream, phase, *numbers, *self.static)
        device.launch(sweep_kernel, self.programs, self.warps, self.device, arguments, self.binaries)
        return tensors, numbers[0]


def _itemsize(job: Job, operands: Operands, order: list[int]) -> int:
    """Bytes per element, for tile size and vector width: those of the narrower input, or 2 for a lone mask."""
    if job.dtype == torch.float64:
        return 8
    if job.extents[TARGET] is None:
        return 2 if job.extents[WEIGHTS] is None else 4
    # A thread keeps each parameter that varies within its vector, all that the formula derives from it, and the sum of
    # its gradient. With four of these or more, eight lanes would spill registers.
    fastest = [axis for axis in order if job.shape[axis] > 1][-1:]
    varying = [slot for slot in PARAMETERS for axis in fastest if (job.extents[slot] or job.shape)[axis] > 1]
    varying = [slot for slot in varying if job.extents[slot] not in (None, job.shape)]
    if len(varying) + sum(output.quantity in varying for output in job.outputs) >= 4:
        return 4
    return 2 if any(x is not None and x.element_size() == 2 for x in operands[:MASK]) else 4
