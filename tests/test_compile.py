"""`torch.compile`, `torch.export` and the other tracers."""

import itertools
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fusedloss
from fusedloss import functional
from fusedloss.catalog import FAMILIES

from .families import INF, module, names, usual
from .test_derivatives import PAIRS
from .test_reference_range import SCALES, weighted_mse

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def outcome(loss, y_pred, *rest):
    variables = [y_pred.detach().requires_grad_(), *(p for p in getattr(loss, "parameters", list)())]
    value = loss(variables[0], *rest)
    return value, torch.autograd.grad(value.sum() * 3, variables)


def batch(size):
    y_pred, mask = torch.randn(size, 6), torch.rand(size, 6) < 0.8
    return y_pred, torch.randn(size, 6).masked_fill(~mask, math.nan), mask, torch.rand(size)


def assert_compiles_once(loss, compiler, change=lambda: None):
    compiled = torch.compile(loss, backend=compiler, fullgraph=True, dynamic=True)
    for size, stance in ((5, "default"), (9, "fail_on_recompile"), (14, "fail_on_recompile")):
        inputs = batch(size)
        with torch.compiler.set_stance(stance):
            found = outcome(compiled, *inputs)
        torch.testing.assert_close(found, outcome(loss, *inputs), rtol=1e-5, atol=1e-6)
        change()


@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "tensor"])
def test_every_family_compiles_to_one_graph(family, kind):
    loss = module(family, **{name: kind(x) for name, x in zip(names(family), usual(family), strict=True)})

    def schedule():
        for name in names(family) if kind is torch.tensor else ():
            setattr(loss, name, getattr(loss, name) * 0.9)

    assert_compiles_once(loss, "aot_eager", schedule)


@pytest.mark.slow
def test_a_dynamic_graph_may_use_each_formula_twice():
    """torch makes a symbol of a float that is read from a global, and cannot share it between autograd functions."""
    losses = [fusedloss.AdaptiveRobustLoss(), *(module(family) for family in FAMILIES)]

    def twice(y_pred, *rest):
        return sum(loss(y_pred * factor, *rest) for loss in losses for factor in (1, 2))

    assert_compiles_once(twice, "eager")


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.adaptive = fusedloss.AdaptiveRobustLoss(shape=(1, 6))
        self.tails = torch.nn.ModuleList([fusedloss.CVaRLoss(0.3, "tukey", c=4.0), fusedloss.CVaRLoss(over="element")])
        self.huber = fusedloss.nn.HuberLoss()

    def forward(self, y_pred, target, mask, weights):
        filled = target.nan_to_num()
        terms = [loss(y_pred, target, mask, weights) for loss in (self.adaptive, *self.tails)]
        terms += [self.huber(y_pred, filled), fusedloss.special.pseudo_huber(0.5, filled - y_pred).mean()]
        terms += [functional.cvar(y_pred, k=3), functional.log_cosh_loss(y_pred, filled, dim=1, normalize=2).sum()]
        terms += [functional.l1_loss(y_pred, filled, normalize=y_pred.shape[0])]
        return torch.stack(terms)


@pytest.mark.slow
def test_inductor_with_dynamic_shapes():
    assert_compiles_once(Everything(), "inductor")


class Tail(torch.nn.Module):
    def forward(self, x):
        return functional.cvar(x * x, k=3)


def assert_inductor_keeps(tails):
    """Each of `tails` ranks the squares of half-precision values, which Inductor would rather recompute than store."""

    def together(*inputs):
        return sum(tail(x) for tail, x in zip(tails, inputs, strict=True))

    compiled = torch.compile(together, fullgraph=True)
    for _ in range(20):
        # Neighbours are far enough apart that no rounding can change their order.
        values = [1.05 ** (torch.randperm(64)[:, None] - 60 + torch.rand(())) for _ in tails]
        inputs = [x.to((torch.bfloat16, torch.float16)[i % 2]).requires_grad_() for i, x in enumerate(values)]
        found, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, together))
        torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


@pytest.mark.slow
def test_inductor_differentiates_the_tail_that_it_ranked(device):
    exported = torch.export.export(Tail(), (torch.ones(64, 1, dtype=torch.bfloat16),))
    assert ("fusedloss" in str(exported.graph)) == (device.type == "cuda")
    samples, zero = fusedloss.CVaRLoss(3 / 64, "mae"), torch.zeros(1, 1, dtype=torch.float16)
    tails = [
        exported.run_decompositions({}).module(),
        Tail(),
        lambda x: functional.cvar(x * x, k=3, backend="torch"),
        lambda x: samples(x * x, zero),
        lambda x: checkpoint(lambda x: functional.cvar(x * x, mask=x > 0, k=3), x, use_reentrant=False),
    ]
    assert_inductor_keeps(tails)


@pytest.mark.slow
def test_a_memory_budget_changes_no_ranking():
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert_inductor_keeps([Tail()])


def test_a_compiled_tail_under_vmap():
    tails = torch.func.vmap(torch.func.grad(lambda x, mask: functional.cvar(x, 0.4, mask)))
    inputs = torch.randn(3, 9), torch.rand(3, 9) < 0.7
    torch.testing.assert_close(torch.compile(tails, backend="aot_eager", fullgraph=True)(*inputs), tails(*inputs))


@pytest.mark.slow
def test_a_compiled_mean_does_not_depend_on_the_scale_of_its_weights():
    compiled = torch.compile(functional.mse_loss, fullgraph=True)
    for dtype, r, w in SCALES:
        torch.testing.assert_close(*weighted_mse(dtype, r, w, mse=compiled), rtol=1e-5, atol=0)


def test_compiled_autograd_on_an_eager_loss(backend, monkeypatch):
    # The compiler would trace the function that poisons fresh buffers.
    monkeypatch.undo()
    adaptive = fusedloss.AdaptiveRobustLoss(backend=backend)
    for c in (1.0, 3.0):
        y_pred, target = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
        losses = adaptive, fusedloss.CauchyLoss(c, dim=1, backend=backend), fusedloss.CVaRLoss(0.5, backend=backend)
        eager, value = (sum(loss(y_pred, target).sum() for loss in losses) * c for _ in range(2))
        variables = [y_pred, *adaptive.parameters()]
        adaptive.zero_grad()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda value: value.backward(), backend="eager")(value)
        torch.testing.assert_close([x.grad for x in variables], torch.autograd.grad(eager, variables))


def test_compiled_cvar_uses_our_selection():
    counter = CompileCounterWithBackend("eager")
    torch.compile(fusedloss.CVaRLoss(), backend=counter, fullgraph=True)(*batch(5))
    assert "fusedloss.select" in str(counter.graphs[0].graph)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_values_and_gradients(strict):
    loss, size = Everything(), torch.export.Dim("size", min=2)
    exported = torch.export.export(loss, batch(5), dynamic_shapes=[{0: size}] * 4, strict=strict).module()
    inputs = batch(8)
    torch.testing.assert_close(outcome(exported, *inputs), outcome(loss, *inputs), rtol=1e-5, atol=1e-6)


def test_exported_gradients_are_the_analytic_ones(family):
    loss = module(family, reduction="none")
    inputs = torch.tensor([0.0, 1e-8, 1.3, -1e20, INF, math.nan]), torch.zeros(6)
    exported = torch.export.export(loss, inputs).module()
    torch.testing.assert_close(outcome(exported, *inputs), outcome(loss, *inputs), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["function", pytest.param("adaptive", marks=pytest.mark.slow), "CVaRLoss"])
def test_compiled_transforms(name):
    build, plain = PAIRS[name]
    y_pred, target = (torch.randn(4, 3, dtype=torch.float64) for _ in range(2))

    def derivatives(f):
        slope = torch.func.grad(lambda y: f(y, target))
        return lambda y: (torch.func.vmap(slope)(y[None]), torch.func.jvp(slope, (y,), (target,)))

    compiled = torch.compile(derivatives(build("auto")), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(y_pred), derivatives(plain)(y_pred))


def test_a_compiled_third_derivative():
    def third(y):
        slope = torch.func.grad(lambda y: functional.cauchy_loss(y, torch.zeros(())))
        return torch.func.grad(torch.func.grad(slope))(y)

    found = torch.compile(third, backend="aot_eager", fullgraph=True)(torch.tensor(0.5))
    assert found.item() == pytest.approx(4 * 0.5 * (0.25 - 3) / 1.25**3)


def test_an_exported_second_derivative():
    inputs = torch.tensor([0.0, 0.5, -3.0], dtype=torch.float64, requires_grad=True), torch.zeros(3)
    exported = torch.export.export(fusedloss.BarronLoss(0.5), inputs).module()
    assert torch.autograd.gradgradcheck(exported, inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_a_recorded_derivative_is_right_or_nan(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")

    class Cauchy(torch.nn.Module):
        def forward(self, r, c):
            return functional.cauchy_loss(r.new_zeros(2), r, c, torch.tensor([True, False]))

    inputs = torch.tensor([0.7, math.nan], requires_grad=True), torch.tensor(1.0, requires_grad=True)
    recorded = torch.jit.trace(Cauchy(), inputs) if tracer == "jit" else torch.export.export(Cauchy(), inputs).module()
    for path in itertools.product(range(2), repeat=4):
        found, expected = recorded(*inputs), Cauchy()(*inputs)
        for order, i in enumerate(path, 1):
            found, expected = (torch.autograd.grad(x.sum(), inputs[i], create_graph=True)[0] for x in (found, expected))
            assert (order > 2 and found.isnan().any()) or torch.allclose(found, expected, atol=1e-6), path[:order]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_tracers_bake_in_no_values(tracer):
    trace = (lambda f, x: make_fx(f)(*x)) if tracer == "make_fx" else getattr(torch.jit, "trace", None)
    if trace is None:
        pytest.skip("this torch has no jit.trace")

    def loss(*inputs):
        return functional.cauchy_loss(inputs[0], inputs[1], 2.0, *inputs[2:])

    traced, inputs = trace(loss, batch(5)), batch(5)
    torch.testing.assert_close(traced(*inputs), loss(*inputs))


@pytest.mark.parametrize("loss", [fusedloss.nn.HuberLoss(), fusedloss.CauchyLoss()], ids=["nn", "family"])
def test_sizes_that_depend_on_the_data(loss):
    class Selected(torch.nn.Module):
        def forward(self, y_pred, target):
            rows = (target > 0).nonzero()[:, 0]
            return loss(y_pred[rows], target[rows])

    exported = torch.export.export(Selected(), (torch.randn(9), torch.randn(9))).module()
    for inputs in ((torch.randn(9), torch.randn(9)), (torch.randn(9), -torch.ones(9))):
        torch.testing.assert_close(exported(*inputs), Selected()(*inputs), equal_nan=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_broadcasting_along_a_size_that_depends_on_the_data(backend):
    def loss(y_pred, target, rows):
        first = y_pred[:1]
        mean = functional.huber_loss(y_pred[rows], target[rows], first.abs(), weights=target[:1].abs(), backend=backend)
        return mean + functional.mse_loss(first, target[rows], reduction="none", backend=backend).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for count in (4, 1, 0):
        inputs = torch.randn(7, 3), torch.randn(7, 3), torch.arange(7) < count
        torch.testing.assert_close(outcome(compiled, *inputs), outcome(loss, *inputs))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_backward_knows_what_was_dropped(compiler, learns):
    """An infinite upstream gradient tells a dropped element from an exact hit, and from the least normal residual."""
    loss = fusedloss.WeightedHuberLoss(delta=torch.nn.Parameter(torch.tensor(1.0)) if learns else 1.0)
    target = torch.tensor([0.5, 0, torch.finfo().tiny, math.nan, 2, INF])
    mask, weights = torch.tensor([1, 1, 1, 0, 0, 1]).bool(), torch.tensor([3, 1, 1, 1, math.nan, 0])
    compiled = torch.compile(loss, backend=compiler, fullgraph=True)
    y_pred = torch.zeros(6, requires_grad=True)
    (finite,) = torch.autograd.grad(compiled(y_pred, target, mask, weights), y_pred, torch.tensor(5.0))
    torch.testing.assert_close(finite, torch.tensor([-1.5, 0, 0, 0, 0, 0]), rtol=1e-6, atol=1e-37)
    (infinite,) = torch.autograd.grad(compiled(y_pred, target, mask, weights), y_pred, torch.tensor(INF))
    assert infinite[0] == -INF and not infinite[1:3].isfinite().any() and not infinite[3:].any()


def test_a_compiled_graph_keeps_no_mask_for_backward():
    y_pred, target, _, weights = batch(64)
    compiled = torch.compile(
        lambda y_pred: functional.cauchy_loss(y_pred, target, mask=target.isfinite(), weights=weights),
        backend="aot_eager_decomp_partition",
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(y_pred.requires_grad_())
    assert {x.dtype for x in saved if x.numel() >= 64} == {torch.float32}


@pytest.mark.parametrize("normalize", ["weights", "valid"])
@pytest.mark.parametrize("mask_dtype", [torch.uint8, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_masks_and_weights_of_other_dtypes_compile(dtype, mask_dtype, normalize):
    y_pred, target, mask, weights = batch(5)
    mask = mask.to(mask_dtype) * (255 if mask_dtype == torch.uint8 else 1e-300)
    inputs = y_pred.to(dtype), target.to(dtype), mask, weights.double()
    loss = fusedloss.CauchyLoss(normalize=normalize)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(outcome(compiled, *inputs), outcome(loss, *inputs))
