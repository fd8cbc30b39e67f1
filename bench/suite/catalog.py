"""All topics together: which cases a run measures, how each is built, and what the results are held to."""

import functools
import importlib
import pkgutil

import torch

from . import targets, topics
from .cases import SCALES, Case
from .contests import Contest, compiled, rival_of
from .measure import Result
from .topic import Topic

_MODULES = [importlib.import_module(f"{topics.__name__}.{file.name}") for file in pkgutil.iter_modules(topics.__path__)]
# The headline's topics come first, and among those the one with the most losses.
TOPICS: list[Topic] = sorted((m.TOPIC for m in _MODULES), key=lambda topic: (not topic.headline, -len(topic.contests)))
LEADS = [lead for topic in TOPICS for lead in topic.leads]
_CONTESTS = {loss: contest for topic in TOPICS for loss, contest in topic.contests.items()}


@functools.cache
def select(kind: str, full: bool) -> tuple[Case, ...]:
    """The cases for a key of SCALES. Those that decide a lead come first, in case the run is cut."""
    scale = SCALES[kind]
    listed = [case for topic in TOPICS for case in (*topic.cases(scale), *(topic.full(scale) if full else ()))]
    by_name: dict[str, Case] = {}
    for case in listed:
        by_name[case.name] = by_name.get(case.name, case).against(*case.rivals)
    cases = list(by_name.values())
    if kind == "rehearsal":
        # On a CPU each torch.compile builds C++ for seconds.
        cases = [case.without("compiled") for case in cases if case.way != "compiled"]
    leading = [case for case in cases if any(lead.covers(case, scale) for lead in LEADS)]
    # Page faults tell at large sizes, and alike on two contenders that are both compiled.
    large = [case for case in leading if case.elements >= scale.headline and case.way != "compiled"]
    again = [case._replace(allocator="glibc") for case in (cases if full else large)] if kind == "cpu" else []
    return tuple(dict.fromkeys([*leading, *cases, *again]))


def _deciding(kind: str, chosen: list[Topic]) -> list[Case]:
    """The cases of a default run that decide these topics' leads on a GPU, or their findings."""
    leads = [lead for topic in chosen for lead in topic.leads if lead.gpu]
    found = {loss for topic in chosen if topic.findings for loss in topic.contests}
    return [c for c in select(kind, False) if c.loss in found or any(lead.covers(c, SCALES[kind]) for lead in leads)]


def headline(kind: str) -> list[Case]:
    return _deciding(kind, [topic for topic in TOPICS if topic.headline])


def features(kind: str) -> list[Case]:
    return _deciding(kind, [topic for topic in TOPICS if not topic.headline])


def launched(elements: int) -> list[Case]:
    return [case._replace(rivals=(), backend="triton") for topic in TOPICS for case in topic.launched(elements)]


def build(case: Case, device: torch.device) -> Contest:
    """The case's contest with ours and the rivals that it names, compiled where they should be."""
    contest = _CONTESTS[case.loss](case, device)
    offered = contest.contenders
    chosen = {name: loss for name, loss in offered.items() if rival_of(name) in ("ours", *case.rivals)}
    if "compiled" in case.rivals and "compiled" not in map(rival_of, chosen):
        chosen["compiled"] = next(loss for name, loss in offered.items() if rival_of(name) in ("eager", "reference"))
    traced = [name for name in chosen if case.way == "compiled" or rival_of(name) == "compiled"]
    if traced:
        # Cases share code objects, and Dynamo limits how often it compiles one.
        torch.compiler.reset()
    return contest._replace(contenders=chosen | {name: compiled(chosen[name]) for name in traced})


def all_targets(kind: str) -> list[targets.Target]:
    """The targets that some case of a default run is held to."""
    scale = SCALES[kind]
    listed = [
        *(target for lead in LEADS for target in lead.targets(scale)),
        *(target for topic in TOPICS for target in topic.targets(scale)),
        targets.smaller("Any smaller size, against eager code", "eager", scale),
        targets.smaller("Any smaller size, against torch's own operator", "torch", scale),
        targets.growth(scale),
    ]
    return [target for target in listed if any(map(target.covers, select(kind, False)))]


def verdicts(results: list[Result], kind: str, full: bool = False) -> list[targets.Verdict]:
    """One for each target that has a result. A run that was filtered or cut still answers for all its cases."""
    return [verdict for target in all_targets(kind) if (verdict := targets.judge(target, results, select(kind, full)))]


def findings(results: list[Result]) -> list[str]:
    own = ((topic, [result for result in results if result.case.loss in topic.contests]) for topic in TOPICS)
    return [topic.findings(found) for topic, found in own if found and topic.findings]
