"""Find the best tile size, warps and grid for each formula and element size on this GPU.

Candidates are screened in parallel, and then timed by graph replay. A winner is timed again, and then tested on more
layouts. Only what passes all that is written to the table.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import fusedloss
from fusedloss import dispatch, parallel
from fusedloss.catalog import FAMILIES
from fusedloss.kernels import device as launcher
from fusedloss.kernels import tuning
from fusedloss.testing import assert_matches_reference

from .. import machine
from ..analysis import machine_code
from ..suite import contests
from ..suite.measure import WARM_STEPS, make_step, outputs, require_equal
from ..suite.timing import BATCH_SECONDS, Timing, capture, own_stream, race_graphs
from ..suite.workloads import Draw
from .journal import Journal, Row
from .steps import without_paths

FORMULAS = [*FAMILIES, "barron_likelihood"]
# By bytes per element. float64 has no speed target, and keeps the defaults.
DTYPES = {4: torch.float32, 2: torch.bfloat16}
# The elements at which candidates are checked and timed. Both sizes run the same machine code.
SIZES = {"gpu": (2**22, 2**27), "rehearsal": (2**10, 2**11)}
SCREENED = ("dense", "masked")
RETESTED = (*SCREENED, "short rows", "per sample", "per column", "transposed")
# A candidate must win by this much beyond the spread of both timings.
MARGIN = 0.01


class Trial(NamedTuple):
    formula: str
    itemsize: int
    config: tuning.Config

    @property
    def entry(self) -> str:
        return f"{self.formula}, {self.itemsize} bytes"

    @property
    def table(self) -> tuning.Table:
        return {self.formula: {str(self.itemsize): self.config}}


@contextlib.contextmanager
def under(table: tuning.Table) -> Iterator[None]:
    """Plan the calls in this block, and no others, with `table`."""
    with tuning.trying(table):
        dispatch.forget()
        try:
            yield
        finally:
            dispatch.forget()


def _call(trial: Trial, layout: str, elements: int, device: torch.device) -> tuple[torch.nn.Module, list[Tensor]]:
    """A module that runs the formula's kernels, and its arguments."""
    rows = {"short rows": (elements // 3, 3), "per sample": (16, elements // 16)}
    shape = (elements + 1,) if layout in SCREENED else rows.get(layout, (elements // 64, 64))
    draw = Draw(device, DTYPES[trial.itemsize])
    y_pred = draw.normal(*shape).requires_grad_()
    inputs = [y_pred, draw.normal(*shape[::-1]).T if layout == "transposed" else draw.normal(*shape)]
    if layout in ("masked", "short rows"):
        inputs += [draw.uniform(shape[0]) > 0.2, draw.uniform(shape[0])]
    module: Callable[..., torch.nn.Module] = partial(fusedloss.AdaptiveRobustLoss, 0.5, 0.25)
    if trial.formula in FAMILIES:
        module = FAMILIES[trial.formula].module
    options = contests.parameters(trial.formula) if trial.formula in FAMILIES else {}
    return module(**options, backend="triton", dim={"per sample": 1, "per column": 0}.get(layout)).to(device), inputs


def examine(kind: str, layouts: Sequence[str], trial: Trial) -> tuple[str, str]:
    """An outcome and its reason. A spill only rejects a configuration. A wrong result or an error is a failure."""
    elements = SIZES[kind][0]
    with under(trial.table):
        for layout in layouts:
            try:
                # The interpreter has no machine code.
                if not launcher.INTERPRETED:
                    module, (y_pred, target, *rest) = _call(trial, layout, elements, torch.device("cpu"))
                    named = dict(zip(("mask", "weights"), rest, strict=False))
                    cost = machine_code.cost(machine_code.main_launch(module, y_pred, target, **named))
                    if cost.spilled_bytes:
                        return "rejected", f"{layout}: spills {cost.spilled_bytes} bytes"
                module, inputs = _call(trial, layout, elements, machine.device_for(kind))
                # The first is predicted, and the second is not.
                for upstream in (1.0, 1024.0):
                    assert_matches_reference(module, *inputs, upstream=upstream)
            except Exception as error:
                return "failed", without_paths(f"{layout}: {type(error).__name__}: {error}")
    return "passed", ""


def tilings(default: Trial, kind: str) -> list[Trial]:
    """The candidates that differ in their machine code. A thread loads one, two or four 16-byte vectors."""
    shapes = itertools.product((4, 8), (1, 2, 4)) if kind == "gpu" else [(1, 1)]
    configs = [default.config._replace(lanes=32 * w * v * 16 // default.itemsize, warps=w) for w, v in shapes]
    return [default._replace(config=config) for config in configs if config != default.config]


def _race(trials: Sequence[Trial], layout: str, kind: str) -> dict[tuning.Config, Timing]:
    """The device's time for each. All must give the first one's results at this size too."""
    device = machine.device_for(kind)
    module, inputs = _call(trials[0], layout, SIZES[kind][1], device)
    contest = contests.Contest(tuple(inputs), {}, (inputs[0], *module.parameters()))
    with under(trials[0].table):
        expected = outputs(module, contest)
    step, graphs = make_step(module, contest, "steady", expected[0]), {}
    for trial in trials:
        with under(trial.table):
            require_equal(f"{trial.entry}, {trial.config}", outputs(module, contest), expected, 1e-3)
            for _ in range(WARM_STEPS):
                step()
            graphs[trial.config] = capture(step, device)
    return race_graphs(graphs, device, 5, BATCH_SECONDS / 2)


def beats(timings: Mapping[tuning.Config, Timing], config: tuning.Config, other: tuning.Config) -> bool:
    return timings[config].high < timings[other].low * (1 - MARGIN)


def _time(default: Trial, sound: list[Trial], kind: str) -> dict[str, Sequence[float]]:
    """The times of every sound tiling on every grid, and under "chosen" the configuration to use."""
    grids = (16 * torch.cuda.get_device_properties().multi_processor_count, 4096, 16384) if kind == "gpu" else (2,)
    others = [trial._replace(config=trial.config._replace(programs=n)) for trial in [default, *sound] for n in grids]
    timings = _race(list(dict.fromkeys([default, *others])), "dense", kind)
    best = min(timings, key=lambda config: timings[config].median)
    pair = [default, default._replace(config=best)]
    # The best of many may only have been lucky, and it must not cost a masked call anything.
    wins = beats(timings, best, default.config) and beats(_race(pair, "dense", kind), best, default.config)
    wins = wins and not beats(_race(pair, "masked", kind), default.config, best)
    return {"chosen": best if wins else default.config, **{str(config): t for config, t in timings.items()}}


def _check(trials: dict[str, Trial], layouts: Sequence[str], kind: str, journal: Journal, jobs: int) -> list[Trial]:
    """Those that are fit. Each is checked once, however often the sweep is resumed."""
    journal.plan("tune", trials)
    names = {trials[name]: name for name in journal.left("tune", [*trials])}
    for trial, outcome in parallel.as_finished(partial(examine, kind, layouts), [*names], jobs):
        journal.add(Row("tune", names[trial], *outcome))
    rows = journal.items("tune")
    return [trial for name, trial in trials.items() if rows[name].outcome == "passed"]


def main(kind: str, out: Path, jobs: int) -> int:
    """Write kernels/tuned.json as it should now be into `out`. The GPU command installs it from there."""
    journal, device = Journal.at(out, kind), machine.device_for(kind)
    entries = itertools.product(DTYPES, FORMULAS) if kind == "gpu" else [(2, "huber")]
    defaults = [Trial(formula, size, tuning.default_for(formula, size)) for size, formula in entries]
    timed = {f"time {default.entry}": default for default in defaults}
    journal.plan("tune", [*timed, "table"])
    screened = {f"screen {t.entry}, {t.config}": t for default in defaults for t in tilings(default, kind)}
    sound = _check(screened, SCREENED, kind, journal, jobs)

    with own_stream(device):
        for name in journal.left("tune", [*timed]):
            journal.add(Row("tune", name, "started"))
            try:
                figures = _time(timed[name], [trial for trial in sound if trial.entry == timed[name].entry], kind)
            except Exception as error:
                journal.add(Row("tune", name, "failed", without_paths(f"{type(error).__name__}: {error}")))
                # CUDA may be unusable in this process now. A fresh one goes on with the other entries.
                raise
            journal.add(Row("tune", name, "passed", figures=figures))
    torch.cuda.empty_cache()

    rows = [row for row in journal.items("tune").values() if "chosen" in row.figures]
    chosen = [timed[row.item]._replace(config=tuning.Config(*map(int, row.figures["chosen"]))) for row in rows]
    winners = {f"retest {t.entry}, {t.config}": t for t in chosen if t not in defaults}
    configs: dict[str, dict[str, dict[str, int]]] = {}
    for formula, itemsize, config in _check(winners, RETESTED, kind, journal, jobs):
        configs.setdefault(formula, {})[str(itemsize)] = config._asdict()
    tables = json.loads(tuning.TUNED_FILE.read_text(encoding="utf-8"))
    tables[machine.name(kind)] = {"measured_with": machine.versions(kind), "configs": configs}
    (out / f"{kind}-tuned.json").write_text(json.dumps(tables, indent=2) + "\n", encoding="utf-8")
    # The suite gets another turn, to time again whatever ran under another table.
    journal.add(Row("tune", "table", "passed"), Row("suite", "", "pending"))
    return 0
