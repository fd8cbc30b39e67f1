"""Each real workload is one call that equals the plain torch it replaces."""

import pytest
import torch

from bench.suite.workloads import WORKLOADS


def assert_equal_to_plain(workload, backend):
    y_pred = workload.inputs[0]
    ours, plain = workload.ours(*workload.inputs, backend=backend), workload.plain(*workload.inputs)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=0)
    upstream = torch.linspace(0.5, 2, plain.numel(), dtype=plain.dtype, device=plain.device).view(plain.shape)
    (found,), (expected,) = (torch.autograd.grad(value, y_pred, upstream) for value in (ours, plain))
    # Gradients summed over a broadcast axis can cancel, so the error is relative to their typical size.
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5 * expected.abs().mean().nan_to_num().item())
    return ours


@pytest.mark.parametrize("elements", [200, 20_000])
@pytest.mark.parametrize("name", WORKLOADS)
def test_value_and_gradient_equal_plain_torch(name, elements, backend, device):
    assert assert_equal_to_plain(WORKLOADS[name](elements, torch.device(device)), backend).min() > 0


def test_detection_with_no_boxes(backend, device):
    workload = WORKLOADS["detection"](0, torch.device(device))
    assert workload.inputs[0].shape == (0, 4)
    assert assert_equal_to_plain(workload, backend) == 0


def test_detection_with_no_positive_boxes(backend, device):
    workload = WORKLOADS["detection"](200, torch.device(device))
    for tensor in workload.inputs[2:]:
        tensor.zero_()
    assert assert_equal_to_plain(workload, backend) == 0
