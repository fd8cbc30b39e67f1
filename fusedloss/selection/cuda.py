"""The binding of the CUDA selection, whose C interface is ``csrc/select.h``."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from .cut import CUT_LENGTH, value_dtype
from .scalars import Scalar
from .window import Median, Trim, Window

LIBRARY_PATH = Path(__file__).with_name("libfusedloss_select.so")

FORMATS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_TAIL, _TRIM, _MEDIAN = range(3)


class _Fraction(ctypes.Structure):
    _fields_ = (("value", c_double), ("address", c_void_p), ("format", c_int))


class _Window(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("upper", _Fraction),
        ("lower", _Fraction),
        ("k", c_int64),
        ("exact", c_int),
        ("mean", c_int),
    )


_SIGNATURES = {
    "fusedloss_probe": (c_int, []),
    "fusedloss_error_text": (c_char_p, [c_int]),
    "fusedloss_workspace_bytes": (c_int64, [c_int64, c_int64, c_int, POINTER(_Window)]),
    "fusedloss_sample_positions": (c_int64, [c_int64, c_int64, c_void_p]),
    "fusedloss_select_rows": (c_int, [c_void_p, c_int64, c_int64, c_int, c_void_p, POINTER(_Window), *[c_void_p] * 4]),
}
_BUILD = (
    "with nvcc 12.8 or newer on PATH, reinstall fusedloss from source or run `python setup.py build_ext --inplace` in "
    "a checkout"
)
_REMEDIES = {
    35: "install an NVIDIA driver that supports the CUDA release it was built with (580 or newer for CUDA 13)",
    100: "make a GPU visible to this process",
    209: f"set CUDAARCHS to this GPU's architecture and, {_BUILD}",
}


@functools.cache
def load_library(path: Path) -> ctypes.CDLL:
    """Load the library at ``path`` and declare its functions."""
    library = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def library_problem(device: int = -1) -> str | None:
    """Say why `select_cuda` cannot run on a GPU, by default the current one, and what to do. None if it can."""
    if not LIBRARY_PATH.exists():
        # setup.py leaves this note when it tries to build the library and fails.
        note = LIBRARY_PATH.with_name("build_failure.txt")
        cause = note.read_text(encoding="utf-8") if note.exists() else "no install has run with nvcc on PATH"
        return f"the CUDA selection library is not built ({cause}); {_BUILD}"
    try:
        library = load_library(LIBRARY_PATH)
    except (OSError, AttributeError) as error:
        return f"the CUDA selection library does not load ({error}); {_BUILD}"
    with torch.cuda.device(device):
        status = library.fusedloss_probe()
    if status == 0:
        return None
    remedy = _REMEDIES.get(status, "check the NVIDIA driver with nvidia-smi")
    return f"the CUDA selection library cannot run ({_describe(library, status)}); {remedy}"


def select_cuda(items: Tensor, count: Tensor | None, window: Window) -> tuple[Tensor, Tensor]:
    """Queue the selection on torch's current stream for the items' device. It never waits for the device."""
    library = load_library(LIBRARY_PATH)
    *shape, length = items.shape
    value = items.new_empty(shape, dtype=value_dtype(items))
    cut = items.new_empty((*shape, CUT_LENGTH), dtype=torch.float64)
    # Torch hands a freed block only to later work on the same stream, so no temporary need outlive this call.
    count = None if count is None else count.expand(shape).contiguous()
    window = _beside(items, window)
    rows, item_format, c_window, device = value.numel(), FORMATS[items.dtype], to_c(window), items.get_device()
    workspace_bytes = library.fusedloss_workspace_bytes(rows, length, item_format, c_window)
    workspace = items.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    with torch.cuda.device(device):
        status = library.fusedloss_select_rows(
            items.data_ptr(),
            rows,
            length,
            item_format,
            None if count is None else count.data_ptr(),
            c_window,
            value.data_ptr(),
            cut.data_ptr(),
            None if workspace is None else workspace.data_ptr(),
            current_stream(device),
        )
    if status:
        raise RuntimeError(f"the CUDA selection failed: {_describe(library, status)}")
    return value, cut


def to_c(window: Window) -> _Window:
    """The ``fusedloss_window`` for ``window``, whose tensors must outlive it."""
    if isinstance(window, Median):
        return _Window(_MEDIAN)
    if isinstance(window, Trim):
        return _Window(_TRIM, _fraction(window.upper), _fraction(window.lower))
    alpha = _fraction(0.0 if window.alpha is None else window.alpha)
    return _Window(_TAIL, alpha, (), window.item_limit(), window.exact, window.mean)


def _fraction(fraction: Scalar) -> tuple[float, int, int]:
    return (0.0, fraction.data_ptr(), FORMATS[fraction.dtype]) if isinstance(fraction, Tensor) else (fraction, 0, 0)


def _beside(items: Tensor, window: Window) -> Window:
    """``window`` with only such tensors as a kernel that reads ``items`` can read too."""

    def placed(fraction: Scalar) -> Scalar:
        if not isinstance(fraction, Tensor):
            return fraction
        # Copying from the host would wait for the device.
        if fraction.is_cpu and not items.is_cpu:
            return float(fraction)
        return fraction.to(items.device, fraction.dtype if fraction.dtype in FORMATS else torch.float64)

    if isinstance(window, Trim):
        return Trim(placed(window.upper), placed(window.lower))
    if isinstance(window, Median) or not isinstance(window.alpha, Tensor):
        return window
    return window._replace(alpha=placed(window.alpha))


def current_stream(device: int) -> int:
    """The handle of torch's current stream, got as Inductor gets it: the public call builds a Stream object first."""
    return torch._C._cuda_getCurrentRawStream(device)


def _describe(library: ctypes.CDLL, status: int) -> str:
    return f"CUDA error {status}: {library.fusedloss_error_text(status).decode()}"
