"""A head under `torch.compile`. Traced formulas would hold the whole prediction, so the walk stays an operator."""

import torch
from torch import Tensor

from ...core import probes, watch
from ...core.hints import Hint
from ...core.types import Normalize, Value
from ...families import Family
from ...fused import operators
from ...problem.describe import describe
from ...problem.inputs import Inputs, Settings
from . import autograd, chunks
from .call import Call
from .layer import Layer

# The layer's tensors, and then the values of the inputs from `target` on.
_Values = tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None, Normalize, *tuple[Value, ...]]


def is_wanted(call: Call) -> bool:
    """Whether the call is being compiled, an engine will be there to run it, and chunks may save memory."""
    if not probes.is_only_compiled():
        return False
    # This import is slow, and the compiler has made it already.
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    return (
        call.backend != "torch"
        and not call.family.unsupported
        and call.layer.hidden.device.type in ("cpu", "cuda")
        and all(type(x) in (Tensor, torch.nn.Parameter) for x in call.layer.tensors() + call.inputs.tensors())
        and guard_or_true(chunks.save_memory(call.layer))
    )


def loss(call: Call) -> Tensor:
    hidden, weight, bias, dtype = call.layer
    values = hidden, weight, bias, *call.inputs.values()[1:]
    options = call.family.key, operators.name_of(dtype), call.inputs.settings(), call.reduction, call.backend
    result = operators.Result((), describe(call.family, call.inputs, call.reduction, None, call.backend).result_dtype)
    return operators.call("head", values, options, [result])[0]


@operators.operation("head")
def _run(
    values: _Values,
    hint: Hint,
    apply: operators.Apply,
    key: str,
    dtype: str,
    settings: Settings,
    reduction: str,
    backend: str,
) -> Tensor:
    hidden, weight, bias, target, mask, weights, normalize, *parameters = values
    family, layer = Family.with_key(key), Layer(hidden, weight, bias, getattr(torch, dtype))
    inputs = Inputs(layer.blank(), target, mask, weights, normalize, tuple(parameters), *settings)
    with watch.event(f"linear_{family.name}"):
        return autograd.loss(Call(family, layer, inputs, reduction, backend), apply)
