"""`return_samples=True`: each sample's own loss beside a full sum or mean, from the same pass."""

import math
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedloss
from fusedloss import AdaptiveRobustLoss, CustomLoss, NormLoss, WeightedHuberLoss, WeightedL1Loss, dispatch
from fusedloss.cpu import blocks
from fusedloss.testing import assert_matches_reference

from ..families import loss, module
from ..test_random_calls import FLOATS, LAYOUTS

pytestmark = pytest.mark.usefixtures("device")


def test_samples_are_unweighted_means_and_change_nothing_else(family, backend):
    y_pred, target = torch.randn(2, 5, 3, 4)
    mask, weights = torch.rand(5, 3, 4) < 0.7, torch.tensor([1.0, 0, 2, 3, -1])
    mask[3], target[3] = False, math.nan
    criterion = module(family, backend=backend)
    value, samples = criterion(y_pred.requires_grad_(), target, mask, weights, return_samples=True)
    plain = criterion(y_pred, target, mask, weights)
    torch.testing.assert_close(*((x, torch.autograd.grad(x * 3, y_pred)) for x in (value, plain)))
    torch.testing.assert_close(samples, loss(family, y_pred, target, mask=mask, dim=(1, 2), backend="torch"))
    assert not samples.requires_grad and samples[3] == 0 < samples[1]


@pytest.mark.parametrize("mask", [None, [True, True, False]], ids=["whole", "masked"])
@pytest.mark.parametrize("weights", [None, [1.0, 0.0, 2.0]], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_slope_that_is_the_same_for_all_elements_counts_for_each(adaptive, weights, mask, engine):
    if adaptive:
        criterion = AdaptiveRobustLoss(backend=engine)
    else:
        criterion = CustomLoss(lambda r, c: r * r + c.log(), c=torch.nn.Parameter(torch.tensor(2.0)), backend=engine)
    mask, weights = (None if x is None else torch.tensor(x) for x in (mask, weights))
    assert_matches_reference(criterion, *torch.randn(2, 3, 4), mask, weights, return_samples=True)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_match_the_reference(seed, engine):
    pick = random.Random(seed).choice
    shape, dtype = pick([(1,), (70,), (1, 90), (40, 1), (37, 3), (3, 75), (2, 3, 5), (2, 2, 70)]), pick(FLOATS)
    extents = [[pick([1, size]) for size in shape] for _ in range(4)]
    sizes = shape, pick([shape, shape, extents[3]])
    y_pred, target = (pick([torch.clone] * 6 + list(LAYOUTS.values()))(torch.randn(x, dtype=dtype)) for x in sizes)
    given = pick([{}, {"mask": torch.rand(extents[0]) < 0.7}])
    given |= pick([{}, {"weights": torch.randint(3, extents[1]).to(pick(FLOATS)).requires_grad_(pick([True, False]))}])
    given |= pick([{}, {"delta": (torch.rand(extents[2]) + 0.5).requires_grad_()}])
    options = pick([{}, {}, {"reduction": "sum"}, {"normalize": "valid"}, {"normalize": 0}])
    criterion = WeightedHuberLoss(**options, backend=engine)
    target.requires_grad_(pick([True, False]))
    assert_matches_reference(criterion, y_pred, target, **given, return_samples=True, upstream=pick([1.0, 4.0]))
    with torch.no_grad():
        found = criterion(y_pred, target, **given, return_samples=True)
        criterion.backend = "torch"
        torch.testing.assert_close(found, criterion(y_pred, target, **given, return_samples=True), rtol=1e-4, atol=1e-6)


# At sizes that fill several warps and programs.
COVER = {
    "images": (WeightedHuberLoss, (5, 4, 40, 44), torch.bfloat16),
    "rows of odd length": (WeightedHuberLoss, (3, 20_001), torch.float32),
    "short rows": (WeightedHuberLoss, (3001, 3), torch.float32),
    "single elements": (WeightedHuberLoss, (5003,), torch.float16),
    "one sample": (WeightedHuberLoss, (1, 30_000), torch.float64),
    "adaptive": (AdaptiveRobustLoss, (6, 1500), torch.float32),
    "adaptive channels": (lambda **o: AdaptiveRobustLoss(shape=(1, 3, 1), **o), (4, 3, 1500), torch.float32),
    "flow": (lambda **o: NormLoss(WeightedL1Loss(), 1, **o), (3, 2, 40, 64), torch.float32),
    "points": (lambda **o: NormLoss(WeightedHuberLoss(), **o), (3, 2052, 3), torch.float32),
}


@pytest.mark.parametrize("name", COVER)
def test_full_tiles_match_the_reference(name, engine):
    build, shape, dtype = COVER[name]
    y_pred, target = torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
    mask = torch.rand({"flow": (3, 40, 64), "points": (3, 2052)}.get(name, shape)) < 0.8
    assert_matches_reference(build(backend=engine), y_pred, target, mask, torch.rand(shape[0]), return_samples=True)


def test_an_element_of_weight_0_reaches_its_sample_alone(backend):
    y_pred, target = torch.zeros(3, 2, requires_grad=True), torch.tensor([[math.nan, 1], [math.inf, 1], [2, 0]])
    for criterion in (WeightedL1Loss(backend=backend), CustomLoss(lambda r: r.abs().log().exp(), backend=backend)):
        mask = target != 0
        value, samples = criterion(y_pred, target, mask, torch.tensor([0.0, 0, 1]), return_samples=True)
        torch.testing.assert_close(samples, torch.tensor([math.nan, math.inf, 2]), equal_nan=True)
        torch.testing.assert_close(torch.autograd.grad(value, y_pred)[0], torch.tensor([[0.0, 0], [0, 0], [-1, 0]]))
        assert value.item() == pytest.approx(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_mean_is_in_range_where_its_sum_is_not(dtype, backend):
    target = torch.full((2, 300), torch.finfo(dtype).max / 2, dtype=dtype)
    target[1] = 1e-25
    _, samples = WeightedL1Loss(backend=backend)(torch.zeros_like(target), target, return_samples=True)
    torch.testing.assert_close(samples, target[:, 0], rtol=8 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
def test_empty_inputs(shape, backend):
    value, samples = WeightedL1Loss(backend=backend)(torch.ones(shape), torch.zeros(shape), return_samples=True)
    assert value == 0 and torch.equal(samples, torch.zeros(shape[0]))


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)


@pytest.mark.parametrize("wrap", [compiled, lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False)])
@pytest.mark.parametrize("name", ["images", "flow"])
def test_under_compile_and_checkpointing(name, wrap, backend):
    criterion, (y_pred, target) = COVER[name][0](backend=backend), torch.randn(2, 4, 2, 6)
    denominator = torch.tensor(5.0, requires_grad=True)

    def step(y_pred, target):
        return criterion(y_pred, target, normalize=denominator, return_samples=True)

    outcomes = [f(y_pred.requires_grad_(), target) for f in (wrap(step), step)]
    assert not outcomes[0][1].requires_grad
    torch.testing.assert_close(*((x, torch.autograd.grad(x[0], (y_pred, denominator))) for x in outcomes))


def test_samples_serve_as_the_auxiliary_result_of_torch_func(backend):
    criterion, (y_pred, target) = WeightedL1Loss(backend=backend), torch.randn(2, 3, 4, 5)
    step = torch.func.grad(lambda *pair: criterion(*pair, return_samples=True), has_aux=True)
    expected = (y_pred - target).sign() / 20, (y_pred - target).abs().mean(2)
    torch.testing.assert_close(torch.func.vmap(step)(y_pred, target), expected)


def test_a_subclass_keeps_its_class_and_the_engine(engine):
    class Marked(torch.Tensor):
        pass

    with fusedloss.explain() as calls:
        criterion = NormLoss(WeightedL1Loss(), 1, backend=engine)
        found = criterion(torch.zeros(2, 4, 3).as_subclass(Marked), torch.ones(2, 4, 3), return_samples=True)
    assert [(type(x), x.tolist()) for x in found] == [(Marked, 2), (Marked, [2, 2])]
    assert [(call.shape, call.reason) for call in calls] == [((2, 3), "")]


@pytest.mark.parametrize(
    ("criterion", "shape", "message"),
    [
        (WeightedL1Loss("none"), (4, 3), "a full 'mean' or 'sum'"),
        (WeightedL1Loss(dim=1), (4, 3), "a full 'mean' or 'sum'"),
        (WeightedL1Loss(), (), "a first axis"),
        (NormLoss(WeightedL1Loss()), (3,), "a first axis"),
    ],
)
def test_it_needs_a_full_reduction_of_some_samples(criterion, shape, message):
    with pytest.raises(ValueError, match=f"return_samples needs {message}"):
        criterion(torch.zeros(shape), torch.zeros(shape), return_samples=True)


@pytest.mark.parametrize("build", [fusedloss.WeightedMSELoss, WeightedHuberLoss])
@pytest.mark.parametrize("weights", [[0.5, 2, -1], [1, 0, 3], [1e30, 3e30, 1e29], [1e-30, 3e-30, 1e-29]], ids=str)
@pytest.mark.parametrize("normalize", ["weights", "numel"])
def test_the_cpu_weights_long_samples_after_it_has_summed_them(normalize, weights, build, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2048)
    dispatch.forget()
    y_pred, target, weights = *torch.randn(2, 3, 600, device="cpu"), torch.tensor(weights, device="cpu")
    target[weights == 0, 0] = math.inf
    for wanted in (False, True):
        assert_matches_reference(build(normalize=normalize), y_pred, target, None, weights, return_samples=wanted)
    dispatch.forget()
