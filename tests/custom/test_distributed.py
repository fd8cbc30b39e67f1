"""Two ranks with uneven shards get the mean of one process, by `group=` and as DTensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from fusedloss import CustomLoss

from .. import ranks
from .formulas import pole


def _on_rank(rank):
    torch.manual_seed(0)
    y_pred, target = torch.randn(2, 7, 3)
    target[::3] = y_pred[::3]
    mask, c = y_pred != target, torch.tensor(0.7, requires_grad=True)
    expected = pole((target - y_pred.requires_grad_())[mask], c).mean()
    slopes = torch.autograd.grad(expected, (y_pred, c))
    own, mesh = slice(2, None) if rank else slice(2), init_device_mesh("cpu", (2,))
    for backend in "torch", "auto", "triton":
        value = CustomLoss(pole, group=dist.group.WORLD, backend=backend, c=c)(y_pred[own], target[own], mask[own])
        found = torch.autograd.grad(value, (y_pred, c))
        for gradient in found:
            dist.all_reduce(gradient)
        # DDP averages the ranks' gradients.
        torch.testing.assert_close([value, *(gradient / 2 for gradient in found)], [expected, *slopes])

        shards = [distribute_tensor(x, mesh, [Shard(0)]) for x in (y_pred, target, mask)]
        value = CustomLoss(pole, backend=backend, c=0.7)(*shards)
        (gradient,) = torch.autograd.grad(value, shards[0])
        torch.testing.assert_close([value.full_tensor(), gradient.full_tensor()], [expected, slopes[0]])


@pytest.mark.slow
def test_two_ranks_get_the_mean_of_one_process(tmp_path):
    ranks.run(_on_rank, 2, tmp_path)
