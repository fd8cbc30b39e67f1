"""Which cases a run measures, in order of importance."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusedloss.catalog import FAMILIES

from .textbook import OPERATORS, RHO
from .workloads import WORKLOADS

ROBUST = ("pseudo_huber", "cauchy", "tukey_biweight", "barron")
SPECIAL = ("huber", "pseudo_huber")
# Features of one family's loss, which a module and a function both offer.
OPTIONS = ("masked", "per_row", "per_sample", "per_channel", "elementwise", "learned_delta")
ADAPTIVE = ("adaptive", "adaptive_channels")
CVAR = ("cvar", "cvar_elements", "cvar_samples")
HALVES = ("bfloat16", "float16")
LAYOUTS = ("odd", "channels_last", "sliced")
# The upstream gradients that successive steps cycle through.
UPSTREAMS = {"one": (1.0,), "steady": (1024.0,), "varying": (1024.0, 512.0, 2048.0)}


def size_name(elements: int) -> str:
    """2p24 for 2²⁴, and 5x2p24 for five times that. pytest's `-k` does not take a caret."""
    power = (elements & -elements).bit_length() - 1
    return f"{elements >> power}x2p{power}".removeprefix("1x")


class Case(NamedTuple):
    # A family, a feature, a workload or "training".
    loss: str
    elements: int
    dtype: str = "float32"
    # "module", "function", "nn", "nn_function", "special", "numpy" (`special` on arrays) or "compiled".
    way: str = "module"
    layout: str = "dense"
    # A key of UPSTREAMS, or "forward" for no backward.
    upstream: str = "one"
    # Whether torch.compile of the eager code is among the rivals.
    compiles: bool = False
    # Of ours. Checks of the kernels ask for "triton", which never falls back.
    backend: str = "auto"

    @property
    def name(self) -> str:
        options = [getattr(self, field) for field in ("way", "layout", "upstream")]
        unusual = [option for option in options if option not in self._field_defaults.values()]
        return "-".join([self.loss, size_name(self.elements), self.dtype, *unusual])

    @property
    def rivals(self) -> set[str]:
        """Whom ours is timed against. A report must know that of a case that has not run, too."""
        if self.way == "compiled":
            return {"compiled"}
        if self.way in ("nn", "nn_function", "special", "numpy"):
            return {{"special": "eager", "numpy": "scipy"}.get(self.way, "torch")}
        rivals = {"reference" if self.loss in FAMILIES and self.loss not in RHO else "eager"}
        # In float16 torch's operators round 1/n to 0, and the gradient with it.
        if self.loss in OPERATORS and self.dtype != "float16":
            rivals.add("torch")
        return rivals | {"compiled"} if self.compiles else rivals


class Scale(NamedTuple):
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


def _powers(*exponents: int) -> tuple[int, ...]:
    return tuple(2**exponent for exponent in exponents)


SCALES = {
    "cpu": Scale(2**24, 2**22, 3 * 2**22, _powers(8, 14, 20), _powers(*range(8, 24, 2))),
    "gpu": Scale(2**27, 2**27, 2**25, _powers(8, 14, 20, 24), _powers(*range(8, 30, 2))),
    "rehearsal": Scale(2**12, 2**10, 2**9, _powers(8), _powers(8, 10)),
}


def _cross(losses: Iterable[str], sizes: Iterable[int], **options: Iterable[str]) -> Iterator[Case]:
    for size, loss, values in itertools.product(sizes, losses, itertools.product(*options.values())):
        yield Case(loss, size, **dict(zip(options, values, strict=True)))  # type: ignore[arg-type]


def _default(scale: Scale) -> Iterator[Case]:
    headline, variants = [scale.headline], [scale.variants]
    yield from _cross([*ROBUST, "mse", "huber", "masked", "adaptive", "cvar", "cvar_elements"], headline)
    yield from _cross(["pseudo_huber"], headline, way=["compiled"])
    yield from _cross([*ROBUST, "huber"], variants, dtype=["bfloat16"])
    yield from _cross(["pseudo_huber"], variants, upstream=["steady", "varying", "forward"])
    yield from _cross(["huber"], [scale.uncached, 10 * scale.uncached], way=["nn"])
    yield from _cross(["pseudo_huber", "huber", "cvar"], scale.curve)
    yield from _cross([*WORKLOADS, "training", *FAMILIES, *OPTIONS, *ADAPTIVE, *CVAR], headline)
    yield from _cross(["barron", "masked"], headline, way=["compiled"])
    yield from _cross(["pseudo_huber"], variants, layout=LAYOUTS)
    yield from _cross(["pseudo_huber"], variants, dtype=["float16"], upstream=["steady"])
    yield from _cross(["huber"], variants, way=["function", "nn", "nn_function", "special"])
    yield from _cross(SPECIAL, variants, way=["numpy"], upstream=["forward"])
    yield from _cross(["huber", "barron", "masked", "cvar"], variants, upstream=["forward"])
    yield from _cross([*FAMILIES, "masked", "per_row", "adaptive", "cvar_elements"], scale.smaller)


def _full(scale: Scale) -> Iterator[Case]:
    headline, variants, both = [scale.headline], [scale.variants], ["one", "forward"]
    everything = [*FAMILIES, *OPTIONS, *ADAPTIVE, *CVAR, *WORKLOADS]
    yield from _cross(everything, [*scale.smaller, scale.headline], upstream=both)
    yield from _cross([*FAMILIES, "masked", "adaptive"], headline, way=["compiled"])
    yield from _cross(FAMILIES, headline, dtype=HALVES, upstream=["steady", "forward"])
    yield from _cross([*OPTIONS, "cvar"], variants, dtype=["bfloat16"])
    yield from _cross([*FAMILIES, "masked", "adaptive"], variants, layout=LAYOUTS)
    yield from _cross([*FAMILIES, "masked", "adaptive"], variants, upstream=["steady", "varying"])
    sizes = [scale.smaller[0], scale.variants]
    yield from _cross([*FAMILIES, *OPTIONS], sizes, way=["function"], upstream=both)
    yield from _cross(OPERATORS, sizes, way=["nn", "nn_function"], upstream=both)
    yield from _cross(SPECIAL, sizes, way=["special"], upstream=both)
    yield from _cross(SPECIAL, sizes, way=["numpy"], upstream=["forward"])
    yield from _cross(["pseudo_huber", "cvar"], [scale.uncached, 10 * scale.uncached])
    yield from _cross(["pseudo_huber", "huber", "cvar"], _powers(*range(8, 29)))


def _compiles(case: Case, kind: str, full: bool) -> bool:
    """A compile takes seconds, so a default run spends them where a target or the headline picture needs them."""
    if case.elements != SCALES[kind].headline or case.way != "module":
        return False
    if full or (kind == "gpu" and case.loss == "pseudo_huber"):
        return True
    wanted = {"cpu": (*ROBUST, "masked"), "gpu": (*ROBUST, "mse", "huber", "masked", "adaptive", "cvar_elements")}
    return case == Case(case.loss, case.elements) and case.loss in wanted.get(kind, ())


def select(kind: str, full: bool) -> list[Case]:
    """The cases for a key of SCALES."""
    cases = dict.fromkeys([*_default(SCALES[kind]), *(_full(SCALES[kind]) if full else ())])
    # SciPy and `special` on arrays run on the CPU.
    return [
        case._replace(compiles=_compiles(case, kind, full)) for case in cases if (kind, case.way) != ("gpu", "numpy")
    ]
