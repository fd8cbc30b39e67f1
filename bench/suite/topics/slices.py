"""Pseudo-Huber with `dim`, or unreduced."""

from collections.abc import Iterator

import torch

from .. import tuned
from ..cases import Case, Scale, cross
from ..contests import Contest, draw_inputs, family_loss
from ..topic import Topic
from ..workloads import image_shape

LOSSES = ("per_row", "per_sample", "per_channel", "elementwise")


def _contest(case: Case, device: torch.device) -> Contest:
    """At 2²⁴ the shapes are [2²², 3] and [8, 3, 1024, 1024]."""
    images = image_shape(case.elements * 3 // 2, 8, 3)
    shape, dim = {
        "per_row": ((case.elements // 4, 3), (1,)),
        "per_sample": (images, (1, 2, 3)),
        "per_channel": (images, (0, 2, 3)),
        "elementwise": ((case.elements,), None),
    }[case.loss]
    y_pred, target, _ = draw_inputs(case, device, shape)
    ours = family_loss(case, "pseudo_huber", dim=dim, reduction="mean" if dim else "none")
    rivals = tuned.forms("pseudo_huber", 1.0, mean=lambda losses: tuned.quick_mean(losses, dim) if dim else losses)
    return Contest((y_pred, target), {"ours": ours, **rivals}, (y_pred,))


def _full(scale: Scale) -> Iterator[Case]:
    both = ["one", "forward"]
    yield from cross(LOSSES, [*scale.smaller, scale.headline], upstream=both)
    yield from cross(LOSSES, [scale.headline], ("compiled",))
    yield from cross(LOSSES, [scale.variants], dtype=["bfloat16"])
    yield from cross(LOSSES, [scale.smaller[0], scale.variants], way=["function"], upstream=both)


TOPIC = Topic(
    contests=dict.fromkeys(LOSSES, _contest),
    cases=lambda scale: [*cross(LOSSES, [scale.headline]), *cross(["per_row"], scale.smaller)],
    full=_full,
    launched=lambda elements: cross(LOSSES, [elements], dtype=["float32", "bfloat16"]),
)
