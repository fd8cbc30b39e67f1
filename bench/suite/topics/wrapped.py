"""Huber where large batches are trained: on a tensor subclass, on a DTensor, and with `group=`.

The rival "plain" is our own loss on plain tensors with no group, which shows what the wrapping costs.
"""

import atexit
import os
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import targets
from ..cases import Case, Scale
from ..contests import Contest, Loss, draw_inputs, family_loss
from ..topic import Topic

RIVALS = {"subclass": "torch", "dtensor": "eager", "group": "eager"}


class Tagged(Tensor):
    """Like MONAI's MetaTensor, it has a `__torch_function__` and nothing below it."""


def leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join_world(device: torch.device) -> None:
    """A world of this process alone. It has every collective's host cost, and none of a network's."""
    if not dist.is_initialized():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        dist.init_process_group(
            dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
        )
        atexit.register(leave_world)


def _subclass(case: Case, device: torch.device) -> Contest:
    y_pred, target, _ = draw_inputs(case, device)

    def on_subclass(loss: Loss) -> Loss:
        return lambda y_pred, target: loss(y_pred.as_subclass(Tagged), target.as_subclass(Tagged)).as_subclass(Tensor)

    contenders = {
        "ours": on_subclass(family_loss(case, "huber")),
        "torch": on_subclass(F.huber_loss),
        "plain": family_loss(case, "huber"),
    }
    return Contest((y_pred, target), contenders, (y_pred,))


def _dtensor(case: Case, device: torch.device) -> Contest:
    # This import takes about a second, which the other cases are spared.
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    _join_world(device)
    y_pred, target, _ = draw_inputs(case, device)
    mesh = init_device_mesh(device.type, (1,))

    def on_shards(loss: Loss) -> Loss:
        def whole(*inputs: Tensor) -> Tensor:
            return cast(DTensor, loss(*(DTensor.from_local(x, mesh, [Shard(0)]) for x in inputs))).full_tensor()

        return whole

    def by_hand(y_pred: DTensor, target: DTensor) -> Tensor:
        total = F.huber_loss(y_pred.to_local(), target.to_local(), reduction="sum")
        return DTensor.from_local(total / y_pred.numel(), mesh, [Partial()])

    contenders = {
        "ours": on_shards(family_loss(case, "huber")),
        "eager/on the local shard": on_shards(by_hand),
        "plain": family_loss(case, "huber"),
    }
    return Contest((y_pred, target), contenders, (y_pred,))


def _group(case: Case, device: torch.device) -> Contest:
    """A masked mean, whose denominator is the count over all ranks."""
    _join_world(device)
    y_pred, target, draw = draw_inputs(case, device)

    def eager(y_pred: Tensor, target: Tensor, mask: Tensor) -> Tensor:
        kept = mask.to(y_pred.dtype)
        total, count = F.huber_loss(y_pred, target, reduction="none").dot(kept), kept.sum()
        dist.all_reduce(count)
        return total * dist.get_world_size() / count

    contenders = {
        "ours": family_loss(case, "huber", group=dist.group.WORLD),
        "eager": eager,
        "plain": family_loss(case, "huber"),
    }
    return Contest((y_pred, target, draw.uniform(*target.shape) > 0.2), contenders, (y_pred,))


def _cases(scale: Scale) -> list[Case]:
    return [Case(loss, scale.headline, rivals=(rival, "plain")) for loss, rival in RIVALS.items()]


TOPIC = Topic(
    contests={"subclass": _subclass, "dtensor": _dtensor, "group": _group},
    cases=_cases,
    full=lambda scale: (case._replace(elements=size) for case in _cases(scale) for size in scale.smaller),
    # They launch the kernels of plain tensors.
    launched=lambda elements: (),
    targets=lambda scale: [targets.memory("Peak memory on a subclass, on a DTensor and with `group=`", RIVALS, scale)],
)
