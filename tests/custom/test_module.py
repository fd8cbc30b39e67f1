"""`CustomLoss` under the rules that hold for every loss, and as a module."""

import contextlib
import copy
import functools
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import fusedloss
from fusedloss import CustomLoss, CVaRLoss
from fusedloss.testing import assert_matches_reference

from ..calls import make_call
from .formulas import berhu, pole, student


def gradients(value, *variables, **options):
    return [value, *torch.autograd.grad(value.sum(), variables, **options)]


@pytest.mark.parametrize("c_shape", [(), (6, 1), (6, 20)], ids=str)
@pytest.mark.parametrize("options", [{}, {"dim": 1}, {"reduction": "none"}], ids=str)
def test_a_dropped_element_adds_exactly_0_though_rho_has_a_pole(options, c_shape, backend, device, small_tiles):
    y_pred, target = torch.randn(2, 6, 20, dtype=torch.float64)
    mask, weights = torch.rand(6, 20) < 0.7, torch.rand(6, 20, dtype=torch.float64) * (torch.rand(6, 20) < 0.7)
    kept = mask & (weights != 0)
    y_pred.requires_grad_()
    c = torch.rand(c_shape, dtype=torch.float64, requires_grad=True)
    target = torch.where(kept, target, y_pred.detach() + torch.tensor([0, 0, math.nan, math.inf]).repeat(5))
    terms = pole(torch.where(kept, target - y_pred, 1), c) * weights * kept
    dim = options.get("dim")
    expected = terms if "reduction" in options else terms.sum(dim) / (weights * kept).sum(dim)
    found = gradients(CustomLoss(pole, **options, backend=backend, c=c)(y_pred, target, mask, weights), y_pred, c)
    torch.testing.assert_close(found, gradients(expected, y_pred, c))
    assert not found[1][~kept].any()


def test_items_outside_the_tail_may_lie_at_the_pole(backend, device):
    y_pred, target = torch.zeros(4, requires_grad=True), torch.tensor([0, 4.0, 0, 0.5])
    c = torch.tensor(2.0, requires_grad=True)
    loss = CVaRLoss(0.25, CustomLoss(lambda r, c: c * r.abs().log(), c=c), over="element", backend=backend)
    expected = [torch.tensor(math.log(16)), torch.tensor([0, -0.5, 0, 0]), torch.tensor(math.log(4))]
    torch.testing.assert_close(gradients(loss(y_pred, target), y_pred, c), expected)


def test_higher_and_forward_derivatives_ignore_dropped_elements(backend, device):
    y_pred, c = torch.tensor([0, 0.5, -1, 2.0]).double(), torch.tensor(0.7).double()
    weights, mask = torch.rand(4).double() + 0.5, y_pred != 0
    loss = CustomLoss(pole, backend=backend, c=1.0)
    inputs = [x.requires_grad_() for x in (y_pred, c, weights)]

    def value(y_pred, c, weights):
        return loss(y_pred, torch.zeros_like(y_pred), mask, weights, c=c)

    assert torch.autograd.gradcheck(value, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("rho", [lambda r: r.tanh().exp() * r, lambda r: r**3 / (1 + r.detach() ** 2)])
def test_second_derivatives_are_autograds(rho):
    r = torch.randn(5, dtype=torch.float64)
    found = torch.func.hessian(lambda r: CustomLoss(rho, "sum")(0 * r, r))(r)
    torch.testing.assert_close(found, torch.func.hessian(lambda r: rho(r).sum())(r))


def test_any_value_is_valid(backend, device):
    loss, r = CustomLoss(lambda r, c: r * r / c + c**0.5, "none", backend=backend, c=1), torch.tensor([1.0, 2.0])
    for c in 0, -4.0, math.inf, 1e300:
        expected = r * r / torch.tensor(c).float() + torch.tensor(c).float().sqrt()
        for given in c, torch.tensor(c):
            torch.testing.assert_close(loss(0 * r, r, c=given), expected, equal_nan=True)
    flat = CustomLoss(lambda r, c: torch.where(r < c, r, c), "none", backend=backend, c=torch.tensor([math.nan, 1]))
    torch.testing.assert_close(flat(0 * r, r), torch.tensor([math.nan, 1]), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        ("transposed y_pred, elementwise", torch.float16),
        ("channels last", torch.float32),
        ("a parameter for each element", torch.bfloat16),
        ("worst samples", torch.float64),
    ],
    ids=str,
)
def test_layouts_dtypes_and_options(call, dtype, engine, device):
    like, inputs = make_call("cauchy", dtype, call, engine)
    if isinstance(like, CVaRLoss):
        loss = CVaRLoss(0.2, CustomLoss(student, log_scale=0.3, nu=3), over=like.over, backend=engine)
    else:
        options = {"dim": like.dim, "normalize": like.normalize, "backend": engine}
        loss = CustomLoss(student, like.reduction, **options, log_scale=0.3, nu=like.c)
    assert_matches_reference(loss, **inputs)


def test_parameters_are_state():
    def make(value):
        return CustomLoss(student, log_scale=nn.Parameter(torch.full((1, 3), value)), nu=torch.tensor(3 + value))

    saved, loaded, r = make(0.5), make(0.0), torch.randn(4, 3)
    assert [name for name, _ in saved.named_parameters()] == ["log_scale"]
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded.rho(r), student(r, torch.tensor(0.5), 3.5))
    loaded.reset_parameters()
    loaded.nu = 7
    torch.testing.assert_close(loaded.psi(r), 8 * r / (7 + r * r))
    with pytest.raises(TypeError, match="nu"):
        loaded.nu = "7"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_lambda_works_on_its_own(duplicate, backend, device):
    loss, r = CustomLoss(lambda r, c: c * r**4, backend=backend, c=2.0), torch.ones(3)
    loss(r, 0 * r)
    other = duplicate(loss)
    other.c = torch.tensor(3.0)
    assert (loss(r, 0 * r), other(r, 0 * r), list(other.state_dict())) == (2, 3, ["c"])


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(torch.device, "meta"),
        functools.partial(torch.autograd.set_detect_anomaly, True),
        functools.partial(torch.autograd.graph.saved_tensors_hooks, torch.Tensor.half, torch.Tensor.float),
        FakeTensorMode,
    ],
)
def test_what_is_in_force_at_construction_leaves_no_mark(context):
    state = torch.get_rng_state()
    with context():
        loss = CustomLoss(student, log_scale=0.0, nu=3.0)
    assert loss.family.definition == CustomLoss(student, log_scale=0.0, nu=3.0).family.definition
    assert torch.equal(state, torch.get_rng_state())


def test_meta_tensors_give_a_shape():
    y_pred = torch.empty(4, 3, device="meta", requires_grad=True)
    assert CustomLoss(berhu, dim=1, c=0.5)(y_pred, y_pred.detach()).shape == (4,)


def test_explain_names_the_function(engine, device):
    with fusedloss.explain() as calls:
        CustomLoss(berhu, backend=engine, c=0.5)(torch.zeros(3), torch.ones(3))
    assert [(call.engine, call.reason) for call in calls] == [("cpu" if engine == "auto" else "triton", "")]
    assert "berhu" in str(calls)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_whole_with_one_graph_for_all_sizes_and_values(compiler):
    torch.compiler.reset()
    first, second = CustomLoss(pole, c=1.0), CustomLoss(berhu, c=0.5)

    def step(y_pred, target, c):
        return first(y_pred, target, y_pred != target, c=c) + second(y_pred, target) + second(y_pred, -target)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler)
    for size in 5, 9:
        y_pred, target, c = torch.randn(size), torch.randn(size), torch.rand((), requires_grad=True)
        y_pred[0] = target[0]
        y_pred.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile") if size == 9 else contextlib.nullcontext():
            found = gradients(compiled(y_pred, target, c), y_pred, c)
        torch.testing.assert_close(found, gradients(step(y_pred, target, c), y_pred, c))


def test_one_compiled_function_tells_two_formulas_apart(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda loss, r: loss(0 * r, r), fullgraph=True, backend="aot_eager")
    losses = [CustomLoss(lambda r, n=n: r * int(n), backend=backend) for n in "23"]
    assert [compiled(loss, torch.ones(4)).item() for loss in losses] == [2, 3]


@pytest.mark.parametrize("strict", [False, True])
def test_exported_with_its_gradients(strict):
    loss = CustomLoss(pole, c=nn.Parameter(torch.tensor(0.7)))
    y_pred, target = torch.tensor([0, 1.0, -2], requires_grad=True), torch.zeros(3)
    arguments = y_pred, target, y_pred != 0
    program = torch.export.export(loss, arguments, strict=strict).module()
    torch.testing.assert_close(
        gradients(program(*arguments), y_pred, program.c), gradients(loss(*arguments), y_pred, loss.c)
    )


@pytest.mark.slow
def test_another_process_loads_it_and_makes_one_without_the_compiler():
    script = """
import pickle, sys, torch, fusedloss
r = torch.ones(2, requires_grad=True)
for loss in pickle.loads(sys.stdin.buffer.read()), fusedloss.CustomLoss(lambda r: r.tanh() * 0 + 5 * r * r):
    print(torch.autograd.grad(loss(r, torch.zeros(2)), r)[0].tolist(), "torch._dynamo" in sys.modules)
"""
    stored = pickle.dumps(CustomLoss(lambda r, c: c * r * r, c=3.0))
    done = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True, check=True)
    assert done.stdout.decode().splitlines() == ["[3.0, 3.0] False", "[5.0, 5.0] False"]


def test_samples_count_an_element_of_weight_0_but_none_that_is_masked(backend, device):
    target, weights = torch.tensor([[0, 1.0, 2], [4, 0, 0.5]]), torch.tensor([[1, 0, 2.0], [1, 1, 0]])
    y_pred, mask = torch.zeros(2, 3, requires_grad=True), target != 0
    loss, samples = CustomLoss(pole, backend=backend, c=0.7)(y_pred, target, mask, weights, return_samples=True)
    terms = pole(torch.where(mask, target - y_pred, 1), 0.7) * mask
    torch.testing.assert_close(samples, terms.detach().sum(1) / 2)
    torch.testing.assert_close(gradients(loss, y_pred), gradients((terms * weights).sum() / 3, y_pred))


def test_as_the_base_of_a_norm(backend, device):
    y_pred, target, mask = torch.randn(9, 3, requires_grad=True), torch.randn(9, 3), torch.arange(9) > 1
    target[0], target[1], c = y_pred[0].detach(), math.nan, torch.tensor(0.7, requires_grad=True)
    found = fusedloss.NormLoss(CustomLoss(pole, c=c), backend=backend)(y_pred, target, mask)
    expected = pole((target[2:] - y_pred[2:]).norm(dim=1), c).mean()
    torch.testing.assert_close(gradients(found, y_pred, c), gradients(expected, y_pred, c))


def test_an_exact_hit_of_a_norm_has_no_gradient_though_the_slope_is_infinite(backend, device):
    y_pred, target = torch.zeros(2, 2, requires_grad=True), torch.tensor([[0, 0], [0, 4.0]])
    found = fusedloss.NormLoss(CustomLoss(torch.sqrt), reduction="sum", backend=backend)(y_pred, target)
    torch.testing.assert_close(gradients(found, y_pred), [torch.tensor(2.0), torch.tensor([[0, 0], [0, -0.25]])])


def test_as_the_base_of_a_trimmed_loss(backend, device):
    y_pred, target = torch.zeros(4, requires_grad=True), torch.tensor([0.5, 0, -2, 3])
    c = torch.tensor(0.7, requires_grad=True)
    loss = fusedloss.TrimmedLoss(0.25, CustomLoss(lambda r, c: c / r.abs() - 1, c=c), over="element", backend=backend)
    expected = (c / (target - y_pred)[[0, 2, 3]].abs() - 1).mean()
    torch.testing.assert_close(gradients(loss(y_pred, target), y_pred, c), gradients(expected, y_pred, c))


def test_as_the_loss_of_a_linear_head(backend, device):
    head = fusedloss.LinearLoss(3, 4, CustomLoss(berhu, backend=backend, c=nn.Parameter(torch.tensor(0.7))))
    hidden, target, variables = torch.randn(6, 3), torch.randn(6, 4), list(head.parameters())
    expected = berhu(target - head.predict(hidden), head.loss.c).mean()
    torch.testing.assert_close(gradients(head(hidden, target), *variables), gradients(expected, *variables))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_kernels_run_under_compile_with_their_eager_bits(compiler, device):
    torch.compiler.reset()
    loss = pickle.loads(pickle.dumps(CustomLoss(student, backend="triton", log_scale=0.0, nu=3.0)))
    y_pred, target, log_scale = (torch.randn(50, requires_grad=True) for _ in range(3))
    compiled = torch.compile(loss, fullgraph=True, backend=compiler)
    found, expected = (gradients(f(y_pred, target, log_scale=log_scale), y_pred, log_scale) for f in (compiled, loss))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_under_compile_an_unsupported_operator_is_traced_unless_the_kernels_must_run():
    torch.compiler.reset()
    r = torch.randn(5)
    auto, kernels = (CustomLoss(torch.atan, backend=backend) for backend in ("auto", "triton"))
    torch.testing.assert_close(torch.compile(auto, fullgraph=True, backend="aot_eager")(0 * r, r), r.atan().mean())
    with pytest.raises(ValueError, match="atan"):
        torch.compile(kernels, fullgraph=True, backend="aot_eager")(0 * r, r)
