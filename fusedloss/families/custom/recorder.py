"""Write down the ATen operators that run, forward and backward, as the steps of a graph.

`make_fx` would do much the same, but it imports the compiler, which takes seconds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from ...core import probes
from ...core.types import Operand, Shape
from .graph import Graph, Node, Step, varying
from .operators import OPERATORS
from .spellings import Refusal

# These give their operand's values, if they keep its shape.
_COPIES = {"alias", "detach", "clone", "view", "_unsafe_view", "expand", "_to_copy"}
# These give a constant, whatever their operand holds.
_FILLS = {"lift_fresh", "scalar_tensor", "zero"}
_FILLS |= {form.format(x) for x in ("zeros", "ones", "full", "empty") for form in ("{}", "{}_like", "new_{}")}
_FILLS |= {"empty_strided", "new_empty_strided"}
_SYNONYMS = {"sgn": "sign", **{f"bitwise_{x}": f"logical_{x}" for x in ("and", "or", "xor", "not")}}


def _scaled(g: Graph, x: Node, alpha: Node | None) -> Node:
    return x if alpha is None or g.value(alpha) == 1 else g.apply("mul", x, alpha)


def _clamp(g: Graph, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else g.apply("clamp_min", x, low)
    return x if high is None else g.apply("clamp_max", x, high)


def _sub(g: Graph, x: Node, y: Node, alpha: Node | None = None) -> Node:
    return x if alpha is None and g.value(y) == 0 else g.apply("sub", x, _scaled(g, y, alpha))


# The ATen operators that are not simply one of `OPERATORS`.
_TRANSLATIONS: dict[str, Callable[..., Node]] = {
    "add": lambda g, x, y, alpha=None: g.apply("add", x, _scaled(g, y, alpha)),
    "sub": _sub,
    "rsub": lambda g, x, y, alpha=None: _sub(g, y, x, alpha),
    "reciprocal": lambda g, x: g.apply("div", g.constant(1), x),
    "pow": Graph.power,
    "clamp": _clamp,
    "relu": lambda g, x: g.apply("clamp_min", x, g.constant(0)),
    "isnan": lambda g, x: g.apply("ne", x, x),
    "isinf": lambda g, x: g.apply("eq", g.apply("abs", x), g.constant(math.inf)),
    "masked_fill": lambda g, x, mask, value: g.apply("where", mask, value, x),
    "copy": lambda g, x, source, non_blocking=None: g.as_number(source),
    "fill": lambda g, x, value: value,
    "threshold_backward": lambda g, up, x, edge: g.apply("where", g.apply("le", x, edge), g.constant(0), up),
    "tanh_backward": lambda g, up, y: g.apply("mul", up, g.apply("sub", g.constant(1), g.apply("mul", y, y))),
    "sigmoid_backward": lambda g, up, y: g.apply("mul", up, g.apply("mul", y, g.apply("sub", g.constant(1), y))),
}


class Recorder(probes.DispatchMode):
    """Knows the node that each tensor holds. It goes by their memory, so that a write shows in every alias."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.shape, self.dtype = graph, inputs[0].shape, inputs[0].dtype
        # The tensors are kept, so that no address is used twice.
        self._held = {_address(x): (node, x) for node, x in zip(graph.inputs, inputs, strict=True)}
        self._forbidden: set[int] = set()

    def forbid(self, x: Tensor) -> None:
        self._forbidden.add(_address(x))

    def _stored(self, x: Tensor) -> Node:
        if _address(x) in self._forbidden:
            raise Refusal("rho must not use a parameter both as a number and in scripted or compiled code")
        if _address(x) not in self._held:
            raise Refusal(
                "rho must not close over a tensor, because a change to it would go unseen; make it a parameter of "
                "rho and give it to CustomLoss by name"
            )
        return self._held[_address(x)][0]

    def is_constant(self, x: Tensor) -> bool:
        return self.graph.value(self._stored(x)) is not None

    def is_parameter(self, x: Tensor) -> bool:
        return not self.is_constant(x) and self._stored(x) not in varying(self.graph.steps)

    def node(self, x: Operand) -> Node:
        if not isinstance(x, Tensor):
            return self.graph.constant(x)
        node = self._stored(x)
        # What autograd no longer follows must stay fixed in higher derivatives too.
        is_cut_off = node in self.graph.sloped and not x.requires_grad
        return self.graph.apply("detach", node) if is_cut_off else node

    @probes.never_compiled
    def __torch_dispatch__(
        self,
        func: probes.Overload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if not name.endswith("__"):
            name = name.removesuffix("_")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Refusal(f"rho must be a fixed function of its arguments, but it draws random numbers with {name}")
        args = [self._in_range(x) for x in args]
        if name == "_efficientzerotensor":
            # Such a tensor has no memory to go by.
            return self._filled(name, func(*args, **kwargs).clone())
        if name in _FILLS:
            return self._filled(name, cast(Tensor, func(*args, **kwargs)))
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if "out" in kwargs:
            raise Refusal(f"rho must not call {name} with out=, which autograd cannot follow")
        if any(isinstance(x, list) and any(isinstance(entry, Tensor) for entry in x) for x in args):
            raise _not_elementwise(name)
        if False not in {self.is_constant(x) for x in tensors}:
            return self._filled(name, func(*args, **kwargs))
        if name in _COPIES:
            return self._copied(name, tensors[0], cast(Tensor, func(*args, **kwargs)))
        node = self._translated(name, args, kwargs)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.shape != self.shape:
            raise _not_elementwise(name)
        if node is None:
            if torch.Tag.pointwise not in func.tags and not _acts_elementwise(func, args, kwargs, self.shape):
                raise _not_elementwise(name)
            node = self._foreign(func, name, args, kwargs, result)
        return self._hold(name, result, node)

    def _in_range(self, x: object) -> object:
        """torch refuses some numbers that float32 cannot hold, and rounds others. Here all are rounded."""
        return x * math.inf if isinstance(x, float) and abs(x) > torch.finfo(self.dtype).max else x

    def _hold(self, name: str, result: Tensor, node: Node) -> Tensor:
        if self.graph.value(node) is None:
            if result.shape != self.shape or result.is_complex():
                raise _not_elementwise(name)
            node = self.graph.as_condition(node) if result.dtype == torch.bool else node
        self._held[_address(result)] = node, result
        return result

    def _filled(self, name: str, result: object) -> object:
        """The result of an operator whose operands are all constant."""
        if not isinstance(result, Tensor) or result.numel() == 0:
            return result
        if "empty" in name:
            result.fill_(math.nan if result.is_floating_point() else 0)
        # All of its memory, since this may have written to a part of a larger tensor.
        values = result.new_empty(0).set_(result.untyped_storage()).tolist()
        if len(set(map(repr, values))) > 1:
            raise Refusal(
                "rho must treat all elements alike, but it makes a tensor of different values; make that a parameter "
                "of rho and give it to CustomLoss by name"
            )
        return self._hold(name, result, self.graph.constant(values[0]))

    def _copied(self, name: str, source: Tensor, result: Tensor) -> Tensor:
        is_alias = _address(result) == _address(source)
        if is_alias and result.dtype != source.dtype:
            raise Refusal(f"rho must not view the bits of a number as {result.dtype}")
        node = self._stored(source) if is_alias else self.node(source)
        # A cast to the arithmetic's dtype or to float32 is a habit, and changes nothing. Any other has a purpose.
        if source.dtype != torch.bool and result.dtype not in (source.dtype, self.dtype, torch.float32, torch.bool):
            back = "" if result.dtype == torch.float64 else ".to(r.dtype)"
            node = self.graph.add(Step(f"to({result.dtype})", (node,), f"{{0}}.to({result.dtype}){back}"))
        return self._hold(name, result, node if result.dtype == torch.bool else self.graph.as_number(node))

    def _translated(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Node | None:
        if name.startswith("bitwise") and cast(Tensor, args[0]).dtype != torch.bool:
            return None
        name = _SYNONYMS.get(name, name)
        if name not in (*_TRANSLATIONS, *OPERATORS) or any(
            kwargs.get(key) is not None for key in kwargs.keys() - {"alpha"}
        ):
            return None
        given = [*args, *([kwargs["alpha"]] if "alpha" in kwargs else [])]
        nodes = [None if x is None else self.node(cast(Operand, x)) for x in given]
        if name in _TRANSLATIONS:
            return _TRANSLATIONS[name](self.graph, *nodes)
        return self.graph.apply(name, *cast(list[Node], nodes))

    def _foreign(
        self, func: probes.Overload, name: str, args: Sequence[object], kwargs: Mapping[str, object], result: Tensor
    ) -> Node:
        """A step that calls the operator itself, out of place."""
        operands: list[Node] = []

        def spelled(x: object) -> str:
            if not isinstance(x, Tensor):
                return f"float('{x}')" if isinstance(x, float) else repr(x)
            operands.append(self.node(x))
            return f"{{{len(operands) - 1}}}" + ("" if x.is_floating_point() else f".to({x.dtype})")

        arguments = ", ".join([*map(spelled, args), *(f"{key}={spelled(x)}" for key, x in kwargs.items())])
        line = f"torch.ops.{func.namespace}.{name}({arguments})" + (
            "" if result.is_floating_point() else ".to(r.dtype)"
        )
        return self.graph.add(Step(str(func).removesuffix(".default"), tuple(operands), line))


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _acts_elementwise(
    func: probes.Overload, args: Sequence[object], kwargs: Mapping[str, object], shape: Shape
) -> bool:
    """Whether an operator gives some varied elements what it gives each of them alone. Many such have no tag."""
    count = math.prod(shape)
    varied = {
        i: torch.arange(count).add(i).mul(2).sin().to(x.dtype)
        for i, x in enumerate(args)
        if isinstance(x, Tensor) and x.shape == shape
    }

    def applied(part: slice, shape: Shape) -> Tensor:
        given = (varied[i][part].clone().view(shape) if i in varied else x for i, x in enumerate(args))
        return func(*given, **kwargs).flatten()

    try:
        alone = torch.cat([applied(slice(i, i + 1), (1,) * len(shape)) for i in range(count)])
        return torch.allclose(alone, applied(slice(None), shape), rtol=1e-4, atol=1e-6, equal_nan=True)
    except (RuntimeError, IndexError):
        return False


def _not_elementwise(name: str) -> Refusal:
    advice = {"index": "; choose between values with torch.where", "_is_all_true": "; pass validate_args=False"}
    return Refusal(f"rho must be elementwise, but it calls {name}{advice.get(name.removesuffix('_put'), '')}")
