"""`CustomLoss` of textbook formulas, against the same formulas in plain torch."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import fusedloss

from .. import targets, textbook
from ..cases import BOTH, Case, Scale, cross
from ..contests import Contest, draw_inputs, parameters
from ..targets import Lead, Target
from ..topic import Topic

FAMILIES = ("huber", "cauchy", "tukey_biweight")
LOSSES = tuple(f"custom_{family}" for family in FAMILIES)


def _family(case: Case, device: torch.device) -> Contest:
    family = case.loss.removeprefix("custom_")
    rho, values = textbook.RHO[family], parameters(family)
    y_pred, target, _ = draw_inputs(case, device)

    def eager(y_pred: Tensor, target: Tensor) -> Tensor:
        return rho(target - y_pred, **values).mean()

    ours = fusedloss.CustomLoss(rho, backend=case.backend, **values)  # type: ignore[arg-type]
    return Contest((y_pred, target), {"ours": ours, "eager": eager}, (y_pred,))


def _student_t(r: Tensor, log_scale: Tensor) -> Tensor:
    return 2.5 * torch.log1p((r * torch.exp(-log_scale)) ** 2 / 4) + log_scale


def _likelihood(case: Case, device: torch.device) -> Contest:
    """With a scale that is predicted for each element."""
    y_pred, target, draw = draw_inputs(case, device)
    log_scale = draw.normal(*y_pred.shape).requires_grad_()
    loss = fusedloss.CustomLoss(_student_t, backend=case.backend, log_scale=0.0)
    contenders = {
        "ours": lambda y_pred, target, log_scale: loss(y_pred, target, log_scale=log_scale),
        "eager": lambda y_pred, target, log_scale: _student_t(target - y_pred, log_scale).mean(),
    }
    return Contest((y_pred, target, log_scale), contenders, (y_pred, log_scale))


def _default(scale: Scale) -> Iterator[Case]:
    yield from cross([*LOSSES, "custom_student_t"], [scale.headline], scale.rivals)
    yield from cross(["custom_huber"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    losses = [*LOSSES, "custom_student_t"]
    return itertools.chain(cross(losses, scale.smaller), cross(losses, [scale.headline], BOTH))


def _targets(scale: Scale) -> Iterator[Target]:
    yield targets.memory("Peak memory of `CustomLoss`", LOSSES, scale)


TOPIC = Topic(
    contests={**dict.fromkeys(LOSSES, _family), "custom_student_t": _likelihood},
    cases=_default,
    full=_full,
    launched=lambda elements: cross(["custom_student_t"], [elements]),
    leads=[Lead("`CustomLoss` over the same formula in eager torch", LOSSES, "eager", cpu=1.5)],
    targets=_targets,
)
