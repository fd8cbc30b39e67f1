"""Masks, weights, denominators and `dim`, against the lines of plain torch that define them."""

import math

import pytest
import torch

import fusedloss

from .families import INF, loss, usual

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dim", [None, 0, (1, 2), (0, -1)])
@pytest.mark.parametrize("normalize", ["weights", "valid", "numel", 2.5, "tensor", "sum"])
def test_reductions(normalize, dim, backend):
    y_pred, target = (torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    mask = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 1], [0, 0, 1]])
    weights = (torch.rand(1, 3, 5, dtype=torch.float64) - 0.1).requires_grad_()
    given = torch.tensor(7.0, dtype=torch.float64, requires_grad=True)
    m = mask[:, :, None].expand(4, 3, 5)
    denominators = {"weights": (m * weights).sum(dim), "valid": m.sum(dim), "numel": torch.ones_like(m).sum(dim)}
    denominator = (denominators | {"tensor": given, "sum": 1}).get(normalize, normalize)
    expected = (m * weights * (target - y_pred) ** 2).sum(dim) / denominator

    options = (
        {"reduction": "sum"} if normalize == "sum" else {"normalize": given if normalize == "tensor" else normalize}
    )
    found = loss("mse", y_pred, target, mask=mask, weights=weights, dim=dim, **options, backend=backend)
    variables, upstream = [y_pred, target, weights] + [given] * (normalize == "tensor"), torch.randn_like(expected)
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, variables, upstream) for x in (found, expected)), rtol=1e-12, atol=1e-14
    )


@pytest.mark.parametrize("dropped_by", ["mask", "weights"])
def test_dropped_elements_add_nothing_whatever_they_hold(family, dropped_by, backend):
    def run(y_pred, target, fill, **options):
        variables = [y_pred, target, *(torch.tensor([p, p, *fill]) for p in usual(family))]
        value = loss(family, *(x.requires_grad_() for x in variables), **options, backend=backend)
        return value, torch.stack(torch.autograd.grad(value, variables))

    y_pred, target = torch.tensor([1.0, -0.5, math.nan, INF, 0, 2]), torch.tensor([0.2, 1.0, 0, INF, -INF, 1])
    fill = [1.0, 1.0, 1.0, math.nan]
    value, gradients = run(y_pred, target, fill, **{dropped_by: torch.tensor([1.0, 1, 0, 0, 0, 0])})
    expected = run(y_pred.detach()[:2], target.detach()[:2], [])
    torch.testing.assert_close((value, gradients[:, :2]), expected)
    assert (gradients[:, 2:] == 0).all()


def test_an_infinite_upstream_gradient_leaves_dropped_elements_at_0(backend):
    y_pred = torch.ones(3, requires_grad=True)
    options = {"mask": torch.tensor([1, 0, 1]), "weights": torch.tensor([1.0, 1, 0])}
    loss("mse", y_pred, torch.zeros(3), **options, backend=backend).backward(torch.tensor(INF))
    assert y_pred.grad.tolist() == [INF, 0, 0]


@pytest.mark.parametrize("learns_weights", [False, True])
def test_an_infinite_upstream_gradient_leaves_a_dropped_row_s_sums_at_0(learns_weights, backend):
    y_pred, c = torch.zeros(3, 1, requires_grad=True), torch.ones(3, 1, requires_grad=True)
    options = {"mask": torch.tensor([1, 0, 1]), "weights": torch.tensor([1.0, 1, 0], requires_grad=learns_weights)}
    loss("cauchy", y_pred, torch.ones(3, 4), c, **options, backend=backend).backward(torch.tensor(INF))
    assert y_pred.grad.flatten().tolist() == c.grad.flatten().tolist() == [-INF, 0, 0]


@pytest.mark.parametrize(("reduction", "expected"), [("sum", [4, 9, 0, 0, 0]), ("mean", [0, 2.5, 0, 0, 0])])
def test_the_gradient_of_a_zero_weight(reduction, expected, backend):
    weights = torch.tensor([2.0, 0, 0, 0, 1], requires_grad=True)
    y_pred, mask = torch.tensor([2.0, 3, INF, math.nan, 5]), torch.tensor([1, 1, 1, 1, 0])
    loss("mse", y_pred, torch.zeros(5), mask=mask, weights=weights, reduction=reduction, backend=backend).backward()
    assert weights.grad.tolist() == expected


@pytest.mark.parametrize(
    "options",
    [{"mask": [0, 0]}, {"weights": [0.0, 0.0]}, {"weights": [1.0, -1.0]}, {"normalize": 0}, {"normalize": "tensor"}],
    ids=str,
)
@pytest.mark.parametrize("dim", [None, 0])
def test_a_denominator_of_0_gives_0_with_zero_gradients(options, dim, backend):
    options = {name: x if x == 0 else torch.tensor(0 if x == "tensor" else x) for name, x in options.items()}
    y_pred, delta = torch.tensor([[math.nan, 2], [3, 4]], requires_grad=True), torch.tensor(1.0, requires_grad=True)
    value = loss("huber", y_pred, torch.zeros(2, 2), delta, **options, dim=dim, backend=backend)
    value.sum().backward()
    assert (value == 0).all() and (y_pred.grad == 0).all() and delta.grad == 0


def test_a_kept_nan_spoils_only_its_own_gradient(family, backend):
    y_pred = torch.tensor([math.nan, 0.5], requires_grad=True)
    value = loss(family, y_pred, torch.zeros(2), backend=backend)
    value.backward()
    assert value.isnan() and y_pred.grad.isnan().tolist() == [True, False]


@pytest.mark.parametrize("bad", [-1.0, math.nan, -INF])
def test_a_bad_entry_in_a_tensor_parameter_gives_nan_there(family, bad, backend):
    if not usual(family):
        return pytest.skip("no parameters")
    *others, last = usual(family)
    y_pred, parameter = torch.ones(2, requires_grad=True), torch.tensor([last, bad], requires_grad=True)
    value = loss(family, y_pred, torch.zeros(2), *others, parameter, reduction="none", backend=backend)
    value.sum().backward()
    assert [x.isnan().tolist() for x in (value, y_pred.grad, parameter.grad)] == [[False, True]] * 3
    assert loss(family, y_pred, torch.zeros(2), *others, torch.tensor(bad), backend=backend).isnan()


def test_a_bool_mask_whose_bytes_are_not_1(backend):
    mask = torch.tensor([255, 0, 2, 1], dtype=torch.uint8).view(torch.bool)
    assert loss("l1", torch.zeros(4), torch.tensor([1.0, 9, 3, 5]), mask=mask, backend=backend) == 3


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("size", [1e-35, 2.0**-130])
def test_tiny_weights_under_a_large_upstream_gradient(size, dim, backend):
    y_pred, weights = torch.zeros(2, 2, requires_grad=True), torch.full((2, 2), size)
    value = loss("mse", y_pred, torch.ones(2, 2), weights=weights, dim=dim, backend=backend)
    (value.mean() * 65536).backward()
    torch.testing.assert_close(y_pred.grad, torch.full((2, 2), -32768.0))


def test_a_learned_denominator_of_0(backend):
    y_pred, count = torch.tensor([math.nan, 1], requires_grad=True), torch.tensor(0.0, requires_grad=True)
    value = loss("mse", y_pred, torch.zeros(2), normalize=count, backend=backend)
    value.backward()
    assert (value.item(), y_pred.grad.tolist(), count.grad.item()) == (0, [0, 0], 0)


@pytest.mark.parametrize("width", [64, 300])
@pytest.mark.parametrize("options", [{}, {"weights": torch.tensor(3.0)}], ids=["plain", "weighted"])
def test_equal_terms_have_that_mean_whatever_their_count(width, options, backend):
    mask = torch.arange(width) <= torch.arange(width)[:, None]
    options = {name: x.to(mask.device) for name, x in options.items()}
    found = loss("l1", torch.zeros(1, 1), torch.ones(width, width), mask=mask, dim=1, **options, backend=backend)
    assert found.tolist() == [1] * width
    assert loss("l1", torch.zeros(2, 41), torch.ones(2, 41), dim=1, backend=backend).tolist() == [1, 1]


def test_a_sample_without_loss_breaks_no_tie_among_the_others(backend):
    # All the other samples have the same mean, which their terms' shares would add up to in different ways.
    target = torch.randint(50, (20, 5), dtype=torch.float64)
    target[:, -1] = 301 - target[:, :-1].sum(1)
    target[0] = 0
    weights = torch.ones_like(target, requires_grad=True)
    fusedloss.CVaRLoss(0.05, "mae", backend=backend)(0 * target, target, weights=weights).backward()
    torch.testing.assert_close(weights.grad, target / 5 / 19)


def test_samples_with_equal_means_tie_whatever_their_lengths(backend):
    y_pred, mask = torch.zeros(2, 64, requires_grad=True), torch.arange(64) < torch.tensor([[40], [41]])
    fusedloss.CVaRLoss(0.5, "mae", backend=backend)(y_pred, torch.ones(2, 64), mask).backward()
    torch.testing.assert_close(y_pred.grad.sum(1), torch.tensor([-0.5, -0.5]))
