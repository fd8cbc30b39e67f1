"""Second derivatives, forward mode and `torch.func`, against finite differences and plain torch."""

import math

import mpmath as mp
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import fusedloss
from fusedloss import functional

from .families import TEXTBOOK, loss, module, usual

pytestmark = pytest.mark.usefixtures("device")


def variables(*tensors):
    return [torch.as_tensor(x, dtype=torch.float64).requires_grad_() for x in tensors]


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"dim": 1}], ids=str)
@pytest.mark.parametrize("backend", ["torch", "auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_gradcheck(family, options, backend):
    inputs = variables(
        [[0.3, -2.0], [0.9, 4.0]], [[0.1], [-0.2]], [1.5, 0.5], *([[p], [p * 1.2]] for p in usual(family))
    )
    mask = torch.tensor([[1, 1], [1, 0]])

    def function(y_pred, target, weights, *parameters):
        return loss(family, y_pred, target, *parameters, mask=mask, weights=weights, **options, backend=backend)

    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=backend == "triton")
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("alpha", [-5.0, 0.0, 1e-9, 1.0, 1.9, 3.0])
def test_second_derivatives_of_barron_in_every_branch(alpha):
    inputs = variables([0.0, 0.01, 0.9, 1.7, 3.0, 40.0], alpha, 1.1)
    assert gradgradcheck(lambda r, *p: functional.barron_loss(r * 0, r, *p, reduction="none"), inputs)


@pytest.mark.parametrize("r", [0.0, 1.3, -1.3])
def test_curvature_at_0_and_at_the_threshold(family, r, backend):
    with mp.workdps(60):
        nudge, parameters = mp.mpf(10) ** -12, [mp.mpf(p) for p in usual(family)]

        def derivative(x, order):
            return float(mp.diff(lambda x: TEXTBOOK[family][0](x, *parameters), x, order))

        if r == 0 and any(abs(derivative(nudge, n) - derivative(-nudge, n)) > 1e-6 for n in (1, 2)):
            pytest.skip("not twice differentiable at 0")
        # At the threshold the inner piece counts.
        expected = derivative(r * (1 - nudge), 2)
    (target,) = variables([r, math.nan])
    value = loss(family, torch.zeros(2), target, mask=torch.tensor([1, 0]), backend=backend)
    (slope,) = torch.autograd.grad(value, target, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), target, materialize_grads=True)
    assert curvature.tolist() == [pytest.approx(expected, abs=1e-10), 0]


def test_a_zero_weight_keeps_its_mixed_derivative(backend):
    inputs = variables([1.0, 2.0, -3.0], [1.0, 0.0, 2.0])
    assert gradgradcheck(lambda y, w: functional.cauchy_loss(y, torch.zeros(3), weights=w, backend=backend), inputs)


def test_inputs_that_depend_on_each_other(backend):
    (x,) = variables([1.0, 2.0])
    assert gradgradcheck(lambda x: functional.mse_loss(x, x * x, weights=x, backend=backend), [x])
    (slope,) = torch.autograd.grad(functional.mse_loss(x, 3 * x, backend=backend), x, create_graph=True)
    assert slope.tolist() == [4, 8]


def plain_cauchy(y_pred, target):
    return ((target - y_pred) / 1.5).square().log1p()


def plain_adaptive(y_pred, target):
    return (((target - y_pred).square() + 1).sqrt() - 1 + 1.1854952323).mean()


PAIRS = {
    "function": (
        lambda b: lambda y, t: functional.cauchy_loss(y, t, 1.5, backend=b),
        lambda y, t: plain_cauchy(y, t).mean(),
    ),
    "per sample": (lambda b: fusedloss.CauchyLoss(1.5, dim=1, backend=b), lambda y, t: plain_cauchy(y, t).mean(1)),
    "adaptive": (lambda b: fusedloss.AdaptiveRobustLoss(learn_scale=False, backend=b), plain_adaptive),
    "cvar": (
        lambda b: lambda y, t: functional.cvar(plain_cauchy(y, t), k=4, backend=b),
        lambda y, t: plain_cauchy(y, t).flatten().topk(4).values.mean(),
    ),
    "CVaRLoss": (
        lambda b: fusedloss.CVaRLoss(0.5, "cauchy", c=1.5, backend=b),
        lambda y, t: plain_cauchy(y, t).mean(1).topk(2).values.mean(),
    ),
    "nn": (lambda b: fusedloss.nn.MSELoss(), lambda y, t: (y - t).square().mean()),
    "special": (
        lambda b: lambda y, t: fusedloss.special.pseudo_huber(1.0, t - y),
        lambda y, t: ((t - y) ** 2 + 1).sqrt() - 1,
    ),
}


def forward_mode(f, y, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(y, t), t)).tangent


def batched_backward(f, y, t):
    value = f(y.requires_grad_(), t)
    upstream = torch.stack([torch.ones_like(value), torch.full_like(value, 3)])
    return torch.autograd.grad(value, y, upstream, is_grads_batched=True)


def in_inference_mode(f, y, t):
    with torch.inference_mode():
        value = f(y.clone(), t)
    return value, torch.autograd.grad(f(y.requires_grad_(), t).sum(), y)


TRANSFORMS = {
    "grad": lambda f, y, t: func.grad(lambda y: f(y, t).sum())(y),
    "vmap": lambda f, y, t: func.vmap(f, (0, None))(torch.stack([y, 2 * y]), t),
    "vmap of grad": lambda f, y, t: func.vmap(func.grad(lambda y: f(y, t).sum()))(torch.stack([y, 2 * y])),
    "jvp": lambda f, y, t: func.jvp(f, (y, t), (t, y)),
    "hessian": lambda f, y, t: func.hessian(f)(y, t),
    "forward over forward": lambda f, y, t: func.jacfwd(func.jacfwd(f))(y, t),
    "reverse over forward": lambda f, y, t: func.jacrev(func.jacfwd(f))(y, t),
    "third derivative": lambda f, y, t: func.jacrev(func.hessian(f))(y, t),
    "double backward": lambda f, y, t: torch.autograd.functional.hessian(lambda y: f(y, t).sum(), y, vectorize=True),
    "forward AD": forward_mode,
    "batched backward": batched_backward,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_transforms(name, transform, engine):
    build, plain = PAIRS[name]
    y_pred, target = torch.randn(2, 4, 3, dtype=torch.float64)
    found, expected = (TRANSFORMS[transform](f, y_pred.clone(), target) for f in (build(engine), plain))
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-10)


def test_vmap_over_masks_weights_and_parameters(family):
    y_pred, target = torch.randn(2, 5)
    batched = [torch.rand(3, 5) < 0.7, torch.rand(3, 5), *(torch.rand(3) * 0.5 + 0.2 for _ in usual(family))]

    def function(mask, weights, *parameters):
        return loss(family, y_pred, target, *parameters, mask=mask, weights=weights)

    torch.testing.assert_close(func.vmap(function)(*batched), torch.stack(list(map(function, *batched))))


def test_an_infinite_slope_of_a_fixed_parameter_stays_out_of_forward_mode():
    y_pred = torch.tensor([1.0, 2.0])
    _, tangent = func.jvp(lambda y: functional.barron_loss(y, y.new_zeros(2), 2.0), (y_pred,), (torch.ones(2),))
    assert tangent.item() == 1.5


@pytest.mark.parametrize("name", PAIRS)
def test_meta_tensors(name):
    build, plain = PAIRS[name]
    with torch.device("meta"):
        y_pred, target = torch.empty(4, 3, requires_grad=True), torch.empty(4, 3)
        value = build("auto")(y_pred, target)
    value.sum().backward()
    assert value.is_meta and value.shape == plain(y_pred, target).shape and y_pred.grad.shape == (4, 3)


def test_tensor_subclasses_see_the_operations(family):
    class Logged(torch.Tensor):
        pass

    y_pred, target = torch.randn(2, 5)
    value = module(family)(y_pred.as_subclass(Logged), target)
    assert type(value) is Logged
    torch.testing.assert_close(value.as_subclass(torch.Tensor), module(family)(y_pred, target))
