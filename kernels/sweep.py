"""The fused pass: one kernel for loss, mask, weights, reduction and gradients, for every family.

`launch.Spec` tells it at compile time which slots of `job.py` are filled and which quantities to produce.
A `view` is (tensors, strides, sizes, place): all that it takes to find one tile of any operand.
"""

import triton
import triton.language as tl

from . import job, prediction
from .elementary import INF, both, float_type, narrow
from .sums import store_sums
from .tiles import address, advance, inside, locate, measure

PRED = tl.constexpr(job.PRED)
TARGET = tl.constexpr(job.TARGET)
MASK = tl.constexpr(job.MASK)
WEIGHTS = tl.constexpr(job.WEIGHTS)
DENOMINATOR = tl.constexpr(job.DENOMINATOR)
PARAMETER = tl.constexpr(job.PARAMETERS.start)
UPSTREAM = tl.constexpr(job.UPSTREAM)
CENTER = tl.constexpr(job.CENTER)
ITEMS = tl.constexpr(job.ITEMS)
CUT = tl.constexpr(job.CUT)
LOSS = tl.constexpr(job.LOSS)
COUNT = tl.constexpr(job.COUNT)


@triton.jit
def _load(view: tl.tuple, wanted: tl.tensor, SLOT: tl.constexpr, WHOLE: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    TILING: tl.constexpr = SPEC.tiling
    ACCESS: tl.constexpr = SPEC.inputs[SLOT]
    tensors, strides, sizes, place = view
    pointers = address(tensors[ACCESS.position], strides[ACCESS.position], place, ACCESS, TILING)
    pointers, mask = tl.broadcast(pointers, both(wanted, inside(place, sizes, ACCESS, WHOLE, TILING)))
    values = tl.load(pointers, mask=mask)
    if SLOT == MASK:
        return values != 0
    else:
        return values.to(float_type(SPEC.double))


@triton.jit
def _fetch(
    held: tl.tuple, view: tl.tuple, wanted: tl.tensor, SLOT: tl.constexpr, WHOLE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """A slot's values in this tile: those held since before the loop, or else freshly loaded."""
    if SPEC.inputs[SLOT] is None or SPEC.steady[SLOT]:
        return held[SLOT]
    else:
        return _load(view, wanted, SLOT, WHOLE, SPEC)


@triton.jit
def _hold(view: tl.tuple, numbers: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """For each slot, the value that holds throughout a program's walk; a neutral one if the slot is empty."""
    DTYPE: tl.constexpr = float_type(SPEC.double)
    held: tl.tuple = ()
    for slot in tl.static_range(CUT):
        if SPEC.steady[slot]:
            held += (_load(view, tl.full((), 1, tl.int1), slot, False, SPEC),)
        elif DENOMINATOR <= slot and slot < UPSTREAM:
            held += (tl.full((), numbers[slot - DENOMINATOR], tl.float64).to(DTYPE),)
        elif slot == MASK:
            held += (tl.full((), 1, tl.int1),)
        else:
            held += (tl.full((), 1 if slot == WEIGHTS or slot == UPSTREAM else 0, DTYPE),)
    if SPEC.inputs[CUT] is not None:
        for i in tl.static_range(3):
            held += (tl.load(view[0][SPEC.inputs[CUT].position] + i).to(DTYPE),)
    return held


@triton.jit
def _tile(
    totals: tl.tuple,
    held: tl.tuple,
    view: tl.tuple,
    predicted: tl.tensor,
    writes: tl.tensor,
    FORMULA: tl.constexpr,
    WHOLE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Evaluate one tile: store its elementwise quantities, and add the others to `totals`."""
    TILING: tl.constexpr = SPEC.tiling
    DTYPE: tl.constexpr = float_type(SPEC.double)
    _, _, sizes, place = view
    always = tl.full((), 1, tl.int1)
    wanted = always
    within = inside(place, sizes, None, WHOLE, TILING)
    live = within

    denominator = _fetch(held, view, wanted, DENOMINATOR, WHOLE, SPEC)
    factor = _fetch(held, view, wanted, UPSTREAM, WHOLE, SPEC)
    if SPEC.inputs[DENOMINATOR] is not None:
        live = both(denominator != 0, live)
    if SPEC.inputs[ITEMS] is not None:
        item = _fetch(held, view, wanted, ITEMS, WHOLE, SPEC)
        share = tl.where(item < held[CUT], 0, tl.where(item == held[CUT], held[CUT + 2], held[CUT + 1]))
        factor *= share
        live = both(share != 0, live)
        if SPEC.sparse:
            wanted = share != 0

    unmasked = _fetch(held, view, wanted, MASK, WHOLE, SPEC)
    weight = _fetch(held, view, wanted, WEIGHTS, WHOLE, SPEC)
    r = _fetch(held, view, wanted, TARGET, WHOLE, SPEC) - _fetch(held, view, wanted, PRED, WHOLE, SPEC)
    parameters: tl.tuple = ()
    for i in tl.static_range(len(SPEC.domains)):
        value = _fetch(held, view, always, PARAMETER + i, WHOLE, SPEC)
        parameters += (value,)
        if SPEC.inputs[PARAMETER + i] is not None:
            low = tl.full((), SPEC.domains[i][0], DTYPE)
            high = tl.full((), SPEC.domains[i][1], DTYPE)
            r += tl.where((value >= low) & (value <= high), 0, INF - INF)
    curve = FORMULA(r, *parameters, SPEC.rough)
    live = both(unmasked, live)
    kept = both(weight != 0, live)
    # This comes before the upstream gradient, which would overflow over a sum of tiny weights.
    portion = weight / denominator

    summed: tl.tuple = ()
    for i in tl.static_range(len(SPEC.outputs)):
        gain = factor if SPEC.outputs[i].summed or not SPEC.predicts else predicted
        if SPEC.outputs[i].quantity == LOSS:
            term = tl.where(kept, weight * curve[0], 0)
            if SPEC.ranked:
                term = tl.where(unmasked, term, -INF)
        elif SPEC.outputs[i].quantity == COUNT:
            term = tl.where(both(unmasked, within), weight if SPEC.counts_weights else tl.full((), 1, DTYPE), 0)
        elif SPEC.outputs[i].quantity == WEIGHTS:
            center = _fetch(held, view, always, CENTER, WHOLE, SPEC)
            term = tl.where(kept | both(tl.abs(curve[0]) < INF, live), gain * ((curve[0] - center) / denominator), 0)
        elif SPEC.outputs[i].quantity == PRED:
            term = tl.where(kept, portion * -gain * curve[1], 0)
        elif SPEC.outputs[i].quantity == TARGET:
            term = tl.where(kept, portion * gain * curve[1], 0)
        else:
            term = tl.where(kept, portion * gain * curve[2 + SPEC.outputs[i].quantity - PARAMETER], 0)
        if SPEC.outputs[i].summed:
            summed += (totals[i] + term,)
        else:
            summed += (totals[i],)
            _store(view, term, both(writes, within), i, SPEC)
    return summed


@triton.jit
def _store(view: tl.tuple, values: tl.tensor, mask: tl.tensor, OUTPUT: tl.constexpr, SPEC: tl.constexpr) -> None:
    TILING: tl.constexpr = SPEC.tiling
    ACCESS: tl.constexpr = SPEC.outputs[OUTPUT].access
    tensors, strides, _, place = view
    pointers = address(tensors[ACCESS.position], strides[ACCESS.position], place, ACCESS, TILING)
    tl.store(pointers, narrow(values, pointers), mask=mask)


@triton.jit
def _is_whole(place: tl.tuple, sizes: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    LAST: tl.constexpr = len(TILING.block) - 1
    return place[LAST] < (sizes[LAST].to(tl.uint64) // TILING.block[LAST]).to(tl.int32)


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
    encoded_sizes: tl.tuple,
    splits: tl.int32,
    span: tl.int64,
    FORMULA: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Each program takes one tile of the kept axes and every `splits`-th tile of the walked ones."""
    TILING: tl.constexpr = SPEC.tiling
    DTYPE: tl.constexpr = float_type(SPEC.double)
    predicted = tl.full((), 1, DTYPE)
    writes = tl.full((), 1, tl.int1)
    if SPEC.predicts:
        upstream, writes = prediction.resolve(phase, hint, scratch, actual, SPEC.threads)
        predicted = upstream.to(DTYPE)
        if (phase != prediction.FORWARD) & ~writes:
            return

    sizes, counts = measure(encoded_sizes, TILING)
    split = tl.program_id(0) % splits
    start = locate(tl.program_id(0) // splits, split, counts, TILING)
    step = locate(split, splits, counts, TILING)
    held = _hold((tensors, strides, sizes, start), (divisor, first, second, third), SPEC)
    totals: tl.tuple = ()
    for _ in tl.static_range(len(SPEC.outputs)):
        totals += (tl.full(TILING.block, 0, DTYPE),)
    left = tl.full((), 1, tl.int32)
    for axis in tl.static_range(len(TILING.block)):
        if TILING.walked[axis]:
            left *= counts[axis]
    left -= split

    place = start
    while left > 0:
        if TILING.ragged:
            while (left > 0) & _is_whole(place, sizes, TILING):
                totals = _tile(totals, held, (tensors, strides, sizes, place), predicted, writes, FORMULA, True, SPEC)
                place = advance(place, step, counts, TILING)
                left -= splits
        if left > 0:
            totals = _tile(totals, held, (tensors, strides, sizes, place), predicted, writes, FORMULA, False, SPEC)
            place = advance(place, step, counts, TILING)
            left -= splits
        if TILING.ragged and len(TILING.block) == 1:
            # A vector's ragged tile is its last. Saying so keeps that tile's masks out of the main loop's registers.
            left = tl.zeros_like(left)

    if phase == prediction.FORWARD:
        if SPEC.inputs[DENOMINATOR] is None:
            denominator = tl.full((), divisor, tl.float64)
        else:
            denominator = held[DENOMINATOR].to(tl.float64)
        store_sums(totals, tensors, strides, sizes, start, scratch, span, splits, denominator, SPEC)
