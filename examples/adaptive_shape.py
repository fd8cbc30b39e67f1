"""The adaptive loss finds the shape and scale of each output's noise while the model trains.

    python examples/adaptive_shape.py --out adaptive_shape.png

Three outputs of a linear model get simulated noise from three members of Barron's family of distributions, so the
right answers are known.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusedloss

ROWS, STEPS = 4000, 400
# Each output's true α and scale.
NOISES = {"Gaussian": (2.0, 0.5), "hyperbolic": (1.0, 2.0), "Cauchy": (0.0, 0.2)}


def unit_noise(rows: int) -> Tensor:
    """One column for each of NOISES, with density proportional to exp(-ρ(x; α, 1))."""
    # At α = 1 that is exp(-√(1 + x²)), drawn by rejection from the Laplace density above it.
    laplace = torch.distributions.Laplace(0.0, 1.0).sample((2 * rows,))
    accepted = torch.rand_like(laplace) < (laplace.abs() - (1 + laplace**2).sqrt()).exp()
    return torch.stack([torch.randn(rows), laplace[accepted][:rows], torch.empty(rows).cauchy_(sigma=2**0.5)], 1)


def main(out: str) -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    true_alpha, true_scale = torch.tensor(list(NOISES.values())).T
    x = torch.randn(ROWS, 5)
    y = x @ torch.randn(5, 3) + true_scale * unit_noise(ROWS)

    model = nn.Linear(5, 3)
    # One α and one scale for each output. They are parameters, so the optimiser must be given them.
    loss = fusedloss.AdaptiveRobustLoss(alpha_init=0.5, shape=(1, 3))
    optimiser = torch.optim.Adam([*model.parameters(), *loss.parameters()], 0.1, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    history = []
    for _ in range(STEPS):
        history.append(torch.cat([loss.alpha, loss.scale]).detach())
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
        schedule.step()

    alphas, scales = torch.stack(history).unbind(1)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    print(f"{'noise':<12}{'true α':>8}{'learned':>9}{'true scale':>12}{'learned':>9}")
    learned = {}
    for i, name in enumerate(NOISES):
        alpha, scale = learned[name] = loss.alpha[0, i].item(), loss.scale[0, i].item()
        print(f"{name:<12}{true_alpha[i]:8.2f}{alpha:9.2f}{true_scale[i]:12.2f}{scale:9.2f}")
        for axes, path, true in ((left, alphas, true_alpha), (right, scales, true_scale)):
            axes.plot(path[:, i], color=f"C{i}", label=name)
            axes.axhline(true[i], color=f"C{i}", linestyle=":")
    left.set(xlabel="step", title="α (dotted: true)")
    right.set(xlabel="step", title="scale (dotted: true)")
    right.legend()
    figure.savefig(out)
    print(f"Wrote {out}")
    return learned


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="adaptive_shape.png", help="where to save the picture")
    main(parser.parse_args().out)
