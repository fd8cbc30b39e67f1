"""`python -m fusedloss info`: versions, device, and the path that each feature takes here."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from pathlib import Path

import torch

from . import __version__, selection
from .kernels import tuning


def _c_compiler() -> tuple[str, str | None]:
    """The C compiler that Triton would build its launchers with, and what stops it, if anything does."""
    # This is the search in triton/runtime/build.py, which runs `CC` as one word and falls back to nothing else.
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")
    if compiler is None and named is not None:
        return "", f"CC is {named!r}, which is not a program; correct it or unset it"
    if compiler is None:
        return "", "neither gcc nor clang is on PATH; install one, or name a compiler in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return compiler, "Python.h is missing; install Python's headers (python3-dev on Debian)"
    return compiler, None


def report() -> str:
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None
    cuda, library = torch.cuda.is_available(), selection.library_problem()
    compiler, compiler_problem = _c_compiler()
    if not cuda:
        kernels = "unavailable: torch sees no GPU"
        kernels += "" if triton is None else " (TRITON_INTERPRET=1 runs them on CPU tensors with backend='triton')"
    elif triton is None:
        kernels = "unavailable: Triton is not installed, so only backend='torch' works on CUDA tensors"
    elif compiler_problem:
        kernels = "unavailable: Triton cannot build its launchers, so only backend='torch' works on CUDA tensors"
    else:
        tuned = "tuned for" if tuning.tuned_for(torch.device("cuda")) else "not tuned for"
        kernels = f"the fused Triton kernels, {tuned} this kind of GPU"
    lines = {
        "fusedloss": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'not built in'})",
        "triton": triton or "not installed",
        "C compiler": f"Triton needs one at run time on a GPU: {compiler_problem or f'found {compiler}'}",
        "device": torch.cuda.get_device_name() if cuda else f"CPU, {torch.get_num_threads()} threads",
        "losses on CPU": "the torch formulas in cache-sized blocks, which need neither Triton nor a compiler",
        "losses on CUDA": kernels,
        "CVaR on CPU": "a sampled bracket in torch",
        "CVaR on CUDA": "the CUDA selection library" if library is None else f"a sort in torch, because {library}",
        "other devices": "the torch reference, as there are no kernels for them",
        "torch.compile": "the torch reference, or the kernels with backend='triton'",
        "export, torch.func": "the torch reference, which those can trace",
    }
    return "\n".join(f"{name:<20}{value}" for name, value in lines.items())
