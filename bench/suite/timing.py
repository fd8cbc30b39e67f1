"""Time several steps against each other, and weigh their memory."""

import contextlib
import math
import statistics
import timeit
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

Key = TypeVar("Key")
Step = Callable[[], object]
# Runs each batch once, in order, and returns their durations in seconds.
Clock = Callable[[list[Step]], list[float]]

# Long enough that starting and draining a GPU's queue is under 1% of a batch.
BATCH_SECONDS = 0.01
# A race that would take longer than this has fewer rounds, down to the least.
RACE_SECONDS, LEAST_ROUNDS = 1.0, 5
# Steps in one CUDA graph: enough to outlast its launch, and a whole number of every cycle of upstream gradients.
GRAPH_STEPS = 6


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


def fastest(steps: Mapping[Key, Step], device: torch.device, batch_seconds: float = BATCH_SECONDS) -> Key:
    """Which of these warm steps has the best time, of as many tries as fit in a few batches."""

    def best(key: Key) -> float:
        times: list[float] = []
        while sum(times) < 5 * batch_seconds:
            times += plain_clock([partial(_batch, steps[key], 1, device)])
        return min(times)

    return min(steps, key=best) if len(steps) > 1 else next(iter(steps))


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
    rounds = min(rounds, max(LEAST_ROUNDS, int(RACE_SECONDS / sum(once))))
    durations = clock(batches * rounds)
    return {
        key: Timing(*statistics.quantiles([d / repeats[i] for d in durations[i :: len(steps)]], method="inclusive"))
        for i, key in enumerate(steps)
    }


@contextlib.contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Leave the default stream, which cannot be captured. Autograd ties each leaf to the stream that first used it."""
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        yield


def capture(step: Step, device: torch.device) -> Step:
    """GRAPH_STEPS of a warm step as one CUDA graph, inside `own_stream`. A rehearsal on the CPU gets a plain loop.

    The graph does not keep the step's tensors alive. It raises RuntimeError if the step cannot be captured.
    """

    def steps() -> None:
        for _ in range(GRAPH_STEPS):
            step()

    if device.type != "cuda":
        return steps
    # A wait for the device would break the capture, and a broken capture leaves torch's allocator unfit to go on.
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(device)):
        steps()
    # The first replay also uploads the graph.
    graph.replay()
    return graph.replay


def race_graphs(
    graphs: Mapping[Key, Step], device: torch.device, rounds: int, batch_seconds: float
) -> dict[Key, Timing]:
    """The time of one step in each of these captures. No Python runs in a replay, so this is the device's time."""
    timings = race(graphs, device, rounds, plain_clock, batch_seconds)
    return {key: Timing(*(seconds / GRAPH_STEPS for seconds in timing)) for key, timing in timings.items()}


class Weight(NamedTuple):
    """Bytes from torch's allocator, beyond those that were allocated before."""

    # The most at any one time.
    peak: int
    # What is still allocated at the end, while the step's result is alive.
    held: int


def weigh(step: Callable[[], Key], device: torch.device) -> tuple[Key, Weight]:
    """The step's result, and the memory that it took."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        result = step()
        after = torch.cuda.memory_stats(device)
        return result, Weight(after["requested_bytes.all.peak"] - before, after["requested_bytes.all.current"] - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = step()
    events = trace.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return result, Weight(peak, held)
