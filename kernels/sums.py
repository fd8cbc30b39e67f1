"""From a program's lane sums to the results, in a fixed order and with no atomics.

Where several programs share a sum, each leaves a float64 partial and `finish_kernel` adds them up. `SPEC.totals`
and `SPEC.slices` list the outputs that are summed over all axes and over the walked ones.

`scratch` holds one number from each program for its predicted upstream value, the same for each total, and then
`span` numbers for each slice.

A mean can be in range where the sum behind it is not, so the loss is summed in one of three ways:

    float32 without weights    ρ · 2⁻⁸, since a float32 sum has at most 256 terms before it is widened
    float32 with weights       w · ρ in float64, which holds any such product
    float64, or such weights   w · ρ over a power of two near the denominator
"""

import triton
import triton.language as tl

from .elementary import float_type, narrow
from .slots import DENOMINATOR, LOSS, SAMPLES, WEIGHTS
from .tiles import address, inside_box, unpack

# Sums of at most this many float32 terms need no float64 to stay accurate.
SHORT_SUM = tl.constexpr(256)


@triton.jit
def _unit(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """The power of two that brings a float64 into [1/2, 1), or the nearest one from 2^-LIMIT to 2^LIMIT."""
    exponent = ((x.to(tl.int64, bitcast=True) >> 52) & 2047).to(tl.int32) - 1022
    return ((1023 - tl.minimum(tl.maximum(exponent, -LIMIT), LIMIT)).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def factorize(denominator: tl.tensor, divisor: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """A power of two, and `denominator · divisor` times it. Both fit the weights' dtype, as that product may not."""
    if SPEC.double_weights:
        unit = _unit(denominator, 1022) * _unit(divisor, 1022)
        return unit, denominator * unit * divisor
    elif SPEC.counts_weights and SPEC.inputs[DENOMINATOR] is not None:
        unit = _unit(denominator, 126)
        return unit.to(tl.float32), (denominator * unit).to(tl.float32)
    else:
        return tl.full((), 1, tl.float32), denominator.to(tl.float32) * divisor.to(tl.float32)


@triton.jit
def loss_term(weight: tl.tensor, rho: tl.tensor, unit: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """What an element adds to the sum of the loss. `_mean` undoes the scaling."""
    if SPEC.double_weights:
        return weight * unit * rho
    elif SPEC.inputs[WEIGHTS] is not None:
        return weight.to(tl.float64) * rho.to(tl.float64)
    else:
        return rho * (1 / SHORT_SUM)


@triton.constexpr_function
def sample_unit(double: bool) -> float:
    """What ρ is multiplied by in a sample's sum, to keep that in range. A float64 sum is never widened."""
    return 2.0**-32 if double else 1 / SHORT_SUM.value


@triton.jit
def _quotient(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    # A float32 `/` is approximate on a GPU, and then equal means over different counts would differ.
    return total / count if total.dtype == tl.float64 else tl.div_rn(total, count)


@triton.jit
def _mean(
    total: tl.tensor, count: tl.tensor, denominator: tl.tensor, divisor: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """A sum of `loss_term`s over the job's `count`, or over its denominator if that is None."""
    if SPEC.double_weights:
        unit, scaled = factorize(denominator, divisor, SPEC)
        if count is not None:
            scaled = count * unit
    else:
        scaled = (denominator * divisor if count is None else count).to(total.dtype)
    mean = _quotient(total, scaled)
    if not SPEC.double_weights and SPEC.inputs[WEIGHTS] is None:
        mean *= SHORT_SUM
    return tl.where(scaled == 0, 0, mean)


@triton.jit
def _store_results(
    sums: tl.tuple,
    tensors: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    divisor: tl.tensor,
    GROUP: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    for i in tl.static_range(len(GROUP)):
        result = sums[i]
        if SPEC.outputs[GROUP[i]].quantity == LOSS:
            denominator = tl.full((), 1, tl.float64)
            if SPEC.inputs[DENOMINATOR] is not None:
                # It is a single number, or it is laid out like the loss.
                source = tensors[SPEC.inputs[DENOMINATOR].position]
                loaded = tl.load(source + offsets, mask=mask) if SPEC.sliced_denominator else tl.load(source)
                denominator = loaded.to(float_type(SPEC.double or SPEC.counts_weights)).to(tl.float64)
            # A job lists its count straight after its loss.
            result = _mean(result, sums[i + 1] if SPEC.counts else None, denominator, divisor, SPEC)
        elif SPEC.outputs[GROUP[i]].quantity == SAMPLES:
            if SPEC.counts_samples:
                # Where the count is 0 so is the sum.
                result = _quotient(result, tl.maximum(sums[i + 1], 1))
            result *= 1 / sample_unit(SPEC.double)
        pointer = tensors[SPEC.outputs[GROUP[i]].access.position]
        tl.store(pointer + offsets, narrow(result, pointer), mask=mask)


@triton.jit
def add_lanes(lanes: tl.tuple, frame: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """A program's sums: the totals, and then the slices, which keep the shape of a box."""
    TOTALS: tl.constexpr = SPEC.totals
    SLICES: tl.constexpr = SPEC.slices
    sums: tl.tuple = ()
    for i in tl.static_range(len(TOTALS)):
        sums += (tl.sum(lanes[TOTALS[i]].to(tl.float64)),)
    for i in tl.static_range(len(SLICES)):
        partial = unpack(lanes[SLICES[i]], frame, TILING) if TILING.packed else lanes[SLICES[i]]
        if SPEC.long_slices:
            partial = partial.to(tl.float64)
        for axis in tl.static_range(len(TILING.box)):
            if TILING.walked[axis] and TILING.box[axis] > 1:
                partial = tl.sum(partial, axis, keep_dims=True)
        sums += (partial,)
    return sums


@triton.jit
def store_sums(
    sums: tl.tuple,
    view: tl.tuple,
    scratch: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    divisor: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Store a program's sums: as results if they are complete, and as partial sums if not."""
    tensors, strides, frame, corner = view
    TILING: tl.constexpr = SPEC.tilings[0]
    TOTALS: tl.constexpr = SPEC.totals
    SLICES: tl.constexpr = SPEC.slices
    programs = tl.num_programs(0).to(tl.int64)
    if len(TOTALS) > 0:
        if programs == 1:
            _store_results(sums, tensors, 0, True, divisor, TOTALS, SPEC)
        else:
            for i in tl.static_range(len(TOTALS)):
                tl.store(scratch + (1 + i) * programs + tl.program_id(0), sums[i])

    if len(SLICES) > 0:
        slices = sums[len(TOTALS) :]
        ACCESS: tl.constexpr = SPEC.outputs[SLICES[0]].access
        offsets = address(tl.full((), 0, tl.int64), strides[ACCESS.position], frame, corner, ACCESS, TILING)
        offsets += tl.zeros(slices[0].shape, tl.int64)
        mask = inside_box(frame, corner, ACCESS, TILING)
        if splits == 1:
            _store_results(slices, tensors, offsets, mask, divisor, SLICES, SPEC)
        else:
            for i in tl.static_range(len(SLICES)):
                partials = scratch + (1 + len(TOTALS)) * programs + i * span + tl.program_id(0) % splits
                tl.store(partials + offsets * splits, slices[i].to(tl.float64), mask=mask)


@triton.jit
def _finish(
    tensors: tl.tuple,
    partials: tl.tensor,
    span: tl.tensor,
    entries: tl.tensor,
    terms: tl.tensor,
    divisor: tl.tensor,
    ENTRIES: tl.constexpr,
    GROUP: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    TERMS: tl.constexpr = 2048 // ENTRIES
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    sums: tl.tuple = ()
    for i in tl.static_range(len(GROUP)):
        lanes = tl.zeros((ENTRIES, TERMS), tl.float64)
        first = tl.full((), 0, tl.int32)
        while first < terms:
            term = first + tl.arange(0, TERMS)[None, :]
            mask = (entry[:, None] < entries) & (term < terms)
            lanes += tl.load(partials + i * span + entry[:, None] * terms + term, mask=mask, other=0)
            first += TERMS
        sums += (tl.sum(lanes, 1),)
    _store_results(sums, tensors, entry, entry < entries, divisor, GROUP, SPEC)


@triton.jit(do_not_specialize=["span", "programs", "entries", "splits"])
def finish_kernel(
    tensors: tl.tuple,
    scratch: tl.tensor,
    divisor: tl.float64,
    span: tl.int64,
    programs: tl.int64,
    entries: tl.int64,
    splits: tl.int32,
    ENTRIES: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Add up the partial sums: `programs` for each total, and `splits` for each of a slice's `entries`."""
    TOTALS: tl.constexpr = SPEC.totals
    SLICES: tl.constexpr = SPEC.slices
    exact_divisor = tl.full((), divisor, tl.float64)
    if len(TOTALS) > 0:
        if tl.program_id(0) == 0:
            _finish(tensors, scratch + programs, programs, 1, programs, exact_divisor, 1, TOTALS, SPEC)
    if len(SLICES) > 0:
        if splits > 1:
            partials = scratch + (1 + len(TOTALS)) * programs
            _finish(tensors, partials, span, entries, splits, exact_divisor, ENTRIES, SLICES, SPEC)
