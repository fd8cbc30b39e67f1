"""Run a job block by block, and add up what is summed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat

import torch
from torch import Tensor

from ..core.arithmetic import as_tensor, at_least, divide
from ..core.cut import shares
from ..core.hints import Hint, same
from ..core.types import Operand, Shape
from ..families import IDENTITY
from ..problem.inputs import extent_of
from ..problem.jobs import Early, Job, Operands, Output, Quantity, Results
from . import blocks
from .arithmetic import IN_BLOCK
from .sums import is_finite, slice_sums, total
from .terms import Terms, block_cut

# A total is a float, and any other sum a tensor with its output's extent.
_Sums = dict[Quantity, Operand]
# Most temporaries hold one number for each vector, so the vectors themselves may fill this many blocks.
_BLOCKS_OF_VECTORS = 8
# The operands that are always tensors, and those that may be numbers.
_DATA, _VALUES = ("y_pred", "target", "mask", "weights", "items"), ("denominator", "upstream", "mean")


class Sweep:
    """A job, for CPU operands with given strides. `jobs.Sweep` describes its methods."""

    @staticmethod
    def can_count_inside(shape: Shape, dtype: torch.dtype) -> bool:
        return math.prod(shape) * dtype.itemsize <= blocks.BLOCK_BYTES

    def __init__(self, job: Job, operands: Operands, careful: bool = False) -> None:
        """A `careful` sweep divides each term of its loss before it adds them, and does both in float64."""
        self.job, self.terms = job, Terms(job, operands, careful)
        self.order = job.memory_order(operands)
        self.is_one_block = self.can_count_inside((*job.shape, job.components or 1), job.dtype) and not job.sparse
        self.strides = {output.quantity: job.output_strides(output, operands) for output in job.outputs}
        # Without a mask the samples' counts are known, and nothing need add them up.
        self.known: _Sums = {
            x.quantity: float(math.prod(job.shape) // math.prod(x.extent))
            for x in job.outputs
            if x.quantity == "sample_counts" and operands.mask is None
        }
        self.outputs = [output for output in job.outputs if output.quantity not in self.known]
        self.summed = [output for output in self.outputs if output.summed]
        self.elementwise = [output for output in job.outputs if not output.summed]
        self.totals = {output.quantity for output in job.outputs if output.is_total}
        self.domains = job.family.domains(job.dtype)
        # The operands that must be cut into blocks, and those that cannot serve as one whole block just as they are.
        self.tensors = [name for name in _DATA + _VALUES if isinstance(getattr(operands, name), Tensor)]
        # A sum of weights may lie beyond float32's range, and so may float64 weights.
        self.as_given = {"mask": True, "denominator": job.counts_weights, "weights": job.weights_dtype != job.dtype}
        whole = self._block(operands, self.tensors, None)
        self.unready = [name for name in self.tensors if getattr(whole, name) is not getattr(operands, name)]

        # Sums of float32 terms are safe, but not their products with weights.
        weighted = operands.weights is not None
        self.checks_range = (weighted or job.dtype == torch.float64) and not careful
        terms = math.prod(job.shape) // math.prod(job.outputs[0].extent)
        self.least_sum = terms * torch.finfo(job.dtype).tiny if weighted else 0
        if math.prod(job.shape) * (job.components or 1) > blocks.BLOCK_BYTES // 32:
            blocks.keep_temporaries_mapped()

    def run(self, operands: Operands, hint: Hint | None = None) -> tuple[Results, float]:
        guess = hint.host.expected if hint is not None else math.nan if self.job.predicts else 1.0
        return self._compute(operands, self.outputs if guess == guess else self.summed, guess), guess

    def settle(self, operands: Operands, upstream: Tensor, early: Early | None) -> Results:
        actual = upstream.item()
        if early is not None:
            guess = float(early.guess)
            hit = same(guess, actual)
            early.hint.host.observe(actual, not hit and guess == guess)
            if hit:
                return early.gradients
            early.gradients.clear()
        return self._compute(operands, self.elementwise, actual)

    def _compute(self, operands: Operands, outputs: Sequence[Output], predicted: float) -> Results:
        results: Results = {}
        views: Results = {}
        for quantity, shape, extent, dtype, summed in outputs:
            if not summed:
                slopes = operands.slopes
                tensor = blocks.allocate(shape, self.strides[quantity], dtype) if slopes is None else slopes
                results[quantity] = tensor
                views[quantity] = tensor if shape == extent or self.job.holds_vectors(quantity) else tensor.view(extent)
        block = self._block(operands, self.unready, None) if self.unready or self.terms.screens else operands
        sums: _Sums = {}
        if self.is_one_block:
            terms = self.terms(block, outputs, predicted, views)
            for output in outputs:
                if output.summed:
                    sums[output.quantity] = self._sum(output, terms[output.quantity])
        else:
            sums = self._walk(block, outputs, predicted, views)

        if "loss" in sums:
            denominator = sums.get("count", block.denominator)
            if self.checks_range and self._left_range(sums["loss"], denominator):
                results["loss"] = self._careful_loss(operands, sums.pop("loss"), denominator)
            elif denominator is not None:
                sums["loss"] = self._mean(sums["loss"], denominator)
        if "samples" in sums:
            sums |= self.known
            sums["samples"] = self._sample_means(sums["samples"], sums.get("sample_counts", 1.0))
        for output in self.job.outputs:
            if output.quantity in sums:
                results[output.quantity] = self._stored(output, sums[output.quantity])
        return results

    def _block(self, o: Operands, names: Sequence[str], index: blocks.Index | None) -> Operands:
        """The operands, with `_part` in place of the parameters and of those that are named."""
        parameters = o.parameters
        if self.terms.screens:
            parameters = tuple(map(self._parameter, parameters, self.domains, repeat(index)))
        block = Operands(
            o.y_pred, o.target, o.mask, o.weights, o.denominator, parameters, o.upstream, o.mean, o.items, o.cut
        )
        if o.slopes is not None:
            block.slopes = o.slopes if index is None else o.slopes[index]
        if index is not None and o.cut is not None and o.cut.dim() > 1:
            block.cut = o.cut[blocks.narrowed(index, o.cut.shape[:-1])]
        for name in names:
            if self.job.holds_vectors(name):
                setattr(block, name, self._vectors(getattr(o, name), index))
            else:
                setattr(block, name, self._part(getattr(o, name), index, not self.as_given.get(name), name in _VALUES))
        return block

    def _vectors(self, x: Tensor, index: blocks.Index | None) -> Tensor:
        """`_part`, for a tensor with a last axis of components."""
        if index is not None:
            x = x[blocks.narrowed(index, x.shape[:-1])]
        return x.to(self.job.dtype) if index is not None or self.is_one_block else x

    def _part(self, x: Operand, index: blocks.Index | None, converts: bool, reads: bool) -> Operand:
        """A tensor at the job's rank, or its part at `index`.

        If it `converts`, a block has the arithmetic dtype. If it `reads`, a single value becomes a number, which
        torch's CPU kernels handle fastest.
        """
        if isinstance(x, float):
            return x
        job = self.job
        if index is not None and x.dim():
            x = x[index if x.shape == job.shape else blocks.narrowed(index, x.shape)]
        is_single = reads and x.numel() == 1
        if x.dim() != len(job.shape) and not is_single:
            x = x.view(extent_of(x, len(job.shape)))
        if converts and x.dtype != job.dtype and (is_single or index is not None or self.is_one_block):
            x = x.to(job.dtype)
        return x.item() if is_single else x

    def _parameter(self, given: Operand, domain: tuple[float, float], index: blocks.Index | None) -> Operand:
        """An invalid value stays a tensor, to be screened like any other."""
        value = self._part(given, index, True, True)
        is_valid = isinstance(value, Tensor) or domain[0] <= value <= domain[1]
        return value if is_valid else torch.tensor(value, dtype=self.job.dtype, device="cpu")

    def _room(self, operands: Operands) -> int:
        """The most elements in a block. The fewer temporaries a job has, the larger each may be."""
        job, room = self.job, blocks.BLOCK_BYTES // self.job.dtype.itemsize
        if job.components:
            # Narrower inputs are widened into temporaries of their own.
            are_wide = all(x is None or x.dtype == job.dtype for x in (operands.y_pred, operands.target))
            return min(room, room * _BLOCKS_OF_VECTORS // (job.components * (1 if are_wide else 2)))
        if self.terms.screens:
            return room
        # Values that are ranked as they are given have the fewest.
        return room * (4 if job.family is IDENTITY and operands.mask is None else 2)

    def _walk(self, operands: Operands, outputs: Sequence[Output], predicted: float, views: Results) -> _Sums:
        job, room = self.job, self._room(operands)
        summed, sums = [output for output in outputs if output.summed], _Sums()
        for quantity, _, extent, _, _ in summed:
            sums[quantity] = 0.0 if quantity in self.totals else torch.zeros(extent, dtype=torch.float64, device="cpu")
        if job.sparse and operands.items is not None and operands.cut is not None:
            for view in views.values():
                view.zero_()
            rows = shares(operands.items, block_cut(operands.cut, job), IN_BLOCK).flatten().nonzero()
            indices = blocks.split_rows(rows.squeeze(1), job.shape, self.order, room)
        else:
            indices = blocks.split(job.shape, self.order, room)

        for index in indices:
            # Rows that are picked by a tensor are a copy, which cannot be written through.
            into = {} if job.sparse else {quantity: view[index] for quantity, view in views.items()}
            terms = self.terms(self._block(operands, self.tensors, index), outputs, predicted, into)
            for output in summed:
                so_far, more = sums[output.quantity], self._sum(output, terms[output.quantity])
                if isinstance(so_far, Tensor):
                    so_far[blocks.narrowed(index, output.extent)] += more
                else:
                    sums[output.quantity] = so_far + more
            for quantity, view in views.items() if job.sparse else ():
                view[index] = as_tensor(view, terms[quantity]).to(view.dtype)
            del terms
        return sums

    def _sum(self, output: Output, terms: Operand) -> Operand:
        if isinstance(terms, Tensor) and output.quantity not in self.totals:
            return slice_sums(terms, output.extent)
        return total(terms)

    def _left_range(self, sums: Operand, denominator: Operand | None) -> bool:
        """Whether a sum of the loss may have overflowed, or lost digits to underflow."""
        if not isinstance(sums, Tensor):
            return not self.least_sum <= abs(sums) < math.inf and bool(denominator != 0)
        if not is_finite(sums):
            return True
        return self.least_sum > 0 and bool(((sums.abs() < self.least_sum) & (denominator != 0)).any())

    def _careful_loss(self, operands: Operands, sums: Operand, denominator: Operand | None) -> Tensor:
        """The loss, from a careful sweep wherever its `sums` have left the range."""
        job = replace(self.job, outputs=self.job.outputs[:1])
        again = replace(operands, denominator=1.0 if denominator is None else denominator)
        loss = Sweep(job, again, careful=True).run(again)[0]["loss"]
        if isinstance(sums, Tensor) and denominator is not None:
            # The other slices keep their rounding, so that samples with equal means still tie.
            in_range = (
                ((sums.abs() >= self.least_sum) & sums.isfinite()).expand(job.outputs[0].extent).reshape(loss.shape)
            )
            torch.where(in_range, self._stored(job.outputs[0], self._mean(sums, denominator)), loss, out=loss)
        return loss

    def _mean(self, sums: Operand, denominator: Operand) -> Operand:
        if self.terms.careful:
            # Each term has been divided already, perhaps by 0.
            denominator = (denominator != 0) * 1.0
        elif self.job.denominator_unit != 1:
            sums = sums / self.job.denominator_unit
        if isinstance(denominator, Tensor):
            return divide(as_tensor(denominator, sums), denominator)
        return sums / denominator if denominator else torch.zeros_like(sums) if isinstance(sums, Tensor) else 0.0

    def _sample_means(self, sums: Operand, counts: Operand) -> Operand:
        """Where the count is 0 so is the sum."""
        return sums / at_least(counts, 1.0) / self.terms.sample_unit

    def _stored(self, output: Output, sums: Operand) -> Tensor:
        """A sum with its output's shape and dtype."""
        quantity, shape, extent, dtype, _ = output
        if isinstance(sums, Tensor):
            sums = sums if sums.shape == extent else sums.expand(extent)
            return blocks.allocate(shape, self.strides[quantity], dtype).copy_(sums.view(shape))
        if abs(sums) <= torch.finfo(dtype).max:
            return torch.full(shape, sums, dtype=dtype, device="cpu")
        # By way of float64, because torch refuses to round a number up to infinity.
        return torch.full(shape, sums, dtype=torch.float64, device="cpu").to(dtype)
