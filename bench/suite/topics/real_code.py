"""The workloads from real training code, and a whole training step."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import targets, tuned
from ..cases import BOTH, Case, Scale, cross
from ..contests import Contest, Loss, family_loss
from ..topic import Topic
from ..workloads import WORKLOADS, Draw


def _workload(case: Case, device: torch.device) -> Contest:
    workload = WORKLOADS[case.loss](case.elements, device)
    rivals = {"eager/textbook": workload.plain, "eager/tuned": workload.tuned}
    return Contest(
        workload.inputs, {"ours": partial(workload.ours, backend=case.backend), **rivals}, workload.inputs[:1]
    )


def _training(case: Case, device: torch.device) -> Contest:
    """A decoder from 64 features to 4,096 outputs, under pseudo-Huber and Adam."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 4096)).to(device)
    draw, batch = Draw(device), max(1, case.elements // 4096)

    def step(loss: Loss, features: Tensor, target: Tensor) -> Tensor:
        return loss(model(features), target)

    losses = {"ours": family_loss(case, "pseudo_huber"), **tuned.forms("pseudo_huber", 1.0)}
    contenders: dict[str, Loss] = {name: partial(step, loss) for name, loss in losses.items()}
    inputs = (draw.normal(batch, 64), draw.normal(batch, 4096))
    # On a GPU the fused Adam is the fastest, and only a capturable one can be replayed.
    optimizer = torch.optim.Adam(model.parameters(), fused=device.type == "cuda", capturable=device.type == "cuda")
    return Contest(inputs, contenders, tuple(model.parameters()), optimizer, streams=False)


def _full(scale: Scale) -> Iterator[Case]:
    yield from cross(WORKLOADS, scale.smaller, upstream=["one", "forward"])
    yield from cross(WORKLOADS, [scale.headline], BOTH, upstream=["one", "forward"])


TOPIC = Topic(
    contests=dict.fromkeys(WORKLOADS, _workload) | {"training": _training},
    cases=lambda scale: [*cross(WORKLOADS, [scale.headline]), Case("training", scale.headline, rivals=BOTH)],
    full=_full,
    launched=lambda elements: cross(WORKLOADS, [elements]),
    targets=lambda scale: [targets.memory("Peak memory of a workload's mean", WORKLOADS.keys() - {"diffusion"}, scale)],
)
