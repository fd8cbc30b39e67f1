from unittest import mock

import pytest
import torch

from fusedloss.features.head import chunks, products


@pytest.fixture(autouse=True)
def small_chunks():
    """Chunks of 12 by 12, so that a few hundred elements make several, with ragged edges."""
    with chunks.trying(144):
        yield


@pytest.fixture(params=["widened", "mixed"])
def half_products(request):
    """Both ways to multiply in half precision. torch has the mixed product only on CUDA, so the CPU gets a stand-in."""

    def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
        assert left.dtype == right.dtype and left.element_size() == 2
        assert total.dtype == out.dtype == out_dtype == torch.float32
        return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(products, "sums_halves_in_float32", lambda device: request.param == "mixed"),
    ):
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield
