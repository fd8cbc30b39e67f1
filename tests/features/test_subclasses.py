"""A subclass that overrides only `__torch_function__` runs on the engines, and gets what torch would give it."""

import pytest
import torch
from monai.data import MetaTensor

import fusedloss
from bench.analysis import traffic
from fusedloss import functional

from ..families import module, names, usual

pytestmark = pytest.mark.usefixtures("device")


class Marked(torch.Tensor):
    pass


class Shedding(torch.Tensor):
    """Like torchvision's images: whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Weight(torch.nn.Parameter):
    pass


WRAPS = {
    "marked": lambda x: x.as_subclass(Marked),
    "shedding": lambda x: x.as_subclass(Shedding),
    "monai": lambda x: MetaTensor(x, meta={"patient": 7}),
}
LOSSES = {
    "mean": lambda b: fusedloss.CauchyLoss(backend=b),
    "elementwise": lambda b: fusedloss.WeightedHuberLoss("none", backend=b),
    "adaptive": lambda b: fusedloss.AdaptiveRobustLoss(backend=b),
    "worst": lambda b: fusedloss.CVaRLoss(0.5, backend=b),
}


@pytest.mark.parametrize("wrapped", range(4), ids=["y_pred", "target", "mask", "weights"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_subclass_gets_the_plain_call_s_bits_and_torch_s_class(wrap, loss, wrapped, engine):
    y_pred, loss = torch.randn(6, 5, requires_grad=True), LOSSES[loss](engine)
    inputs = [y_pred, torch.randn(6, 5), torch.rand(6, 5) < 0.7, torch.rand(6)]
    expected = loss(*inputs)
    inputs[wrapped] = WRAPS[wrap](inputs[wrapped])
    with fusedloss.explain() as calls:
        found = loss(*inputs)
    assert [call.reason for call in calls] == [""]
    assert type(found) is type(inputs[wrapped].sum())
    assert wrap != "monai" or found.meta["patient"] == 7
    upstream = torch.rand(expected.shape)
    assert torch.equal(found, expected)
    assert torch.equal(
        *torch.autograd.grad(found, y_pred, WRAPS[wrap](upstream)), *torch.autograd.grad(expected, y_pred, upstream)
    )


@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_drop_ins_run_the_engine_and_match_torch(name, wrap):
    y_pred, target = (WRAPS[wrap](x) for x in torch.randn(2, 6, 5))
    with fusedloss.explain() as calls, torch.device(y_pred.device):
        found = getattr(fusedloss.nn, name)()(y_pred, target)
    expected = getattr(torch.nn, name)()(y_pred, target)
    assert [call.reason for call in calls] == [""]
    assert type(found) is type(expected) and found.item() == pytest.approx(expected.item())
    assert wrap != "monai" or found.meta["patient"] == 7


def test_the_metadata_is_that_of_the_prediction(backend):
    y_pred, target = (MetaTensor(torch.randn(6, 5), meta={"patient": patient}) for patient in (7, 8))
    found = functional.huber_loss(y_pred, target, backend=backend)
    assert found.meta["patient"] == torch.nn.functional.huber_loss(y_pred, target).meta["patient"] == 7


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("backend", ["triton"])
def test_a_metatensor_reaches_the_kernels_from_compiled_code(backend):
    torch.compiler.reset()
    y_pred, target = torch.randn(6, 5, requires_grad=True), torch.randn(6, 5)
    loss = fusedloss.CauchyLoss(backend=backend)
    found = torch.compile(loss, backend="eager")(MetaTensor(y_pred), MetaTensor(target))
    expected = loss(y_pred, target)
    assert type(found) is MetaTensor and torch.equal(found, expected)
    assert torch.equal(*torch.autograd.grad(found, y_pred), *torch.autograd.grad(expected, y_pred))


def test_parameters_and_curves(engine):
    r, delta = torch.randn(7), Weight(torch.tensor(0.5))
    with fusedloss.explain() as calls:
        functional.huber_loss(r, r * 0, delta, backend=engine).backward()
        psi = fusedloss.WeightedHuberLoss(backend=engine).psi(r.as_subclass(Marked))
    assert [call.reason for call in calls] == ["", ""]
    assert type(psi) is Marked and torch.equal(psi, r.clamp(-1, 1))
    torch.testing.assert_close(delta.grad, (r.abs() - 0.5).relu().mean())


@pytest.mark.interpreted
def test_a_metatensor_moves_12_bytes():
    y_pred, target = torch.randn(2**14, requires_grad=True), MetaTensor(torch.randn(2**14))
    fusedloss.dispatch.forget()
    found = traffic.count(lambda: functional.huber_loss(MetaTensor(y_pred), target, backend="triton").backward())
    assert found.requested / 2**14 == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize("learns", [False, True])
def test_every_family_compiles_whole_on_a_subclass(family, learns):
    torch.compiler.reset()
    values = [torch.nn.Parameter(torch.tensor(x)) if learns else x for x in usual(family)]
    loss = module(family, **dict(zip(names(family), values, strict=True)))
    y_pred, target = torch.randn(6, 5, requires_grad=True), torch.randn(6, 5)
    found = torch.compile(loss, backend="eager", fullgraph=True)(y_pred.as_subclass(Marked), target.as_subclass(Marked))
    assert type(found) is Marked
    results = [(x, *torch.autograd.grad(x, [y_pred, *loss.parameters()])) for x in (found, loss(y_pred, target))]
    torch.testing.assert_close(*results)
