"""Time several steps against each other, and weigh their memory."""

import math
import statistics
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Key = TypeVar("Key")
Step = Callable[[], Any]
# Runs each batch once, in order, and returns their durations in seconds.
Clock = Callable[[list[Step]], list[float]]

# Long enough that starting and draining a GPU's queue is under 1% of a batch.
BATCH_SECONDS = 0.01


class Timing(NamedTuple):
    """The quartiles over the rounds, in seconds for each step."""

    low: float
    median: float
    high: float


def plain_clock(batches: list[Step]) -> list[float]:
    return [timeit.timeit(batch, number=1) for batch in batches]


def _batch(step: Step, repeats: int, device: torch.device) -> None:
    for _ in range(repeats):
        step()
    torch.get_device_module(device).synchronize()


def race(
    steps: Mapping[Key, Step],
    device: torch.device,
    rounds: int,
    clock: Clock = plain_clock,
    batch_seconds: float = BATCH_SECONDS,
) -> dict[Key, Timing]:
    """Wall time of steps that are already warm. Each round runs a batch of every step, so drift hits all alike.

    A batch starts on an idle device and ends when the device is idle again, so a step costs its host time or its device
    time, whichever is longer.
    """
    torch.get_device_module(device).synchronize()
    once = plain_clock([partial(_batch, step, 1, device) for step in steps.values()])
    repeats = [math.ceil(batch_seconds / seconds) for seconds in once]
    batches: list[Step] = [partial(_batch, step, n, device) for step, n in zip(steps.values(), repeats, strict=True)]
    durations = clock(batches * rounds)
    return {
        key: Timing(*statistics.quantiles([d / repeats[i] for d in durations[i :: len(steps)]], method="inclusive"))
        for i, key in enumerate(steps)
    }


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that `step` holds at once from torch's allocator, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        step()
        return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
