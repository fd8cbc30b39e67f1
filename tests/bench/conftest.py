import pytest

from bench.suite.topics import wrapped


@pytest.fixture(autouse=True)
def no_world_is_left():
    """Some cases start a process group, which the tests elsewhere must not find."""
    yield
    wrapped.leave_world()
