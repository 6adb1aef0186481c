"""The observation bridge, by both of its routes."""

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal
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
    assert_close(matching.Bridge(corrections, *observations, delta=0.01)(eps, t0 + a[:, 0] * (t1 - t0)), expected)


def test_polynomial_is_a_legendre_series(observations):
    x0, x1, t0, t1 = observations
    terms, eps, a = polynomial(), torch.randn(4, 3), 0.3
    mu, log_c = (
        torch.from_numpy(np.polynomial.legendre.legval(2 * a - 1, part.movedim(1, 0).numpy()))
        for part in (terms.mean, terms.log_scale)
    )
    expected = (1 - a) * x0 + a * x1 + a * (1 - a) * mu + (0.01**2 + a * (1 - a) * log_c.exp() ** 2).sqrt() * eps
    assert_close(matching.Bridge(terms, *observations, delta=0.01)(eps, t0 + a * (t1 - t0)), expected)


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


def straight(like):
    """Corrections of zero, whose c = 1 has nothing to do with the SDE."""
    zeros = like.new_zeros(1, 1, *like.shape[1:])
    return matching.Polynomial(zeros, zeros)


def varying_matrix(t, y):
    return torch.eye(3) + 0.3 * torch.sin(y[:, :, None] + 2 * y[:, None, :] + t[..., None])


@pytest.fixture(params=["diagonal", "operator", "shared matrix", "wide matrix", "varying matrix"])
def noise(request, mixing):
    """An SDE's keywords, and G if it is constant."""
    g, wide = torch.tensor([0.5, -1.0, 2.0]), torch.randn(3, 5)
    return {
        "diagonal": ({"g": lambda t, y: g}, g.diag()),
        "operator": ({"g": lambda t, y: g, "noise_operator": mixing}, g[:, None] * mixing.matrix),
        "shared matrix": ({"g": lambda t, y: mixing.matrix[None], "noise_type": "general"}, mixing.matrix),
        "wide matrix": ({"g": lambda t, y: wide.expand(len(y), 3, 5), "noise_type": "additive"}, wide),
        "varying matrix": ({"g": varying_matrix, "noise_type": "general"}, None),
    }[request.param]


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_loss_of_brownian_motion_is_its_negative_log_likelihood_in_any_unit(unit, noise, make_sde):
    keywords, G = noise
    if G is None:
        pytest.skip("no closed form")
    sde = make_sde(lambda t, y: 0 * y, **keywords | {"g": lambda t, y: unit * keywords["g"](t, y)})
    step, n = unit * torch.randn(3), 20_000
    x0 = torch.full((n, 3), 5 * unit)
    found = matching.loss(sde, matching.Bridge(straight(x0), x0, x0 + step, 1.0, 3.0))
    exact = -MultivariateNormal(torch.zeros(3), 2 * unit**2 * G @ G.T).log_prob(step)
    lesson = 6 * 2e-3 * np.log1p(np.log(4 * unit if unit >= 1 else unit / 2) ** 2)  # for log_scale's wrong level
    assert -4 * found.std() / n**0.5 < found.mean() - exact < 4 * found.std() / n**0.5 + lesson
    assert found.std() < 0.05 * n**0.5 / 4


@pytest.mark.parametrize("delta", [None, 0.1])
@pytest.mark.parametrize("cheap", [True, False])
def test_an_adapted_bridge_moves_as_its_marginals_do(cheap, delta, noise, observations, make_sde):
    """The continuity equation, d log q / dt + div v + v . score = 0, with a drift that turns."""
    x0, x1, t0, _ = observations
    spin = torch.randn(3, 3)
    sde = make_sde(lambda t, y: torch.tanh(y @ spin), **noise[0])
    bridge = matching.Bridge(polynomial() if cheap else corrections, x0, x1, t0, t0 + 2, delta=delta).under(sde)
    t, h = t0 + torch.tensor([0.05, 0.6, 1.2, 1.9]), 1e-6
    z = bridge(torch.randn(4, 3), t)

    def velocity(z):
        return matching.posterior_drift(make_sde(g=lambda t, y: 0.0), bridge, bridge.inverse(z, t), t)[1]

    divergence = sum((velocity(z + h * e) - velocity(z - h * e)) @ e for e in torch.eye(3)) / (2 * h)
    change = (bridge.log_prob(z, t + h) - bridge.log_prob(z, t - h)) / (2 * h)
    assert_close(-change, divergence + (velocity(z) * matching.score(bridge, z, t)).sum(1), rtol=1e-5, atol=1e-5)


def test_the_bound_is_tight_for_geometric_brownian_motion(make_sde):
    n, x0, x1, sigma, gap = 100_000, 100.0, 108.0, 0.2, 0.1
    starts = torch.full((n, 1), x0)
    bridge = matching.Bridge(straight(starts), starts, torch.full((n, 1), x1), 0.0, gap)
    found = matching.loss(make_sde(lambda t, y: 0.05 * y, lambda t, y: sigma * y), bridge)
    law = torch.distributions.LogNormal(np.log(x0) + (0.05 - sigma**2 / 2) * gap, sigma * gap**0.5)
    excess, error = found.mean() + law.log_prob(torch.tensor(x1)), 4 * found.std() / n**0.5
    assert -error < excess < 0.01 + error


@pytest.mark.parametrize("size", [3, 40])
def test_weights_leave_the_true_noise_a_stationary_point(size, make_sde):
    """The weighted squares pull at a learned operator, and its weighted determinant must pull back as hard."""
    n, matrix = 10_000, (torch.eye(size) + 0.5 * torch.eye(size).roll(1, 0)).requires_grad_()

    def operator(x):
        return x @ matrix.T

    operator.inverse = lambda x: x @ matrix.inverse().T
    sde, x0 = make_sde(lambda t, y: 0 * y, lambda t, y: 1.0, noise_operator=operator), torch.zeros(n, size)
    bridge = matching.Bridge(straight(x0), x0, operator(torch.randn(n, size)).detach(), turning=False)
    (slope,) = torch.autograd.grad(matching.loss(sde, bridge, weights=torch.linspace(0.2, 2, size)).mean(), matrix)
    assert slope.abs().max() < 0.3  # without the determinant, 2


@pytest.mark.parametrize("kind", ["compiled", "once differentiable"])
def test_a_drift_with_no_second_derivative_still_turns_the_bridge(kind, make_sde):
    spin = torch.tensor([[0.0, 2.0], [-2.0, 0.0]])

    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y @ spin)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: grad @ spin.T))

    f = Once.apply if kind == "once differentiable" else torch.compile(lambda y: y @ spin, backend="aot_eager")
    x0, x1, eps = torch.randn(3, 4, 2)
    bridge = matching.Bridge(straight(x0), x0, x1)
    found = matching.loss(make_sde(lambda t, y: f(y)), bridge, t=0.3, eps=eps)
    assert_close(found, matching.loss(make_sde(lambda t, y: y @ spin), bridge, t=0.3, eps=eps))
