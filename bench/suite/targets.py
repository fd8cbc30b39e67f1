"""The project's speed and memory targets, held against a run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusedloss.catalog import FAMILIES

from .cases import ADAPTIVE, CVAR, ROBUST, SCALES
from .measure import Result
from .workloads import WORKLOADS

MB = 10**6


class Verdict(NamedTuple):
    subject: str
    target: str
    measured: str = ""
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


def _judge(subject: str, target: str, findings: Iterable[tuple[float, str, Result]]) -> Verdict:
    """Each finding is the share of its allowance that a case used, and the words for what was measured."""
    ranked = sorted(findings, key=lambda finding: -finding[0])
    if not ranked:
        return Verdict(subject, target)
    used, measured, worst = ranked[0]
    missed = sum(finding[0] > 1 for finding in ranked)
    outcome = "met" if used <= 1 else "**missed**" + (f" in {missed} of {len(ranked)}" if len(ranked) > 1 else "")
    return Verdict(subject, target, measured, worst.case.name, outcome)


def _lead(lead: Lead, results: list[Result], kind: str) -> Verdict:
    show = "{:.0%}".format if lead.rival == "copy" else "{:.2f}×".format
    least = lead.gpu if kind == "gpu" else lead.cpu
    if least is None:
        return Verdict(lead.subject, f"{show(lead.gpu)} on a GPU")
    wanted = (SCALES[kind].headline, lead.dtype, lead.way, "dense")
    findings = (
        (least / r.speedup(lead.rival), show(r.speedup(lead.rival)), r)
        for r in results
        if (r.case.elements, r.case.dtype, r.case.way, r.case.layout) == wanted
        and r.case.loss in lead.losses
        and r.case.upstream != "varying"
        and lead.rival in r.timings
    )
    return _judge(lead.subject, show(least), findings)


def _memory(results: list[Result], kind: str) -> Iterator[Verdict]:
    limit = (2 if kind == "gpu" else 32) * MB
    large = [r for r in results if r.case.elements >= SCALES[kind].headline and r.case.way != "compiled"]

    def findings(losses: Sequence[str]) -> Iterator[tuple[float, str, Result]]:
        for r in large:
            if r.case.loss in losses and r.case.way not in ("special", "numpy"):
                items = 4 * r.case.elements if r.case.loss in ("cvar", "cvar_elements") else 0
                allowed = limit + items * 17 / 16
                yield r.peak_bytes["ours"] / allowed, f"{r.peak_bytes['ours'] / MB:.1f} of {allowed / MB:.0f} MB", r

    sums = [*FAMILIES, *ADAPTIVE, "masked", "learned_delta", *(name for name in WORKLOADS if name != "diffusion")]
    yield _judge("Peak memory beyond inputs and gradient, full means", f"{limit // MB} MB", findings(sums))
    yield _judge("The same for CVaR", f"{limit // MB} MB + 17/16 of the items", findings(CVAR))


def _smaller(results: list[Result], kind: str, rival: str, subject: str) -> Verdict:
    findings = []
    for r in results:
        if r.case.elements < SCALES[kind].headline and rival in r.timings:
            ours, allowed = r.timings["ours"].median, 1.25 * r.timings[rival].median + 30e-6
            findings.append((ours / allowed, f"{ours * 1e6:,.0f} µs where {allowed * 1e6:,.0f} are allowed", r))
    return _judge(subject, "at most 1.25× + 30 µs", findings)


def _growth(results: list[Result], kind: str) -> Verdict:
    times = {r.case: r.timings["ours"].median for r in results if r.case.elements == SCALES[kind].uncached}
    findings = []
    for r in results:
        tenth = r.case._replace(elements=r.case.elements // 10)
        if tenth in times:
            growth = r.timings["ours"].median / times[tenth]
            findings.append((growth / 12, f"{growth:.1f}×", r))
    return _judge("Time for ten times the elements", "at most 12×", findings)


def verdicts(results: list[Result], kind: str) -> list[Verdict]:
    """The targets are for forward plus backward."""
    results = [result for result in results if result.case.upstream != "forward"]
    return [
        *(_lead(lead, results, kind) for lead in LEADS),
        *_memory(results, kind),
        _smaller(results, kind, "eager", "Any smaller size, against eager code"),
        _smaller(results, kind, "torch", "Any smaller size, against torch's own operator"),
        _growth(results, kind),
    ]
