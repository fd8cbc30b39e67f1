"""`NormLoss`: a base loss of the norm of each vector residual."""

import copy
import math
import random

import pytest
import torch

import fusedloss
from fusedloss import CustomLoss, NormLoss, WeightedHuberLoss, WeightedL1Loss, WeightedMSELoss
from fusedloss.testing import assert_matches_reference

from ..families import loss, module, names
from ..test_random_calls import FLOATS, LAYOUTS

pytestmark = pytest.mark.usefixtures("device")


def outcome(function, *tensors, upstream=3.0):
    leaves = [x.detach().requires_grad_() for x in tensors]
    value = function(*leaves)
    return value, *torch.autograd.grad(value, leaves, torch.full_like(value, upstream))


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"dim": -1}], ids=str)
def test_it_is_the_base_loss_of_the_norm(family, options, backend):
    y_pred, target = torch.randn(2, 4, 3, 5, dtype=torch.float64)
    mask, weights = torch.rand(4, 5) < 0.8, torch.rand(4, dtype=torch.float64)
    parameters = [torch.rand(1, 5, dtype=torch.float64) * 0.8 + 0.1 for _ in names(family)]
    criterion = NormLoss(module(family, reduction="sum"), 1, **options, backend=backend)

    def ours(y_pred, target, weights, *parameters):
        return criterion(y_pred, target, mask, weights, **dict(zip(names(family), parameters, strict=True)))

    def by_hand(y_pred, target, weights, *parameters):
        norm = torch.linalg.vector_norm(target - y_pred, dim=1)
        return loss(
            family, torch.zeros_like(norm), norm, *parameters, mask=mask, weights=weights, **options, backend="torch"
        )

    torch.testing.assert_close(*(outcome(f, y_pred, target, weights, *parameters) for f in (ours, by_hand)))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_match_the_reference(seed, engine):
    pick = random.Random(seed).choice
    shape = list(pick([(), (1,), (41,), (70,), (3, 16), (2, 3, 5), (2, 37)]))
    axis, dtype = pick([-1, -1, 0, min(1, len(shape))]), pick(FLOATS)
    full = list(shape)
    full.insert(axis % (len(shape) + 1), pick([1, 2, 2, 3, 3, 4, 6, 9, 16, 17, 40]))

    def tensor(may_broadcast):
        sizes = [1 if may_broadcast and pick([True, False]) else size for size in full]
        return pick([torch.clone] * 6 + list(LAYOUTS.values()))(torch.randn(sizes, dtype=dtype))

    broadcast = pick([None] * 4 + [0, 1])
    y_pred, target = tensor(broadcast == 0), tensor(broadcast == 1).requires_grad_(pick([True, False]))
    extents = [[pick([1, size]) for size in shape] for _ in range(3)]
    given = pick([{}, {"mask": torch.rand(extents[0]) < 0.7}])
    given |= pick([{}, {"weights": torch.rand(extents[1]).requires_grad_()}])
    given |= pick([{}, {"c": (torch.rand(extents[2]) + 0.5).requires_grad_()}])
    options = pick([{}, {}, {"reduction": "sum"}, {"reduction": "none"}, {"dim": 0}])
    if shape and not options:
        given["return_samples"] = pick([True, False])
    criterion = NormLoss(fusedloss.CauchyLoss(), axis, **options, backend=engine)
    assert_matches_reference(criterion, y_pred, target, **given, upstream=pick([1.0, 4.0]))


# Runs of each width, planes and both kinds of chunk, at sizes that fill several warps and leave an edge.
COVER = [
    ((2503, 2), -1, torch.float32),
    ((2503, 3), -1, torch.float32),
    ((2503, 3), -1, torch.bfloat16),
    ((1100, 6), -1, torch.float16),
    ((700, 16), -1, torch.float32),
    ((700, 5), -1, torch.float64),
    ((900, 5, 3), -1, torch.float32),
    ((2, 2, 30, 40), 1, torch.bfloat16),
    ((2, 9, 21, 31), 1, torch.float32),
    ((30, 768), -1, torch.bfloat16),
    ((5, 2501), -1, torch.float32),
    ((2, 50, 100), 1, torch.float64),
]


@pytest.mark.parametrize(("shape", "axis", "dtype"), COVER, ids=str)
def test_full_tiles_match_the_reference(shape, axis, dtype, engine):
    y_pred, target = torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
    mask = torch.rand(y_pred.select(axis, 0).shape[:2]) < 0.8
    assert_matches_reference(NormLoss(WeightedHuberLoss(), axis, backend=engine), y_pred, target, mask, upstream=64.0)


@pytest.mark.parametrize("length", [3, 20])
@pytest.mark.parametrize(
    "build", [WeightedL1Loss, fusedloss.CharbonnierLoss, fusedloss.QuantileLoss, lambda: CustomLoss(torch.sqrt)]
)
def test_an_exact_hit_and_a_dropped_vector_get_no_gradient(build, length, backend):
    base, (y_pred, target) = build(), torch.randn(2, 5, length)
    target[0], target[1, 0], target[2, 1] = y_pred[0], math.nan, math.inf
    mask, weights = torch.tensor([1, 0, 1, 1, 1]), torch.tensor([1.0, 1, 0, 1, 1])
    criterion = NormLoss(base, reduction="sum", backend=backend)
    value, *gradients = outcome(lambda *pair: criterion(*pair, mask, weights), y_pred, target)
    torch.testing.assert_close(value, base.rho((target - y_pred)[[0, 3, 4]].norm(dim=1)).sum())
    for gradient in gradients:
        assert gradient.isfinite().all() and not gradient[:3].any() and gradient[3:].all()


@pytest.mark.parametrize("length", [2, 40])
@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 37), (torch.float64, 300)], ids=str)
def test_no_component_overflows_or_vanishes(dtype, reach, length, backend):
    size = 10 ** torch.linspace(-reach, reach, 31, dtype=torch.float64)[:, None]
    target = torch.zeros(31, length, dtype=dtype)
    target[:, :1], target[:, -1:] = 3 * size, -4 * size
    direction = torch.zeros_like(target)
    direction[:, 0], direction[:, -1] = 0.6, -0.8
    zero, close = torch.zeros_like(target), {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    norms, _, gradient = outcome(
        NormLoss(WeightedL1Loss(), reduction="none", backend=backend), zero, target, upstream=1
    )
    torch.testing.assert_close((norms, gradient), ((5 * size[:, 0]).to(dtype), direction), **close)
    # The square itself leaves the range, and its gradient does not.
    gradient = outcome(NormLoss(WeightedMSELoss(), reduction="none", backend=backend), zero, target, upstream=1)[2]
    torch.testing.assert_close(gradient, 2 * target, **close)


@pytest.mark.parametrize("length", [3, 20])
def test_infinite_components_give_the_limits_and_nan_spreads(length, backend):
    target = torch.ones(3, length)
    target[0, 0], target[1, :2], target[2, 1] = -math.inf, math.inf, math.nan
    criterion = NormLoss(WeightedHuberLoss(delta=2.0), reduction="none", backend=backend)
    value, _, gradient = outcome(criterion, torch.zeros_like(target), target, upstream=1)
    expected = torch.zeros_like(target)
    expected[0, 0], expected[1, :2], expected[2] = -2, math.sqrt(2), math.nan
    torch.testing.assert_close(
        (value, gradient), (torch.tensor([math.inf, math.inf, math.nan]), expected), equal_nan=True
    )


@pytest.mark.parametrize("length", [2, 8, 40])
@pytest.mark.parametrize("odd", [0.0, 1e-30, 1e30, math.nan])
def test_ordinary_vectors_beside_hits_and_masked_holes(odd, length, engine):
    y_pred, target = torch.zeros(6, length), torch.randn(6, length)
    target[0], target[1, 0], target[2] = 0, math.nan, odd
    criterion = NormLoss(WeightedL1Loss(), reduction="none", backend=engine)
    assert_matches_reference(criterion, y_pred, target, torch.arange(6) != 1)


def test_a_long_sum_of_equal_squares_does_not_drift(backend):
    target = torch.full((1, 5000, 4), 1.1)
    found = NormLoss(WeightedL1Loss(), 1, backend=backend)(torch.zeros_like(target), target)
    assert found.item() == pytest.approx(1.1 * math.sqrt(5000), rel=1e-6)


def test_higher_and_forward_derivatives(backend):
    criterion = NormLoss(fusedloss.CauchyLoss(), backend=backend)
    tensors = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2), (1, 2), (3,)]]

    def call(y_pred, target, c):
        return criterion(y_pred, target, c=c + 0.5)

    assert torch.autograd.gradcheck(call, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_third_derivatives_and_vmap():
    def third(function):
        return torch.func.vmap(torch.func.jacfwd(torch.func.hessian(function)))(points)

    points = torch.randn(4, 3, dtype=torch.float64)
    torch.testing.assert_close(third(lambda x: NormLoss(WeightedL1Loss())(x, torch.zeros_like(x))), third(torch.norm))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_it_is_traced(how, backend):
    criterion, (y_pred, target) = NormLoss(WeightedHuberLoss(), 1, backend=backend), torch.randn(2, 4, 2, 6)
    target[0] = y_pred[0]
    if how == "compile":
        traced = torch.compile(criterion, fullgraph=True, backend="aot_eager", dynamic=True)
    else:
        traced = torch.export.export(criterion, (y_pred, target)).module()
    torch.testing.assert_close(outcome(traced, y_pred, target), outcome(criterion, y_pred, target))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)], ids=str)
def test_empty_inputs(shape, backend):
    value, gradient, _ = outcome(NormLoss(WeightedL1Loss(), backend=backend), torch.ones(shape), torch.ones(shape))
    assert value == 0 and gradient.shape == shape


def test_the_base_keeps_its_state_and_learns():
    criterion = NormLoss(fusedloss.CauchyLoss(torch.nn.Parameter(torch.tensor(2.0))), axis=0)
    assert list(criterion.state_dict()) == ["base_loss.c"] and "axis=0" in repr(criterion)
    copy.deepcopy(criterion)(torch.zeros(2), torch.ones(2)).backward()
    assert criterion.base_loss.c.grad is None
    criterion(torch.zeros(2), torch.ones(2)).backward()
    torch.optim.SGD(criterion.parameters(), 1.0).step()
    assert criterion.base_loss.c.item() == pytest.approx(2 + 1 / 3)
    criterion.reset_parameters()
    assert criterion.base_loss.c == 2
    assert NormLoss(torch.nn.L1Loss())(torch.zeros(2), torch.tensor([3.0, 4.0])) == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: NormLoss("huber"), TypeError, "base_loss must be a module"),
        (lambda x: NormLoss(NormLoss(WeightedL1Loss())), TypeError, "base_loss must be a module"),
        (lambda x: NormLoss(WeightedL1Loss(), (1, 2)), TypeError, "axis must be an int"),
        (lambda x: NormLoss(WeightedL1Loss(), 3)(x, x), ValueError, "axis must be one of the 3 axes"),
        (lambda x: NormLoss(WeightedL1Loss(), 1)(x, x[:, :, :3]), ValueError, r"y_pred of shape \[4, 2, 5\]"),
        (lambda x: NormLoss(WeightedL1Loss(), 1)(x, x, x), ValueError, r"mask must .* loss's shape \[4, 5\]"),
        (lambda x: NormLoss(WeightedL1Loss(), dim=2)(x, x), ValueError, r"dim must be within \[-2, 1\]"),
        (lambda x: NormLoss(WeightedL1Loss())(x, x, delta=1), TypeError, "NormLoss got an unexpected keyword"),
        (lambda x: NormLoss(WeightedL1Loss())(x, [0]), TypeError, "target must be a tensor"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(4, 2, 5))


def test_a_slope_over_a_small_norm_does_not_overflow(backend):
    target = torch.tensor([[3e-10, -4e-10]])
    gradient = outcome(NormLoss(WeightedL1Loss(), backend=backend), torch.zeros(1, 2), target, upstream=1e35)[2]
    torch.testing.assert_close(gradient, torch.tensor([[6e34, -8e34]]))


@pytest.mark.slow
def test_inductor_keeps_the_range_the_exact_hit_and_the_mask():
    target = torch.tensor([3.0, -4.0]) * 10 ** torch.linspace(-30, 30, 40)[:, None]
    target[1], target[2, 0], target[3, 1] = 0, math.nan, -math.inf
    criterion, mask = NormLoss(WeightedL1Loss(), reduction="none"), torch.arange(40) != 2
    compiled = torch.compile(criterion, fullgraph=True)
    found, expected = (outcome(lambda *x, f=f: f(*x, mask), torch.zeros(40, 2), target) for f in (compiled, criterion))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
