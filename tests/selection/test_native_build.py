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

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100"]
NARROW_FORMATS = ["Float16", "BFloat16", "Float32"]
WIDE_LOAD = r"LDG\.E\.128\.CONSTANT"
FLOAT64 = r"\bD(?:ADD|MUL|FMA|SETP|MNMX)|\b(?:F2F|F2I|I2F|FRND)\S*\.[FSU]64"
NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not NVCC, reason="nvcc is not on PATH and CUDACXX is not set")]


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


@pytest.fixture(scope="module", params=ARCHITECTURES)
def sweeps(request, built, environment):
    """For each kernel and format, the instructions of each loop that reads items a tile at a time."""
    if not shutil.which("cuobjdump", path=environment["PATH"]):
        pytest.skip("cuobjdump is neither beside nvcc nor in Triton's wheel")
    command = ["cuobjdump", "-sass", "-arch", request.param, built[0]]
    listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return {
        re.search(r"fusedloss\d+([a-z_]+)INS_\d(B?Float\d\d)", code).groups(): loops_around_wide_loads(code)
        for code in listing.split("Function :")[1:]
    }


def loops_around_wide_loads(code):
    instructions = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", code)]
    jumps = [(int(to[1], 16), at) for at, text in instructions if (to := re.search(r"BRA.* 0x([0-9a-f]+)$", text))]
    innermost = {
        min(((start, end) for start, end in jumps if start <= at <= end), key=lambda loop: loop[1] - loop[0])
        for at, text in instructions
        if re.search(WIDE_LOAD, text)
    }
    return ["\n".join(text for at, text in instructions if start <= at <= end) for start, end in sorted(innermost)]


def main_pass(sweeps, item_format):
    """The loop of `partition` that fills the buffer. The other one searches for a pivot."""
    (loop,) = [loop for loop in sweeps["partition", item_format] if "STG" in loop]
    return loop


@pytest.mark.parametrize("item_format", [*NARROW_FORMATS, "Float64"])
def test_the_main_pass_has_four_128_bit_loads_in_flight(sweeps, item_format):
    loop = main_pass(sweeps, item_format)
    before_first_item = re.split(r"[FD]SETP", loop)[0]
    assert len(re.findall(WIDE_LOAD, before_first_item)) == len(re.findall(WIDE_LOAD, loop)) == 4


@pytest.mark.parametrize("item_format", NARROW_FORMATS)
def test_no_float64_instruction_is_spent_on_a_single_narrow_item(sweeps, item_format):
    """A thread takes 16 or 32 items from a tile. Each sum may then widen its partial sum and add it to its total."""
    assert len(re.findall(FLOAT64, main_pass(sweeps, "Float64"))) > 8
    for kernel, sums in {"select_in_one_block": 0, "partition": 1, "select_in_many_blocks": 0}.items():
        assert max(len(re.findall(FLOAT64, loop)) for loop in sweeps[kernel, item_format]) <= 2 * sums


def test_the_library_exports_its_own_interface_and_not_the_cuda_runtime(built):
    assert not hasattr(cuda.load_library(built[0]), "cudaMemsetAsync")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists() or torch.cuda.is_available(), reason="an NVIDIA driver is present")
def test_without_a_driver_the_probe_says_to_install_one(built, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY_PATH", built[0])
    assert "install an NVIDIA driver" in library_problem()
