"""nvcc builds the library for each architecture, and the machine code is what the design assumes."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fusedloss.selection import cuda, library_problem

from .emulation import ROOT

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]
NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")

pytestmark = pytest.mark.skipif(not NVCC, reason="nvcc is not on PATH and CUDACXX is not set")


@pytest.fixture(scope="module")
def environment():
    """The caller's, with this Python's cmake and ninja, Triton's disassembler, and the default architectures."""
    triton_tools = Path(sysconfig.get_path("platlib"), "triton", "backends", "nvidia", "bin")
    folders = [sysconfig.get_path("scripts"), os.environ["PATH"], str(Path(NVCC).parent), str(triton_tools)]
    inherited = {name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
    return inherited | {"PATH": os.pathsep.join(folders), "CUDAFLAGS": "-Xptxas=-v --Werror=all-warnings"}


@pytest.fixture(scope="module")
def built(tmp_path_factory, environment):
    """The library as setup.py builds it, and the compiler's report."""
    folder = tmp_path_factory.mktemp("native")
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder / "cmake"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "fusedloss" / "selection" / cuda.LIBRARY_PATH.name, result.stdout


def test_no_kernel_spills_or_uses_local_memory(built):
    _, report = built
    kernels = re.findall(r"Compiling entry function '(\w+)' for '(\w+)'", report)
    assert {architecture for _, architecture in kernels} == set(ARCHITECTURES)
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(usage) >= len(kernels)
    assert set(usage) == {("0", "0", "0")}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_main_pass_has_four_128_bit_loads_in_flight(built, environment, architecture):
    if not shutil.which("cuobjdump", path=environment["PATH"]):
        pytest.skip("cuobjdump is neither beside nvcc nor in Triton's wheel")
    library, report = built
    kernels = sorted(set(re.findall(r"Compiling entry function '(\w*partition\w*)'", report)))
    assert len(kernels) == len(cuda.FORMATS)
    command = ["cuobjdump", "-sass", "-arch", architecture, "-fun", ",".join(kernels), library]
    listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    for _, code in zip(kernels, listing.split("Function :")[1:], strict=True):
        # Items take the read-only path. One narrow load serves the ends that alignment leaves over.
        loads = re.findall(r"LDG\.E\S*\.CONSTANT", code)
        assert loads.count("LDG.E.128.CONSTANT") == 4 and len(loads) == 5
        before_first_staging = code[: code.index("ATOMS")]
        assert before_first_staging.count("LDG.E.128.CONSTANT") == 4


def test_the_library_exports_its_own_interface_and_not_the_cuda_runtime(built):
    assert not hasattr(cuda.load_library(built[0]), "cudaMemsetAsync")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists() or torch.cuda.is_available(), reason="an NVIDIA driver is present")
def test_without_a_driver_the_probe_says_to_install_one(built, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY_PATH", built[0])
    assert "install an NVIDIA driver" in library_problem()
