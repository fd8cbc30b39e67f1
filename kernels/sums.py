"""From a program's lane sums to the results, in a fixed order and with no atomics.

Where several programs share a sum, each leaves a float64 partial and `finish_kernel` adds them up. `SPEC.totals`
and `SPEC.slices` list the outputs that are summed over all axes and over the walked ones.

`scratch` holds one number from each program for its predicted upstream value, the same for each total, and then
`span` numbers for each slice.
"""

import triton
import triton.language as tl

from . import job
from .elementary import float_type, narrow
from .tiles import address, inside

DENOMINATOR = tl.constexpr(job.DENOMINATOR)
LOSS = tl.constexpr(job.LOSS)
COUNT = tl.constexpr(job.COUNT)


@triton.jit
def _store_results(
    sums: tl.tuple,
    tensors: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    denominator: tl.tensor,
    GROUP: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    for i in tl.static_range(len(GROUP)):
        if SPEC.outputs[GROUP[i]].quantity == COUNT:
            denominator = sums[i]
    for i in tl.static_range(len(GROUP)):
        result = sums[i]
        if SPEC.outputs[GROUP[i]].quantity == LOSS:
            result = tl.where(denominator == 0, 0, result / denominator.to(result.dtype))
        pointer = tensors[SPEC.outputs[GROUP[i]].access.position]
        tl.store(pointer + offsets, narrow(result, pointer), mask=mask)


@triton.jit
def store_sums(
    lanes: tl.tuple,
    tensors: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    place: tl.tuple,
    scratch: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    denominator: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Add up a program's lanes. Store the results if they are complete, and partial sums if not."""
    TILING: tl.constexpr = SPEC.tiling
    TOTALS: tl.constexpr = SPEC.totals
    SLICES: tl.constexpr = SPEC.slices
    programs = tl.num_programs(0).to(tl.int64)
    if len(TOTALS) > 0:
        totals: tl.tuple = ()
        for i in tl.static_range(len(TOTALS)):
            totals += (tl.sum(lanes[TOTALS[i]].to(tl.float64)),)
        if programs == 1:
            _store_results(totals, tensors, 0, True, denominator, TOTALS, SPEC)
        else:
            for i in tl.static_range(len(TOTALS)):
                tl.store(scratch + (1 + i) * programs + tl.program_id(0), totals[i])

    if len(SLICES) > 0:
        slices: tl.tuple = ()
        for i in tl.static_range(len(SLICES)):
            partial = lanes[SLICES[i]].to(float_type(SPEC.double or SPEC.double_slices))
            for axis in tl.static_range(len(TILING.block)):
                if TILING.walked[axis] and TILING.block[axis] > 1:
                    partial = tl.sum(partial, axis, keep_dims=True)
            slices += (partial,)
        ACCESS: tl.constexpr = SPEC.outputs[SLICES[0]].access
        offsets = address(tl.full((), 0, tl.int64), strides[ACCESS.position], place, ACCESS, TILING)
        offsets += tl.zeros(slices[0].shape, tl.int64)
        mask = inside(place, sizes, ACCESS, False, TILING)
        if splits == 1:
            _store_results(slices, tensors, offsets, mask, denominator, SLICES, SPEC)
        else:
            for i in tl.static_range(len(SLICES)):
                partials = scratch + (1 + len(TOTALS)) * programs + i * span + tl.program_id(0) % splits
                tl.store(partials + offsets * splits, slices[i].to(tl.float64), mask=mask)


@triton.jit
def _finish(
    tensors: tl.tuple,
    partials: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    denominator: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = 2048 // ROWS
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums: tl.tuple = ()
    for i in tl.static_range(len(GROUP)):
        lanes = tl.zeros((ROWS, COLUMNS), tl.float64)
        first = tl.full((), 0, tl.int32)
        while first < columns:
            column = first + tl.arange(0, COLUMNS)[None, :]
            mask = (row[:, None] < rows) & (column < columns)
            lanes += tl.load(partials + i * span + row[:, None] * columns + column, mask=mask, other=0)
            first += COLUMNS
        sums += (tl.sum(lanes, 1),)
    _store_results(sums, tensors, row, row < rows, denominator, GROUP, SPEC)


@triton.jit(do_not_specialize=["span", "programs", "rows", "splits"])
def finish_kernel(
    tensors: tl.tuple,
    scratch: tl.tensor,
    divisor: tl.float64,
    span: tl.int64,
    programs: tl.int64,
    rows: tl.int64,
    splits: tl.int32,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Add up the partial sums: `programs` for each total, and `splits` for each of a slice's `rows` entries."""
    TOTALS: tl.constexpr = SPEC.totals
    SLICES: tl.constexpr = SPEC.slices
    denominator = tl.full((), divisor, tl.float64)
    if SPEC.steady[DENOMINATOR]:
        denominator = tl.load(tensors[SPEC.inputs[DENOMINATOR].position]).to(float_type(SPEC.double)).to(tl.float64)
    if len(TOTALS) > 0:
        if tl.program_id(0) == 0:
            _finish(tensors, scratch + programs, programs, 1, programs, denominator, 1, TOTALS, SPEC)
    if len(SLICES) > 0:
        if splits > 1:
            partials = scratch + (1 + len(TOTALS)) * programs
            _finish(tensors, partials, span, rows, splits, denominator, ROWS, SLICES, SPEC)
