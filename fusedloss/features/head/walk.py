"""The walk over a head's chunks, below autograd: predict one, run the pass on it, and carry its gradient back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ... import dispatch
from ...core.types import Shape
from ...cpu import blocks
from ...fused.plans import Groups, Plan
from ...problem.inputs import Inputs, extent_of
from ...problem.jobs import Operands, Output, Results, Variable
from . import chunks
from .call import OF_LAYER, Call, Name
from .products import Products


class ChunkPlan(Plan):
    """For one chunk: its part of the loss, and in the same sweep its gradients for an upstream value of 1."""

    def __init__(
        self, whole: Plan, shape: Shape, inputs: Inputs, variables: Mapping[Variable, Tensor], dtype: torch.dtype
    ) -> None:
        """`dtype` is that of the prediction's gradient."""
        self._dtype, self._whole_unit = dtype, whole._unit
        problem = whole.problem._replace(shape=shape, result_dtype=torch.float64)
        super().__init__(problem, inputs, whole.engine, variables)

    def _gradient(self, name: Variable, tensor: Tensor) -> Output:
        dtype = self._dtype if name == "y_pred" else torch.promote_types(tensor.dtype, self.problem.dtype)
        return super()._gradient(name, tensor)._replace(dtype=dtype)

    def _needs_count_first(self, groups: Groups) -> bool:
        return True

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        # The denominator is that of the whole prediction, and so is the unit in which it was counted.
        self._unit = self._whole_unit
        outputs = outputs + groups.pop(self.problem.shape, []) + groups.pop(self._ones, [])
        self._forward = self._job(outputs + (groups.pop(next(iter(groups))) if groups else []))

    def run(self, operands: Operands, mean: Tensor | None) -> Results:
        """Given the finished `mean`, it finds only the weights' gradient, which subtracts that."""
        results = self.sweep(self._forward, operands).run(operands)[0] if mean is None else {}
        operands.mean = mean
        for job in self._backward:
            results |= self.sweep(job, operands).run(operands)[0]
        return results


# By the plan of the whole prediction, which stands for all of a call's shapes, dtypes and options.
_plans: WeakKeyDictionary[Plan, dict[tuple[object, ...], ChunkPlan]] = WeakKeyDictionary()


def _part(x: Tensor, index: blocks.Index) -> Tensor:
    """The view of an input, or of its gradient, that belongs to a chunk."""
    extent = extent_of(x, len(index))
    return (x if x.dim() == len(index) else x.view(extent))[blocks.narrowed(index, extent)]


def _chunk_of(whole: Operands, y_pred: Tensor, target: Tensor, index: blocks.Index) -> Operands:
    mask = None if whole.mask is None else _part(whole.mask, index)
    weights = None if whole.weights is None else _part(whole.weights, index)
    parameters = tuple([x if isinstance(x, float) else _part(x, index) for x in whole.parameters])
    return Operands(y_pred, target, mask, weights, whole.denominator, parameters)


class _Walk:
    """Adds each gradient to its entry in `totals`. Those of `hidden` and `weight` start unwritten."""

    def __init__(self, call: Call, totals: Mapping[Name, Tensor], mean: Tensor | None = None) -> None:
        whole, device = call.route(), call.layer.hidden.device
        assert isinstance(whole, Plan)
        self.layer, self.inputs, self.totals, self.mean = call.layer, call.inputs, totals, mean
        self.whole, self.plans = whole, _plans.setdefault(whole, {})
        self.operands, self.shape = whole.counted_operands(call.inputs), call.layer.shape
        self.products = Products(call.layer.dtype, device)
        self.own = [cast(Variable, name) for name in totals if name not in OF_LAYER]
        self.variables: list[Variable] = self.own if len(self.own) == len(totals) else ["y_pred", *self.own]
        self.loss = torch.zeros((), dtype=torch.float64, device=device)

    def run(self) -> Tensor:
        """The loss. Autocast's rounding is done here by hand, on one chunk's share of each tensor at a time."""
        layer = self.layer
        with torch.no_grad(), torch.autocast(layer.hidden.device.type, enabled=False):
            for columns in chunks.columns(layer):
                weight = layer.weight[columns].to(layer.dtype)
                bias = None if layer.bias is None else layer.bias[columns].to(layer.dtype)
                factor = weight.to(self.products.factor_dtype) if "hidden" in self.totals else weight
                for number, rows in enumerate(chunks.rows(layer)):
                    hidden = layer.hidden[rows].to(layer.dtype).contiguous()
                    gradient = self._pass(torch.nn.functional.linear(hidden, weight, bias), (*rows, columns))
                    if gradient is not None:
                        self._carry_back(gradient, hidden, factor, rows, columns, starts_columns=number == 0)
                    # The next chunk must not meet this one in memory.
                    del gradient
        return self.loss.to(self.whole.problem.result_dtype)

    def _pass(self, y_pred: Tensor, index: blocks.Index) -> Tensor | None:
        """Run the loss on one chunk of the prediction, and return that chunk's gradient if the layer needs it."""
        # Where the prediction is broadcast, a chunk meets all that lies along that axis.
        index = blocks.narrowed(index, self.shape)
        target, dtype = _part(self.inputs.target, index), self.products.gradient_dtype
        chunk, shape = _chunk_of(self.operands, y_pred, target, index), tuple(map(max, y_pred.shape, target.shape))
        key = shape, dtype, *self.variables
        if key not in self.plans:
            inputs = replace(self.inputs, y_pred=y_pred, target=target, mask=chunk.mask, weights=chunk.weights)
            variables = {name: chunk.variable(name) for name in self.variables}
            self.plans[key] = ChunkPlan(self.whole, shape, inputs, variables, dtype)
        results = self.plans[key].run(chunk, self.mean)
        if "loss" in results:
            self.loss += results["loss"]
        for name in self.own:
            _part(self.totals[cast(Name, name)], index).add_(results[name])
        return results.get("y_pred")

    def _carry_back(
        self, gradient: Tensor, hidden: Tensor, weight: Tensor, rows: blocks.Index, columns: slice, starts_columns: bool
    ) -> None:
        products, totals = self.products, self.totals
        gradient, hidden = gradient.view(-1, len(weight)), hidden.view(-1, weight.shape[1])
        if "bias" in totals:
            totals["bias"][columns].add_(gradient.sum(0, dtype=products.sum_dtype))
        if "hidden" in totals or "weight" in totals:
            gradient, unit = products.factor(gradient)
        if "hidden" in totals:
            products.add(totals["hidden"][rows].view_as(hidden), gradient, weight, unit, columns.start == 0)
        if "weight" in totals:
            products.add(totals["weight"][columns], gradient.T, hidden.to(products.factor_dtype), unit, starts_columns)


def _blank_gradient(call: Call, name: Name) -> Tensor:
    make = torch.empty if name in ("hidden", "weight") else torch.zeros
    return make(call.tensors()[name].shape, dtype=call.gradient_dtype(name), device=call.layer.hidden.device)


def of_weights(call: Call, mean: Tensor) -> Tensor:
    """The gradient of a weighted mean's weights. It subtracts the finished `mean`, so it takes a walk of its own."""
    gradient = _blank_gradient(call, "weights")
    _Walk(call, {"weights": gradient}, mean).run()
    return gradient


def evaluate(call: Call, wanted: Sequence[Name]) -> tuple[Tensor, list[Tensor]]:
    """The loss, and the wanted gradients for an upstream value of 1."""
    if call.layer.hidden.numel() == 0 or call.inputs.target.numel() == 0:
        # Only a compiled graph, whose sizes may depend on the data, comes here with nothing to do.
        dtype = dispatch.check(call.family, call.inputs, call.reduction, None, call.backend).result_dtype
        return call.layer.hidden.new_zeros((), dtype=dtype), [_blank_gradient(call, name).zero_() for name in wanted]
    totals = {name: _blank_gradient(call, name) for name in wanted if name != "weights" or not call.divides_by_weights}
    loss = _Walk(call, totals).run()
    return loss, [totals[name] if name in totals else of_weights(call, loss) for name in wanted]
