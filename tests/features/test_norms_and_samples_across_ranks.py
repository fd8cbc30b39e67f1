"""Norms, samples, the Gaussian likelihood and parameters in the call, with a group and on DTensors. Four processes."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

import fusedloss
from fusedloss import AdaptiveRobustLoss, CauchyLoss, NormLoss

from .. import ranks
from .test_sharded import gathered, outcome, place

RANKS = 4
SHAPE = 7, 2, 3
# Each loss, and the shape of its mask.
LOSSES = [
    (CauchyLoss, SHAPE),
    (lambda **options: AdaptiveRobustLoss(**options).double(), SHAPE),
    (lambda **options: NormLoss(CauchyLoss(), 1, **options), (7, 3)),
    (lambda **options: NormLoss(CauchyLoss(), **options), (7, 2)),
]


def batch(shape):
    """y_pred, target, mask, and a weight and a scale for each sample."""
    y_pred, target = torch.randn(2, *SHAPE, dtype=torch.float64)
    weights, scale = torch.rand(2, 7, *[1] * (len(shape) - 1), dtype=torch.float64)
    return [y_pred, target, torch.rand(shape) < 0.7, weights * (weights > 0.2), scale + 0.5]


def step(criterion, tensors, **options):
    """The value with its gradients, and any samples."""
    samples = []

    def call(y_pred, target, mask, weights, scale):
        found = criterion(y_pred, target, mask, weights, scale=scale, **options)
        value, *rest = found if isinstance(found, tuple) else (found,)
        samples.extend(map(gathered, rest))
        return value

    return outcome(call, tensors), samples


def check_group(rank, build, shape, backend):
    tensors = batch(shape)
    (value, gradients), (samples,) = step(build(), tensors, return_samples=True)

    def mine(x):
        return x.tensor_split((1, 1, 5))[rank]

    found = step(build(group=dist.group.WORLD, backend=backend), list(map(mine, tensors)), return_samples=True)
    torch.testing.assert_close(found, ((value, [mine(x) * RANKS for x in gradients]), [mine(samples)]))


def check_dtensors(build, shape, backend, mesh, draw):
    options = draw.choice([{}, {}, {"reduction": "sum"}, {"reduction": "none"}, {"dim": 1}])
    given = {"return_samples": options in ({}, {"reduction": "sum"})}
    tensors = batch(shape)
    placed = [place(x, mesh, draw, plain=i > 0) for i, x in enumerate(tensors)]
    found = step(build(**options, backend=backend), placed, **given)
    torch.testing.assert_close(found, step(build(**options), tensors, **given))


def check_rank(rank):
    torch.manual_seed(0)
    draw, meshes = random.Random(0), [init_device_mesh("cpu", sizes) for sizes in [(4,), (2, 2)]]
    for build, shape in LOSSES:
        for backend in ("torch", "auto", "triton"):
            check_group(rank, build, shape, backend)
            for mesh in meshes:
                check_dtensors(build, shape, backend, mesh, draw)
    for mesh in meshes:
        tensors = list(torch.rand(3, *SHAPE, dtype=torch.float64))
        found = outcome(fusedloss.nn.GaussianNLLLoss(), [place(x, mesh, draw, plain=False) for x in tensors])
        torch.testing.assert_close(found, outcome(torch.nn.GaussianNLLLoss(), tensors))


@pytest.mark.slow
def test_they_match_one_process(tmp_path):
    ranks.run(check_rank, RANKS, tmp_path)
