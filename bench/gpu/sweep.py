"""Find the best block size, warps and grid for each formula and element size, and write the launcher's table."""

import concurrent.futures
import contextlib
import copy
import itertools
import json
import multiprocessing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fusedloss.catalog import FAMILIES
from fusedloss.engine import dispatch
from fusedloss.kernels import tuning
from fusedloss.kernels.tuning import Config

from .. import machine
from ..suite import contests
from ..suite.cases import Case
from ..suite.measure import WARM_STEPS, make_step, outputs, require_equal
from ..suite.timing import BATCH_SECONDS, Step, Timing, race

# The case that exercises each formula.
FORMULAS = {**{name: name for name in FAMILIES}, "barron_likelihood": "adaptive"}
# By bytes per element, most used first.
DTYPES = {4: "float32", 2: "bfloat16", 8: "float64"}
# The elements at which candidates are checked and timed. Both sizes run the same machine code.
SIZES = {"gpu": (2**22, 2**27), "rehearsal": (2**10, 2**11)}
# A candidate must win by this much beyond the spread of both timings.
MARGIN = 0.01

Table = dict[str, dict[str, Config]]


def candidates(formula: str, itemsize: int, kind: str) -> list[Config]:
    """The current configuration first. A thread loads one, two or four 16-byte vectors from each input."""
    grids = (16 * torch.cuda.get_device_properties().multi_processor_count, 4096, 16384) if kind == "gpu" else (2,)
    others = [
        Config(32 * warps * vectors * 16 // itemsize, warps, programs)
        for warps, vectors, programs in itertools.product((4, 8), (1, 2, 4), grids)
    ]
    return list(
        dict.fromkeys(
            [tuning.config_for(formula, itemsize, machine.device_for(kind)), *(others if kind == "gpu" else others[:1])]
        )
    )


def choose(timings: Mapping[Config, Timing], current: Config) -> Config:
    best = min(timings, key=lambda config: timings[config].median)
    return current if current in timings and timings[best].high > timings[current].low * (1 - MARGIN) else best


def table_text(table: Table, measured_on: str) -> str:
    configs = {name: {size: config._asdict() for size, config in sizes.items()} for name, sizes in table.items()}
    return json.dumps({"measured_on": measured_on, "configs": configs}, indent=2) + "\n"


@contextlib.contextmanager
def _launcher_restored() -> Iterator[None]:
    with mock.patch.dict(tuning.CONFIGS), mock.patch.object(dispatch, "_routes", {}):
        yield


def _under(formula: str, config: Config, step: Step) -> Step:
    """A route keeps the configuration that it first saw, so each candidate has routes of its own."""
    routes: dict[Any, Any] = {}
    sizes = dict.fromkeys(map(str, DTYPES), config)

    def configured() -> Any:
        tuning.CONFIGS[formula], dispatch._routes = sizes, routes
        return step()

    return configured


def _contest(formula: str, itemsize: int, elements: int, kind: str) -> tuple[contests.Contest, Any]:
    """A contest of odd length, and its module, set to run the kernels."""
    case = Case(FORMULAS[formula], elements, DTYPES[itemsize], layout="odd")
    contest = contests.build(case, machine.device_for(kind))
    module: Any = contest.contenders["ours"]
    module.backend = "triton"
    return contest, module


def _compile(formula: str, itemsize: int, kind: str) -> None:
    """Fill Triton's cache on disk."""
    contest, module = _contest(formula, itemsize, SIZES[kind][0], kind)
    configs = candidates(formula, itemsize, kind)
    with _launcher_restored():
        for config in configs:
            _under(formula, config, lambda: outputs(module, contest))()


def _faults(formula: str, itemsize: int, configs: list[Config], kind: str) -> dict[Config, str]:
    """The candidates that do not run, or that differ from the reference."""
    contest, module = _contest(formula, itemsize, SIZES[kind][0], kind)
    module.backend = "torch"
    expected = outputs(module, contest)
    module.backend = "triton"
    faults = {}
    for config in configs:
        try:
            found = _under(formula, config, lambda: outputs(module, contest))()
            require_equal(formula, found, expected, 1e-2 if itemsize == 2 else 1e-4)
        except Exception as error:
            faults[config] = type(error).__name__
            print(f"{formula} {config}: {error}", flush=True)
    return faults


def _timings(formula: str, itemsize: int, configs: list[Config], kind: str) -> dict[Config, Timing]:
    contest, module = _contest(formula, itemsize, SIZES[kind][1], kind)
    value = contest.inputs[0].new_ones((), dtype=torch.float64 if itemsize == 8 else torch.float32)
    steps = {config: _under(formula, config, make_step(module, contest, "one", value)) for config in configs}
    for step in [*steps.values()] * WARM_STEPS:
        step()
    return race(steps, value.device, rounds=5 if kind == "gpu" else 2, batch_seconds=BATCH_SECONDS / 2)


def main(kind: str, out: Path) -> int:
    """Both files are complete after each formula. Only a GPU's table is installed in kernels/."""
    jobs = [(formula, itemsize) for itemsize in DTYPES for formula in FORMULAS]
    if kind != "gpu":
        jobs = [("huber", 2), ("barron_likelihood", 4)]
    # Each worker holds a CUDA context of about half a gigabyte.
    workers = min(multiprocessing.cpu_count(), 16) if kind == "gpu" else 1
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in jobs:
            # A failure here comes up again in `_faults`, which reports it.
            pool.submit(_compile, *job, kind)

    description = machine.describe(kind)
    table: Table = copy.deepcopy(tuning.CONFIGS)
    records: list[dict[str, Any]] = []
    for formula, itemsize in jobs:
        configs = candidates(formula, itemsize, kind)
        with _launcher_restored():
            faults = _faults(formula, itemsize, configs, kind)
            sound = [config for config in configs if config not in faults]
            timings = _timings(formula, itemsize, sound, kind) if sound else {}
        chosen = choose(timings, configs[0]) if timings else configs[0]
        if chosen != configs[0]:
            table.setdefault(formula, dict(table["default"]))[str(itemsize)] = chosen
        print(f"{formula}, {DTYPES[itemsize]}: {chosen}", flush=True)
        for config in configs:
            outcome = {"fault": faults[config]} if config in faults else timings[config]._asdict()
            records.append(
                {"formula": formula, "bytes": itemsize, **config._asdict(), "chosen": config == chosen, **outcome}
            )
        text = table_text(table, ". ".join(description.values()))
        for path in [out / "configs.json", *([tuning.CONFIG_FILE] if kind == "gpu" else [])]:
            path.write_text(text, encoding="utf-8")
        sweep = {**description, "elements": SIZES[kind][1] + 1, "candidates": records}
        (out / f"{kind}-sweep.json").write_text(json.dumps(sweep, indent=1) + "\n", encoding="utf-8")
    return int(any("fault" in record for record in records))
