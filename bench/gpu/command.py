"""Run the stages that are not finished, for as long as there is time. Without a GPU, rehearse them on the CPU."""

import contextlib
import hashlib
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusedloss.kernels import tuning
from fusedloss.selection.cuda import LIBRARY_PATH

from .. import machine
from ..suite import catalog, report
from . import stages, steps, summary
from .journal import Journal, Row
from .stages import Stage
from .steps import ROOT

# Nine minutes, which leaves one of ten for Python to start and for the last step to stop.
TOTAL_SECONDS = 540
# A process needs most of this to import torch and reach the GPU.
LEAST_SECONDS = 15
# What follows the kind of run in the name of each file.
FILES = (".json", ".md", ".png", "-journal.jsonl", "-stages.md", "-tuned.json")
FAILED, USAGE, UNFINISHED = 1, 2, 3


def identity(kind: str) -> str:
    """Results go together only if this is the same for all: the kind of GPU, the versions and the package's source."""
    patterns = ("fusedloss/**/*.py", "kernels/*.py", "kernels/configs.json", "csrc/*", "CMakeLists.txt")
    source = b"".join(path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return f"{machine.name(kind)}. {machine.versions(kind)}. Source {hashlib.sha256(source).hexdigest()[:12]}."


def open_journal(kind: str, out: Path, resume: Path | None) -> Journal:
    """Go on from the results in `resume`, or else from those in `out`. Results of another identity are left out."""
    folder, current = resume or out, identity(kind)
    earlier = Journal.at(folder, kind).status("run").detail
    if earlier == current:
        print(f"Resuming from {folder}. To repeat a finished stage, give a new folder.")
    elif earlier or resume:
        print(f"Starting afresh: {folder} holds {f'results of {earlier}' if earlier else 'no journal.'}")
    if earlier != current or not folder.samefile(out):
        for name in (kind + ending for ending in FILES):
            (out / name).unlink(missing_ok=True)
            if earlier == current and (folder / name).exists():
                # Only the contents are copied, because the originals may be read-only.
                shutil.copyfile(folder / name, out / name)
    journal = Journal.at(out, kind)
    journal.add(Row("run", "", "started", current))
    return journal


def _targets(kind: str, out: Path) -> str:
    saved = out / f"{kind}.json"
    if not saved.exists():
        return "No case has been timed."
    timed = report.load(saved)
    return "\n\n".join(
        [f"{timed.machine['hardware']}. {report.targets_table(timed)}", *catalog.findings(timed.results)]
    )


def _turn(stage: Stage, again: bool, deadline: float, journal: Journal) -> None:
    """Run what is left of a stage. A first turn also retries what failed before. A second has no limits of its own."""
    due = [
        step
        for step in summary.steps_of(stage)
        if summary.unfinished(step, journal) or (not again and summary.failed(step, journal))
    ]
    for together in stage if due else []:
        chosen = [step for step in together if step in due or step.prepares]
        if not chosen or deadline - time.monotonic() < LEAST_SECONDS:
            continue
        print(f"Running {', '.join(step.name for step in chosen)}", flush=True)
        if again:
            chosen = [step if step.prepares else step._replace(seconds=math.inf) for step in chosen]
        else:
            for step in chosen:
                journal.retry_failed(step.name)
        steps.run(chosen, deadline, journal)
        for step in chosen:
            print(f"  {step.name}: {summary.progress(step, journal)}", flush=True)


def run(plan: Mapping[str, Stage], names: Sequence[str], kind: str, out: Path, deadline: float) -> int:
    """Give each named stage a turn, and then each that was cut another. Returns the exit status."""
    journal, page, tuned = Journal.at(out, kind), out / f"{kind}-stages.md", out / f"{kind}-tuned.json"

    def save() -> None:
        page.write_text(summary.markdown(plan, journal), encoding="utf-8")
        # The sweep writes this only after its retest. On a fresh machine it comes from an earlier run.
        if kind == "gpu" and tuned.exists():
            shutil.copyfile(tuned, tuning.TUNED_FILE)

    with contextlib.suppress(KeyboardInterrupt):
        for again in (False, True):
            for name in names:
                save()
                _turn(plan[name], again, deadline, journal)
                if name == "headline" and not again:
                    print(f"\n{_targets(kind, out)}\n", flush=True)
    save()
    print(f"\n{_targets(kind, out)}\n\n{summary.overview(plan, journal)}\n")
    ran = [step for name in names for step in summary.steps_of(plan[name])]
    failed = [step.name for step in ran if summary.failed(step, journal)]
    left = [step.name for step in ran if summary.unfinished(step, journal)]
    print(f"Failed: {', '.join(failed)}. See {page.name}." if failed else "No step failed.")
    if left:
        print(f"Not finished: {', '.join(left)}. Run this again with --resume and a folder that holds these results.")
    return FAILED if failed else UNFINISHED if left else 0


def main(kind: str, out: Path, names: Sequence[str], resume: Path | None, seconds: float | None) -> int:
    deadline = time.monotonic() + (TOTAL_SECONDS if seconds is None else seconds)
    with tempfile.TemporaryDirectory() as scratch:
        plan = {"build": [[stages.build(kind, Path(scratch))]], **stages.stages(kind, out, Path(scratch))}
        if unknown := [name for name in names if name not in plan]:
            print(f"No stage is called {unknown[0]!r}. Choose from: {', '.join(plan)}", file=sys.stderr)
            return USAGE
        # Every run builds, since the machine may be fresh.
        open_journal(kind, out, resume).add(Row("build", "", "pending"))
        if kind == "gpu":
            # If the build fails, a library of some earlier source must not stand in for it.
            LIBRARY_PATH.unlink(missing_ok=True)
        return run(plan, [name for name in plan if name in ("build", *(names or plan))], kind, out, deadline)
