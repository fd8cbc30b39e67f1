"""Builds csrc/ against the stand-in CUDA runtime, and puts the result behind the real Python binding."""

import contextlib
import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from fusedloss.selection import cuda, dispatch

ROOT = Path(__file__).resolve().parents[2]
CSRC = ROOT / "csrc"
STANDIN = Path(__file__).with_name("standin")

_COMPILE = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{STANDIN}", f"-I{CSRC}"]
_AS_ON_A_GPU = ["-fno-strict-aliasing", "-ffp-contract=off"]
_PROGRAM = ["-O1", "-g1", str(STANDIN / "driver.cpp")]
_FLAGS = {
    "library": ["-O2", "-shared"],
    # GCC puts no guard zones around weak symbols, which the shared arrays of templates would be.
    "address": [*_PROGRAM, "-fno-weak", "-fsanitize=address,bounds-strict,shift,float-cast-overflow"],
    # GCC does not watch `shared = call()` for a struct, so csrc/ passes such a result through a local variable.
    "thread": [*_PROGRAM, "-fsanitize=thread"],
}


class Controls(ctypes.Structure):
    """The stand-in's settings and counters, described in standin/cuda_runtime.h."""

    _settings = ("sms", "reversed", "scattered", "failing_call", "failure", "stream")
    _counters = ("calls", "launches", "memsets", "bytes_loaded")
    _fields_ = [(name, ctypes.c_int64) for name in _settings + _counters]


@functools.cache
def build(kind):
    """Return the path of the emulated "library", or of the program for the "address" or "thread" sanitizer."""
    if shutil.which("g++") is None:
        pytest.skip("the stand-in CUDA runtime needs g++")
    sources = [*sorted(CSRC.iterdir()), *sorted(STANDIN.iterdir()), Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    target = ROOT / "build" / "standin" / f"{kind}-{digest}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            runtime, output = ["runtime.o", "visibility.o"], Path(scratch, "output")
            scheduler = ["-O2", "-fcf-protection=none", "-c", STANDIN / "runtime.cpp", STANDIN / "visibility.cpp"]
            subprocess.run([*_COMPILE, *scheduler], cwd=scratch, check=True)
            selection = [*_AS_ON_A_GPU, *_FLAGS[kind], *runtime, "-x", "c++", CSRC / "select.cu"]
            subprocess.run([*_COMPILE, *selection, "-o", output], cwd=scratch, check=True)
            output.replace(target)
    return target


@contextlib.contextmanager
def emulated_cuda(sms=2):
    """Make `select` and `select_cuda` run the CUDA source on CPU tensors. Yields the stand-in's `Controls`, reset."""
    path = build("library")
    controls = Controls.in_dll(cuda.load_library(path), "standin_controls")
    controls.__init__(*[0] * len(Controls._fields_))
    controls.sms = sms
    with (
        mock.patch.object(cuda, "LIBRARY_PATH", path),
        mock.patch.object(cuda, "current_stream", lambda device: controls.stream),
        mock.patch.object(dispatch, "select_cpu", cuda.select_cuda),
    ):
        yield controls
