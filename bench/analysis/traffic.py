"""Bytes that the kernels load and store, counted in Triton's interpreter. It needs TRITON_INTERPRET=1."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

import fusedloss
from fusedloss import dispatch

from ..suite.workloads import WORKLOADS


class Traffic(NamedTuple):
    # Each address once for each launch that reads it and once for each that writes it. That is what reaches memory
    # if a broadcast operand stays in the cache during a launch.
    moved: int
    # Every access.
    requested: int
    launches: int


def count(step: Callable[[], object]) -> Traffic:
    load, store, run = (
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
        GridExecutor.__call__,
    )
    touched: dict[tuple[int, str, int], list[np.ndarray]] = {}
    launches = 0

    def note(kind: str, pointers: TensorHandle, mask: TensorHandle) -> None:
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        touched.setdefault((launches, kind, width), []).append(addresses)

    def counted_load(builder: InterpreterBuilder, pointers: TensorHandle, mask: TensorHandle, *rest: object) -> object:
        note("load", pointers, mask)
        return load(builder, pointers, mask, *rest)

    def counted_store(
        builder: InterpreterBuilder, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: object
    ) -> object:
        note("store", pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    def counted_run(executor: GridExecutor, *args: object, **kwargs: object) -> object:
        nonlocal launches
        launches += 1
        return run(executor, *args, **kwargs)

    with (
        mock.patch.multiple(InterpreterBuilder, create_masked_load=counted_load, create_masked_store=counted_store),
        mock.patch.object(GridExecutor, "__call__", counted_run),
    ):
        step()
    accesses = [(width, np.concatenate(parts)) for (_, _, width), parts in touched.items()]
    moved = sum(width * len(np.unique(addresses)) for width, addresses in accesses)
    return Traffic(moved, sum(width * len(addresses) for width, addresses in accesses), launches)


def of_step(loss: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> tuple[Traffic, int]:
    """The traffic of forward and backward with an upstream gradient of 1, and its floor.

    The floor reads each input once and writes the gradient once. A result with several entries has no single upstream
    value to predict, so its floor reads the inputs twice.
    """

    def step() -> Tensor:
        value = loss(*inputs)
        torch.autograd.grad(value, inputs[0], torch.ones_like(value))
        return value

    with mock.patch.object(dispatch, "_shared_hints", {}):
        value = step()
        found = count(step)
    floor = sum(x.nbytes for x in inputs) * (2 if value.dim() else 1) + inputs[0].nbytes + 2 * value.nbytes
    return found, floor


def of_workload(name: str, elements: int) -> tuple[Traffic, int]:
    workload = WORKLOADS[name](elements, torch.device("cpu"))
    return of_step(lambda *inputs: workload.ours(*inputs, backend="triton"), workload.inputs)


def report(elements: int = 2**17) -> str:
    y_pred, target = torch.randn(elements, requires_grad=True), torch.randn(elements)
    rows = {"dense float32 mean": of_step(fusedloss.WeightedHuberLoss(backend="triton"), (y_pred, target))}
    rows |= {name: of_workload(name, elements) for name in WORKLOADS}
    lines = [
        f"Bytes of one forward and backward at about {elements:,} elements, counted in Triton's interpreter.",
        "",
        "| Workload | Floor | Moved | Above the floor | Requested, with cached rereads | Launches |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, (traffic, floor) in rows.items():
        lines.append(
            f"| {name} | {floor:,} | {traffic.moved:,} | {traffic.moved / floor - 1:.1%} | {traffic.requested:,} "
            f"| {traffic.launches} |"
        )
    return "\n".join(lines) + "\n"
