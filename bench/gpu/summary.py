"""The journal as a page: how far each step got, what failed, and the steps' output."""

from collections.abc import Mapping

from ..suite.tables import table
from .journal import Journal
from .stages import Stage
from .steps import Step

MOST_LISTED = 30


def steps_of(stage: Stage) -> list[Step]:
    return [step for together in stage for step in together]


def failed(step: Step, journal: Journal) -> bool:
    return journal.status(step.name).outcome.startswith("failed") or journal.counts(step.name)["failed"] > 0


def unfinished(step: Step, journal: Journal) -> bool:
    return not step.prepares and journal.status(step.name).outcome in ("pending", "cut")


def progress(step: Step, journal: Journal) -> str:
    """The step's outcome, and how many of its items ran. It never reads "passed" beside an item that failed."""
    outcome, counts = journal.status(step.name).outcome, journal.counts(step.name)
    outcome = {"pending": "not run", "passed": "failed" if counts["failed"] else "passed"}.get(outcome, outcome)
    if not counts:
        return outcome
    done = counts["passed"] + counts["failed"] + counts["rejected"]
    others = "".join(f", {counts[name]} {name}" for name in ("failed", "rejected", "skipped") if counts[name])
    return f"{outcome}: {done} of {counts.total()} measured{others}"


def overview(plan: Mapping[str, Stage], journal: Journal) -> str:
    rows, faults = [], []
    for name, stage in plan.items():
        for step in steps_of(stage):
            seconds = journal.status(step.name).figures.get("seconds", [])
            rows.append([name, step.name, progress(step, journal), "".join(f"{s:.0f}" for s in seconds)])
            faults += [row for row in journal.items(step.name).values() if row.outcome == "failed"]
    listed = [f"- {row.step}, `{row.item}`: {' '.join(row.detail.split())[:200]}" for row in faults[:MOST_LISTED]]
    listed += [f"- and {len(faults) - MOST_LISTED} more in the journal"] * (len(faults) > MOST_LISTED)
    parts = [journal.status("run").detail, table(["Stage", "Step", "Outcome", "Seconds"], rows), "\n".join(listed)]
    return "\n\n".join(parts).strip()


def markdown(plan: Mapping[str, Stage], journal: Journal) -> str:
    statuses = [journal.status(step.name) for stage in plan.values() for step in steps_of(stage)]
    logs = [f"## {status.step}\n\n````\n{status.detail.strip()}\n````" for status in statuses if status.detail]
    return "\n\n".join(["# Stages", overview(plan, journal), *logs]) + "\n"
