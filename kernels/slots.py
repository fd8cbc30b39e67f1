"""The numbers by which the kernels know their operands and outputs, since Triton has tuples but no records."""

import triton.language as tl

# In the order of `Operands.values`, with room for three parameters. A gradient has the number of its input.
Y_PRED, TARGET, MASK, WEIGHTS, DENOMINATOR, UPSTREAM, MEAN, ITEMS, CUT, PARAMETER = map(tl.constexpr, range(10))
LOSS, COUNT, SAMPLES, SAMPLE_COUNTS = map(tl.constexpr, range(12, 16))
