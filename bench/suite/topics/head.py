"""The linear head, against a linear layer followed by the loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.catalog import FAMILIES
from fusedloss.features.head import chunks
from fusedloss.functional import linear_loss

from .. import tuned
from ..cases import BOTH, COMPILED, EAGER, Case, Scale, cross
from ..contests import Contest, Loss, parameters
from ..measure import Result
from ..targets import MB, Lead, Target
from ..topic import Topic
from ..workloads import Draw

FEATURES = (64, 128, 512)
LOSSES = [f"head_{family}_{features}" for family in ("huber", "cauchy") for features in FEATURES]
# 8,192 rows by 16,384 outputs.
WIDE = 2**27
# The same head with other chunks, as powers of two. They show whether the sizes in `chunks.py` suit a GPU.
TRIALS = {f"head_huber_128_chunks_2p{power}": 2**power for power in (23, 24, 25)}


def _after_linear(loss: Loss, hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return loss(F.linear(hidden, weight, bias), target)


def _contest(case: Case, device: torch.device) -> Contest:
    _, family, features, *_ = case.loss.split("_")
    rows = 2 ** ((case.elements.bit_length() - 1) // 2)
    outputs, draw = case.elements // rows, Draw(device, getattr(torch, case.dtype))
    layer = draw.normal(rows, int(features)), draw.normal(outputs, int(features)) / math.sqrt(int(features))
    variables = tuple(x.requires_grad_() for x in (*layer, draw.normal(outputs)))
    ours: Callable[..., Tensor] = partial(linear_loss, loss=FAMILIES[family].module(backend=case.backend))
    if case.loss in TRIALS:
        # A small case is cut too, so that the sanitizers see the chunks.
        ours = chunks.trying(min(TRIALS[case.loss], case.elements // 4))(ours)
    forms = tuned.forms(family, *parameters(family).values())
    if case.dtype == "float16":
        # A plain sum would overflow, and the gradient of torch's own mean underflows.
        forms = {"eager/textbook": forms["eager/textbook"]}
    elif family == "huber":
        forms = {"eager/torch": F.huber_loss}
    rivals = {name: partial(_after_linear, loss) for name, loss in forms.items()}
    return Contest((*variables, draw.normal(rows, outputs)), {"ours": ours, **rivals}, variables, streams=False)


def _timed_size(scale: Scale) -> int:
    """On a GPU it takes several chunks in half precision too."""
    return 4 * scale.headline if scale.kind == "gpu" else scale.headline


def _weighed_size(scale: Scale) -> int:
    return scale.headline if scale.kind == "rehearsal" else WIDE


def _default(scale: Scale) -> Iterator[Case]:
    on_gpu = scale.kind == "gpu"
    losses = LOSSES[:1] if scale.kind == "rehearsal" else LOSSES
    yield from cross(losses, [_timed_size(scale)], COMPILED, dtype=["bfloat16" if on_gpu else "float32"])
    yield from cross(["head_huber_128"], [_weighed_size(scale)], COMPILED)
    if on_gpu:
        yield from cross(TRIALS, [WIDE], (), dtype=["float32", "bfloat16"])


def _full(scale: Scale) -> Iterator[Case]:
    yield from cross(LOSSES, [_timed_size(scale)], BOTH, dtype=["float32", "bfloat16"])
    yield from cross(["head_huber_128"], [_timed_size(scale)], EAGER, upstream=["varying", "forward"])
    yield from cross(["head_huber_128"], [_timed_size(scale)], EAGER, dtype=["float16"], upstream=["steady"])


def _targets(scale: Scale) -> Iterator[Target]:
    def covers(case: Case) -> bool:
        return case[:3] == ("head_huber_128", WIDE, "float32") and case.upstream == "one" and "compiled" in case.rivals

    def find(result: Result) -> tuple[float, str]:
        ours, theirs = result.peak_bytes["ours"], result.peak_bytes["compiled"]
        return 10 * ours / theirs, f"{ours / MB:.0f} MB against {theirs / MB:.0f}"

    yield Target("Peak memory of a wide head", "a tenth of `torch.compile`'s", covers, find, timed=False)


def _sizes(scale: Scale) -> list[int]:
    return [_timed_size(scale)]


TOPIC = Topic(
    contests=dict.fromkeys([*LOSSES, *TRIALS], _contest),
    cases=_default,
    full=_full,
    launched=lambda elements: cross(list(TRIALS)[:1], [elements], dtype=["float32", "bfloat16", "float16"]),
    leads=[
        Lead("The linear head over `torch.compile`", LOSSES, "compiled", cpu=0.9, sizes=_sizes),
        Lead("The same in bfloat16", LOSSES, "compiled", gpu=1, dtype="bfloat16", sizes=_sizes),
    ],
    targets=_targets,
)
