"""In chunks, the value and every gradient are those of the unfused loss."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedloss
from fusedloss.features.head import chunks
from fusedloss.functional import linear_loss

from ..families import module, names, usual
from .calls import assert_same, check, draw, in_chunks, results, unfused

SHAPE = (22, 20)


def learned(*shape):
    return torch.nn.Parameter(torch.rand(shape, dtype=torch.float64) + 0.5)


def test_every_family(family):
    parameters = {
        name: torch.nn.Parameter(torch.tensor(x).double()) for name, x in zip(names(family), usual(family), strict=True)
    }
    check(draw(mask=SHAPE, weights=SHAPE[:1]), module(family, **parameters), upstream=-2.5)
    check(draw(dtype=torch.float32), module(family))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_every_gradient_in_every_dtype(dtype, engine, device):
    call = draw(dtype=dtype, mask=SHAPE, weights=SHAPE)
    call["target"].requires_grad_(), call["weights"].requires_grad_()
    scale = torch.nn.Parameter(torch.rand(1, 20) + 0.5)
    loss = fusedloss.BarronLoss(torch.nn.Parameter(torch.tensor(0.7)), scale, backend=engine)
    found = check(call, loss, upstream=300.0, tolerance=1e-6 if dtype == torch.float64 else None)
    assert not found[4][~call["mask"]].any()


@pytest.mark.parametrize("shape", [(), (1, 20), (22, 1)])
def test_the_adaptive_loss(shape, engine, device):
    check(draw(mask=SHAPE), fusedloss.AdaptiveRobustLoss(0.6, 1.4, shape=shape, backend=engine).double())


def test_a_custom_loss_that_is_not_finite_at_zero(engine, device):
    loss = fusedloss.CustomLoss(lambda r, c: c * r.abs().log(), c=learned(1, 20), backend=engine)
    check(draw(mask=SHAPE, weights=SHAPE), loss, upstream=2.0, tolerance=1e-10)


def test_a_custom_loss_that_needs_the_reference():
    call, loss = draw(mask=SHAPE), fusedloss.CustomLoss(lambda r: torch.lgamma(2 + r * r))
    with pytest.warns(UserWarning, match="lgamma"), in_chunks(False):
        found = results(linear_loss, call, loss)
    assert_same(found, results(unfused, call, loss))
    with pytest.raises(ValueError, match="backend='triton' cannot"):
        linear_loss(**call, loss=fusedloss.CustomLoss(lambda r: torch.lgamma(2 + r * r), backend="triton"))


@pytest.mark.parametrize("loss", [torch.nn.HuberLoss(delta=0.4), fusedloss.nn.MSELoss(reduction="sum")])
def test_torch_s_modules(loss):
    def plain(hidden, weight, bias, target, loss):
        return loss(torch.nn.functional.linear(hidden, weight, bias), target)

    call = draw()
    with in_chunks():
        found = results(linear_loss, call, loss)
    assert_same(found, results(plain, call, loss))


# The shapes of the prediction, and of the others.
SHAPES = {
    "no leading axis": ((900,), {"mask": (900,)}),
    "sequences": ((3, 9, 20), {"mask": (3, 9), "weights": (3,)}),
    "images": ((2, 3, 5, 14), {"mask": (2, 3, 5, 14), "weights": (1, 1, 5)}),
    "one target for all quantiles": (SHAPE, {"target": (22, 1), "mask": (22, 1)}),
    "one target for all rows": (SHAPE, {"target": (1, 20), "weights": (1, 20)}),
    "one target for all steps": ((4, 7, 20), {"target": (4, 1, 20), "weights": (4, 7, 1, 1)}),
    "several targets for a prediction": ((22, 1, 20), {"target": (22, 3, 20), "mask": (22, 3, 20)}),
    "every quantile against every sample": ((22, 1, 20), {"target": (22, 5, 1), "weights": (1, 5)}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_leading_axes_and_broadcasting(name, engine, device):
    shape, others = SHAPES[name]
    call = draw(shape, features=1 if len(shape) == 1 else 3, **others)
    call["bias"].requires_grad_(len(shape) > 1), call["target"].requires_grad_()
    check(call, fusedloss.CauchyLoss(learned(*[1] * (len(shape) - 1), shape[-1]), backend=engine))


@pytest.mark.parametrize("normalize", ["weights", "valid", "numel", 7, 0, "tensor", "learned", "sum"])
def test_denominators(normalize, engine, device):
    call = draw(mask=SHAPE, weights=(22,))
    call["weights"].requires_grad_()
    if normalize in ("tensor", "learned"):
        call["normalize"] = torch.tensor(3.5, dtype=torch.float64, requires_grad=normalize == "learned")
    options = {} if "normalize" in call else {"reduction": "sum"} if normalize == "sum" else {"normalize": normalize}
    check(call, fusedloss.PseudoHuberLoss(**options, backend=engine), upstream=0.3)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e-37), (torch.float32, 1e37), (torch.float64, 1e307)])
def test_a_weighted_mean_ignores_the_scale_of_its_weights(dtype, size, engine, device):
    call, loss = draw(dtype=dtype, weights=SHAPE), fusedloss.CauchyLoss(backend=engine)
    assert_same(check(call | {"weights": call["weights"] * size}, loss), results(unfused, call, loss))


def test_strides(engine, device):
    call = draw((3, 9, 20), mask=(3, 9, 20))
    for name, x in call.items():
        rolled = x.detach().movedim(0, -1).contiguous().movedim(-1, 0)
        call[name] = torch.stack([rolled, rolled], -1)[..., 0] if name == "bias" else rolled
        call[name].requires_grad_(x.requires_grad)
    check(call, fusedloss.WeightedHuberLoss(backend=engine))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.bfloat16])
def test_a_target_of_another_dtype(dtype):
    call = draw(dtype=torch.float32)
    call["target"] = call["target"].to(dtype).requires_grad_(dtype.is_floating_point)
    check(call, fusedloss.CauchyLoss(), tolerance=1e-5 if dtype == torch.float64 else None)


@pytest.mark.parametrize("wanted", ["hidden", "weight", "bias", "target", "weights"])
def test_one_gradient_alone(wanted):
    call = draw(weights=SHAPE)
    check({name: x.detach().requires_grad_(name == wanted) for name, x in call.items()}, fusedloss.CauchyLoss())


def test_tied_weights():
    embedding, tokens, target = torch.nn.Embedding(20, 3).double(), torch.randint(20, (22,)), torch.randn(SHAPE)
    found, expected = (
        torch.autograd.grad(
            f(embedding(tokens), embedding.weight, None, target, fusedloss.CauchyLoss()), embedding.weight
        )
        for f in (linear_loss, unfused)
    )
    assert_same(found, expected)


def test_one_tensor_as_both_factors():
    call = draw((22, 22))
    check(call | {"weight": call["hidden"], "bias": None}, fusedloss.CauchyLoss())


@pytest.mark.parametrize("upstream", [0.0, -1.0, 1e-30, 1e30])
def test_any_upstream_gradient(upstream):
    check(draw(dtype=torch.float32, mask=SHAPE), fusedloss.WeightedHuberLoss(), upstream)


@pytest.mark.parametrize("upstream", [math.inf, math.nan])
def test_what_is_dropped_keeps_no_gradient_under_an_upstream_that_is_not_finite(upstream):
    call = draw(mask=SHAPE)
    call["mask"][5], call["mask"][:, 17] = False, False
    call["target"].requires_grad_()
    found, expected = (results(f, call, fusedloss.CauchyLoss(), upstream) for f in (linear_loss, unfused))
    for a, b in zip(found[1:], expected[1:], strict=True):
        assert (a == 0).any() and torch.equal(a == 0, b == 0) and torch.equal(a.isfinite(), b.isfinite())


def test_the_root_of_an_empty_mean_has_no_gradient(engine, device):
    call = draw() | {"mask": torch.zeros(22, dtype=torch.bool)}
    found = results(lambda **call: linear_loss(**call).sqrt(), call, fusedloss.WeightedMSELoss(backend=engine))
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_unmasked_nan_spoils_only_its_own_row_and_column(dtype, half_products):
    call = draw(dtype=dtype)
    call["target"][4, 13] = math.nan
    value, hidden, weight, _ = check(call, fusedloss.CauchyLoss(), upstream=100.0)
    assert value.isnan() and hidden.isnan().sum() == weight.isnan().sum() == 3


def test_the_bits_repeat_and_the_inputs_stay(engine, device):
    call, loss = draw(dtype=torch.float32, weights=SHAPE), fusedloss.CauchyLoss(backend=engine)
    before = {name: x.clone() for name, x in call.items()}
    first, _, again = (results(linear_loss, call, loss, upstream) for upstream in (3.0, 5.0, 3.0))
    assert all(map(torch.equal, first, again)) and all(map(torch.equal, call.values(), before.values()))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_calls(data):
    shape = (*data.draw(st.sampled_from([(37,), (5, 8), (2, 1, 19), (40, 1)])), data.draw(st.integers(9, 40)))

    def extent():
        return tuple(size if data.draw(st.booleans()) else 1 for size in shape)

    torch.manual_seed(0)
    optional = {name: extent() for name in ("mask", "weights") if data.draw(st.booleans())}
    call = draw(shape, target=extent(), **optional)
    for name in sorted(call.keys() - {"mask", "hidden"}):
        call[name].requires_grad_(data.draw(st.booleans()))
    normalize = data.draw(st.sampled_from(["weights", "valid", "numel"]))
    loss = fusedloss.BarronLoss(learned(*extent()), learned(*extent()), normalize=normalize)
    with chunks.trying(data.draw(st.integers(30, 200))), in_chunks():
        found = results(linear_loss, call, loss)
    # The gradient of a mean's only weight is 0 but for rounding.
    torch.testing.assert_close(found, results(unfused, call, loss), rtol=1e-10, atol=1e-12)
