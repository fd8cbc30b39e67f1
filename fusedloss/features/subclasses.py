"""Tensor subclasses whose memory holds their values, such as MONAI's MetaTensor. The engines run on those."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from ..core import probes
from ..problem.inputs import Inputs, Widened
from ..problem.sharded import awaited, is_pending

_Result = TypeVar("_Result")


def among(inputs: Inputs) -> bool:
    """Whether a call should go through `unwrapped`."""
    tensors = inputs.tensors()
    if not probes.is_eager() or any(isinstance(x, Widened) for x in tensors):
        return False
    return any(probes.is_thin_subclass(x) or is_pending(x) for x in tensors)


def plain(x: Tensor) -> Tensor:
    """An ordinary tensor with the same memory and gradient, if `x` can be had as one."""
    return x.as_subclass(Tensor) if probes.is_thin_subclass(x) else awaited(x)


def unwrapped(run: Callable[[Inputs], _Result], inputs: Inputs) -> _Result:
    """`run` on ordinary tensors. The subclasses see it as one torch function, and make of its result what they will."""

    def fused_loss(*tensors: Tensor) -> _Result:
        if has_torch_function(tensors):
            return handle_torch_function(fused_loss, tensors, *tensors)
        remaining = iter(tensors)
        return run(inputs.map(lambda _: plain(next(remaining))))

    return fused_loss(*map(awaited, inputs.tensors()))


class Replacing(TorchFunctionMode):
    """Lets subclasses see a call of torch's function, and runs ours at the point where they would have run that."""

    def __init__(self, theirs: Callable[..., Tensor], ours: Callable[..., Tensor]) -> None:
        self.theirs, self.ours = theirs, ours

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is not self.theirs:
            return function(*args, **(kwargs or {}))
        if types:
            # The classes that have yet to see the call go first.
            return NotImplemented
        arguments = [plain(x) if isinstance(x, Tensor) else x for x in args]
        options = {name: plain(x) if isinstance(x, Tensor) else x for name, x in (kwargs or {}).items()}
        return self.ours(*arguments, **options)
