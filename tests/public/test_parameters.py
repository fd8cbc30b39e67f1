"""The shapes, devices and end values that parameters, masks and weights may have."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedloss
from fusedloss import AdaptiveRobustLoss, CVaRLoss, functional, special

from ..families import loss, module, names, usual


def outcome(function, *tensors):
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    value = function(*leaves)
    gradients = torch.autograd.grad(value.sum() * 3, [x for x in leaves if x.requires_grad])
    return value, [gradient.flatten() for gradient in gradients]


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}], ids=str)
@pytest.mark.parametrize(("shape", "single"), [((4, 3), (1,)), ((4,), (1, 1, 1)), ((), (1,))], ids=str)
def test_a_parameter_of_one_element_fits_any_rank(shape, single, options, backend):
    def call(y_pred, target, c):
        return functional.cauchy_loss(y_pred, target, c, **options, backend=backend)

    tensors = torch.randn(shape), torch.randn(shape)
    torch.testing.assert_close(
        outcome(call, *tensors, torch.full(single, 0.7)), outcome(call, *tensors, torch.tensor(0.7))
    )


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("shape", [(6,), (6, 2), ()], ids=str)
@pytest.mark.parametrize("build", [fusedloss.CauchyLoss, lambda **o: CVaRLoss(0.5, **o)], ids=["mean", "tail"])
def test_trailing_axes_of_size_1_are_ignored(build, shape, backend):
    y_pred, target, weights = torch.rand(3, *shape)
    mask, criterion = target > 0.2, build(backend=backend)
    found = outcome(criterion, y_pred, target, mask[..., None, None], weights[..., None])
    torch.testing.assert_close(found, outcome(criterion, y_pred, target, mask, weights))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "tensor"])
@pytest.mark.parametrize("level", [0.0, 1.0])
@pytest.mark.parametrize(
    ("name", "rho", "psi"), [("quantile", 3, 1), ("expectile", 18, 12), ("quantile_huber", 2.5, 1)]
)
def test_a_level_of_0_or_1_counts_one_side(name, rho, psi, level, kind, backend):
    def call(r):
        return loss(name, torch.zeros(2), r, kind(level), reduction="none", backend=backend)

    value, (gradient,) = outcome(call, torch.tensor([-3.0, 3.0]))
    assert value.tolist() == [rho * (1 - level), rho * level]
    assert gradient.tolist() == [-3 * psi * (1 - level), 3 * psi * level]


class Transfers(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU. The meta device stands in for one."""

    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            if not kwargs.get("non_blocking"):
                self.blocking.append(f"to {kwargs['device']}")
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device=kwargs["device"])
        return operator(*args, **kwargs)


META = torch.empty(4, 3, device="meta")


def test_a_0d_cpu_parameter_goes_with_any_device(family):
    parameters = [torch.tensor(x, dtype=torch.float64) for x in usual(family)]
    criterion = module(family, **dict(zip(names(family), parameters, strict=True)))
    with Transfers() as transfers:
        results = [loss(family, META, META, *parameters), criterion(META, META), CVaRLoss(0.5, criterion)(META, META)]
        results += [criterion.rho(META), criterion.psi(META), special.huber(torch.tensor(1.0), META)]
    assert all(x.is_meta and x.dtype == torch.float32 for x in results) and not transfers.blocking


@pytest.mark.parametrize("shape", [(), (1, 3)], ids=str)
@pytest.mark.parametrize("home", ["cpu", "meta"])
def test_only_a_gradient_for_the_cpu_makes_an_adaptive_step_wait(home, shape):
    criterion = AdaptiveRobustLoss(learn_scale=False, shape=shape).to(home)
    with Transfers() as transfers:
        value = criterion(META.clone().requires_grad_(), META)
        assert value.is_meta and not transfers.blocking
        value.backward()
    assert transfers.blocking == (["to cpu"] if home == "cpu" else [])
    assert criterion.latent_alpha.grad.device.type == home


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (1, 3)], ids=str)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_adaptive_loss_on_either_device_gives_the_same(backend, shape):
    y_pred, target = torch.randn(2, 50, 3, device="cuda")
    left, moved = (AdaptiveRobustLoss(0.7, shape=shape, backend=backend).to(home) for home in ("cpu", "cuda"))
    for criterion in (left, moved):
        criterion(y_pred, target).backward()
    torch.testing.assert_close(*([x.grad.cpu() for x in criterion.parameters()] for criterion in (left, moved)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        left(y_pred, target)
        moved(y_pred, target).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    "wrap", [lambda base, **_: base, lambda base, **o: CVaRLoss(0.5, base, **o)], ids=["mean", "tail"]
)
def test_parameters_in_the_call_replace_the_modules_for_that_call(family, wrap, backend):
    criterion = wrap(module(family, backend=backend), backend=backend)
    y_pred, target = torch.randn(2, 6, 5)
    before = criterion(y_pred, target)
    # A tail's `alpha` is its own fraction.
    for name in set(names(family)) - ({"alpha"} if isinstance(criterion, CVaRLoss) else set()):
        for value in (0.45, torch.nn.Parameter(torch.rand(6, 1))):
            found = criterion(y_pred, target, **{name: value})
            expected = wrap(module(family, **{name: value}, backend=backend), backend=backend)(y_pred, target)
            assert found == expected != before
        assert torch.equal(*(torch.autograd.grad(x, value)[0] for x in (found, expected)))
    assert criterion(y_pred, target) == before and not criterion.state_dict()


def test_a_tails_call_takes_its_fraction_and_the_parameter_of_a_named_base():
    y_pred, target = torch.randn(2, 8, 3)
    assert CVaRLoss(0.9, "huber")(y_pred, target, alpha=0.25, delta=0.3) == CVaRLoss(0.25, "huber", 0.3)(y_pred, target)
    barron = fusedloss.BarronLoss()
    assert CVaRLoss(0.9, barron)(y_pred, target, alpha=0.25) == CVaRLoss(0.25, barron)(y_pred, target)


def test_cauchys_parameter_has_both_names_in_the_call():
    y_pred, target = torch.randn(2, 8)
    assert fusedloss.CauchyLoss()(y_pred, target, scale=0.3) == functional.cauchy_loss(y_pred, target, 0.3)


@pytest.mark.parametrize(
    ("criterion", "given", "error", "message"),
    [
        (fusedloss.WeightedHuberLoss(), {"c": 1.0}, TypeError, "unexpected keyword argument 'c'.* are delta"),
        (fusedloss.WeightedHuberLoss(), {"reduction": "sum"}, TypeError, "unexpected keyword argument 'reduction'"),
        (fusedloss.WeightedMSELoss(), {"delta": 1.0}, TypeError, "'delta'; its loss has no parameters"),
        (CVaRLoss(0.5, "huber"), {"c": 1.0}, TypeError, "CVaRLoss got an unexpected keyword argument 'c'"),
        (AdaptiveRobustLoss(), {"latent_alpha": 1.0}, TypeError, "are alpha, scale"),
        (fusedloss.WeightedHuberLoss(), {"delta": None}, TypeError, "delta must be a real number"),
        (fusedloss.WeightedHuberLoss(), {"delta": -1}, ValueError, "delta must be positive"),
        (fusedloss.WeightedHuberLoss(), {"delta": torch.ones(3)}, ValueError, "delta must have one element, or"),
        (fusedloss.CauchyLoss(), {"c": 1.0, "scale": 1.0}, ValueError, "scale is another name for c"),
        (CVaRLoss(), {"alpha": 2}, ValueError, "alpha must be above 0"),
        (AdaptiveRobustLoss(), {"alpha": -1}, ValueError, "alpha must be from 0 to 2"),
        (AdaptiveRobustLoss(), {"scale": 0}, ValueError, "scale must be positive"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_parameters_in_the_call_are_refused(criterion, given, error, message):
    with pytest.raises(error, match=message):
        criterion(torch.zeros(4, 3), torch.ones(4, 3), **given)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("name", ["alpha", "scale"])
def test_the_adaptive_likelihood_follows_a_parameter_in_the_call(name, backend):
    y_pred, target, given = torch.rand(3, 4, 3, dtype=torch.float64) + 0.1
    criterion = AdaptiveRobustLoss(reduction="none", shape=(1, 3), backend=backend).double()
    initial = {"alpha_init": criterion.alpha.detach(), "scale_init": criterion.scale.detach()}
    for value in (given, 0.7, torch.full((1, 1, 1), 0.7, dtype=torch.float64)):
        start = initial | {f"{name}_init": given if value is given else 0.7}
        fixed = AdaptiveRobustLoss(**start, learn_alpha=False, learn_scale=False, reduction="none")
        torch.testing.assert_close(criterion(y_pred, target, **{name: value}), fixed(y_pred, target))
    assert torch.autograd.gradcheck(
        lambda x: criterion(y_pred, target, **{name: x}), given.clone().requires_grad_(), fast_mode=True
    )

    given[0, :2] = torch.tensor([torch.nan, -1.0])
    mask = given > 0
    assert torch.equal(criterion(y_pred, target, **{name: given}).isnan(), ~mask)
    criterion(y_pred, target, mask, **{name: given.requires_grad_()}).sum().backward()
    assert torch.equal(given.grad == 0, ~mask) and getattr(criterion, f"latent_{name}").grad is None


@pytest.mark.parametrize("criterion", [fusedloss.CauchyLoss(), CVaRLoss(0.5, "log_cosh"), AdaptiveRobustLoss()])
def test_parameters_in_the_call_compile(criterion):
    def call(y_pred, target, scale):
        return criterion(y_pred, target, scale=scale)

    tensors = torch.randn(4, 3), torch.randn(4, 3), torch.rand(4, 1) + 0.5
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, *tensors), outcome(call, *tensors))
