"""`pytest -p tests.ptx.plugin` runs fusedloss's backend="triton" as compiled code, where it would use the interpreter."""

import os
from typing import Any

import pytest
import torch
import triton

from . import counts, install, settings
from .machine import ERRORS

# tests/conftest.py leaves this alone once it is set.
os.environ.setdefault("TRITON_INTERPRET", "0")

# These look inside the interpreter, or check that CPU tensors are refused without it.
INTERPRETER_ONLY = ("test_traffic.py", "room_for_approximate_hardware", "test_the_triton_backend_never_falls_back")


def connect() -> None:
    """Send fusedloss's CPU tensors down the path of CUDA tensors. `kernels/device.py` runs as it is."""
    from fusedloss.engine import dispatch

    install()
    dispatch.uses_kernels = lambda backend, device: backend == "triton"
    # This is the index of torch.device("cpu").
    torch.cuda.current_device = lambda: None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ptx-error", choices=ERRORS, default=settings.error, help="of the approximate instructions")
    parser.addoption("--ptx-reverse", action="store_true", help="run programs and warps from last to first")


def pytest_configure(config: pytest.Config) -> None:
    settings.error, settings.reverse = config.getoption("ptx_error"), config.getoption("ptx_reverse")
    connect()


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if any(name in item.nodeid for name in INTERPRETER_ONLY):
            item.add_marker(pytest.mark.skip(reason="needs the interpreter"))


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch: pytest.MonkeyPatch) -> None:
    """Fill the partial sums with NaN, so that one that is read but never written shows."""
    allocate = torch.Tensor.new_empty

    def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if type(tensor) is torch.Tensor and tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    summary = f"{counts['launches']} launches of {counts['kernels']} kernels in this process"
    terminalreporter.write_line(f"ptxrun: {summary}, Triton {triton.__version__}, {settings}")
