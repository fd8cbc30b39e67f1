"""The Gaussian likelihood of `fusedloss.nn` against the installed torch, and its formulas on each backend."""

import math
import pickle
import random

import mpmath as mp
import pytest
import torch

import fusedloss
from bench.analysis import traffic
from fusedloss import dispatch, families, nn
from fusedloss.features import plain
from fusedloss.problem.inputs import Inputs
from fusedloss.testing import assert_matches_reference

from .test_drop_ins import DTYPES, Bundle, outcome, scripted_and_saved, trusting_only_its_class

OURS, THEIRS = nn.functional.gaussian_nll_loss, torch.nn.functional.gaussian_nll_loss


def data(*shape, dtype=torch.float32):
    input, target, spread = torch.randn(3, *shape, dtype=dtype)
    return {"input": input, "target": target, "var": spread.square() + 0.1}


def on(backend, reduction="mean", eps=1e-6):
    """The drop-in's own call, with a choice of backend."""

    def loss(y_pred, target, var):
        inputs = Inputs(y_pred, target, parameters=(var, eps, 0.0))
        return plain.loss(families.GAUSSIAN_NLL, inputs, reduction, None, backend)

    return loss


def test_it_matches_torch_and_refuses_the_same_shapes():
    pick, compared, refused = random.Random(0).choice, 0, 0
    for _ in range(700):
        shape, dtype = pick([(), (5,), (4, 3), (3, 3), (2, 3, 4), (2, 1, 4), (0, 2)]), pick(DTYPES)
        ones = tuple(pick([1, size]) for size in shape)
        shapes = shape, pick([shape, shape, ones, shape[1:], (2, *shape)]), pick([shape, shape[:-1], ones, shape[1:]])
        tensors = {
            name: torch.randint(0 if name == "var" else -8, 9, size)
            .div(4)
            .to(pick([dtype] * 6 + [*DTYPES[2:], torch.int64]))
            for name, size in zip(("input", "target", "var"), shapes, strict=True)
        }
        options = {"full": pick([True, False]), "eps": pick([0.125, 0.5]), "reduction": pick(["none", "sum", "mean"])}
        if pick([True, False, False, False]):
            options["var"] = float(tensors.pop("var").sum())
        try:
            expected, _ = outcome(THEIRS, tensors, options)
        except ValueError:
            with pytest.raises(ValueError, match="var is of incorrect size"):
                OURS(**tensors, **options)
            refused += 1
            continue
        except RuntimeError:
            continue
        found, warned = outcome(OURS, tensors, options)
        assert [x.dtype for x in found] == [x.dtype for x in expected] and not warned
        # torch rounds each step to half precision, so the values are compared with its float64 ones.
        exact, _ = outcome(THEIRS, {name: x.double() for name, x in tensors.items()}, options)
        exact = [
            exact[0],
            *(x for x, given in zip(exact[1:], tensors.values(), strict=True) if given.is_floating_point()),
        ]
        for a, b in zip(found, exact, strict=True):
            eps = max(torch.finfo(a.dtype).eps, torch.finfo(found[0].dtype).eps)
            floor = 1 + b.abs().nan_to_num().max().item() if b.numel() else 0
            torch.testing.assert_close(a.double(), b, rtol=4 * eps, atol=4 * eps * floor, equal_nan=True)
        compared += 1
    assert compared > 400 and refused > 40


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.float64, 1e-14)], ids=str)
def test_the_formulas_are_accurate_over_a_wide_range(dtype, bound, backend):
    variances = torch.tensor([0, 1e-30, 1e-12, 0.3, 0.9999, 1, 1.0001, 7, 1e15, 1e30], dtype=dtype)
    r, var = torch.cartesian_prod(torch.tensor([0, 1e-20, -1e-3, 0.7, -30], dtype=dtype), variances).unbind(1)
    eps = 2.0**-50
    (value, psi, d_var), _ = outcome(
        lambda target, var: on(backend, "none", eps)(torch.zeros_like(r), target, var), {"target": r, "var": var}, {}
    )
    with mp.workdps(40):
        for i in range(len(r)):
            x, v = mp.mpf(r[i].item()), max(mp.mpf(var[i].item()), mp.mpf(eps))
            sums = (value, mp.log(v) / 2, x * x / v / 2), (psi / 3, x / v), (d_var / 3, 1 / v / 2, -x * x / v / v / 2)
            for found, *terms in sums:
                assert abs(found[i].item() - sum(terms)) <= bound * sum(map(abs, terms)) + 1e-37


@pytest.mark.usefixtures("device", "small_tiles")
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("extent", [(6, 45), (6, 1)], ids=str)
def test_the_engines_match_the_reference(extent, dtype, engine):
    input, target, _ = data(6, 45, dtype=dtype).values()
    var = data(*extent, dtype=dtype)["var"].requires_grad_()
    assert_matches_reference(on(engine, eps=0.25), input, target, var, upstream=8.0)


@pytest.mark.usefixtures("device")
def test_odd_variances_give_torchs_results_or_nan_for_its_error(backend):
    tensors = data(5) | {"var": torch.tensor([-1e-9, 0.0, math.inf, math.nan, 1.0])}
    found, _ = outcome(lambda input, target, var: on(backend, "none")(input, target, var), tensors, {})
    expected, _ = outcome(THEIRS, {name: x[1:] for name, x in tensors.items()}, {"reduction": "none"})
    assert all(x[0].isnan() for x in found)
    torch.testing.assert_close([x[1:] for x in found], list(expected), equal_nan=True)


def test_second_derivatives_pass_through_the_floor_as_torchs_do():
    point = tuple(data(4, dtype=torch.float64).values())
    ours, theirs = (torch.autograd.functional.hessian(lambda *x, f=f: f(*x, eps=0.8), point) for f in (OURS, THEIRS))
    assert (point[2] < 0.8).any()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.func.hessian(lambda *x: OURS(*x, eps=0.8), (0, 1, 2))(*point), theirs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"var": -1.0}, ValueError, "var must be at least 0"),
        ({"var": [1.0]}, TypeError, "var must be a real number or a tensor"),
        ({"eps": "small"}, TypeError, "eps must be a real number"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"input": [0.0]}, TypeError, "input must be a tensor"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        OURS(**data(3) | options)


def test_no_value_is_read_on_the_host():
    tensors = {name: x.to("meta").requires_grad_() for name, x in data(4, 3).items()}
    nn.GaussianNLLLoss()(**tensors).backward()
    assert tensors["var"].grad.shape == (4, 3)


@pytest.mark.gpu
def test_a_step_on_a_gpu_never_waits():
    tensors = {name: x.cuda().requires_grad_() for name, x in data(400, 30).items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        nn.GaussianNLLLoss()(**tensors).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.interpreted
def test_both_gradients_take_20_bytes():
    input, target, var = data(2**14).values()
    step = on("triton")
    dispatch.forget()
    found = traffic.count(lambda: step(input.requires_grad_(), target, var.requires_grad_()).backward())
    assert found.requested / 2**14 == pytest.approx(20, abs=0.1)


def fx_traced(module):
    return pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda module: module,
        trusting_only_its_class,
        scripted_and_saved,
        fx_traced,
        lambda module: scripted_and_saved(fx_traced(module)),
        lambda module: torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True),
        lambda module: torch.export.export(module, (), data(6, 4)).module(),
    ],
)
def test_the_module_converts(convert):
    options, tensors = {"full": True, "eps": 0.5, "reduction": "sum"}, data(6, 4)
    ours, theirs = nn.GaussianNLLLoss(**options), torch.nn.GaussianNLLLoss(**options)
    assert isinstance(ours, type(theirs)) and ours.state_dict() == theirs.state_dict()
    torch.testing.assert_close(outcome(convert(ours), tensors, {}), outcome(theirs, tensors, {}))


@pytest.mark.parametrize("shape", [(6, 1), (1, 4), (6,)])
def test_a_shared_variance_compiles_with_dynamic_shapes(shape):
    torch.compiler.reset()
    tensors = {**data(6, 4), "var": torch.rand(shape) + 0.5}
    compiled = torch.compile(nn.GaussianNLLLoss(), fullgraph=True, backend="aot_eager", dynamic=True)
    torch.testing.assert_close(outcome(compiled, tensors, {}), outcome(torch.nn.GaussianNLLLoss(), tensors, {}))


def test_a_symbolic_trace_still_runs_our_loss():
    assert fx_traced(nn.GaussianNLLLoss())(torch.zeros(1), torch.zeros(1), -torch.ones(1)).isnan()


class Observed(torch.Tensor):
    """Like MONAI's MetaTensor, it looks at each function and then lets it run."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


def test_autocast_containers_and_subclasses():
    ours, theirs, tensors = nn.GaussianNLLLoss(), torch.nn.GaussianNLLLoss(), data(3, 5).values()
    with torch.autocast("cpu"):
        assert ours(*(x.bfloat16() for x in tensors)).dtype == torch.float32
    torch.testing.assert_close(ours(*map(Bundle, tensors)), theirs(*map(Bundle, tensors)))
    with fusedloss.explain() as calls:
        found = ours(*(x.as_subclass(Observed) for x in tensors))
    assert type(found) is Observed and [call.engine for call in calls] == ["cpu"]
    torch.testing.assert_close(found.as_subclass(torch.Tensor), theirs(*tensors))
