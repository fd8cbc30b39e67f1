"""A short run through every CUDA kernel and path, for compute-sanitizer.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
    python -m tests.selection.sanitizer_target

Without that variable torch carves tensors out of large blocks, and an overrun stays inside the allocation.
"""

import torch

from fusedloss.selection import select_cuda

from .data import (
    BRACKET_MIN,
    DTYPES,
    ONE_BLOCK_MAX,
    WORST_HALF,
    Sorted,
    cuda_sample_positions,
    make_items,
    mask_items,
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
    items, count, kept = mask_items(make_items("infinite", ONE_BLOCK_MAX + 3), 0.7)
    Sorted(kept).check(select_cuda(items.to(device), count.to(device), WORST_HALF), WORST_HALF)
    print(f"{len(inputs) + 1} selections match a sort")


if __name__ == "__main__":
    main()
