"""Which jobs a problem needs, forward and backward, on either engine."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.hints import Hint
from ..core.types import Operand, Shape
from ..families import ONE, Parameter
from ..problem.describe import Problem, check_denominator
from ..problem.inputs import Inputs, extent_of
from ..problem.jobs import Early, Engine, Job, Operands, Output, Quantity, Results, Sweep, Variable
from .shelf import shelf_on

# Outputs by their extent. One sweep can sum to only one extent, besides totals.
Groups = dict[Shape, list[Output]]

_MOST_SWEEPS = 48
# Sums that are finished outside the sweep must be at least this long, or storing them would cost more than it saves.
_SHORTEST_SHARED_SUM = 64
_HALVES = torch.float16, torch.bfloat16
_rounded = functools.lru_cache(maxsize=256)(Parameter.check)


class Plan:
    """For a loss with many results: forward yields them, and backward reads the inputs again for the gradients.

    A plan serves all calls whose inputs have the same shapes and dtypes, and it holds none of their tensors.
    """

    def __init__(self, problem: Problem, inputs: Inputs, engine: Engine, variables: Mapping[Variable, Tensor]) -> None:
        self.problem, self.engine, self.variables = problem, engine, list(variables)
        given = inputs.normalize
        self.learns_denominator = isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled()
        # What forward can write for a predicted upstream gradient: the bytes of all, and of the largest.
        self.early_size: tuple[int, int] | None = None
        self.shelf = shelf_on(inputs.target.device)
        self._sweeps: dict[tuple[object, ...], Sweep] = {}
        self._half = all(x is None or x.dtype in _HALVES for x in (inputs.y_pred, inputs.target))
        self._ones = (1,) * len(problem.shape)
        self._denominator: Operand | None = float(problem.slice_size) if problem.normalize == "numel" else None
        self._weighs = problem.normalize == "weights"
        self._has_wide_denominator = self._weighs or (inputs.is_pooled and inputs.weights is not None)
        # No dtype is wide enough for every product of float64 weights and losses, so such weights are scaled by their
        # sum, which must then be known first.
        scales = problem.has_float64_weights(inputs)
        self._unit = 2.0 ** problem.slice_size.bit_length() if scales else 1.0

        # The gradients that a sweep leaves to be summed further, with their variables' shapes and dtypes.
        self._unfinished: dict[Quantity, tuple[Shape, torch.dtype]] = {}
        gradients = [self._gradient(name, tensor) for name, tensor in variables.items()]
        groups: Groups = {}
        for gradient in gradients:
            if gradient.quantity != "weights":
                groups.setdefault(gradient.extent, []).append(gradient)

        reduces = problem.axes is not None
        outputs = [Output("loss", problem.result_shape, problem.result_extent, problem.result_dtype, reduces)]
        self._counts_first = False
        if problem.normalize in ("weights", "valid"):
            extent = problem.result_extent
            count = Output("count", extent, extent, torch.float64 if self._weighs else problem.dtype, True)
            self._count = self._count_job(inputs, count)
            self._counts_first = scales or self._needs_count_first(groups)
            if not self._counts_first:
                outputs.append(count)
        self._plan_forward(inputs, outputs, groups)

        # Elementwise gradients and totals share a sweep with one group of other sums.
        shared = groups.pop(problem.shape, []) + groups.pop(self._ones, [])
        first, *others = list(groups.values()) or [[]]
        # The weights' gradient needs the finished mean, and has a sweep to itself.
        of_weights = [gradient for gradient in gradients if gradient.quantity == "weights"]
        sparse = problem.yields_items and reduces
        self._backward = [self._job(group, sparse=sparse) for group in (shared + first, *others, of_weights) if group]
        self._keeps_mean = self._weighs and bool(of_weights)

    def _needs_count_first(self, groups: Groups) -> bool:
        return False

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        """Make forward's job, and take from `groups` the gradients that it yields."""
        self._forward = self._job(outputs)

    def _gradient(self, name: Variable, tensor: Tensor) -> Output:
        problem = self.problem
        if problem.components and name in ("y_pred", "target") and tensor.shape != problem.data_shape:
            # The engines store vectors, and never sum them.
            self._unfinished[name] = tuple(tensor.shape), tensor.dtype
            return Output(name, problem.data_shape, problem.shape, problem.dtype, False)
        extent = extent_of(tensor, len(self._ones))
        return Output(name, tuple(tensor.shape), extent, tensor.dtype, extent != self.problem.shape)

    def _job(self, outputs: Sequence[Output], predicts: bool = False, sparse: bool = False) -> Job:
        family, shape, dtype = self.problem.family, self.problem.shape, self.problem.dtype
        half = self._half and all(output.summed or output.dtype in _HALVES for output in outputs)
        return Job(
            family,
            shape,
            dtype,
            tuple(outputs),
            self._has_wide_denominator,
            self._unit,
            half,
            predicts,
            sparse=sparse,
            components=self.problem.components,
        )

    def _count_job(self, inputs: Inputs, count: Output) -> tuple[Job, float]:
        """A sum over the mask and weights alone, at their own size, and the fraction of the elements that this is."""
        counted = [x for x in (inputs.mask, inputs.weights if self._weighs else None) if x is not None]
        shape = tuple(map(max, zip(count.extent, *(extent_of(x, len(self._ones)) for x in counted), strict=True)))
        job = Job(
            ONE, shape, self.problem.dtype if self._unit == 1 else torch.float64, (count._replace(quantity="loss"),)
        )
        return job, math.prod(shape) / math.prod(self.problem.shape) * self._unit

    def sweep(self, job: Job, operands: Operands) -> Sweep:
        """The engine's sweep for a job, which is made once for each layout of the operands."""
        key: tuple[object, ...] = (job,)
        for x in operands.values():
            # This runs several times in each step, and `isinstance` is slow for all that is no tensor.
            if x is not None and type(x) is not float:
                key += (x.stride(),)  # type: ignore[union-attr]
        sweep = self._sweeps.get(key)
        if sweep is None:
            if len(self._sweeps) >= _MOST_SWEEPS:
                self._sweeps.clear()
            sweep = self._sweeps[key] = self.engine(job, operands)
        return sweep

    def _counted(self, inputs: Inputs) -> Tensor:
        job, fraction = self._count
        weights = inputs.weights.detach() if self._weighs and inputs.weights is not None else None
        counted = Operands(None, None, inputs.mask, weights, fraction)
        return self.sweep(job, counted).run(counted)[0]["loss"]

    def denominator(self, inputs: Inputs) -> Tensor:
        """That of a mean by "weights" or "valid", in float64. It reads nothing but the mask and the weights."""
        count = self._counted(inputs).double()
        return count if self._unit == 1 else count * self._unit

    def operands(self, inputs: Inputs) -> Operands:
        """A call's operands: its numbers checked and rounded, and its denominator unless forward is to count that."""
        problem, denominator = self.problem, self._denominator
        parameters: tuple[Operand, ...] = ()
        for value in inputs.parameters:
            if type(value) is float or not isinstance(value, Tensor):
                value = _rounded(problem.family.parameters[len(parameters)], value, problem.dtype)
            parameters += (value,)
        if self._counts_first:
            denominator = self._counted(inputs)
        elif problem.normalize == "given":
            if isinstance(inputs.normalize, Tensor):
                denominator = inputs.normalize.detach()
            else:
                # The kernels test only a tensor for being 0.
                denominator = check_denominator(inputs.normalize, problem.dtype) or inputs.target.new_zeros(())
        return Operands(inputs.y_pred, inputs.target, inputs.mask, inputs.weights, denominator, parameters)

    def counted_operands(self, inputs: Inputs) -> Operands:
        """`operands`, with a mean's denominator even where forward would count that."""
        operands = self.operands(inputs)
        if self.problem.normalize is not None and operands.denominator is None:
            operands.denominator = self._counted(inputs)
        return operands

    def forward(self, operands: Operands, hint: Hint | None) -> tuple[Tensor, list[Tensor], Early | None]:
        """The loss, the summed gradients that came with it, and the early ones. `operands` gets what backward needs.

        Only a plan with an `early_size` takes a hint, and with none it writes no early gradient.
        """
        return self._note(operands, self.sweep(self._forward, operands).run(operands)[0]), [], None

    def _note(self, operands: Operands, results: Results) -> Tensor:
        """Take the loss and its count out of `results`, and note in `operands` what backward needs of them."""
        loss = results.pop("loss")
        if "count" in results:
            operands.denominator = results.pop("count")
        if self._keeps_mean:
            operands.mean = loss.clone().view(self.problem.result_extent)
        return loss

    def backward(self, operands: Operands, upstream: Tensor, sums: Sequence[Tensor], early: Early | None) -> Results:
        """The gradients by variable. The last two arguments are from `forward`."""
        gradients: Results = {}
        mean = operands.mean
        operands.upstream = (
            upstream.view(self.problem.result_extent) if 0 < upstream.dim() < len(self._ones) else upstream
        )
        for job in self._backward:
            operands.mean = mean if job.outputs[0].quantity == "weights" else None
            gradients |= self.sweep(job, operands).run(operands)[0]
        return self._finished(gradients) if self._unfinished else gradients

    def _finished(self, gradients: Results) -> Results:
        for name, (shape, dtype) in self._unfinished.items():
            if name in gradients and gradients[name].shape != shape:
                gradients[name] = gradients[name].double().sum_to_size(shape).to(dtype)
        return gradients


class SlopePlan(Plan):
    """For a loss with many results on the CPU, where a formula takes longer than a pass over memory.

    Forward leaves ψ where the gradient will be, and backward multiplies it. That gives the bits of a `Plan`.
    """

    @staticmethod
    def suits(problem: Problem, variables: Mapping[Variable, Tensor]) -> bool:
        """Whether there is one gradient, which can hold ψ exactly, and no operator of torch's finds it in one pass."""
        if list(variables) not in (["y_pred"], ["target"]) or problem.components or problem.family.operator:
            return False
        return all(x.shape == problem.shape and x.dtype == problem.dtype for x in variables.values())

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        super()._plan_forward(inputs, outputs, groups)
        self._leaving = replace(self._job(outputs + groups[self.problem.shape]), leaves_slopes=True)
        size = math.prod(self.problem.shape) * self.problem.dtype.itemsize
        self.early_size = size, size

    def forward(self, operands: Operands, hint: Hint | None) -> tuple[Tensor, list[Tensor], Early | None]:
        if hint is None:
            return super().forward(operands, None)
        results, guess = self.sweep(self._leaving, operands).run(operands)
        return self._note(operands, results), [], Early(results, guess, hint)

    def backward(self, operands: Operands, upstream: Tensor, sums: Sequence[Tensor], early: Early | None) -> Results:
        operands.slopes = None if early is None else early.gradients[self.variables[0]]
        return super().backward(operands, upstream, sums, None)


class TotalPlan(Plan):
    """For a sum or mean of all elements. Its upstream gradient is one number, so forward can yield gradients too.

    Summed ones are for an upstream value of 1, and backward multiplies them. Elementwise ones are too large for that,
    so they are for the value that a hint predicts.
    """

    def _needs_count_first(self, groups: Groups) -> bool:
        return bool(groups) and not self.engine.can_count_inside(self.problem.data_shape, self.problem.dtype)

    def _plan_forward(self, inputs: Inputs, outputs: list[Output], groups: Groups) -> None:
        elementwise, summed = groups.pop(self.problem.shape, []), groups.pop(self._ones, [])
        if self.problem.yields_samples:
            samples, shared = self._plan_samples(groups)
            outputs, summed = outputs + samples, summed + shared
        elif groups:
            summed += groups.pop(next(iter(groups)))
        self._summed = [gradient.quantity for gradient in summed]
        self._drops = inputs.mask is not None or inputs.weights is not None or self.problem.normalize == "given"
        outputs = outputs + [gradient._replace(dtype=self.problem.dtype) for gradient in summed]
        self._forward = self._job(outputs)
        self._predicting = self._job(outputs + elementwise, predicts=True) if elementwise else None
        if elementwise:
            sizes = [math.prod(gradient.shape) * gradient.dtype.itemsize for gradient in elementwise]
            self.early_size = sum(sizes), max(sizes)

    def _plan_samples(self, groups: Groups) -> tuple[list[Output], list[Output]]:
        """The outputs for the samples, and the summed gradients that are taken from `groups` to share their extent.

        With a parameter for each channel, say, both are summed for each sample and channel, and finished afterwards.
        """
        problem, shared = self.problem, []
        shape = problem.shape[:1]
        extent = shape + self._ones[1:]
        for other in groups:
            joint = tuple(map(max, extent, other))
            if joint == extent or math.prod(joint) * _SHORTEST_SHARED_SUM <= problem.slice_size:
                shared, shape, extent = groups.pop(other), shape if joint == extent else joint, joint
                break
        self._unfinished |= {x.quantity: (x.shape, x.dtype) for x in shared if x.extent != extent}
        samples = [Output("samples", shape, extent, problem.dtype, True)]
        if extent != problem.shape:
            samples.append(samples[0]._replace(quantity="sample_counts"))
        return samples, [x if x.extent == extent else x._replace(shape=extent, extent=extent) for x in shared]

    def forward(self, operands: Operands, hint: Hint | None) -> tuple[Tensor, list[Tensor], Early | None]:
        results, guess = self.sweep(self._predicting or self._forward, operands).run(operands, hint)
        if self.problem.yields_samples:
            operands.samples = _whole_samples(results.pop("samples"), results.pop("sample_counts", None))
        loss, sums = self._note(operands, results), list(map(results.pop, self._summed))
        return loss, sums, None if hint is None else Early(results, guess, hint)

    def backward(self, operands: Operands, upstream: Tensor, sums: Sequence[Tensor], early: Early | None) -> Results:
        gradients: Results = {}
        if self._predicting is not None:
            mean, operands.mean = operands.mean, None
            gradients = self.sweep(self._predicting, operands).settle(operands, upstream, early)
            operands.mean = mean
        for i, name in enumerate(self._summed):
            gradients[name] = _times_upstream(sums[i], upstream) if self._drops else sums[i] * upstream
        if self._unfinished:
            self._finished(gradients)
        return gradients | super().backward(operands, upstream, (), None) if self._backward else gradients


def _times_upstream(gradient: Tensor, upstream: Tensor) -> Tensor:
    """A sum of dropped elements stays 0, even if the upstream gradient is not finite."""
    return torch.where(gradient == 0, gradient, gradient * upstream)


def _whole_samples(means: Tensor, counts: Tensor | None) -> Tensor:
    """Each sample's mean, from those of its parts if it has several."""
    if counts is None or means.dim() == 1:
        return means
    counts = counts.flatten(1).double()
    return (means.flatten(1) * (counts / counts.sum(1, keepdim=True).clamp(min=1))).sum(1).to(means.dtype)
