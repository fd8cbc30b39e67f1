"""Measure one contest: check that its contenders agree, then time them beside a copy."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss import dispatch
from fusedloss.kernels import tuning

from .cases import UPSTREAMS, Case
from .contests import Contest, Loss, rival_of
from .timing import Clock, Step, Timing, capture, fastest, race, race_graphs, weigh

# A loss scale, which keeps float16 gradients of a long mean out of the subnormals.
CHECKED_UPSTREAM = 2.0**15
# Wide enough for textbook code, which rounds every intermediate to the inputs' dtype. By bytes per element.
TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-9}
# Ours predicts its upstream gradient, and settles on a new one within this many steps.
WARM_STEPS = 3
# The contenders that are fusedloss, and so predict.
OUR_OWN = {"ours", "plain", "kernels"}


class Disagreement(Exception):
    """Two contenders compute different things, so their times cannot be compared."""


class Result(NamedTuple):
    case: Case
    shape: tuple[int, ...]
    # By contender. "copy" moves `floor_bytes`, half of them read and half written.
    timings: dict[str, Timing]
    # Beyond the inputs, the result and the gradients.
    peak_bytes: dict[str, int]
    floor_bytes: int | None
    # What waits between forward and backward: saved tensors, and gradients that forward has written early.
    held_bytes: Mapping[str, int] = {}
    # The fastest form of each rival that has several.
    forms: Mapping[str, str] = {}
    # The timings again, by replay of a CUDA graph.
    replays: Mapping[str, Timing] = {}
    # Why a GPU's result has no replays.
    replay_fault: str = ""
    # A checksum of the tuned table that ours ran under. 0 stands for the defaults.
    table: int = 0

    def speedup(self, rival: str) -> float:
        """Over "copy", this is the share of copy bandwidth."""
        return self.timings[rival].median / self.timings["ours"].median

    def replayed(self) -> "Result":
        """The same with the host's time taken out. A rival keeps its wall time if that is the shorter."""
        best = {name: min(replay, self.timings[name], key=lambda t: t.median) for name, replay in self.replays.items()}
        return self._replace(timings=best | {"ours": self.replays["ours"]})


def table_checksum(device: torch.device) -> int:
    table = tuning.tuned_for(device)
    return zlib.crc32(repr(table).encode()) if table else 0


def outputs(loss: Loss, contest: Contest, backward: bool = True) -> tuple[Tensor, ...]:
    """The value, then the gradients."""
    with torch.set_grad_enabled(backward):
        value = loss(*contest.inputs)
    if not backward:
        return (value,)
    return value.detach(), *torch.autograd.grad(value, contest.variables, torch.full_like(value, CHECKED_UPSTREAM))


def require_equal(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Compare in the 1-norm, in which the few ties that `topk` breaks differently count for little."""
    for index, (a, b) in enumerate(zip(found, expected, strict=True)):
        what = f"gradient {index}" if index else "value"
        if a.shape != b.shape:
            raise Disagreement(f"{name}: {what} has shape {list(a.shape)}, expected {list(b.shape)}")
        wide = torch.promote_types(b.dtype, torch.float32)
        error = ((a.to(wide) - b).abs_().sum() / b.abs().sum(dtype=wide)).item()
        if not error <= tolerance:
            raise Disagreement(f"{name}: {what} is off by {error:.2g}, more than {tolerance:g}")


def make_step(loss: Loss, contest: Contest, upstream: str, value: Tensor) -> Step:
    """Forward and backward, or forward alone. `value` is an example of the loss's result."""
    inputs, variables, optimizer = contest.inputs, contest.variables, contest.optimizer
    if upstream == "forward":
        return torch.no_grad()(lambda: loss(*inputs))
    upstreams = itertools.cycle([torch.full_like(value, number) for number in UPSTREAMS[upstream]])
    if optimizer is None:
        return lambda: torch.autograd.grad(loss(*inputs), variables, next(upstreams))

    def train() -> None:
        loss(*inputs).backward(next(upstreams))
        optimizer.step()
        optimizer.zero_grad()

    return train


def _floor_bytes(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> int:
    """Each input read once and each result written once. The backward of a tensor of losses must read again."""
    read, written = (sum(tensor.nbytes for tensor in tensors) for tensors in (inputs, results))
    value, *gradients = results
    return read + written + (read + value.nbytes if gradients and value.dim() else 0)


def _held_bytes(loss: Loss, contest: Contest, case: Case) -> int:
    value, weight = weigh(lambda: loss(*contest.inputs), contest.inputs[0].device)
    # A forward that no backward follows would teach ours to stop writing gradients early.
    torch.autograd.grad(value, contest.variables, torch.full_like(value, UPSTREAMS[case.upstream][0]))
    return max(0, weight.held - value.nbytes)


def measure(case: Case, contest: Contest, rounds: int, clock: Clock, batch_seconds: float, replay: bool) -> Result:
    first, backward = contest.inputs[0], case.upstream != "forward"
    device = first.device
    # An earlier case may have taught the functions to stop predicting.
    dispatch.forget()
    ours = outputs(contest.contenders["ours"], contest, backward)
    steps = {}
    for name, loss in contest.contenders.items():
        found = ours if name == "ours" else outputs(loss, contest, backward)
        if name != "ours":
            require_equal(name, found, ours, TOLERANCES[first.element_size()])
        steps[name] = make_step(loss, contest, case.upstream, found[0])
    kept = sum(tensor.nbytes for tensor in ours)
    floor = _floor_bytes(contest.inputs, ours) if contest.streams else None
    del ours, found

    entrants = {
        rival: fastest({name: step for name, step in steps.items() if rival_of(name) == rival}, device, batch_seconds)
        for rival in dict.fromkeys(map(rival_of, steps))
    }
    steps = {rival: steps[name] for rival, name in entrants.items()}
    for _ in range(WARM_STEPS):
        for name in steps.keys() & OUR_OWN:
            steps[name]()
    held = {rival: _held_bytes(contest.contenders[name], contest, case) for rival, name in entrants.items() if backward}
    # SciPy does not allocate through torch.
    peaks = {name: max(0, weigh(step, device)[1].peak - kept) for name, step in steps.items() if name != "scipy"}
    if floor is not None:
        source = torch.arange(floor // 8, dtype=torch.float32, device=device)
        destination = source.clone()
        steps["copy"] = lambda: destination.copy_(source)
    timings = race(steps, device, rounds, clock, batch_seconds)
    forms = {rival: name.partition("/")[2] for rival, name in entrants.items() if name != rival}
    result = Result(case, tuple(first.shape), timings, peaks, floor, held, forms, table=table_checksum(device))
    if not replay:
        return result
    graphs = {}
    for name, step in steps.items():
        try:
            graphs[name] = capture(step, device)
        except RuntimeError as error:
            return result._replace(replay_fault=f"{name}: {error}".splitlines()[0])
    return result._replace(replays=race_graphs(graphs, device, rounds, batch_seconds))
