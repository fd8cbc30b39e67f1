"""Run a user's ρ and autograd's backward of it on a few numbers, and keep what they did as a program."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...core.types import Shape
from .graph import Graph, Program
from .recorder import Recorder
from .simplify import shorten
from .spellings import Refusal, Respelling, StandIns

# The residual, and then the parameters, by position.
Rho = Callable[..., object]
# Anomaly mode, and the flags that a dispatch mode sets, belong to the whole process.
_TRACING = threading.Lock()


def input_names(parameters: int) -> list[str]:
    return ["r", *(f"p{i}" for i in range(parameters))]


def programs(rho: Rho, parameters: int) -> tuple[Program, Program]:
    """The programs for float32 and for float64. They differ in their constants, such as `torch.finfo(r.dtype).eps`."""
    # A new thread has none of the caller's modes: no_grad, inference_mode, autocast, a default device or a tracer.
    with _TRACING, ThreadPoolExecutor(1) as thread, torch.autograd.set_detect_anomaly(False):
        cases = (torch.float32, (2, 3)), (torch.float64, (2, 3)), (torch.float64, (5, 7, 4))
        single, double, again = thread.map(lambda case: _program(rho, parameters, *case), cases)
    if again != double:
        raise Refusal("rho must be elementwise, but what it computes depends on the residual's shape, or on chance")
    return single, double


def _program(rho: Rho, parameters: int, dtype: torch.dtype, shape: Shape) -> Program:
    # The parameters have the residual's shape, so that backward sums nothing.
    inputs = [torch.full(shape, 0.5, dtype=dtype, requires_grad=True) for _ in range(1 + parameters)]
    graph = Graph(input_names(parameters), dtype == torch.float64)
    # TorchScript would rewrite a scripted function between one run and the next.
    with Recorder(graph, inputs) as recorder, torch.jit.optimized_execution(False):
        value = _value(rho, inputs, recorder)
        rho_node = graph.as_number(recorder.node(value))
        slopes = [recorder.node(x) for x in _slopes(value, inputs)]
    return graph.program([rho_node, *(shorten(graph, rho_node, slope) for slope in slopes)])


def _call(rho: Rho, inputs: Sequence[Tensor], recorder: Recorder) -> object:
    """It gets copies, since it may write to them."""
    try:
        with Respelling(recorder):
            return rho(*(x.clone() for x in inputs))
    except TypeError:
        # It may have put a parameter where torch wants a number.
        mode = StandIns(recorder)
    arguments = [inputs[0].clone(), *(mode.stand_in(x.clone()) for x in inputs[1:])]
    with mode:
        return mode.real(rho(*arguments))


def _value(rho: Rho, inputs: Sequence[Tensor], recorder: Recorder) -> Tensor:
    try:
        value = _call(rho, inputs, recorder)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"rho must be an elementwise torch function, but with tensors of shape {list(inputs[0].shape)} for the "
            f"residual and each parameter it raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(value, Tensor):
        raise TypeError(f"rho must return one tensor, got {type(value).__name__}")
    if value.shape != inputs[0].shape:
        raise Refusal(f"rho must be elementwise, but it turns shape {list(inputs[0].shape)} into {list(value.shape)}")
    return value


def _slopes(value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    try:
        return torch.autograd.grad(value, inputs, torch.ones_like(value), create_graph=True, materialize_grads=True)
    except RuntimeError as error:
        raise Refusal(f"autograd must be able to differentiate rho, but it raised: {error}") from error
