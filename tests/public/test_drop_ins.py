"""`fusedloss.nn` and `fusedloss.special` against the installed torch and SciPy."""

import inspect
import io
import math
import pickle
import random
import re
import warnings

import numpy as np
import pytest
import scipy.special
import torch

from fusedloss import CVaRLoss, nn, special
from fusedloss.features import direct

FUNCTIONS = ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"]
MODULES = ["MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"]
SHAPES = [
    ((), ()),
    ((5,), (5,)),
    ((4, 3), (4, 3)),
    ((4, 1), (4,)),
    ((3,), (2, 3)),
    ((2, 3), ()),
    ((), (3,)),
    ((0, 2),) * 2,
]
DTYPES = [torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def engine_for_all_sizes(monkeypatch):
    """Small CPU calls go to torch's own operator, and would then be compared with themselves."""
    monkeypatch.setattr(direct, "MOST_BYTES", -1)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_small_cpu_calls_agree_with_the_engine(name, reduction, monkeypatch):
    loss, huge = getattr(nn, name)(reduction=reduction), 1e19 if name == "MSELoss" else 2e38
    batches = [torch.randn(9), torch.full((9,), huge), torch.tensor([1, math.nan]), torch.ones(0)]

    def outcomes():
        return [outcome(loss, {"input": x, "target": torch.zeros_like(x)}, {}) for x in batches]

    expected = outcomes()
    monkeypatch.setattr(direct, "MOST_BYTES", 2**10)
    torch.testing.assert_close(outcomes(), expected, equal_nan=True)


def test_a_small_cpu_call_keeps_tiny_gradients_and_no_memory(monkeypatch):
    monkeypatch.setattr(direct, "MOST_BYTES", 2**23)
    y_pred = torch.full((2**20,), 1.3e-35, requires_grad=True)
    value = nn.MSELoss()(y_pred, torch.zeros(2**20))
    (value * 2**19).backward()
    assert torch.equal(y_pred.grad, y_pred) and value.untyped_storage().nbytes() == 4


def outcome(function, tensors, options):
    """The value, the gradients and the number of warnings."""
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = function(**leaves, **options)
    gradients = torch.autograd.grad(value.sum() * 3, [x for x in leaves.values() if x.requires_grad])
    return (value, *gradients), len(caught)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_torch(name):
    pick, compared = random.Random(0).choice, 0
    ours, theirs = getattr(nn.functional, name), getattr(torch.nn.functional, name)
    accepted = inspect.signature(theirs).parameters
    for _ in range(400):
        shapes, dtype = pick(SHAPES), pick(DTYPES)
        dtypes = pick([dtype] * 9 + [torch.int64]), pick([dtype] * 4 + [pick(DTYPES), torch.int64])
        tensors = {
            n: (torch.randn(s) * 8).round().div(4).to(d)
            for n, s, d in zip(("input", "target"), shapes, dtypes, strict=True)
        }
        if "weight" in accepted and pick([True, False]):
            tensors["weight"] = torch.randint(1, 5, shapes[0]).to(pick([dtype, pick(DTYPES), torch.int64]))
        choices = {"reduction": ["none", "sum", "mean"], "delta": [1.0, 0.5], "beta": [1.0, 0.0, 2]}
        choices |= {"size_average": [None] * 9 + [False], "reduce": [None] * 9 + [False]}
        options = {key: pick(values) for key, values in choices.items() if key in accepted}
        try:
            expected, warned = outcome(theirs, tensors, options)
        except (RuntimeError, ValueError):
            continue
        found, our_warnings = outcome(ours, tensors, options)
        # torch rounds each step to the narrowest dtype involved.
        eps = max(torch.finfo(x.dtype).eps for x in tensors.values() if x.is_floating_point())
        for a, b in zip(found, expected, strict=True):
            floor = max(x.abs().nan_to_num().max().item() for x in expected if x.numel()) if b.numel() else 0
            torch.testing.assert_close(a, b, rtol=4 * eps, atol=4 * eps * floor, equal_nan=True)
        assert our_warnings == warned
        compared += 1
    assert compared > 250


@pytest.mark.parametrize("name", [*FUNCTIONS, *MODULES, "gaussian_nll_loss", "GaussianNLLLoss"])
def test_signatures_match_torch(name):
    def described(namespace):
        return [(p.name, p.default, p.kind) for p in inspect.signature(getattr(namespace, name)).parameters.values()]

    ours, theirs = (nn, torch.nn) if name.endswith("Loss") else (nn.functional, torch.nn.functional)
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_modules_match_torch(name, reduction):
    options = {"reduction": reduction} | {"HuberLoss": {"delta": 0.4}, "SmoothL1Loss": {"beta": 0.4}}.get(name, {})
    ours, theirs = getattr(nn, name)(**options), getattr(torch.nn, name)(**options)
    tensors = {"input": torch.randn(6, 4), "target": torch.randn(6, 4)}
    torch.testing.assert_close(outcome(ours, tensors, {}), outcome(theirs, tensors, {}))
    with torch.autocast("cpu"):
        assert ours(*(x.bfloat16() for x in tensors.values())).dtype == torch.float32
    assert isinstance(ours, type(theirs)) and ours.state_dict() == theirs.state_dict()


@pytest.mark.parametrize("name", ["huber", "pseudo_huber"])
def test_special_matches_scipy(name):
    generator, pick = np.random.default_rng(0), random.Random(0).choice

    def draw(values):
        array = generator.choice(values, pick([(), (), (3,), (2, 1), (2, 3)]))
        kind = pick([np.float64, np.float32, np.float16, np.int16, np.int64, list, int])
        if kind in (list, int):
            return np.asarray(array).astype(float if kind is list else int).tolist()
        return np.asarray(array).astype(kind)[()]

    for _ in range(1000):
        delta, r = draw([-1, 0, 1e-3, 0.5, 1, 7]), draw([-300, -2.5, -1e-4, 0, 0.3, 1, 40])
        r = r[..., ::-1] if isinstance(r, np.ndarray) else r
        found, expected = getattr(special, name)(delta, r), getattr(scipy.special, name)(delta, r)
        assert type(found) is type(expected)
        np.testing.assert_allclose(found, expected, rtol=2e-6 if expected.dtype == np.float32 else 1e-13, strict=True)


@pytest.mark.parametrize("function", [special.huber, special.pseudo_huber])
def test_special_on_tensors(function):
    delta = torch.tensor([[0.5], [2.0]], dtype=torch.float64, requires_grad=True)
    r = torch.tensor([-3.0, 0.1, 1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (delta, r))
    expected = getattr(scipy.special, function.__name__)(delta.detach().numpy(), r.detach().numpy())
    torch.testing.assert_close(function(delta, r), torch.from_numpy(expected))
    assert function(torch.tensor([-1.0, 0.0]), 2).tolist() == [math.inf, 0]
    assert function(-1, r).tolist() == [math.inf] * 3 and function(0, r).tolist() == [0] * 3
    assert function(delta.float(), r.half()).dtype == function(1, torch.arange(3)).dtype == torch.float32
    assert function(delta[0, 0], r.half()).dtype == torch.float16
    for out, inputs in ((np.empty((2, 3)), (delta.tolist(), r.tolist())), (torch.empty(2, 3), (delta, r))):
        assert function(*inputs, out) is out
        np.testing.assert_allclose(out.tolist(), expected, rtol=1e-6)


def test_where_the_originals_fail_our_rules_hold():
    assert special.pseudo_huber(1, 1e200) == pytest.approx(1e200)
    y_pred = torch.tensor([math.nan], requires_grad=True)
    nn.functional.l1_loss(y_pred, torch.zeros(1)).backward()
    assert y_pred.grad.isnan()


def test_special_loses_nothing_on_the_way_in():
    one, out = torch.ones(1, dtype=torch.float64), np.empty(2)
    assert special.huber(one, [0.1]).item() == special.huber(one, np.array([0.1, 9])[::-1])[1] == 0.1**2 / 2
    assert special.huber(1e-320, 1e300) == pytest.approx(scipy.special.huber(1e-320, 1e300), rel=1e-13, abs=0)
    assert special.huber(1, [1.0, 2.0], out=(out,)) is out and out.tolist() == [0.5, 1.5]


def both(name):
    options = {"reduction": "sum"} | {"HuberLoss": {"delta": 0.4}, "SmoothL1Loss": {"beta": 0.4}}.get(name, {})
    return getattr(nn, name)(**options), getattr(torch.nn, name)(**options)


def trusting_only_its_class(module):
    file = io.BytesIO()
    torch.save(module, file)
    with torch.serialization.safe_globals([type(module), set]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def scripted_and_saved(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no jit.script")
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        trusting_only_its_class,
        scripted_and_saved,
        torch.fx.symbolic_trace,
        lambda module: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
        lambda module: scripted_and_saved(torch.fx.symbolic_trace(module)),
    ],
)
@pytest.mark.parametrize("name", MODULES)
def test_modules_convert_as_torchs_do(name, convert):
    tensors = {"input": torch.randn(6, 4), "target": torch.randn(6, 4)}
    torch.testing.assert_close(*(outcome(convert(module), tensors, {}) for module in both(name)))


def test_a_symbolic_trace_still_runs_our_loss():
    def weighted(y_pred, target, weight):
        return nn.functional.mse_loss(y_pred, target, weight=weight)

    tensors = torch.tensor([2.0, math.nan]), torch.zeros(2), torch.tensor([1.0, 0])
    assert torch.fx.symbolic_trace(weighted)(*tensors) == 4


class Bundle:
    """Like a TensorDict, it is no tensor, and applies torch's functions to each of its entries."""

    def __init__(self, tensors):
        self.tensors = tensors

    @classmethod
    def __torch_function__(cls, function, types, args, kwargs):
        assert function.__module__ == "torch.nn.functional"
        return [function(*pair, **kwargs) for pair in zip(*(x.tensors for x in args), strict=True)]


@pytest.mark.parametrize("name", MODULES)
def test_arguments_may_override_the_loss(name):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function.__name__.endswith("_loss") else result

    y_pred, target = torch.randn(2, 3, 5)
    for arguments in ((Bundle(y_pred), Bundle(target)), (y_pred, target.as_subclass(Doubling))):
        torch.testing.assert_close(*(module(*arguments) for module in both(name)))


def test_plain_subclasses_and_default_devices_keep_our_loss():
    class Marked(torch.Tensor):
        pass

    # torch's own squares in float16, and overflows.
    y_pred, target = torch.tensor([300.0, 0]).half(), torch.zeros(2).half()
    with torch.device("cpu"):
        assert nn.MSELoss()(torch.nn.Parameter(y_pred), target) == 44_992
    marked = nn.MSELoss()(y_pred.as_subclass(Marked), target)
    assert marked == 44_992 and type(marked) is Marked


def test_jagged_tensors():
    rows = [torch.ones(2, 3), torch.full((1, 3), 4.0)]
    y_pred = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert nn.L1Loss()(y_pred, 2 * y_pred) == torch.nn.L1Loss()(y_pred, 2 * y_pred) == 2
    with pytest.raises(TypeError, match="input must be a dense tensor") as refusal:
        nn.MSELoss()(y_pred, y_pred)
    advice = re.search(r"with (\S+), or pad it with (\S+)", str(refusal.value)).groups()
    assert [eval(call, {"torch": torch, "input": y_pred}).sum() for call in advice] == [18, 18]


@pytest.mark.parametrize("name", MODULES)
def test_cvar_takes_a_drop_in_as_its_base(name):
    (ours, theirs), (y_pred, target) = both(name), torch.randn(2, 8, 3)
    theirs.reduction = "none"
    expected = theirs(y_pred, target).mean(1).topk(2).values.mean()
    for base in (ours, theirs):
        torch.testing.assert_close(CVaRLoss(0.25, base)(y_pred, target), expected)
