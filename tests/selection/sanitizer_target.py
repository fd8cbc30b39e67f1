"""A short run through every CUDA kernel and path, for compute-sanitizer.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
    python -m tests.selection.sanitizer_target

Without that variable torch carves tensors out of large blocks, and an overrun stays inside the allocation.
"""

import torch

from fusedloss.selection import Median, Trim, select_cuda

from .data import (
    BRACKET_MIN,
    DTYPES,
    ONE_BLOCK_MAX,
    SHORT_MAX,
    VERY_LONG_MIN,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    cuda_sample_positions,
    make_items,
    misleading_items,
)


def main(device="cuda"):
    inputs = [make_items("random", length, dtype) for dtype in DTYPES for length in (1031, ONE_BLOCK_MAX + 3)]
    inputs += [make_items("ascending", BRACKET_MIN + 3, dtype) for dtype in DTYPES]
    inputs += [misleading_items("bracket-overflows", BRACKET_MIN, cuda_sample_positions(BRACKET_MIN), torch.bfloat16)]
    for items in inputs:
        # The view starts off alignment and ends where its allocation does.
        on_device = torch.cat([items[:1], items]).to(device)[1:]
        Sorted(items).check(select_cuda(on_device, None, WORST_HALF), WORST_HALF)

    kinds, masks = ["random", "infinite", "saturated"], (0.7, 0, 1)
    batches = [batch_of(kinds, n, dtype, masks) for dtype in DTYPES for n in (3, 100, SHORT_MAX + 1, ONE_BLOCK_MAX + 3)]
    batches += [batch_of(kinds[:2], VERY_LONG_MIN + 3, torch.float32, masks), batch_of(kinds[:1], ONE_BLOCK_MAX + 3)]
    upper = torch.tensor(0.1, device=device)
    for items, count, by_sort in batches:
        on_device = items.to(device), None if count is None else count.to(device)
        check_rows(select_cuda(*on_device, Trim(upper, 0.25)), by_sort, Trim(0.1, 0.25))
        check_rows(select_cuda(*on_device, Median()), by_sort, Median())
    print(f"{len(inputs) + 2 * len(batches)} selections match a sort")


if __name__ == "__main__":
    main()
