"""A head's call, its unfused twin, and ways to watch it."""

import contextlib

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fusedloss
from fusedloss.functional import linear_loss

FEATURES = 3
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def draw(shape=(22, 20), dtype=torch.float64, features=FEATURES, target=None, mask=None, weights=None):
    """The arguments for a prediction of `shape`. The last three are shapes too, and NaN lies under a full mask."""
    sizes = {"hidden": (*shape[:-1], features), "weight": (shape[-1], features), "bias": shape[-1:]}
    call = {name: torch.randn(size).to(dtype).requires_grad_() for name, size in sizes.items()}
    call["target"] = 2 * torch.randn(target or shape).to(dtype)
    if mask:
        call["mask"] = torch.rand(mask) < 0.7
        if mask == call["target"].shape:
            call["target"].masked_fill_(~call["mask"], torch.nan)
    if weights:
        call["weights"] = (2 * torch.rand(weights) - 0.3).clamp(min=0).to(dtype)
    return call


def unfused(hidden, weight, bias, target, loss, mask=None, weights=None, **options):
    return loss(F.linear(hidden, weight, bias), target, mask, weights, **options)


def variables(call, loss):
    return [x for x in (*call.values(), *loss.parameters()) if isinstance(x, torch.Tensor) and x.requires_grad]


def results(function, call, loss, upstream=1.0):
    """The value, and then every gradient."""
    value = function(**call, loss=loss)
    return value.detach(), *torch.autograd.grad(value, variables(call, loss), torch.full_like(value, upstream))


def assert_same(found, expected, tolerance=None):
    """Each is a sum of terms with both signs, so an error is measured against the largest entry."""
    for a, b in zip(found, expected, strict=True):
        allowed = (tolerance or TOLERANCES[b.dtype]) * b.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(a, b, rtol=0, atol=allowed, equal_nan=True)


@contextlib.contextmanager
def in_chunks(expected=True):
    """The block must make one call, which runs in chunks."""
    with fusedloss.explain() as calls:
        yield
    assert [call.loss.startswith("linear_") for call in calls] == [expected]


def check(call, loss, upstream=1.0, tolerance=None):
    with in_chunks():
        found = results(linear_loss, call, loss, upstream)
    assert_same(found, results(unfused, call, loss, upstream), tolerance)
    return found


class Products(TorchDispatchMode):
    """Counts matrix products."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.linear)
        return function(*args, **(kwargs or {}))
