"""The CPU selection's fallback, its memory, and its independence of torch's generator and default device."""

from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fusedloss.selection import cpu, select_cpu

from .data import DTYPES, KINDS, MISSES, WORST_5_PERCENT, WORST_HALF, Sorted, make_items, misleading_items

LENGTH = 300_001


@pytest.fixture
def fallback():
    with mock.patch.object(cpu, "radix_boundary", wraps=cpu.radix_boundary) as spy:
        yield spy


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("miss", MISSES)
def test_a_missed_bracket_falls_back_to_a_radix_select(fallback, miss, dtype):
    items = misleading_items(miss, LENGTH, cpu.sample_positions(LENGTH), dtype)
    Sorted(items).check(select_cpu(items, None, WORST_HALF), WORST_HALF)
    fallback.assert_called_once()


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_data_does_not_miss(fallback, kind):
    for tail in (WORST_5_PERCENT, WORST_HALF):
        select_cpu(make_items(kind, LENGTH), None, tail)
    fallback.assert_not_called()


@pytest.mark.parametrize("miss", [None, "bracket-overflows"])
def test_extra_memory_is_a_sixteenth_of_the_items_and_a_constant(miss):
    length = 2**24
    items = misleading_items(miss, length, cpu.sample_positions(length)) if miss else make_items("random", length)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as recorded:
        select_cpu(items, None, WORST_HALF)
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert 2**20 < held.max() < items.nbytes / 16 + 16 * 2**20


def test_the_global_generator_and_default_device_are_left_out_of_it():
    items = make_items("random", LENGTH)
    state = torch.get_rng_state()
    with torch.device("meta"):
        result = select_cpu(items, None, WORST_HALF)
    Sorted(items).check(result, WORST_HALF)
    assert torch.equal(torch.get_rng_state(), state)
