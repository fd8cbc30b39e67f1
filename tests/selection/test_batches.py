"""Each row of a batch gets what a sort of that row gives, for every window."""

import pytest

from .data import DTYPES, KINDS, WINDOWS, batch_of, check_rows


@pytest.mark.parametrize("select", ["torch"], indirect=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [0, 1, 2, 100])
@pytest.mark.parametrize("kept_fractions", [None, (0.7, 0, 1, 0.03, 0.5)], ids=["whole", "masked"])
def test_short_rows(select, dtype, length, kept_fractions):
    items, count, by_sort = batch_of(KINDS, length, dtype, kept_fractions)
    for window in WINDOWS:
        check_rows(select(items, count, window), by_sort, window)
