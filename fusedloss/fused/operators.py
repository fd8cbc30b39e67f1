"""Two `torch.library` operators through which `torch.compile` runs eager code, with the bits of an eager call.

The eager code is an *operation*: a function that applies at most one of our autograd functions. The forward operator
runs it, and parks that function's context outside the graph, under the storage of a small record that the graph saves.
The backward operator takes the context from there. So the graph never sees an early gradient until it is backward's
own output, and nothing copies it. Where the record is itself a copy, as after offloading, forward is run again.
"""

import ast
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.types import Number

from ..core import probes
from ..core.hints import Hint
from ..core.types import Shape
from ..problem.describe import autocasts

# (an autograd function, its arguments) -> its results
Apply = Callable[..., Tensor]
# (values, hint, apply, *options) -> a tensor or a tuple of them
Operation = Callable[..., Tensor | tuple[Tensor, ...]]
_Operation = TypeVar("_Operation", bound=Operation)

_operations: dict[str, Operation] = {}
# Each call in a compiled graph is a site with a hint of its own.
_sites = itertools.count()
_hints: defaultdict[int, Hint] = defaultdict(Hint)
_parked: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Run]" = weakref.WeakKeyDictionary()
# Inductor's CUDA graphs refuse a live allocation that is no output of the graph, so the operators stay out of them.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class Result(NamedTuple):
    """What the compiler must know of one of an operation's results."""

    shape: Shape
    dtype: torch.dtype
    # A tensor among the values, of this shape, whose layout it takes. By default it is contiguous.
    like: Tensor | None = None


class _Call(NamedTuple):
    """All that is constant about a call. An operator cannot take objects, so it gets this as a literal in a string."""

    operation: str
    options: tuple[object, ...]
    # Each value: `Ellipsis` for the next number, a bool for the next tensor and whether it wants a gradient, or itself.
    values: tuple[object, ...]
    # Each result's rank, the name of its dtype, and the index of the tensor whose layout it takes.
    results: tuple[tuple[int, str, int | None], ...]
    autocast: bool

    def variables(self) -> list[int]:
        """The indices of the tensors that want gradients."""
        return [i for i, wants in enumerate(x for x in self.values if type(x) is bool) if wants]


@functools.cache
def _read(literal: str) -> _Call:
    return _Call(*ast.literal_eval(literal))


@probes.constant
def _write(*fields: object) -> str:
    return repr(fields).replace("Ellipsis", "...")


@probes.constant
def _new_site() -> int:
    return next(_sites)


def name_of(dtype: torch.dtype) -> str:
    """A dtype as a literal, from which `getattr(torch, name)` gets it back."""
    return str(dtype).removeprefix("torch.")


def operation(name: str) -> Callable[[_Operation], _Operation]:
    """Register a function for `call`. It must apply its autograd function through `apply`, to the values themselves."""

    def register(function: _Operation) -> _Operation:
        _operations[name] = function
        return function

    return register


def call(name: str, values: Sequence[object], options: tuple[object, ...], results: Sequence[Result]) -> list[Tensor]:
    """Put an operation into the graph. `values` are tensors, numbers, strings or None, and `options` any literals."""
    tensors: list[Tensor] = []
    numbers: list[object] = []
    kinds: list[object] = []
    for x in values:
        if isinstance(x, Tensor):
            tensors.append(x)
            kinds.append(x.requires_grad and torch.is_grad_enabled())
        elif x is None or isinstance(x, str):
            kinds.append(x)
        else:
            numbers.append(x)
            kinds.append(...)
    layouts = [next((i for i, x in enumerate(tensors) if x is result.like), None) for result in results]
    described = tuple([(len(x.shape), name_of(x.dtype), i) for x, i in zip(results, layouts, strict=True)])
    literal = _write(name, options, tuple(kinds), described, autocasts(tensors[0]))
    return _forward(literal, _new_site(), tensors, numbers, [size for x in results for size in x.shape])[:-1]


class _Run(FunctionCtx):
    """One run of an operation. It stands in for autograd's context, and keeps no memory that the graph may reuse."""

    function: type[torch.autograd.Function] | None = None
    saved_tensors: tuple[Tensor | None, ...]
    to_save: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    def forward(self, call: _Call, hint: Hint, tensors: Sequence[Tensor], numbers: Sequence[Number]) -> list[Tensor]:
        given, remaining = iter(tensors), iter(numbers)
        values = [
            next(remaining) if x is ... else next(given).detach().requires_grad_(x) if type(x) is bool else x
            for x in call.values
        ]
        aliases = [x for x in values if isinstance(x, Tensor)]
        self._indices = {id(x): i for i, x in enumerate(aliases)}
        # A compiled graph runs with autocast off, and the eager code would then choose other dtypes.
        with torch.enable_grad(), torch.autocast(tensors[0].device.type) if call.autocast else nullcontext():
            found = _operations[call.operation](values, hint, self._apply, *call.options)
        results = list(found) if isinstance(found, tuple) else [found]
        self._has_gradient = [not any(x is other for other in self.non_differentiable) for x in results]
        # Backward is given the tensors again. Anything else that lies in the graph's memory is copied.
        foreign = {x.untyped_storage() for x in (*aliases, *results)}
        self._saved = [
            x if x is None else self._indices[id(x)] if id(x) in self._indices else _kept(x, foreign)
            for x in self.to_save
        ]
        self.to_save = self.non_differentiable = ()
        return [x.detach() for x in results]

    def _apply(self, function: type[torch.autograd.Function], *arguments: object) -> Tensor:
        self.function, self._sources = function, [self._indices.get(id(x)) for x in arguments]
        self.needs_input_grad = tuple([isinstance(x, Tensor) and x.requires_grad for x in arguments])
        with torch.no_grad():
            returned = function.forward(self, *arguments)
        # These lead the operation's results. Any further ones have no gradient.
        self._returned = len(returned) if isinstance(returned, tuple) else 1
        return returned

    def backward(self, tensors: Sequence[Tensor], upstreams: Sequence[Tensor]) -> dict[int | None, Tensor]:
        """The gradients, by their tensors' indices."""
        if self.function is None:
            return {}
        self.saved_tensors = tuple([tensors[x] if isinstance(x, int) else x for x in self._saved])
        upstream = [x if has else None for x, has in zip(upstreams, self._has_gradient, strict=True)]
        with torch.no_grad():
            gradients = self.function.backward(self, *upstream[: self._returned])
        del self.saved_tensors
        return {i: x for i, x in zip(self._sources, gradients, strict=True) if x is not None}


def _ordinary(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A graph's inputs keep their class when it runs, and a subclass has already seen the call."""
    return [x.as_subclass(Tensor) if probes.is_thin_subclass(x) else x for x in tensors]


def _kept(x: Tensor, foreign: set[torch.UntypedStorage]) -> Tensor:
    return x.detach().clone() if x.untyped_storage() in foreign else x


def _empty_results(call: _Call, tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    remaining, results = iter(sizes), []
    for rank, name, like in call.results:
        shape, dtype = list(itertools.islice(remaining, rank)), getattr(torch, name)
        if like is None:
            results.append(torch.empty(shape, dtype=dtype, device=device))
        else:
            results.append(torch.empty_like(tensors[like], dtype=dtype, device=device))
    return results


def _as_promised(x: Tensor, promised: Tensor) -> Tensor:
    """`x` with the dtype and layout that the compiler was told of, which it nearly always has already."""
    strides = zip(x.shape, x.stride(), promised.stride(), strict=True)
    if x.dtype == promised.dtype and all(size == 1 or a == b for size, a, b in strides):
        return x
    return torch.empty_like(promised, device=x.device).copy_(x)


@torch.library.custom_op("fusedloss::forward", mutates_args=(), tags=_TAGS)
def _forward(literal: str, site: int, tensors: list[Tensor], numbers: list[Number], sizes: list[int]) -> list[Tensor]:
    tensors = _ordinary(tensors)
    call, run, record = _read(literal), _Run(), tensors[0].new_empty(1)
    results = run.forward(call, _hints[site], tensors, numbers)
    if run.function is not None:
        _parked[record.untyped_storage()] = run
    return [*map(_as_promised, results, _empty_results(call, tensors, sizes, torch.device("meta"))), record]


@_forward.register_fake
def _(literal: str, site: int, tensors: list[Tensor], numbers: list[Number], sizes: list[int]) -> list[Tensor]:
    return [*_empty_results(_read(literal), tensors, sizes, tensors[0].device), tensors[0].new_empty(1)]


@torch.library.custom_op("fusedloss::backward", mutates_args=(), tags=_TAGS)
def _backward(
    literal: str, site: int, tensors: list[Tensor], numbers: list[Number], record: Tensor, upstreams: list[Tensor]
) -> list[Tensor]:
    tensors, upstreams = _ordinary(tensors), _ordinary(upstreams)
    call, run = _read(literal), _parked.get(record.untyped_storage())
    if run is None:
        run = _Run()
        run.forward(call, _hints[site], tensors, numbers)
    gradients = run.backward(tensors, upstreams)
    return [
        _as_promised(gradients[i], torch.empty_like(x, device="meta")) if i in gradients else torch.zeros_like(x)
        for i in call.variables()
        for x in [tensors[i]]
    ]


@_backward.register_fake
def _(
    literal: str, site: int, tensors: list[Tensor], numbers: list[Number], record: Tensor, upstreams: list[Tensor]
) -> list[Tensor]:
    return [torch.empty_like(tensors[i]) for i in _read(literal).variables()]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    constants: tuple[str, int, list[Number], list[int]]


def _save(ctx: _Context, inputs: tuple[str, int, list[Tensor], list[Number], list[int]], output: list[Tensor]) -> None:
    literal, site, tensors, numbers, sizes = inputs
    ctx.constants = literal, site, numbers, sizes
    ctx.save_for_backward(*tensors, output[-1])


def _differentiate(ctx: _Context, upstreams: list[Tensor]) -> tuple[object, ...]:
    (literal, site, numbers, sizes), (*tensors, record) = ctx.constants, ctx.saved_tensors
    found = _backward(literal, site, tensors, numbers, record, upstreams[:-1])
    gradients = dict(zip(_read(literal).variables(), found, strict=True))
    # torch takes an empty list for one of tensors, which needs a list of gradients.
    return None, None, list(map(gradients.get, range(len(tensors)))), None if numbers else [], None if sizes else []


_forward.register_autograd(_differentiate, setup_context=_save)
