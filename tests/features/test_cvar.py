"""`cvar` and `CVaRLoss` through autograd, against a sort."""

import math

import numpy as np
import pytest
import torch

import fusedloss
from fusedloss import CVaRLoss
from fusedloss.functional import cvar
from fusedloss.testing import assert_matches_reference

from ..families import INF, module
from ..selection.data import by_sorting
from ..selection.emulation import emulated_cuda

pytestmark = pytest.mark.usefixtures("device")

DATA = {
    "random": lambda n: torch.randn(n),
    "ties": lambda n: torch.randn(n).mul(2).round(),
    "mostly zero": lambda n: torch.randn(n) * (torch.rand(n) < 0.02),
    "one ulp apart": lambda n: 1 + torch.randint(4, (n,)) * 2.0**-23,
}


def check_against_sort(losses, backend, mask=None):
    kept = losses if mask is None else losses[mask]
    for tail, k in (("ceil", math.ceil(0.07 * kept.numel() - 1e-9)), ("exact", round(0.07 * kept.numel(), 9))):
        value = cvar(losses.requires_grad_(), 0.07, mask, tail=tail, backend=backend)
        (gradient,) = torch.autograd.grad(value * 1024, losses)
        expected, share = by_sorting(kept, k)
        torch.testing.assert_close(value, expected.to(value.dtype), rtol=1e-6, atol=1e-7)
        rtol = {torch.float16: 1e-3, torch.bfloat16: 8e-3}.get(losses.dtype, 1e-6)
        torch.testing.assert_close(
            (gradient if mask is None else gradient[mask]).double(), share * 1024, rtol=rtol, atol=0
        )
        assert mask is None or (gradient[~mask] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("data", DATA)
def test_matches_a_sort(data, dtype, backend):
    losses = DATA[data](3000).to(dtype)
    check_against_sort(losses, backend)
    check_against_sort(losses.view(50, 60).T, backend)
    check_against_sort(losses.view(50, 60)[:, ::2], backend, torch.rand(50, 30) < 0.5)


@pytest.mark.parametrize("n", [1000, 2**15 + 1, 2**18 + 3])
@pytest.mark.parametrize("data", DATA)
def test_the_cuda_library_through_autograd(data, n):
    with torch.device("cpu"), emulated_cuda() as controls:
        before = controls.launches
        check_against_sort(DATA[data](n), "auto")
        check_against_sort(DATA[data](n), "auto", torch.rand(n) < 0.9)
        assert controls.launches > before


@pytest.mark.parametrize(
    ("losses", "options", "value", "gradient"),
    [
        ([INF, 1, INF], {"k": 1}, INF, [0.5, 0, 0.5]),
        ([INF, -INF, -INF], {"k": 2}, -INF, [0.5, 0.25, 0.25]),
        ([1, -INF, 7], {"k": 2, "mask": [1, 1, 0]}, -INF, [0.5, 0.5, 0]),
        ([0.0, -0.0, -1], {"k": 1}, 0, [0.5, 0.5, 0]),
        ([1, 2, 9], {"k": 99, "mask": [1, 1, 0], "reduction": "sum"}, 3, [1, 1, 0]),
        ([1, -math.nan, 9], {"k": 1, "mask": [1, 1, 0]}, math.nan, [math.nan, math.nan, 0]),
        ([1, math.nan], {"alpha": 0.5, "mask": [0, 0]}, 0, [0, 0]),
        ([1, 3], {"alpha": 1e-40, "tail": "exact"}, 3, [0, 1]),
        ([], {"alpha": 0.5}, 0, []),
        (4, {"alpha": 0.5}, 4, 1),
    ],
    ids=str,
)
def test_edges(losses, options, value, gradient, backend):
    losses = torch.tensor(losses, dtype=torch.float32, requires_grad=True)
    found = cvar(losses, **{k: torch.tensor(x) if k == "mask" else x for k, x in options.items()}, backend=backend)
    found.backward()
    expected = torch.tensor(value, dtype=torch.float32), torch.tensor(gradient, dtype=torch.float32)
    torch.testing.assert_close((found, losses.grad), expected, equal_nan=True)


@pytest.mark.parametrize("tail", ["ceil", "exact"])
@pytest.mark.parametrize("alpha", [np.float32(0.1), torch.tensor(0.1).item(), 1 - np.float32(0.9)], ids=repr)
def test_a_tail_fraction_that_passed_through_float32(alpha, tail, backend):
    losses = torch.arange(10.0, requires_grad=True)
    value = cvar(losses, alpha, tail=tail, backend=backend)
    assert value == 9 and torch.autograd.grad(value, losses)[0].tolist() == [0] * 9 + [1]
    assert CVaRLoss(alpha, "mae", tail=tail, backend=backend)(losses, torch.zeros(10)) == 9


@pytest.mark.parametrize("tail", ["ceil", "exact"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_float64_tail_near_the_largest_number_is_finite(sign, tail, backend):
    losses = torch.tensor([1.0, 1.7, 1.5, 1.3, 1.1, 1.2], dtype=torch.float64).mul(sign * 1e308).requires_grad_()
    value = cvar(losses, 0.5, tail=tail, backend=backend)
    torch.testing.assert_close((value, *torch.autograd.grad(value, losses)), by_sorting(losses, 3), rtol=1e-15, atol=0)


def test_a_float64_sum_overflows_only_if_its_total_does(backend):
    losses = torch.tensor([1.5e308, 1.5e308, -1.6e308], dtype=torch.float64)
    assert cvar(losses, k=3, reduction="sum", backend=backend).item() == pytest.approx(1.4e308, rel=1e-15)
    assert cvar(losses, k=2, reduction="sum", backend=backend) == INF


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("over", ["sample", "element"])
def test_items_with_mask_and_weights(over, small, backend, request):
    if small:
        request.getfixturevalue("small_tiles")
    y_pred, weights = torch.randn(12, 2, 9, requires_grad=True), torch.rand(12, 2).round(decimals=1).requires_grad_()
    mask = torch.rand(12, 2, 9) < 0.7
    mask[3] = False
    target = torch.randn(12, 2, 9).masked_fill(~mask, math.nan)
    terms = weights[..., None] * torch.where(mask, target - y_pred, 0).square()
    items, valid = (
        (terms.sum((1, 2)) / mask.sum((1, 2)).clamp(min=1), mask.any(2).any(1)) if over == "sample" else (terms, mask)
    )
    expected = items[valid].topk(math.ceil(0.3 * valid.sum())).values.mean()
    found = CVaRLoss(0.3, over=over, backend=backend)(y_pred, target, mask, weights)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, [y_pred, weights])) for x in (found, expected)))
    torch.testing.assert_close(
        CVaRLoss(reduction="none", over=over, backend=backend)(y_pred, target, mask, weights), items
    )


@pytest.mark.parametrize("over", ["sample", "element"])
def test_every_family_as_the_base(family, over, engine):
    base = module(family, reduction="sum")
    y_pred, target = torch.randn(2, 20, 30)
    assert_matches_reference(CVaRLoss(0.2, base, over=over, backend=engine), y_pred, target)
    items = CVaRLoss(base_loss=base, reduction="none", over="element", backend=engine)(y_pred, target)
    torch.testing.assert_close(items, base.rho(target - y_pred))


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("MSE", fusedloss.WeightedMSELoss()),
        ("mae", fusedloss.WeightedMAELoss()),
        ("Huber", fusedloss.WeightedHuberLoss(delta=0.3)),
        ("pseudo_huber", fusedloss.PseudoHuberLoss(0.3)),
        ("log_cosh", fusedloss.LogCoshLoss(2.0)),
        ("cauchy", fusedloss.CauchyLoss(0.7)),
        ("tukey", fusedloss.TukeyBiweightLoss(0.7)),
    ],
)
def test_named_bases_take_their_parameter(name, base):
    r = torch.linspace(-2, 2, 9)
    assert torch.equal(CVaRLoss(0.1, name, 0.3, 0.7, 2.0).rho(r), base.rho(r))


def test_half_inputs_are_ranked_before_rounding(backend):
    y_pred = torch.tensor([300.0, 301.0, 1.0], dtype=torch.float16, requires_grad=True)
    value = CVaRLoss(0.3, over="element", backend=backend)(y_pred, torch.zeros_like(y_pred))
    value.backward()
    assert value.item() == 301**2 and y_pred.grad.tolist() == [0, 602, 0]


@pytest.mark.parametrize("over", ["sample", "element"])
def test_an_item_outside_the_tail_has_no_gradient_even_if_its_psi_is_infinite(over, backend):
    y_pred = torch.tensor([[INF], [1.0], [2.0]], requires_grad=True)
    CVaRLoss(0.3, over=over, backend=backend)(y_pred, torch.zeros(3, 1), weights=torch.tensor([-1.0, 1, 1])).backward()
    assert y_pred.grad.tolist() == [[0], [0], [4]]


def test_a_learned_parameter_of_the_base_gets_its_gradient(backend):
    tail = CVaRLoss(0.4, fusedloss.CauchyLoss(torch.nn.Parameter(torch.tensor(1.5))), backend=backend)
    assert len(list(tail.parameters())) == 1
    assert_matches_reference(tail, *torch.randn(2, 10, 7))
