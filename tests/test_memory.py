"""However many terms a step has, their early gradients take at most the memory of two predictions."""

import contextlib
import gc
import math
import weakref

import pytest
import torch

import fusedloss
from bench.analysis import traffic
from fusedloss import dispatch, functional
from fusedloss.cpu.arithmetic import BlockArithmetic

from .families import INF
from .interpreter import small_tiles

N = 2**12


@pytest.fixture(autouse=True)
def fresh_hints():
    dispatch.forget()


@pytest.fixture
def held(monkeypatch, engine):
    """A function that counts the live gradients that the engines have allocated, in predictions."""
    allocate, storages = torch.empty_strided, weakref.WeakSet()

    def noted(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        storages.add(tensor.untyped_storage())
        return tensor

    def count():
        if engine == "triton":
            gc.collect()  # Triton's interpreter leaves its arguments in reference cycles.
        return sum(x.nbytes() for x in storages) // (4 * N)

    monkeypatch.setattr(torch, "empty_strided", noted)
    gc.freeze()
    yield count
    gc.unfreeze()


def pair(size=N):
    return torch.randn(size, requires_grad=True), torch.randn(size)


def settled_bytes(step, steps=5):
    """Per element of one prediction, in the last of some steps."""
    for _ in range(steps - 1):
        step()
    return traffic.count(step).requested / N


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("learns_target", [False, True])
def test_many_terms_hold_two_gradients_and_keep_their_bits(engine, learns_target, held):
    y_pred, target = pair()
    variables = [y_pred, target.requires_grad_()] if learns_target else [y_pred]
    for _ in range(2):
        terms = [functional.cauchy_loss(y_pred, target, backend=engine) for _ in range(5)]
        assert held() == 2
        results = [(term, *torch.autograd.grad(term, variables)) for term in reversed(terms)]
        torch.testing.assert_close(results, results[:1] * 5, rtol=0, atol=0)
        del results
        assert held() == 0


@pytest.mark.usefixtures("device")
def test_logged_losses_hold_no_more_and_then_nothing(engine, held):
    (y_pred, target), log, counts = pair(), [], []
    loss = fusedloss.WeightedMSELoss(backend=engine)
    for _ in range(5):
        log += [loss(y_pred, target) for _ in range(3)]
        counts.append(held())
        torch.autograd.grad(loss(y_pred, target), y_pred)
    assert max(counts) == 2
    # One whose gradient was dropped still has a right backward.
    torch.testing.assert_close(torch.autograd.grad(log[0], y_pred)[0], 2 * (y_pred - target) / N)
    gc.disable()
    try:
        log.clear()
        assert held() == 0
    finally:
        gc.enable()


@pytest.mark.interpreted
@pytest.mark.parametrize("coefficients", [(1, 1), (1, 0.1), (0.5, 2, 3, 3, 1)], ids=str)
def test_two_terms_move_12_bytes_and_further_ones_20(coefficients):
    y_pred, target = pair()

    def step():
        sum(c * functional.mse_loss(y_pred, target, backend="triton") for c in coefficients).backward()

    assert settled_bytes(step) == pytest.approx(2 * 12 + 20 * (len(coefficients) - 2), abs=0.3)


@pytest.mark.interpreted
@pytest.mark.parametrize("keeps", [False, True])
def test_logged_losses_leave_the_room_to_the_trained_one(keeps):
    (y_pred, target), log = pair(), []

    def step():
        logged = [functional.l1_loss(y_pred, target, backend="triton") for _ in range(3)]
        log.extend(logged if keeps else ())
        functional.mse_loss(y_pred, target, backend="triton").backward()

    assert settled_bytes(step) == pytest.approx(3 * 8 + 12, abs=0.3)


@pytest.mark.interpreted
def test_a_small_term_takes_no_large_one_s_room():
    small, large = pair(4), pair()

    def step():
        sum(functional.mse_loss(*inputs, backend="triton") for inputs in (small, small, large)).backward()

    assert settled_bytes(step, 2) == pytest.approx(12, abs=0.3)


@pytest.mark.interpreted
def test_a_pipeline_stops_writing_what_would_be_dropped():
    y_pred, target = pair()
    in_flight = [functional.mse_loss(y_pred, target, backend="triton") for _ in range(4)]

    def step():
        for _ in range(6):
            in_flight.append(functional.mse_loss(y_pred, target, backend="triton"))
            in_flight.pop(0).backward()

    assert settled_bytes(step, 3) / 6 < 20


@pytest.mark.parametrize("blocks", [contextlib.nullcontext, small_tiles], ids=["one block", "many"])
@pytest.mark.parametrize("options", [{"reduction": "none"}, {"dim": 1}, {"dim": 0, "reduction": "sum"}], ids=str)
@pytest.mark.parametrize("weighs", [False, True])
def test_slopes_that_forward_left_give_the_bits_of_a_second_evaluation(options, weighs, blocks, monkeypatch):
    y_pred, target = torch.randn(9, 40).T.requires_grad_(), torch.randn(40, 9)
    mask, weights = torch.rand(40, 9) < 0.8, torch.rand(40, 9)
    # An empty row, and one whose weights cancel beside an infinite slope.
    mask[0], mask[1], weights[1], target[1, 0] = False, True, torch.arange(9.0) - 4, INF
    target = target.masked_fill(~mask, math.nan)
    with blocks():
        value = functional.expectile_loss(
            y_pred, target, 0.3, mask=mask, weights=weights if weighs else None, **options
        )
        upstream = torch.randn_like(value)
        upstream[0] = INF
        with monkeypatch.context() as patch:
            patch.setattr(BlockArithmetic, "known_never", None)  # The formula would call this.
            (first,) = torch.autograd.grad(value, y_pred, upstream, retain_graph=True)
        (second,) = torch.autograd.grad(value, y_pred, upstream)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert first.stride() == y_pred.stride() and not first[~mask].any()


@pytest.mark.parametrize("engine", ["auto"])
def test_many_unreduced_terms_hold_two_slopes(held):
    y_pred, target = torch.randn(2, N // 2, requires_grad=True), torch.randn(2, N // 2)
    terms = [functional.cauchy_loss(y_pred, target, dim=1) for _ in range(5)]
    assert held() == 2
    torch.autograd.grad(sum(terms).sum(), y_pred)
    assert held() == 0
