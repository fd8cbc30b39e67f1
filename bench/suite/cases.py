"""What names a measurement, and the sizes at which a run makes them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

HALVES = ("bfloat16", "float16")
LAYOUTS = ("odd", "channels_last", "sliced")
# The upstream gradients that successive steps cycle through.
UPSTREAMS = {"one": (1.0,), "steady": (1024.0,), "varying": (1024.0, 512.0, 2048.0)}
EAGER, COMPILED, BOTH = ("eager",), ("compiled",), ("eager", "compiled")


def size_name(elements: int) -> str:
    """2p24 for 2²⁴, and 5x2p24 for five times that. pytest's `-k` does not take a caret."""
    power = (elements & -elements).bit_length() - 1
    return f"{elements >> power}x2p{power}".removeprefix("1x")


class Case(NamedTuple):
    # A key of some topic's `contests`.
    loss: str
    elements: int
    dtype: str = "float32"
    # "module", "function", "nn", "nn_function", "special", "numpy" (`special` on arrays) or "compiled".
    way: str = "module"
    layout: str = "dense"
    # A key of UPSTREAMS, or "forward" for no backward.
    upstream: str = "one"
    # "mapped" keeps freed memory for reuse, as a GPU's allocator does. "glibc" hands it back, as is the default.
    allocator: str = "mapped"
    # Whom ours is timed against.
    rivals: tuple[str, ...] = EAGER
    # Of ours. Checks of the kernels ask for "triton", which never falls back.
    backend: str = "auto"

    @property
    def name(self) -> str:
        options = [getattr(self, field) for field in ("way", "layout", "upstream", "allocator")]
        unusual = [option for option in options if option not in self._field_defaults.values()]
        return "-".join([self.loss, size_name(self.elements), self.dtype, *unusual])

    def against(self, *rivals: str) -> "Case":
        """The same case with these rivals as well."""
        return self._replace(rivals=tuple(dict.fromkeys([*self.rivals, *rivals])))

    def without(self, rival: str) -> "Case":
        return self._replace(rivals=tuple(name for name in self.rivals if name != rival))


class Scale(NamedTuple):
    # "cpu", "gpu" or "rehearsal".
    kind: str
    # The size at which the targets are set.
    headline: int
    # The size for other dtypes, layouts, upstreams and ways in.
    variants: int
    # Past the caches. It is compared with ten times as many elements.
    uncached: int
    # The sizes at which every loss runs.
    smaller: tuple[int, ...]
    # The sizes at which a few do.
    curve: tuple[int, ...]

    @property
    def rivals(self) -> tuple[str, ...]:
        """Eager code, and on a GPU `torch.compile` too."""
        return BOTH if self.kind == "gpu" else EAGER


def powers(*exponents: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in exponents)


SCALES = {
    scale.kind: scale
    for scale in (
        Scale("cpu", 2**24, 2**22, 3 * 2**22, powers(8, 14, 20), powers(*range(8, 24, 2))),
        Scale("gpu", 2**27, 2**27, 2**25, powers(8, 14, 20, 24), powers(*range(8, 30, 2))),
        Scale("rehearsal", 2**12, 2**10, 2**9, powers(8), powers(8, 10)),
    )
}


def cross(
    losses: Iterable[str], sizes: Iterable[int], rivals: tuple[str, ...] = EAGER, **options: Iterable[str]
) -> Iterator[Case]:
    """A case for each loss, size and combination of `options`, which list values for the fields of `Case`."""
    for size, loss, values in itertools.product(sizes, losses, itertools.product(*options.values())):
        yield Case(loss, size, rivals=rivals, **dict(zip(options, values, strict=True)))
