"""`robust_scale` against NumPy's median, and in a Huber fit against statsmodels."""

import math

import numpy as np
import pytest
import statsmodels.api as sm
import torch

from bench.suite.timing import weigh
from fusedloss.cpu import blocks
from fusedloss.functional import huber_loss, robust_scale

from ..families import INF

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dim", [None, 0, (1, 2), (0, -1), (0, 1, 2)], ids=str)
def test_matches_numpys_median(dim, masked, dtype, backend):
    y_pred, target = torch.randn(17, 3, 8, dtype=dtype, requires_grad=True), torch.randn(8, 1, 17).permute(2, 1, 0)
    mask = torch.rand(17, 3, 8) < 0.7 if masked else None
    found = robust_scale(y_pred, target.to(dtype), mask, dim=dim, backend=backend)
    sizes = (target.to(dtype).double() - y_pred.detach().double()).abs()
    sizes = (sizes.masked_fill(~mask, math.nan) if masked else sizes).cpu().numpy()
    expected = 1.482602 * np.nanmedian(sizes, dim, keepdims=dim is not None)
    assert not found.requires_grad and found.dtype == torch.promote_types(dtype, torch.float32)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.cpu(), expected, rtol=1e-15 if dtype == torch.float64 else 3e-7)


ROWS = [
    ([0, 0, 0, 1, 5], [1, 1, 1, 1, 1], 1.253314 * 6 / 5),
    ([0, 0, -3, math.nan, 7], [1, 1, 1, 0, 0], 1.253314),
    ([0, 0, 0, 0, 9], [1, 1, 1, 1, 0], 1),
    ([1, 2, 3, 4, 5], [0, 0, 0, 0, 0], 1),
    ([1, -2, 4, INF, 0], [1, 1, 1, 1, 0], 1.482602 * 3),
    ([0, 0, 0, 3e38, 3e38], [1, 1, 1, 1, 1], 1.253314 * 1.2e38),
    ([2e38, 2e38, 2e38, 2e38, 0], [1, 1, 1, 1, 0], 1.482602 * 2e38),
    ([1, 1, 1, 1, math.nan], [1, 1, 1, 1, 1], math.nan),
]


def test_fallbacks_and_special_values(backend):
    r, mask, expected = (torch.tensor(column, dtype=torch.float32) for column in zip(*ROWS, strict=True))
    zero = torch.zeros_like(r)
    together = robust_scale(zero, r, mask, dim=1, backend=backend)[:, 0]
    apart = torch.stack([robust_scale(*row, backend=backend) for row in zip(zero, r, mask, strict=True)])
    torch.testing.assert_close((together, apart), (expected, expected), equal_nan=True)
    torch.testing.assert_close(robust_scale(zero[:1], r[:1], dim=1, backend=backend), expected[:1, None])
    assert robust_scale(r[:, :0], r[:, :0], dim=1, backend=backend).tolist() == [[1]] * len(ROWS)


def test_training_reproduces_statsmodels_huber_fit_of_the_stack_loss_data():
    """The data is Brownlee's, as statsmodels ships it."""
    data = sm.datasets.stackloss.load()
    design = sm.add_constant(data.exog.to_numpy())
    expected = sm.RLM(data.endog.to_numpy(), design, M=sm.robust.norms.HuberT()).fit(tol=1e-13, maxiter=200)

    # In orthonormal coordinates, plain gradient descent converges.
    basis, triangle = torch.linalg.qr(torch.tensor(design))
    target, weights = torch.tensor(data.endog.to_numpy()), torch.zeros(4, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.SGD([weights], lr=1.0)
    for _ in range(150):
        optimiser.zero_grad()
        y_pred = basis @ weights
        scale = robust_scale(y_pred, target)
        huber_loss(y_pred, target, 1.345 * scale, reduction="sum").backward()
        optimiser.step()
    np.testing.assert_allclose(torch.linalg.solve(triangle, weights.detach()).cpu(), expected.params, rtol=1e-6)
    assert scale.item() == pytest.approx(expected.scale, rel=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dim", [None, 0])
def test_one_temporary_has_the_inputs_size(dim, compiled, monkeypatch):
    # The engine also has some temporaries of a block's size, whatever the input's.
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**17)
    y_pred, target = torch.randn(2, 2**16, 64, device="cpu")
    mask = target > -1
    torch.compiler.reset()
    scale = torch.compile(robust_scale, backend="aot_eager", fullgraph=True) if compiled else robust_scale
    scale(y_pred, target, mask, dim=dim)
    _, weight = weigh(lambda: scale(y_pred, target, mask, dim=dim), y_pred.device)
    assert y_pred.nbytes <= weight.peak < 1.25 * y_pred.nbytes
