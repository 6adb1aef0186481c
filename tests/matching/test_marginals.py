"""Simulating the posterior's drift with the SDE's noise reproduces the posterior's marginals."""

import math

import pytest
import torch

import sdesolve
from sdesolve import matching

MEMBERS = 4000
# Kolmogorov's distance exceeds this with probability 1e-4 when the law is right. It allows nothing for
# Euler's own error, which small steps and slowly moving means keep well below it.
CRITICAL = math.sqrt(math.log(2 / 1e-4) / (2 * MEMBERS))


def affine(**keywords):
    def mean_and_scale(t):
        t = t[:, None]
        return torch.sin(t * torch.tensor([1.0, 0.5, -1.5])), 0.6 + t * torch.tensor([0.4, -0.1, 0.1])

    return matching.Affine(mean_and_scale, **keywords)


def skewed():
    def forward(eps, t):
        return torch.sinh(0.5 * eps + t[:, None]) + t[:, None] * eps[:, :1] * torch.tensor([0.0, 0.5, -0.5])

    def inverse(z, t):
        first = 2 * (torch.asinh(z[:, :1]) - t[:, None])
        return 2 * (torch.asinh(z - t[:, None] * first * torch.tensor([0.0, 0.5, -0.5])) - t[:, None])

    return matching.Flow(forward, inverse)


def bridge():
    x0 = torch.tensor([1.0, 0.0, -1.0]).expand(MEMBERS, 3)
    return matching.Bridge(
        matching.Polynomial(0.5 * torch.randn(1, 3, 3), 0.2 * torch.randn(1, 2, 3)), x0, -x0, delta=0.4
    )


def coupled(t, y):
    return 0.8 + 0.4 * torch.sin(1.5 * y + y.roll(1, 1))


def matrix(t, y):
    return 0.7 * torch.eye(3, 2) + 0.3 * torch.sin(y[:, :, None] + y[:, None, :2])


def distance_from_the_marginals(sde, posterior, drift_sde=None):
    """The worst Kolmogorov distance from N(0, 1) of the simulated paths' noise, over times and directions."""

    def drift(t, z):
        return matching.posterior_drift(drift_sde or sde, posterior, posterior.inverse(z, t), t)[1]

    simulated = sdesolve.SDE(drift, sde.g, sde.noise_type, noise_operator=getattr(sde, "noise_operator", None))
    ts = torch.tensor([0.0, 0.5, 1.0])
    with torch.no_grad():
        z0 = posterior(torch.randn(MEMBERS, 3), 0.0)
        zs = sdesolve.sdeint(simulated, z0, ts, dt=1 / 256, method="euler", seed=0, backend="torch")
    eps = torch.cat([posterior.inverse(z, t) for z, t in zip(zs[1:], ts[1:], strict=True)], 1)
    sums = (eps + eps.reshape(-1, 2, 3).roll(1, 2).flatten(1)) / math.sqrt(2)  # these see correlations
    levels = torch.special.ndtr(torch.cat([eps, sums], 1).sort(0).values)
    return (levels - (torch.arange(MEMBERS)[:, None] + 0.5) / MEMBERS).abs().max() + 0.5 / MEMBERS


@pytest.mark.parametrize("case", ["constant", "coupled", "singular matrix", "correlated", "flow", "bridge"])
def test_simulating_the_posterior_drift_reproduces_the_marginals(case, make_sde, mixing):
    sde, posterior = {
        "constant": (make_sde(), affine()),
        "coupled": (make_sde(g=coupled), affine()),
        "singular matrix": (make_sde(g=matrix, noise_type="general"), affine()),
        "correlated": (make_sde(g=coupled, noise_operator=mixing), affine(noise_operator=mixing)),
        "flow": (make_sde(g=coupled), skewed()),
        "bridge": (make_sde(g=coupled), bridge()),
    }[case]
    distance = distance_from_the_marginals(sde, posterior)
    print(f"{case}: Kolmogorov distance {distance:.3f}, critical value {CRITICAL:.3f}")
    assert distance < CRITICAL


def test_the_marginals_are_missed_without_the_divergence_term(make_sde):
    distance = distance_from_the_marginals(make_sde(g=coupled), affine(), make_sde(g=coupled, additive=True))
    print(f"without div D: Kolmogorov distance {distance:.3f}")
    assert distance > 2 * CRITICAL
