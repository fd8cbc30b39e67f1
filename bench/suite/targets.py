"""The project's speed and memory targets, held against a run."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusedloss.catalog import FAMILIES

from .cases import ADAPTIVE, CVAR, ROBUST, SCALES, Case, select
from .measure import Result
from .workloads import WORKLOADS

MB = 10**6


class Verdict(NamedTuple):
    subject: str
    target: str
    coverage: str
    measured: str = ""
    replayed: str = ""
    # Where several cases are held to the target, the worst.
    case: str = ""
    outcome: str = "not measured"


class Lead(NamedTuple):
    """The least speedup over a rival at the headline size, on dense inputs with a steady upstream gradient."""

    subject: str
    losses: Sequence[str]
    rival: str
    cpu: float | None
    gpu: float
    way: str = "module"
    dtype: str = "float32"

    def covers(self, case: Case, kind: str) -> bool:
        wanted = (SCALES[kind].headline, self.dtype, self.way, "dense")
        return (
            (case.elements, case.dtype, case.way, case.layout) == wanted
            and case.loss in self.losses
            and case.upstream in ("one", "steady")
            and self.rival in {"copy", *case.rivals}
        )


LEADS = [
    *(Lead(f"Over eager {loss}", [loss], "eager", 5, 7) for loss in ROBUST),
    *(Lead(f"Over torch's own {loss}", [loss], "torch", 1.4, 2) for loss in ("mse", "huber")),
    Lead("Over eager huber with dense mask and weights", ["masked"], "eager", 3, 2.5),
    Lead("Over `torch.compile`", [*FAMILIES], "compiled", None, 1.5),
    Lead("Over `torch.compile`, with dense mask and weights", ["masked"], "compiled", None, 1.25),
    Lead("Ours under `torch.compile` against theirs", [*FAMILIES, "masked"], "compiled", 0.9, 0.95, way="compiled"),
    Lead("Adaptive Barron over eager", ADAPTIVE, "eager", 4, 10),
    Lead("`cvar` over `topk`", ["cvar"], "eager", 4, 4),
    Lead('`CVaRLoss(over="element")` over `torch.compile`', ["cvar_elements"], "compiled", None, 2.5),
    Lead("Share of copy bandwidth, float32", [*FAMILIES], "copy", None, 0.9),
    Lead("Share of copy bandwidth, bfloat16", [*FAMILIES], "copy", None, 0.9, dtype="bfloat16"),
]


class Target(NamedTuple):
    subject: str
    wording: str
    # Whether a case is held to it.
    covers: Callable[[Case], bool]
    # The share of its allowance that a result used, and the words for what was measured. None if it cannot say yet.
    find: Callable[[Result], tuple[float, str] | None]
    # Whether it is about time, so that a replay can tell the host's part from the device's.
    timed: bool = True


def _lead(lead: Lead, kind: str) -> Target:
    show = "{:.0%}".format if lead.rival == "copy" else "{:.2f}×".format
    least = lead.gpu if kind == "gpu" else lead.cpu
    if least is None:
        return Target(lead.subject, f"{show(lead.gpu)} on a GPU", lambda case: False, lambda result: None)
    return Target(
        lead.subject,
        show(least),
        lambda case: lead.covers(case, kind),
        lambda result: (least / result.speedup(lead.rival), show(result.speedup(lead.rival))),
    )


def _memory(subject: str, losses: Sequence[str], kind: str, more: str = "") -> Target:
    limit = (2 if kind == "gpu" else 32) * MB

    def covers(case: Case) -> bool:
        large = case.elements >= SCALES[kind].headline
        return large and case.loss in losses and case.way not in ("compiled", "special", "numpy")

    def find(result: Result) -> tuple[float, str]:
        items = 4 * result.case.elements if result.case.loss in ("cvar", "cvar_elements") else 0
        peak, allowed = result.peak_bytes["ours"], limit + items * 17 / 16
        return peak / allowed, f"{peak / MB:.1f} of {allowed / MB:.0f} MB"

    return Target(subject, f"{limit // MB} MB{more}", covers, find, timed=False)


def _smaller(subject: str, rival: str, kind: str) -> Target:
    def covers(case: Case) -> bool:
        return case.elements < SCALES[kind].headline and rival in case.rivals

    def find(result: Result) -> tuple[float, str]:
        ours, allowed = result.timings["ours"].median, 1.25 * result.timings[rival].median + 30e-6
        return ours / allowed, f"{ours * 1e6:,.0f} µs where {allowed * 1e6:,.0f} are allowed"

    return Target(subject, "at most 1.25× + 30 µs", covers, find)


def _growth(results: list[Result], kind: str) -> Target:
    times, size = {result.case: result.timings["ours"].median for result in results}, SCALES[kind].uncached

    def find(result: Result) -> tuple[float, str] | None:
        tenth = times.get(result.case._replace(elements=size))
        growth = None if tenth is None else result.timings["ours"].median / tenth
        return None if growth is None else (growth / 12, f"{growth:.1f}×")

    return Target("Time for ten times the elements", "at most 12×", lambda c: c.elements == 10 * size, find, False)


def _judge(target: Target, results: list[Result], planned: Iterable[Case]) -> Verdict:
    """A target is met only once every case that is held to it has been measured. One case is enough to miss it."""
    cases = {case for case in planned if case.upstream != "forward" and target.covers(case)}
    findings = [(*found, r) for r in results if r.case in cases and (found := target.find(r))]
    coverage = f"{len(findings)} of {len(cases)} measured" if cases else ""
    if not findings:
        return Verdict(target.subject, target.wording, coverage)
    _, measured, worst = max(findings, key=lambda finding: finding[0])
    missed = [result for used, _, result in findings if used > 1]

    def by_replay(result: Result) -> tuple[float, str] | None:
        return target.find(result.replayed()) if target.timed and result.replays else None

    outcome = "met" if len(findings) == len(cases) else "undecided"
    if missed:
        outcome = "**missed**" + (f" in {len(missed)} of {len(findings)}" if len(findings) > 1 else "")
        causes = Counter("kernel" if found[0] > 1 else "host" for result in missed if (found := by_replay(result)))
        outcome += "".join(f", {count} by the {cause}" for cause, count in sorted(causes.items()))
    _, replayed = by_replay(worst) or (0, "")
    return Verdict(target.subject, target.wording, coverage, measured, replayed, worst.case.name, outcome)


def headline(kind: str) -> list[Case]:
    """The cases of a default run that decide the targets in LEADS."""
    return [case for case in select(kind, full=False) if any(lead.covers(case, kind) for lead in LEADS)]


def verdicts(results: list[Result], kind: str, full: bool = False) -> list[Verdict]:
    """The targets are for forward plus backward. A run that was filtered or cut still answers for all its cases."""
    sums = [*FAMILIES, *ADAPTIVE, "masked", "learned_delta", *(name for name in WORKLOADS if name != "diffusion")]
    targets = [
        *(_lead(lead, kind) for lead in LEADS),
        _memory("Peak memory beyond inputs and gradient, full means", sums, kind),
        _memory("The same for CVaR", CVAR, kind, " + 17/16 of the items"),
        _smaller("Any smaller size, against eager code", "eager", kind),
        _smaller("Any smaller size, against torch's own operator", "torch", kind),
        _growth(results, kind),
    ]
    planned = select(kind, full)
    return [_judge(target, results, planned) for target in targets]
