"""CVaR lowers the worst errors, and pays for it in the average.

    python examples/worst_case.py --out worst_case.png

A cubic is fitted to a simulated curve that it cannot match everywhere, from inputs that are rare near the ends. The
mean squared error gives those ends up. CVaR trains on the worst 2% of the samples at each step, so it does not.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusedloss
from fusedloss.functional import cvar

ROWS, ALPHA, STEPS = 4000, 0.02, 400


def draw_data() -> tuple[Tensor, Tensor]:
    x = 2 * torch.distributions.Beta(4.0, 4.0).sample((ROWS, 1)) - 1
    return x, torch.sin(5 * x) + 0.03 * torch.randn_like(x)


def powers(x: Tensor) -> Tensor:
    return (2 * x) ** torch.arange(1, 4)


def train(loss: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    model, features = nn.Linear(3, 1), powers(x)
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(model(features), y).backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


def main(out: str) -> dict[str, dict[str, float]]:
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = draw_data(), draw_data()
    losses = {"MSE": fusedloss.WeightedMSELoss(), "CVaR": fusedloss.CVaRLoss(alpha=ALPHA, base_loss="mse")}

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.scatter(x_test, y_test, s=4, color="lightgrey", label="held-out data")
    ordered = x_test.sort(0).values
    print(f"{'held-out |error|':<18}{'mean':>7}{f'worst {ALPHA:.0%}':>10}{'largest':>9}")
    results = {}
    for name, loss in losses.items():
        model = train(loss, x, y)
        errors = (model(powers(x_test)) - y_test).abs().flatten()
        # `cvar` also serves as a metric: the mean of the worst errors.
        mean, tail, largest = errors.mean().item(), cvar(errors, ALPHA).item(), errors.max().item()
        results[name] = {"mean": mean, "tail": tail, "largest": largest}
        print(f"{name:<18}{mean:7.3f}{tail:10.3f}{largest:9.3f}")
        left.plot(ordered, model(powers(ordered)), label=name)
        right.semilogx(100 * torch.arange(1, ROWS + 1) / ROWS, errors.sort(descending=True).values, label=name)
    left.set(xlabel="x", ylabel="y", title="The two cubics")
    right.set(xlabel="% of samples with at least this error", ylabel="|error|", title="Held-out errors, worst first")
    left.legend()
    right.legend()
    figure.savefig(out)
    print(f"Wrote {out}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="worst_case.png", help="where to save the picture")
    main(parser.parse_args().out)
