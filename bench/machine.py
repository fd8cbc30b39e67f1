"""What a result was measured on."""

import importlib.metadata
import platform

import torch
from pytest_benchmark.plugin import get_cpu_info

import fusedloss

REHEARSAL = "Rehearsal on a CPU at tiny sizes. This is not a GPU result, and its times mean nothing"


def device_for(kind: str) -> torch.device:
    """`kind` is "gpu", "cpu" or "rehearsal"."""
    return torch.device("cuda", torch.cuda.current_device()) if kind == "gpu" else torch.device("cpu")


def name(kind: str) -> str:
    """The kind of GPU, or what stands in for one in a rehearsal."""
    return torch.cuda.get_device_name() if kind == "gpu" else REHEARSAL


def versions(kind: str) -> str:
    found = {"fusedloss": fusedloss.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    found["SciPy"] = importlib.metadata.version("scipy")
    if kind == "gpu":
        found |= {"Triton": importlib.import_module("triton").__version__, "CUDA": str(torch.version.cuda)}
    return ", ".join(f"{package} {version}" for package, version in found.items())


def describe(kind: str) -> dict[str, str]:
    host = f"{get_cpu_info().get('brand_raw', platform.machine())}, threads: {torch.get_num_threads()}"
    return {"hardware": host if kind == "cpu" else f"{name(kind)} (host: {host})", "versions": versions(kind)}
