"""`assert_matches_reference` on a head."""

import pytest
import torch

import fusedloss
from fusedloss.features.head.products import Products
from fusedloss.testing import assert_matches_reference, deviations

from .calls import draw


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 22])
def test_a_right_head_passes(dtype, rows):
    head, call = (
        fusedloss.LinearLoss(3, 20, fusedloss.AdaptiveRobustLoss()).to(dtype),
        draw((rows, 20), dtype, mask=(rows, 20)),
    )
    found = deviations(head, call["hidden"], call["target"], call["mask"], upstream=256.0)
    names = ["value", "loss.latent_alpha", "loss.latent_scale", "hidden", "weight", "bias"]
    assert [x.name.removeprefix("gradient of ") for x in found] == names and all(x.passed for x in found)
    assert head.weight.grad is None


def test_under_autocast_with_a_module_of_torch_s_and_a_frozen_weight():
    head, call = (
        fusedloss.LinearLoss(3, 20, torch.nn.L1Loss(), bias=False).requires_grad_(False),
        draw(dtype=torch.float32),
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_reference(head, call["hidden"], call["target"], weights=torch.rand(22))


def test_a_wrong_sum_is_found(monkeypatch):
    add = Products.add
    monkeypatch.setattr(Products, "add", lambda self, *arguments: add(self, *arguments[:-1], True))
    head, call = fusedloss.LinearLoss(3, 20, fusedloss.CauchyLoss()), draw(dtype=torch.float32)
    with pytest.raises(AssertionError, match="gradient of weight at index"):
        assert_matches_reference(head, call["hidden"], call["target"])
