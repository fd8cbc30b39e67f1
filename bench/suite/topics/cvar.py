"""CVaR of given losses, and `CVaRLoss` over elements and over samples."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss

from .. import targets, tuned
from ..cases import BOTH, COMPILED, Case, Scale, cross, powers
from ..contests import Contest, Loss, draw_inputs, require_selection
from ..targets import Lead, Target
from ..topic import Topic

LOSSES = ("cvar", "cvar_elements", "cvar_samples")
TAIL = 0.05


def _contest(case: Case, device: torch.device) -> Contest:
    require_selection(device)
    over = "sample" if case.loss == "cvar_samples" else "element"
    y_pred, target, _ = draw_inputs(case, device, (128, case.elements // 128) if over == "sample" else ())
    tails: dict[str, Loss] = {"eager/topk": partial(tuned.tail_by_topk, alpha=TAIL)}
    # On a GPU kthvalue gives a row to one block of threads. In half precision many items tie at the threshold.
    if y_pred.is_cpu and case.dtype == "float32":
        tails["eager/kthvalue"] = partial(tuned.tail_by_kthvalue, alpha=TAIL)
    if case.loss == "cvar":
        ours = partial(fusedloss.functional.cvar, alpha=TAIL, backend=case.backend)
        return Contest((y_pred,), {"ours": ours, **tails}, (y_pred,))

    def eager(tail: Loss, y_pred: Tensor, target: Tensor) -> Tensor:
        losses = F.huber_loss(y_pred, target, reduction="none")
        return tail(tuned.quick_mean(losses, (1,)) if over == "sample" else losses)

    module = fusedloss.CVaRLoss(TAIL, "huber", over=over, backend=case.backend)
    rivals = {name: partial(eager, tail) for name, tail in tails.items()}
    return Contest((y_pred, target), {"ours": module, **rivals}, (y_pred,))


def _default(scale: Scale) -> Iterator[Case]:
    yield from cross(LOSSES, [scale.headline])
    yield from cross(["cvar_elements"], [scale.headline], scale.rivals)
    yield from cross(["cvar"], scale.curve)
    yield from cross(["cvar"], [scale.variants], upstream=["forward"])
    yield from cross(["cvar_elements"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    yield from cross(LOSSES, scale.smaller, upstream=["one", "forward"])
    yield from cross(LOSSES, [scale.headline], BOTH, upstream=["one", "forward"])
    yield from cross(LOSSES, [scale.headline], COMPILED, way=["compiled"])
    yield from cross(["cvar"], [scale.variants], dtype=["bfloat16"])
    yield from cross(["cvar"], [scale.uncached, 10 * scale.uncached, *powers(*range(8, 29))])


def _targets(scale: Scale) -> Iterator[Target]:
    def items(case: Case) -> float:
        return 0 if case.loss == "cvar_samples" else 4 * case.elements * 17 / 16

    yield targets.memory("Peak memory of CVaR", LOSSES, scale, " + 17/16 of the items", items)


TOPIC = Topic(
    contests=dict.fromkeys(LOSSES, _contest),
    cases=_default,
    full=_full,
    launched=lambda elements: cross(LOSSES, [elements], dtype=["float32", "bfloat16"]),
    leads=[
        Lead("`cvar` over eager", ["cvar"], "eager", gpu=4, glibc=4),
        Lead('`CVaRLoss(over="element")` over `torch.compile`', ["cvar_elements"], "compiled", gpu=2.5),
    ],
    targets=_targets,
    headline=True,
)
