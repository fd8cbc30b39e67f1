"""Under `torch.compile`, backend="triton" runs the kernels through operators, with the bits of an eager call."""

import gc

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import fusedloss
from bench.analysis import traffic
from fusedloss import dispatch, functional
from fusedloss.fused import operators

from .test_compile import batch

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.parametrize("backend", ["triton"])]


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    dispatch.forget()


def outcome(loss, *inputs, learned=(0,)):
    inputs = [x.detach().requires_grad_() if i in learned else x for i, x in enumerate(inputs)]
    value = loss(*inputs)
    variables = [*(inputs[i] for i in learned), *getattr(loss, "parameters", list)()]
    return value, torch.autograd.grad(value, variables, torch.full_like(value, 0.3))


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


LOSSES = {
    "mean": lambda b: fusedloss.CauchyLoss(0.7, backend=b),
    "elementwise": lambda b: fusedloss.WeightedHuberLoss("none", backend=b),
    "slices": lambda b: fusedloss.BarronLoss(dim=[1], normalize="valid", backend=b),
    "learned parameter": lambda b: fusedloss.TukeyBiweightLoss(torch.nn.Parameter(torch.ones(1, 6)), "sum", backend=b),
    "learned denominator": lambda b: fusedloss.LogCoshLoss(normalize=torch.nn.Parameter(torch.tensor(7.0)), backend=b),
    "adaptive": lambda b: fusedloss.AdaptiveRobustLoss(shape=(1, 6), backend=b),
    "fixed shape": lambda b: fusedloss.AdaptiveRobustLoss(learn_alpha=False, backend=b),
    "symbolic denominator": lambda b: lambda y, t, m, w: functional.l1_loss(y, t, m, w, normalize=len(y), backend=b),
}


@pytest.mark.parametrize("name", LOSSES)
def test_one_graph_serves_all_sizes_with_the_eager_bits(name, backend):
    loss = LOSSES[name](backend)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for size, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = batch(size)
        with torch.compiler.set_stance(stance):
            found = outcome(compiled, *inputs, learned=(0, 1, 3))
        assert_same_bits(found, outcome(loss, *inputs, learned=(0, 1, 3)))


def test_layouts_autocast_curves_and_empty_inputs(backend):
    each = fusedloss.CauchyLoss(reduction="none", backend=backend)

    def step(y_pred, target):
        with torch.autocast(y_pred.device.type):
            return each(y_pred, target) * each.psi(target)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
    y_pred, target = torch.randn(2, 3, 4, 5).bfloat16()
    for inputs in [(y_pred.permute(2, 0, 1), target.permute(2, 0, 1)), (y_pred[:1], target), (y_pred[:0], target[:0])]:
        assert_same_bits(outcome(compiled, *inputs), outcome(step, *inputs))
    with torch.inference_mode():
        assert_same_bits(compiled(y_pred, target), step(y_pred, target))


@pytest.mark.parametrize("name", ["mean", "adaptive"])
def test_backward_is_right_without_the_early_gradient(name, backend):
    loss, inputs = LOSSES[name](backend), batch(7)
    compiled, expected = torch.compile(loss, backend="aot_eager", fullgraph=True), outcome(loss, *inputs)
    y_pred, upstream = inputs[0].requires_grad_(), torch.tensor(0.3)

    def offloaded(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return compiled(*inputs)

    inside = torch.compile(lambda *x: checkpoint(loss, *x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    for run in (compiled, offloaded, inside, lambda *x: checkpoint(compiled, *x, use_reentrant=False)):
        value = run(*inputs)
        for _ in range(2):
            gradients = torch.autograd.grad(value, [y_pred, *loss.parameters()], upstream, retain_graph=True)
            assert_same_bits((value, gradients), expected)
            gradients[0].zero_()
    del value
    gc.collect()
    assert not operators._parked


def test_errors_keep_their_words_and_export_needs_no_operator(backend):
    x = torch.randn(4)
    with pytest.raises(ValueError, match="c must be positive"):
        torch.compile(lambda x: functional.cauchy_loss(x, x, -1.0, backend=backend), backend="eager")(x)
    assert "fusedloss" not in torch.export.export(fusedloss.CauchyLoss(backend=backend), (x, x + 1)).graph_module.code


@pytest.mark.interpreted
def test_each_compiled_term_has_its_own_prediction(backend):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def terms(y_pred, target):
        return sum(c * functional.huber_loss(y_pred, target, backend=backend) for c in (3, 0.1, 7))

    y_pred, target = torch.randn(2**12, requires_grad=True), torch.randn(2**12)
    steps = [traffic.count(lambda: terms(y_pred, target).backward()).requested / 2**12 for _ in range(3)]
    assert steps[-1] == pytest.approx(12 + 12 + 20, abs=0.2)


@pytest.mark.slow
def test_inductor_adds_no_kernel_and_no_copy(backend):
    loss, (y_pred, *rest) = fusedloss.CauchyLoss(backend=backend), batch(700)
    compiled, y_pred = torch.compile(loss, fullgraph=True, dynamic=True), y_pred.requires_grad_()

    def step():
        value = compiled(y_pred, *rest)
        (run,) = operators._parked.values()
        address = run.ticket.early.gradients["y_pred"].data_ptr()
        value.backward()
        assert y_pred.grad.data_ptr() == address

    sources = run_and_get_code(step)[1]
    assert len(sources) == 2 and not any(
        "async_compile." in x.partition("async_compile.wait")[0].partition("AsyncCompile()")[2] for x in sources
    )
    assert_same_bits(outcome(compiled, y_pred, *rest), outcome(loss, y_pred, *rest))
