"""`trimmed_mean`, `cvar(dim=)`, `robust_scale` and `TrimmedLoss`, from one long row to a million short ones."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss
from fusedloss import functional

from .. import targets, tuned
from ..cases import Case, Scale, cross
from ..contests import Contest, Loss, draw_inputs, require_selection
from ..targets import Lead, Target
from ..topic import Topic

TRIM, TAIL = 0.1, 0.05
# By the end of a loss's name. Small sizes have fewer rows, of 16 items each.
ROWS = {"1": 1, "64": 64, "4096": 4096, "short": 2**20}


def _shape(case: Case) -> tuple[int, ...]:
    rows = min(ROWS[case.loss.rpartition("_")[2]], case.elements // 16)
    return (case.elements,) if rows == 1 else (rows, case.elements // rows)


def _trimmed_by_topk(losses: Tensor) -> Tensor:
    """Taking away the few that are dropped is quicker than picking the many that are kept."""
    n = losses.shape[-1]
    dropped = math.floor(TRIM * n)
    return (losses.sum(-1) - losses.topk(dropped, sorted=False).values.sum(-1)) / (n - dropped)


def _trimmed_by_kthvalue(losses: Tensor) -> Tensor:
    n = losses.shape[-1]
    kept = n - math.floor(TRIM * n)
    high = losses.detach().kthvalue(kept, keepdim=True).values
    return high[..., 0] + (losses - high).clamp(max=0).sum(-1) / kept


def _trimmed_by_sort(losses: Tensor) -> Tensor:
    n = losses.shape[-1]
    return losses.sort().values[..., : n - math.floor(TRIM * n)].mean(-1)


def _forms(case: Case, device: torch.device, **forms: Loss) -> dict[str, Loss]:
    """Those that have a chance: a CPU sorts long rows slowly, and a GPU's kthvalue gives a row to one block."""
    length = _shape(case)[-1]
    hopeless = {"sort": device.type == "cpu" and length > 16, "kthvalue": device.type == "cuda" and length > 2**22}
    return {f"eager/{name}": form for name, form in forms.items() if not hopeless.get(name)}


def _trimmed(case: Case, device: torch.device) -> Contest:
    require_selection(device)
    losses = draw_inputs(case, device, _shape(case))[0]
    ours = partial(functional.trimmed_mean, trim=TRIM, dim=-1, backend=case.backend)
    rivals = _forms(case, device, topk=_trimmed_by_topk, kthvalue=_trimmed_by_kthvalue, sort=_trimmed_by_sort)
    return Contest((losses,), {"ours": ours, **rivals}, (losses,))


def _tails(case: Case, device: torch.device) -> Contest:
    require_selection(device)
    losses = draw_inputs(case, device, _shape(case))[0]
    ours = partial(functional.cvar, alpha=TAIL, dim=-1, backend=case.backend)
    by_topk, by_kthvalue = partial(tuned.tail_by_topk, alpha=TAIL), partial(tuned.tail_by_kthvalue, alpha=TAIL)
    rivals = _forms(case, device, topk=by_topk, kthvalue=by_kthvalue)
    return Contest((losses,), {"ours": ours, **rivals}, (losses,))


def _within_sample(case: Case, device: torch.device) -> Contest:
    require_selection(device)
    y_pred, target, _ = draw_inputs(case, device, (1, *_shape(case))[-2:])

    def eager(y_pred: Tensor, target: Tensor) -> Tensor:
        return _trimmed_by_topk(F.huber_loss(y_pred, target, reduction="none")).mean()

    ours = fusedloss.TrimmedLoss(TRIM, "huber", over="within_sample", backend=case.backend)
    return Contest((y_pred, target), {"ours": ours, "eager": eager}, (y_pred,))


def _scale(case: Case, device: torch.device) -> Contest:
    """The rows have an odd length, at which the rivals need only one item for the median."""
    require_selection(device)
    *rows, length = _shape(case)
    y_pred, target, _ = draw_inputs(case, device, (*rows, length + 1))

    def eager(middle: Loss, y_pred: Tensor, target: Tensor) -> Tensor:
        return 1.482602 * middle((target - y_pred.detach()).abs_())

    middles: dict[str, Loss] = {
        "median": lambda x: x.median(-1, keepdim=True).values if rows else x.median().view(1),
        "kthvalue": lambda x: x.kthvalue(length // 2 + 1, keepdim=True).values,
        "sort": lambda x: x.sort().values[..., length // 2, None],
    }
    rivals = _forms(case, device, **{name: partial(eager, middle) for name, middle in middles.items()})
    ours = partial(functional.robust_scale, dim=-1, backend=case.backend)
    return Contest((y_pred, target), {"ours": ours, **rivals}, (y_pred,))


_BUILDERS = {"trimmed": _trimmed, "cvar_rows": _tails, "trimmed_huber": _within_sample, "scale": _scale}
SCALES = [f"scale_{rows}" for rows in ROWS]


def _cases(losses: list[str], sizes: list[int]) -> Iterator[Case]:
    for loss in losses:
        yield from cross([loss], sizes, upstream=["forward" if loss in SCALES else "one"])


def _default(scale: Scale) -> Iterator[Case]:
    yield from _cases([f"trimmed_{rows}" for rows in ROWS], [scale.headline])
    yield from _cases([*SCALES[:3], "cvar_rows_64", "cvar_rows_4096", "trimmed_huber_64"], [scale.headline])
    yield from _cases(["trimmed_1", "scale_1"], list(scale.smaller))


def _lead(subject: str, rows: str, cpu: float, gpu: float | None) -> Lead:
    losses = [f"{name}_{rows}" for name in ("trimmed", "cvar_rows", "scale")]
    return Lead(f"{subject} over the best eager selection", losses, "eager", cpu, gpu, upstreams=["one", "forward"])


def _targets(scale: Scale) -> Iterator[Target]:
    def covers(case: Case) -> bool:
        return case.loss in SCALES[:3] and case.elements >= scale.headline

    # Unlike the other targets for memory, this one is for forward alone.
    of_scale = targets.memory("Peak memory of `robust_scale`", [], scale, " + 17/16 of an input", _one_temporary)
    yield of_scale._replace(covers=covers)


def _one_temporary(case: Case) -> float:
    return 4 * case.elements * 17 / 16


_CONTESTS = {f"{name}_{rows}": builder for name, builder in _BUILDERS.items() for rows in ROWS}

TOPIC = Topic(
    contests=_CONTESTS,
    cases=_default,
    full=lambda scale: _cases(list(_CONTESTS), [scale.headline]),
    launched=lambda elements: _cases(["trimmed_1", "trimmed_short", "trimmed_huber_64", "scale_64"], [elements]),
    leads=[
        _lead("Trimming and scale, one row,", "1", cpu=3, gpu=4),
        _lead("Tails, trimming and scale, 64 rows,", "64", cpu=3, gpu=2),
        _lead("Tails, trimming and scale, 4,096 rows,", "4096", cpu=1, gpu=None),
    ],
    targets=_targets,
)
