"""Each row of a batch gets what a sort of that row gives, for every window and every method."""

import math

import pytest
import torch

from fusedloss.selection import Median, Tail, Trim

from .data import (
    BRACKET_MIN,
    DTYPES,
    KINDS,
    MASKS,
    MIDDLES,
    MISSES,
    ONE_BLOCK_MAX,
    SHORT_MAX,
    TAILS,
    VERY_LONG_MIN,
    WINDOWS,
    WORST_HALF,
    Sorted,
    batch_of,
    check_rows,
    cuda_sample_positions,
    make_items,
    misleading_items,
)

cuda_source = pytest.mark.parametrize("select", ["cuda"], indirect=True)
with_the_sort = pytest.mark.parametrize("select", ["cuda", "torch"], indirect=True)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
with_and_without_masks = pytest.mark.parametrize("kept_fractions", [None, MASKS], ids=["whole", "masked"])
ONE_LENGTH_FOR_EACH_METHOD = [100, SHORT_MAX + 1, ONE_BLOCK_MAX + 1, VERY_LONG_MIN]


def check_windows(select, batch, windows):
    items, count, by_sort = batch
    for window in windows:
        check_rows(select(items, count, window), by_sort, window)


def in_turn(windows, dtype):
    """All the windows for float32, and a third of them for each other format."""
    return windows if dtype == torch.float32 else windows[min(DTYPES.index(dtype), 2) :: 3]


@with_the_sort
@every_dtype
@with_and_without_masks
def test_short_rows(select, dtype, kept_fractions):
    for length in (0, 1, 2, 16, 17, 100, SHORT_MAX):
        check_windows(select, batch_of(KINDS, length, dtype, kept_fractions), in_turn(WINDOWS, dtype))


@cuda_source
@every_dtype
@with_and_without_masks
@pytest.mark.parametrize("length", [SHORT_MAX + 1, ONE_BLOCK_MAX + 1])
def test_middling_and_long_rows(select, length, dtype, kept_fractions):
    check_windows(select, batch_of(KINDS, length, dtype, kept_fractions), in_turn(TAILS[:4] + MIDDLES, dtype))


@cuda_source
@pytest.mark.parametrize("length", [33, 64, 65, 129, 257, 2048, 2049, 4096, 4097, ONE_BLOCK_MAX, VERY_LONG_MIN - 1])
def test_every_size_of_team_and_block(select, length):
    check_windows(select, batch_of(["random", "descending"], length, kept_fractions=(1, 0.7)), MIDDLES[:2])


@pytest.mark.slow
@cuda_source
@every_dtype
def test_very_long_rows(select, dtype):
    batch = batch_of(["random", "huge", "saturated", "infinite"], VERY_LONG_MIN + 1, dtype, MASKS[:3])
    check_windows(select, batch, in_turn(TAILS[:2] + MIDDLES[:4], dtype))


@pytest.mark.slow
@cuda_source
@pytest.mark.parametrize("kind", KINDS)
def test_the_middle_of_a_row_that_is_alone(select, kind):
    turn = list(KINDS).index(kind)
    check_windows(select, batch_of([kind], ONE_BLOCK_MAX + 1, DTYPES[turn % 4]), MIDDLES)
    check_windows(select, batch_of([kind], BRACKET_MIN), [MIDDLES[turn % len(MIDDLES)]])


@cuda_source
def test_more_rows_than_a_block_has_teams(select):
    items = make_items("random", 1000 * 5).view(10, 100, 5)
    value, cut = select(items, None, Median())
    assert cut.shape == (10, 100, 6) and torch.equal(value, items.median(-1).values)


@with_the_sort
@pytest.mark.parametrize("length", ONE_LENGTH_FOR_EACH_METHOD)
def test_no_rows(select, length):
    value, cut = select(torch.empty(0, length), None, Median())
    assert (value.shape, cut.shape) == ((0,), (0, 6))


@cuda_source
@pytest.mark.parametrize("length", ONE_LENGTH_FOR_EACH_METHOD)
@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_dropped_items_cost_the_kept_ones_no_digit(select, length, dtype):
    items = make_items("random", 2 * length, dtype).view(2, length) * 1e-30
    items[:, ::11], items[:, 1::11] = torch.finfo(dtype).max, -torch.finfo(dtype).max
    items[1, ::22], items[1, 1::22] = math.inf, -math.inf
    # The window ends right beside them, so the brackets reach them too.
    outer = len(items[0, ::11]), len(items[0, 1::11])
    window = Trim(*[(count + 0.5) / length for count in outer])
    check_rows(select(items, None, window), [Sorted(row) for row in items], window)


@cuda_source
@pytest.mark.parametrize("length", [ONE_BLOCK_MAX + 1, VERY_LONG_MIN])
def test_a_row_whose_bracket_fails_falls_back_alone(select, length):
    positions = cuda_sample_positions(length, rows=4)
    items = torch.stack([make_items("random", length), *[misleading_items(miss, length, positions) for miss in MISSES]])
    check_windows(select, (items, None, [Sorted(row) for row in items]), [WORST_HALF, Trim(0.4, 0.3)])


@cuda_source
def test_each_end_on_each_side_of_each_pivot(select):
    """The sample holds only 1s to 4s, which become the pivots, while each row has other values between them."""
    length, window = 40_000, Trim(0.25, 0.25)
    positions = cuda_sample_positions(length, rows=2)
    unsampled = torch.ones(length, dtype=torch.bool).index_fill(0, positions, False)
    quarter = len(positions) // 4
    sample = torch.tensor([4.0, 3.0, 2.0, 1.0]).repeat_interleave(quarter)
    free, end = length - len(positions), length // 4
    # So many larger items put an end just before, or first in: a pivot, the buffer, the other pivot, and the middle.
    edges = [end - passed + step for passed in (0, quarter, quarter + 5, 2 * quarter + 5) for step in (0, 1)]
    rows = []
    for above in edges:
        for below in edges:
            sizes = torch.tensor([above, 5, free - above - below - 10, 5, below])
            row = torch.empty(length).index_copy(0, positions, sample)
            row[unsampled] = torch.tensor([4.1, 3.1, 2.1, 1.1, 0.1]).repeat_interleave(sizes) + torch.arange(free) / 1e5
            rows.append(row)
    check_windows(select, (torch.stack(rows), None, [Sorted(row) for row in rows]), [window])


@with_the_sort
@pytest.mark.parametrize("length", ONE_LENGTH_FOR_EACH_METHOD[:3])
@every_dtype
def test_a_fraction_in_a_tensor_is_the_number_it_holds(select, length, dtype):
    items, count, _ = batch_of(["random", "periodic"], length, kept_fractions=(1, 0.7))
    upper, lower = torch.tensor([0.1, 0.3], dtype=dtype)
    for in_tensors, in_floats in [
        (Tail(upper, None, True, True), Tail(upper.item(), None, True, True)),
        (Trim(upper, lower), Trim(upper.item(), lower.item())),
    ]:
        torch.testing.assert_close(select(items, count, in_tensors), select(items, count, in_floats), rtol=0, atol=0)


@with_the_sort
@pytest.mark.parametrize("length", ONE_LENGTH_FOR_EACH_METHOD[:3])
def test_a_fraction_out_of_range_makes_everything_nan(select, length):
    items, count, _ = batch_of(["random"] * 2, length, kept_fractions=(1, 0))
    windows = [Tail(alpha, None, False, True) for alpha in torch.tensor([0, -0.1, 1.5, math.inf, math.nan])]
    windows += [Trim(*pair) for pair in torch.tensor([[1, 0], [0, 1], [-0.1, 0], [0.25, 0.75], [0.1, math.nan]])]
    for window in windows:
        assert all(part.isnan().all() for part in select(items, count, window)), window


@with_the_sort
def test_fractions_whose_sum_rounds_to_one_leave_an_item(select):
    items = torch.arange(10.0)
    assert select(items, None, Trim(1 - 1e-15))[0] == 0
    assert select(items, None, Trim(0.0, 1 - 1e-15))[0] == 9
    assert select(items, None, Trim(0.3, 0.7 - 1e-15))[0] == 6
