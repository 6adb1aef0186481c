"""Training by matching alone recovers the process behind the data, unscaled and with default settings."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from sdesolve import matching

PAIRS = 512


@pytest.fixture(autouse=True)
def single_precision(seeded_float64):
    torch.set_default_dtype(torch.float32)


def train(parameters, loss, steps, lr=0.04):
    optimiser = torch.optim.Adam(parameters, lr=lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().mean().backward()
        optimiser.step()
        schedule.step()


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, outputs))


def polynomial(net, *features, size=1.0):
    """Three terms from a network. `size` is a rough guess at an increment, in the data's unit."""
    mean, log_scale = net(torch.cat(features, 1)).view(PAIRS, 2, 3, -1).unbind(1)
    return matching.Polynomial(size * mean, log_scale)


def straight(like):
    zeros = torch.zeros(1, 1, like.shape[1])
    return matching.Polynomial(zeros, zeros)


def ornstein_uhlenbeck_pairs(lengths, rate=1.0, diffusion=0.5):
    """Exact stationary pairs of observations, `lengths` apart."""
    deviation, memory = diffusion / math.sqrt(2 * rate), torch.exp(-rate * lengths)
    x0 = deviation * torch.randn_like(lengths)
    return x0, memory * x0 + deviation * (1 - memory**2).sqrt() * torch.randn_like(lengths)


@pytest.mark.parametrize(
    ("form", "irregular", "delta"),
    [("polynomial", True, None), ("function", False, None), ("polynomial", False, 1e-4), ("polynomial", False, 1e-5)],
)
def test_an_ornstein_uhlenbeck_process_is_recovered(form, irregular, delta, make_sde):
    rate, log_g = nn.Parameter(torch.tensor(0.2)), nn.Parameter(torch.tensor(0.0))
    net = network(3, 6 if form == "polynomial" else 2)
    sde = make_sde(lambda t, y: -rate * y, lambda t, y: log_g.exp(), additive=True)

    def function(x0, x1, a):
        mu, log_sigma = net(torch.cat([x0, x1, a[:, None]], 1)).chunk(2, 1)
        return mu, log_sigma.exp()

    def bridge():
        lengths = 0.25 + 1.5 * torch.rand(PAIRS, 1) if irregular else torch.ones(PAIRS, 1)
        x0, x1 = ornstein_uhlenbeck_pairs(lengths)
        corrections = polynomial(net, x0, x1, lengths) if form == "polynomial" else function
        return matching.Bridge(corrections, x0, x1, 0.0, lengths[:, 0], delta=delta)

    train([rate, log_g, *net.parameters()], lambda: matching.loss(sde, bridge()), 1200 if irregular else 500)
    print(f"{form}, irregular={irregular}, delta={delta}: rate {rate.item():.3f}, g {log_g.exp().item():.3f}")
    assert (rate.item(), log_g.exp().item()) == pytest.approx((1, 0.5), rel=0.1)

    # By itself, the trained bridge has the spread of the true one.
    trained = bridge()
    middle = trained(torch.ones(PAIRS, 1), trained.t1 / 2) - trained(torch.zeros(PAIRS, 1), trained.t1 / 2)
    assert (middle[:, 0] / (0.125 * torch.tanh(trained.t1 / 2)).sqrt()).mean().item() == pytest.approx(1, rel=0.1)


def fitted_geometric_motion(make_sde, unit):
    torch.manual_seed(0)
    log_sigma, day = nn.Parameter(torch.tensor(-1.0)), 1 / 252
    sde = make_sde(lambda t, y: 0.05 * y, lambda t, y: log_sigma.exp() * y)

    def loss():
        x0 = unit * (0.3 * torch.randn(PAIRS, 1)).exp()
        x1 = x0 * (0.03 * day + 0.2 * day**0.5 * torch.randn(PAIRS, 1)).exp()
        return matching.loss(sde, matching.Bridge(straight(x0), x0, x1, 0.0, day))

    train([log_sigma], loss, 120)
    return log_sigma.exp().item()


def test_the_volatility_of_daily_prices_is_recovered_in_any_unit(make_sde):
    found = [fitted_geometric_motion(make_sde, unit) for unit in (1.0, 1e-6, 1e6)]
    print("volatility", found)
    assert found[0] == pytest.approx(0.2, rel=0.02)
    assert found == pytest.approx([found[0]] * 3, rel=2e-3)


def test_monthly_interest_rates_are_recovered(make_sde):
    """Cox, Ingersoll and Ross's process, whose transitions are noncentral chi-squared."""
    kappa, theta, sigma, month, rng = 0.5, 0.05, 0.1, 1 / 12, np.random.default_rng(0)
    logs = nn.Parameter(torch.tensor([1.0, 0.04, 0.3]).log())
    sde = make_sde(lambda t, y: logs[0].exp() * (logs[1].exp() - y), lambda t, y: logs[2].exp() * y.abs().sqrt())
    freedom, memory = 4 * kappa * theta / sigma**2, math.exp(-kappa * month)
    spread = sigma**2 * (1 - memory) / (4 * kappa)

    def loss():
        x0 = rng.gamma(freedom / 2, 2 * theta / freedom, (8 * PAIRS, 1))
        x1 = spread * rng.noncentral_chisquare(freedom, x0 * memory / spread)
        x0, x1 = torch.tensor(x0).float(), torch.tensor(x1).float()
        return matching.loss(sde, matching.Bridge(straight(x0), x0, x1, 0.0, month))

    train([logs], loss, 300)
    print("kappa, theta, sigma", logs.exp().tolist())
    assert logs.exp().tolist() == pytest.approx([kappa, theta, sigma], rel=0.1)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(2))

    def forward(self, x):
        return x @ self.matrix.T

    def inverse(self, x):
        return x @ self.matrix.inverse().T


@pytest.mark.parametrize("delta", [None, 0.05])
@pytest.mark.parametrize("kind", ["operator", "matrix"])
def test_correlated_noise_is_recovered(kind, delta, make_sde):
    true, learned, net = torch.tensor([[1.0, 0.8], [0.8, 1.0]]), Learned(), network(4, 12)
    operator = learned if kind == "operator" else None
    sde = make_sde(lambda t, y: 0 * y, lambda t, y: 1.0, noise_operator=learned)
    if kind == "matrix":
        sde = make_sde(sde.f, lambda t, y: learned.matrix.expand(len(y), 2, 2), "general")

    def loss():
        x0 = torch.randn(PAIRS, 2)
        x1 = x0 + torch.randn(PAIRS, 2) @ torch.linalg.cholesky(true).T
        bridge = matching.Bridge(polynomial(net, x0, x1), x0, x1, delta=delta, noise_operator=operator)
        return matching.loss(sde, bridge)

    train([learned.matrix, *net.parameters()], loss, 300)
    found = (learned.matrix @ learned.matrix.T).flatten().tolist()
    print(kind, delta, "covariance", found)
    assert found == pytest.approx(true.flatten().tolist(), rel=0.1)


def test_a_fast_rotation_is_recovered_from_wide_gaps(make_sde):
    """dz = (2 J - 1) z dt + dW, which turns by two radians from one observation to the next."""
    quarter_turn, net = torch.tensor([[0.0, -1.0], [1.0, 0.0]]), network(4, 12)
    found = nn.Parameter(torch.tensor([1.0, 0.5, 0.7]))  # the rotation, the decay and the noise
    sde = make_sde(lambda t, y: found[0] * y @ quarter_turn.T - found[1] * y, lambda t, y: found[2], additive=True)
    step = torch.matrix_exp(2 * quarter_turn - torch.eye(2))

    def loss():
        x0 = 0.5**0.5 * torch.randn(PAIRS, 2)
        x1 = x0 @ step.T + ((1 - math.exp(-2)) / 2) ** 0.5 * torch.randn(PAIRS, 2)
        return matching.loss(sde, matching.Bridge(polynomial(net, x0, x1), x0, x1))

    train([found, *net.parameters()], loss, 700)
    print("rotation, decay, noise", found.tolist())
    assert found.tolist() == pytest.approx([2, 1, 1], rel=0.1)
