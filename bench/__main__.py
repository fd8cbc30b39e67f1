"""The benchmarks. Run them from the root of a checkout."""

import argparse
import importlib.util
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
  gpu [STAGE]   check, time and tune on a GPU for at most 9 minutes; without one, rehearse that
  sweep         short for `gpu tune`, which on a GPU writes kernels/tuned.json

stages of gpu, in order: verify headline tests sanitizer features tune suite accuracy
"""
REPORTS = ("overhead", "machine-code", "traffic")
# What each command imports beyond fusedloss's own dependencies, and the extras that bring it.
SUITE_NEEDS = ("matplotlib", "pytest", "pytest_benchmark", "scipy")
NEEDS = {
    "suite": ("bench", SUITE_NEEDS),
    **dict.fromkeys(REPORTS, ("bench,triton", (*SUITE_NEEDS, "triton"))),
    **dict.fromkeys(("gpu", "sweep"), ("test", (*SUITE_NEEDS, "triton", "xdist", "hypothesis", "mpmath"))),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog=COMMANDS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="?", default="suite", choices=["suite", *REPORTS, "sweep", "gpu"])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="for gpu: run only these stages")
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"), help="the results' folder (%(default)s)")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="for gpu: go on from the results in this folder")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for suite: keep its rows that -k leaves out")
    parser.add_argument("--kind", choices=["gpu", "cpu", "rehearsal"], help="where to run (gpu, if there is one)")
    parser.add_argument("-k", default="", metavar="NAMES", help="filter the suite, as in 'cauchy and not 2p24'")
    parser.add_argument("--full", action="store_true", help="run the suite's whole cross product")
    parser.add_argument("--seconds", type=float, help="start no case after this long; for gpu, stop then (540)")
    options = parser.parse_intermixed_args()
    command, out = options.command, options.out
    extras, needed = NEEDS[command]
    if absent := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.exit(2, f'This needs {", ".join(absent)}. Install with: pip install -e ".[{extras}]"\n')
    kind = options.kind or ("gpu" if torch.cuda.is_available() else "cpu")
    if kind == "gpu" and not torch.cuda.is_available():
        parser.error("--kind gpu needs a CUDA device, and torch sees none")
    if command != "gpu" and (options.stages or options.resume):
        parser.error("stages and --resume go with the gpu command")
    if command != "suite" and (options.keep or options.k or options.full):
        parser.error("-k, --keep and --full go with the suite command")
    if options.resume and not options.resume.is_dir():
        parser.error(f"--resume needs a folder of earlier results, got {options.resume}")
    out.mkdir(parents=True, exist_ok=True)

    # Triton reads this as it is imported, so the commands' modules are imported after it.
    os.environ.pop("TRITON_INTERPRET", None)
    if command == "traffic":
        os.environ["TRITON_INTERPRET"] = "1"
    if command in REPORTS:
        text = importlib.import_module(f"bench.analysis.{command.replace('-', '_')}").report()
        (out / f"{command}.md").write_text(text, encoding="utf-8")
        print(text, end="")
        return 0
    if command == "suite":
        from .suite import command as suite

        seconds = math.inf if options.seconds is None else options.seconds
        return suite.main(kind, out, options.full, options.k, seconds, options.keep)
    from .gpu import command as gpu

    stages = ["tune"] if command == "sweep" else options.stages
    return gpu.main("gpu" if kind == "gpu" else "rehearsal", out.resolve(), stages, options.resume, options.seconds)


if __name__ == "__main__":
    sys.exit(main())
