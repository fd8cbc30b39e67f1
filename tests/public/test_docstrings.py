"""Every public name has an example, and it runs."""

import doctest
import inspect

import pytest
import torch

import fusedloss

NAMESPACES = [
    fusedloss.functional,
    fusedloss.losses,
    fusedloss.nn,
    fusedloss.nn.functional,
    fusedloss.special,
    fusedloss.testing,
]
PUBLIC = [(space, name) for space in NAMESPACES for name in space.__all__ if not inspect.ismodule(getattr(space, name))]


@pytest.mark.parametrize(("space", "name"), PUBLIC, ids=[f"{space.__name__}.{name}" for space, name in PUBLIC])
def test_example(space, name):
    names = vars(space) | {"torch": torch, "fusedloss": fusedloss}
    example = doctest.DocTestParser().get_doctest(getattr(space, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
