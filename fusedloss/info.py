"""`python -m fusedloss info`: versions, device, and the path that each feature takes here."""

import importlib.util
import platform

import torch

from . import __version__, selection


def _triton_version() -> str | None:
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None


def report() -> str:
    triton, cuda = _triton_version(), torch.cuda.is_available()
    library = selection.library_problem()
    if not cuda:
        kernels = "unavailable: torch sees no GPU"
        kernels += "" if triton is None else " (TRITON_INTERPRET=1 runs them on CPU tensors with backend='triton')"
    elif triton is None:
        kernels = "unavailable: Triton is not installed, so only backend='torch' works on CUDA tensors"
    else:
        kernels = "the fused Triton kernels, because there is a GPU and Triton"
    lines = {
        "fusedloss": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'not built in'})",
        "triton": triton or "not installed",
        "device": torch.cuda.get_device_name() if cuda else f"CPU, {torch.get_num_threads()} threads",
        "losses on CPU": "the torch formulas in cache-sized blocks, which need neither Triton nor a compiler",
        "losses on CUDA": kernels,
        "CVaR on CPU": "a sampled bracket in torch",
        "CVaR on CUDA": "the CUDA selection library" if library is None else f"a sort in torch, because {library}",
        "other devices": "the torch reference, as there are no kernels for them",
        "compile, export, torch.func": "the torch reference, which those can trace",
    }
    return "\n".join(f"{name:<29}{value}" for name, value in lines.items())
