"""Strides, broadcasting, dtypes, and sizes that need several tiles, programs and CPU blocks."""

import mmap

import pytest
import torch
import triton
import triton.language as tl
from fusedloss.kernels.geometry import opaque
from fusedloss.kernels.tiles import decode

from fusedloss.testing import assert_matches_reference

from . import ptx
from .calls import CALLS, COVER, make_call, unaligned
from .families import loss, module
from .test_random_calls import LAYOUTS

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.compiled
@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(("name", "dtype", "call"), COVER, ids=str)
def test_a_cover_of_losses_dtypes_and_calls(name, dtype, call, backend, monkeypatch):
    criterion, inputs = make_call(name, dtype, call, backend)
    for reverse, upstream in ((False, 1.0), (True, 64.0)):
        monkeypatch.setattr(ptx.settings, "reverse", reverse)
        assert_matches_reference(criterion, **inputs, upstream=upstream)


@pytest.mark.parametrize("call", CALLS)
def test_each_call_of_the_cover(call, engine):
    criterion, inputs = make_call("huber", torch.bfloat16, call, engine)
    assert_matches_reference(criterion, **inputs)


def test_one_plan_with_changing_alignment(engine):
    y_pred, target = torch.randn(2, 10_000)
    huber = module("huber", backend=engine)
    for first, second in [(y_pred, target), (unaligned(y_pred), target), (y_pred, unaligned(target)), (y_pred, target)]:
        for upstream in torch.tensor([1.0, 2.0]):
            assert_matches_reference(huber, first, second, upstream=upstream)


def spread_out(x, strides):
    """`x` with these strides, in memory that takes up room only where it is touched."""
    size = (sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True)) + 1) * x.element_size()
    no_reserve = 0x4000
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("stride", [2**26, 2**29 - 1, 2**30 - 1, 2**30, 2**30 + 1, 2**31 - 8, 2**31, 2**32 + 8, 2**34])
@pytest.mark.parametrize("shape", [(3,), (3, 1024), (5, 40)], ids=str)
def test_strides_near_the_limits_of_32_bits(shape, stride, engine, device):
    if device.type != "cpu":
        pytest.skip("only host memory can be left unmapped between the rows")
    y_pred, target = torch.randn(2, *shape)
    assert_matches_reference(module("huber", backend=engine), y_pred, spread_out(target, (stride, 1)[: len(shape)]))


@pytest.mark.parametrize("size", [2**30 + 1, 2**31 + 1, 2**32 - 1])
def test_sizes_near_the_limits_of_32_bits_reach_the_kernel_intact(size, device):
    @triton.jit
    def echo(out, encoded):
        tl.store(out, decode(encoded[0], 1))

    out = torch.zeros(1, dtype=torch.int64)
    echo[(1,)](out, (opaque(size),))
    assert out.item() == size


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(9001,), (3, 5, 8, 72), (700, 3)], ids=str)
def test_layouts(shape, layout, engine):
    y_pred, target = LAYOUTS[layout](torch.randn(shape)), torch.randn(shape)
    before = y_pred.clone(), target.clone()
    assert_matches_reference(module("huber", backend=engine), y_pred, target)
    assert_matches_reference(module("huber", reduction="none", backend=engine), y_pred, target)
    assert torch.equal(y_pred, before[0]) and torch.equal(target, before[1])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dim", [None, 0, 1, (1, 2, 3), (0, 2, 3), (0, 1), -1])
@pytest.mark.parametrize("engine", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
def test_every_reduction_with_parameters_per_channel(dim, channels_last, engine, small_tiles):
    y_pred, target = torch.randn(2, 5, 3, 4, 9)
    if channels_last:
        y_pred = y_pred.contiguous(memory_format=torch.channels_last)
    alpha, scale = torch.tensor([0.0, 1.5, -2]).view(1, 3, 1, 1), torch.rand(5, 1, 1, 1) + 0.5
    barron = lambda *inputs, **options: loss("barron", *inputs, **options, dim=dim, backend=engine)  # noqa: E731
    variables = (x.requires_grad_() for x in (target, alpha, scale))
    weights = torch.rand(1, 3, 4, requires_grad=True)
    assert_matches_reference(barron, y_pred, *variables, mask=torch.rand(5, 1, 4, 9) < 0.8, weights=weights)


@pytest.mark.parametrize("shapes", [((3, 70, 1), (3, 1, 70)), ((1, 90), (50, 90)), ((1, 1), (40, 70))], ids=str)
def test_broadcast_inputs(shapes, engine):
    y_pred, target = (torch.randn(shape, requires_grad=True) for shape in shapes)
    assert_matches_reference(module("quantile_huber", backend=engine), y_pred, target, upstream=3.0)


HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("first", "second", "elementwise", "reduced"),
    [
        (HALF, HALF, HALF, SINGLE),
        (HALF, BRAIN, SINGLE, SINGLE),
        (BRAIN, SINGLE, SINGLE, SINGLE),
        (BRAIN, DOUBLE, DOUBLE, DOUBLE),
        (HALF, torch.int64, HALF, SINGLE),
        (SINGLE, torch.uint8, SINGLE, SINGLE),
    ],
    ids=str,
)
def test_dtypes(first, second, elementwise, reduced, backend):
    y_pred, target = torch.randn(37).to(first), (torch.rand(37) * 9).to(second)
    weights = torch.rand(37, dtype=DOUBLE)
    for reduction, dtype in (("none", elementwise), ("mean", reduced)):
        cauchy = module("cauchy", reduction=reduction, backend=backend)
        assert cauchy(y_pred, target, weights=weights).dtype == dtype
        assert_matches_reference(cauchy, y_pred, target, weights=weights)


def test_results_keep_the_layout_of_y_pred(engine):
    y_pred = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    value = loss("mse", y_pred, torch.randn(2, 3, 4, 5), reduction="none", backend=engine)
    assert value.stride() == torch.autograd.grad(value.sum(), y_pred)[0].stride() == y_pred.stride()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1)], ids=str)
def test_scalars_and_empty_tensors(family, shape, backend):
    y_pred = torch.ones(shape, requires_grad=True)
    value = loss(family, y_pred, torch.zeros(shape), backend=backend)
    value.backward()
    curves, r = module(family, backend="torch"), -y_pred.detach()
    torch.testing.assert_close((value, y_pred.grad), (curves.rho(r).sum(), -curves.psi(r)))


def test_lazily_negated_and_zero_tensors(backend):
    negated = torch.complex(torch.zeros(2), torch.tensor([1.0, 2.0])).conj().imag
    y_pred = torch.ones(2, requires_grad=True)
    if backend == "triton":
        with pytest.raises(ValueError, match="lazily negated"):
            loss("mse", y_pred, negated, backend=backend)
        negated = negated.resolve_neg()
    value = loss("mse", y_pred, negated, backend=backend)
    value.sgn().backward()
    assert value.item() == 6.5 and y_pred.grad.tolist() == [0, 0]
