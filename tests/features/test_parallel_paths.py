"""Under FSDP2, DDP and tensor parallelism, on uneven ranks, the kernels run and move what they do in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fusedloss
from bench.analysis import traffic

from .. import ranks

RANKS = 3


class Regressor(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
        self.loss = fusedloss.AdaptiveRobustLoss(shape=(1, 2), **options)
        self.double()

    def forward(self, x, target, mask):
        return self.loss(self.body(x), target, mask)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def train(model, part=lambda x, starts: x):
    optimiser, values = torch.optim.Adam(model.parameters(), 0.05, foreach=False), []
    generator = torch.Generator().manual_seed(1)
    for starts in [(1, 8), (0, 4), (5, 11)]:
        x, target, noise = (torch.randn(11, n, generator=generator, dtype=torch.float64) for n in (4, 2, 2))
        optimiser.zero_grad()
        values.append(model(*(part(t, starts) for t in (x, target.masked_fill(noise > 0.7, torch.nan), noise <= 0.7))))
        values[-1].backward()
        optimiser.step()
    return values, [whole(parameter) for parameter in model.parameters()]


def check_training(rank, mesh, backend):
    expected, grouped = train(Regressor()), Regressor(group=dist.group.WORLD, backend=backend)

    def mine(x, starts):
        return x.tensor_split(starts)[rank]

    sharded = copy.deepcopy(grouped)
    fully_shard(sharded.body, mesh=mesh)
    split = Regressor(backend=backend)
    parallelize_module(split.body, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with fusedloss.explain() as calls:
        torch.testing.assert_close(train(fully_shard(sharded, mesh=mesh), mine), expected)
        torch.testing.assert_close(train(DistributedDataParallel(grouped), mine), expected)
        torch.testing.assert_close(train(split), expected)
    assert len(calls) == 9
    assert all(call.engine != "reference" or call.shape[0] == 0 for call in calls)


def steady_bytes(step):
    """Of the last of some steps, which follow a loss scale."""
    for _ in range(2):
        (step() * 1024).backward()
    with CommDebugMode() as exchanges:
        found = traffic.count(lambda: (step() * 1024).backward())
    assert all("all_reduce" in str(name) or "allreduce" in str(name) for name in exchanges.get_comm_counts())
    return found.requested


def check_group_traffic(rank):
    size, loss = 2**12 * (1 + rank), fusedloss.WeightedHuberLoss(group=dist.group.WORLD, backend="triton")
    y_pred, target = torch.randn(size, requires_grad=True), torch.randn(size)
    # The mask and the weights are read twice, as in one process. A new mask gives each step another denominator.
    assert steady_bytes(lambda: loss(y_pred, target)) / size == pytest.approx(12, abs=0.1)
    assert steady_bytes(lambda: loss(y_pred, target, torch.rand(size) < 0.5)) / size == pytest.approx(14, abs=0.1)
    assert steady_bytes(lambda: loss(y_pred, target, None, torch.rand(size))) / size == pytest.approx(20, abs=0.1)


def check_dtensor_traffic(mesh):
    torch.manual_seed(0)
    whole_pred, whole_target = torch.randn(2, 8, 2**11 + 1)
    for placement, target_placement in [(Shard(0), Shard(0)), (Shard(1), Replicate()), (Replicate(), Replicate())]:
        loss = fusedloss.CauchyLoss(backend="triton")
        y_pred = distribute_tensor(whole_pred, mesh, [placement]).requires_grad_()
        target = distribute_tensor(whole_target, mesh, [target_placement])
        mask, size = y_pred.detach() > 0, y_pred.to_local().numel()
        for arguments, expected in [((y_pred, target), 12), ((y_pred, target, mask), 14)]:
            assert steady_bytes(lambda: loss(*arguments)) / size == pytest.approx(expected, abs=0.15)  # noqa: B023
        assert y_pred.grad.placements == (placement,)

    torch.compiler.reset()
    y_pred = distribute_tensor(whole_pred, mesh, [Shard(0)]).requires_grad_()
    mask, compiled = y_pred.detach() > 0, torch.compile(loss, backend="aot_eager", fullgraph=True)
    found, expected = ([x := f(y_pred, target, mask), *torch.autograd.grad(x, y_pred)] for f in (compiled, loss))
    torch.testing.assert_close([x.to_local() for x in found], [x.to_local() for x in expected], rtol=0, atol=0)


def check_shards_that_are_still_being_reduced(mesh):
    torch.manual_seed(0)
    layer, x, target = torch.nn.Linear(6, 4), torch.randn(7, 6), torch.randn(7, 4)
    style = RowwiseParallel(input_layouts=Replicate(), use_local_output=False)
    split = parallelize_module(copy.deepcopy(layer), mesh, style)
    for loss in (fusedloss.CauchyLoss(backend="triton"), fusedloss.CVaRLoss(0.5, backend="triton")):
        found, expected = ([v := loss(f(x), target), *torch.autograd.grad(v, f.weight)] for f in (split, layer))
        torch.testing.assert_close([whole(v) for v in found], expected)
        with torch.no_grad():
            torch.testing.assert_close(whole(loss(split(x), target)), expected[0])


def check_rank(rank):
    mesh = init_device_mesh("cpu", (RANKS,))
    for backend in ("auto", "triton"):
        check_training(rank, mesh, backend)
    check_group_traffic(rank)
    check_dtensor_traffic(mesh)
    check_shards_that_are_still_being_reduced(mesh)


@pytest.mark.slow
def test_parallel_training_keeps_the_fast_path(tmp_path):
    ranks.run(check_rank, RANKS, tmp_path)
