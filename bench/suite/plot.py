"""One picture of a run: each rival's time beside ours, and times by size."""

import math
from collections import Counter
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .cases import SCALES, Case
from .measure import Result
from .report import Run, label, rivals_in
from .tables import duration

COLORS = {"ours": "#0b6fc2", "compiled": "#e69f00", "torch": "#009e73", "eager": "#6f767d", "textbook": "#c9cdd2"}
OTHER_COLOR = "#cc79a7"
LABELS = {"ours": "fusedloss", "eager": "fastest eager torch"}
MOST_ROWS = 30
# A run that has all of these at the headline size shows them. Any other shows what it has.
SHOWN = {
    "mse": "MSE",
    "huber": "Huber",
    "masked": "Huber, mask\nand weights",
    "pseudo_huber": "Pseudo-Huber",
    "cauchy": "Cauchy",
    "tukey_biweight": "Tukey",
    "barron": "Barron",
    "adaptive": "Adaptive Barron",
    "cvar": "CVaR",
    "training": "Whole\ntraining step",
}


def _contenders(results: list[Result]) -> list[str]:
    return ["ours", *rivals_in(results)]


def _bars(axes: Axes, rows: dict[str, Result]) -> None:
    position, centers = 0.0, []
    for result in rows.values():
        names = _contenders([result])
        centers.append(position + (len(names) - 1) / 2)
        for name in names:
            bar = axes.barh(position, result.speedup(name), height=0.9, color=COLORS.get(name, OTHER_COLOR))
            text = duration(result.timings[name].median) if name == "ours" else f"{result.speedup(name):.2f}×"
            axes.bar_label(bar, [text], padding=3, fontsize=8, fontweight="bold" if name == "ours" else "normal")
            position += 1
        position += 0.8
    axes.set_yticks(centers, list(rows))
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("time over ours (shorter is better)")


def _curves(axes: Axes, results: list[Result]) -> None:
    for name in _contenders(results):
        points = sorted((r.case.elements, r.timings[name].median * 1e3) for r in results if name in r.timings)
        axes.plot(*zip(*points, strict=True), "o-", color=COLORS.get(name, OTHER_COLOR), markersize=3.5)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set(xlabel="elements", ylabel="milliseconds")
    axes.grid(alpha=0.25)


def _rows(run: Run) -> tuple[str, dict[str, Result]]:
    """The title of the bars, and their results by label."""
    headline, by_name = SCALES[run.kind].headline, {result.case.name: result for result in run.results}
    shown = {title: Case(loss, headline).name for loss, title in SHOWN.items()}
    if by_name.keys() >= set(shown.values()):
        title = f"Forward plus backward, $2^{{{math.log2(headline):.0f}}}$ float32 elements"
        mapped = ", memory kept mapped" if run.kind == "cpu" else ""
        return title + mapped, {title: by_name[name] for title, name in shown.items()}
    title = f"The first {MOST_ROWS} of {len(by_name)} cases" if len(by_name) > MOST_ROWS else "The cases measured"
    return title, dict(list(by_name.items())[:MOST_ROWS])


def draw(run: Run) -> Figure:
    title, rows = _rows(run)
    plain = [r for r in run.results if r.case.name == Case(r.case.loss, r.case.elements).name]
    by_size = [loss for loss, sizes in Counter(r.case.loss for r in plain).most_common(2) if sizes > 2]
    figure = Figure(figsize=(11, max(4.5, 1.6 + 0.55 * len(rows))), layout="constrained")
    panels = figure.subplot_mosaic(";".join(f"BBB{row}{row}" for row in range(len(by_size))) or "B")
    _bars(panels["B"], rows)
    panels["B"].set_title(title, loc="left", fontsize=11)
    for row, loss in enumerate(by_size):
        _curves(panels[str(row)], [result for result in plain if result.case.loss == loss])
        panels[str(row)].set_title(f"{' '.join(SHOWN.get(loss, loss).split())} by size", loc="left", fontsize=11)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    names = _contenders([*rows.values(), *(result for result in plain if result.case.loss in by_size)])
    handles = [Patch(color=COLORS.get(name, OTHER_COLOR), label=LABELS.get(name, label(name))) for name in names]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel("\n".join(run.machine.values()), fontsize=8, color="#555555")
    return figure


def save(run: Run, path: Path) -> None:
    draw(run).savefig(path, dpi=130)
