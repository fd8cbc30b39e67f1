"""Bytes that the CUDA selection loads, counted on the stand-in. For a table: python -m tests.selection.traffic"""

from fusedloss.selection import Median, Trim, select_cuda

from .data import WORST_5_PERCENT, WORST_HALF, cuda_sample_positions, make_items, misleading_items
from .emulation import emulated_cuda

H100_SMS = 132
SHAPES = [(1, 2**22), (1, 2**25), (2, 2**21), (64, 2**18), (64, 2**17), (64, 2**16)]
WINDOWS = {
    "α = 0.05": WORST_5_PERCENT,
    "α = 0.5": WORST_HALF,
    "median": Median(),
    "trim 0.1": Trim(0.1),
    "trim 0.1 and 0.1": Trim(0.1, 0.1),
    "trim 0.4 and 0.4": Trim(0.4, 0.4),
}


def bytes_per_item(items, window):
    """Loads of items, sample, buffer and histograms, whether or not a cache would serve them."""
    with emulated_cuda(sms=H100_SMS) as controls:
        select_cuda(items, None, window)
        return controls.bytes_loaded / items.numel()


def main():
    print("shape", "data", *WINDOWS, sep=" | ")
    for rows, length in SHAPES:
        with emulated_cuda():
            misleading = misleading_items("sample-too-low", length, cuda_sample_positions(length, rows))
        for name, items in {
            "random": make_items("random", rows * length),
            "misleading": misleading.repeat(rows),
        }.items():
            counted = [f"{bytes_per_item(items.view(rows, length), window):.2f}" for window in WINDOWS.values()]
            print(f"{rows} × {length}", name, *counted, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
