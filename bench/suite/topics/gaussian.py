"""The Gaussian likelihood's drop-in, with gradients for the mean and the variance."""

from collections.abc import Iterator

import torch
from torch import Tensor

import fusedloss

from .. import targets, tuned
from ..cases import BOTH, EAGER, Case, Scale, cross
from ..contests import Contest, Loss, draw_inputs
from ..targets import Lead
from ..topic import Topic

LOSSES = ("gaussian_nll",)


def _unguarded(y_pred: Tensor, target: Tensor, var: Tensor) -> Tensor:
    """With no floor, and without the check for which torch waits and which breaks a compiled graph."""
    return 0.5 * tuned.quick_mean(torch.addcdiv(var.log(), tuned.squares(y_pred, target), var))


def _contest(case: Case, device: torch.device) -> Contest:
    y_pred, target, draw = draw_inputs(case, device)
    var = draw.normal(*y_pred.shape).abs_().add_(0.5).requires_grad_()
    contenders: dict[str, Loss] = {
        "ours": fusedloss.nn.GaussianNLLLoss(),
        "eager": _unguarded,
        "torch": torch.nn.GaussianNLLLoss(),
    }
    return Contest((y_pred, target, var), contenders, (y_pred, var))


def _default(scale: Scale) -> Iterator[Case]:
    # torch's own loss waits for the device, so it cannot be captured on a GPU.
    yield from cross(LOSSES, [scale.headline], BOTH if scale.kind == "gpu" else (*EAGER, "torch"))
    yield from cross(LOSSES, scale.smaller)


TOPIC = Topic(
    contests=dict.fromkeys(LOSSES, _contest),
    cases=_default,
    full=lambda scale: cross(LOSSES, [scale.headline], BOTH, dtype=["float32", "bfloat16"]),
    launched=lambda elements: cross(LOSSES, [elements]),
    leads=[Lead("`GaussianNLLLoss` over `torch.compile`", LOSSES, "compiled", gpu=1)],
    targets=lambda scale: [targets.memory("Peak memory of `GaussianNLLLoss`", LOSSES, scale)],
)
