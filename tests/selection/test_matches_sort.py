"""Every selection finds the cut that a sort finds, exactly, and its value to the promised accuracy."""

import math

import pytest
import torch

from fusedloss.selection import Tail, bracket, cpu

from .data import (
    BRACKET_MIN,
    DTYPES,
    KINDS,
    ONE_BLOCK_MAX,
    TAILS,
    WORST_5_PERCENT,
    Sorted,
    case,
    cuda_sample_positions,
    make_items,
    mask_items,
    misaligned,
)

every_selection = pytest.mark.parametrize("select", ["cuda", "cpu", "torch"], indirect=True)
fast_selections = pytest.mark.parametrize("select", ["cuda", "cpu"], indirect=True)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_selection
@every_dtype
@every_kind
def test_short_inputs(select, kind, dtype):
    for length in (1, 2, 100, 1031):
        items = make_items(kind, length, dtype)
        for tail in TAILS:
            Sorted(items).check(select(items, None, tail), tail)


@fast_selections
@every_dtype
@every_kind
def test_both_sides_of_the_switch_from_short_inputs(select, kind, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "DIRECT_MAX", ONE_BLOCK_MAX)
    for length in (ONE_BLOCK_MAX, ONE_BLOCK_MAX + 1):
        items, by_sort = case(kind, length, dtype)
        for tail in TAILS[:4]:
            by_sort.check(select(items, None, tail), tail)


@pytest.mark.parametrize("select", ["cuda"], indirect=True)
@every_kind
def test_longest_input_without_a_bracket(select, kind):
    items, by_sort = case(kind, BRACKET_MIN - 1, torch.float32)
    by_sort.check(select(items, None, WORST_5_PERCENT), WORST_5_PERCENT)


@pytest.mark.slow
@fast_selections
@every_dtype
@every_kind
def test_shortest_input_with_a_bracket(select, kind, dtype):
    items, by_sort = case(kind, BRACKET_MIN, dtype)
    # The other formats take the tails in turn.
    turn = (list(KINDS).index(kind) + DTYPES.index(dtype)) % 3
    for tail in TAILS[:4] if dtype == torch.float32 else TAILS[turn : turn + 1]:
        by_sort.check(select(items, None, tail), tail)


@fast_selections
@pytest.mark.parametrize("overshoot", [-1, 0, 1, 2])
def test_rank_at_the_edge_of_a_run_of_ties(select, overshoot):
    """The pivots are then two tied values, with a few distinct items between them."""
    items = make_items("random", BRACKET_MIN).gt(1).double()
    ones = int(items[2:].sum())
    items[:2] = torch.tensor([0.25, 0.5])
    tail = Tail(None, ones + 1 + overshoot, exact=False, mean=False)
    value, cut = select(items, None, tail)
    Sorted(items).check((value, cut), tail)
    assert cut[0] == {-1: 1, 0: 0.5, 1: 0.25, 2: 0}[overshoot]


@fast_selections
def test_rank_at_the_edge_of_a_bracket_of_one_value(select):
    """The sample sees only ones, so the first and last of these ranks miss by a single item."""
    positions = (bracket.sample_positions if select is cpu.select_cpu else cuda_sample_positions)(BRACKET_MIN)
    items = make_items("random", BRACKET_MIN)
    items[positions] = 1
    by_sort, above, reached = Sorted(items), int((items > 1).sum()), int((items >= 1).sum())
    for k in (above, above + 1, reached, reached + 1):
        tail = Tail(None, k, exact=False, mean=True)
        by_sort.check(select(items, None, tail), tail)


@every_selection
@every_dtype
def test_any_alignment_and_ragged_end(select, dtype):
    for by in range(1, 16 // dtype.itemsize):
        for length in (1, 3, 7, 8, 15, 17, ONE_BLOCK_MAX + 13):
            items = make_items("random", length, dtype)
            Sorted(items).check(select(misaligned(items, by), None, TAILS[3]), TAILS[3])


@every_selection
@pytest.mark.parametrize("kind", ["random", "infinite", "nan"])
@pytest.mark.parametrize("kept_fraction", [0, 0.003, 0.7])
@pytest.mark.parametrize("length", [0, 1000, ONE_BLOCK_MAX + 1])
def test_masked_items_do_not_count(select, length, kept_fraction, kind):
    items, count, kept = mask_items(make_items(kind, length), kept_fraction)
    for tail in TAILS:
        Sorted(kept).check(select(items, count, tail), tail)


@fast_selections
@pytest.mark.parametrize("kept_fraction", [0, 1e-5, 0.7])
def test_masked_items_do_not_count_in_a_bracket(select, kept_fraction):
    items, count, kept = mask_items(make_items("infinite", BRACKET_MIN + 5), kept_fraction)
    by_sort = Sorted(kept)
    for tail in (WORST_5_PERCENT, TAILS[3]):
        by_sort.check(select(misaligned(items), count, tail), tail)


@every_selection
def test_no_items(select):
    for tail in TAILS:
        Sorted(torch.empty(0)).check(select(torch.empty(0), None, tail), tail)


@every_selection
@pytest.mark.parametrize("exact", [False, True])
def test_rounding_in_alpha_times_n_takes_no_extra_item(select, exact):
    items = torch.tensor([2.0] * 7 + [-math.inf] * 93)
    value, cut = select(items, None, Tail(0.07, None, exact, mean=True))
    assert (value, cut[0]) == (2, 2)


@every_selection
@pytest.mark.parametrize("length", [100, ONE_BLOCK_MAX + 1])
def test_items_are_not_written(select, length):
    items = make_items("random", length)
    select(items, None, WORST_5_PERCENT)
    assert torch.equal(items, make_items("random", length))
