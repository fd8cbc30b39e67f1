"""The bytes that norms and samples move, counted in the interpreter."""

import pytest
import torch

from bench.analysis import traffic
from fusedloss import AdaptiveRobustLoss, NormLoss, WeightedHuberLoss, dispatch
from fusedloss.kernels import tuning

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def few_programs():
    """As at large sizes, a program walks several tiles, so that its own few scalars hardly count."""
    few = {"4": tuning.Config(lanes=1024, warps=4, programs=2)}
    with tuning.trying({"huber": few, "barron_likelihood": few}):
        dispatch.forget()
        yield
    dispatch.forget()


def bytes_per_element(criterion, shape, **options):
    y_pred, target = torch.randn(shape, requires_grad=True), torch.randn(shape)

    def step():
        found = criterion(y_pred, target, **options)
        (found[0] if isinstance(found, tuple) else found).backward()

    return traffic.count(step).requested / y_pred.numel()


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(("length", "expected"), [(2, 12), (3, 12), (16, 12), (17, 20), (100, 20)])
def test_norms(length, expected, axis):
    shape = (2, 2048 // length, length) if axis == -1 else (2, length, 2048 // length)
    found = bytes_per_element(NormLoss(WeightedHuberLoss(), axis, backend="triton"), shape)
    assert found == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "criterion",
    [
        WeightedHuberLoss(backend="triton"),
        AdaptiveRobustLoss(backend="triton"),
        AdaptiveRobustLoss(shape=(1, 3, 1), backend="triton"),
        NormLoss(WeightedHuberLoss(), 1, backend="triton"),
    ],
    ids=["huber", "adaptive", "adaptive channels", "norm"],
)
def test_samples(criterion):
    found = bytes_per_element(criterion, (2, 3, 2048), weights=torch.rand(2), return_samples=True)
    assert found == pytest.approx(12, abs=0.1)
