"""Compile every launch that the test suite makes, for sm_90, with no GPU:

    python -m pytest --launches=build/launches
    python -m tests.compile_launches build/launches

Run the second command with each Triton version to be checked.
"""

import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton

from bench import offline


def failure(launch):
    try:
        offline.compile_launch(launch)
    except Exception as error:
        return f"{launch}\n{error.__cause__ or error}"


def main(folder):
    launches = set().union(*(pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.pickle")))
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        failures = [found for found in pool.map(failure, launches, chunksize=8) if found]
    print(*failures[:5], f"Triton {triton.__version__}: {len(launches)} launches, {len(failures)} failed", sep="\n\n")
    return bool(failures) or not launches


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
