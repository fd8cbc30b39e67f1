"""The fused pass: one kernel for loss, mask, weights, reduction and gradients, for every family.

`launch.Spec` tells it at compile time which of the `slots` are filled and which quantities to produce.
A `view` is (tensors, strides, frame, corner): all that it takes to find one tile of any operand.
"""

import triton
import triton.language as tl

from . import prediction, vectors
from .elementary import INF, both, float_type, narrow
from .slots import (
    COUNT,
    CUT,
    DENOMINATOR,
    ITEMS,
    LOSS,
    MASK,
    MEAN,
    PARAMETER,
    SAMPLE_COUNTS,
    SAMPLES,
    TARGET,
    UPSTREAM,
    WEIGHTS,
    Y_PRED,
)
from .sums import add_lanes, factorize, loss_term, sample_unit, store_sums
from .tiles import address, advance, box_frame, corner_of, count_tiles, inside, locate, make_frame


@triton.jit
def _load(
    view: tl.tuple,
    wanted: tl.tensor,
    SLOT: tl.constexpr,
    TILING: tl.constexpr,
    SPEC: tl.constexpr,
    ENTRY: tl.constexpr = 0,
) -> tl.tensor:
    ACCESS: tl.constexpr = SPEC.inputs[SLOT]
    tensors, strides, frame, corner = view
    pointers = address(tensors[ACCESS.position] + ENTRY, strides[ACCESS.position], frame, corner, ACCESS, TILING)
    pointers, mask = tl.broadcast(pointers, both(wanted, inside(frame, corner, ACCESS, TILING)))
    return tl.load(pointers, mask=mask)


@triton.jit
def _load_cut(view: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The fields of a `fusedloss.core.cut.Cut`, for the rows of one tile."""
    cut: tl.tuple = ()
    for entry in tl.static_range(5 if SPEC.two_sided else 3):
        cut += (_load(view, tl.full((), 1, tl.int1), CUT, TILING, SPEC, entry).to(float_type(SPEC.double)),)
    return cut


@triton.jit
def _share(item: tl.tensor, cut: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """An item's weight in the result."""
    share = cut[1]
    if SPEC.two_sided:
        share = tl.where(item > cut[3], 0, tl.where(item == cut[3], cut[4], share))
    return tl.where(item < cut[0], 0, tl.where(item == cut[0], cut[2], share))


@triton.jit
def _hold(view: tl.tuple, parameters: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """For each slot, the value that holds throughout a program's walk; a neutral one if the slot is empty."""
    DTYPE: tl.constexpr = float_type(SPEC.double)
    held: tl.tuple = ()
    for slot in tl.static_range(LOSS):
        if slot == CUT and SPEC.steady[CUT]:
            held += (_load_cut(view, TILING, SPEC),)
        elif SPEC.steady[slot]:
            held += (_load(view, tl.full((), 1, tl.int1), slot, TILING, SPEC),)
        elif slot >= PARAMETER:
            held += (tl.full((), parameters[slot - PARAMETER], tl.float64),)
        else:
            held += (tl.full((), 0 if slot == Y_PRED or slot == TARGET or slot == MEAN else 1, DTYPE),)
    return held


@triton.jit
def _read(held: tl.tuple, view: tl.tuple, TILING: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """One tile of each slot, as it is stored. In place of the items it has their shares."""
    always = tl.full((), 1, tl.int1)
    share = held[ITEMS]
    if SPEC.inputs[ITEMS] is not None:
        item = share if SPEC.steady[ITEMS] else _load(view, always, ITEMS, TILING, SPEC)
        cut = held[CUT] if SPEC.steady[CUT] else _load_cut(view, TILING, SPEC)
        share = _share(item.to(float_type(SPEC.double)), cut, SPEC)
    values: tl.tuple = ()
    for slot in tl.static_range(LOSS):
        if slot == ITEMS:
            values += (share,)
        elif slot == CUT or SPEC.inputs[slot] is None or SPEC.steady[slot]:
            values += (held[slot],)
        elif slot <= TARGET and SPEC.vectors is not None:
            # `vectors.measure` reads these.
            values += (held[slot],)
        else:
            values += (_load(view, share != 0 if SPEC.sparse and slot <= WEIGHTS else always, slot, TILING, SPEC),)
    return values


@triton.jit
def _evaluate(
    totals: tl.tuple,
    values: tl.tuple,
    view: tl.tuple,
    divisor: tl.tensor,
    predicted: tl.tensor,
    writes: tl.tensor,
    FORMULA: tl.constexpr,
    TILING: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Evaluate one tile: store its elementwise quantities, and add the others to `totals`."""
    DTYPE: tl.constexpr = float_type(SPEC.double)
    _, _, frame, corner = view
    if SPEC.vectors is None:
        r = values[TARGET].to(DTYPE) - values[Y_PRED].to(DTYPE)
    else:
        norm, direction = vectors.measure(view, TILING, SPEC)
        r = norm
    unmasked = values[MASK] != 0
    weight = values[WEIGHTS].to(float_type(SPEC.double_weights))
    # A sum of weights may lie beyond float32's range.
    denominator = values[DENOMINATOR].to(float_type(SPEC.double or SPEC.counts_weights))
    factor = values[UPSTREAM].to(DTYPE) * values[ITEMS]
    parameters: tl.tuple = ()
    for i in tl.static_range(len(SPEC.domains)):
        value = values[PARAMETER + i].to(DTYPE)
        parameters += (value,)
        if SPEC.inputs[PARAMETER + i] is not None:
            low = tl.full((), SPEC.domains[i][0], DTYPE)
            high = tl.full((), SPEC.domains[i][1], DTYPE)
            r += tl.where((value >= low) & (value <= high), 0, INF - INF)
    curve = FORMULA(r, *parameters, SPEC.half)

    within = inside(frame, corner, None, TILING)
    # The weight's portion comes before the upstream gradient, which would overflow over a sum of tiny weights.
    unit, scaled_denominator = factorize(denominator, divisor, SPEC)
    portion = (weight * unit).to(DTYPE) / scaled_denominator.to(DTYPE)
    # A count's 1 depends on r so that it gets the data's layout. Triton 3.6 may give each thread a whole tile of a
    # constant, which spills. The test is never true, and is gone from the machine code.
    one = tl.where(tl.abs(r) < 0, 0, 1).to(DTYPE)
    summed: tl.tuple = ()
    for i in tl.static_range(len(SPEC.outputs)):
        live = both(unmasked, both(denominator != 0, values[ITEMS] != 0))
        if SPEC.outputs[i].summed:
            live = both(live, within)
        kept = both(weight != 0, live)
        gain = factor if SPEC.outputs[i].summed or not SPEC.predicts else predicted
        if SPEC.outputs[i].quantity == LOSS and SPEC.outputs[i].summed:
            term = tl.where(kept, loss_term(weight, curve[0], unit, SPEC), 0)
        elif SPEC.outputs[i].quantity == LOSS:
            term = tl.where(kept, weight * curve[0], 0)
        elif SPEC.outputs[i].quantity == ITEMS:
            term = tl.where(unmasked, tl.where(kept, weight * curve[0], 0), -INF)
        elif SPEC.outputs[i].quantity == COUNT:
            term = tl.where(live, weight if SPEC.counts_weights else one, 0)
        elif SPEC.outputs[i].quantity == SAMPLES:
            term = tl.where(both(unmasked, within), curve[0] * sample_unit(SPEC.double), 0)
        elif SPEC.outputs[i].quantity == SAMPLE_COUNTS:
            term = tl.where(both(unmasked, within), one, 0)
        elif SPEC.outputs[i].quantity == WEIGHTS:
            excess = curve[0] - values[MEAN].to(DTYPE)
            counted = kept | both(tl.abs(curve[0]) < INF, live)
            term = tl.where(counted, gain * (excess * unit / scaled_denominator), 0)
        elif SPEC.outputs[i].quantity == Y_PRED:
            term = tl.where(kept, portion * -gain * curve[1], 0)
        elif SPEC.outputs[i].quantity == TARGET:
            term = tl.where(kept, portion * gain * curve[1], 0)
        else:
            term = tl.where(kept, portion * gain * curve[2 + SPEC.outputs[i].quantity - PARAMETER], 0)
        if SPEC.outputs[i].summed:
            summed += (totals[i] + term,)
        else:
            summed += (totals[i],)
            if SPEC.vectors is None or SPEC.outputs[i].quantity > TARGET:
                _store(view, term, both(writes, within), i, TILING, SPEC)
            elif i == SPEC.vectors.first_gradient:
                # This stores both, if the job has both, so that long vectors are read only once more.
                slope = term if SPEC.outputs[i].quantity == TARGET else -term
                if writes:
                    vectors.store_gradients(view, norm, direction, slope, kept, TILING, SPEC)
    return summed


@triton.jit
def _store(
    view: tl.tuple, values: tl.tensor, mask: tl.tensor, OUTPUT: tl.constexpr, TILING: tl.constexpr, SPEC: tl.constexpr
) -> None:
    ACCESS: tl.constexpr = SPEC.outputs[OUTPUT].access
    tensors, strides, frame, corner = view
    pointers = address(tensors[ACCESS.position], strides[ACCESS.position], frame, corner, ACCESS, TILING)
    pointers, values = tl.broadcast(pointers, values)
    tl.store(pointers, narrow(values, pointers), mask=mask)


@triton.jit
def _walk(
    operands: tl.tuple,
    frame: tl.tuple,
    start: tl.tensor,
    splits: tl.tensor,
    FORMULA: tl.constexpr,
    TILING: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Evaluate this program's tiles of one region: every `splits`-th along the walked axes, at one fixed tile.

    Returns their sums, and the corner of the first.
    """
    tensors, strides, divisor, parameters, predicted, writes = operands
    counts, steps = count_tiles(frame, start, TILING)
    split = tl.program_id(0) % splits
    place = locate(tl.program_id(0) // splits, split, counts, TILING)
    step = locate(split, splits, counts, TILING)
    first = corner_of(place, frame, start, TILING)
    held = _hold((tensors, strides, frame, first), parameters, TILING, SPEC)
    totals: tl.tuple = ()
    for i in tl.static_range(len(SPEC.outputs)):
        totals += (tl.full(TILING.shape, 0, float_type(SPEC.double or SPEC.outputs[i].weighted)),)
    left = steps - split
    while left > 0:
        view = (tensors, strides, frame, corner_of(place, frame, start, TILING))
        values = _read(held, view, TILING, SPEC)
        totals = _evaluate(totals, values, view, divisor, predicted, writes, FORMULA, TILING, SPEC)
        place = advance(place, step, counts, TILING)
        left -= splits
    return add_lanes(totals, frame, TILING, SPEC), first


@triton.jit(do_not_specialize=["splits", "span", "phase"], do_not_specialize_on_alignment=["actual"])
def sweep_kernel(
    tensors: tl.tuple,
    scratch: tl.tensor,
    hint: tl.tensor,
    actual: tl.tensor,
    phase: tl.int32,
    divisor: tl.float64,
    first: tl.float64,
    second: tl.float64,
    third: tl.float64,
    strides: tl.tuple,
    sizes: tl.tuple,
    rows: tl.tuple,
    splits: tl.int32,
    span: tl.int64,
    FORMULA: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """The denominator is `divisor`, times the tensor in its slot if there is one."""
    DTYPE: tl.constexpr = float_type(SPEC.double)
    predicted = tl.full((), 1, DTYPE)
    writes = tl.full((), 1, tl.int1)
    if SPEC.predicts:
        upstream, writes = prediction.resolve(phase, hint, scratch, actual, SPEC.threads)
        predicted = upstream.to(DTYPE)
        if (phase > prediction.FORWARD) & ~writes:
            return
    exact_divisor = tl.full((), divisor, tl.float64)
    operands = (tensors, strides, exact_divisor, (first, second, third), predicted, writes)

    BULK: tl.constexpr = SPEC.tilings[0]
    origin = tl.full((), 0, tl.int64)
    frame = make_frame(sizes, rows[0], BULK)
    sums, corner = _walk(operands, frame, origin, splits, FORMULA, BULK, SPEC)
    if BULK.whole:
        EDGE: tl.constexpr = SPEC.tilings[1]
        start = count_tiles(frame, origin, BULK)[0][BULK.edge_axis].to(tl.int64) * frame[1][BULK.edge_axis]
        if tl.program_id(0) % splits < count_tiles(make_frame(sizes, rows[1], EDGE), start, EDGE)[1]:
            more, _ = _walk(operands, make_frame(sizes, rows[1], EDGE), start, splits, FORMULA, EDGE, SPEC)
            joined: tl.tuple = ()
            for i in tl.static_range(len(sums)):
                joined += (sums[i] + more[i],)
            sums = joined

    if phase <= prediction.FORWARD:
        store_sums(sums, (tensors, strides, box_frame(sizes, BULK), corner), scratch, span, splits, exact_divisor, SPEC)
