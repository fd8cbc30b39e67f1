"""The adaptive loss: log Z, its transforms, what it learns, and its stored format."""

import math
from pathlib import Path

import mpmath as mp
import pytest
import torch

from fusedloss import AdaptiveRobustLoss, functional
from fusedloss.testing import assert_matches_reference

from ..families import TEXTBOOK

pytestmark = pytest.mark.usefixtures("device")

LOG_Z = {0: 1.4913034761, 0.25: 1.3641634123, 0.5: 1.2917070310, 1: 1.1854952323, 1.5: 1.0871889193}
LOG_Z |= {1.9: 0.9784664113, 1.99: 0.9299387921, 2: 0.9189385332}


@pytest.mark.parametrize("alpha", LOG_Z)
def test_log_z_and_a_fixed_alpha_are_exact(alpha, backend):
    loss = AdaptiveRobustLoss(alpha, 3.0, learn_alpha=False, learn_scale=False, backend=backend)
    zero = torch.zeros(1, dtype=torch.float64)
    assert loss(zero, zero).item() - math.log(3) == pytest.approx(LOG_Z[alpha], abs=1e-8)
    assert loss.alpha.item() == pytest.approx(alpha, abs=1e-15, rel=0) and not list(loss.parameters())
    assert loss.half().alpha.item() == pytest.approx(alpha, abs=1e-15, rel=0)


def integrated_log_z(alpha):
    breaks = [0, *(10**k for k in range(-3, 16, 2))]
    return mp.log(2 * mp.quad(lambda x: mp.exp(-TEXTBOOK["barron"][0](x, alpha, 1)), breaks))


@pytest.mark.parametrize("alpha", [0.002, 0.03, 0.7, 1.3, 1.97, 1.9989])
def test_the_slope_of_log_z(alpha, engine):
    loss = AdaptiveRobustLoss(alpha, backend=engine).double()
    zero = torch.zeros(1, dtype=torch.float64)
    value = loss(zero, zero)
    value.backward()
    alpha = loss.alpha.item()
    with mp.workdps(25):
        below, above = (integrated_log_z(mp.mpf(alpha) + step) for step in (-1e-7, 1e-7))
    assert value.item() - loss.scale.log().item() == pytest.approx(float(below + above) / 2, abs=1e-6)
    slope = loss.latent_alpha.grad.item() / (alpha * (1 - alpha / 2))
    assert slope == pytest.approx(float(above - below) / 2e-7, abs=1e-4)


@pytest.mark.parametrize("learn", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("options", [{}, {"dim": (0, 2)}, {"reduction": "none"}], ids=str)
def test_value_and_gradients_per_channel(options, learn, backend):
    loss = AdaptiveRobustLoss(0.8, 0.4, 0.2, 1.9, *learn, shape=(1, 3, 1), **options, backend=backend)
    with torch.no_grad():
        loss.latent_alpha += torch.tensor([-1.0, 0, 2]).view(1, 3, 1)
    y_pred, target = torch.randn(2, 4, 3, 50) * 2
    assert_matches_reference(loss, y_pred, target, torch.rand(4, 3, 50) < 0.8, torch.rand(4))


def test_the_whole_term_is_masked_and_weighted(backend):
    loss = AdaptiveRobustLoss(0.5, 0.1, reduction="none", backend=backend)
    y_pred, target = torch.zeros(3), torch.tensor([0.0, math.nan, 2.0])
    rho = functional.barron_loss(y_pred, target.nan_to_num(), 0.5, 0.1, reduction="none")
    expected = (rho + math.log(0.1) + LOG_Z[0.5]) * torch.tensor([2, 0, 0.5])
    torch.testing.assert_close(loss(y_pred, target, torch.tensor([1, 0, 1]), torch.tensor([2, 1, 0.5])), expected)
    torch.testing.assert_close(loss.rho(target.nan_to_num()), rho)


def test_second_derivatives(backend):
    loss = AdaptiveRobustLoss(backend=backend).double()

    def function(y_pred, latent_alpha, latent_scale):
        latents = {"latent_alpha": latent_alpha, "latent_scale": latent_scale}
        return torch.func.functional_call(loss, latents, (y_pred, torch.zeros(3)))

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in ([0.0, 0.7, -5.0], 0.4, -0.3)]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.slow
def test_it_learns_gaussian_and_cauchy_side_by_side(engine):
    # Evenly spaced quantiles stand for a sample with no sampling noise.
    levels = (torch.arange(2000, dtype=torch.float64) + 0.5) / 2000
    target = 2 * torch.stack([torch.special.ndtri(levels), torch.tan(math.pi * (levels - 0.5))])
    loss = AdaptiveRobustLoss(shape=(2, 1), backend=engine).double()
    optimiser = torch.optim.LBFGS(loss.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        value = loss(torch.zeros(1, 1), target)
        value.backward()
        return value

    optimiser.step(closure)
    assert loss.alpha.flatten().tolist() == pytest.approx([2, 0], abs=0.01)
    assert loss.scale.flatten().tolist() == pytest.approx([2, 1.414], abs=0.01)


@pytest.mark.parametrize("latent", [-200.0, 200.0, 15.0])
def test_extreme_latents_stay_usable(latent, backend):
    loss = AdaptiveRobustLoss(backend=backend)
    with torch.no_grad():
        loss.latent_alpha.fill_(latent), loss.latent_scale.fill_(latent)
    value = loss(torch.zeros(2), torch.tensor([0.0, 50.0]))
    value.backward()
    assert loss.alpha.item() <= 2 - 1e-6 and loss.scale.item() >= 0.999e-8
    assert all(x.isfinite() for x in (value, loss.latent_alpha.grad, loss.latent_scale.grad))
    assert latent != 15 or loss.latent_alpha.grad > 0


def test_a_learned_alpha_starts_inside_its_bounds():
    assert 1e-3 <= AdaptiveRobustLoss(0.0).alpha.item() < 1.1e-3
    assert 1e-3 <= 2 - AdaptiveRobustLoss(2.0).alpha.item() < 1.1e-3
    for name in ("alpha", "scale"):
        with pytest.raises(AttributeError):
            setattr(AdaptiveRobustLoss(), name, 1.0)


@pytest.mark.parametrize("learned", [True, False])
def test_the_stored_format_loads(learned):
    loss = AdaptiveRobustLoss(shape=(1, 3), learn_alpha=learned, learn_scale=learned)
    loss.load_state_dict(torch.load(Path(__file__).parents[1] / "stored" / "adaptive_0.1.pt"))
    assert list(loss.state_dict()) == ["latent_alpha", "latent_scale", "_extra_state"]
    assert loss.alpha.flatten().tolist() == pytest.approx([0.25, 1.0, 1.5], rel=1e-6)
    assert loss.scale.flatten().tolist() == pytest.approx([0.1, 1.0, 30.0], rel=1e-6)
