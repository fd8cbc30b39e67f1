"""Three processes on gloo, with uneven and empty shards, end where one process would."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fusedloss

LOSSES = {
    "weighted mean": lambda **o: fusedloss.WeightedHuberLoss(**o),
    "valid count": lambda **o: fusedloss.CauchyLoss(normalize="valid", **o),
    "element count": lambda **o: fusedloss.LogCoshLoss(normalize="numel", **o),
    "given denominator": lambda **o: fusedloss.WeightedL1Loss(normalize=40, **o),
    "sum": lambda **o: fusedloss.PseudoHuberLoss(0.1, "sum", **o),
    "adaptive": lambda **o: fusedloss.AdaptiveRobustLoss(shape=(1, 2), **o),
    "worst samples": lambda **o: fusedloss.CVaRLoss(0.3, "huber", **o),
    "worst elements": lambda **o: fusedloss.CVaRLoss(0.27, over="element", tail="exact", **o),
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


def check_rank(rank, store):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 3, rank)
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

    y_pred, weights = torch.tensor([2.0, torch.inf], requires_grad=True), torch.tensor([1.0, 0], requires_grad=True)
    mse = fusedloss.WeightedMSELoss(group=group)
    mse(y_pred, torch.zeros(2), weights=weights).backward()
    assert (y_pred.grad.tolist(), weights.grad.tolist()) == ([4, 0], [0, 0])
    assert mse(y_pred, torch.zeros(2), torch.zeros(2)) == 0
    assert mse(torch.full((1000,), 1e18), torch.zeros(1)).item() == pytest.approx(1e36)
    assert torch.compile(mse, backend="eager")(torch.full((2,), float(rank)), torch.zeros(2)) == pytest.approx(5 / 3)

    with pytest.raises(ValueError, match="first derivatives only"):
        torch.autograd.grad(mse(y_pred, torch.zeros(2)), y_pred, create_graph=True)
    with pytest.raises(ValueError, match="eager mode only"):
        torch.func.grad(mse)(torch.zeros(2), torch.zeros(2))
    for options in ({"reduction": "none"}, {"dim": 0}):
        with pytest.raises(ValueError, match="group needs a full 'mean' or 'sum'"):
            fusedloss.functional.mse_loss(y_pred, y_pred, group=group, **options)
    dist.barrier()
    dist.destroy_process_group()


def test_three_ranks_train_like_one_process(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=3)
