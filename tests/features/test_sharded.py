"""On DTensors every loss has the value and gradients that it has on the whole tensors. Four processes, on gloo."""

import math
import random
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import fusedloss
from fusedloss import functional
from fusedloss.catalog import FAMILIES

from .. import ranks
from ..families import loss, module, names, usual

# Four ranks split the first axis unevenly, and the others so that some hold nothing.
SHAPE = 7, 2, 3
EXTENTS = [SHAPE, SHAPE, (7, 1, 1), (1, 2, 3), (1, 1, 3), ()]
OPTIONS = [
    {},
    {"reduction": "none"},
    {"reduction": "sum"},
    {"normalize": "valid"},
    {"normalize": "numel", "dim": 0},
    {"dim": 1},
    {"dim": (0, 2)},
    {"dim": (1, 2), "reduction": "sum"},
]


def place(tensor, mesh, draw, plain=True):
    """`tensor` under placements drawn at random, or as it is."""
    if tensor is None or (plain and draw.random() < 0.2):
        return tensor
    choices = [Replicate(), *[Shard(axis) for axis in range(tensor.dim())] * 2]
    placements = [draw.choice(choices + [Partial()] * tensor.is_floating_point()) for _ in range(mesh.ndim)]
    whole = distribute_tensor(tensor, mesh, [Replicate() if p.is_partial() else p for p in placements])
    local = whole.to_local()
    for i, placement in enumerate(placements):
        if placement.is_partial():
            local = local * {2: [1.5, -0.5], 4: [0.5, 0, 1, -0.5]}[mesh.size(i)][mesh.get_local_rank(i)]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def outcome(function, tensors):
    tensors = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    value = gathered(function(*tensors))
    upstream = torch.arange(1.0, 1 + value.numel(), dtype=value.dtype).view(value.shape)
    variables = [x for x in tensors if x is not None and x.requires_grad]
    if not value.requires_grad:
        return value
    return value, [gathered(x) for x in torch.autograd.grad(value, variables, upstream, allow_unused=True)]


def assert_same(function, tensors, meshes, draw):
    mesh = draw.choice(meshes)
    placed = [place(x, mesh, draw, plain=i > 0) for i, x in enumerate(tensors)]
    where = [x if x is None else (list(x.shape), getattr(x, "placements", "plain")) for x in placed]
    torch.testing.assert_close(outcome(function, placed), outcome(function, tensors), msg=lambda why: f"{where}: {why}")


def batch(draw):
    """y_pred, target, mask and weights, of which some are broadcast or missing."""
    y_pred, target = (torch.randn(draw.choice(EXTENTS[:n]), dtype=torch.float64) for n in (2, 5))
    if draw.random() < 0.3:
        y_pred, target = target, y_pred
    mask, weights = (torch.rand(draw.choice([*EXTENTS, (7,)]), dtype=torch.float64) for _ in range(2))
    return [y_pred, target, draw.choice([None, mask < 0.7, mask < 0.7]), draw.choice([None, weights * (weights > 0.2)])]


def check_families(meshes, draw):
    for family in FAMILIES:
        for options in draw.sample(OPTIONS, 4):
            tensors = batch(draw)
            if draw.random() < 0.5:
                tensors += [p * (1 + torch.rand(draw.choice(EXTENTS), dtype=torch.float64)) for p in usual(family)]

            def function(y_pred, target, mask, weights, *parameters, family=family, options=options):
                return loss(family, y_pred, target, *parameters, mask=mask, weights=weights, **options)

            assert_same(function, tensors, meshes, draw)
        for method in ("rho", "psi"):

            def curve(r, *parameters, family=family, method=method):
                return getattr(module(family, **dict(zip(names(family), parameters, strict=False))), method)(r)

            parameters = [p * (1 + torch.rand(1, 2, 1, dtype=torch.float64)) for p in usual(family)]
            assert_same(curve, [torch.randn(SHAPE, dtype=torch.float64), *parameters], meshes, draw)
    for dim in (None, 0, 1, (1, 2)):

        def divided(y_pred, target, mask, weights, normalize, dim=dim):
            return functional.mse_loss(y_pred, target, mask, weights, normalize=normalize, dim=dim)

        assert_same(divided, [*batch(draw), torch.tensor(3.0, dtype=torch.float64)], meshes, draw)


def check_the_rest(meshes, draw):
    alpha = torch.linspace(0.2, 1.6, 8)
    carried = fusedloss.AdaptiveRobustLoss(distribute_tensor(alpha, meshes[0], [Shard(0)] * meshes[0].ndim))
    torch.testing.assert_close(carried.alpha, alpha)
    for _ in range(3):
        for over in ("sample", "element"):
            for reduction in ("mean", "none"):
                worst = fusedloss.CVaRLoss(0.4, "huber", reduction=reduction, over=over, tail="exact")
                assert_same(worst, batch(draw), meshes, draw)
        y_pred, target, weight = torch.rand(3, *SHAPE, dtype=torch.float64)
        tied = (y_pred * 4).round()
        assert_same(lambda x, mask: functional.cvar(x, mask=mask, k=9), [tied, batch(draw)[2]], meshes, draw)
        for reduction in ("mean", "none"):
            assert_same(fusedloss.nn.SmoothL1Loss(reduction=reduction), [y_pred, target], meshes, draw)
        assert_same(
            lambda y, t, w: fusedloss.nn.functional.mse_loss(y, t, weight=w), [y_pred, target, weight], meshes, draw
        )
        assert_same(lambda r: fusedloss.special.huber(0.5, r), [y_pred], meshes, draw)
        assert_same(lambda r: fusedloss.special.pseudo_huber(0.0, r), [y_pred], meshes, draw)
        for _ in range(3):
            delta = torch.tensor([0.5, 0, -1], dtype=torch.float64)
            assert_same(lambda r, delta: fusedloss.special.huber(delta, r), [y_pred, delta], meshes, draw)
            assert_same(fusedloss.special.pseudo_huber, [weight, y_pred[0]], meshes, draw)

        def adaptive(*tensors):
            latents = {"latent_alpha": tensors[4], "latent_scale": tensors[5]}
            return torch.func.functional_call(fusedloss.AdaptiveRobustLoss(shape=(1, 2, 1)), latents, tensors[:4])

        assert_same(adaptive, [*batch(draw), *torch.randn(2, 1, 2, 1, dtype=torch.float64)], meshes, draw)


def check_ranked(meshes, draw):
    for dim in (None, None, 0, 1, (1, 2), (0, 2), (0, 1, 2)):
        y_pred, target, mask, _ = tensors = batch(draw)
        tied, backend = torch.rand(SHAPE, dtype=torch.float64).mul(6).round(), draw.choice(["auto", "torch", "triton"])
        options = {"dim": dim, "backend": backend}
        middle = partial(functional.trimmed_mean, lower=0.2, **options)
        assert_same(lambda x, mask, middle=middle: middle(x, torch.tensor(0.3), mask), [tied, mask], meshes, draw)
        assert_same(partial(functional.robust_scale, **options), [y_pred, target, mask], meshes, draw)
        over = draw.choice(["sample", "within_sample", "within_sample"])
        assert_same(fusedloss.TrimmedLoss(0.3, over=over, backend=backend), tensors, meshes, draw)

    x = distribute_tensor(torch.randn(8, 5), meshes[0], [Shard(0)]).requires_grad_()
    with CommDebugMode() as exchanges:
        by_row = functional.cvar(x, 0.4, dim=1)
    assert by_row.placements == (Shard(0),) and exchanges.get_total_counts() == 0
    with CommDebugMode() as exchanges:
        functional.trimmed_mean(x, 0.1).backward()
    assert [*exchanges.get_comm_counts().items()] == [(torch.ops.c10d.allreduce_, 6)]

    def step(y_pred, target):
        c = functional.robust_scale(y_pred, target, dim=1) + functional.robust_scale(y_pred, target)
        return fusedloss.TrimmedLoss(0.3, "cauchy", over="within_sample")(y_pred, target, c=c)

    compiled, tensors = torch.compile(step, backend="aot_eager", fullgraph=True), [x.detach(), x.detach() ** 2]
    torch.testing.assert_close(outcome(compiled, tensors), outcome(step, [*map(gathered, tensors)]))


def check_known_values(line, square):
    target = distribute_tensor(torch.tensor([[1.0, 1], [3, 3], [5, 5], [7, 7]]), line, [Shard(1)])
    assert fusedloss.CVaRLoss(0.5, "mae")(target * 0, target, target > 0).full_tensor() == 6
    assert functional.l1_loss(target * 0, target, reduction="none").placements == (Shard(1),)
    assert functional.l1_loss(target * 0, target, dim=0).placements == (Shard(0),)
    assert functional.l1_loss(target * 0, target * math.nan, target < 0).full_tensor() == 0
    huge = distribute_tensor(torch.tensor([1e308, 1.7e308, 1e308], dtype=torch.float64), line, [Shard(0)])
    assert functional.l1_loss(huge * 0, huge, weights=huge * 0 + 1e300).full_tensor() == pytest.approx(3.7 / 3 * 1e308)
    with pytest.raises(ValueError, match="must share one device mesh"):
        functional.l1_loss(target, distribute_tensor(torch.zeros(4, 2), square))

    def step(y_pred, target):
        return functional.cauchy_loss(y_pred, target, mask=target > 2) + fusedloss.CVaRLoss(0.5)(y_pred, target)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        outcome(compiled, [target * 0, target]), outcome(step, [gathered(target) * 0, gathered(target)])
    )

    # Each row of the square shards a batch of its own, and `group` joins the rows.
    row = square.get_local_rank(0)
    batches = torch.arange(8.0).view(2, 4)
    mine = distribute_tensor(batches[row], square["columns"], [Shard(0)]).requires_grad_()
    group = square.get_group(0)
    value = functional.l1_loss(mine, torch.zeros(1) - 1, group=group) + functional.cvar(mine, k=2, group=group)
    value.backward()
    assert gathered(value) == 4.5 + 6.5
    assert gathered(mine.grad).tolist() == [0.25, 0.25, 0.25 + row, 0.25 + row]


def check_rank(rank):
    torch.manual_seed(0)
    meshes = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    draw = random.Random(0)
    check_families(meshes, draw)
    check_the_rest(meshes, draw)
    check_ranked(meshes, draw)
    check_known_values(*meshes)


@pytest.mark.slow
def test_sharded_tensors_give_what_whole_ones_do(tmp_path):
    ranks.run(check_rank, 4, tmp_path)


def check_compiled_selection(rank):
    torch.manual_seed(0)
    mesh, trim = init_device_mesh("cpu", (3,)), torch.tensor(0.0)

    def step(x, mask):
        return functional.trimmed_mean(x * x, trim, mask, lower=0.1)

    compiled = torch.compile(step, fullgraph=True)
    for fraction in (0.1, 0.29, 0.6):
        trim.fill_(fraction)
        # The last rank holds nothing.
        tensors = [torch.randn(4, 25).mul(3).round(), torch.rand(4, 25) < 0.8]
        placed = [distribute_tensor(x, mesh, [Shard(0)]) for x in tensors]
        torch.testing.assert_close(outcome(compiled, placed), outcome(step, tensors))
        torch.compiler.set_stance("fail_on_recompile")
    with torch.profiler.profile() as profile:
        compiled(placed[0].requires_grad_(), placed[1]).backward()
    assert [event.name for event in profile.events() if "gloo" in event.name] == ["gloo:all_reduce"] * 6


@pytest.mark.slow
def test_inductor_selects_across_the_mesh_without_a_gather(tmp_path):
    ranks.run(check_compiled_selection, 3, tmp_path)
