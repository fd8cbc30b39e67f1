"""The benchmarks. Run them from the root of a checkout."""

import argparse
import importlib
import math
import os
import sys
from pathlib import Path

import torch

COMMANDS = """commands:
  suite         time fusedloss beside its rivals, on the GPU if there is one (the default)
  overhead      Python time on the kernel path, with the launches stubbed out
  machine-code  instructions, registers and access widths in the sm_90 machine code
  traffic       bytes that the kernels move for each real workload
  sweep         tune block size, warps and grid; on a GPU this rewrites kernels/configs.json
  gpu           build, test, sweep and benchmark on a GPU in under 9 minutes; without one, rehearse that
"""
REPORTS = ("overhead", "machine-code", "traffic")


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog=COMMANDS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", default="suite", choices=["suite", *REPORTS, "sweep", "gpu"])
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"), help="the results' folder (%(default)s)")
    parser.add_argument("--kind", choices=["gpu", "cpu", "rehearsal"], help="where to run (gpu, if there is one)")
    parser.add_argument("-k", default="", metavar="NAMES", help="filter the suite, as in 'cauchy and not 2p24'")
    parser.add_argument("--full", action="store_true", help="run the suite's whole cross product")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case of the suite after this long")
    options = parser.parse_args()
    command, out = options.command, options.out
    kind = options.kind or ("gpu" if torch.cuda.is_available() else "cpu")
    if kind == "gpu" and not torch.cuda.is_available():
        parser.error("--kind gpu needs a CUDA device, and torch sees none")
    if command in ("sweep", "gpu") and kind == "cpu":
        kind = "rehearsal"
    out.mkdir(parents=True, exist_ok=True)

    # Triton reads this as it is imported, so the commands' modules are imported after it.
    os.environ.pop("TRITON_INTERPRET", None)
    if command == "traffic" or (command, kind) == ("sweep", "rehearsal"):
        os.environ["TRITON_INTERPRET"] = "1"
    modules = {"suite": "suite.session", "gpu": "gpu.command", "sweep": "gpu.sweep"}
    module = importlib.import_module(f"bench.{modules.get(command, command.replace('-', '_'))}")
    if command in REPORTS:
        text = module.report()
        (out / f"{command}.md").write_text(text, encoding="utf-8")
        print(text, end="")
        return 0
    if command == "suite":
        return module.main(kind, out, options.full, options.k, options.seconds)
    return module.main(kind, out)


if __name__ == "__main__":
    sys.exit(main())
