"""Each operator that a ρ may use, against torch's own, at ordinary and at special values."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusedloss import CustomLoss
from fusedloss.families.custom.operators import OPERATORS

from .formulas import by_autograd, by_custom_loss

SIZES = [0, 1e-40, 1e-20, 1e-6, 0.01, 0.24, 0.26, 0.36, 0.5, 0.76, 0.999, 1, 1.2, math.pi / 2, 2, 3, math.pi, 7.5, 30]
VALUES = [sign * x for x in (*SIZES, 80, 1000.5, 1e6, math.inf) for sign in (1, -1)] + [math.nan]
UNARY = "abs sign neg relu square sqrt rsqrt reciprocal exp expm1 log log1p tanh sigmoid erf sin cos".split()
FORMULAS = {
    **{name: lambda r, c, name=name: getattr(torch, name)(r) for name in UNARY},
    "softplus": lambda r, c: F.softplus(r),
    "add and sub": lambda r, c: torch.add(1 - r, c, alpha=2),
    "div": lambda r, c: c / r,
    "div by a parameter": lambda r, c: r / c,
    "pow": lambda r, c: r**c,
    "whole powers": lambda r, c: r**5 + r**0 + r**1,
    "other powers": lambda r, c: r**-3 * 2**c,
    "minimum": lambda r, c: torch.minimum(r, c),
    "maximum": lambda r, c: torch.max(r, c),
    "clamp": lambda r, c: r.clamp(-c, c),
    "comparisons": lambda r, c: (r < c) + 2.0 * (r <= c) + 4 * (r > c) + 8 * (r >= c) + 16 * (r == c) + 32 * (r != c),
    "logic": lambda r, c: torch.where(((r > 0) & (c > 0)) ^ (~(r < 2) | (c == 0)), r, c),
    "detach": lambda r, c: r.detach() * r,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_operator_gives_what_torch_gives(name, dtype, backend, device):
    others = [0.5] if name in UNARY else [-3, -0.5, 0, 0.5, 1, 2, math.inf]
    r, c = torch.cartesian_prod(torch.tensor(VALUES, dtype=dtype), torch.tensor(others, dtype=dtype)).unbind(1)
    found = by_custom_loss(FORMULAS[name], r, backend, c=c)
    expected = by_autograd(FORMULAS[name], r, c=c)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    for i, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        # A slope may be a number where autograd has 0 · ∞, but not at a NaN residual.
        compared = ~wanted.isnan() | r.isnan() | (i == 0)
        # Autograd finds these slopes by a subtraction from 1.
        floor = torch.finfo(dtype).eps * 2 if i and name in ("tanh", "sigmoid", "expm1") else torch.finfo(dtype).tiny
        wrong = compared & ~torch.isclose(actual, wanted.to(dtype), rtol=tolerance, atol=floor, equal_nan=True)
        assert not wrong.any(), f"result {i}: {torch.stack([r, c, actual, wanted], 1)[wrong]}"


def test_these_formulas_reach_every_operator():
    formulas = [*FORMULAS.values(), lambda r, c: r.abs() ** 2]
    reached = {step.operator for f in formulas for step in CustomLoss(f, c=1.0).family.definition.single.steps}
    assert reached - {"input", "constant"} == set(OPERATORS) - {"div_steady"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_constants_are_rounded_to_the_arithmetic_and_no_further(dtype, backend, device):
    def rho(r):
        small = torch.where(r < 1, r * 0.1 + torch.finfo(r.dtype).eps, r * 1e-60)
        return torch.where(r > 2, 1e300, small.clamp(-math.inf, 1e200))

    r = torch.tensor([0, 0.7, 1.5, 3], dtype=dtype)
    eps = torch.finfo(dtype).eps
    expected = torch.tensor([eps, 0.07 + eps, 1.5e-60, 1e300], dtype=torch.float64).to(dtype)
    torch.testing.assert_close(by_custom_loss(rho, r, backend)[0], expected, rtol=2 * eps, atol=0)


def test_a_branch_that_is_not_taken_spoils_nothing(backend, device):
    def rho(r, c):
        return torch.where(r > 0, c * r.sqrt(), torch.where(r < 0, c * (-r).log(), 0))

    r, c = torch.tensor([4, 0, -0.5]), torch.full((3,), 3.0)
    expected = [[6, 0, 3 * math.log(0.5)], [0.75, 0, -6], [2, 0, math.log(0.5)]]
    torch.testing.assert_close(torch.stack(by_custom_loss(rho, r, backend, c=c)), torch.tensor(expected))


def test_a_nan_residual_reaches_the_gradient_of_a_flat_branch(backend, device):
    value, psi = by_custom_loss(lambda r: torch.where(r.abs() < 1, r * r, 1), torch.tensor([math.nan, 2]), backend)
    assert value.tolist() == [1, 1] and psi[0].isnan() and psi[1] == 0
