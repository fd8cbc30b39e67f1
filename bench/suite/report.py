"""A run as Markdown and as JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from . import catalog
from .cases import SCALES, Case, size_name
from .measure import Result
from .tables import duration, table
from .targets import MB
from .timing import Timing

RIVALS = {
    "eager": "eager",
    "textbook": "eager textbook form",
    "torch": "torch's operator",
    "compiled": "torch.compile",
    "scipy": "SciPy",
    "reference": 'backend="torch"',
    "kernels": 'backend="triton"',
    "plain": "ours, unwrapped",
}

LEGEND = """\
A case is forward plus backward of a module, on dense inputs with an upstream gradient of 1, unless its name says
otherwise. 2p24 is 2²⁴ elements. Times are medians of wall time over interleaved rounds, ± half the interquartile range.
Beside a rival's time is how many times faster ours is, and which form of the rival was the fastest. The share of copy
bandwidth is the time of a copy that moves the case's floor of bytes, over ours. Memory comes from torch's allocator, as
peak / held. The peak is beyond inputs, result and gradients. Held is all that waits between forward and backward,
gradients written early included."""
GLIBC = """\
By default glibc hands each large tensor back to the operating system, so every large temporary costs page faults. Eager
torch has many such temporaries, and the CPU engine has none and asks for huge pages for its results. That widens our
lead for a reason that a tuned allocator removes."""
NOTES = {
    "gpu": "At small sizes every contender is bound by the host's time to queue its launches. A replay runs the same "
    "steps from a CUDA graph, with no Python. A miss is the host's if the replay meets the target, and otherwise the "
    "kernel's.",
    "cpu": "Freed memory is kept mapped for every contender, as a GPU's caching allocator keeps it, except in the "
    "last section.",
}


class Run(NamedTuple):
    kind: str
    machine: dict[str, str]
    results: list[Result]
    # Why a case has no result, by name.
    missing: dict[str, str]
    # Whether it is the whole cross product.
    full: bool = False


def label(rival: str) -> str:
    return RIVALS.get(rival, rival)


def rivals_in(results: Iterable[Result]) -> list[str]:
    """The usual rivals in their order, and then any that a topic has named."""
    timed = dict.fromkeys(name for result in results for name in result.timings if name not in ("ours", "copy"))
    return [name for name in RIVALS | timed if name in timed]


def one_line(result: Result) -> str:
    leads = [f"{result.speedup(rival):.2f}x {rival}" for rival in rivals_in([result])]
    return ", ".join([f"{result.timings['ours'].median * 1e3:.3f} ms", *leads])


def _replay(result: Result) -> str:
    if not result.replays:
        return result.replay_fault
    replayed = result.replayed()
    leads = [f"{replayed.speedup(rival):.2f}× {label(rival)}" for rival in rivals_in([replayed])]
    share = [f"{replayed.speedup('copy'):.0%} of copy"] if "copy" in replayed.timings else []
    return ", ".join([duration(replayed.timings["ours"].median), *leads, *share])


def _row(result: Result, rivals: list[str], replays: bool) -> list[str]:
    timings, ours = result.timings, result.timings["ours"]

    def time(rival: str) -> str:
        form = f" ({result.forms[rival]})" if rival in result.forms else ""
        return f"{duration(timings[rival].median)}, {result.speedup(rival):.2f}×{form}"

    def memory(name: str) -> str:
        return " / ".join(f"{sizes[name] / MB:.1f}" for sizes in (result.peak_bytes, result.held_bytes) if sizes)

    return [
        result.case.name,
        "×".join(map(str, result.shape)),
        f"{duration(ours.median)} ± {(ours.high - ours.low) / 2 / ours.median:.0%}",
        *(time(r) if r in timings else "" for r in rivals),
        f"{result.speedup('copy'):.0%}" if "copy" in timings else "",
        *([_replay(result)] if replays else []),
        memory("ours"),
        ", ".join(f"{label(r)} {memory(r)}" for r in rivals if r in result.peak_bytes),
    ]


def _results_table(results: list[Result]) -> str:
    rivals = rivals_in(results)
    header = ["Case", "y_pred", "Ours", *map(label, rivals), "Share of copy"]
    replays = any(result.replays or result.replay_fault for result in results)
    header += [*(["By replay"] if replays else []), "Our MB", "Their MB"]
    ordered = sorted(results, key=lambda result: (result.case.loss, result.case.elements, result.case.name))
    return table(header, (_row(result, rivals, replays) for result in ordered))


def _verdicts_table(run: Run, allocator: str) -> str:
    header = ["What", "Target", "Cases", "Measured", "By replay", "Worst case", "Outcome"]
    verdicts = [v[: len(header)] for v in catalog.verdicts(run.results, run.kind, run.full) if v.allocator == allocator]
    rows: list[Sequence[str]] = [header, *verdicts]
    if run.kind == "cpu":
        rows = [[*row[:4], *row[5:]] for row in rows]
    return table(rows[0], rows[1:]) if verdicts else ""


def targets_table(run: Run) -> str:
    """Targets that have no result are counted, and not listed."""
    coverage = f"{len(run.results)} of {len(catalog.select(run.kind, run.full))} cases measured"
    if run.kind == "gpu":
        coverage += f", {sum(bool(result.table) for result in run.results)} of them under a tuned table"
    judged, every = len(catalog.verdicts(run.results, run.kind, run.full)), len(catalog.all_targets(run.kind))
    if judged < every:
        coverage += f". They bear on {judged} of {every} targets"
    return f"{coverage}.\n\n{_verdicts_table(run, 'mapped')}".strip()


def markdown(run: Run) -> str:
    headline = SCALES[run.kind].headline
    mapped, glibc = ([r for r in run.results if r.case.allocator == name] for name in ("mapped", "glibc"))
    parts = ["# Benchmarks", f"{run.machine['hardware']}. {run.machine['versions']}.", "## Targets", targets_table(run)]
    parts += [*catalog.findings(mapped), "## How to read the tables", f"{LEGEND} {NOTES.get(run.kind, '')}".strip()]
    for title, results in (
        (f"At {size_name(headline)} elements", [r for r in mapped if r.case.elements == headline]),
        ("At other sizes", [r for r in mapped if r.case.elements != headline]),
    ):
        if results:
            parts += [f"## {title}", _results_table(results)]
    if run.missing:
        parts += ["## Skipped or failed", table(["Case", "Why"], run.missing.items())]
    if glibc:
        parts += ["## With glibc's defaults", GLIBC, _verdicts_table(run, "glibc"), _results_table(glibc)]
    return "\n\n".join(filter(None, parts)) + "\n"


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
    targets = [verdict._asdict() for verdict in catalog.verdicts(run.results, run.kind, run.full)]
    return json.dumps({**run._asdict(), "results": results, "targets": targets}, indent=1, ensure_ascii=False) + "\n"


def load(path: Path) -> Run:
    """Read what `as_json` wrote."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    results = []
    for row in stored["results"]:
        case = Case(**row["case"])
        row |= {"case": case._replace(rivals=tuple(case.rivals)), "shape": tuple(row["shape"])}
        row |= {key: {name: Timing(**t) for name, t in row[key].items()} for key in ("timings", "replays")}
        results.append(Result(*(row[field] for field in Result._fields)))
    return Run(stored["kind"], stored["machine"], results, stored["missing"], stored["full"])
