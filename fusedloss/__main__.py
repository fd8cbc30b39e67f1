"""The command line: `python -m fusedloss verify` and `python -m fusedloss info`."""

import argparse
import sys

from . import info, verify


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedloss")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("verify", help="check every loss, dtype and backend against the float64 reference")
    check.add_argument("--json", action="store_true", help="print the results as JSON")
    check.add_argument("-k", default="", metavar="TEXT", help="check only the losses whose names contain this")
    check.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="use N processes (with a GPU one for each core, and otherwise 1)"
    )
    commands.add_parser("info", help="show versions, the device, and which path each feature takes")
    arguments = parser.parse_args()
    if arguments.command == "verify":
        if arguments.jobs is not None and arguments.jobs < 1:
            check.error(f"--jobs must be at least 1, got {arguments.jobs}")
        return verify.main(arguments.k, arguments.json, arguments.jobs)
    print(info.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
