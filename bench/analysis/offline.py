"""Compile the kernels' launches for a GPU that is not there, with the very specialisation that it would get."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from fusedloss.kernels import device

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Pointer(NamedTuple):
    """What the compiler sees of a tensor."""

    dtype: torch.dtype
    misalignment: int


class Function(NamedTuple):
    module: str
    name: str


class Launch(NamedTuple):
    """A launch without its data. Launches that are equal here run the same machine code."""

    kernel: Function
    resources: device.Resources
    arguments: tuple[object, ...]


def _describe(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return Pointer(argument.dtype, min(argument.data_ptr() % 16, argument.element_size()))
    if type(argument) is tuple:
        return tuple(map(_describe, argument))
    if hasattr(argument, "fn"):
        return Function(argument.fn.__module__, argument.fn.__name__)
    if type(argument) is int:
        # One value for each kind that Triton tells apart: 1, multiples of 16 and the rest, in 32 and in 64 bits.
        return argument if argument == 1 else (argument >= 2**31) * 2**32 + (3 if argument % 16 else 16)
    return 0.5 if type(argument) is float else argument


def _rebuild(argument: object) -> object:
    if isinstance(argument, Pointer):
        return torch.empty(2, dtype=argument.dtype)[bool(argument.misalignment) :]
    if isinstance(argument, Function):
        return getattr(importlib.import_module(argument.module), argument.name)
    return tuple(map(_rebuild, argument)) if type(argument) is tuple else argument


def describe(kernel: triton.KernelInterface, resources: device.Resources, arguments: tuple[object, ...]) -> Launch:
    described: list[object] = []
    for parameter, argument in zip(inspect.signature(kernel.fn).parameters.values(), arguments, strict=True):
        if parameter.annotation is tl.constexpr and type(argument) is int:
            described.append(argument)
        else:
            # The kernels exempt every integer with a declared type from specialisation.
            described.append(3 if parameter.annotation in (tl.int32, tl.int64) else _describe(argument))
    return Launch(cast(Function, _describe(kernel)), resources, tuple(described))


@contextlib.contextmanager
def launches_replaced(replacement: Callable[..., None]) -> Iterator[None]:
    """Let backend="triton" take CPU tensors, and hand its launches to `replacement`."""
    with mock.patch.object(device, "launch", replacement), mock.patch.object(device, "INTERPRETED", True):
        yield


def launches_of(step: Callable[[], object]) -> list[Launch]:
    """The launches that `step` asks for. None of them runs."""
    found: list[Launch] = []

    def record(
        kernel: triton.KernelInterface,
        programs: int,
        resources: device.Resources,
        where: torch.device,
        arguments: tuple[object, ...],
        *cache: object,
    ) -> None:
        found.append(describe(kernel, resources, arguments))

    allocate = torch.empty_strided
    # Outputs that no kernel writes must still be fit for the torch code that reads them.
    zeroed = mock.patch.object(torch, "empty_strided", lambda *args, **kwargs: allocate(*args, **kwargs).zero_())
    with launches_replaced(record), zeroed:
        step()
    return found


class _Driver:
    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target]

    def get_current_device(self) -> int:
        # Triton keeps one compiler for each device.
        return 100 + list(TARGETS).index(self.target)

    def get_current_stream(self, device: int) -> int:
        return 0


def driver_for(target: str) -> contextlib.AbstractContextManager[object]:
    """Make Triton believe that this GPU is present."""
    return mock.patch.object(triton.runtime.driver, "_active", _Driver(target))


def compile_launch(launch: Launch, target: str = "sm_90") -> triton.compiler.CompiledKernel:
    """Triton's compiled kernel. This needs a process without TRITON_INTERPRET."""
    with driver_for(target):
        kernel = cast(triton.JITFunction, _rebuild(launch.kernel))
        return kernel.warmup(*map(_rebuild, launch.arguments), grid=(1,), **launch.resources.compiler_options())
