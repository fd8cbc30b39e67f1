"""Hooks into the engines and into Triton's interpreter."""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime import interpreter

from fusedloss.engine import blocks, dispatch
from fusedloss.kernels import geometry, tuning


@contextlib.contextmanager
def small_tiles():
    """Tiles, grids and CPU blocks so small that a few hundred elements take every path that millions would."""
    configs = {"default": dict.fromkeys("248", tuning.Config(block=32, warps=1, programs=4))}
    with (
        mock.patch.object(tuning, "CONFIGS", configs),
        mock.patch.object(geometry, "LONE_STEPS", 2),
        mock.patch.object(blocks, "BLOCK_BYTES", 96),
    ):
        dispatch.forget()
        try:
            yield
        finally:
            dispatch.forget()


@contextlib.contextmanager
def approximate_hardware(signs):
    """float32 `rsqrt`, `exp2` and division at least as bad as an NVIDIA GPU's: off by 2⁻²², in the given directions.

    The first two also flush subnormal numbers to 0.
    """

    def spoiled(name, sign):
        exact = getattr(interpreter.InterpreterBuilder, name)

        def flush(handle):
            if name != "create_fdiv":
                handle = interpreter.TensorHandle(np.where(abs(handle.data) < 2.0**-126, 0, handle.data), handle.dtype)
            return handle

        def operation(builder, *operands):
            if operands[0].data.dtype != np.float32:
                return exact(builder, *operands)
            result = exact(builder, *map(flush, operands))
            return flush(interpreter.TensorHandle(result.data * np.float32(1 + sign * 2.0**-22), result.dtype))

        return operation

    names = ["create_rsqrt", "create_exp2", "create_fdiv"]
    operations = {name: spoiled(name, sign) for name, sign in zip(names, signs, strict=True)}
    with mock.patch.multiple(interpreter.InterpreterBuilder, **operations):
        yield


def speed_up():
    """The interpreter patches `triton.language` anew for each device function call. Once for each launch will do."""
    patch, run = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        key = function.__module__ if function.__module__.startswith("triton") else "kernels"
        if key not in patched:
            patched.add(key)
            return patch(function)

    def run_afresh(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
