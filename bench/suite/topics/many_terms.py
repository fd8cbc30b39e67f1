"""Steps with many loss terms alive at once, each of which could hold an early gradient until backward."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import fusedloss

from ..cases import Case, Scale, cross
from ..contests import Contest, Loss
from ..measure import Result
from ..targets import Target
from ..topic import Topic
from ..workloads import Draw

LOSSES = ("twelve_layers", "eight_logged")
ROWS, WIDTH = 4096, 256


def _contenders(step: Callable[[nn.Module], Loss]) -> dict[str, Loss]:
    return {"ours": step(fusedloss.nn.MSELoss()), "torch": step(nn.MSELoss())}


def _twelve_layers(case: Case, device: torch.device) -> Contest:
    """Deep supervision: an MSE on the output of each of twelve linear layers."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, device=device) for _ in range(12))
    draw, rows = Draw(device), case.elements // WIDTH

    def step(criterion: nn.Module) -> Loss:
        def loss(hidden: Tensor, target: Tensor) -> Tensor:
            total = hidden.new_zeros(())
            for layer in layers:
                hidden = layer(hidden)
                total = total + criterion(hidden, target)
            return total

        return loss

    inputs = (draw.normal(rows, WIDTH), draw.normal(rows, WIDTH))
    return Contest(inputs, _contenders(step), tuple(layers.parameters()), streams=False)


def _eight_logged(case: Case, device: torch.device) -> Contest:
    """One MSE that is trained on, and eight more that are neither detached nor differentiated."""
    draw, shape = Draw(device), (case.elements // WIDTH, WIDTH)

    def step(criterion: nn.Module) -> Loss:
        def loss(y_pred: Tensor, target: Tensor, *others: Tensor) -> Tensor:
            value = criterion(y_pred, target)
            # On the result, they live for as long as the step does.
            value.logged = [criterion(y_pred, other) for other in others]
            return value

        return loss

    inputs = (draw.normal(*shape).requires_grad_(), *(draw.normal(*shape) for _ in range(9)))
    return Contest(inputs, _contenders(step), inputs[:1], streams=False)


def _cases(scale: Scale) -> Iterator[Case]:
    size = min(ROWS * WIDTH, scale.headline)
    # At the first size a CPU call goes to torch's own operator. The second is there to hold early gradients.
    yield from cross(LOSSES, [size, 4 * size] if scale.kind == "cpu" else [size], ("torch",))


def _targets(scale: Scale) -> Iterator[Target]:
    def find(result: Result) -> tuple[float, str]:
        ours, theirs = (result.peak_bytes[name] / (4 * result.case.elements) for name in ("ours", "torch"))
        return ours / (theirs + 2), f"{ours:.2f} predictions, where torch has {theirs:.2f}"

    yield Target("Peak memory of many terms", "torch's + 2 predictions", lambda c: c.loss in LOSSES, find, timed=False)


TOPIC = Topic(
    contests={"twelve_layers": _twelve_layers, "eight_logged": _eight_logged},
    cases=_cases,
    # They launch the kernels of a single term.
    launched=lambda elements: (),
    targets=_targets,
)
