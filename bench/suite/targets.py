"""Kinds of speed and memory target, and how one is held against a run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from .cases import Case, Scale
from .measure import Result

MB = 10**6


class Target(NamedTuple):
    subject: str
    wording: str
    # Whether a case is held to it.
    covers: Callable[[Case], bool]
    # The share of its allowance that a result used, and the words for what was measured.
    find: Callable[[Result], tuple[float, str]]
    # Whether it is about time, so that a replay can tell the host's part from the device's.
    timed: bool = True
    allocator: str = "mapped"
    # Another case, whose time is the unit of this one's. `find` sees it as the rival "baseline".
    baseline: Callable[[Case], Case] | None = None


class Lead(NamedTuple):
    """The least speedup over a rival, on dense inputs with a steady upstream gradient. None sets no target."""

    subject: str
    losses: Collection[str]
    rival: str
    # With memory kept mapped.
    cpu: float | None = None
    gpu: float | None = None
    # On the CPU again, with glibc's defaults.
    glibc: float | None = None
    ways: Sequence[str] = ("module",)
    dtype: str = "float32"
    upstreams: Sequence[str] = ("one", "steady")
    sizes: Callable[[Scale], Collection[int]] = lambda scale: [scale.headline]

    def covers(self, case: Case, scale: Scale) -> bool:
        return (
            case.loss in self.losses
            and case.elements in self.sizes(scale)
            and case.way in self.ways
            and (case.dtype, case.layout) == (self.dtype, "dense")
            and case.upstream in self.upstreams
            and self.rival in ("copy", *case.rivals)
        )

    def targets(self, scale: Scale) -> list[Target]:
        show = "{:.0%}".format if self.rival == "copy" else "{:.2f}×".format

        def at_least(least: float, allocator: str) -> Target:
            def find(result: Result) -> tuple[float, str]:
                return least / result.speedup(self.rival), show(result.speedup(self.rival))

            return Target(self.subject, show(least), lambda case: self.covers(case, scale), find, allocator=allocator)

        wanted = {"mapped": self.cpu, "glibc": self.glibc} if scale.kind == "cpu" else {"mapped": self.gpu}
        return [at_least(least, allocator) for allocator, least in wanted.items() if least is not None]


def memory(
    subject: str, losses: Collection[str], scale: Scale, more: str = "", extra: Callable[[Case], float] = lambda case: 0
) -> Target:
    """At large sizes, a fixed allowance beyond inputs and gradients, plus `extra` bytes, which `more` puts in words."""
    limit = (2 if scale.kind == "gpu" else 32) * MB

    def covers(case: Case) -> bool:
        large = case.elements >= scale.headline and case.upstream != "forward"
        return large and case.loss in losses and case.way not in ("compiled", "special", "numpy")

    def find(result: Result) -> tuple[float, str]:
        peak, allowed = result.peak_bytes["ours"], limit + extra(result.case)
        return peak / allowed, f"{peak / MB:.1f} of {allowed / MB:.0f} MB"

    return Target(subject, f"{limit // MB} MB{more}", covers, find, timed=False)


def smaller(subject: str, rival: str, scale: Scale) -> Target:
    def covers(case: Case) -> bool:
        return case.elements < scale.headline and case.upstream != "forward" and rival in case.rivals

    def find(result: Result) -> tuple[float, str]:
        ours, allowed = result.timings["ours"].median, 1.25 * result.timings[rival].median + 30e-6
        return ours / allowed, f"{ours * 1e6:,.0f} µs where {allowed * 1e6:,.0f} are allowed"

    return Target(subject, "at most 1.25× + 30 µs", covers, find)


def growth(scale: Scale) -> Target:
    def find(result: Result) -> tuple[float, str]:
        times = 1 / result.speedup("baseline")
        return times / 12, f"{times:.1f}×"

    return Target(
        "Time for ten times the elements",
        "at most 12×",
        lambda case: case.elements == 10 * scale.uncached,
        find,
        timed=False,
        baseline=lambda case: case._replace(elements=scale.uncached),
    )


class Verdict(NamedTuple):
    subject: str
    target: str
    coverage: str
    measured: str
    replayed: str
    # Where several cases are held to the target, the worst.
    case: str
    outcome: str
    allocator: str


def _beside_baselines(baseline: Callable[[Case], Case], chosen: list[Result], results: list[Result]) -> list[Result]:
    times = {result.case.name: result.timings["ours"] for result in results}
    pairs = ((result, times.get(baseline(result.case).name)) for result in chosen)
    return [result._replace(timings=result.timings | {"baseline": time}) for result, time in pairs if time]


def judge(target: Target, results: list[Result], planned: Iterable[Case]) -> Verdict | None:
    """A target is met only once every case that is held to it has been measured. One case is enough to miss it.

    There is no verdict before the first case.
    """
    cases = {case.name for case in planned if case.allocator == target.allocator and target.covers(case)}
    chosen = [result for result in results if result.case.name in cases and target.covers(result.case)]
    if target.baseline:
        chosen = _beside_baselines(target.baseline, chosen, results)
    if not chosen:
        return None
    worst = max(chosen, key=lambda result: target.find(result)[0])
    missed = [result for result in chosen if target.find(result)[0] > 1]

    def by_replay(result: Result) -> tuple[float, str] | None:
        return target.find(result.replayed()) if target.timed and result.replays else None

    outcome = "met" if len(chosen) == len(cases) else "undecided"
    if missed:
        outcome = "**missed**" + (f" in {len(missed)} of {len(chosen)}" if len(chosen) > 1 else "")
        causes = Counter("kernel" if found[0] > 1 else "host" for result in missed if (found := by_replay(result)))
        outcome += "".join(f", {count} by the {cause}" for cause, count in sorted(causes.items()))
    coverage, measured = f"{len(chosen)} of {len(cases)} measured", target.find(worst)[1]
    _, replayed = by_replay(worst) or (0, "")
    return Verdict(
        target.subject, target.wording, coverage, measured, replayed, worst.case.name, outcome, target.allocator
    )
