"""What may be given as ρ: the ways in which users spell one, those that fall back, and those that are refused."""

import functools
import math
import random
import warnings
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedloss
from fusedloss import CustomLoss

from .formulas import berhu, by_autograd, by_custom_loss, student, wing

OUTSIDE = torch.tensor(2.0)
R = torch.tensor([-7, -1.5, -1, -0.7, -0.1, 0, 0.3, 0.7, 1, 2.5, 25], dtype=torch.float64)


def in_place(r, c):
    size = r.abs_()
    alias = size.contiguous()
    size += c
    alias.mul_(3).clamp_(max=5).masked_fill_(alias < 3, 1.0)
    return torch.zeros_like(r).add_(r.square()) + torch.empty_like(r).copy_(c)


def reweighted(r, c):
    with torch.no_grad():
        weight = 1 / (c + r * r)
    return weight * r * r + r.data * c


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 3


AS_WRITTEN = {
    "in place": in_place,
    "no_grad inside": reweighted,
    "a backward of its own": lambda r, c: Rounded.apply(r) * c,
    "synonyms": lambda r, c: r.sgn() * r + torch.true_divide(r, c).negative().absolute() + r.where(r > 0, 2.0),
    "torch.tensor as a detach": lambda r, c: torch.tensor(r * c) * r,
    "keyword only": lambda r, *, c: abs(r) * c,
    "masks as numbers": lambda r, c: (r < 0).float() * r * r + (2 * (r > c) - 1) * r + (r > 1).long() * c,
    "tensors made inside": lambda r, c: torch.max(r, torch.tensor(0.5)) + r.new_ones(1) * torch.tensor(2.0).log() * c,
    "numpy constants": lambda r, c: np.float64(1.5) * r * np.pi + r * np.float32(2) * c,
    "functional": lambda r, c: F.logsigmoid(r) + F.silu(r) + F.hardtanh(r) + F.relu6(r) + F.leaky_relu(r * c, 0.2),
    "modules": lambda r, c: torch.nn.Softplus(2, 5)(r) + torch.nn.HuberLoss("none", 0.5)(r, c),
    "other losses": lambda r, c: F.mse_loss(r, c, reduction="none") + F.l1_loss(r, c, reduction="none"),
    "a distribution": lambda r, c: -torch.distributions.Laplace(0.0, c, validate_args=False).log_prob(r),
    "tests of finiteness": lambda r, c: torch.where(r.isfinite() & ~r.isinf() & ~c.isnan(), r, c),
}
DEGENERATE = {
    "no slope": lambda r, c: (r.abs() > c).to(r.dtype),
    "no residual": lambda r, c: c * c,
    "the residual itself": lambda r, c: r,
    "a constant": lambda r, c: torch.ones_like(r),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", AS_WRITTEN)
def test_spelling_is_fused_and_matches_autograd(name):
    rho, c = AS_WRITTEN[name], torch.full_like(R, 0.7)
    torch.testing.assert_close(by_custom_loss(rho, R, "auto", c=c), by_autograd(rho, R, c=c), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", DEGENERATE)
def test_results_that_do_not_vary_count_for_each_element(name, backend, device):
    y_pred, c = torch.randn(3, 5, requires_grad=True), torch.tensor(0.7, requires_grad=True)
    found = CustomLoss(DEGENERATE[name], "sum", backend=backend, c=c)(y_pred, torch.zeros(3, 5))
    rho, psi, d_c = by_autograd(DEGENERATE[name], -y_pred, c=c.expand(3, 5))
    torch.testing.assert_close([found, *torch.autograd.grad(found, (y_pred, c))], [rho.sum(), -psi, d_c.sum()])


def helper(c):
    return math.log10(c)


class Scaled:
    def __call__(self, r, c):
        return r * math.log2(c)


def closed_over(function):
    return lambda r, c: r * function(c)


# In torch these take the parameter only as a number.
WANT_NUMBERS = {
    "math": lambda r, c: r * r * math.log(1 + c) / sqrt(c) + math.exp(-c) * math.log(c, 3) * math.pow(c, 2) * math.pi,
    "math in a helper": closed_over(lambda c: helper(c)),
    "math in a closure": closed_over(math.tanh),
    "math in an object": Scaled(),
    "softplus": lambda r, c: F.softplus(r, beta=c),
    "huber": lambda r, c: F.huber_loss(r, torch.zeros_like(r), reduction="none", delta=c),
    "smooth l1": lambda r, c: F.smooth_l1_loss(r, torch.zeros_like(r), reduction="none", beta=c),
    "activations": lambda r, c: F.leaky_relu(r, c) + F.hardtanh(r.clone(), -c, c, inplace=True),
    "a number and a parameter as bounds": lambda r, c: r.clamp(0, c) + torch.clip(r, min=-c, max=2),
    "the same in place": lambda r, c: r.clamp_(0, c).masked_fill_(r < 0.2, c),
    "fills": lambda r, c: torch.full_like(r, c * c / 6) * r.new_tensor(c) * r.masked_fill(r > 2, c),
    "a tensor of it": lambda r, c: r + torch.tensor(c, dtype=r.dtype),
}


@pytest.mark.parametrize("name", WANT_NUMBERS)
def test_a_parameter_serves_where_torch_wants_a_number_and_can_be_learned(name):
    rho, c, step = WANT_NUMBERS[name], 0.85, 1e-6
    value, psi, d_c = by_custom_loss(rho, R, "auto", c=torch.full_like(R, c))
    torch.testing.assert_close([value, psi], by_autograd(lambda r: rho(r, c), R), rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(d_c, (rho(R.clone(), c + step) - rho(R.clone(), c - step)) / (2 * step))


def test_parameters_come_from_the_signature():
    def rho(r, a, /, b=2, squared=True, *extra, c=0.5, **options):
        return (r * r if squared else r) * a + b * r + c

    loss = CustomLoss(rho, a=3.0, c=1.0)
    assert (loss.a, loss.b, loss.c) == (3, 2, 1) and not hasattr(loss, "squared")
    torch.testing.assert_close(loss.rho(R), rho(R, 3, c=1))
    assert repr(loss) == "CustomLoss(rho, a=3.0, b=2.0, c=1.0, reduction='mean')"
    torch.testing.assert_close(CustomLoss(wing).rho(R), wing(R))


def test_a_partial_fixes_an_argument_unless_it_is_given():
    fixed = functools.partial(student, nu=4)
    assert not hasattr(CustomLoss(fixed, log_scale=0.0), "nu")
    torch.testing.assert_close(CustomLoss(fixed, log_scale=0.0).rho(R), student(R, 0 * R, 4))
    torch.testing.assert_close(CustomLoss(fixed, log_scale=0.0, nu=2).rho(R), student(R, 0 * R, 2))


@pytest.mark.parametrize("rho", [torch.abs, torch.Tensor.square, abs, F.softplus, F.relu, torch.nn.Softplus(3)])
def test_functions_and_modules_of_torch_serve(rho):
    torch.testing.assert_close(CustomLoss(rho).rho(R), rho(R))


def test_a_function_without_a_signature_takes_its_parameters_by_name():
    torch.testing.assert_close(CustomLoss(F.softplus, beta=3.0).rho(R), F.softplus(R, beta=3.0))


def test_functions_of_one_name_keep_their_own_results(backend, device):
    def power(n):
        def huber(r):
            return r.abs() ** n

        return huber

    y_pred, target = torch.zeros(3), torch.full((3,), 2.0)
    assert [CustomLoss(power(n), backend=backend)(y_pred, target).item() for n in (2, 4, 2)] == [4, 16, 4]


FALL_BACK = {
    "atan": lambda r, c: torch.atan(r * c) ** 2,
    "lgamma": lambda r, c: r * r + math.gamma(3) * torch.lgamma(c),
    "floor": lambda r, c: r.clone().floor_() * r * c,
    "div": lambda r, c: r.div(c, rounding_mode="floor") * r,
    "hardswish": lambda r, c: F.hardswish(r) * c,
    "signbit": lambda r, c: torch.where(r.signbit(), r, c),
    "bitwise_and": lambda r, c: ((r > 0).int() * 3 & 2) * r * c,
    "nan_to_num": lambda r, c: r.nan_to_num(0.0, math.inf) * c,
    "float16": lambda r, c: (r.half() * 2).to(r.dtype) * c.detach(),
}


@pytest.mark.parametrize("name", FALL_BACK)
def test_another_operator_takes_the_reference_and_says_so(name):
    rho, c = FALL_BACK[name], torch.full_like(R, 0.75)
    with pytest.warns(UserWarning, match=name), fusedloss.explain() as calls:
        found = by_custom_loss(rho, R, "auto", c=c)
    torch.testing.assert_close(found, by_autograd(rho, R, c=c))
    assert calls[0].engine == "reference" and name in calls[0].reason
    with pytest.raises(ValueError, match=f"backend='triton'.*{name}"):
        by_custom_loss(rho, R, "triton", c=c)


def test_the_warning_comes_once_and_only_with_auto():
    quiet, loss = CustomLoss(torch.cosh, backend="torch"), CustomLoss(torch.cosh)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet(R, R)
        assert not caught
        for x in R, R.float(), R[:3]:
            loss(x, x), fusedloss.CVaRLoss(0.5, loss)(x, x)
    assert len(caught) == 1


def test_a_cast_to_float64_is_kept():
    with pytest.warns(UserWarning, match="float64"):
        value = CustomLoss(lambda r: (r.double() * 1e60 + 1e60).log() - math.log(1e60)).rho(torch.tensor([1e-6]))
    torch.testing.assert_close(value, torch.tensor([1e-6]), rtol=1e-6, atol=0)


def by_assignment(r):
    result = r * r
    result[r > 1] = r[r > 1]
    return result


def first_row_doubled(r):
    factor = torch.ones_like(r)
    factor[0] = 2
    return r * factor


REFUSED = [
    ("elementwise.*mean", lambda r: r - r.mean()),
    ("elementwise.*max", lambda r: r / r.abs().max()),
    ("elementwise.*sum", lambda r: (r * r).sum()),
    ("elementwise.*cumsum", lambda r: r.cumsum(-1)),
    ("elementwise.*softmax", lambda r: r.softmax(0)),
    ("elementwise.*roll", lambda r: r.roll(1)),
    ("elementwise.*flip", lambda r: r.flip(-1)),
    ("elementwise.*slice", lambda r: r[:, 1:]),
    ("elementwise.*cat", lambda r: torch.cat([r])),
    ("elementwise.*torch.where", by_assignment),
    ("elementwise.*reduction='mean'", lambda r: F.huber_loss(r, 0 * r)),
    ("elementwise.*shape", lambda r: r / r.numel()),
    ("elementwise.*shape", lambda r: r / len(r)),
    ("elementwise.*shape", lambda r: torch.tensor(1.0)),
    ("chance", lambda r: r * random.random()),
    ("random", lambda r: r + torch.randn_like(r)),
    ("random", lambda r: F.dropout(r)),
    ("different values", lambda r: r * torch.tensor([1.0, 2.0, 3.0])),
    ("different values", first_row_doubled),
    ("branch", lambda r: r if r > 0 else -r),
    ("branch", lambda r, c=1.0: r / max(c, 1e-3)),
    ("read a value", lambda r, c=1.0: r * float(c)),
    ("read a value", lambda r, c=1.0: r * np.log(c)),
    ("read a value", lambda r: torch.from_numpy(np.abs(r.detach()))),
    ("both as a number", lambda r, c=1.0: r.clamp(0, c) * Rounded.apply(c)),
    ("read a value", lambda r, c=1.7: r * math.remainder(c, 1)),
    ("read a value", lambda r, c=1.7: r * math.isclose(c, 1.700001)),
    ("in a list", lambda r, c=1.0: r.clamp(0, c) * torch.tensor([c])),
    ("in a list", lambda r, c=1.0: r.clamp(0, c) * r.new_tensor([[2 * c]])),
    ("close over", lambda r: r * OUTSIDE),
    ("close over", lambda r: r * OUTSIDE.item()),
    ("close over", lambda r: r * OUTSIDE.square()),
    ("close over", lambda r: r * OUTSIDE.to(r)),
    ("close over", lambda r: r * r.new_tensor(OUTSIDE)),
    ("close over", functools.partial(berhu, c=OUTSIDE)),
    ("close over", torch.nn.PReLU()),
    ("bits", lambda r: r.detach().view(torch.int32 if r.dtype == torch.float32 else torch.int64)),
    ("out=", lambda r: torch.abs(r.detach(), out=torch.empty_like(r))),
    ("autograd", lambda r: r // 2),
    ("autograd", lambda r: r.exp().add_(1)),
    ("NameError", lambda r: missing(r)),  # noqa: F821
    ("at most 3", lambda r, a=1, b=2, c=3, d=4: r),
    *((f"named '{name}'", eval(f"lambda r, {name}=1.0: r")) for name in ("mask", "dim", "group", "psi", "training")),
]


@pytest.mark.parametrize(("message", "rho"), REFUSED)
def test_function_is_refused_when_the_module_is_made(message, rho):
    with pytest.raises(ValueError, match=message):
        CustomLoss(rho)


@pytest.mark.parametrize(
    ("message", "rho", "parameters"),
    [
        ("rho must be a function", "huber", {}),
        ("first argument", lambda: 1, {}),
        ("one tensor", lambda r: 1.0, {}),
        ("needs a value for c", berhu, {}),
        ("'delta': berhu takes c", berhu, {"c": 1.0, "delta": 1.0}),
        ("c must be a real number", berhu, {"c": "1"}),
        ("squared must be.*functools.partial", lambda r, squared=True: r * r if squared else r, {"squared": False}),
    ],
)
def test_wrong_arguments_are_named(message, rho, parameters):
    with pytest.raises(TypeError, match=message):
        CustomLoss(rho, **parameters)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_serves():
    torch.testing.assert_close(CustomLoss(torch.jit.script(berhu), c=0.7).rho(R), berhu(R, 0.7))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_parameter_that_serves_as_a_number_is_refused_in_a_scripted_helper():
    scripted = torch.jit.script(berhu)
    with pytest.raises(ValueError, match="both as a number and in scripted"):
        CustomLoss(lambda r, c: scripted(r.clamp(0, c), c), c=0.7)
