"""Showing which path each call took: in `explain` and in torch's profiler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch

from . import probes
from .types import Shape


class Call(NamedTuple):
    loss: str
    # Of the loss before it is reduced. For DTensors it is that of this rank's shard.
    shape: Shape
    # That of `y_pred`, or of the only input.
    dtype: torch.dtype
    # "triton", "cpu" or "reference".
    engine: str
    # Why it is the reference, or else "".
    reason: str


class Calls(list[Call]):
    """A list that prints as a table."""

    def __str__(self) -> str:
        rows = [Call._fields]
        rows += [(x.loss, str(list(x.shape)), str(x.dtype).removeprefix("torch."), x.engine, x.reason) for x in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


# The open blocks. They serve all threads, since DataParallel and autograd run a step's parts on their own.
_blocks: dict[int, Calls] = {}
_is_inside_a_call = ContextVar("is_inside_a_call", default=False)


@contextmanager
def explain() -> Iterator[Calls]:
    """Collect one entry for each eager forward call in the block, with the engine that ran it.

    >>> from fusedloss.functional import huber_loss
    >>> with explain() as calls:
    ...     _ = huber_loss(torch.zeros(8, 3), torch.ones(8, 3))
    ...     _ = huber_loss(torch.zeros(2), torch.ones(2), backend="torch")
    >>> print(calls)
    loss   shape   dtype    engine     reason
    huber  [8, 3]  float32  cpu
    huber  [2]     float32  reference  backend='torch' asks for it
    """
    calls = Calls()
    _blocks[id(calls)] = calls
    try:
        yield calls
    finally:
        del _blocks[id(calls)]


def is_due() -> bool:
    """Whether anyone is looking, and the call at hand is not part of one that is being shown already."""
    return (bool(_blocks) or probes.is_profiling()) and not _is_inside_a_call.get()


def event(name: str) -> torch.profiler.record_function | nullcontext[None]:
    """A named range in the profiler's trace."""
    return torch.profiler.record_function(f"fusedloss::{name}") if probes.is_profiling() else nullcontext()


@contextmanager
def unlisted(name: str) -> Iterator[None]:
    """Show a call in the profiler alone, and hide those that it makes on its way."""
    token = _is_inside_a_call.set(True)
    try:
        with event(name):
            yield
    finally:
        _is_inside_a_call.reset(token)


def note(call: Call) -> None:
    for calls in list(_blocks.values()):
        calls.append(call)


def showing(call: Call) -> AbstractContextManager[None]:
    note(call)
    return unlisted(call.loss)
