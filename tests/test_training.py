"""Mixed precision, accumulation, checkpointing and long runs, each against plain torch."""

import copy
import gc
import random
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedloss
from bench.analysis import offline
from fusedloss import dispatch

from .test_derivatives import PAIRS

pytestmark = pytest.mark.usefixtures("device")


def twins(name, engine):
    """Two equal models, one with our loss and one with plain torch."""
    build, plain = PAIRS[name]
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    return (model, build(engine)), (copy.deepcopy(model), lambda y, t: plain(y.float(), t))


@pytest.mark.parametrize("name", PAIRS)
def test_autocast_with_a_grad_scaler(name, engine, device):
    x, target = torch.randn(4, 5), torch.randn(4, 3)
    outcomes = []
    for model, loss in twins(name, engine):
        optimiser, scaler = (
            torch.optim.SGD(model.parameters(), 0.05),
            torch.amp.GradScaler(device.type, 2.0**24, 2, 2**-14),
        )
        scales, start = [], model[0].weight.clone()
        for step in range(5):
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.float16):
                value = loss(model(x), target).sum()
            assert value.dtype == torch.float32
            scaler.scale(value).backward()
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
            # The first step overflows float16. It must be seen and skipped.
            assert torch.equal(model[0].weight, start) == (step == 0)
        outcomes.append((scales, list(model.parameters())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-3)


def test_autocast_widens_an_elementwise_loss(backend, device):
    y_pred = torch.full((2,), 300.0, dtype=torch.float16)
    mse = fusedloss.WeightedMSELoss("none", backend=backend)
    assert mse(y_pred, y_pred * 0).dtype == torch.float16
    with torch.autocast(device.type, torch.float16):
        assert mse(y_pred, y_pred * 0).tolist() == [90_000, 90_000]


@pytest.mark.parametrize("style", ["accumulation", "reentrant", "non-reentrant", "selective", "offloading"])
@pytest.mark.parametrize("name", PAIRS)
def test_accumulation_and_checkpointing(name, style, engine):
    batches = [(torch.randn(4, 5, requires_grad=True), torch.randn(3, 4).T) for _ in range(4)]
    gradients = []
    for model, loss in twins(name, engine):
        for batch in batches:

            def forward(x, target, model=model, loss=loss):
                return loss(model(x), target).sum() / 4

            if style == "offloading":
                # What comes back need not have the strides of what was saved.
                with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
                    forward(*batch).backward()
            elif style == "selective":
                # Keeping every result is the policy that an in-place operation would upset. The kernels cannot be
                # held to it here, because the tests fill their buffers with NaN.
                policy = (
                    (lambda *_, **__: CheckpointPolicy.MUST_SAVE) if engine == "auto" else [torch.ops.aten.topk.default]
                )
                contexts = partial(create_selective_checkpoint_contexts, policy)
                checkpoint(loss, model(batch[0]), batch[1], use_reentrant=False, context_fn=contexts).sum().backward()
            elif style == "accumulation":
                forward(*batch).backward()
            else:
                checkpoint(forward, *batch, use_reentrant=style == "reentrant").backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_checkpointing_keeps_no_gradient_from_forward(engine):
    y_pred = torch.randn(9, requires_grad=True)
    value = checkpoint(fusedloss.CauchyLoss(backend=engine), y_pred, torch.zeros(9), use_reentrant=False)
    assert value.grad_fn.ticket is None


HOOKS = {
    "half": (lambda x: (x.half(), x.dtype), lambda packed: packed[0].to(packed[1])),
    "left in bfloat16": (lambda x: x.bfloat16() if x.is_floating_point() else x.detach(), lambda x: x),
}
TAILS = {
    "cvar": lambda x, backend: fusedloss.functional.cvar(x, k=30, backend=backend),
    "masked": lambda x, backend: fusedloss.functional.cvar(x, 0.01, x > 1.1, tail="exact", backend=backend),
    "samples": lambda x, backend: fusedloss.CVaRLoss(0.01, "mae", backend=backend)(x, x.new_zeros(1, 1), x > 1.1),
    "elements": lambda x, backend: fusedloss.CVaRLoss(0.01, "mae", over="element", backend=backend)(
        x, x.new_zeros(1, 1)
    ),
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("name", TAILS)
def test_hooks_that_round_change_no_ranking(name, hooks, backend):
    # In half precision many of these would tie. Some do as they are.
    x = (1 + torch.randint(4000, (2, 1500)) / 8000).T.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS[hooks]):
        value = TAILS[name](x, backend)
    torch.testing.assert_close(*(torch.autograd.grad(v, x) for v in (value, TAILS[name](x, backend))))


@pytest.mark.parametrize("name", TAILS)
def test_a_checkpoint_that_recomputes_other_values_changes_no_ranking(name, backend):
    x = (2 + torch.rand(200, 2)).requires_grad_()
    noises = [torch.rand(200, 2), torch.zeros(200, 2)]
    value = checkpoint(lambda x: TAILS[name](x + noises.pop(), backend), x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(v, x) for v in (value, TAILS[name](x, backend))))


def test_a_nan_reaches_every_gradient_of_a_checkpointed_tail(backend):
    x = torch.tensor([1.0, torch.nan, 3], requires_grad=True)
    checkpoint(TAILS["cvar"], x, backend, use_reentrant=False).backward()
    assert x.grad.isnan().all()


def test_hooks_that_round_change_no_count(backend):
    x = torch.ones(70_000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS["half"]):
        value = fusedloss.functional.l1_loss(x, torch.zeros(1), x > 0, backend=backend)
    torch.testing.assert_close(torch.autograd.grad(value, x)[0] * 70_000, x.detach())


def changing_steps(backend, steps, seed):
    generator = random.Random(seed)
    losses = [fusedloss.PseudoHuberLoss(backend=backend), fusedloss.WeightedL1Loss(dim=(1, 2), backend=backend)]
    for step in range(steps):
        shape = (generator.randint(2, 40), 3, generator.randint(2, 120))
        y_pred = torch.zeros(shape, device="cpu", requires_grad=True)
        losses[0].delta = 1 + generator.random()
        mask = torch.ones(shape[0], dtype=torch.bool, device="cpu") if step % 4 == 0 else None
        losses[step % 2](y_pred, torch.zeros(shape, device="cpu"), mask).sum().backward()


@pytest.mark.slow
def test_changing_shapes_compile_a_bounded_number_of_kernels():
    launches = offline.launches_of(lambda: changing_steps("triton", 10_000, 0))
    assert len(set(launches)) <= 80
    assert set(launches[: len(launches) // 2]) == set(launches)


@pytest.mark.slow
def test_changing_shapes_leave_memory_flat():
    changing_steps("auto", 300, 0)
    dispatch.forget()
    gc.collect()
    before = len(gc.get_objects())
    changing_steps("auto", 10_000, 1)
    assert len(dispatch._routes) <= 512
    dispatch.forget()
    gc.collect()
    assert len(gc.get_objects()) - before < 500
