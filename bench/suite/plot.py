"""One picture of a run: times at the headline size, and times by size."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .cases import SCALES, Case
from .measure import Result
from .report import RIVALS, Run

COLORS = {"ours": "#0b6fc2", "compiled": "#e69f00", "torch": "#009e73", "eager": "#a3a9b0"}
LABELS = {**RIVALS, "ours": "fusedloss", "eager": "eager torch"}
SHOWN = {
    "mse": "MSE",
    "huber": "Huber",
    "masked": "Huber, mask\nand weights",
    "pseudo_huber": "Pseudo-Huber",
    "cauchy": "Cauchy",
    "tukey_biweight": "Tukey",
    "barron": "Barron",
    "adaptive": "Adaptive Barron",
    "cvar": "CVaR\n(eager: topk)",
    "training": "Whole\ntraining step",
}


def _bars(axes: Axes, results: list[Result]) -> None:
    position, centers = 0.0, []
    for result in results:
        names = [name for name in COLORS if name in result.timings]
        centers.append(position + (len(names) - 1) / 2)
        for name in names:
            milliseconds = result.timings[name].median * 1e3
            bar = axes.barh(position, milliseconds, height=0.9, color=COLORS[name])
            label = f"{milliseconds:.3g} ms" if name == "ours" else f"{result.speedup(name):.1f}×"
            axes.bar_label(bar, [label], padding=3, fontsize=8, fontweight="bold" if name == "ours" else "normal")
            position += 1
        position += 0.8
    axes.set_yticks(centers, [SHOWN[result.case.loss] for result in results])
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds (shorter is better); × is a rival's time over ours")


def _curves(axes: Axes, results: list[Result]) -> None:
    for name, color in COLORS.items():
        points = sorted((r.case.elements, r.timings[name].median * 1e3) for r in results if name in r.timings)
        if len(points) > 1:
            axes.plot(*zip(*points, strict=True), "o-", color=color, markersize=3.5)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_ylabel("milliseconds")
    axes.grid(alpha=0.25)


def save(run: Run, path: Path) -> None:
    plain = [r for r in run.results if r.case.name == Case(r.case.loss, r.case.elements).name]
    headline = SCALES[run.kind].headline
    figure = Figure(figsize=(11, 6.8), layout="constrained")
    panels = figure.subplot_mosaic([["bars", "pseudo_huber"], ["bars", "huber"]], width_ratios=[3, 2])
    _bars(panels["bars"], [r for loss in SHOWN for r in plain if r.case[:2] == (loss, headline)])
    panels["bars"].set_title(f"Forward plus backward, $2^{{{math.log2(headline):.0f}}}$ float32 elements", loc="left")
    for loss in ("pseudo_huber", "huber"):
        _curves(panels[loss], [result for result in plain if result.case.loss == loss])
        panels[loss].set_title(f"{SHOWN[loss]} by size", loc="left")
    panels["huber"].set_xlabel("elements")
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=color, label=LABELS[name]) for name, color in COLORS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel("\n".join(run.machine.values()), fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)
