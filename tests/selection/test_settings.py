"""Autocast, the default dtype and the default device change no bit of any selection."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch

from fusedloss.functional import cvar
from fusedloss.selection import across, blocks, bracket, cpu, select_across, select_cpu, select_cuda, select_torch

from .data import DTYPES, TAILS, WORST_HALF, make_items, mask_items

LENGTH = 50_000


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


SETTINGS = [
    *[partial(torch.autocast, "cpu", dtype) for dtype in (torch.bfloat16, torch.float16)],
    *[partial(default_dtype, dtype) for dtype in (torch.bfloat16, torch.float64)],
    partial(torch.device, "meta"),
]


def assert_unaffected(call):
    expected = call()
    for setting in SETTINGS:
        with setting():
            found = call()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=partial("{}: {}".format, setting))


def select_in_a_group_of_one(items, count, tail):
    with mock.patch.object(across.dist, "all_reduce"):
        return select_across(items, count, tail, None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("selection", [select_cpu, select_torch, select_cuda, select_in_a_group_of_one])
def test_every_selection(request, selection, dtype):
    if selection is select_cuda:
        request.getfixturevalue("standin")
    for length, kind in [(0, "random"), (100, "huge"), (LENGTH, "random")]:
        items, count, _ = mask_items(make_items(kind, length, dtype), 0.7)
        assert_unaffected(partial(selection, items, count, TAILS[1]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("steps", [1, bracket.STEPS], ids=["fallback", "bracket"])
@pytest.mark.parametrize("shape", [(LENGTH,), (50, -1), (-1, 10)], ids=str)
def test_the_cpu_on_many_items(dtype, steps, shape, monkeypatch):
    monkeypatch.setattr(cpu, "DIRECT_MAX", LENGTH - 1)
    monkeypatch.setattr(blocks, "BLOCK", LENGTH // 2)
    monkeypatch.setattr(bracket, "STEPS", steps)
    items = make_items("random", LENGTH, dtype).view(shape)
    assert_unaffected(partial(select_cpu, items, None, WORST_HALF))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [100, LENGTH])
def test_cvar_and_its_gradient(length, dtype):
    losses = make_items("random", length, dtype).requires_grad_()

    def step():
        value = cvar(losses, 0.1)
        return value, torch.autograd.grad(value, losses)

    assert_unaffected(step)
