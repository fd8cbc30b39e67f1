"""Draw ρ and ψ of every family, for docs/choosing.md: `python -m tools.draw_curves`."""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure

from fusedloss.catalog import FAMILIES

COLUMNS, REACH = 5, 6
# Families are drawn at their defaults, except where those would hide what sets them apart.
SETTINGS: dict[str, list[dict[str, float]]] = {
    "smooth_l1": [{"beta": 2.0}],
    "barron": [{"alpha": 1.0}, {"alpha": -2.0}, {"alpha": -math.inf}],
    "charbonnier": [{"eps": 0.5}],
    "quantile": [{"quantile": 0.8}],
    "expectile": [{"expectile": 0.8}],
    "quantile_huber": [{"quantile": 0.8}],
}


def draw() -> Figure:
    panels = [
        (name, entry.module(**setting)) for name, entry in FAMILIES.items() for setting in SETTINGS.get(name, [{}])
    ]
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(2.4 * COLUMNS, 2.3 * rows), layout="constrained")
    r = torch.linspace(-REACH, REACH, 1201, dtype=torch.float64)
    for place, (name, loss) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        axes.axhline(0, color="lightgrey", linewidth=0.8)
        axes.plot(r, loss.rho(r), label="ρ, the loss")
        axes.plot(r, loss.psi(r), "--", label="ψ = dρ/dr, the pull of a residual r")
        values = ", ".join(f"{p.name}={getattr(loss, p.name):g}" for p in loss.family.parameters)
        axes.set_title(f"{name}\n{values}", fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def titles(figure: Figure) -> str:
    """What the picture shows. The file carries this as its description, by which a test tells that it is current."""
    return "; ".join(" ".join(axes.get_title().split()) for axes in figure.axes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=Path(__file__).parents[1] / "docs" / "curves.png", help="where to save it")
    figure = draw()
    figure.savefig(parser.parse_args().out, dpi=90, metadata={"Description": titles(figure)})
