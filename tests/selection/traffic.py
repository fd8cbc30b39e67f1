"""Bytes that the CUDA selection loads, counted on the stand-in. For a table: python -m tests.selection.traffic"""

from fusedloss.selection import select_cuda

from .data import (
    BRACKET_MIN,
    KINDS,
    WORST_5_PERCENT,
    WORST_HALF,
    cuda_sample_positions,
    make_items,
    misleading_items,
)
from .emulation import emulated_cuda

H100_SMS = 132


def bytes_per_item(items, tail):
    """Loads of items, sample, buffer and histograms, whether or not a cache would serve them."""
    with emulated_cuda(sms=H100_SMS) as controls:
        select_cuda(items, None, tail)
        return controls.bytes_loaded / len(items)


def main():
    lengths, tails = (BRACKET_MIN, 2**25), (WORST_5_PERCENT, WORST_HALF)
    print("data", *[f"n={length} alpha={tail.alpha}" for length in lengths for tail in tails], sep=" | ")
    for kind in [*KINDS, "forced miss"]:
        row = []
        for length in lengths:
            with emulated_cuda():
                positions = cuda_sample_positions(length)
            items = make_items(kind, length) if kind in KINDS else misleading_items("sample-too-low", length, positions)
            row += [f"{bytes_per_item(items, tail):.2f}" for tail in tails]
        print(kind, *row, sep=" | ")


if __name__ == "__main__":
    main()
