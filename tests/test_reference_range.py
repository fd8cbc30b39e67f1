"""The reference's means do not depend on the scale of their weights, and are finite wherever their terms are."""

import pytest
import torch

from fusedloss import functional

# A dtype, and the sizes of the residuals and of the weights.
SCALES = [
    (torch.float32, 1e5, 1e30),
    (torch.float32, 1e-8, 1e-30),
    (torch.float32, 1e3, 5e37),
    (torch.float64, 1e10, 1e300),
    (torch.float64, 1e-20, 1e-300),
    (torch.float64, 1e3, 4e307),
    (torch.float64, 1.5e153, 1e300),
    (torch.float64, 1e-140, 1e-300),
]


def weighted_mse(dtype, r, w, part=slice(None), mse=functional.mse_loss, **options):
    """The value and both gradients for `part` of a batch, and the same as worked out by hand."""
    steps = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64)
    y_pred, weights = ((steps * size).to(dtype)[part].requires_grad_() for size in (r, w))
    value = mse(y_pred, torch.zeros(1, dtype=dtype), weights=weights, **options)
    expected = steps.new_tensor(10 * r * r), (steps**2 / 5 * r)[part], ((steps**2 - 10) / 10 * (r * r / w))[part]
    return [value, *torch.autograd.grad(value, (y_pred, weights))], [x.to(dtype) for x in expected]


@pytest.mark.parametrize(("dtype", "r", "w"), SCALES)
def test_the_scale_of_the_weights_does_not_matter(dtype, r, w):
    torch.testing.assert_close(*weighted_mse(dtype, r, w, backend="torch"), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("dtype", "w"), [(torch.float32, 1e33), (torch.float64, 1e305)])
def test_weights_whose_sum_overflows(dtype, w):
    y_pred = torch.ones(1000, 1000, dtype=dtype, requires_grad=True)
    value = functional.l1_loss(y_pred, torch.zeros(1, 1), weights=torch.full_like(y_pred, w), backend="torch")
    value.backward()
    torch.testing.assert_close((value, y_pred.grad * 1e6), (y_pred[0, 0], y_pred))


def test_each_slice_has_its_own_scale():
    y_pred = torch.tensor([[1e-30, 3e-30], [1e30, 3e30]], dtype=torch.float64)
    weights = torch.tensor([[1e-300, 1e-300], [1e300, 1e300]], dtype=torch.float64)
    found = functional.l1_loss(y_pred, y_pred * 0, weights=weights, dim=1, backend="torch")
    assert found.tolist() == pytest.approx([2e-30, 2e30], rel=1e-15, abs=0)


@pytest.mark.parametrize("size", [1.7e308, 3e-308])
@pytest.mark.parametrize(
    "options",
    [{}, {"mask": torch.ones(3)}, {"weights": torch.ones(3)}, {"dim": 1}, {"normalize": 15}],
    ids=lambda options: "".join(options),
)
def test_a_float64_mean_at_the_end_of_the_range(size, options):
    y_pred = torch.full((3, 5), size, dtype=torch.float64, requires_grad=True)
    value = functional.l1_loss(y_pred, torch.zeros(1, 1), backend="torch", **options)
    value.backward(torch.ones_like(value) / value.numel())
    assert value.flatten()[0].item() == pytest.approx(size, rel=1e-14, abs=0)
    assert y_pred.grad.flatten().tolist() == pytest.approx([1 / 15] * 15)
