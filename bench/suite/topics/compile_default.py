"""Which backend should be the default under torch.compile? Only a GPU can tell.

`backend="auto"` traces the formulas, which then fuse with a bias or an activation before them. `backend="triton"` calls
the kernels, which save a pass over the inputs but fuse with nothing. So both are timed behind several last layers.
"""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from .. import tuned
from ..cases import Case, Scale, cross
from ..contests import Contest, Loss, family_loss
from ..measure import Result
from ..tables import duration, table
from ..topic import Topic
from ..workloads import Draw, image_shape

# What comes before the loss in each case. The first has no say in the default, since no model ends in nothing.
LAYERS = {
    "after_nothing": "nothing",
    "after_linear": "a linear layer with no bias",
    "after_convolution": "a 3×3 convolution with a bias",
    "after_activation": "GELU",
}
DECIDING = list(LAYERS)[1:]


def _contest(case: Case, device: torch.device) -> Contest:
    torch.manual_seed(0)
    draw, images, rows = Draw(device), image_shape(case.elements, 4, 16), max(1, case.elements // 4096)
    layer, before, after = {
        "after_nothing": (nn.Identity(), images, images),
        "after_linear": (nn.Linear(64, 4096, bias=False), (rows, 64), (rows, 4096)),
        "after_convolution": (nn.Conv2d(16, 16, 3, padding=1), images, images),
        "after_activation": (nn.GELU(), images, images),
    }[case.loss]
    hidden = draw.normal(*before).requires_grad_()
    layer.to(device)

    def step(loss: Loss, hidden: Tensor, target: Tensor) -> Tensor:
        return loss(layer(hidden), target)

    losses = {
        "ours": family_loss(case, "pseudo_huber"),
        "kernels": family_loss(case, "pseudo_huber", backend="triton"),
        **tuned.forms("pseudo_huber", 1.0),
    }
    contenders: dict[str, Loss] = {name: partial(step, loss) for name, loss in losses.items()}
    variables = (hidden, *layer.parameters())
    return Contest((hidden, draw.normal(*after)), contenders, variables, streams=len(variables) == 1)


def _cases(scale: Scale) -> Iterator[Case]:
    if scale.kind == "gpu":
        yield from cross(LAYERS, [scale.headline], ("kernels", "compiled"), way=["compiled"])


def _faster(result: Result) -> str:
    """A backend is the faster only if the middle halves of the two's rounds do not overlap."""
    auto, triton = result.timings["ours"], result.timings["kernels"]
    return '`"triton"`' if triton.high < auto.low else '`"auto"`' if auto.high < triton.low else "neither"


def _verdict(results: list[Result]) -> str:
    deciding = [result for result in results if result.case.loss in DECIDING]
    if len(deciding) < len(DECIDING):
        return f"Undecided: {len(deciding)} of the {len(DECIDING)} layers are measured."
    ratio = statistics.geometric_mean(result.speedup("kernels") for result in deciding)
    measured = f'Over these layers `"triton"` takes {ratio:.2f} times as long as `"auto"`, as a geometric mean.'
    if ratio < 1 and '`"triton"`' in map(_faster, deciding):
        return f"{measured} **That favours the kernels as the default.**"
    return f"{measured} **That favours tracing, which is the default.**"


def _findings(results: list[Result]) -> str:
    header = ["Pseudo-Huber after", '`"auto"`', '`"triton"`', "The textbook form", "Faster backend"]
    rows = (
        [
            LAYERS[r.case.loss],
            *(duration(r.timings[name].median) for name in ("ours", "kernels", "compiled")),
            _faster(r),
        ]
        for r in results
    )
    return f"## The default under torch.compile\n\n{table(header, rows)}\n\n{_verdict(results)}"


TOPIC = Topic(
    contests=dict.fromkeys(LAYERS, _contest),
    cases=_cases,
    # They launch the kernels of an eager call.
    launched=lambda elements: (),
    findings=_findings,
)
