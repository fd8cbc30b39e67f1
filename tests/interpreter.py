"""Hooks into the engines and into Triton's interpreter."""

import contextlib
import dataclasses
from unittest import mock

from triton.runtime import interpreter

from fusedloss import dispatch
from fusedloss.cpu import blocks
from fusedloss.features import direct
from fusedloss.kernels import geometry, tuning


@contextlib.contextmanager
def small_tiles():
    """Tiles, grids and CPU blocks so small that a few hundred elements take every path that millions would."""
    configs = {"default": dict.fromkeys("248", tuning.Config(lanes=32, warps=1, programs=4))}
    with (
        mock.patch.object(tuning, "CONFIGS", configs),
        tuning.trying({}),
        mock.patch.object(geometry, "LONE_STEPS", 2),
        mock.patch.object(blocks, "BLOCK_BYTES", 96),
        mock.patch.object(direct, "MOST_BYTES", -1),
    ):
        dispatch.forget()
        try:
            yield
        finally:
            dispatch.forget()


def speed_up():
    """Spare the interpreter work that has no effect."""
    # It tests every integer operation for overflow, and outside its debug mode throws the answer away.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` anew for each device function call. Once for each launch will do.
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
