"""The one place where a Triton kernel is launched."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy
import torch
import triton
from torch import Tensor

# Triton reads this when it defines a kernel, so a later change would not take effect.
INTERPRETED: bool = triton.knobs.runtime.interpret
# A kernel's compiled forms, by which of its tensors are aligned.
Binaries = dict[tuple[bool, ...], Callable[..., None]]


class Resources(NamedTuple):
    """What each program of a launch is given."""

    warps: int
    # Left to itself, ptxas holds back loads in order to save registers. This lets it take all that a thread can have.
    all_registers: bool = False

    def compiler_options(self) -> dict[str, int]:
        # The instruction budgets count on fused multiply-adds, which Triton is about to turn off by default.
        options = {"num_warps": self.warps, "enable_fp_fusion": True}
        if self.all_registers and triton.runtime.driver.active.get_current_target().backend == "cuda":
            options["maxnreg"] = min(255, 2**16 // (32 * self.warps))
        return options


def launch(
    kernel: triton.KernelInterface,
    programs: int,
    resources: Resources,
    device: torch.device,
    arguments: tuple[object, ...],
    compiled: Binaries | None = None,
) -> None:
    """Run `kernel` on the current stream of `device`. Triton itself would use the current device.

    `compiled` is a cache for a caller whose launches can differ, to the compiler, only in the alignment of the tensors
    in the first argument. It spares Triton's search for the right binary, which is most of a launch's Python time.
    """
    if INTERPRETED:
        # The interpreter computes with NumPy, which warns of the infinities in the branches that `where` drops.
        with numpy.errstate(all="ignore"):
            kernel[(programs,)](*arguments)
    elif device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            launch(kernel, programs, resources, device, arguments, compiled)
    elif compiled is None or torch.version.hip:  # AMD's compiler also looks at the tensors' sizes.
        kernel[(programs,)](*arguments, **resources.compiler_options())
    else:
        alignment = tuple([tensor.data_ptr() % 16 == 0 for tensor in cast("tuple[Tensor, ...]", arguments[0])])
        runner = compiled.get(alignment)
        if runner is None:
            binary = kernel.warmup(*arguments, grid=(programs,), **resources.compiler_options())
            runner = compiled[alignment] = binary[programs, 1, 1]
        runner(*arguments)
