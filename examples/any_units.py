"""A self-scaling Tukey loss and a trimmed loss need no tuning when the targets are multiplied by 1,000.

    python examples/any_units.py --out any_units.png

The data is the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004), "Least angle regression", as shipped
in scikit-learn. This script corrupts a fifth of the training labels, and the held-out ones stay clean. Every loss
trains a linear model from zero, with the same settings in both units.
"""

import argparse
from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from torch import Tensor

from fusedloss import TrimmedLoss, TukeyBiweightLoss, WeightedMSELoss
from fusedloss.functional import robust_scale, tukey_biweight_loss

TRAINING_ROWS, CORRUPTED, STEPS = 300, 0.2, 300
FACTORS = 1, 1000


def self_scaling_tukey(y_pred: Tensor, target: Tensor) -> Tensor:
    return tukey_biweight_loss(y_pred, target, c=4.685 * robust_scale(y_pred, target))


LOSSES = {
    "MSE": WeightedMSELoss(),
    # This threshold suits the study's own units, in which the noise has a standard deviation of about 55.
    "Tukey, fixed c": TukeyBiweightLoss(c=4.685 * 55),
    "Tukey, self-scaling": self_scaling_tukey,
    "Trimmed": TrimmedLoss(trim=0.25),
}


def fit(loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Plain gradient descent. These losses' gradients are in the targets' units, so one rate serves all units."""
    weights = torch.zeros(x.shape[1], requires_grad=True)
    optimiser = torch.optim.SGD([weights], lr=0.1)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(x @ weights, y).backward()
        optimiser.step()
    return weights.detach()


def main(out: str) -> dict[str, dict[int, float]]:
    torch.manual_seed(0)
    x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    x = torch.cat([x / x.std(0), torch.ones(len(x), 1)], dim=1)
    train, test = torch.randperm(len(x)).tensor_split([TRAINING_ROWS])
    # A slipped decimal point makes a label ten times too large.
    corrupted = y[train].clone()
    corrupted[: round(CORRUPTED * TRAINING_ROWS)] *= 10

    runs = {"MSE, clean labels": (LOSSES["MSE"], y[train])} | {name: (loss, corrupted) for name, loss in LOSSES.items()}
    errors: dict[str, dict[int, float]] = {name: {} for name in runs}
    print("RMSE on clean held-out labels, in the study's units")
    print(f"{'trained on targets':<22}" + "".join(f"{f'× {factor}':>8}" for factor in FACTORS))
    for name, (loss, labels) in runs.items():
        for factor in FACTORS:
            y_pred = x[test] @ fit(loss, x[train], factor * labels) / factor
            errors[name][factor] = (y_pred - y[test]).square().mean().sqrt().item()
        print(f"{name:<22}" + "".join(f"{error:8.1f}" for error in errors[name].values()))

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for shift, factor in zip((-0.2, 0.2), FACTORS, strict=True):
        places, lengths = [i + shift for i in range(len(errors))], [error[factor] for error in errors.values()]
        axes.bar_label(axes.barh(places, lengths, 0.4, label=f"targets × {factor:,}"), fmt="%.1f", padding=3)
    axes.set_yticks(range(len(errors)), list(errors))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend()
    axes.set(xlabel="RMSE on clean held-out labels", title=f"Diabetes data, {CORRUPTED:.0%} of training labels × 10")
    figure.savefig(out)
    print(f"Wrote {out}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="any_units.png", help="where to save the picture")
    main(parser.parse_args().out)
