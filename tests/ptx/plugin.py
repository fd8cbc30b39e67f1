"""`pytest -p tests.ptx.plugin` runs backend="triton" as compiled sm_90 code, where it would use the interpreter."""

import os

import pytest
import torch

# Triton reads this as it is imported. tests/conftest.py leaves it alone once it is set.
os.environ["TRITON_INTERPRET"] = "0"

import triton

from fusedloss import dispatch

from . import install, settings
from .machine import ERRORS


def pytest_addoption(parser):
    parser.addoption("--ptx-error", choices=ERRORS, default=settings.error, help="of the approximate instructions")
    parser.addoption("--ptx-reverse", action="store_true", help="run programs and warps from last to first")


def pytest_configure(config):
    """Send CPU tensors down the path of CUDA tensors. `kernels/device.py` runs as it is."""
    settings.error, settings.reverse = config.getoption("ptx_error"), config.getoption("ptx_reverse")
    install()
    dispatch.uses_kernels = lambda backend, device: backend == "triton"
    # This is the index of torch.device("cpu").
    torch.cuda.current_device = lambda: None


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Fill the partial sums with NaN, so that one that is read but never written shows."""
    allocate = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if type(tensor) is torch.Tensor and tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def pytest_report_header():
    return f"Triton {triton.__version__}, compiled for sm_90 and executed on the CPU with {settings}"
