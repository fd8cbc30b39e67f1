"""Predict the upstream gradient on the device, so that forward can write the finished gradient.

The hint is four float64 numbers: the value expected next (NaN for none), the last value seen, how often that came
in a row, and how long a run it takes to be believed. `fusedloss/core/hints.py` keeps the same rule for the host.
"""

import triton
import triton.language as tl

from .elementary import INF, both

# The same compiled kernel runs in all phases, so a recomputed gradient has the bits of a predicted one, and a loss has
# the same bits whether or not its forward withholds the gradient.
WITHHOLD = tl.constexpr(-1)
FORWARD = tl.constexpr(0)
CHECK = tl.constexpr(1)
RECOMPUTE = tl.constexpr(2)


@triton.jit
def _same(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a.to(tl.int64, bitcast=True) == b.to(tl.int64, bitcast=True)) & (a == a)


@triton.jit
def _observe(hint: tl.tensor, upstream: tl.tensor, missed: tl.tensor) -> None:
    run = tl.load(hint + 2)
    needed = tl.load(hint + 3)
    needed = tl.where(missed, tl.where(run >= needed + 4, 2, tl.minimum(2 * needed, 64)), needed)
    run = tl.where(_same(tl.load(hint + 1), upstream), run + 1, 1)
    tl.debug_barrier()
    tl.store(hint, tl.where(run >= needed, upstream, INF - INF))
    tl.store(hint + 1, upstream)
    tl.store(hint + 2, run)
    tl.store(hint + 3, needed)


@triton.jit
def resolve(
    phase: tl.tensor, hint: tl.tensor, records: tl.tensor, actual: tl.tensor, THREADS: tl.constexpr
) -> tl.tuple:
    """The upstream value for this program, and whether it has gradients to write."""
    program = tl.program_id(0)
    if phase <= FORWARD:
        # One thread reads the hint for all: another stream may change it between two threads' reads.
        lane = tl.arange(0, THREADS)
        predicts = phase == FORWARD
        bits = tl.load(hint + lane, mask=both(lane == 0, predicts), other=0).to(tl.int64, bitcast=True)
        upstream = tl.sum(bits).to(tl.float64, bitcast=True)
        tl.store(records + program, upstream, mask=predicts)
        writes = both(upstream == upstream, predicts)
    else:
        upstream = tl.load(actual).to(tl.float64)
        writes = phase == RECOMPUTE
        if phase == CHECK:
            record = tl.load(records + program)
            writes = ~_same(record, upstream)
            # A record vouches for the gradient only once. A captured backward may be replayed, and by then this launch
            # or a later one may have changed that gradient.
            tl.debug_barrier()
            tl.store(records + program, INF - INF)
            if program == 0:
                _observe(hint, upstream, writes & (record == record))
    return upstream, writes
