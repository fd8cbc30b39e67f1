"""`NormLoss` along the last axis and along the channels."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss

from .. import targets, tuned
from ..cases import BOTH, COMPILED, Case, Scale, cross
from ..contests import Contest, draw_inputs
from ..targets import Lead
from ..topic import Topic
from ..workloads import image_shape

# The components, and their axis.
VECTORS = {
    "norm_points": (3, -1),
    "norm_flow": (2, 1),
    "norm_last_16": (16, -1),
    "norm_channels_16": (16, 1),
    "norm_embeddings": (128, -1),
}


def _by_vector_norm(axis: int, y_pred: Tensor, target: Tensor) -> Tensor:
    return torch.linalg.vector_norm(target - y_pred, dim=axis)


def _by_squares(axis: int, y_pred: Tensor, target: Tensor) -> Tensor:
    """Its gradient at an exact hit is NaN."""
    return tuned.squares(y_pred, target).sum(axis).sqrt_()


def _by_products(axis: int, y_pred: Tensor, target: Tensor) -> Tensor:
    """On the CPU a matrix product adds up a short last axis much faster than `sum` does."""
    return (tuned.squares(y_pred, target) @ y_pred.new_ones(y_pred.shape[axis])).sqrt_()


def _contest(case: Case, device: torch.device) -> Contest:
    length, axis = VECTORS[case.loss]
    shape = (case.elements // length, length) if axis == -1 else image_shape(case.elements, 4, length)
    y_pred, target, _ = draw_inputs(case, device, shape)
    norms = {"vector_norm": _by_vector_norm}
    # In half precision some vectors are exact hits.
    if case.dtype == "float32":
        norms |= {"squares": _by_squares} | ({"products": _by_products} if axis == -1 else {})

    def eager(form: str, y_pred: Tensor, target: Tensor) -> Tensor:
        norm = norms[form](axis, y_pred, target)
        return F.huber_loss(norm, norm.new_zeros(()).expand_as(norm))

    ours = fusedloss.NormLoss(fusedloss.WeightedHuberLoss(), axis, backend=case.backend)
    rivals = {f"eager/{form}": partial(eager, form) for form in norms}
    return Contest((y_pred, target), {"ours": ours, **rivals, "textbook": rivals["eager/vector_norm"]}, (y_pred,))


def _default(scale: Scale) -> Iterator[Case]:
    yield from cross(VECTORS, [scale.headline], scale.rivals)
    # Along the channels `vector_norm` is so slow on a CPU that a lead over it would say nothing.
    yield from cross([name for name, (_, axis) in VECTORS.items() if axis == -1], [scale.headline], ("textbook",))
    yield from cross(["norm_points"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    yield from cross(VECTORS, [scale.headline], BOTH, dtype=["float32", "bfloat16"])
    yield from cross(VECTORS, scale.smaller)
    yield from cross(VECTORS, [scale.headline], COMPILED, way=["compiled"])


TOPIC = Topic(
    contests=dict.fromkeys(VECTORS, _contest),
    cases=_default,
    full=_full,
    launched=lambda elements: cross(["norm_points", "norm_flow", "norm_embeddings"], [elements]),
    leads=[
        Lead("`NormLoss` over eager `vector_norm`, last axis", list(VECTORS), "textbook", cpu=2),
        Lead("`NormLoss` over the fastest eager form", list(VECTORS), "eager", cpu=2),
        Lead("`NormLoss` over `torch.compile`", list(VECTORS), "compiled", gpu=1),
    ],
    targets=lambda scale: [targets.memory("Peak memory of `NormLoss`", list(VECTORS), scale)],
)
