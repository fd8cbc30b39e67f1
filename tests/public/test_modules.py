"""Modules as objects: signatures, attributes, copies, casts and threads."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedloss
from bench.analysis import offline
from fusedloss.catalog import FAMILIES

from ..families import TEXTBOOK, loss, module, names, usual

MODULES = {
    "family": lambda: fusedloss.BarronLoss(0.3, 1.2345),
    "buffer": lambda: fusedloss.WeightedHuberLoss(delta=torch.tensor(1.2345)),
    "parameter": lambda: fusedloss.CauchyLoss(torch.nn.Parameter(torch.tensor(1.2345))),
    "adaptive": lambda: fusedloss.AdaptiveRobustLoss(0.7, 1.2345, learn_alpha=False),
    "cvar": lambda: fusedloss.CVaRLoss(0.3, fusedloss.TukeyBiweightLoss(torch.tensor(1.2345))),
    "nn": lambda: fusedloss.nn.HuberLoss(delta=1.2345),
}


def test_every_family_has_test_values_and_public_names():
    assert set(TEXTBOOK) == set(FAMILIES)
    others = {"cvar", "trimmed_mean", "robust_scale", "linear_loss"}
    assert {f"{name}_loss" for name in FAMILIES} | others == set(fusedloss.functional.__all__)
    assert all(getattr(fusedloss, name) is getattr(fusedloss.losses, name) for name in fusedloss.losses.__all__)


def test_signatures(family):
    function, cls = FAMILIES[family]
    options = ["dim", "normalize", "group", "backend"]
    own = ["c", "scale"] if family == "cauchy" else names(family)
    first = ["reduction", *own] if cls.__name__.startswith("Weighted") else [*own, "reduction"]
    assert list(inspect.signature(cls).parameters) == first + options
    parameters = inspect.signature(function).parameters
    assert list(parameters) == ["y_pred", "target", *names(family), "mask", "weights", "reduction", *options]
    assert [getattr(cls(), name) for name in names(family)] == [parameters[name].default for name in names(family)]


def test_a_module_is_its_function(family):
    y_pred, target, weights = torch.rand(3, 4, 5)
    found = module(family, dim=1)(y_pred, target, target > 0.3, weights, normalize="valid")
    assert torch.equal(
        found, loss(family, y_pred, target, mask=target > 0.3, weights=weights, dim=1, normalize="valid")
    )


def test_a_new_parameter_value_never_recompiles(family):
    scheduled, launches = module(family, backend="triton"), set()
    y_pred, target = torch.zeros(9, requires_grad=True), torch.zeros(9)
    for factor in (1, 0.5, 1 / 1.3):
        for name, value in zip(names(family), usual(family), strict=True):
            setattr(scheduled, name, value * factor)
        launches.update(offline.launches_of(lambda: scheduled(y_pred, target).backward()))
    assert len(launches) == 1


def test_a_parameter_may_change_its_kind():
    huber, y_pred, target = fusedloss.WeightedHuberLoss(), torch.zeros(1), torch.full((1,), 4.0)
    for delta, stored, learned in [(torch.nn.Parameter(torch.tensor(2.0)), 1, 1), (torch.tensor(2.0), 1, 0), (2, 0, 0)]:
        huber.delta = delta
        assert huber(y_pred, target) == 6
        assert (len(huber.state_dict()), len(list(huber.parameters()))) == (stored, learned)
    assert repr(huber) == "WeightedHuberLoss(delta=2.0, reduction='mean')"


def test_cauchy_scale_is_c():
    cauchy = fusedloss.CauchyLoss(scale=2.0)
    assert cauchy.c == 2
    cauchy.scale = 3.0
    assert cauchy.c == cauchy.scale == 3


def saved_and_loaded(original):
    file = io.BytesIO()
    torch.save(original, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        saved_and_loaded,
        torch.nn.Module.half,
        lambda m: m.to("cpu", torch.bfloat16),
        lambda m: torch.nn.Sequential(m).double().float()[0],
    ],
)
@pytest.mark.parametrize("name", MODULES)
def test_copies_and_casts_change_nothing(name, convert):
    original, y_pred, target = MODULES[name](), torch.randn(6, 3, requires_grad=True), torch.randn(6, 3)
    expected = original(y_pred, target)
    expected = expected, torch.autograd.grad(expected * 3, y_pred)
    found = convert(original)(y_pred, target)
    torch.testing.assert_close((found, torch.autograd.grad(found * 3, y_pred)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODULES)
def test_state_moves_with_the_module(name):
    moved = MODULES[name]().to("meta", torch.float16)
    assert moved(torch.empty(4, 2, device="meta"), torch.empty(4, 2, device="meta")).is_meta
    assert not any("hint" in key for key in moved.state_dict())


@pytest.mark.parametrize("name", MODULES)
def test_threads_may_share_a_module(name):
    shared = MODULES[name]()

    def gradient(i):
        y_pred = torch.linspace(-3, 3, 20 + 2 * (i % 7)).view(-1, 2).requires_grad_()
        return torch.autograd.grad(shared(y_pred, torch.zeros_like(y_pred)) * (1 + i // 9 % 3), y_pred)[0]

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(gradient, range(300)))
    assert all(torch.equal(x, gradient(i)) for i, x in enumerate(found))


def test_a_stored_tensor_parameter_loads_into_a_module_built_with_a_number():
    fresh = torch.nn.Sequential(fusedloss.WeightedHuberLoss())
    fresh.load_state_dict(torch.nn.Sequential(fusedloss.WeightedHuberLoss(delta=torch.tensor(0.5))).state_dict())
    assert fresh[0].delta == 0.5


def test_setting_a_buffer_keeps_an_averaged_copy_in_step():
    original = fusedloss.QuantileHuberLoss(torch.tensor(0.9), torch.tensor(2.0))
    averaged = torch.optim.swa_utils.AveragedModel(original)
    original.quantile = torch.tensor(0.75)
    averaged.update_parameters(original)
    assert (averaged.module.quantile, averaged.module.delta) == (0.75, 2)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x

    def right_inverse(self, x):
        return x / 2


def test_a_parametrized_scale():
    cauchy = fusedloss.CauchyLoss(scale=torch.nn.Parameter(torch.tensor(1.0)))
    torch.nn.utils.parametrize.register_parametrization(cauchy, "c", Doubled())
    cauchy.c = torch.tensor(3.0)
    assert [p.item() for p in cauchy.parameters()] == [1.5]
    torch.testing.assert_close(cauchy(torch.zeros(1), torch.full((1,), 3.0)), torch.tensor(2.0).log())


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: torch.optim.swa_utils.AveragedModel(m).module,
        lambda m: copy.deepcopy(torch.nn.Sequential(m))[0],
    ],
)
@pytest.mark.parametrize("name", MODULES)
def test_a_copy_of_a_compiled_module_runs_itself(name, duplicate):
    original, y_pred, target = MODULES[name](), torch.randn(6, 3, requires_grad=True), torch.randn(6, 3)
    original.compile(backend="eager")
    clone, expected = duplicate(original), MODULES[name]()
    clone.reduction = expected.reduction = "sum"
    value = clone(y_pred, target)
    value.backward()
    assert value == expected(y_pred, target) and all(x.grad is not None for x in clone.parameters())
    assert duplicate is copy.copy or all(x.grad is None for x in original.parameters())


def test_a_copy_keeps_the_wrapper_of_torch_compile():
    original = torch.compile(fusedloss.AdaptiveRobustLoss(), backend="eager")
    assert list(copy.deepcopy(original).state_dict()) == list(original.state_dict())


def test_a_parametrized_module_is_copied_and_reset():
    cauchy = fusedloss.CauchyLoss(torch.nn.Parameter(torch.tensor(2.0)))
    torch.nn.utils.parametrize.register_parametrization(cauchy, "c", Doubled())
    cauchy.compile(backend="eager")
    clone = copy.deepcopy(cauchy)
    clone.c = torch.tensor(3.0)
    torch.testing.assert_close(clone(torch.zeros(1), torch.full((1,), 3.0)), torch.tensor(2.0).log())
    clone.reset_parameters()
    assert clone.c == cauchy.c == 2


def cubed(self, r):
    return r.abs() ** 3


@pytest.mark.parametrize("way", ["subclass", "mixin", "assignment"])
@pytest.mark.parametrize("method", ["rho", "psi"])
@pytest.mark.parametrize("cls", [fusedloss.CauchyLoss, fusedloss.AdaptiveRobustLoss, fusedloss.CVaRLoss])
def test_a_curve_that_forward_would_ignore_is_refused(cls, method, way):
    if way == "assignment":
        own = cls()
        setattr(own, method, lambda r: cubed(own, r))
    elif way == "mixin":
        own = type("Own", (type("Mixin", (), {method: cubed}), cls), {})()
    else:
        own = type("Own", (cls,), {method: cubed})()
    with pytest.raises(TypeError, match=f"has its own {method}, which the inherited forward would ignore"):
        own(torch.zeros(2), torch.ones(2))
    if method == "rho":
        with pytest.raises(TypeError, match="has its own rho, which the inherited psi would ignore"):
            own.psi(torch.ones(2))
    if cls is fusedloss.CauchyLoss:
        with pytest.raises(TypeError, match=f"base_loss has its own {method}"):
            fusedloss.CVaRLoss(base_loss=own)


def test_an_adaptive_scale_that_forward_would_ignore_is_refused():
    class Own(fusedloss.AdaptiveRobustLoss):
        scale = property(lambda self: self.latent_scale.exp())

    with pytest.raises(TypeError, match="Own has its own scale"):
        Own()(torch.zeros(2), torch.ones(2))


def test_a_subclass_may_use_its_own_rho_in_its_own_forward():
    class Own(fusedloss.WeightedMSELoss):
        def rho(self, r):
            return 2 * super().rho(r)

        def forward(self, y_pred, target):
            return self.rho(target - y_pred).sum()

    assert Own()(torch.zeros(1), torch.full((1,), 3.0)) == 18


@pytest.mark.parametrize("method", ["forward", "__call__"])
@pytest.mark.parametrize("cls", [fusedloss.WeightedHuberLoss, fusedloss.nn.HuberLoss, torch.nn.HuberLoss])
def test_cvar_takes_a_subclass_unless_it_computes_something_else(cls, method):
    y_pred, target = torch.zeros(2), torch.tensor([1.0, 4.0])
    assert fusedloss.CVaRLoss(0.5, type("Renamed", (cls,), {})(delta=2.0))(y_pred, target) == 6
    with pytest.raises(TypeError, match=f"base_loss has its own {method}.*functional.cvar"):
        fusedloss.CVaRLoss(0.5, type("Own", (cls,), {method: lambda self, a, b: a - b})())


@pytest.mark.parametrize("name", ["rho", "forward"])
def test_cvar_refuses_an_override_that_is_assigned_later(name):
    base = fusedloss.CauchyLoss()
    worst = fusedloss.CVaRLoss(0.5, base)
    setattr(base, name, torch.abs)
    with pytest.raises(TypeError, match=f"base_loss has its own {name}"):
        worst(torch.zeros(2), torch.ones(2))
