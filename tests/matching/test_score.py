"""The score against closed forms and finite differences."""

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from sdesolve import matching


def mean_and_scale(t):
    t = t[:, None]
    return torch.sin(t * torch.tensor([1.0, 2.0, 3.0])), 0.5 + t * torch.tensor([0.1, 0.4, 1.0])


def twist(eps, t):
    """A coupling layer, a sinh and a shear: neither affine nor triangular."""
    u, v = eps.unbind(1)
    v = torch.sinh(v) * torch.exp(t * torch.tanh(u)) + u**2
    return torch.stack([u + 0.5 * v + t, v], 1)


def untwist(z, t):
    u = z[:, 0] - 0.5 * z[:, 1] - t
    return torch.stack([u, torch.asinh((z[:, 1] - u**2) * torch.exp(-t * torch.tanh(u)))], 1)


def twist_log_det(eps, t):
    return torch.cosh(eps[:, 1]).log() + t * torch.tanh(eps[:, 0])


def test_autograd_score_of_an_affine_map_is_the_closed_form():
    def forward(eps, t):
        m, s = mean_and_scale(t)
        return m + s * eps

    def inverse(z, t):
        m, s = mean_and_scale(t)
        return (z - m) / s

    z, t = torch.randn(5, 3), torch.rand(5)
    m, s = mean_and_scale(t)
    for posterior in (matching.Flow(forward, inverse), matching.Affine(mean_and_scale)):
        assert_close(matching.score(posterior, z, t), (m - z) / s**2, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("log_det", [None, twist_log_det])
@pytest.mark.parametrize("grad", [True, False])
def test_score_of_a_non_affine_map_matches_finite_differences(log_det, grad):
    def log_density(z):
        eps = untwist(z, t)
        return -eps.square().sum(1) / 2 - twist_log_det(eps, t)

    t, h = torch.rand(8), 1e-6
    z = twist(torch.randn(8, 2), t)
    expected = torch.stack([(log_density(z + h * e) - log_density(z - h * e)) / (2 * h) for e in torch.eye(2)], 1)
    with torch.set_grad_enabled(grad):
        found = matching.score(matching.Flow(twist, untwist, log_det=log_det), z, t)
    assert_close(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("log_det", [None, twist_log_det])
def test_score_of_a_flow_is_differentiable_by_state_and_time(log_det):
    flow = matching.Flow(twist, untwist, log_det=log_det)
    inputs = torch.randn(2, 2, requires_grad=True), torch.rand(2, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z, t: matching.score(flow, z, t), inputs)


def test_score_under_correlated_noise_is_that_of_the_multivariate_normal(mixing):
    z, t = torch.randn(5, 3, requires_grad=True), torch.rand(5)
    m, s = mean_and_scale(t)
    root = s[:, :, None] * mixing.matrix
    (expected,) = torch.autograd.grad(MultivariateNormal(m, root @ root.mT).log_prob(z).sum(), z)
    assert_close(matching.score(matching.Affine(mean_and_scale, noise_operator=mixing), z, t), expected)


def test_inverse_undoes_sampling(mixing):
    posterior, eps = matching.Affine(mean_and_scale, noise_operator=mixing), torch.randn(4, 3)
    assert_close(posterior.inverse(posterior(eps, 0.3), 0.3), eps)


def test_a_flow_needs_no_inverse_for_its_drift(make_sde):
    eps, t = torch.randn(4, 2), torch.rand(4)
    z, f = matching.posterior_drift(make_sde(), matching.Flow(twist), eps, t)
    velocity = (twist(eps, t + 1e-6) - twist(eps, t - 1e-6)) / 2e-6
    assert_close(z, twist(eps, t))
    assert_close(f, velocity + matching.score(matching.Flow(twist, untwist), z, t) / 2)
