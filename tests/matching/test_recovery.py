"""Training by matching alone recovers the process behind the data."""

import math

import pytest
import torch
from torch import nn

from sdesolve import matching

RATE, DIFFUSION = 1.0, 0.5


def ornstein_uhlenbeck_pairs(lengths):
    """Exact stationary pairs of observations, `lengths` apart."""
    deviation, memory = DIFFUSION / math.sqrt(2 * RATE), torch.exp(-RATE * lengths)
    x0 = deviation * torch.randn_like(lengths)
    return x0, memory * x0 + deviation * (1 - memory**2).sqrt() * torch.randn_like(lengths)


def polynomial(net, x0, x1, lengths, g):
    mean, log_scale = net(torch.cat([x0, x1, lengths], 1))[:, :, None].chunk(2, 1)
    return matching.Polynomial(mean, log_scale + (g * lengths.sqrt()).log()[:, None] * torch.eye(3, 1))


def function(net, x0, x1, lengths, g):
    def corrections(x0, x1, a):
        ends = (torch.stack([a, 1 - a], 1) + 1e-3).log() / 4  # lets sigma rise steeply at both ends
        mu, log_sigma = net(torch.cat([x0, x1, a[:, None], ends], 1)).chunk(2, 1)
        return mu, g * log_sigma.exp()

    return corrections


@pytest.mark.parametrize(("route", "irregular"), [(polynomial, False), (polynomial, True), (function, False)])
def test_matching_recovers_an_ornstein_uhlenbeck_process_within_ten_percent(route, irregular, make_sde):
    torch.set_default_dtype(torch.float32)
    steps, members = 1800, 1024
    rate, log_g = nn.Parameter(torch.tensor(0.2)), nn.Parameter(torch.tensor(0.0))
    inputs, outputs = (3, 6) if route is polynomial else (5, 2)
    net = nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, outputs))
    sde = make_sde(lambda t, y: -rate * y, lambda t, y: log_g.exp(), additive=True)
    optimiser = torch.optim.Adam([rate, log_g, *net.parameters()], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        lengths = 0.25 + 1.5 * torch.rand(members, 1) if irregular else torch.ones(members, 1)
        x0, x1 = ornstein_uhlenbeck_pairs(lengths)
        bridge = matching.Bridge(route(net, x0, x1, lengths, log_g.exp()), x0, x1, 0.0, lengths[:, 0])
        optimiser.zero_grad()
        matching.loss(sde, bridge).mean().backward()
        optimiser.step()
        schedule.step()
    print(f"{route.__name__}, irregular={irregular}: rate {rate.item():.3f}, diffusion {log_g.exp().item():.3f}")
    assert rate.item() == pytest.approx(RATE, rel=0.1)
    assert log_g.exp().item() == pytest.approx(DIFFUSION, rel=0.1)
