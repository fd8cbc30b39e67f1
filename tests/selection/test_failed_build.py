"""An install goes on when the library cannot be built, and `library_problem` then says why."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from fusedloss.selection import cuda, library_problem

from .emulation import ROOT

BROKEN_NVCC = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, release {release}, V{release}.0"; exit; fi
echo "nvcc fatal   : Host compiler targets unsupported OS." >&2
exit 1
"""


def run_setup(folder, release, *arguments):
    """Run a copy of setup.py, in a checkout cut down to what it needs, with an nvcc that compiles nothing."""
    for package in ("fusedloss/selection", "kernels"):
        (folder / package).mkdir(parents=True, exist_ok=True)
    for name in ("setup.py", "CMakeLists.txt", "fusedloss/__init__.py", "fusedloss/selection/__init__.py"):
        shutil.copy(ROOT / name, folder / name)
    nvcc = folder / "nvcc"
    nvcc.write_text(BROKEN_NVCC.format(release=release))
    nvcc.chmod(0o755)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"CUDACXX": str(nvcc), "PATH": path}
    return subprocess.run([sys.executable, "setup.py", *arguments], cwd=folder, env=environment, capture_output=True)


def problem_in(folder, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY_PATH", folder / "fusedloss" / "selection" / cuda.LIBRARY_PATH.name)
    return library_problem()


@pytest.mark.parametrize(
    "release, cause", [("12.4", "nvcc 12.4 is too old"), ("12.10", "cmake failed: .*(compile|unsupported OS)")]
)
def test_a_wheel_carries_the_cause(tmp_path, monkeypatch, release, cause):
    assert run_setup(tmp_path, release, "bdist_wheel").returncode == 0
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert re.search(cause, problem_in(tmp_path / "site", monkeypatch))


def test_a_build_in_place_fails_and_leaves_the_cause(tmp_path, monkeypatch):
    result = run_setup(tmp_path, "11.8", "build_ext", "--inplace")
    assert result.returncode != 0 and b"nvcc 11.8 is too old" in result.stderr
    assert "nvcc 11.8 is too old" in problem_in(tmp_path, monkeypatch)


def test_with_no_attempt_the_cause_is_that_there_was_no_nvcc(tmp_path, monkeypatch):
    assert "no install has run with nvcc on PATH" in problem_in(tmp_path, monkeypatch)
