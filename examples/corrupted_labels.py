"""Robust losses against MSE on real data, with a fifth of the training labels corrupted.

    python examples/corrupted_labels.py --out corrupted_labels.png

The data is the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004), "Least angle regression", as shipped
in scikit-learn: ten measurements of 442 patients, and the progression of their disease a year later. The corruption
is this script's own, and the held-out labels stay clean.
"""

import argparse
import copy

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from torch import Tensor, nn

import fusedloss

SPLITS, TRAINING_ROWS, CORRUPTED, STEPS = 5, 300, 0.2, 150
# Labels are trained on in hundreds, and errors are reported in the study's own units.
UNIT = 100


def fit(start: nn.Module, loss: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    model = copy.deepcopy(start)
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
        schedule.step()
    return model


def held_out_errors(x: Tensor, y: Tensor) -> dict[str, float]:
    """Each loss's root mean squared error on one random split."""
    train, test = torch.randperm(len(x)).tensor_split([TRAINING_ROWS])
    # A slipped decimal point makes a label ten times too large.
    corrupted = y[train].clone()
    corrupted[: round(CORRUPTED * TRAINING_ROWS)] *= 10

    cold = nn.Linear(x.shape[1], 1)
    models = {
        "MSE, clean labels": fit(cold, fusedloss.WeightedMSELoss(), x[train], y[train]),
        "MSE": fit(cold, fusedloss.WeightedMSELoss(), x[train], corrupted),
        "L1": fit(cold, fusedloss.WeightedL1Loss(), x[train], corrupted),
    }
    # L1 needs no threshold. Its residuals give the noise level for the other losses' thresholds, and its fit is the
    # warm start that Cauchy and Tukey need. Neither step sees a clean label.
    sigma = fusedloss.functional.robust_scale(models["L1"](x[train]), corrupted)
    for name, loss in {
        "Huber": fusedloss.WeightedHuberLoss(delta=1.345 * sigma),
        "Cauchy": fusedloss.CauchyLoss(c=2.385 * sigma),
        "Tukey": fusedloss.TukeyBiweightLoss(c=4.685 * sigma),
    }.items():
        models[name] = fit(models["L1"], loss, x[train], corrupted)
    return {name: UNIT * (model(x[test]) - y[test]).square().mean().sqrt().item() for name, model in models.items()}


def main(out: str) -> dict[str, float]:
    torch.manual_seed(0)
    x, y = (torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True))
    splits = [held_out_errors(x / x.std(0), y[:, None] / UNIT) for _ in range(SPLITS)]
    errors = {name: torch.tensor([split[name] for split in splits]) for name in splits[0]}

    print(f"RMSE on clean held-out labels over {SPLITS} splits, with {CORRUPTED:.0%} of the training labels corrupted")
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, values in errors.items():
        print(f"{name:<18}{values.mean():6.1f}  ({values.min():.1f} to {values.max():.1f})")
        colour = {"MSE, clean labels": "grey", "MSE": "tab:red"}.get(name, "tab:blue")
        axes.bar_label(axes.barh(name, values.mean().item(), color=colour), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="RMSE on clean held-out labels", title=f"Diabetes data, {CORRUPTED:.0%} of training labels × 10")
    figure.savefig(out)
    print(f"Wrote {out}")
    return {name: values.mean().item() for name, values in errors.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="corrupted_labels.png", help="where to save the picture")
    main(parser.parse_args().out)
