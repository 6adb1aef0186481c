"""The observation bridge, by both of its routes."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sdesolve import matching


def corrections(x0, x1, a):
    a = a[:, None]
    return torch.sin(3 * a) * x0 * x1, torch.exp(a * x1)


def polynomial():
    return matching.Polynomial(torch.randn(4, 5, 3), 0.3 * torch.randn(4, 3, 1))


@pytest.fixture
def observations():
    t0 = torch.randn(4)
    return torch.randn(4, 3), torch.randn(4, 3), t0, t0 + torch.tensor([0.1, 1.0, 6.0, 24.0])


@pytest.mark.parametrize("cheap", [True, False])
def test_bridge_meets_both_observations_with_deviation_delta(cheap, observations):
    x0, x1, t0, t1 = observations
    bridge, eps = matching.Bridge(polynomial() if cheap else corrections, *observations, delta=0.02), torch.randn(4, 3)
    assert_close(bridge(eps, t0), x0 + 0.02 * eps)
    assert_close(bridge(eps, t1), x1 + 0.02 * eps)


def test_bridge_follows_the_papers_formula(observations):
    x0, x1, t0, t1 = observations
    a, eps = torch.rand(4, 1), torch.randn(4, 3)
    mu, sigma = corrections(x0, x1, a[:, 0])
    expected = (1 - a) * x0 + a * x1 + a * (1 - a) * mu + (0.01 + a * (1 - a) * sigma) * eps
    assert_close(matching.Bridge(corrections, *observations)(eps, t0 + a[:, 0] * (t1 - t0)), expected)


def test_polynomial_is_a_legendre_series(observations):
    x0, x1, t0, t1 = observations
    terms, eps, a = polynomial(), torch.randn(4, 3), 0.3
    mu, log_c = (
        torch.from_numpy(np.polynomial.legendre.legval(2 * a - 1, part.movedim(1, 0).numpy()))
        for part in (terms.mean, terms.log_scale)
    )
    expected = (1 - a) * x0 + a * x1 + a * (1 - a) * mu + (0.01**2 + a * (1 - a) * log_c.exp() ** 2).sqrt() * eps
    assert_close(matching.Bridge(terms, *observations)(eps, t0 + a * (t1 - t0)), expected)


@pytest.mark.parametrize("cheap", [True, False])
def test_velocity_on_irregular_intervals_matches_finite_differences(cheap, observations, make_sde):
    _, _, t0, t1 = observations
    bridge = matching.Bridge(polynomial() if cheap else corrections, *observations)
    eps, t = torch.randn(4, 3), torch.lerp(t0, t1, torch.tensor([0.05, 0.3, 0.6, 0.99]))
    _, velocity = matching.posterior_drift(make_sde(g=lambda t, y: 0.0), bridge, eps, t)
    assert_close(velocity, (bridge(eps, t + 1e-6) - bridge(eps, t - 1e-6)) / 2e-6, rtol=1e-7, atol=1e-7)


def test_a_float32_bridge_far_from_time_zero_loses_nothing(make_sde):
    x0, x1 = torch.randn(2, 4, 3).float()
    near, far = (
        matching.loss(
            make_sde(), matching.Bridge(corrections, x0, x1, t0, t0 + 1), generator=torch.Generator().manual_seed(0)
        )
        for t0 in (0.0, 4e5)
    )
    assert_close(far, near)


def test_a_float32_time_at_the_end_of_the_interval_is_inside_it():
    x = torch.randn(4, 3)
    bridge = matching.Bridge(corrections, x, -x, 0.0, 0.1)
    assert_close(bridge(torch.zeros(4, 3), torch.tensor(0.1, dtype=torch.float32)), -x)
