"""Low-rank recovery under a memory limit that the plain code exceeds.

    python examples/wide_head.py --out wide_head.png

A simulated table of 4,096 cells by 16,384 genes has rank 8, is stored in bytes, and a tenth of it is garbage. Its
prediction in float32 takes 268 MB, and that prediction's gradient as much again. The process is allowed 128 MB beyond
what it has once the table is loaded. Setting that limit needs Linux.
"""

import argparse
import contextlib
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusedloss

CELLS, GENES, RANK, NOISE, GARBAGE = 4096, 16_384, 8, 2.0, 0.1
ALLOWANCE = 128 * 10**6


@contextlib.contextmanager
def memory_limit(allowance: int) -> Iterator[None]:
    """Within the block, an allocation fails if it takes the process more than `allowance` bytes beyond its size now."""
    (kilobytes,) = re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1024 * int(kilobytes) + allowance, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def measure(clean: Tensor) -> Tensor:
    noisy = (clean + NOISE * torch.randn_like(clean)).round().clamp(-127, 127).to(torch.int8)
    return torch.where(torch.rand_like(clean) < GARBAGE, torch.randint_like(noisy, 127), noisy)


def main(out: str, steps: int) -> None:
    torch.manual_seed(0)
    true_codes, true_weight = 2 * torch.randn(CELLS, RANK), 2 * torch.randn(GENES, RANK)
    table = torch.cat([measure(codes @ true_weight.T) for codes in true_codes.split(256)])
    some_truth = true_codes[:64] @ true_weight.T

    codes = nn.Parameter(0.1 * torch.randn(CELLS, RANK))
    head = fusedloss.LinearLoss(RANK, GENES, fusedloss.WeightedHuberLoss(delta=1.345 * NOISE))
    optimiser = torch.optim.Adam([codes, *head.parameters()], 0.5, betas=(0.7, 0.9), eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    errors = []

    def step() -> None:
        optimiser.zero_grad()
        head(codes, table).backward()
        optimiser.step()
        schedule.step()
        with torch.no_grad():
            errors.append((head.predict(codes[:64]) - some_truth).square().mean().sqrt().item())

    # The first step starts torch's threads, whose stacks would count against the limit.
    step()
    with memory_limit(ALLOWANCE):
        try:
            head.loss(head.predict(codes), table).backward()
            print("plain code: fits")
        except RuntimeError as error:
            print(f"plain code: {str(error).rpartition('DefaultCPUAllocator: ')[2]}")
        for _ in range(steps - 1):
            step()
    print(f"LinearLoss: RMSE against the clean table went from {errors[0]:.2f} to {errors[-1]:.2f}")

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(range(1, steps + 1), errors, label="LinearLoss with Huber")
    axes.axhline(NOISE, color="black", linestyle=":", label="noise of a good reading")
    axes.set(xlabel="step", ylabel="RMSE against the clean table", title=f"Trained in {ALLOWANCE // 10**6} MB")
    axes.legend()
    figure.savefig(out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="wide_head.png", help="where to save the picture")
    parser.add_argument("--steps", type=int, default=40, help="how long to train")
    main(**vars(parser.parse_args()))
