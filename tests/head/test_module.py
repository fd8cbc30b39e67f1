"""`LinearLoss` as a module, and what it and `linear_loss` refuse."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fusedloss
from fusedloss import CauchyLoss, LinearLoss
from fusedloss.functional import linear_loss

from .calls import assert_same, draw, in_chunks


@pytest.mark.parametrize("bias", [True, False])
def test_it_starts_as_a_linear_layer_does_and_loads_that_layer_s_state(bias):
    torch.manual_seed(1)
    linear = nn.Linear(3, 20, bias, dtype=torch.float64)
    torch.manual_seed(1)
    head = LinearLoss(3, 20, CauchyLoss(), bias, dtype=torch.float64)
    torch.testing.assert_close(head.state_dict(), linear.state_dict(), rtol=0, atol=0)
    assert repr(head).startswith(f"LinearLoss(\n  in_features=3, out_features=20, bias={bias}\n  (loss): CauchyLoss(")
    head.load_state_dict(nn.Linear(3, 20, bias).state_dict())


def test_the_state_holds_the_loss_s_own():
    loss = fusedloss.AdaptiveRobustLoss()
    assert list(LinearLoss(3, 20, loss).state_dict()) == ["weight", "bias", *(f"loss.{x}" for x in loss.state_dict())]


def test_from_linear_shares_the_parameters_and_draws_no_random_numbers():
    linear = nn.Linear(3, 20)
    state = torch.get_rng_state()
    head = LinearLoss.from_linear(linear, CauchyLoss())
    assert head.weight is linear.weight and head.bias is linear.bias and torch.equal(state, torch.get_rng_state())
    assert LinearLoss.from_linear(nn.Linear(3, 20, bias=False), CauchyLoss()).bias is None


def test_the_call_and_the_prediction_agree_and_both_run_the_module_s_hooks():
    head, call, seen = LinearLoss(3, 20, CauchyLoss()).double(), draw(mask=(22, 20), weights=(22,)), []
    head.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[0]))
    data = call["target"], call["mask"], call["weights"]
    with in_chunks():
        value = head(call["hidden"], *data, normalize="valid")
    assert_same([value], [head.loss(head.predict(call["hidden"]), *data, normalize="valid")])
    assert len(seen) == 2
    compiled = torch.compile(head.predict, fullgraph=True, backend="eager")
    assert torch.equal(compiled(call["hidden"]), nn.functional.linear(call["hidden"], head.weight, head.bias))


def test_a_loss_with_hooks_is_called():
    call, loss = draw(), CauchyLoss()
    expected = 2 * linear_loss(**call, loss=loss)
    loss.register_forward_hook(lambda module, arguments, value: 2 * value)
    assert_same([linear_loss(**call, loss=loss)], [expected])


@pytest.mark.parametrize("module", [nn.HuberLoss, fusedloss.nn.HuberLoss])
def test_a_module_of_torch_s_with_hooks_is_called(module):
    call, loss = draw(), module()
    expected = 2 * linear_loss(**call, loss=loss)
    loss.register_forward_hook(lambda module, arguments, value: 2 * value)
    assert_same([linear_loss(**call, loss=loss)], [expected])
    with pytest.raises(TypeError, match=r"loss has forward hooks.* takes no mask"):
        linear_loss(**call, loss=loss, mask=torch.ones(22))


@pytest.mark.parametrize(
    ("hidden", "kind"), [([1.0] * 3, TypeError), (torch.zeros(4), ValueError), (torch.zeros(3).double(), TypeError)]
)
def test_an_error_of_predict_names_the_argument(hidden, kind):
    with pytest.raises(kind, match="hidden"):
        LinearLoss(3, 20, CauchyLoss()).predict(hidden)


def test_a_parametrized_weight():
    head, call = nn.utils.parametrizations.weight_norm(LinearLoss(3, 20, CauchyLoss()).double()), draw()
    with in_chunks():
        found = torch.autograd.grad(head(call["hidden"], call["target"]), list(head.parameters()))
    value = head.loss(head.predict(call["hidden"]), call["target"])
    assert_same(found, torch.autograd.grad(value, list(head.parameters())))


def test_copies():
    head, call = LinearLoss(3, 20, fusedloss.AdaptiveRobustLoss()).double(), draw()
    value = head(call["hidden"], call["target"])
    for other in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert other(call["hidden"], call["target"]) == value and other.weight is not head.weight


def test_the_meta_device():
    with torch.device("meta"):
        head = LinearLoss(3, 20, fusedloss.AdaptiveRobustLoss(0.5))
        assert head(torch.empty(22, 3), torch.empty(22, 20)).is_meta
    head.to_empty(device="cpu").reset_parameters()
    assert 0 < head.weight.abs().max() <= 3**-0.5 and head.loss.alpha.item() == pytest.approx(0.5)


class Doubled(fusedloss.AdaptiveRobustLoss):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)


BAD_LOSSES = [
    ("huber", TypeError, "loss must be a module"),
    (fusedloss.functional.huber_loss, TypeError, "loss must be a module"),
    (fusedloss.CVaRLoss(), TypeError, "got CVaRLoss"),
    (Doubled(), TypeError, "loss has its own forward"),
    (CauchyLoss(reduction="none"), ValueError, "loss must be a full 'mean' or 'sum'"),
    (CauchyLoss(dim=1), ValueError, "dim=1"),
    (nn.MSELoss(reduction="none"), ValueError, "reduction='none'"),
]


@pytest.mark.parametrize(("loss", "kind", "message"), BAD_LOSSES)
def test_a_bad_loss(loss, kind, message):
    with pytest.raises(kind, match=message):
        LinearLoss(3, 20, loss)
    with pytest.raises(kind, match=message):
        linear_loss(**draw(), loss=loss)


BAD_ARGUMENTS = [
    ("hidden", [[1.0]], TypeError),
    ("hidden", torch.zeros(22, 3, dtype=torch.int64), TypeError),
    ("hidden", torch.zeros(22, 4), ValueError),
    ("hidden", torch.zeros(()), ValueError),
    ("weight", torch.zeros(20, 3, dtype=torch.float64), TypeError),
    ("weight", torch.zeros(3), ValueError),
    ("weight", torch.zeros(20, 3, device="meta"), ValueError),
    ("bias", torch.zeros(1, 20), ValueError),
    ("bias", 0.0, TypeError),
    ("target", None, TypeError),
    ("target", torch.zeros(22), ValueError),
    ("target", torch.zeros(22, 19), ValueError),
    ("target", torch.zeros(22, 20, device="meta"), ValueError),
    ("mask", torch.ones(20), ValueError),
    ("weights", torch.ones(22, 3), ValueError),
    ("normalize", "rows", ValueError),
    ("normalize", 1e300, ValueError),
]


@pytest.mark.parametrize(("name", "value", "kind"), BAD_ARGUMENTS)
def test_an_error_names_the_argument(name, value, kind):
    with pytest.raises(kind, match=f"^{name} must"):
        linear_loss(**draw(dtype=torch.float32) | {name: value}, loss=CauchyLoss())


@pytest.mark.parametrize("options", [{"in_features": 2.5}, {"out_features": -1}, {"dtype": torch.int32}])
def test_bad_sizes_and_dtypes(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        LinearLoss(**{"in_features": 3, "out_features": 20} | options, loss=CauchyLoss())


def test_layers_that_cannot_be_shared():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 20))
    for linear in (nn.Conv1d(3, 20, 1), nn.LazyLinear(20), normed, Shifted(3, 20)):
        with pytest.raises((TypeError, ValueError), match="^linear "):
            LinearLoss.from_linear(linear, CauchyLoss())
