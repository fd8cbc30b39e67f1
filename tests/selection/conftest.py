import pytest

from fusedloss import selection

from .emulation import emulated_cuda


@pytest.fixture
def standin():
    """The stand-in's controls, while `select_cuda` runs on CPU tensors."""
    with emulated_cuda() as controls:
        yield controls


@pytest.fixture
def select(request):
    """The selection named by an indirect parameter: "cuda" (emulated), "cpu" or "torch"."""
    if request.param == "cuda":
        request.getfixturevalue("standin")
    return getattr(selection, f"select_{request.param}")
