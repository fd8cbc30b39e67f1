"""A Huber warm-up followed by Tukey, beside each of them alone.

    python examples/warm_up.py --out warm_up.png

A simulated sensor follows a smooth curve, but drops out and reads about 0 a quarter of the time. An untrained network
also says about 0, so to Tukey's loss the dropouts look like the data and the true readings like outliers.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusedloss

POINTS, NOISE, DROPOUTS, STEPS = 600, 0.3, 0.25, 400


def truth(x: Tensor) -> Tensor:
    return 4 + 1.5 * torch.sin(2 * x)


def train(stages: list[nn.Module], x: Tensor, y: Tensor) -> nn.Module:
    """The same network from the same start, for STEPS steps with each loss in turn."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS * len(stages))
    for loss in stages:
        for _ in range(STEPS):
            optimiser.zero_grad()
            loss(model(x), y).backward()
            optimiser.step()
            schedule.step()
    return model.requires_grad_(False)


def main(out: str) -> dict[str, float]:
    torch.manual_seed(0)
    x = 4 * torch.rand(POINTS, 1) - 2
    y = truth(x) * (torch.rand_like(x) > DROPOUTS) + NOISE * torch.randn_like(x)

    # Huber is convex, so every point pulls and the majority wins. But the dropouts never stop pulling, which leaves a
    # bias. Tukey ignores whatever lies beyond c, which removes that bias once the fit is close.
    huber = fusedloss.WeightedHuberLoss(delta=1.345 * NOISE)
    tukey = fusedloss.TukeyBiweightLoss(c=4.685 * NOISE)
    recipes = {"Tukey from cold": [tukey, tukey], "Huber": [huber, huber], "Huber, then Tukey": [huber, tukey]}

    grid = torch.linspace(-2, 2, 400)[:, None]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(x, y, s=5, color="lightgrey", label="readings")
    print("RMSE against the true curve")
    errors = {}
    for name, stages in recipes.items():
        fitted = train(stages, x, y)(grid)
        errors[name] = (fitted - truth(grid)).square().mean().sqrt().item()
        print(f"{name:<19}{errors[name]:.3f}")
        axes.plot(grid, fitted, label=f"{name}: RMSE {errors[name]:.3f}")
    axes.plot(grid, truth(grid), "k:", label="truth")
    axes.set(xlabel="x", ylabel="y", title=f"{DROPOUTS:.0%} of the readings are dropouts")
    axes.legend(loc=(0.5, 0.24))
    figure.savefig(out)
    print(f"Wrote {out}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="warm_up.png", help="where to save the picture")
    main(parser.parse_args().out)
