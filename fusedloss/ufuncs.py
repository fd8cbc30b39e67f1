"""NumPy's calling conventions for a function of two arrays, since only C code can make a true ufunc.

A container such as a pandas Series takes a call over with `__array_ufunc__`, unpacks its data and calls back. A
subclass such as a masked array lets the call run on plain arrays, and restores itself with `__array_wrap__`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

# The two operands and the requested dtype, to an array.
Loop = Callable[[object, object, DTypeLike | None], np.ndarray]


class Ufunc:
    """What containers expect of the ufunc that they are handed."""

    nin, nout, nargs = 2, 1, 3
    signature = identity = None
    types = ["ff->f", "dd->d"]

    def __init__(self, name: str, loop: Loop) -> None:
        self.__name__, self._loop = name, loop

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r}>"

    def __call__(
        self, first: object, second: object, out: object = None, *, where: object = True, dtype: DTypeLike | None = None
    ) -> object:
        out = single(out)
        takers = _takers([first, second, out, where])
        if takers:
            # As in NumPy, a container sees only the options that were given.
            options = {
                "out": None if out is None else (out,),
                "where": None if where is True else where,
                "dtype": dtype,
            }
            given = {name: value for name, value in options.items() if value is not None}
            return self._offer(takers, (first, second), given)
        if out is not None and not isinstance(out, np.ndarray):
            raise TypeError(f"out must be an array, got {type(out).__name__}")
        result = self._loop(first, second, dtype)
        if out is not None:
            np.copyto(np.asarray(out), result, where=np.asarray(where, bool))
            return out if type(out) is np.ndarray else _wrap(out, out, (self, (first, second, out), 0), False)
        if where is not True:
            # NumPy leaves the other elements undefined, so all that `where` decides is the shape.
            result = np.broadcast_arrays(result, np.asarray(where))[0].copy()
        wrapper = _wrapper([first, second])
        if wrapper is None:
            return result[()] if result.ndim == 0 else result
        return _wrap(wrapper, result, (self, (first, second), 0), result.ndim == 0)

    def _offer(self, takers: list[object], inputs: tuple[object, object], options: dict[str, object]) -> object:
        methods = [getattr(taker, "__array_ufunc__", None) for taker in takers]
        for method in filter(None, methods) if all(methods) else ():
            result = method(self, "__call__", *inputs, **options)
            if result is not NotImplemented:
                return result
        kinds = " and ".join(type(taker).__name__ for taker in takers)
        raise TypeError(f"{self.__name__} is not supported by the __array_ufunc__ of {kinds}")


def single(out: object) -> object:
    """`out`, which NumPy also takes as a tuple with one entry for each result."""
    if not isinstance(out, tuple):
        return out
    if len(out) != 1:
        raise ValueError(f"out must be one array or a tuple of one, got a tuple of {len(out)}")
    return out[0]


def _takers(arguments: Sequence[object]) -> list[object]:
    """One argument of each class that has its own `__array_ufunc__`: subclasses first, and else from left to right."""
    takers: list[object] = []
    default = np.ndarray.__array_ufunc__
    for x in arguments:
        if getattr(type(x), "__array_ufunc__", default) is not default and type(x) not in map(type, takers):
            takers.insert(next((i for i, other in enumerate(takers) if isinstance(x, type(other))), len(takers)), x)
    return takers


def _wrapper(inputs: Sequence[object]) -> object:
    """The first input of the highest `__array_priority__`, or None if a plain array outranks it."""
    wrappers = [
        x
        for x in inputs
        if hasattr(x, "__array_wrap__") and type(x) is not np.ndarray and not isinstance(x, np.generic)
    ]
    best = max(wrappers, key=_priority, default=None)
    return None if _priority(best) < 0 and np.ndarray in map(type, inputs) else best


def _priority(x: object) -> float:
    return getattr(x, "__array_priority__", 0.0)


def _wrap(wrapper: object, result: np.ndarray, context: tuple[object, ...], scalar: bool) -> object:
    wrap = wrapper.__array_wrap__  # type: ignore[attr-defined]
    # NumPy still serves the two older signatures of this method, and finds them in the same way.
    for arguments in ((context, scalar), (context,)):
        try:
            return wrap(result, *arguments)
        except TypeError:
            continue
    return wrap(result)
