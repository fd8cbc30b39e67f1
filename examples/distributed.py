"""With `group=`, processes that hold uneven shards train as one process would on all the data.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --out distributed.png

It runs on the CPU, over gloo. Without `group=`, DistributedDataParallel averages the ranks' own means, which gives a
small shard as much say as a large one.
"""

import argparse

import torch
import torch.distributed as dist

# DDP and the optimisers import this. Imported after `init_process_group`, it would keep the group alive for good.
import torch.distributed.nn
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fusedloss

ROWS, STEPS = 600, 60


class Regressor(nn.Module):
    """The loss has learned parameters, so it sits inside the module that DDP wraps. Outside, they would drift apart."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        torch.manual_seed(1)
        self.linear = nn.Linear(4, 1)
        self.loss = fusedloss.AdaptiveRobustLoss(group=group)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        # A missing label is NaN, and the mask keeps it out of the sum, the count and the gradients.
        return self.loss(self.linear(x), y, mask=~y.isnan())


def train(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """All the parameters, after each step."""
    optimiser, path = torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(STEPS):
        optimiser.zero_grad()
        model(x, y).backward()
        optimiser.step()
        path.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    return torch.stack(path)


def main(out: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    x = torch.randn(ROWS, 4)
    y = x @ torch.randn(4, 1) + torch.distributions.StudentT(3.0).sample((ROWS, 1))
    y[torch.rand(ROWS) < 0.3] = torch.nan
    # Each rank but the last gets a small shard.
    starts = [ROWS * i // (10 * ranks) for i in range(1, ranks)]
    shard = x.tensor_split(starts)[rank], y.tensor_split(starts)[rank]

    paths = {
        "group=WORLD": train(DistributedDataParallel(Regressor(dist.group.WORLD)), *shard),
        "group=None": train(DistributedDataParallel(Regressor(None)), *shard),
    }
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        return

    alone = train(Regressor(None), x, y)
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    print(f"Largest difference from one process's parameters in {STEPS} steps on {ranks} ranks")
    for name, path in paths.items():
        distance = (path - alone).abs().amax(1)
        print(f"{name:<13}{distance.max():.1e}")
        axes.plot(distance, label=name)
    axes.set_yscale("symlog", linthresh=1e-8)
    axes.set(xlabel="step", ylabel="largest difference", title="Distance from one process's parameters", ylim=(0, 10))
    axes.legend(loc="center right")
    figure.savefig(out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="distributed.png", help="where to save the picture")
    main(parser.parse_args().out)
