"""Turn a case into its inputs and its contenders."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy
import scipy.special
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedloss
from fusedloss import selection
from fusedloss.catalog import FAMILIES
from fusedloss.features.adaptive import log_partition

from . import textbook
from .cases import ADAPTIVE, CVAR, Case
from .workloads import WORKLOADS, Draw, image_shape

Loss = Callable[..., Tensor]

# In place of the defaults at which a formula turns into a cheaper one.
PARAMETERS = {"alpha": 0.5, "quantile": 0.9, "expectile": 0.9}
TAIL = 0.05


class NotOurs(Exception):
    """The call would fall back to code that is not what the case is meant to time."""


class Contest(NamedTuple):
    inputs: tuple[Tensor, ...]
    # "ours", and its rivals. Each takes the inputs.
    contenders: dict[str, Loss]
    # What gets a gradient.
    variables: tuple[Tensor, ...]
    # Steps after each backward, if this is a whole training step.
    optimizer: torch.optim.Optimizer | None = None


def _inputs(case: Case, device: torch.device, shape: Sequence[int] = ()) -> tuple[Tensor, Tensor, Draw]:
    """y_pred and target in the case's layout, and the generator for anything else."""
    draw = Draw(device, getattr(torch, case.dtype))

    def tensor() -> Tensor:
        if case.layout == "channels_last":
            return draw.normal(*image_shape(case.elements, 4, 16)).contiguous(memory_format=torch.channels_last)
        if case.layout == "sliced":
            *outer, width = image_shape(case.elements, 4, 16)
            return draw.normal(*outer, width + 16)[..., :width]
        return draw.normal(*shape or [case.elements + (case.layout == "odd")])

    return tensor().requires_grad_(), tensor(), draw


def parameters(family: str) -> dict[str, float]:
    module = FAMILIES[family].module
    defaults = module()
    return {p.name: PARAMETERS.get(p.name, getattr(defaults, p.name)) for p in module.family.parameters}


def _ours(case: Case, family: str, **options: object) -> Loss:
    """It takes y_pred and target, and `mask` and `weights` by keyword."""
    function, module = FAMILIES[family]
    options = {**parameters(family), "backend": case.backend, **options}
    return partial(function, **options) if case.way == "function" else module(**options)  # type: ignore[arg-type]


def _family(case: Case, device: torch.device) -> Contest:
    y_pred, target, _ = _inputs(case, device)
    values = tuple(parameters(case.loss).values())
    contenders = {"ours": _ours(case, case.loss)}
    if case.loss in textbook.RHO:
        rho = textbook.RHO[case.loss]
        contenders["eager"] = lambda y_pred, target: rho(target - y_pred, *values).mean()
    else:
        contenders["reference"] = _ours(case, case.loss, backend="torch")
    if "torch" in case.rivals:
        contenders["torch"] = textbook.OPERATORS[case.loss][0]
    return Contest((y_pred, target), contenders, (y_pred,))


def _nn(case: Case, device: torch.device) -> Contest:
    y_pred, target, _ = _inputs(case, device)
    function, module = textbook.OPERATORS[case.loss]
    if case.way == "nn":
        contenders = {"ours": getattr(fusedloss.nn, module)(), "torch": getattr(torch.nn, module)()}
    else:
        contenders = {"ours": getattr(fusedloss.nn.functional, function.__name__), "torch": function}
    return Contest((y_pred, target), contenders, (y_pred,))


def _special(case: Case, device: torch.device) -> Contest:
    arrays = case.way == "numpy"
    r = _inputs(case, device)[1].requires_grad_(not arrays)
    ours = partial(getattr(fusedloss.special, case.loss), 1.0)
    if not arrays:
        return Contest((r,), {"ours": ours, "eager": lambda r: textbook.RHO[case.loss](r, 1.0)}, (r,))

    def on_arrays(function: Callable[[numpy.ndarray], numpy.ndarray]) -> Loss:
        return lambda r: torch.from_numpy(function(r.numpy()))

    theirs = partial(getattr(scipy.special, case.loss), 1.0)
    return Contest((r,), {"ours": on_arrays(ours), "scipy": on_arrays(theirs)}, ())


def _masked(case: Case, device: torch.device) -> Contest:
    """Huber with a dense mask and dense weights. The eager rival uses torch's operator."""
    y_pred, target, draw = _inputs(case, device)
    loss = _ours(case, "huber")
    mask = torch.empty_like(target, dtype=torch.bool).copy_(draw.uniform(*target.shape) > 0.2)
    weights = torch.empty_like(target).copy_(draw.uniform(*target.shape))

    def ours(y_pred: Tensor, target: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        return loss(y_pred, target, mask=mask, weights=weights)

    def eager(y_pred: Tensor, target: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        kept = weights * mask
        return (F.huber_loss(y_pred, target, reduction="none") * kept).sum() / kept.sum()

    return Contest((y_pred, target, mask, weights), {"ours": ours, "eager": eager}, (y_pred,))


def _slices(case: Case, device: torch.device) -> Contest:
    """Pseudo-Huber with `dim`, or unreduced. At 2²⁴ the shapes are [2²², 3] and [8, 3, 1024, 1024]."""
    images = image_shape(case.elements * 3 // 2, 8, 3)
    shape, dim = {
        "per_row": ((case.elements // 4, 3), (1,)),
        "per_sample": (images, (1, 2, 3)),
        "per_channel": (images, (0, 2, 3)),
        "elementwise": ((case.elements,), None),
    }[case.loss]
    y_pred, target, _ = _inputs(case, device, shape)

    def eager(y_pred: Tensor, target: Tensor) -> Tensor:
        losses = textbook.RHO["pseudo_huber"](target - y_pred, 1.0)
        return losses.mean(dim) if dim else losses

    ours = _ours(case, "pseudo_huber", dim=dim, reduction="mean" if dim else "none")
    return Contest((y_pred, target), {"ours": ours, "eager": eager}, (y_pred,))


def _learned_delta(case: Case, device: torch.device) -> Contest:
    """Pseudo-Huber with one δ for each channel, and its gradient."""
    y_pred, target, draw = _inputs(case, device, image_shape(case.elements, 4, 16))
    delta = torch.nn.Parameter(0.5 + draw.uniform(1, 16, 1, 1))
    contenders = {
        "ours": _ours(case, "pseudo_huber", delta=delta),
        "eager": lambda y_pred, target: textbook.RHO["pseudo_huber"](target - y_pred, delta).mean(),
    }
    return Contest((y_pred, target), contenders, (y_pred, delta))


def _adaptive(case: Case, device: torch.device) -> Contest:
    channels = case.loss == "adaptive_channels"
    y_pred, target, _ = _inputs(case, device, image_shape(case.elements, 4, 16) if channels else ())
    # Far from the optimum, so that the parameters' gradients are not lost in cancellation.
    ours = fusedloss.AdaptiveRobustLoss(0.5, 0.25, shape=(1, 16, 1, 1) if channels else (), backend=case.backend)
    ours, log_z = ours.to(device), textbook.lookup(log_partition, 2.0, device)

    def eager(y_pred: Tensor, target: Tensor) -> Tensor:
        alpha, scale = 2 * ours.latent_alpha.sigmoid(), F.softplus(ours.latent_scale) + 1e-8
        return textbook.barron(target - y_pred, alpha, scale).mean() + (scale.log() + log_z(alpha)).mean()

    return Contest((y_pred, target), {"ours": ours, "eager": eager}, (y_pred, *ours.parameters()))


def _cvar(case: Case, device: torch.device) -> Contest:
    if device.type == "cuda" and (problem := selection.library_problem()):
        raise NotOurs(f"ours would be a sort in torch, because {problem}")
    over = "sample" if case.loss == "cvar_samples" else "element"
    y_pred, target, _ = _inputs(case, device, (128, case.elements // 128) if over == "sample" else ())
    if case.loss == "cvar":
        ours = partial(fusedloss.functional.cvar, alpha=TAIL, backend=case.backend)
        return Contest((y_pred,), {"ours": ours, "eager": partial(textbook.worst_mean, alpha=TAIL)}, (y_pred,))

    def eager(y_pred: Tensor, target: Tensor) -> Tensor:
        losses = F.huber_loss(y_pred, target, reduction="none")
        return textbook.worst_mean(losses.mean(1) if over == "sample" else losses, TAIL)

    module = fusedloss.CVaRLoss(TAIL, "huber", over=over, backend=case.backend)
    return Contest((y_pred, target), {"ours": module, "eager": eager}, (y_pred,))


def _workload(case: Case, device: torch.device) -> Contest:
    inputs, ours, plain = WORKLOADS[case.loss](case.elements, device)
    return Contest(inputs, {"ours": partial(ours, backend=case.backend), "eager": plain}, inputs[:1])


def _training(case: Case, device: torch.device) -> Contest:
    """A decoder from 64 features to 4,096 outputs, under pseudo-Huber and Adam."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 4096)).to(device)
    draw, batch, loss = Draw(device), case.elements // 4096, _ours(case, "pseudo_huber")
    contenders: dict[str, Loss] = {
        "ours": lambda features, target: loss(model(features), target),
        "eager": lambda features, target: textbook.RHO["pseudo_huber"](target - model(features), 1.0).mean(),
    }
    inputs = (draw.normal(batch, 64), draw.normal(batch, 4096))
    # On a GPU the fused Adam is the fastest, and only a capturable one can be replayed.
    optimizer = torch.optim.Adam(model.parameters(), fused=device.type == "cuda", capturable=device.type == "cuda")
    return Contest(inputs, contenders, tuple(model.parameters()), optimizer)


_BY_WAY = {"nn": _nn, "nn_function": _nn, "special": _special, "numpy": _special}
_BY_LOSS = {
    **dict.fromkeys(FAMILIES, _family),
    **dict.fromkeys(("per_row", "per_sample", "per_channel", "elementwise"), _slices),
    **dict.fromkeys(ADAPTIVE, _adaptive),
    **dict.fromkeys(CVAR, _cvar),
    **dict.fromkeys(WORKLOADS, _workload),
    "masked": _masked,
    "learned_delta": _learned_delta,
    "training": _training,
}


def build(case: Case, device: torch.device) -> Contest:
    contest = _BY_WAY.get(case.way, _BY_LOSS[case.loss])(case, device)
    if not case.compiles and case.way != "compiled":
        return contest
    # Cases share code objects, and Dynamo limits how often it compiles one.
    torch.compiler.reset()
    compiled: Callable[[Loss], Loss] = partial(torch.compile, fullgraph=True, dynamic=False)
    contenders = contest.contenders
    theirs = compiled(contenders.get("eager") or contenders["reference"])
    if case.way == "compiled":
        contenders = {"ours": compiled(contenders["ours"])}
    return contest._replace(contenders={**contenders, "compiled": theirs})
