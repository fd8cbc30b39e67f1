"""Seeded random formulas against autograd in float64. `--draws` and `--draw-seed` explore further."""

import random

import pytest
import torch
import torch.nn.functional as F

from .formulas import by_autograd, by_custom_loss

# Each `{}` is a further formula. Every line is finite, with its slopes, wherever its operands are.
FORMS = [
    *("{} + {}", "{} - {}", "{} * {}", "{} / (1.5 + {}.sin())", "{} / c", "{} / 3", "-{}", "0.5 * {}", "2 - {}"),
    *("{} ** 2", "{}.tanh() ** 3", "({}.abs() + 0.5) ** -2", "({}.abs() + 0.5) ** 0.3", "({}.sigmoid() + 0.1) ** b"),
    *("1.5 ** {}.cos()", "({}.square() + 0.1).sqrt()", "({}.abs() + c).rsqrt()", "({}.relu() + 1).reciprocal()"),
    *("(-{}.abs()).exp()", "{}.clamp(max=2).expm1()", "({}.abs() + 0.2).log()", "{}.square().log1p()"),
    *("F.softplus({})", "{}.erf()", "{}.sin()", "{}.cos()", "{}.abs()", "r.sign() * {}", "{}.clamp(-c, c)"),
    *("{}.minimum({})", "{}.maximum({})", "torch.where({} < a, {}, {})", "torch.where(r.abs() <= c, {}, {})"),
    *("torch.where((r > b) | ~({} > 0.3), {}, 0.0)", "((r > -1) & ({} != 7)) * {}"),
]


def formula(draw, depth):
    if depth == 0 or draw.random() < 0.1:
        return draw.choice(["r", "r", "r", "a", "b", "c", "shared"])
    form = draw.choice(FORMS)
    return f"rounded({form.format(*(formula(draw, depth - 1) for _ in range(form.count('{}'))))})"


def as_function(source, rounded=lambda x: x):
    names = {"torch": torch, "F": F, "rounded": rounded}
    exec(source, names)
    return names["rho"]


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.getoption("--draw-seed"), metafunc.config.getoption("--draws") // 20
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(first * count, (first + 1) * count))


def check(seed, backend):
    draw, dtype = random.Random(seed), torch.float64 if seed % 4 == 0 else torch.float32
    shared = formula(draw, 2).replace("shared", "r")
    source = f"def rho(r, a, b, c):\n shared = {shared}\n return {formula(draw, 4)} + {formula(draw, 2)} * shared"
    r, a, b, c = torch.randn(4, 96, dtype=dtype)
    r[:3], c = torch.tensor([0, 20, -1e-3]), c.abs() + 0.3
    found = by_custom_loss(as_function(source), r, backend, a=a, b=b, c=c)

    def exact(rounded):
        return torch.stack(
            by_autograd(as_function(source, rounded), r.double(), a=a.double(), b=b.double(), c=c.double())
        )

    # A formula may cancel, so what it is allowed depends on how far rounding each of its steps moves its results.
    eps, expected = torch.finfo(dtype).eps, exact(lambda x: x)
    shaken = [exact(lambda x: x * (1 + eps * torch.randn_like(x))) for _ in range(6)]
    shaken.append(torch.stack(by_autograd(as_function(source), r, a=a, b=b, c=c)))
    spread = (torch.stack(shaken) - expected).abs().amax(0)
    allowed = 30 * spread + 30 * eps * (expected.abs() + 1)
    assert expected.isfinite().all() and (allowed < 1e4 * eps * (expected.abs() + 1)).double().mean() > 0.9, source
    assert ((torch.stack(found) - expected).abs() <= allowed).all(), source


def test_random_formula_matches_autograd(seed, backend, device):
    check(seed, backend)


@pytest.mark.compiled
@pytest.mark.parametrize("other_seed", range(1000, 1004))
def test_random_formula_matches_autograd_as_compiled_code(other_seed, device):
    check(other_seed, "triton")
