"""Which selection runs, and what the user is told when the CUDA library cannot."""

import warnings
from unittest import mock

import pytest
import torch

from fusedloss.selection import cuda, dispatch, library_problem, select

from .data import WORST_5_PERCENT


@pytest.fixture
def gpu_items(monkeypatch):
    """Something that claims to be on a GPU, in a process that has not probed yet. The selections return their names."""
    monkeypatch.setattr(dispatch, "select_cuda", lambda *arguments: "cuda")
    monkeypatch.setattr(dispatch, "select_torch", lambda *arguments: "torch")
    caches = dispatch._library_runs_on, dispatch._warn_once
    for cache in caches:
        cache.cache_clear()
    yield mock.Mock(is_cpu=False, is_cuda=True, get_device=lambda: -1)
    for cache in caches:
        cache.cache_clear()


def select_repeatedly(items):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        routes = {select(items, None, WORST_5_PERCENT) for _ in range(3)}
    return routes, [str(warning.message) for warning in caught]


def test_a_working_library_is_probed_once_and_used(standin, gpu_items):
    assert select_repeatedly(gpu_items) == ({"cuda"}, [])
    assert standin.calls == 1


@pytest.mark.parametrize("contents, problem", [(None, "is not built"), (b"not a library", "does not load")])
def test_without_the_library_torch_selects_after_one_warning(gpu_items, monkeypatch, tmp_path, contents, problem):
    monkeypatch.setattr(cuda, "LIBRARY_PATH", tmp_path / "library.so")
    if contents:
        cuda.LIBRARY_PATH.write_bytes(contents)
    routes, (message,) = select_repeatedly(gpu_items)
    assert routes == {"torch"}
    assert problem in message and "python setup.py build_ext --inplace" in message


def test_with_an_old_driver_torch_selects_after_one_warning(standin, gpu_items):
    standin.failing_call, standin.failure = 1, 35
    routes, (message,) = select_repeatedly(gpu_items)
    assert routes == {"torch"}
    assert "580 or newer" in message


@pytest.mark.parametrize("status, remedy", [(100, "visible"), (209, "CUDAARCHS"), (999, "nvidia-smi")])
def test_every_failed_probe_has_a_remedy(standin, status, remedy):
    standin.failing_call, standin.failure = 1, status
    assert remedy in library_problem()


def test_meta_tensors_get_shapes_and_dtypes():
    value, cut = select(torch.empty(10, dtype=torch.float16, device="meta"), None, WORST_5_PERCENT)
    assert (value.device.type, value.shape, value.dtype) == ("meta", (), torch.float32)
    assert (cut.device.type, cut.shape, cut.dtype) == ("meta", (6,), torch.float64)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_torch_still_has_the_private_stream_getter():
    assert callable(torch._C._cuda_getCurrentRawStream)
