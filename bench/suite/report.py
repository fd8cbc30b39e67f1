"""A run as Markdown and as JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .cases import SCALES, Case, select, size_name
from .measure import Result
from .targets import MB, verdicts
from .timing import Timing

RIVALS = {
    "eager": "eager",
    "torch": "torch's operator",
    "compiled": "torch.compile",
    "scipy": "SciPy",
    "reference": 'backend="torch"',
}

LEGEND = """\
A case is forward plus backward of a module, on dense inputs with an upstream gradient of 1, unless its name says
otherwise. 2p24 is 2²⁴ elements. Times are medians of wall time over interleaved rounds, ± half the interquartile range.
Beside a rival's time is how many times faster ours is. For CVaR, eager code is `topk(sorted=False)`. The share of copy
bandwidth is the time of a copy that moves the case's floor of bytes, over ours. Memory is the peak from torch's
allocator beyond inputs, result and gradients."""
NOTES = {
    "gpu": "At small sizes every contender is bound by the host's time to queue its launches. A replay runs the same "
    "steps from a CUDA graph, with no Python. A miss is the host's if the replay meets the target, and otherwise the "
    "kernel's.",
    "cpu": "Large temporaries are fresh pages from the operating system, and their page faults are part of the time.",
}


class Run(NamedTuple):
    kind: str
    machine: dict[str, str]
    results: list[Result]
    # Why a case has no result, by name.
    missing: dict[str, str]
    # Whether it is the whole cross product.
    full: bool = False


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def one_line(result: Result) -> str:
    leads = [f"{result.speedup(rival):.2f}x {rival}" for rival in RIVALS if rival in result.timings]
    return ", ".join([f"{result.timings['ours'].median * 1e3:.3f} ms", *leads])


def _replay(result: Result) -> str:
    if not result.replays:
        return result.replay_fault
    replayed = result.replayed()
    leads = [f"{replayed.speedup(rival):.2f}× {RIVALS[rival]}" for rival in RIVALS if rival in replayed.timings]
    share = [f"{replayed.speedup('copy'):.0%} of copy"] if "copy" in replayed.timings else []
    return ", ".join([duration(replayed.timings["ours"].median), *leads, *share])


def _row(result: Result, rivals: list[str], replays: bool) -> list[str]:
    timings, ours = result.timings, result.timings["ours"]
    peaks = result.peak_bytes
    return [
        result.case.name,
        "×".join(map(str, result.shape)),
        f"{duration(ours.median)} ± {(ours.high - ours.low) / 2 / ours.median:.0%}",
        *(f"{duration(timings[r].median)}, {result.speedup(r):.2f}×" if r in timings else "" for r in rivals),
        f"{result.speedup('copy'):.0%}" if "copy" in timings else "",
        *([_replay(result)] if replays else []),
        f"{peaks['ours'] / MB:.1f}",
        ", ".join(f"{RIVALS[r]} {peaks[r] / MB:.1f}" for r in rivals if r in peaks),
    ]


def _results_table(results: list[Result]) -> str:
    rivals = [rival for rival in RIVALS if any(rival in result.timings for result in results)]
    header = ["Case", "y_pred", "Ours", *(RIVALS[rival] for rival in rivals), "Share of copy"]
    replays = any(result.replays or result.replay_fault for result in results)
    header += [*(["By replay"] if replays else []), "Our MB", "Their MB"]
    ordered = sorted(results, key=lambda result: (result.case.loss, result.case.elements, result.case.name))
    return table(header, (_row(result, rivals, replays) for result in ordered))


def targets_table(run: Run) -> str:
    header = ["Forward plus backward", "Target", "Cases", "Measured", "By replay", "Worst case", "Outcome"]
    rows = [header, *verdicts(run.results, run.kind, run.full)]
    if run.kind == "cpu":
        rows = [[*row[:4], *row[5:]] for row in rows]
    coverage = f"{len(run.results)} of {len(select(run.kind, run.full))} cases measured"
    if run.kind == "gpu":
        coverage += f", {sum(bool(result.table) for result in run.results)} of them under a tuned table"
    return f"{coverage}.\n\n{table(rows[0], rows[1:])}"


def markdown(run: Run) -> str:
    headline = SCALES[run.kind].headline
    parts = ["# Benchmarks", f"{run.machine['hardware']}. {run.machine['versions']}.", "## Targets", targets_table(run)]
    parts.append(f"{LEGEND} {NOTES.get(run.kind, '')}".strip())
    for title, results in (
        (f"At {size_name(headline)} elements", [r for r in run.results if r.case.elements == headline]),
        ("At other sizes", [r for r in run.results if r.case.elements != headline]),
    ):
        if results:
            parts += [f"## {title}", _results_table(results)]
    if run.missing:
        parts += ["## Not measured", table(["Case", "Why"], run.missing.items())]
    return "\n\n".join(parts) + "\n"


def as_json(run: Run) -> str:
    results = [
        {
            "name": result.case.name,
            **result._asdict(),
            "case": result.case._asdict(),
            "timings": {name: timing._asdict() for name, timing in result.timings.items()},
            "replays": {name: timing._asdict() for name, timing in result.replays.items()},
        }
        for result in run.results
    ]
    targets = [verdict._asdict() for verdict in verdicts(run.results, run.kind, run.full)]
    return json.dumps({**run._asdict(), "results": results, "targets": targets}, indent=1, ensure_ascii=False) + "\n"


def load(path: Path) -> Run:
    """Read what `as_json` wrote."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    results = []
    for row in stored["results"]:
        row |= {"case": Case(**row["case"]), "shape": tuple(row["shape"])}
        row |= {key: {name: Timing(**t) for name, t in row[key].items()} for key in ("timings", "replays")}
        results.append(Result(*(row[field] for field in Result._fields)))
    return Run(stored["kind"], stored["machine"], results, stored["missing"], stored["full"])
