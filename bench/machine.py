"""What a result was measured on."""

import importlib.metadata
import platform

import torch
from pytest_benchmark.plugin import get_cpu_info

import fusedloss

REHEARSAL = "Rehearsal on a CPU at tiny sizes. This is not a GPU result, and its times mean nothing."


def device_for(kind: str) -> torch.device:
    """`kind` is "gpu", "cpu" or "rehearsal"."""
    return torch.device("cuda", torch.cuda.current_device()) if kind == "gpu" else torch.device("cpu")


def describe(kind: str) -> dict[str, str]:
    hardware = f"{get_cpu_info().get('brand_raw', platform.machine())}, threads: {torch.get_num_threads()}"
    versions = {"fusedloss": fusedloss.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    versions["SciPy"] = importlib.metadata.version("scipy")
    if kind == "gpu":
        hardware = f"{torch.cuda.get_device_name()} (host: {hardware})"
        versions |= {"Triton": importlib.import_module("triton").__version__, "CUDA": str(torch.version.cuda)}
    return {
        "hardware": f"{REHEARSAL} {hardware}" if kind == "rehearsal" else hardware,
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
