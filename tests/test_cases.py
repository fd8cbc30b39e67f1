"""Small inputs with their right values, most of them modelled on faults reported against other libraries."""

import json
from pathlib import Path

import pytest
import torch

from fusedloss import functional

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, backend, device):
    first, *rest = (tensor(case[name]) for name in ("losses", "y_pred", "target") if name in case)
    options = {name: tensor(x) if isinstance(x, list) else x for name, x in case["kwargs"].items()}
    function = getattr(functional, case["f"])
    if case.get("raises"):
        with pytest.raises(ValueError):
            function(first, *rest, **options, backend=backend)
        return
    value = function(first.requires_grad_(), *rest, **options, backend=backend)
    torch.testing.assert_close(value, tensor(case["value"]), rtol=1e-5, atol=0, equal_nan=True)
    value.backward(tensor(case["upstream"]) if "upstream" in case else torch.ones_like(value))
    if "grad" in case:
        torch.testing.assert_close(first.grad, tensor(case["grad"]), rtol=1e-5, atol=0, equal_nan=True)
