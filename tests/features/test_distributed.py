"""Three processes on gloo, with uneven and empty shards, end where one process would."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fusedloss

from .. import ranks
from ..test_reference_range import SCALES, weighted_mse

LOSSES = {
    "weighted mean": lambda **o: fusedloss.WeightedHuberLoss(**o),
    "valid count": lambda **o: fusedloss.CauchyLoss(normalize="valid", **o),
    "element count": lambda **o: fusedloss.LogCoshLoss(normalize="numel", **o),
    "given denominator": lambda **o: fusedloss.WeightedL1Loss(normalize=40, **o),
    "sum": lambda **o: fusedloss.PseudoHuberLoss(0.1, "sum", **o),
    "adaptive": lambda **o: fusedloss.AdaptiveRobustLoss(shape=(1, 2), **o),
    "worst samples": lambda **o: fusedloss.CVaRLoss(0.3, "huber", **o),
    "worst elements": lambda **o: fusedloss.CVaRLoss(0.27, over="element", tail="exact", **o),
    "worst of each sample": lambda **o: fusedloss.CVaRLoss(0.5, over="within_sample", **o),
    "trimmed samples": lambda **o: fusedloss.TrimmedLoss(torch.tensor(0.3), "huber", **o),
}
# Where the second and third ranks' shards start, step by step.
SHARDS = [(3, 3), (0, 10), (11, 11), (1, 6)]


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.importance, self.loss = torch.nn.Linear(4, 2), torch.nn.Linear(4, 1), loss

    def forward(self, x, target, mask):
        return self.loss(self.linear(x), target, mask, self.importance(x).sigmoid())


def train(model, rank):
    optimiser, values = torch.optim.SGD(model.parameters(), 0.1), []
    generator = torch.Generator().manual_seed(1)
    for starts in SHARDS:
        x, target, noise = (torch.randn(11, n, generator=generator, dtype=torch.float64) for n in (4, 2, 2))
        tensors = x, target.masked_fill(noise > 0.7, torch.nan), noise <= 0.7
        optimiser.zero_grad()
        values.append(model(*(t if rank is None else t.tensor_split(starts)[rank] for t in tensors)))
        values[-1].backward()
        optimiser.step()
    return values, list(model.parameters())


def check_range(rank, backend):
    for dtype, r, w in SCALES:
        mine = slice(*[(0, 1), (1, 1), (1, 4)][rank])
        (value, *gradients), expected = weighted_mse(dtype, r, w, mine, group=dist.group.WORLD, backend=backend)
        torch.testing.assert_close([value, *(x / 3 for x in gradients)], expected, rtol=1e-5, atol=0)
    options = {"group": dist.group.WORLD, "backend": backend}
    huge, zero = torch.full((1,), 1.5e308, dtype=torch.float64), torch.zeros(1)
    for weights in (None, torch.full_like(huge, 1e300)):
        value = fusedloss.functional.l1_loss(huge, zero, weights=weights, **options)
        assert value.item() == pytest.approx(1.5e308)
    many = torch.full((10**4,), 1e35)
    assert fusedloss.functional.l1_loss(many * 0, zero + 2, weights=many, **options).item() == pytest.approx(2)
    # One rank's weights add up to 0, and another's are all 0 or masked. Their sums and gradients still count.
    weights = torch.tensor([[1.0, -1], [0, 1e38], [1, 1]])[rank].mul(1e-20).requires_grad_()
    value = fusedloss.functional.l1_loss(torch.tensor([5.0, 1]), zero, weights < 1, weights, **options)
    value.backward()
    assert value.item() == pytest.approx(5)
    assert (weights.grad * 1e-20).tolist() == pytest.approx([0, 0 if rank == 1 else -6], abs=1e-5)


def check_held_groups(rank):
    inputs = torch.full((2,), float(rank)), torch.zeros(2)
    subgroup = dist.new_group([0, 1, 2])
    default, other = (fusedloss.WeightedL1Loss(group=group) for group in (dist.group.WORLD, subgroup))
    assert pickle.loads(pickle.dumps(default))(*inputs) == 1 and copy.deepcopy(other).group is subgroup
    loaded = pickle.loads(pickle.dumps(other))
    dist.destroy_process_group(subgroup)
    del subgroup
    for loss in (loaded, other):
        with pytest.raises(ValueError, match="set its .group to a live process group"):
            loss(*inputs)
        assert "group=<gone>" in repr(loss)
        loss.load_state_dict(default.state_dict())
        loss.group = None
        assert loss(*inputs) == rank


def check_rank(rank):
    check_held_groups(rank)
    group = dist.group.WORLD
    for name, build in LOSSES.items():
        # Ranks on different backends must still agree on what they exchange.
        loss = build(group=group, backend=["auto", "triton", "torch"][rank])
        joint = train(DistributedDataParallel(Model(copy.deepcopy(loss)).double()), rank)
        torch.testing.assert_close(joint, train(Model(build()).double(), None), rtol=1e-11, atol=1e-13, msg=name)

    everything = torch.tensor([5.0, 1, 5, 7, 5, 2], dtype=torch.float16)
    mine = everything.tensor_split((2, 2))[rank].clone().requires_grad_()
    value = fusedloss.functional.cvar(mine, k=2, group=group)
    value.backward()
    assert value == 6 and mine.grad.tolist() == [[0.5, 0], [], [0.5, 1.5, 0.5, 0]][rank]

    # Rounded to the first rank's dtype, the threshold would tie with its item.
    mine = torch.tensor([1 + rank * 1e-4], dtype=torch.float32 if rank else torch.float16, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        fusedloss.functional.cvar(mine, k=2, group=group).backward()
    assert mine.grad == (1.5 if rank else 0)

    # Both ends come from other ranks, and would round to the first rank's item.
    mine = torch.tensor([[1], [1 - 1e-4, 0], [1 + 1e-4, 9]][rank], dtype=torch.float32 if rank else torch.float16)
    middle = fusedloss.functional.trimmed_mean(mine.requires_grad_(), 0.2, lower=0.2, group=group)
    assert middle.item() == pytest.approx(1) and torch.autograd.grad(middle, mine)[0].tolist() == [1, 0][: len(mine)]
    for backend in ("auto", "torch"):
        for r in (everything, torch.tensor([0.0, 0, 0, 1, 0, 5]), torch.zeros(6)):
            whole, part = (r, 0 * r, r != 2), [x.tensor_split((2, 2))[rank] for x in (r, 0 * r, r != 2)]
            scale = fusedloss.functional.robust_scale
            torch.testing.assert_close(scale(*part, group=group, backend=backend), scale(*whole))

    y_pred, weights = torch.tensor([2.0, torch.inf], requires_grad=True), torch.tensor([1.0, 0], requires_grad=True)
    mse = fusedloss.WeightedMSELoss(group=group)
    mse(y_pred, torch.zeros(2), weights=weights).backward()
    assert (y_pred.grad.tolist(), weights.grad.tolist()) == ([4, 0], [0, 0])
    for scale in (1e-60, 1e60):
        assert mse(torch.ones(2), torch.zeros(2), weights=torch.full((2,), scale, dtype=torch.float64)) == 1
    column = torch.ones(2, 1, requires_grad=True)
    mse(torch.tensor([1.0, 3.0]), torch.zeros(2), weights=column).backward()
    assert column.grad.flatten().tolist() == pytest.approx([-2, 2])
    assert mse(y_pred, torch.zeros(2), torch.zeros(2)) == 0
    assert mse(torch.full((1000,), 1e18), torch.zeros(1)).item() == pytest.approx(1e36)
    assert torch.compile(mse, backend="eager")(torch.full((2,), float(rank)), torch.zeros(2)) == pytest.approx(5 / 3)

    for backend in ("auto", "torch"):
        check_range(rank, backend)
    value, y_pred.grad = mse(y_pred[:1], torch.zeros(1)), None
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        value.backward()
    assert y_pred.grad.tolist() == [4, 0]

    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.grad(mse(y_pred, torch.zeros(2)), y_pred, create_graph=True)
    with pytest.raises(ValueError, match="eager mode only"):
        torch.func.grad(mse)(torch.zeros(2), torch.zeros(2))
    for options in ({"reduction": "none"}, {"dim": 0}):
        with pytest.raises(ValueError, match="group needs a full 'mean' or 'sum'"):
            fusedloss.functional.mse_loss(y_pred, y_pred, group=group, **options)


def test_three_ranks_train_like_one_process(tmp_path):
    ranks.run(check_rank, 3, tmp_path)


EAGER_CALLS = """
import sys, weakref, torch, fusedloss
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
world = weakref.ref(dist.group.WORLD)
y_pred, values, modules = torch.randn(40_000, 2, requires_grad=True), [], []
inputs = y_pred, torch.zeros(1, 1), y_pred > -1, torch.rand(40_000)
for backend in ("auto", "torch"):
    for grouped in (False, True):
        for build in (fusedloss.BarronLoss, fusedloss.AdaptiveRobustLoss, fusedloss.CVaRLoss):
            modules.append(build(group=world() if grouped else None, backend=backend))
            values.append(modules[-1](*inputs))
        values.append(fusedloss.functional.cvar(y_pred, 0.1, group=world() if grouped else None, backend=backend))
values += [fusedloss.nn.HuberLoss()(y_pred, y_pred * 0), fusedloss.special.huber(y_pred.abs(), y_pred).sum()]
sum(values).backward(retain_graph=True)
assert "torch._dynamo" not in sys.modules
dist.destroy_process_group()
assert world() is None
"""


def test_eager_calls_neither_import_the_compiler_nor_keep_the_group():
    subprocess.run(
        [sys.executable, "-c", EAGER_CALLS], cwd=Path(__file__).parents[2], env=os.environ | ranks.LOOPBACK, check=True
    )
