"""Without a GPU the kernels run in Triton's interpreter, or as compiled code under `-p tests.ptx.plugin`."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest
from fusedloss.kernels.device import INTERPRETED

from fusedloss.catalog import FAMILIES
from fusedloss.features import direct
from fusedloss.fused import shelf

from . import interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# What a marked test needs, and whether this run has it.
NEEDS = {
    "gpu": ("a GPU", DEVICE == "cuda"),
    "compiled": ("compiled kernels: a GPU, or -p tests.ptx.plugin", not INTERPRETED),
    "executor": ("-p tests.ptx.plugin", DEVICE == "cpu" and not INTERPRETED),
    "interpreted": ("Triton's interpreter", INTERPRETED),
}


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=300, help="examples for tests/test_random_calls.py")
    parser.addoption("--draw-seed", type=int, default=0, help="seed for tests/test_random_calls.py")


def pytest_configure(config):
    # A bare `pytest` is the quick run. Naming a path or giving -m includes the slow tests, so `pytest tests` runs all.
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS and not config.option.markexpr:
        config.option.markexpr = "not slow"
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
    for marker, (what, _) in NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: needs {what}")
    if INTERPRETED:
        interpreter.speed_up()


def pytest_collection_modifyitems(items):
    """The slow tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_runtest_setup(item):
    for marker, (what, present) in NEEDS.items():
        if item.get_closest_marker(marker) and not present:
            pytest.skip(f"needs {what}")


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fill the engines' fresh outputs with NaN, so that an element they fail to write shows."""
    allocate = torch.empty_strided

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if type(tensor) is torch.Tensor and tensor.is_floating_point() else tensor

    torch.manual_seed(0)
    monkeypatch.setattr(torch, "empty_strided", poisoned)


@pytest.fixture(autouse=True)
def empty_shelves():
    """A forward that an earlier test never differentiated would cost this one an early gradient."""
    for used in shelf._shelves.values():
        used.__init__()


@pytest.fixture(params=["torch", "auto", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["auto", "triton"])
def engine(request, monkeypatch):
    """The backends that fuse: the CPU engine, even for calls that torch's operator would take, and the kernels."""
    monkeypatch.setattr(direct, "MOST_BYTES", -1)
    return request.param


@pytest.fixture
def device(request):
    """Where tensors are made: on the GPU if there is one, except that "auto" stands for the CPU engine."""
    chosen = getattr(getattr(request.node, "callspec", None), "params", {})
    on_cpu = DEVICE == "cpu" or "auto" in (chosen.get("backend"), chosen.get("engine"))
    if on_cpu:
        yield torch.device("cpu")
    else:
        with torch.device(DEVICE):
            yield torch.device(DEVICE)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def small_tiles():
    with interpreter.small_tiles():
        yield
