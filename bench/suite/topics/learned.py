"""Losses whose parameters get gradients too: the adaptive loss, and a learned δ."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss
from fusedloss.features.adaptive import log_partition

from .. import targets, textbook, tuned
from ..cases import BOTH, COMPILED, LAYOUTS, Case, Scale, cross
from ..contests import Contest, Loss, draw_inputs, family_loss
from ..targets import Lead
from ..topic import Topic
from ..workloads import image_shape

ADAPTIVE = ("adaptive", "adaptive_channels")
LOSSES = (*ADAPTIVE, "learned_delta")


def _by_channel(losses: Tensor) -> Tensor:
    return tuned.quick_mean(losses, (0, 2, 3), keepdim=True)


def _learned_delta(case: Case, device: torch.device) -> Contest:
    """Pseudo-Huber with one δ for each channel."""
    y_pred, target, draw = draw_inputs(case, device, image_shape(case.elements, 4, 16))
    delta = torch.nn.Parameter(0.5 + draw.uniform(1, 16, 1, 1))
    contenders = {
        "ours": family_loss(case, "pseudo_huber", delta=delta),
        "eager/textbook": lambda y_pred, target: textbook.RHO["pseudo_huber"](target - y_pred, delta).mean(),
        "eager/tuned": lambda y_pred, target: tuned.pseudo_huber(y_pred, target, _by_channel, delta).mean(),
    }
    return Contest((y_pred, target), contenders, (y_pred, delta))


def _adaptive(case: Case, device: torch.device) -> Contest:
    channels = case.loss == "adaptive_channels"
    y_pred, target, _ = draw_inputs(case, device, image_shape(case.elements, 4, 16) if channels else ())
    # Far from the optimum, so that the parameters' gradients are not lost in cancellation.
    ours = fusedloss.AdaptiveRobustLoss(0.5, 0.25, shape=(1, 16, 1, 1) if channels else (), backend=case.backend)
    ours, log_z = ours.to(device), textbook.lookup(log_partition, 2.0, device)

    def likelihood(barron: Loss) -> Loss:
        def loss(y_pred: Tensor, target: Tensor) -> Tensor:
            alpha, scale = 2 * ours.latent_alpha.sigmoid(), F.softplus(ours.latent_scale) + 1e-8
            return barron(y_pred, target, alpha, scale).mean() + (scale.log() + log_z(alpha)).mean()

        return loss

    mean = _by_channel if channels else tuned.quick_mean
    contenders: dict[str, Loss] = {
        "ours": ours,
        "eager/textbook": likelihood(lambda y_pred, target, *values: textbook.barron(target - y_pred, *values)),
        "eager/tuned": likelihood(lambda y_pred, target, *values: tuned.barron(y_pred, target, mean, *values)),
    }
    return Contest((y_pred, target), tuned.in_every_role(contenders), (y_pred, *ours.parameters()))


def _default(scale: Scale) -> Iterator[Case]:
    yield from cross(LOSSES, [scale.headline])
    yield from cross(["adaptive"], [scale.headline], (*BOTH, "textbook"))
    if 2**20 in scale.smaller:
        yield Case("adaptive", 2**20, rivals=("eager", "textbook"))
    yield from cross(["adaptive"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    both, variants = ["one", "forward"], [scale.variants]
    yield from cross(LOSSES, scale.smaller, upstream=both)
    yield from cross(LOSSES, [scale.headline], BOTH, upstream=both)
    yield from cross(["adaptive"], [scale.headline], COMPILED, way=["compiled"])
    yield from cross(["adaptive"], variants, layout=LAYOUTS)
    yield from cross(["adaptive"], variants, upstream=["steady", "varying"])
    yield from cross(["learned_delta"], variants, dtype=["bfloat16"])
    yield from cross(["learned_delta"], [scale.smaller[0], scale.variants], way=["function"], upstream=both)


TOPIC = Topic(
    contests=dict.fromkeys(ADAPTIVE, _adaptive) | {"learned_delta": _learned_delta},
    cases=_default,
    full=_full,
    launched=lambda elements: cross(LOSSES, [elements], dtype=["float32", "bfloat16"]),
    leads=[
        Lead("Adaptive Barron over eager", ADAPTIVE, "eager", gpu=10, glibc=4),
        Lead("Adaptive Barron over eager, at 2²⁰", ADAPTIVE, "eager", cpu=1.5, sizes=lambda scale: [2**20]),
        Lead("The same over its eager textbook form", ADAPTIVE, "textbook", cpu=1.5, sizes=lambda scale: [2**20]),
    ],
    targets=lambda scale: [targets.memory("Peak memory with learned parameters", LOSSES, scale)],
    headline=True,
)
