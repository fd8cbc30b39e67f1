"""`python -m fusedloss verify`: every loss, dtype and available backend against the float64 reference."""

import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import functional, nn, special
from .catalog import FAMILIES
from .engine.checks import FLOATS
from .losses import AdaptiveRobustLoss, CVaRLoss
from .testing import Deviation, deviations

ROWS, COLUMNS = 7, 131


class Backend(NamedTuple):
    label: str
    name: str
    device: str


def _available_backends() -> tuple[list[Backend], str]:
    cpu = [Backend("reference", "torch", "cpu"), Backend("cpu", "auto", "cpu")]
    if torch.cuda.is_available():
        return [*cpu, Backend("cuda", "auto", "cuda")], f"The kernels run on {torch.cuda.get_device_name()}."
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


def _check_module(build: Callable[..., Any], data: Data, backend: str) -> Iterator[Deviation]:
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


def _check_cvar(data: Data, backend: str) -> Iterator[Deviation]:
    blank = torch.zeros_like(data.y_pred)
    for mask, tail in ((None, "ceil"), (data.mask, "exact")):
        worst = partial(functional.cvar, alpha=0.05, mask=mask, tail=tail, backend=backend)
        yield from deviations(lambda losses, _, worst=worst: worst(losses), data.y_pred, blank)


def _check_drop_ins(data: Data, backend: str) -> Iterator[Deviation]:
    if backend == "auto":
        target = data.target.nan_to_num()
        for module in (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss):
            yield from deviations(module(), data.y_pred, target)
        for function in (special.huber, special.pseudo_huber):
            yield from deviations(lambda r, _, f=function: f(1.5, r), data.y_pred, torch.zeros_like(target))


CHECKS: dict[str, Callable[[Data, str], Iterator[Deviation]]] = {
    **{name: partial(_check_family, name) for name in FAMILIES},
    "adaptive": partial(_check_module, AdaptiveRobustLoss),
    "adaptive_per_row": partial(_check_module, partial(AdaptiveRobustLoss, 0.5, shape=(ROWS, 1))),
    "cvar": _check_cvar,
    "cvar_of_samples": partial(_check_module, partial(CVaRLoss, 0.4, "huber")),
    "cvar_of_elements": partial(_check_module, partial(CVaRLoss, 0.05, "cauchy", over="element")),
    "drop_ins": _check_drop_ins,
}


def _table(rows: list[dict[str, Any]]) -> str:
    cells: dict[tuple[str, str], str] = {}
    for row in rows:
        cell = f"{row['error']:.1e}{'' if row['passed'] else ' FAIL'}"
        cells[row["loss"], row["backend"]] = cells.get((row["loss"], row["backend"]), "") + f"{cell:>14}"
    header = f"{'loss':<18}{'backend':<12}" + "".join(f"{_name(dtype):>14}" for dtype in FLOATS)
    return "\n".join([header, *(f"{loss:<18}{backend:<12}{line}" for (loss, backend), line in cells.items())])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def main(pattern: str, as_json: bool) -> int:
    """Print the worst errors of the losses whose names contain `pattern`. Returns the exit status."""
    names = [name for name in CHECKS if pattern in name]
    if not names:
        print(f"No loss matches {pattern!r}. Choose from: {', '.join(CHECKS)}", file=sys.stderr)
        return 2
    backends, note = _available_backends()
    print(note, file=sys.stderr)
    rows = []
    for done, name in enumerate(names):
        print(f"[{done + 1}/{len(names)}] {name}", file=sys.stderr, flush=True)
        for backend in backends:
            for dtype in FLOATS:
                found = list(CHECKS[name](_data(dtype, backend.device), backend.name))
                if found:
                    worst = max(found, key=lambda deviation: deviation.error / deviation.tolerance)
                    rows.append(
                        {"loss": name, "backend": backend.label, "dtype": _name(dtype), "passed": worst.passed}
                        | {"error": min(worst.error, sys.float_info.max), "tolerance": worst.tolerance}
                        | {"worst": str(worst)}
                    )
    failed = [row for row in rows if not row["passed"]]
    if as_json:
        print(json.dumps({"note": note, "passed": not failed, "results": rows}, indent=1))
    else:
        print(f"Worst relative error of value and gradients against the float64 reference.\n\n{_table(rows)}\n")
        for row in failed:
            print(f"{row['loss']}, {row['backend']}, {row['dtype']}: {row['worst']}")
        print(f"{len(rows) - len(failed)} of {len(rows)} checks are within tolerance. {note}")
    return 1 if failed else 0
