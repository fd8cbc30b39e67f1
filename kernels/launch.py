"""The kernels as an engine. All that depends on shapes and strides is worked out once, when a `Sweep` is made."""

import math
import operator
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.core.hints import Hint
from fusedloss.core.types import Operand, Shape
from fusedloss.problem.inputs import extent_of
from fusedloss.problem.jobs import Early, Job, Operands, Quantity, Results, strides_at

from . import components, device, formulas, geometry, prediction, slots
from .components import Vectors
from .geometry import Access, Tiling
from .sums import SHORT_SUM, finish_kernel
from .sweep import sweep_kernel
from .tuning import config_for

WITHHOLD, FORWARD = prediction.WITHHOLD.value, prediction.FORWARD.value
CHECK, RECOMPUTE = prediction.CHECK.value, prediction.RECOMPUTE.value
FINISHING = device.Resources(warps=4)


class Store(NamedTuple):
    """Compile-time facts about one output."""

    quantity: int
    summed: bool
    # The size of its terms follows that of the weights, so they are added in float64.
    weighted: bool
    access: Access


class Spec(NamedTuple):
    """All that the kernels know at compile time, besides the formula and the dtypes of their tensors."""

    # The bulk and then the edge, or one for the whole problem.
    tilings: tuple[Tiling, ...]
    threads: int
    double: bool
    double_weights: bool
    # By slot.
    inputs: tuple[Access | None, ...]
    steady: tuple[bool, ...]
    domains: tuple[tuple[float, float], ...]
    outputs: tuple[Store, ...]
    # The outputs that are summed over all axes, and over the walked ones.
    totals: tuple[int, ...]
    slices: tuple[int, ...]
    long_slices: bool
    sliced_denominator: bool
    # The loss is divided by a count from the same sweep.
    counts: bool
    counts_samples: bool
    # None unless the residuals are norms.
    vectors: Vectors | None
    # These are the job's.
    counts_weights: bool
    half: bool
    predicts: bool
    sparse: bool
    two_sided: bool


class Sweep:
    """A job, for operands with given strides, dtypes and device. `jobs.Sweep` describes its methods."""

    @staticmethod
    def can_count_inside(shape: Shape, dtype: torch.dtype) -> bool:
        return False

    def __init__(self, job: Job, operands: Operands) -> None:
        values = (*operands.values(), None, None, None)[: slots.LOSS.value]
        tensors, outputs = [x for x in values if isinstance(x, Tensor)], job.outputs
        self.device, self.quantities = tensors[0].device, [output.quantity for output in outputs]
        totals = tuple(i for i, output in enumerate(outputs) if output.is_total)
        slices = tuple(i for i, output in enumerate(outputs) if output.summed and not output.is_total)

        # Each tensor's strides along the job's axes: the operands', then the outputs'.
        strides = [job.strides(x[..., 0] if x is operands.cut else x) for x in tensors]
        layouts = [job.output_strides(output, operands) for output in outputs]
        for i, (output, layout) in enumerate(zip(outputs, layouts, strict=True)):
            # Slices share their offsets, so they share the layout of the first.
            shares = i in slices[1:]
            strides.append(
                strides[len(tensors) + slices[0]] if shares else strides_at(output.extent, output.shape, layout)
            )
            layouts[i] = strides_at(output.shape, output.extent, strides[-1]) if shares else layout
        self.layouts = [(o.quantity, o.shape, layout, o.dtype) for o, layout in zip(outputs, layouts, strict=True)]
        self.summed = [x for x, output in zip(self.layouts, outputs, strict=True) if output.summed]
        self.predicts = job.predicts
        self.elementwise = [x for x, output in zip(self.layouts, outputs, strict=True) if not output.summed]

        order = job.memory_order(operands)
        itemsize = _itemsize(job, operands, order)
        config = config_for(job.family.name, itemsize, self.device)
        vectors = None
        of_vectors: tuple[Shape, ...] = ()
        if job.components:
            vectors, config, itemsize, strides, of_vectors = components.arrange(
                job, operands, layouts, strides, itemsize, config
            )
        sizes, strides = geometry.merge_axes(job.shape, order, strides)
        walked = tuple(not slices or strides[len(tensors) + slices[0]][axis] == 0 for axis in range(len(sizes)))
        regions = geometry.tile(sizes, strides, walked, itemsize, config)
        accesses = [geometry.access(position, x, sizes, regions[0].tiling) for position, x in enumerate(strides)]
        fixed_tiles, splits = geometry.grid(sizes, regions, config)

        in_order = iter(accesses)
        inputs = tuple(next(in_order) if isinstance(x, Tensor) else None for x in values)
        weighted = {
            "loss": operands.weights is not None,
            "count": job.counts_weights,
            "weights": job.weights_dtype != job.dtype,
        }
        entries = math.prod(outputs[slices[0]].extent) if slices else 0
        spec = Spec(
            tilings=tuple(region.tiling for region in regions),
            threads=32 * config.warps,
            double=job.dtype == torch.float64,
            double_weights=job.weights_dtype == torch.float64,
            inputs=inputs,
            steady=tuple(x is not None and x.steady and not (vectors and vectors.layouts[x.position]) for x in inputs),
            domains=job.family.domains(job.dtype),
            outputs=tuple(
                Store(
                    _number(output.quantity), output.summed, weighted.get(str(output.quantity), False), next(in_order)
                )
                for output in outputs
            ),
            totals=totals,
            slices=slices,
            long_slices=math.prod(job.shape) > entries * SHORT_SUM.value > 0,
            sliced_denominator=isinstance(operands.denominator, Tensor) and operands.denominator.numel() > 1,
            counts=outputs[0].summed and "count" in self.quantities,
            counts_samples="sample_counts" in self.quantities,
            vectors=vectors,
            counts_weights=job.counts_weights,
            half=job.half,
            predicts=job.predicts,
            sparse=job.sparse,
            two_sided=job.two_sided,
        )
        # A sweep that finds its own count is given a bound on that instead of a denominator.
        self.unit = float(math.prod(job.shape) // math.prod(outputs[0].extent)) if spec.counts else job.denominator_unit
        # These pick a launch's arguments from the operands' values, to which a 1 is appended for each missing number.
        self.is_tensor = [isinstance(x, Tensor) for x in values]
        numeric = slots.DENOMINATOR.value, *range(slots.PARAMETER.value, slots.LOSS.value)
        self.numbers = operator.itemgetter(*(slot if isinstance(values[slot], float) else -1 for slot in numeric))
        self.programs = fixed_tiles * splits
        self.resources = device.Resources(config.warps, all_registers=vectors is not None and vectors.crowded)
        partial_entries = entries if splits > 1 else 0
        span = partial_entries * splits
        encoded_strides, *encoded = geometry.encode(sizes, strides, regions, accesses)
        self.static = (
            (*encoded_strides, *of_vectors),
            *encoded,
            splits,
            span,
            job.family.kernel_formula(formulas),
            spec,
        )

        finishes = bool(partial_entries) or (bool(totals) and self.programs > 1)
        at_once = 4 if splits > 64 else 64
        self.finish_programs = max(1, -(-partial_entries // at_once)) if finishes else 0
        self.finish_static = (span, self.programs, entries, splits, at_once if slices else 0, spec)
        self.scratch_size = self.programs * (1 + len(totals)) + span * len(slices) if finishes or job.predicts else 0
        self.binaries, self.finish_binaries = device.Binaries(), device.Binaries()

        # Stand-ins with the right dtypes for pointers that a launch does not use.
        with torch.inference_mode(False):
            self.no_scratch = torch.empty(0, dtype=torch.float64, device=self.device)
            self.no_upstream = torch.empty(0, dtype=outputs[0].dtype, device=self.device)
            self.no_outputs = [torch.empty(0, dtype=output.dtype, device=self.device) for output in outputs]

    def run(self, operands: Operands, hint: Hint | None = None) -> tuple[Results, Tensor]:
        """The guess stays on the device: each program records it in the scratch memory, which is returned for it."""
        results: Results = {}
        withholds = hint is None and self.predicts
        for quantity, shape, strides, dtype in self.summed if withholds else self.layouts:
            results[quantity] = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        scratch = self.no_scratch.new_empty(self.scratch_size) if self.scratch_size else self.no_scratch
        values = operands.values()
        denominator, *parameters = self.numbers((*values, 1.0))
        outputs = map(results.get, self.quantities, self.no_outputs) if withholds else results.values()
        tensors = (*compress(values, self.is_tensor), *outputs)
        state = self.no_scratch if hint is None else hint.on(self.device)
        arguments = (
            tensors,
            scratch,
            state,
            self.no_upstream,
            WITHHOLD if withholds else FORWARD,
            denominator * self.unit,
            *parameters,
            *self.static,
        )
        device.launch(sweep_kernel, self.programs, self.resources, self.device, arguments, self.binaries)
        if self.finish_programs:
            arguments = (tensors, scratch, denominator * self.unit, *self.finish_static)
            device.launch(finish_kernel, self.finish_programs, FINISHING, self.device, arguments, self.finish_binaries)
        return results, scratch

    def settle(self, operands: Operands, upstream: Tensor, early: Early | None) -> Results:
        record: Operand
        if early is None:
            gradients, record, state, phase = Results(), self.no_scratch, self.no_scratch, RECOMPUTE
            for quantity, shape, strides, dtype in self.elementwise:
                gradients[quantity] = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        else:
            gradients, record, state, phase = early.gradients, early.guess, early.hint.on(self.device), CHECK
        values = operands.values()
        denominator, *parameters = self.numbers((*values, 1.0))
        tensors = (*compress(values, self.is_tensor), *map(gradients.get, self.quantities, self.no_outputs))
        arguments = (tensors, record, state, upstream, phase, denominator * self.unit, *parameters, *self.static)
        device.launch(sweep_kernel, self.programs, self.resources, self.device, arguments, self.binaries)
        return gradients


def _number(quantity: Quantity) -> int:
    return slots.PARAMETER.value + quantity if isinstance(quantity, int) else getattr(slots, quantity.upper()).value


def _itemsize(job: Job, operands: Operands, order: list[int]) -> int:
    """Bytes per element, for tile size and vector width: those of the narrower input, or 2 for a lone mask."""
    if job.dtype == torch.float64:
        return 8
    if operands.target is None:
        return 2 if operands.weights is None else 4
    # A thread keeps each parameter that varies within its vector, all that the formula derives from it, and the sum of
    # its gradient. With four of these or more, eight lanes would spill registers.
    fastest = [axis for axis in order if job.shape[axis] > 1][-1:]
    extents = {i: extent_of(x, len(order)) for i, x in enumerate(operands.parameters) if isinstance(x, Tensor)}
    varying = [i for i, extent in extents.items() for axis in fastest if extent[axis] > 1 and extent != job.shape]
    if len(varying) + sum(output.quantity in varying for output in job.outputs) >= 4:
        return 4
    return 2 if any(x is not None and x.element_size() == 2 for x in (operands.y_pred, operands.target)) else 4
