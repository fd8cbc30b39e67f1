"""Trimmed means, tails within slices and fractions that are tensors, against a sort of each row and against SciPy."""

import math
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fusedloss
from fusedloss import CVaRLoss, TrimmedLoss
from fusedloss.functional import cvar, robust_scale, trimmed_mean
from fusedloss.kernels import device as launcher

from ..families import INF
from ..selection.emulation import emulated_cuda

pytestmark = pytest.mark.usefixtures("device")


def kept_by_sorting(row, start, stop):
    """The mean from position `start` to `stop` of the descending row. Ties are averaged first, so that they share."""
    if not len(row):
        return row.sum()
    values, groups = row.detach().unique(return_inverse=True)
    tied = torch.zeros_like(values).index_add(0, groups, row) / groups.bincount()
    return tied[groups.sort(descending=True).values[start:stop]].mean()


def tail_of(row, alpha):
    return kept_by_sorting(row, 0, math.ceil(Fraction(str(alpha)) * len(row)))


def middle_of(row, trim, lower=0):
    dropped = [math.floor(Fraction(str(fraction)) * len(row)) for fraction in (trim, lower)]
    return kept_by_sorting(row, dropped[0], len(row) - dropped[1])


def by_rows(of_row, items, mask, dim):
    axes = list(range(items.dim())) if dim is None else [dim] if isinstance(dim, int) else list(dim)
    mask = torch.ones_like(items, dtype=torch.bool) if mask is None else mask.expand_as(items)
    items, mask = (x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)) for x in (items.double(), mask))
    rows = zip(items.flatten(0, -2), mask.flatten(0, -2), strict=True) if items.dim() > 1 else [(items, mask)]
    return torch.stack([of_row(row[kept]) for row, kept in rows]).view(items.shape[:-1])


def assert_same(found, expected, variables):
    upstream = torch.randn_like(found)
    torch.testing.assert_close(found, expected.to(found.dtype))
    torch.testing.assert_close(
        torch.autograd.grad(found, variables, upstream), torch.autograd.grad(expected, variables, upstream.double())
    )


@st.composite
def ranked_calls(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 12]), min_size=1, max_size=3))
    axes = draw(st.permutations(range(len(shape))))
    return {
        "shape": shape,
        "order": draw(st.permutations(range(len(shape)))),
        "dim": draw(st.sampled_from([None, -1, *(tuple(axes[: i + 1]) for i in range(len(shape)))])),
        "mask_shape": draw(st.none() | st.tuples(*(st.sampled_from([size, size, 1]) for size in shape))),
        "dtype": draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])),
        "ties": draw(st.booleans()),
        "fractions": draw(st.sampled_from([(0.1, 0), (0.25, 0.25), (0.3, 0.6), (0, 0.4), (0.5,), (0.2,), (1,)])),
        "as_tensors": draw(st.booleans()),
    }


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(call=ranked_calls(), backend=st.sampled_from(["torch", "auto", "triton"]))
def test_any_layout_matches_a_sort_of_each_row(call, backend):
    torch.manual_seed(0)
    order, dim, fractions = call["order"], call["dim"], call["fractions"]
    losses = torch.randn([call["shape"][axis] for axis in order]).movedim(tuple(range(len(order))), order)
    losses = (losses.round() if call["ties"] else losses).to(call["dtype"]).requires_grad_()
    mask = None if call["mask_shape"] is None else torch.rand(call["mask_shape"]) < 0.7
    first, *rest = [torch.tensor(float(x)) if call["as_tensors"] else x for x in fractions]
    function, of_row = (partial(trimmed_mean, lower=rest[0]), middle_of) if rest else (cvar, tail_of)
    found = function(losses, first, mask, dim=dim, backend=backend)
    assert_same(found, by_rows(lambda row: of_row(row, *fractions), losses, mask, dim), losses)


@pytest.mark.parametrize(("shape", "dim"), [((3, 2**18 + 5), 1), ((300, 1000), 0), ((40, 9000), 1)], ids=str)
def test_rows_that_span_and_share_the_cpu_engines_blocks(shape, dim):
    with torch.device("cpu"):
        losses = torch.randn(shape).mul(300).round().requires_grad_()
        found = trimmed_mean(losses, 0.1, lower=0.2, dim=dim)
        assert_same(found, trimmed_mean(losses, 0.1, lower=0.2, dim=dim, backend="torch").double(), losses)


@pytest.mark.parametrize("proportion", [0, 0.1, 0.25, 0.49])
def test_matches_scipy(proportion, backend):
    losses = torch.randn(7, 53, dtype=torch.float64).pow(3)
    for dim in (None, 0, 1):
        found = trimmed_mean(losses, proportion, lower=proportion, dim=dim, backend=backend)
        np.testing.assert_allclose(found.cpu(), scipy.stats.trim_mean(losses.cpu(), proportion, dim), rtol=1e-13)


@pytest.mark.parametrize("trim", [0.29, np.float32(0.29), torch.tensor(0.29), 1 - 0.71], ids=repr)
def test_float_error_moves_no_count(trim, backend):
    assert trimmed_mean(torch.arange(100.0), trim, backend=backend) == 35
    assert trimmed_mean(torch.arange(100.0), 0, lower=trim, backend=backend) == 64


@pytest.mark.parametrize(
    ("losses", "options", "value", "gradient"),
    [
        ([INF, 1, 3, -INF], {"trim": 0.25, "lower": 0.25}, 2, [0, 0.5, 0.5, 0]),
        ([INF, 1, 3, 5], {"trim": 0.25}, 3, [0, 1 / 3, 1 / 3, 1 / 3]),
        ([INF, INF, 1, 3], {"trim": 0.25}, INF, [1 / 6, 1 / 6, 1 / 3, 1 / 3]),
        ([-INF, 1, 7, 9], {"trim": 0.4, "mask": [1, 1, 1, 0]}, -INF, [0.5, 0.5, 0, 0]),
        ([INF, INF, 1, -INF], {"trim": 0.25}, math.nan, [1 / 6, 1 / 6, 1 / 3, 1 / 3]),
        ([INF, 1, -INF, 2], {"trim": 0}, math.nan, [0.25] * 4),
        ([2, 2, 2, 2], {"trim": 0.25, "lower": 0.5}, 2, [0.25] * 4),
        ([math.nan, 1, 2, 3], {"trim": 0.5}, math.nan, [math.nan] * 4),
        ([math.nan, 1, 2], {"trim": 0.5, "mask": [0, 1, 1]}, 1, [0, 1, 0]),
        ([math.nan, 1], {"trim": 0.5, "mask": [0, 0]}, 0, [0, 0]),
        ([3e38, 3e38, 3.2e38], {"trim": 0.4}, 3e38, [0.5, 0.5, 0]),
        ([[math.nan, 1], [4, 2]], {"trim": 0.5, "dim": 1}, [math.nan, 2], [[math.nan] * 2, [0, 1]]),
        ([[], []], {"trim": 0.5, "dim": 1}, [0, 0], [[], []]),
        ([[], []], {"trim": 0.5, "dim": 0}, [], [[], []]),
        ([], {"trim": 0.5}, 0, []),
        (4, {"trim": 0.5, "dim": 0}, 4, 1),
    ],
    ids=str,
)
def test_edges(losses, options, value, gradient, backend):
    losses = torch.tensor(losses, dtype=torch.float32, requires_grad=True)
    options = {name: torch.tensor(x) if name == "mask" else x for name, x in options.items()}
    found = trimmed_mean(losses, **options, backend=backend)
    found.sum().backward()
    expected = torch.tensor(value, dtype=torch.float32), torch.tensor(gradient, dtype=torch.float32)
    torch.testing.assert_close((found, losses.grad), expected, equal_nan=True)


@pytest.mark.parametrize("bad", [-0.1, 1.5, math.nan])
def test_a_tensor_fraction_out_of_range_gives_nan(bad, backend):
    for function in (cvar, trimmed_mean):
        assert function(torch.randn(9), torch.tensor(bad), backend=backend).isnan()
        assert function(torch.randn(2, 9), torch.tensor(bad), dim=1, backend=backend).isnan().all()


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("over", ["sample", "element", "within_sample"])
@pytest.mark.parametrize(("build", "of_row"), [(TrimmedLoss, middle_of), (CVaRLoss, tail_of)])
def test_modules_rank_their_items(build, of_row, over, bare, backend):
    y_pred, weights = torch.randn(12, 2, 9, requires_grad=True), torch.rand(12, 2).add(0.1).requires_grad_()
    mask = torch.rand(12, 2, 9) < (2 if bare else 0.7)
    mask[3] = bare
    target = torch.randn(12, 2, 9).masked_fill(~mask, math.nan)
    terms = (1 if bare else weights[..., None]) * torch.where(mask, target - y_pred, 0).square()
    of_row, valid = partial(of_row, **{"trim" if build is TrimmedLoss else "alpha": 0.3}), mask.any((1, 2))
    if over == "sample":
        expected = by_rows(of_row, terms.sum((1, 2)) / mask.sum((1, 2)).clamp(min=1), valid, None)
    else:
        expected = by_rows(of_row, terms, mask, (1, 2))[valid].mean() if over != "element" else of_row(terms[mask])
    found = build(0.3, over=over, backend=backend)(y_pred, target, *([] if bare else [mask, weights]))
    assert_same(found, expected.double(), [y_pred] if bare else [y_pred, weights])


def test_within_sample_at_its_limits(backend):
    r = torch.tensor([[1.0, 5.0], [3.0, 2.0]])
    worst = partial(CVaRLoss, 0.5, "mae", over="within_sample", backend=backend)
    assert worst(reduction="sum")(r, 0 * r) == 5 + 3
    assert worst()(r[0], 0 * r[0]) == 3 and worst()(r[0, 1], 0 * r[0, 1]) == 5
    assert worst()(r, 0 * r, r > 9) == worst()(r[:0], r[:0]) == worst()(r[:, :0], r[:, :0]) == 0
    assert worst()(r.double() * 3e307, 0 * r).item() == pytest.approx(12e307)


@pytest.mark.parametrize("over", ["sample", "element", "within_sample"])
def test_a_dropped_infinite_residual_gives_no_gradient(over, backend):
    y_pred = torch.tensor([[INF, 1.0], [1.0, 2.0]], requires_grad=True)
    value = TrimmedLoss(0.5, over=over, backend=backend)(y_pred, torch.zeros(2, 2))
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(value, y_pred, retain_graph=True, create_graph=create_graph)
        assert value.isfinite() and gradient.isfinite().all() and gradient[0, 0] == 0 and gradient[1, 0] > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("over", ["sample", "element", "within_sample"])
@pytest.mark.parametrize(("residual", "weight"), [(INF, 1.0), (3.0, INF)])
def test_neither_factor_of_a_dropped_infinite_item_gets_a_gradient(residual, weight, over, dtype, backend):
    def gradients(residual, weight, create_graph):
        y_pred = torch.tensor([[residual, 1.0], [1.5, 2.0]], dtype=dtype, requires_grad=True)
        weights = torch.tensor([[weight, 1.0], [1.0, 1.0]], dtype=dtype, requires_grad=True)
        value = TrimmedLoss(0.5, over=over, backend=backend)(y_pred, torch.zeros_like(y_pred), weights=weights)
        return torch.autograd.grad(value, [y_pred, weights], create_graph=create_graph)

    for create_graph in (False, True):
        torch.testing.assert_close(gradients(residual, weight, create_graph), gradients(9.0, 1.0, create_graph))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(TrimmedLoss(0.4), [[0, 3, 6], [0, 0.5, 2]]), (CVaRLoss(0.4), [[INF, 0, 6], [INF, 0, 2]])],
    ids=["dropped", "kept"],
)
def test_an_exported_loss_differentiates_an_infinite_item(loss, expected):
    y_pred, weights = torch.tensor([INF, 1.0, 2.0], requires_grad=True), torch.full((3,), 3.0, requires_grad=True)
    inputs = y_pred, torch.zeros(3), None, weights
    value = torch.export.export(loss, inputs).module()(*inputs)
    assert value == loss(*inputs)
    assert [x.tolist() for x in torch.autograd.grad(value, [y_pred, weights])] == expected


def test_a_call_replaces_the_fraction_and_the_bases_parameter():
    r = torch.tensor([1.0, 2.0, 3.0, 40.0])
    assert TrimmedLoss(0.0, "huber")(r, 0 * r, trim=torch.tensor(0.5), delta=9.0) == (0.5 + 2) / 2
    stored = TrimmedLoss(0.0)
    stored.load_state_dict(TrimmedLoss(torch.tensor(0.5)).half().state_dict())
    assert stored(r, 0 * r) == (1 + 4) / 2


CALLS = {
    "rows": lambda x, backend: cvar(x.square(), 0.4, x > -1, dim=0, tail="exact", backend=backend).square().sum(),
    "both ends": lambda x, backend: trimmed_mean(x.sin(), 0.2, lower=0.4, dim=1, backend=backend).square().sum(),
    "samples": lambda x, backend: TrimmedLoss(0.3, "cauchy", backend=backend)(x, x.new_ones(1, 1)),
    "within": lambda x, backend: TrimmedLoss(0.3, "cauchy", over="within_sample", backend=backend)(x, 0 * x, x > -1),
}


@pytest.mark.parametrize("name", CALLS)
def test_higher_and_forward_derivatives(name, backend):
    call, x = partial(CALLS[name], backend=backend), torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, x, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_checkpointing_keeps_the_ranking_and_its_ties(name, backend):
    call, x = partial(CALLS[name], backend=backend), torch.randn(8, 10).round().requires_grad_()
    found = checkpoint(call, x, use_reentrant=False)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x)) for y in (found, call(x))), rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_over_the_inputs_and_the_fraction(compiled):
    def both(x, trim):
        return trimmed_mean(x, trim, x > -1, dim=0) + robust_scale(x, x.new_ones(1, 1), dim=0)[0]

    batched, x, trims = torch.vmap(both), torch.randn(3, 10, 2), torch.tensor([0.0, 0.2, 0.5])
    found = (torch.compile(batched, backend="aot_eager", fullgraph=True) if compiled else batched)(x, trims)
    torch.testing.assert_close(found, torch.stack(list(map(both, x, trims))))


def test_one_compilation_serves_a_schedule(backend):
    torch.compiler.reset()
    trimmed = TrimmedLoss(torch.tensor(0.0), "huber", over="within_sample", backend=backend)

    def step(y_pred, target, alpha):
        delta = 1.345 * robust_scale(y_pred, target, target > -1, dim=1, backend=backend)
        worst = cvar(y_pred, alpha, dim=0, backend=backend).sum()
        return trimmed(y_pred, target, target > -1, delta=delta) + worst

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for i, fraction in enumerate([0.1, 0.3, 0.7]):
        trimmed.trim.fill_(fraction)
        inputs = torch.randn(10, 20, requires_grad=True), torch.randn(10, 20), torch.tensor(fraction)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_same(compiled(*inputs), step(*inputs).double(), inputs[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_keeps_the_kernels(dynamic):
    def step(x):
        ranked = [CALLS[name](x, "triton") for name in ("both ends", "samples", "within")]
        return sum(ranked) * robust_scale(x, x.new_ones(1, 1), backend="triton") + cvar(x, k=2, backend="triton")

    def launches(function):
        with mock.patch.object(launcher, "launch", wraps=launcher.launch) as launch:
            value = function(x)
            return value, torch.autograd.grad(value, x), launch.call_count

    torch.compiler.reset()
    x = torch.randn(6, 10, requires_grad=True)
    found = launches(torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=dynamic))
    assert found[2] >= 7
    torch.testing.assert_close(found, launches(step))


def test_batches_through_the_cuda_library():
    with torch.device("cpu"), emulated_cuda() as controls:
        x = torch.randn(5, 300).round(decimals=1).requires_grad_()
        calls = [*CALLS.values(), lambda x, backend: trimmed_mean(x, torch.tensor(0.1), backend=backend)]
        for call in [*calls, lambda x, backend: robust_scale(x, -x, x > 0, dim=0, backend=backend) * x]:
            before = controls.launches
            assert_same(call(x, "auto"), call(x, "torch").double(), x)
            assert controls.launches > before


def test_an_exported_program_needs_only_torch_and_takes_any_batch():
    class Step(torch.nn.Module):
        def forward(self, x):
            return CALLS["within"](x, "auto") * robust_scale(x, -x, dim=1).sum()

    example, x = torch.randn(4, 10, device="cpu"), torch.randn(7, 10, device="cpu", requires_grad=True)
    program = torch.export.export(Step(), (example,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert "ops.fusedloss" not in program.graph_module.code
    assert_same(program.module()(x), Step()(x).double(), x)


def test_explain_lists_each_call_once():
    x = torch.randn(4, 6, device="cpu")
    with fusedloss.explain() as calls:
        TrimmedLoss(over="within_sample")(x, -x, x > 0)
        cvar(x, 0.5)
        robust_scale(x, -x, backend="torch")
    found = [(call.loss, call.engine) for call in calls]
    assert found == [("trimmed_mean_of_mse", "cpu"), ("cvar", "cpu"), ("robust_scale", "reference")]
