"""What torch is doing around a call. The package's private torch names are all here, each pinned by a test."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Overload = torch._ops.OpOverload
_PLAIN = (Tensor, torch.nn.Parameter)
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def constant(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.assume_constant_result`, without importing the compiler: it calls the function as it traces."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def is_transformed() -> bool:
    """Whether `torch.func` or forward AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@constant
def transform_depth() -> int:
    """How many `torch.func` transforms are nested here, which bounds the order of the derivative they take."""
    return torch._C._functorch.get_dynamic_layer_stack_depth()


@constant
def _is_exporting() -> bool:
    # Traced directly, torch 2.11 takes this to be true under torch.compile too.
    return torch.compiler.is_exporting()


def is_recorded() -> bool:
    """Whether the operations are being recorded for autograd to differentiate later, one by one."""
    return _is_exporting() or torch.jit.is_tracing()


def is_only_compiled() -> bool:
    """Whether `torch.compile` is tracing, with no export and no `torch.func`, so that one backward is all to come."""
    return torch.compiler.is_compiling() and not (is_recorded() or is_transformed())


def is_traced() -> bool:
    """Whether the operations go into a graph, which a compiler may later rearrange."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or bool(torch._C._get_dispatch_mode(_PROXY_MODE))


def is_eager() -> bool:
    """Whether operations simply run, unseen by any tracer or transform."""
    if torch.compiler.is_compiling() or is_transformed() or torch._C._is_tracing():
        return False
    return not torch._C._len_torch_dispatch_stack() or not (
        torch._C._get_dispatch_mode(_PROXY_MODE) or torch._C._get_dispatch_mode(_FAKE_MODE)
    )


def surely(condition: bool) -> bool:
    """A condition on sizes. It is false if a compiler cannot decide it, because a size depends on the data."""
    if not torch.compiler.is_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)


def is_static_below(size: int, limit: int) -> bool:
    """Whether a compiler knows this of a size already. Unlike `surely`, asking never makes it compile again."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(size < limit)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(surely(a == b) for a, b in zip(first, second, strict=True))


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values. Subclasses, batched, lazily negated and zero tensors do not."""
    return type(tensor) in _PLAIN and torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def is_thin_subclass(tensor: Tensor) -> bool:
    """Whether it is a subclass that overrides at most `__torch_function__`, so that torch's kernels read its memory."""
    return type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors are being dropped or offloaded, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_cache_operations() -> bool:
    """Whether selective checkpointing may be keeping operators' results, which must then not be written to."""
    return torch._C._len_torch_dispatch_stack() > 0 and has_saved_tensor_hooks()


def uncached() -> AbstractContextManager[object]:
    """A context whose operators selective checkpointing does not see, so that it keeps none of their results."""
    return _disable_current_modes() if may_cache_operations() else nullcontext()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def saved_exactly() -> AbstractContextManager[None]:
    """Keep counts and shares from saved-tensor hooks, which may round what they are given, or compute it anew."""
    hooked = not torch.compiler.is_compiling() and has_saved_tensor_hooks()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach) if hooked else nullcontext()


def nested_forward_ad() -> AbstractContextManager[None]:
    """A context for a `jvp` method. Without it torch takes that method's own forward derivative to be 0."""
    return forward_ad._set_fwd_grad_enabled(True)


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` for callers that know `is_eager`, without the Python wrapper that looks for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def never_compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, with no cost for each call and without importing the compiler.

    That import, after `init_process_group`, would keep the group's threads alive until the process exits.
    """
    # The mark makes a graph break at the call. The strategy leaves this frame, and those below it, to Python.
    function.__dict__["_torchdynamo_disable"] = True
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class DispatchMode(TorchDispatchMode):
    """Sees every ATen operator that runs. Unlike torch's own class, it does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
