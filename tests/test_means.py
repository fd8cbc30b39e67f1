"""A mean is right whenever it is in range, even where the sums behind it are not."""

import pytest
import torch

from .families import loss

pytestmark = pytest.mark.usefixtures("device")

SINGLE, DOUBLE = torch.float32, torch.float64


def outcome(r, weights, backend, **options):
    """The weighted MSE: under `no_grad`, then with gradients, and those of y_pred and of the weights."""
    y_pred, weights = torch.zeros_like(r, requires_grad=True), weights.clone().requires_grad_()
    with torch.no_grad():
        alone = loss("mse", y_pred, r, weights=weights, **options, backend=backend)
    value = loss("mse", y_pred, r, weights=weights, **options, backend=backend)
    slope, pull = torch.autograd.grad(value.sum(), [y_pred, weights])
    return alone, value.detach(), slope, pull


@pytest.mark.parametrize("layout", ["mean", "rows", "row weights"])
@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [
        (SINGLE, 1e5, 1e30),
        (SINGLE, 1e-8, 1e-30),
        (SINGLE, 1e10, 1e38),
        (SINGLE, 1e-17, 1e-36),
        (SINGLE, 1e18, 1e3),
        (DOUBLE, 1e5, 1e300),
        (DOUBLE, 1e-12, 1e-300),
        (DOUBLE, 1e100, 5e307),
    ],
    ids=str,
)
def test_a_weighted_mean_does_not_depend_on_the_weights_scale(dtype, size, scale, layout, backend, small_tiles):
    r, weights = torch.rand(2, 3, 150, dtype=dtype) + 0.5
    r, weights = r * size, weights[:, :1] if layout == "row weights" else weights
    options = {"mask": torch.rand(3, 150) < 0.8, "dim": 1 if layout == "rows" else None}
    *found, pull = outcome(r, weights * scale, backend, **options)
    *expected, expected_pull = outcome(r.double(), weights.double(), "torch", **options)
    tolerance = 1e-5 if dtype == SINGLE else 1e-12
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, check_dtype=False)
    # Each of these is a difference from the mean.
    torch.testing.assert_close(pull.double() * scale, expected_pull, rtol=0, atol=tolerance * size**2)


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_each_slice_may_have_its_own_scale(dtype, backend):
    info = torch.finfo(dtype)
    weights = torch.tensor([info.tiny * 1e3, 0, 1, info.max / 2], dtype=dtype)
    r = torch.tensor([1e-9, 1, 1, 1e9], dtype=dtype)[:, None].expand(4, 5)
    alone, value, slope, _ = outcome(r, weights, backend, dim=1)
    expected = r[:, 0] ** 2 * (weights > 0)
    torch.testing.assert_close(
        [alone, value, slope], [expected, expected, r * -0.4 * (weights > 0)[:, None]], rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("layout", ["mean", "rows", "row weights"])
@pytest.mark.parametrize("scale", [1e-300, 1e-50, 1.0, 1e40, 1e300])
def test_float64_weights_keep_their_range_beside_float32_inputs(scale, layout, backend, small_tiles):
    r, weights = torch.rand(3, 150) + 0.5, torch.rand(3, 1 if layout == "row weights" else 150, dtype=DOUBLE)
    options = {"mask": torch.rand(3, 150) < 0.8, "dim": 1 if layout == "rows" else None}
    *found, pull = outcome(r, weights * scale, backend, **options)
    *expected, expected_pull = outcome(r.double(), weights, "torch", **options)
    torch.testing.assert_close(found, [x.float() for x in expected], rtol=1e-5, atol=0)
    torch.testing.assert_close(pull * scale, expected_pull, rtol=0, atol=1e-7)


def test_many_large_weights(backend):
    y_pred = torch.zeros(10, 1, requires_grad=True)
    value = loss("mse", y_pred, torch.ones(1, 10**4), weights=torch.full((10,), 1e35), backend=backend)
    value.backward()
    torch.testing.assert_close((value, y_pred.grad), (torch.ones(()), torch.full((10, 1), -0.2)))


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize(
    "options", [{}, {"mask": True}, {"weights": 7.0}, {"weights": 7.0, "normalize": 4200}], ids=str
)
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_a_mean_of_the_largest_values(dtype, options, dim, backend, small_tiles):
    largest = torch.finfo(dtype).max * 0.9
    options = {name: x if name == "normalize" else torch.full((2, 300), x) for name, x in options.items()}
    found = loss(
        "l1", torch.zeros(1, 1), torch.full((2, 300), largest, dtype=dtype), dim=dim, **options, backend=backend
    )
    expected = largest / (2 if "normalize" in options and dim else 1)
    torch.testing.assert_close(found, torch.full_like(found, expected), rtol=1e-5 if dtype == SINGLE else 1e-13, atol=0)
