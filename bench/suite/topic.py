"""What one part of the library brings to the benchmarks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from .cases import Case, Scale
from .contests import Contest
from .measure import Result
from .targets import Lead, Target


class Topic(NamedTuple):
    """Each file in `topics/` defines one, as `TOPIC`. The runs, the report and the GPU command find it there."""

    # What makes a case's inputs and contenders, by `Case.loss`. It must work from 2⁸ elements up, for the rehearsal.
    contests: Mapping[str, Callable[[Case, torch.device], Contest]]
    # The cases of a default run.
    cases: Callable[[Scale], Iterable[Case]]
    # Given a size, cases that between them launch each of the topic's kernels. compute-sanitizer watches these.
    launched: Callable[[int], Iterable[Case]]
    leads: Sequence[Lead] = ()
    # Targets that are not a lead over a rival. The allowance for smaller sizes applies without being listed.
    targets: Callable[[Scale], Iterable[Target]] = lambda scale: ()
    # The cases that `--full` adds.
    full: Callable[[Scale], Iterable[Case]] = lambda scale: ()
    # Markdown for the report, from the topic's own results.
    findings: Callable[[list[Result]], str] | None = None
    # Whether the GPU command times its leads in the `headline` stage, which has room for few, or in `features`.
    headline: bool = False
