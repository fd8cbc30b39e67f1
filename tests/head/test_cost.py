"""How many products a head takes, and how much memory."""

import math
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedloss
from bench.suite.timing import weigh
from fusedloss import dispatch, families
from fusedloss.features import pooled
from fusedloss.features.head import chunks
from fusedloss.features.head.layer import Layer
from fusedloss.functional import linear_loss
from fusedloss.problem.inputs import Inputs

from .calls import Products, draw, in_chunks, results, unfused

CPU = torch.device("cpu")
# 2 by 3 chunks.
SHAPE, CHUNKS = (24, 36), 6
HUBER = fusedloss.WeightedHuberLoss()


def usual_chunks():
    return mock.patch.object(chunks, "_trials", [])


def test_three_products_for_each_chunk_whatever_the_upstream_gradient(engine, device):
    call, loss = draw(SHAPE, mask=SHAPE, weights=(24,)), fusedloss.AdaptiveRobustLoss(backend=engine)
    for upstream in (1.0, 1024.0):
        with Products() as products:
            results(linear_loss, call, loss, upstream)
        assert products.count == 3 * CHUNKS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_product_without_gradients(mode):
    call = draw(SHAPE)
    with Products() as products, mode():
        value = linear_loss(**call, loss=HUBER)
    assert products.count == CHUNKS
    torch.testing.assert_close(value, unfused(**call, loss=HUBER))


@pytest.mark.parametrize(("frozen", "each"), [(["weight", "bias"], 2), (["hidden"], 2), (["hidden", "weight"], 1)])
def test_no_product_for_what_is_frozen(frozen, each):
    call = draw(SHAPE)
    for name in frozen:
        call[name].requires_grad_(False)
    with Products() as products:
        results(linear_loss, call, HUBER)
    assert products.count == each * CHUNKS


def beyond(function, call):
    """The peak of a step, beyond its inputs and their gradients."""
    # Earlier calls decide whether a plain loss writes its gradient in forward.
    dispatch.forget()
    found, weight = weigh(lambda: results(function, call, fusedloss.WeightedHuberLoss()), CPU)
    return weight.peak - sum(x.nbytes for x in found)


@pytest.mark.parametrize("mask", [False, True])
def test_the_peak_does_not_grow_with_the_rows(mask):
    with chunks.trying(2**14):
        few, many = (
            beyond(linear_loss, draw((rows, 256), torch.float32, 32, mask=mask and (rows,))) for rows in (256, 4096)
        )
    assert many <= few < 8 * 4 * 2**14


@pytest.mark.parametrize("shared", ["rows", "columns", None])
def test_nor_does_it_with_float64_weights_beside_a_mask(shared):
    """NumPy makes such weights by default. Both sizes fill the blocks in which the engine adds them up."""

    def peak(rows):
        shape = rows, 512
        call = draw(
            shape, torch.float32, 4, mask=shape, weights={"rows": (1, 512), "columns": (rows,)}.get(shared, shape)
        )
        return beyond(linear_loss, call | {"weights": call["weights"].double()})

    with chunks.trying(2**16):
        assert peak(4096) <= peak(2048)


def test_the_peak_for_a_wide_head():
    """Plain code, compiled or not, holds at least the whole prediction."""
    call = draw((8192, 16_384), torch.float32, 128, target=(1, 16_384))
    with usual_chunks():
        assert beyond(linear_loss, call) < 8192 * 16_384 * 4 / 40


def test_no_temporary_has_the_size_of_the_weight():
    call = draw((256, 8192), torch.float32, 64)
    with chunks.trying(2**14):
        assert beyond(linear_loss, call) < call["weight"].nbytes / 4
        with torch.autocast("cpu", torch.bfloat16):
            assert beyond(linear_loss, call) < call["weight"].nbytes / 4


def test_what_waits_for_backward():
    call = draw((256, 256), torch.float32, 16)
    gradients = sum(call[name].nbytes for name in ("hidden", "weight", "bias"))
    with chunks.trying(2**13):
        assert gradients <= weigh(lambda: linear_loss(**call, loss=HUBER), CPU)[1].held < gradients + 100
        assert weigh(lambda: checkpoint(linear_loss, *call.values(), HUBER, use_reentrant=False), CPU)[1].held < 6000
        call["weight"].requires_grad_(False)
        assert weigh(lambda: linear_loss(**call, loss=HUBER), CPU)[1].held < gradients - call["weight"].nbytes + 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 64), (2048, 16), (16, 2048), (256, 256)])
@pytest.mark.parametrize("features", [4, 24, 96, 512])
def test_chunks_are_used_only_where_they_save_memory(shape, features, dtype):
    call = draw(shape, dtype, features)
    with chunks.trying(4096), fusedloss.explain() as calls:
        ours = beyond(linear_loss, call)
    plain = beyond(unfused, call)
    assert ours < plain if calls[0].loss == "linear_huber" else ours <= plain + 8


@pytest.mark.parametrize(
    ("shape", "features"), [((12, 12), 1), ((100, 8), 32), ((0, 20), 3), ((30, 0), 3), ((30, 20), 0)]
)
def test_small_narrow_and_empty_heads_are_not_cut(shape, features):
    call = draw(shape, features=features)
    with in_chunks(False), Products() as products:
        found = results(linear_loss, call, HUBER)
    assert products.count <= 3 and all(map(torch.equal, found, results(unfused, call, HUBER)))


@pytest.mark.parametrize("shape", [(8192, 16_384), (7, 1171, 50_257), (3, 10**8), (10**7, 99), (8193, 8193)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_s_chunks_are_large_and_aligned(shape, dtype):
    hidden, weight = torch.empty(*shape[:-1], 8, device="meta"), torch.empty(shape[-1], 8, device="meta")
    layer, room = Layer(hidden, weight, None, dtype), 2**22 if dtype == torch.float32 else 2**26
    with usual_chunks():
        heights = [hidden[rows].numel() // 8 for rows in chunks.rows(layer)]
        widths = [len(weight[columns]) for columns in chunks.columns(layer)]
    assert (sum(heights), sum(widths)) == (math.prod(shape[:-1]), shape[-1])
    assert room / 4 <= heights[0] * widths[0] <= room and not any(width % 64 for width in widths[:-1])


@pytest.mark.parametrize(("features", "chunk"), [(511, (1024, 256)), (512, (2048, 1024))])
def test_the_cpu_s_chunks_are_larger_with_many_inputs(features, chunk):
    hidden, weight = torch.empty(()).expand(2, 4096, features)
    layer = Layer(hidden, weight, None, torch.float32)
    with usual_chunks():
        assert (len(hidden[next(chunks.rows(layer))]), len(weight[next(chunks.columns(layer))])) == chunk


def test_a_group_scales_float64_weights_at_their_own_size():
    call = draw((2048, 512), torch.float32, 4, mask=(2048, 512), weights=(1, 512))
    # The largest weight is masked everywhere, and must not set the scale.
    call["mask"][:, 0], weights = False, call["weights"].double() * 1e-200
    weights[0, 0] = 1e200
    inputs = Inputs(call["target"], call["target"], call["mask"], weights, "weights", ())
    problem = dispatch.check(families.MSE, inputs, "mean", None, "auto")
    (scaled, _), weight = weigh(lambda: pooled._scaled_weights(problem, call["mask"], weights), CPU)
    assert 0.5 < scaled[0, 1:].max() <= 1 and weight.peak < 8 * weights.nbytes
