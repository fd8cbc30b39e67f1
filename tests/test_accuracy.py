"""ρ, ψ and the parameters' gradients against mpmath, over the whole promised range."""

import functools
import math

import mpmath as mp
import pytest
import torch

from fusedloss.catalog import FAMILIES
from fusedloss.families import BARRON_LIKELIHOOD
from fusedloss.features import plain
from fusedloss.problem.inputs import Inputs

from .families import INF, TEXTBOOK, loss, module, names

pytestmark = pytest.mark.usefixtures("device")

CASES = [(family, parameters) for family, (_, sets) in TEXTBOOK.items() for parameters in sets]
HALF_BOUNDS = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


def residuals(family, parameters, dtype):
    """|r| / scale from 1e-15 to 1e30, densely around 1, where the formulas change branches."""
    scale = parameters[-1] if parameters and 0 < parameters[-1] < INF else 1.0
    scale = 1 / scale if family == "log_cosh" else scale
    spread = torch.cat([torch.linspace(-15, 30, 46), torch.linspace(-3.5, 1.6, 70)]).double()
    edge = 1 + torch.tensor([-1e-2, -1e-4, -1e-6, 1e-6, 1e-4]).double()
    r = (torch.cat([10**spread, edge]) * scale).to(dtype)
    r[::2] *= -1
    return r[r.isfinite() & (r != 0)]


@functools.cache
def exact(family, r, parameters, digits=260):
    """ρ and its derivatives by r and each parameter, from central differences with digits to spare."""
    rho = TEXTBOOK[family][0]
    with mp.workdps(digits):
        point = [mp.mpf(x) for x in (r, *parameters)]
        results = [rho(*point)]
        for i, x in enumerate(point):
            step = (abs(x) or 1) * mp.mpf(10) ** -60
            if mp.isinf(x):
                results.append(0)
            elif x == 0 and family == "smooth_l1":
                results.append((rho(point[0], step) - results[0]) / step)
            else:
                ahead, behind = (rho(*point[:i], x + s, *point[i + 1 :]) for s in (step, -step))
                results.append((ahead - behind) / (2 * step))
        return [float(x) for x in results]


def bound(family, quantity, r, parameters, dtype):
    if dtype in HALF_BOUNDS:
        return HALF_BOUNDS[dtype]
    if family not in ("barron", "adaptive"):
        return 2e-6 if dtype == torch.float32 else 1e-13
    alpha, square = parameters[0], (mp.mpf(r) / parameters[1]) ** 2
    b = abs(alpha - 2)
    if b:
        t = square / 2 if alpha == -INF else max(abs(alpha), b) * mp.log1p(square / b) / 2
    else:
        t = mp.log1p(square) if family == "adaptive" else 0
    single, double = (1e-5, 1e-10) if quantity == "alpha" else (3e-6, 1e-13)
    return (single if dtype == torch.float32 else double) * (1 + t)


def check(family, r, parameters, found):
    """`found` maps quantities to tensors, in the order of `exact`."""
    dtype = r.dtype
    low, high = (torch.finfo(dtype).tiny, torch.finfo(dtype).max) if dtype in HALF_BOUNDS else (1e-36, 1e36)
    arithmetic = torch.promote_types(dtype, torch.float32)
    rounded = tuple(torch.tensor(parameters, dtype=arithmetic).tolist())
    checked = 0
    for column, (quantity, values) in enumerate(found.items()):
        if quantity == "alpha" and rounded[0] == 2:
            assert (values == INF).all()
            continue
        for x, value in zip(r.tolist(), values.tolist(), strict=True):
            expected = exact(family, x, rounded)[column]
            assert not math.isnan(value), (quantity, x)
            if max(low, 1e-36) <= abs(expected) <= min(high, 1e36):
                checked += 1
                assert abs(value / expected - 1) <= bound(family, quantity, x, rounded, dtype), (quantity, x, expected)
            elif abs(expected) < 1:
                assert abs(value) <= 2 * max(low, 1e-36), (quantity, x, expected)
    return checked


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "parameters"), CASES, ids=str)
def test_rho_and_psi(family, parameters, dtype, backend):
    r = residuals(family, parameters, dtype)
    curves = module(family, **dict(zip(names(family), parameters, strict=True)), backend=backend)
    checked = check(family, r, parameters, {"rho": curves.rho(r), "psi": curves.psi(r)})
    assert checked > 50 or dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("family", "parameters"), [case for case in CASES if case[1]], ids=str)
def test_tensor_parameters_and_their_gradients(family, parameters, dtype, backend):
    r = residuals(family, parameters, dtype)
    variables = [r.clone().requires_grad_(), *(torch.full_like(r, x, requires_grad=True) for x in parameters)]
    rho = loss(family, torch.zeros_like(r), *variables, reduction="none", backend=backend)
    gradients = torch.autograd.grad(rho, variables, torch.ones_like(rho))
    assert check(family, r, parameters, dict(zip(["rho", "psi", *names(family)], [rho, *gradients], strict=True))) > 50


@pytest.mark.parametrize(("family", "parameters"), CASES, ids=str)
def test_moderate_residuals_alone(family, parameters):
    """The CPU engine takes shortcuts in a block with no extreme value, and for parameters that are single numbers."""
    r = residuals(family, parameters, torch.float32).cpu()
    r = r[r.abs() < 1e8 * r[-1].abs()]
    curves = module(family, **dict(zip(names(family), parameters, strict=True)))
    found = {"rho": curves.rho(r), "psi": curves.psi(r)}
    slopes = []
    for x in r if parameters else ():
        variables = [torch.tensor(float(p), device="cpu", requires_grad=True) for p in parameters]
        slopes.append(torch.stack(torch.autograd.grad(loss(family, x * 0, x, *variables), variables)))
    found |= dict(zip(names(family), zip(*slopes, strict=True), strict=True))
    assert check(family, r, parameters, {name: torch.stack(tuple(x)) for name, x in found.items()}) > 50


@pytest.mark.parametrize("scale", [1e-6, 0.7, 3e5])
@pytest.mark.parametrize("alpha", [1 / 128, 0.03, 0.12, 0.125, 0.3, 1.0, 1.9, 1.999998])
def test_the_adaptive_slope_for_moderate_residuals_alone(alpha, scale):
    """There the CPU engine has a closed form, whose error is small only beside the slope of log Z."""
    r = residuals("barron", (alpha, scale), torch.float32).cpu()
    r = r[r.abs() < 1e5 * scale]
    variables = [torch.full_like(r, x, requires_grad=True) for x in (alpha, scale, 0.0)]
    inputs = Inputs(torch.zeros_like(r), r, parameters=tuple(variables))
    slopes = torch.autograd.grad(plain.loss(BARRON_LIKELIHOOD, inputs, "sum", None, "auto"), variables[0])[0]
    rounded = tuple(x[0].item() for x in variables[:2])
    for x, slope in zip(r.tolist(), slopes.tolist(), strict=True):
        expected = exact("barron", x, rounded)[2]
        assert abs(slope - expected) <= 2e-6 + expected * bound("adaptive", "alpha", x, rounded, r.dtype), x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("family", "parameters"), CASES, ids=str)
def test_infinite_and_nan_residuals(family, parameters, dtype, backend):
    r = torch.tensor([INF, -INF, math.nan], dtype=dtype)
    curves = module(family, **dict(zip(names(family), parameters, strict=True)), backend=backend)
    found = torch.stack([curves.rho(r), curves.psi(r)], 1)
    assert found[2].isnan().all()
    rho = TEXTBOOK[family][0]
    with mp.workdps(60):
        for row, side in zip(found.tolist(), (1, -1), strict=False):
            # Far enough out that even r ** 1e-6 has grown: a limit is infinite if the value is still growing there.
            def curve(far, side=side):
                x, point = side * far, [mp.mpf(p) for p in parameters]
                if family == "log_cosh":
                    return abs(x) * point[0], side * point[0]
                if parameters[:1] == (-INF,):
                    return 1, 0
                return rho(x, *point), (rho(x * (1 + mp.mpf(10) ** -25), *point) - rho(x, *point)) / x * 10**25

            for value, near, far in zip(row, curve(mp.mpf(10) ** 10**8), curve(mp.mpf(10) ** 10**9), strict=True):
                expected = math.copysign(INF, mp.sign(far)) if abs(far) > 2 * abs(near) else float(far)
                assert value == pytest.approx(expected, rel=1e-6 if dtype == torch.float64 else 1e-4, abs=1e-30)


@pytest.mark.slow
@pytest.mark.parametrize("magnitude", [1e-30, 0.1, 1e36])
def test_long_sums_stay_accurate_and_in_range(magnitude, backend):
    target = torch.full((3, 200_003), magnitude)
    for dim in (None, 1):
        found = loss("l1", torch.zeros(1, 1), target, dim=dim, backend=backend)
        torch.testing.assert_close(found, torch.full_like(found, magnitude), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("family", "parameters"),
    [(name, p) for name, entry in FAMILIES.items() if entry.module.family.operator for p in TEXTBOOK[name][1]]
    + [("smooth_l1", (1e-3,))],
    ids=str,
)
def test_the_torch_operators_that_the_cpu_engine_borrows(family, parameters, dtype):
    r = residuals(family, parameters, dtype).cpu()
    # Enough of these to reach the operators' vectorised loops.
    edges = torch.tensor([INF, -INF, math.nan, 0.0], dtype=dtype, device="cpu").repeat(16)
    y_pred = (-torch.cat([edges, r])).requires_grad_()
    rho = loss(family, y_pred, torch.zeros_like(y_pred), *parameters, reduction="none")
    psi = -torch.autograd.grad(rho.sum(), y_pred)[0]
    assert check(family, r, parameters, {"rho": rho[64:], "psi": psi[64:]}) > 50
    curves = module(family, **dict(zip(names(family), parameters, strict=True)), backend="torch")
    torch.testing.assert_close((rho[:64], psi[:64]), (curves.rho(edges), curves.psi(edges)), equal_nan=True)


@pytest.mark.parametrize(("dtype", "r"), [(torch.float32, 1e38), (torch.float64, 1e308)], ids=str)
def test_a_mean_of_many_huge_slopes_is_finite(dtype, r):
    target = torch.full((2, 2**16), r, dtype=dtype, device="cpu")
    delta = torch.ones(2, 1, dtype=dtype, device="cpu", requires_grad=True)
    value = loss("huber", torch.zeros_like(target), target, delta, weights=torch.full_like(delta, 0.25).detach())
    found = torch.cat([value[None], *torch.autograd.grad(value, delta)[0]])
    torch.testing.assert_close(found, target.new_tensor([r, r / 2, r / 2]), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_sums_over_axes_that_are_not_neighbours(weighted, backend):
    y_pred, target = torch.zeros(1, 2, 1, requires_grad=True), torch.full((20_000, 2, 3), 0.1)
    scale = torch.ones(1, 2, 1, requires_grad=True)
    weights = torch.full((20_000, 2), 0.1)[:, :1] if weighted else None
    for dim in (None, (0, 2)):
        value = loss("smooth_l1", y_pred, target, scale, weights=weights, dim=dim, backend=backend).mean()
        found = torch.cat([x.flatten() for x in (value, *torch.autograd.grad(value, [y_pred, scale]))])
        torch.testing.assert_close(found, torch.tensor([0.005, -0.05, -0.05, -0.0025, -0.0025]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("alpha", [1 / 128, -1 / 128])
def test_barron_s_short_form_holds_down_to_the_least_result(alpha):
    r = torch.logspace(-17.8, 8, 60, device="cpu")
    curves = module("barron", alpha=alpha, scale=1.0)
    assert check("barron", r, (alpha, 1.0), {"rho": curves.rho(r), "psi": curves.psi(r)}) == 120
