"""Half precision and autocast."""

import pytest
import torch

import fusedloss
from fusedloss.features.head import chunks
from fusedloss.functional import linear_loss

from .calls import Products, assert_same, check, draw, in_chunks, results, unfused

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def exact(call, loss, dtype, upstream=1.0):
    """The results in float64, from the prediction and the factors as `dtype` rounds them."""

    def rounded(x):
        return x + (x.to(dtype).double() - x).detach()

    def function(hidden, weight, bias, target, loss, **others):
        linear = torch.nn.functional.linear
        y_pred = linear(rounded(hidden), rounded(weight), rounded(bias))
        seen = linear(hidden.to(dtype), weight.to(dtype), bias.to(dtype))
        return loss(y_pred + (seen - y_pred).detach(), target, **others)

    wide = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in call.items()}
    return results(function, wide, loss, upstream)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@HALVES
def test_both_kinds_of_product(dtype, half_products, engine, device):
    check(draw(dtype=dtype, mask=(22, 20)), fusedloss.CauchyLoss(backend=engine), upstream=100.0)


@HALVES
def test_the_weight_s_gradient_is_as_accurate_with_a_thousand_chunks_as_with_one(dtype, half_products):
    call, loss = draw((16_000, 16), dtype), fusedloss.WeightedHuberLoss()
    expected = exact(call, loss, dtype, 1024.0)[2]
    with chunks.trying(256), Products() as products:
        many = results(linear_loss, call, loss, 1024.0)[2]
    with chunks.trying(16_000 * 16):
        one = results(linear_loss, call, loss, 1024.0)[2]
    assert products.count == 3 * 1000
    # The rounding of the result itself is most of either error.
    assert error(many, expected) <= error(one, expected) or torch.equal(many, expected.to(dtype))
    assert error(many, expected) < torch.finfo(dtype).eps / 2


@HALVES
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("narrow_hidden", [True, False])
def test_autocast(dtype, has_bias, narrow_hidden, half_products):
    """The target is the prediction as autocast rounds it, so a product that escaped would leave a residual."""
    call, loss = draw(dtype=torch.float32), fusedloss.CauchyLoss()
    call["bias"] = call["bias"] if has_bias else None
    call["hidden"] = call["hidden"].detach().to(dtype if narrow_hidden else torch.float32).requires_grad_()
    with torch.autocast("cpu", dtype):
        check(call, loss, upstream=100.0, tolerance=2 * torch.finfo(dtype).eps)
        call["target"] = torch.nn.functional.linear(call["hidden"], call["weight"], call["bias"]).detach()
        assert linear_loss(**call, loss=loss) == 0


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        check(draw(), fusedloss.CauchyLoss())


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("in_forward", [False, True])
def test_backward_follows_forward_s_autocast_and_not_its_own(in_forward, create_graph):
    call, loss = draw(dtype=torch.float32), fusedloss.CauchyLoss()
    with torch.autocast("cpu", torch.bfloat16, in_forward):
        value = linear_loss(**call, loss=loss)
    (first,) = torch.autograd.grad(value, call["weight"], retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16, not in_forward):
        (again,) = torch.autograd.grad(value, call["weight"], create_graph=create_graph)
    assert_same([again], [first], 1e-2 if create_graph and in_forward else None)


@pytest.mark.parametrize(("denominator", "upstream"), [(2.0**32, 2.0**28), (2.0**-20, 2.0**-24)])
def test_float16_gradients_stay_in_range_until_the_loss_scale_arrives(denominator, upstream, half_products):
    call, loss = draw(dtype=torch.float16), fusedloss.WeightedMSELoss(normalize=denominator)
    for found, expected in zip(check(call, loss, upstream), exact(call, loss, torch.float16, upstream), strict=True):
        assert error(found, expected) < 1e-3


def test_grad_scaler(half_products):
    """From a scale that overflows. The scaler must back off, and then train as it does the plain code."""

    def train(function):
        torch.manual_seed(0)
        body, head = torch.nn.Linear(4, 3), torch.nn.Linear(3, 20)
        x, target = torch.randn(30, 4), 3 + torch.randn(30, 20)
        parameters = [*body.parameters(), *head.parameters()]
        optimizer, scaler = (
            torch.optim.SGD(parameters, 0.1),
            torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2**-16),
        )
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16), in_chunks(function is linear_loss):
                value = function(body(x), head.weight, head.bias, target, fusedloss.WeightedHuberLoss())
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**14
        return parameters

    assert_same(train(linear_loss), train(unfused), 1e-3)
