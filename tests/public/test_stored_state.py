"""What modules store, what they load and refuse, and how they start again.

`stored/training_format_*.pt` hold `build()` and its Adam after three calls of `step`, and the losses of the next three.
Format 1 was written by release 0.1. Neither file may ever be written again.
"""

import copy
import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from fusedloss import AdaptiveRobustLoss, CauchyLoss, CVaRLoss, TukeyBiweightLoss, WeightedHuberLoss

TARGET = torch.linspace(-3, 4, 12, device="cpu").view(4, 3)


def build():
    def tensor(values):
        return torch.tensor(values, device="cpu")

    losses = {
        "learned": AdaptiveRobustLoss(0.75, 0.3, 0.5, 1.0, shape=(1, 3)),
        "fixed_alpha": AdaptiveRobustLoss(2.0, 1.7, learn_alpha=False),
        "fixed_scale": AdaptiveRobustLoss(0.4, 0.1, 0.1, 1.9, learn_scale=False),
        "buffer": WeightedHuberLoss(delta=tensor(0.6)),
        "parameter": CauchyLoss(nn.Parameter(tensor([[0.5, 1.0, 2.0]]))),
        "tail": CVaRLoss(0.5, TukeyBiweightLoss(nn.Parameter(tensor(3.0)))),
    }
    return nn.ModuleDict(losses)


def values(model):
    return torch.stack([loss(torch.zeros(4, 3), TARGET) for loss in model.values()])


def step(model, optimiser):
    optimiser.zero_grad()
    found = values(model)
    found.sum().backward()
    optimiser.step()
    return found.detach()


def stored(version):
    return torch.load(Path(__file__).parents[1] / "stored" / f"training_format_{version}.pt")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["copy", "assign", "float32"])
@pytest.mark.parametrize("version", [1, 2])
def test_training_resumes_from_each_format(version, way):
    saved = stored(version)
    with torch.device("meta" if way == "assign" else "cpu"):
        model = build().float() if way == "float32" else build()
    model.load_state_dict(saved["model"], assign=way == "assign")
    for name, tensor in saved["model"].items():
        assert_same(model.state_dict()[name], tensor.float() if way == "float32" else tensor)
    optimiser = torch.optim.Adam(model.parameters())
    optimiser.load_state_dict(saved["optimiser"])
    torch.testing.assert_close(torch.stack([step(model, optimiser) for _ in range(3)]), saved["next_losses"])


def test_format_2_is_what_is_written():
    model, saved = build(), stored(2)["model"]
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(3):
        step(model, optimiser)
    assert list(model.state_dict()) == list(saved)
    torch.testing.assert_close(model.state_dict(), saved)


def through_safetensors(state):
    library = pytest.importorskip("safetensors.torch")
    return library.load(library.save(state))


def averaged(state):
    mean = state
    for _ in range(3000):
        mean = {name: 0.9999 * mean[name] + 0.0001 * x for name, x in state.items()}
    return mean


JOURNEYS = {
    "none": dict,
    "safetensors": through_safetensors,
    "float16": lambda state: {name: x.half() for name, x in state.items()},
    "bfloat16": lambda state: {name: x.bfloat16() for name, x in state.items()},
    "averaged": averaged,
    "averaged in bfloat16": lambda state: {name: sum([x.bfloat16()] * 10) / 10 for name, x in state.items()},
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_the_same_bounds_load_and_others_are_refused(journey, assign):
    state = JOURNEYS[journey](AdaptiveRobustLoss(0.7, 2.0, 0.1, 1.999).half().state_dict())
    same = AdaptiveRobustLoss(alpha_min=0.1, alpha_max=1.999)
    same.load_state_dict(state, assign=assign)
    assert same.latent_alpha == state["latent_alpha"] and same.latent_alpha.dtype == torch.float32
    for bounds in ({"alpha_min": 0.1}, {"alpha_max": 1.999}):
        other = AdaptiveRobustLoss(**bounds)
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(RuntimeError, match="stored with alpha_min=0.1 and alpha_max=1.999"):
            other.load_state_dict(state, strict=False, assign=assign)
        assert_same(other.state_dict(), before)


def test_a_damaged_record_is_refused():
    loss = AdaptiveRobustLoss()
    for record in (torch.zeros(2), loss.state_dict()["_extra_state"] * torch.nan):
        with pytest.raises(RuntimeError, match="_extra_state must be the record"):
            loss.load_state_dict(loss.state_dict() | {"_extra_state": record})


def test_averaging_buffers_keeps_the_state_loadable():
    model = build()
    average = AveragedModel(model, avg_fn=get_ema_avg_fn(0.9), use_buffers=True)
    for _ in range(20):
        average.update_parameters(model)
    fresh = build()
    fresh.load_state_dict(average.module.state_dict())
    torch.testing.assert_close(values(fresh), values(model))


@pytest.mark.parametrize(("alpha", "version"), [(2.0, 1), (0.0, 1), (2.0, 2), (0.0, 2), (2 - 1e-12, 2), (0.7, 2)])
def test_a_fixed_alpha_loads_as_the_start_of_a_learned_one(alpha, version):
    state = AdaptiveRobustLoss(alpha, learn_alpha=False).state_dict()
    if version == 1:
        del state["_extra_state"]
    loss, new = AdaptiveRobustLoss(), AdaptiveRobustLoss(alpha)
    loss.load_state_dict(state)
    torch.testing.assert_close(loss.latent_alpha, new.latent_alpha)
    loss(torch.zeros(4, 3), TARGET).backward()
    assert loss.latent_alpha.grad.abs() > 1e-4


def test_a_learned_latent_loads_unchanged_however_near_its_bound():
    source, loss = AdaptiveRobustLoss(), AdaptiveRobustLoss()
    nn.init.constant_(source.latent_alpha, 30)
    loss.load_state_dict(source.state_dict())
    assert loss.latent_alpha == 30


@pytest.mark.parametrize("strict", [False, True])
def test_torchregress_keys_get_the_recipe(strict):
    state = {"0._alpha_logits": torch.zeros(()), "0._scale_raw": torch.zeros(())}
    with pytest.raises(RuntimeError, match=r"torchregress's 0._alpha_logits and 0._scale_raw.*alpha_init=..., scale"):
        nn.Sequential(AdaptiveRobustLoss()).load_state_dict(state, strict=strict)


def test_initial_values_may_be_tensors():
    alpha, scale = torch.tensor([[0.25, 1.0, 1.999]], requires_grad=True), torch.tensor([[1e-3], [40.0]])
    loss = AdaptiveRobustLoss(alpha, scale, alpha_max=1.999, learn_alpha=False)
    torch.testing.assert_close((loss.alpha.float(), loss.scale.float()), (alpha.expand(2, 3), scale.expand(2, 3)))
    assert_same(
        AdaptiveRobustLoss(torch.tensor(0.5), torch.tensor(2)).state_dict(), AdaptiveRobustLoss(0.5, 2).state_dict()
    )
    assert AdaptiveRobustLoss(alpha, torch.ones(1), shape=(5, 3)).scale.shape == (5, 3)


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_reset_parameters_gives_a_new_module(built_on):
    with torch.device(built_on):
        model = build()
    if built_on == "cpu":
        model.load_state_dict(stored(2)["model"], assign=True)
    model.to("meta").to_empty(device="cpu")
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        tensor.detach().fill_(torch.nan)
    for loss in model.values():
        loss.reset_parameters()
    assert_same(model.state_dict(), build().state_dict())
    assert all(a is b for a, b in zip(tensors, [*model.parameters(), *model.buffers()], strict=True))


def test_reset_parameters_undoes_loading_and_schedules():
    loss = WeightedHuberLoss(delta=2.0)
    loss.load_state_dict({"delta": torch.tensor(0.5)})
    loss.delta = torch.tensor(0.25)
    loss.reset_parameters()
    assert loss.delta == 2


def test_a_tensor_given_on_the_meta_device_cannot_be_reset():
    with torch.device("meta"):
        loss = WeightedHuberLoss(delta=torch.tensor(0.5))
    with pytest.raises(ValueError, match="delta was given on the meta device.*device='cpu'"):
        loss.to_empty(device="cpu").reset_parameters()


def test_float_leaves_no_float64():
    model = build().double().float()
    assert {x.dtype for x in (*model.buffers(), *model.state_dict().values())} == {torch.float32}
    torch.testing.assert_close(values(model), values(build()))


class Sharded(nn.Module):
    def __init__(self, alpha_min=0.5):
        super().__init__()
        self.single = AdaptiveRobustLoss(0.75, 2.0, alpha_min, shape=(1,))
        self.rows = AdaptiveRobustLoss(torch.tensor([[0.2], [0.9], [1.5], [1.8]], device="cpu"), learn_scale=False)
        self.cauchy = CauchyLoss(nn.Parameter(torch.tensor([1.5], device="cpu")))

    def forward(self, y_pred):
        return sum(loss(y_pred, TARGET) for loss in self.children())


def check_rank(rank, folder):
    # These import torch's compiler, which must happen before there is a group for it to keep alive.
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    mesh, whole = dist.init_device_mesh("cpu", (2,)), StateDictOptions(full_state_dict=True)

    def sharded(**options):
        with torch.device("meta"):
            model = Sharded(**options).to("meta")
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        for loss in model.children():
            loss.reset_parameters()
        return model

    model, plain = sharded(), Sharded()
    for trained, inputs in ((model, [rank]), (plain, [0, 1])):
        optimiser = torch.optim.SGD(trained.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            (sum(trained(torch.full((4, 3), float(x))) for x in inputs) / len(inputs)).backward()
            optimiser.step()
    torch.testing.assert_close(get_model_state_dict(model, options=whole), plain.state_dict())

    def assert_loads(state, options=None):
        fresh = sharded()
        set_model_state_dict(fresh, state, options=options)
        torch.testing.assert_close(get_model_state_dict(fresh, options=whole), plain.state_dict())

    format_1 = {name: x for name, x in plain.state_dict().items() if "_extra_state" not in name}
    for state in (plain.state_dict(), format_1):
        assert_loads(dict(state), whole)
        assert_loads({} if rank else dict(state), StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))

    dcp.save(format_1, checkpoint_id=folder / "1")
    state = get_model_state_dict(sharded())
    dcp.load(state, checkpoint_id=folder / "1", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_loads(state)

    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "2")
    other = sharded(alpha_min=0.0)
    state = get_model_state_dict(other)
    dcp.load(state, checkpoint_id=folder / "2")
    assert_loads(dict(state))
    with pytest.raises(RuntimeError, match="stored with alpha_min=0.5"):
        set_model_state_dict(other, state)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_fully_shard_and_distributed_checkpoints(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path,), nprocs=2)
