"""Heads on two real processes."""

import copy

import pytest
import torch
import torch.distributed as dist

import fusedloss
from fusedloss.features.head import chunks
from fusedloss.functional import linear_loss

from .. import ranks
from .calls import assert_same, draw, in_chunks, results, unfused


def _group(rank):
    """The second rank has too few rows for chunks in some rounds, and none in others."""
    for rows in (30, 2, 0):
        for options in ({}, {"normalize": "valid"}, {"normalize": "numel"}, {"normalize": 9}, {"reduction": "sum"}):
            torch.manual_seed(rank)
            shape = (rows if rank else 22, 20)
            call = draw(shape, mask=shape, weights=shape[:1])
            call["weights"].requires_grad_()
            loss = fusedloss.AdaptiveRobustLoss(**options, group=dist.group.WORLD).double()
            with in_chunks(shape[0] > 2):
                found = results(linear_loss, call, loss, 3.0)
            torch.testing.assert_close(found, results(unfused, call, loss, 3.0), rtol=1e-10, atol=1e-12)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Linear(4, 3)
        self.head = fusedloss.LinearLoss(3, 20, fusedloss.AdaptiveRobustLoss(shape=(1, 20)))

    def forward(self, x, target, mask):
        return self.head(self.body(x), target, mask)


def _wrapped(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole, x, target = Model().double(), torch.randn(60, 4).double(), torch.randn(60, 20).double()
    mask, own = torch.rand(60, 20) < torch.linspace(0.2, 1, 60)[:, None], slice(30 * rank, 30 * rank + 30)
    value = whole.head.loss(whole.head.predict(whole.body(x)), target, mask)
    expected = value.detach(), *torch.autograd.grad(value, list(whole.parameters()))
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    for units in (None, ["head"], ["head.loss", "head"]):
        model = copy.deepcopy(whole)
        model.head.loss.group = dist.group.WORLD
        for name in [] if units is None else [*units, ""]:
            fully_shard(model.get_submodule(name), mesh=mesh, reshard_after_forward=True)
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if units is None else model
        with in_chunks(units is None or "head.loss" not in units):
            value = wrapped(x[own], target[own], mask[own])
        value.backward()
        gradients = [p.grad if units is None else p.grad.full_tensor() for p in model.parameters()]
        assert_same([value.detach(), *gradients], expected, 1e-10)
        with torch.no_grad():
            assert torch.equal(model.head.predict(x[:, :3]), whole.head.predict(x[:, :3]))


def _mixed_precision(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    head, call = fusedloss.LinearLoss(3, 20, fusedloss.CauchyLoss()), draw((60, 20), torch.bfloat16)
    call |= {name: x.detach().bfloat16().requires_grad_() for name, x in head.named_parameters()}
    mesh, policy = dist.device_mesh.init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with in_chunks():
        fully_shard(head, mesh=mesh, mp_policy=policy)(call["hidden"].float(), call["target"]).backward()
    assert_same([head.weight.grad.full_tensor().bfloat16()], results(unfused, call, head.loss)[2:3])


def _split_by_columns(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    mesh, call, loss = dist.device_mesh.init_device_mesh("cpu", (2,)), draw(), fusedloss.CauchyLoss()
    placements = {"hidden": Replicate(), "weight": Shard(0), "bias": Shard(0), "target": Shard(1)}
    spread = {name: distribute_tensor(x, mesh, [placements[name]]) for name, x in call.items()}
    assert_same([x.full_tensor() for x in results(linear_loss, spread, loss)], results(unfused, call, loss))


def _all(rank):
    with chunks.trying(144):
        for check in (_group, _wrapped, _mixed_precision, _split_by_columns):
            check(rank)


@pytest.mark.slow
def test_group_ddp_fsdp_and_dtensors(tmp_path):
    ranks.run(_all, 2, tmp_path)
