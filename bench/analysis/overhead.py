"""The Python time of a forward and backward on the kernel path, with its launches stubbed out."""

from functools import partial

import torch

import fusedloss

from .. import machine
from ..suite.contests import Contest, Loss
from ..suite.measure import WARM_STEPS, make_step
from ..suite.tables import duration, table
from ..suite.timing import Step, race
from . import offline

TARGET_SECONDS = 40e-6
# Enough for several programs, and so for the launch that adds up their sums.
ELEMENTS = 2**14


def _step(loss: Loss, elements: int, upstream: str) -> Step:
    y_pred = torch.ones(elements, requires_grad=True)
    step = make_step(loss, Contest((y_pred, torch.zeros(elements)), {}, (y_pred,)), upstream, torch.ones(()))
    for _ in range(WARM_STEPS):
        step()
    return step


def report() -> str:
    losses: dict[str, tuple[Loss, int]] = {
        "`WeightedHuberLoss`": (fusedloss.WeightedHuberLoss(backend="triton"), ELEMENTS),
        "`functional.huber_loss`": (partial(fusedloss.functional.huber_loss, backend="triton"), ELEMENTS),
        "torch's `mse_loss`, really run on 4 elements": (torch.nn.functional.mse_loss, 4),
    }
    with offline.launches_replaced(lambda *arguments: None):
        steps = {
            (name, upstream): _step(loss, elements, upstream)
            for name, (loss, elements) in losses.items()
            for upstream in ("forward", "one")
        }
        timings = race(steps, torch.device("cpu"), rounds=51)
    rows = [[name, *(duration(timings[name, upstream].median) for upstream in ("forward", "one"))] for name in losses]
    return (
        f"{'. '.join(machine.describe('cpu').values())}.\n\n"
        "Host time on CPU tensors, with every kernel launch replaced by an empty function. It includes autograd's own "
        f"time and excludes Triton's. The target for forward plus backward is {duration(TARGET_SECONDS)}.\n\n"
        f"{table(['Call', 'Forward under `no_grad`', 'Forward plus backward'], rows)}\n"
    )
