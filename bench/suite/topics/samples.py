"""A weighted mean together with each sample's own loss, as in diffusion and prioritised replay."""

from collections.abc import Iterator

import torch
from torch import Tensor

import fusedloss

from .. import targets, tuned
from ..cases import BOTH, Case, Scale, cross
from ..contests import Contest, draw_inputs
from ..targets import Lead
from ..topic import Topic

LOSSES = ("samples",)
BATCH = 64


def _contest(case: Case, device: torch.device) -> Contest:
    y_pred, target, _ = draw_inputs(case, device, (BATCH, case.elements // BATCH))
    weights = torch.linspace(0.1, 1, BATCH, device=device)
    total = fusedloss.WeightedMSELoss(normalize="numel", backend=case.backend)
    each = fusedloss.WeightedMSELoss(dim=1, backend=case.backend)

    # A contender returns one tensor, so the samples join the loss. Otherwise a compiler would drop them.
    def ours(y_pred: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        loss, samples = total(y_pred, target, weights=weights, return_samples=True)
        return loss + samples.max()

    def weighted(samples: Tensor, weights: Tensor) -> Tensor:
        return (samples * weights).mean() + samples.detach().max()

    contenders = {
        "ours": ours,
        "eager": lambda y_pred, target, weights: weighted(
            tuned.quick_mean(tuned.squares(y_pred, target), (1,)), weights
        ),
        "dim": lambda y_pred, target, weights: weighted(each(y_pred, target), weights),
    }
    return Contest((y_pred, target, weights), contenders, (y_pred,))


def _default(scale: Scale) -> Iterator[Case]:
    yield from cross(LOSSES, [scale.headline], (*scale.rivals, "dim"))
    yield from cross(LOSSES, scale.smaller)


TOPIC = Topic(
    contests=dict.fromkeys(LOSSES, _contest),
    cases=_default,
    full=lambda scale: cross(LOSSES, [scale.headline], BOTH, dtype=["float32", "bfloat16"]),
    launched=lambda elements: cross(LOSSES, [elements]),
    leads=[Lead("`return_samples` over `torch.compile`", LOSSES, "compiled", gpu=1)],
    targets=lambda scale: [targets.memory("Peak memory with `return_samples`", LOSSES, scale)],
)
