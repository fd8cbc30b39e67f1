"""`python -m fusedloss verify`: every loss, dtype and available backend against the float64 reference."""

import contextlib
import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import functional, nn, parallel, selection, special
from .catalog import FAMILIES
from .core.checks import FLOATS
from .features.head import chunks
from .losses import AdaptiveRobustLoss, CauchyLoss, CustomLoss, CVaRLoss, LinearLoss, NormLoss, TrimmedLoss
from .losses.base import ReducedLoss
from .testing import Deviation, deviations

ROWS, COLUMNS = 7, 131


class Backend(NamedTuple):
    label: str
    name: str
    device: str


def available_backends() -> tuple[list[Backend], str]:
    """The backends that can run here, and a note on how the kernels do."""
    cpu = [Backend("reference", "torch", "cpu"), Backend("cpu", "auto", "cpu")]
    if torch.cuda.is_available():
        note = f"The kernels run on {torch.cuda.get_device_name()}."
        if problem := selection.library_problem():
            note += f" CVaR selects with torch, because {problem}."
        return [*cpu, Backend("cuda", "auto", "cuda")], note
    if importlib.util.find_spec("triton") is None:
        return cpu, "There is no GPU and no Triton here, so the kernels are not checked."
    os.environ["TRITON_INTERPRET"] = "1"
    note = "There is no GPU here: the kernels run in Triton's interpreter, and CVaR selects with torch."
    return [*cpu, Backend("interpreter", "triton", "cpu")], note


class Data(NamedTuple):
    y_pred: Tensor
    target: Tensor
    mask: Tensor
    weights: Tensor


def _data(dtype: torch.dtype, device: str) -> Data:
    """Rows of residuals from 1e-6 to 1e6 in size (float16: to 1e2), with NaN under the mask."""
    generator = torch.Generator().manual_seed(0)
    y_pred, target = torch.randn(2, ROWS, COLUMNS, generator=generator, dtype=torch.float64)
    reach = 1.5 if dtype == torch.float16 else 6
    size = torch.logspace(-reach, reach, ROWS, dtype=torch.float64)[:, None]
    mask = torch.rand(ROWS, COLUMNS, generator=generator) < 0.8
    weights = torch.rand(ROWS, generator=generator) + 0.5
    target = (target * size).masked_fill(~mask, math.nan)
    return Data((y_pred * size).to(device, dtype), target.to(device, dtype), mask.to(device), weights.to(device))


def _check_module(
    build: Callable[..., ReducedLoss | CVaRLoss | TrimmedLoss], data: Data, backend: str
) -> Iterator[Deviation]:
    y_pred, target, mask, weights = data
    module = build(backend=backend).to(y_pred.device)
    yield from deviations(module, y_pred, target, mask, weights, upstream=1024.0)
    if not isinstance(module, AdaptiveRobustLoss):
        module.reduction = "none"
        yield from deviations(module, y_pred, target, mask)


def _check_family(name: str, data: Data, backend: str) -> Iterator[Deviation]:
    function, module = FAMILIES[name]
    yield from _check_module(module, data, backend)
    y_pred, target, mask, weights = data
    if y_pred.dtype == torch.float32:
        # A transposed input, a reduction for each row, one parameter for each row, and every gradient.
        values = torch.linspace(0.1, 0.9, ROWS, device=y_pred.device)[:, None]
        parameters = [values.clone().requires_grad_() for _ in module.family.parameters]
        inputs = y_pred.T.contiguous().T, target.detach().requires_grad_(), *parameters
        yield from deviations(function, *inputs, mask=mask, dim=1, backend=backend, upstream=weights)


def _every_function(r: Tensor, c: Tensor) -> Tensor:
    """A ρ that calls each elementary function of a `CustomLoss`. Its terms all rise with |r|, so none cancel."""
    size = (r / c).abs()
    near, root = size.clamp(max=1), (size + 0.5).sqrt()
    bounded = near.sin() - near.cos() + near.erf() + near.expm1() + size.tanh() + size.sigmoid() - (-size).exp() + 3
    return bounded + size.log1p() + (size + 2).log() + root - root.rsqrt() + torch.where(size < 1, size, size**0.7)


def _check_custom(data: Data, backend: str) -> Iterator[Deviation]:
    c = torch.nn.Parameter(torch.tensor(1.3, dtype=torch.promote_types(data.y_pred.dtype, torch.float32)))
    yield from _check_module(partial(CustomLoss, _every_function, c=c), data, backend)


def _check_samples(data: Data, backend: str) -> Iterator[Deviation]:
    yield from deviations(CauchyLoss(backend=backend), *data, return_samples=True, upstream=1024.0)


def _check_norms(data: Data, backend: str) -> Iterator[Deviation]:
    """Each row is cut into vectors, in each of the ways that the kernels tell apart. The first is an exact hit."""
    for length, axis in ((3, 2), (2, 1), (32, 2)):
        y_pred, target = (x[:, :96].reshape(ROWS, -1, length).clone() for x in (data.y_pred, data.target.nan_to_num()))
        mask = data.mask[:, : 96 // length]
        target[:, 0], target[~mask] = y_pred[:, 0], math.nan
        y_pred, target = (x.movedim(2, axis).contiguous() for x in (y_pred, target))
        loss = NormLoss(CauchyLoss(), axis, backend=backend)
        yield from deviations(loss, y_pred, target, mask, data.weights, upstream=1024.0)


def _check_cvar(data: Data, backend: str) -> Iterator[Deviation]:
    blank = torch.zeros_like(data.y_pred)
    for mask, tail in ((None, "ceil"), (data.mask, "exact")):
        worst = partial(functional.cvar, alpha=0.05, mask=mask, tail=tail, backend=backend)
        yield from deviations(lambda losses, _, worst=worst: worst(losses), data.y_pred, blank)


def _check_trimmed_mean(data: Data, backend: str) -> Iterator[Deviation]:
    blank, trim = torch.zeros_like(data.y_pred), torch.tensor(0.2, device=data.y_pred.device)
    for mask, dim in ((None, None), (data.mask, 0)):
        middle = partial(functional.trimmed_mean, trim=trim, mask=mask, lower=0.1, dim=dim, backend=backend)
        yield from deviations(lambda losses, _, middle=middle: middle(losses.abs()), data.y_pred, blank)


def _check_scale(data: Data, backend: str) -> Iterator[Deviation]:
    for dim in (None, 1):
        yield from deviations(functional.robust_scale, data.y_pred, data.target, data.mask, dim=dim, backend=backend)


def _check_drop_ins(data: Data, backend: str) -> Iterator[Deviation]:
    target = data.target.nan_to_num()
    for module in (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss):
        yield from deviations(module(), data.y_pred, target)
    var = (data.y_pred.square() + target.square()).requires_grad_()
    yield from deviations(nn.GaussianNLLLoss(eps=0.01), data.y_pred, target, var)
    for function in (special.huber, special.pseudo_huber):
        yield from deviations(lambda r, _, f=function: f(1.5, r), data.y_pred, torch.zeros_like(target))


def _check_head(data: Data, backend: str) -> Iterator[Deviation]:
    """With the columns of the data as its rows, a head of 131 by 28 is cut along both axes."""
    y_pred, target, mask = (x.T.repeat(1, 4) for x in data[:3])
    head = LinearLoss(2, 4 * ROWS, AdaptiveRobustLoss(backend=backend), device=y_pred.device, dtype=y_pred.dtype)
    head.load_state_dict({"weight": y_pred[:2].T, "bias": y_pred[2]}, strict=False)
    with chunks.trying(27**2):
        yield from deviations(head, y_pred[:, 2:4], target, mask, data.weights.repeat(4)[None], upstream=1024.0)


CHECKS: dict[str, Callable[[Data, str], Iterator[Deviation]]] = {
    **{name: partial(_check_family, name) for name in FAMILIES},
    "adaptive": partial(_check_module, AdaptiveRobustLoss),
    "adaptive_per_row": partial(_check_module, partial(AdaptiveRobustLoss, 0.5, shape=(ROWS, 1))),
    "custom": _check_custom,
    "return_samples": _check_samples,
    "norms": _check_norms,
    "cvar": _check_cvar,
    "cvar_of_samples": partial(_check_module, partial(CVaRLoss, 0.4, "huber")),
    "cvar_of_elements": partial(_check_module, partial(CVaRLoss, 0.05, "cauchy", over="element")),
    "cvar_within": partial(_check_module, partial(CVaRLoss, 0.1, over="within_sample")),
    "trimmed_mean": _check_trimmed_mean,
    "trimmed_samples": partial(_check_module, partial(TrimmedLoss, 0.3, "huber")),
    "trimmed_within": partial(_check_module, partial(TrimmedLoss, 0.1, "mae", over="within_sample")),
    "robust_scale": _check_scale,
    "linear_head": _check_head,
    "drop_ins": _check_drop_ins,
}


class Check(NamedTuple):
    loss: str
    backend: Backend
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.loss}, {self.backend.label}, {_name(self.dtype)}"


class Row(NamedTuple):
    loss: str
    backend: str
    dtype: str
    passed: bool
    error: float
    tolerance: float
    # The worst element in words, or the exception that the loss raised.
    worst: str


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def checks(pattern: str, backends: list[Backend]) -> list[Check]:
    """The checks of the losses whose names contain `pattern`. The drop-ins have no choice of backend."""
    return [
        Check(loss, backend, dtype)
        for loss in CHECKS
        for backend in backends
        for dtype in FLOATS
        if pattern in loss and (loss != "drop_ins" or backend.name == "auto")
    ]


def run(check: Check) -> Row:
    """A loss that raises has failed its check, and the other checks go on."""
    loss, backend, dtype = check
    row = partial(Row, loss, backend.label, _name(dtype))
    try:
        found = list(CHECKS[loss](_data(dtype, backend.device), backend.name))
    except Exception as error:
        return row(False, sys.float_info.max, 0.0, f"raised {type(error).__name__}: {error}")
    worst = max(found, key=lambda deviation: deviation.error / deviation.tolerance)
    return row(worst.passed, min(worst.error, sys.float_info.max), worst.tolerance, str(worst))


def _table(planned: list[Check], rows: dict[Check, Row]) -> str:
    lines: dict[str, str] = {}
    for check in planned:
        row = rows.get(check)
        cell = "-" if row is None else f"{row.error:.1e}{'' if row.passed else ' FAIL'}"
        label = f"{check.loss:<18}{check.backend.label:<12}"
        lines[label] = lines.get(label, label) + f"{cell:>14}"
    header = f"{'loss':<18}{'backend':<12}" + "".join(f"{_name(dtype):>14}" for dtype in FLOATS)
    return "\n".join([header, *lines.values()])


def main(pattern: str, as_json: bool, jobs: int | None = None) -> int:
    """Print the worst errors of the losses whose names contain `pattern`. Returns the exit status.

    Each check is reported on stderr as it ends, and an interrupt still prints the results so far.
    """
    if not any(pattern in name for name in CHECKS):
        print(f"No loss matches {pattern!r}. Choose from: {', '.join(CHECKS)}", file=sys.stderr)
        return 2
    backends, note = available_backends()
    print(note, file=sys.stderr)
    planned, rows = checks(pattern, backends), {}
    with contextlib.suppress(KeyboardInterrupt):
        for check, row in parallel.as_finished(run, planned, jobs or parallel.default_jobs()):
            rows[check] = row
            outcome = f"{row.error:.1e}" if row.passed else f"FAIL, {row.worst}"
            print(f"[{len(rows)}/{len(planned)}] {check.name}: {outcome}", file=sys.stderr, flush=True)
    failed = [check for check in planned if check in rows and not rows[check].passed]
    unchecked = len(planned) - len(rows)
    passed = not failed and not unchecked
    if as_json:
        results = [rows[check]._asdict() for check in planned if check in rows]
        print(json.dumps({"note": note, "passed": passed, "unchecked": unchecked, "results": results}, indent=1))
    else:
        table = _table(planned, rows)
        print(f"Worst relative error of value and gradients against the float64 reference.\n\n{table}\n")
        for check in failed:
            print(f"{check.name}: {rows[check].worst}")
        cut = f", and {unchecked} did not run" if unchecked else ""
        print(f"{len(rows) - len(failed)} of {len(planned)} checks are within tolerance{cut}. {note}")
    return 0 if passed else 1
