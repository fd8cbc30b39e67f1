"""The bounds of test_accuracy.py at residuals and parameters from the whole of a dtype's range, and under Inductor."""

import functools
import math
import random

import pytest
import torch

from fusedloss import families
from fusedloss.catalog import FAMILIES
from fusedloss.features import calls
from fusedloss.problem.inputs import Inputs
from fusedloss.reference.analytic import arithmetic

from .families import INF, TEXTBOOK, loss, module, names, usual
from .test_accuracy import bound, exact, residuals

pytestmark = pytest.mark.usefixtures("device")

DTYPES = [torch.float32, torch.float64]
# The adaptive loss has a shorter form of Barron's formulas, for α in [0, 2].
CURVES = {name: FAMILIES[name].module.family for name in TEXTBOOK} | {"adaptive": families.BARRON_LIKELIHOOD}
REPORTED = {"barron": [(1.2e37, 2.65, 3e10), (3e38, 1.0, 1.0), (3e38, 1.5, 0.5)], "cauchy": [(3e38, 0.5)]}


def textbook(name):
    return "barron" if name == "adaptive" else name


def draw_parameter(rng, name, parameter, decades):
    if parameter in ("quantile", "expectile"):
        return rng.choice([0.0, 1.0, rng.random(), 10 ** rng.uniform(-decades, 0), 1 - 10 ** rng.uniform(-7, 0)])
    if parameter != "alpha":
        return 10 ** rng.uniform(-decades, decades + 0.6)
    close = 10 ** rng.uniform(-6, 0)
    choices = [0.0, 1.0, 2.0, close, 2 - close, 1 + close, rng.uniform(0, 2), rng.uniform(0, 2)]
    if name == "barron":
        choices += [-INF, -close, 2 + close, rng.uniform(-4, 4), -(10 ** rng.uniform(0, 15)), 10 ** rng.uniform(0, 15)]
    return rng.choice(choices)


@functools.cache
def draw(name, dtype, count, seed):
    """Rows of a residual and parameters. Most residuals lie near the last parameter, where formulas change branch."""
    rng, rows = random.Random(seed), list(REPORTED.get(name, []))
    decades = -math.log10(torch.finfo(dtype).tiny) - 0.01
    while len(rows) < count:
        parameters = [draw_parameter(rng, name, parameter, decades) for parameter in names(textbook(name))]
        middle = math.log10(parameters[-1] or 1) * (-1 if name == "log_cosh" else 1) if parameters else 0
        spread = rng.choice([0.7, 3, 25, 2 * decades])
        exponent = middle + rng.uniform(-spread, spread)
        if -decades < exponent < decades + 0.6:
            rows.append((rng.choice([-1, 1]) * 10**exponent, *parameters))
    return torch.tensor(rows, dtype=dtype, device="cpu").tolist()


def assert_within_bounds(name, rows, found):
    """`found` holds ρ, ψ and perhaps the parameters' gradients, each with one value for each row."""
    family, dtype = textbook(name), found[0].dtype
    limit, digits = (1e36, 260) if dtype == torch.float32 else (1e200, 1200)
    faults, checked = [], 0
    for column, (quantity, values) in enumerate(zip(["rho", "psi", *names(family)], found, strict=False)):
        for (r, *parameters), value in zip(rows, values.tolist(), strict=True):
            if quantity == "alpha" and parameters[0] == 2:
                expected = INF if abs(r / parameters[1]) > 1e-15 else value
            elif quantity == "alpha" and parameters[0] == -INF:
                assert abs(value) < 1e-59
                continue
            else:
                expected = exact(family, r, tuple(parameters), digits)[column]
            if 1 / limit <= abs(expected) <= limit:
                checked += 1
                right = abs(value / expected - 1) <= bound(name, quantity, r, parameters, dtype)
            else:
                right = abs(value) <= 2 / limit if abs(expected) < 1 else value * math.copysign(2, expected) >= limit
            if not right:
                faults.append(f"{quantity} at r = {r} with {parameters} is {value}, expected {expected}")
    assert not faults, (name, len(faults), faults[:4])
    return checked


def evaluate(name, r, parameters, backend):
    """ρ and its gradients by r and by the parameters that are tensors."""
    variables = [x.clone().requires_grad_() if isinstance(x, torch.Tensor) else x for x in (r, *parameters)]
    inputs = Inputs(torch.zeros_like(r), variables[0], parameters=(*variables[1:], *[0.0] * (name == "adaptive")))
    rho = calls.loss(CURVES[name], inputs, "none", None, None, backend)
    return rho, *torch.autograd.grad(rho, [x for x in variables if isinstance(x, torch.Tensor)], torch.ones_like(rho))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CURVES)
def test_the_whole_range(name, dtype, backend, pytestconfig):
    count = pytestconfig.getoption("draws") * (3 if textbook(name) == "barron" else 1) // (dtype.itemsize**2 // 12)
    rows = draw(name, dtype, count, pytestconfig.getoption("draw_seed"))
    r, *parameters = torch.tensor(rows, dtype=dtype).T.contiguous()
    assert assert_within_bounds(name, rows, evaluate(name, r, parameters, backend)) > count / 2
    if backend != "triton":
        # The torch formulas take shortcuts for parameters that are numbers, and where no value is extreme.
        alone = [evaluate(name, r[i : i + 1], rows[i][1:], backend) for i in range(0, count, 3)]
        assert_within_bounds(name, rows[::3], [torch.cat(column) for column in zip(*alone, strict=True)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["barron", "adaptive"])
def test_the_limits_of_barrons_slopes(name, dtype, backend):
    limits = {0.0: [INF, 0, INF, -4], 0.5: [INF, 0, INF, -INF], 1.0: [INF, 2, INF, -INF], 2.0: [INF, INF, INF, -INF]}
    if name == "barron":
        limits |= {-INF: [1, 0, 0, 0], -4.0: [1.5, 0, 1 / 8, 0], -0.5: [5, 0, 8, 0], 3.0: [INF, INF, INF, -INF]}
    alpha = torch.tensor(list(limits), dtype=dtype)
    for r, expected in ((INF, list(limits.values())), (math.nan, math.nan), (0.0, 0)):
        found = torch.stack(evaluate(name, torch.full_like(alpha, r), [alpha, torch.full_like(alpha, 0.5)], backend), 1)
        expected = torch.tensor(expected, dtype=dtype).expand_as(found)
        torch.testing.assert_close(found, expected, rtol=3e-6, atol=1e-36, equal_nan=True)


@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "tensor"])
@pytest.mark.parametrize("level", [0.0, 1.0])
@pytest.mark.parametrize("family", ["quantile", "expectile", "quantile_huber"])
def test_a_level_of_0_or_1_leaves_one_side_free(family, level, kind, backend):
    r = torch.tensor([INF, 2.0, -INF, math.nan]) * (1 - 2 * level)
    curves = module(family, **{names(family)[0]: kind(level)}, backend=backend)
    slope = {"quantile": 1, "expectile": INF, "quantile_huber": 1.3}[family] * (2 * level - 1)
    expected = torch.tensor([[0, 0, INF, math.nan], [0, 0, slope, math.nan]])
    torch.testing.assert_close(torch.stack([curves.rho(r), curves.psi(r)]), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bounds_hold_under_inductor(dtype):
    """One graph holds every formula. Inductor has its own elementary functions, and rearranges divisions."""
    rows, inputs = {}, {}
    for name in CURVES:
        point = usual(textbook(name))
        grid = [(r, *point) for r in residuals(textbook(name), point, torch.float32).tolist()]
        edges = [(r, *point) for r in (INF, -INF, math.nan, 0.0)]
        table = torch.tensor(edges + grid + draw(name, dtype, 61, 0), dtype=dtype)
        rows[name], inputs[name] = table[4:].tolist(), (len(grid), *table.T.contiguous())

    def curves():
        results = {}
        for name, (_, r, *parameters) in inputs.items():
            offset = [0.0] * (name == "adaptive")
            by_tensor = CURVES[name].formula(r, *parameters, *offset, arithmetic())[: 2 + len(parameters)]
            by_number = CURVES[name].formula(r, *rows[name][0][1:], *offset, arithmetic())[:2] if parameters else ()
            results[name] = [part() for part in by_tensor], [part() for part in by_number]
        r = inputs["log_cosh"][1]
        return results, loss("log_cosh", torch.zeros_like(r), r, reduction="none")

    torch.compiler.reset()
    found, public = torch.compile(curves, fullgraph=True, dynamic=False)()
    eager, _ = curves()
    for name, (by_tensor, by_number) in found.items():
        size = inputs[name][0]
        assert assert_within_bounds(name, rows[name], [x[4:] for x in by_tensor]) > 50
        if by_number:
            assert_within_bounds(name, rows[name][:size], [x[4 : 4 + size] for x in by_number])
        edges = [[[x[:4] for x in parts] for parts in result[name]] for result in (found, eager)]
        torch.testing.assert_close(*edges, equal_nan=True)
    torch.testing.assert_close(public, found["log_cosh"][1][0], rtol=1e-6, atol=0, equal_nan=True)
