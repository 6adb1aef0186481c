"""skrock on stiff drifts. tests/solve/test_orders.py has its orders."""

import math

import pytest
import torch

import sdesolve
from sdesolve import SDE, sdeint
from sdesolve.schemes.stabilised import stages_for
from tests.support import assert_close, assert_like_torch, assert_mean

F64 = torch.float64


@pytest.mark.parametrize("stages", [1, 2, 7, 23])
def test_a_step_is_stable_up_to_its_stated_limit_and_not_beyond_twice_the_stages_squared(stages):
    limit = (2 - 4 * 0.05 / 3) * stages**2
    rates = torch.cat([torch.linspace(0, limit, 2000), torch.tensor([2.0 * stages**2 + 0.1])]).double()
    sde = SDE(lambda t, y: -rates * y, lambda t, y: 0.0)
    gains = sdeint(sde, torch.ones_like(rates), [0, 1], dt=1, method="skrock", options={"stages": stages})[-1].abs()
    assert gains[:-1].max() <= 1 + 1e-12 < gains[-1]
    assert stages_for(0.999 * limit) == stages


def test_the_stages_see_the_times_that_a_clock_in_the_state_shows():
    sde = SDE(lambda t, y: torch.stack([1 + 0 * y[:, 0], (t - y[:, 0]).abs()], 1), lambda t, y: 0.0)
    y = sdeint(sde, torch.zeros(1, 2, dtype=F64), [0, 1], dt=0.5, method="skrock", options={"stages": 6})[-1]
    assert_close(y, torch.tensor([[1, 0]], dtype=F64))


def test_a_stochastic_heat_equation_at_100_times_euler_s_stable_step():
    """Each Fourier mode is an Ornstein-Uhlenbeck process. Those that last several steps have its mean and variance."""
    n, members = 128, 1000
    dt = 100 * 2 / (4 * n**2)
    sde = SDE(lambda t, u: n**2 * (u.roll(1, 1) - 2 * u + u.roll(-1, 1)), lambda t, u: n**0.5, additive=True)
    wave = 2**0.5 * torch.cos(2 * math.pi * torch.arange(n) / n)
    u0, end = 0.3 * wave.expand(members, n), 16 * dt
    u = sdeint(sde, u0, [0, end], dt=dt, method="skrock", seed=0, backend="torch")[-1]
    rate = 4 * n**2 * math.sin(math.pi / n) ** 2
    mean = 0.3 * math.exp(-rate * end)
    assert_mean(u @ wave / n, mean)
    assert_mean((u @ wave / n - mean) ** 2, -math.expm1(-2 * rate * end) / (2 * rate))
    assert_mean(u.mean(1) ** 2, end)
    assert u.abs().max() < 3
    assert sdeint(sde, u0[:2], [0, end], dt=dt, method="euler", on_nonfinite="ignore").nan_to_num(1e9).max() > 1e6


@pytest.mark.parametrize("options", [{"tier": "trajectory"}, {"tier": "step"}], ids=str)
def test_skrock_and_its_gradient_are_the_same_on_every_tier(options):
    rate = torch.tensor([400.0, 1.0], dtype=F64, requires_grad=True)
    sde = SDE(lambda t, y: rate * (y.flip(1).sin() * t - y), lambda t, y: 0.3 * y.cos())
    assert_like_torch(sde, torch.randn(5, 2, dtype=F64), [0, 0.02, 0.6], [rate], method="skrock", **options)


@pytest.mark.parametrize(
    "drift",
    [lambda t, y: -2000 * t**2 * (y - 2), lambda t, y: 10 - 10 * (y / 2) ** 41],
    ids=["in time", "with the state"],
)
def test_it_adds_stages_when_the_stiffness_grows(drift):
    sde = SDE(drift, lambda t, y: 0.01)
    y = sdeint(sde, torch.zeros(20, 1), [0, 2], dt=0.02, method="skrock", seed=0, backend="torch")[-1]
    assert (y - 2).abs().max() < 0.01


def test_the_adjoint_takes_each_stretch_again_with_the_stages_that_it_had():
    scale = torch.tensor(300.0, dtype=F64, requires_grad=True)
    sde = SDE(lambda t, y: -scale * t**2 * (y - (5 * t).sin()), lambda t, y: 0.1)
    options = {"method": "skrock", "backend": "torch", "seed": 0, "dt": 0.05}
    found, expected = (
        torch.autograd.grad(solver(sde, torch.ones(3, dtype=F64), [0, 0.3, 1, 2], **options).sum(), scale)[0]
        for solver in (sdesolve.sdeint_adjoint, sdeint)
    )
    assert_close(found, expected)


def test_a_kink_at_a_start_of_zero_is_not_taken_for_great_stiffness():
    sde = SDE(lambda t, y: -y.sign(), lambda t, y: 1.0)
    assert sdeint(sde, torch.zeros(100, 1, dtype=F64), [0, 1], dt=0.1, method="skrock").std() < 1


def test_a_drift_that_is_too_stiff_and_a_true_blow_up_are_reported():
    with pytest.raises(ValueError, match="more than 500 stages"):
        sdeint(SDE(lambda t, y: -1e9 * y, lambda t, y: 1.0), torch.ones(2), [0, 1], dt=0.1, method="skrock")
    with pytest.warns(RuntimeWarning, match="NaN or infinite"):
        sdeint(
            SDE(lambda t, y: y * y, lambda t, y: 0.0), torch.ones(2), [0, 2], dt=0.1, method="skrock", backend="torch"
        )
