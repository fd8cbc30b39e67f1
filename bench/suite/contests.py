"""A case's inputs and contenders, and the pieces that topics build them from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss import selection
from fusedloss.catalog import FAMILIES

from .cases import Case
from .workloads import Draw, image_shape

Loss = Callable[..., Tensor]

# In place of the defaults at which a formula turns into a cheaper one.
PARAMETERS = {"alpha": 0.5, "quantile": 0.9, "expectile": 0.9}


class NotOurs(Exception):
    """The call would fall back to code that is not what the case is meant to time."""


class Contest(NamedTuple):
    inputs: tuple[Tensor, ...]
    # "ours", and its rivals. Each takes the inputs and returns one tensor. A rival may come in several forms, as
    # "eager/topk" and "eager/sort", of which the fastest counts. "compiled" is the code that torch.compile is given;
    # without that entry it gets the first eager form.
    contenders: dict[str, Loss]
    # What gets a gradient.
    variables: tuple[Tensor, ...]
    # Steps after each backward, if this is a whole training step.
    optimizer: torch.optim.Optimizer | None = None
    # Whether memory traffic is what limits the step, so that a copy of its inputs and results is its floor.
    streams: bool = True


def rival_of(contender: str) -> str:
    """The name of a contender without its form."""
    return contender.partition("/")[0]


def draw_inputs(case: Case, device: torch.device, shape: Sequence[int] = ()) -> tuple[Tensor, Tensor, Draw]:
    """y_pred and target in the case's dtype and layout, and the generator for anything else."""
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


def family_loss(case: Case, family: str, **options: object) -> Loss:
    """Ours, by the case's way in. It takes y_pred and target, and `mask` and `weights` by keyword."""
    function, module = FAMILIES[family]
    options = {**parameters(family), "backend": case.backend, **options}
    return partial(function, **options) if case.way == "function" else module(**options)  # type: ignore[arg-type]


def require_selection(device: torch.device) -> None:
    """Refuse a case that ranks on a GPU if the CUDA selection is not built."""
    if device.type == "cuda" and (problem := selection.library_problem()):
        raise NotOurs(f"ours would be a sort in torch, because {problem}")


def compiled(loss: Loss) -> Loss:
    return torch.compile(loss, fullgraph=True, dynamic=False)
