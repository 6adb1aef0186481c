"""Gaussian posteriors with full and low-rank covariance, densities, and costs that must not grow with the batch."""

import pytest
import torch
from torch.distributions import Laplace, LowRankMultivariateNormal, MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

from sdesolve import matching


@pytest.fixture(params=["diagonal", "operator", "full", "low rank"])
def gaussian(request, mixing):
    """A posterior, and the same marginals as one of torch's dense distributions."""
    weights = torch.randn(5, 3, 3)

    def parts(t):
        waves = torch.sin(weights * (1 + t[:, None, None]))
        return waves[..., 0], waves[..., 1].exp(), waves

    def marginal(t):
        mean, scale, waves = parts(t)
        if request.param == "full":
            return MultivariateNormal(mean, scale_tril=waves.tril(-1) + scale.diag_embed())
        if request.param == "low rank":
            return LowRankMultivariateNormal(mean, waves[..., :2], scale)
        return Normal(mean, scale)

    def dense(t):
        law = marginal(t)
        if not isinstance(law, Normal):
            return MultivariateNormal(law.mean, law.covariance_matrix)
        root = law.scale[..., None] * (mixing.matrix if request.param == "operator" else torch.eye(3))
        return MultivariateNormal(law.mean, root @ root.mT)

    operator = mixing if request.param == "operator" else None
    return matching.Affine(marginal, like=torch.empty(5, 3), noise_operator=operator), dense


def test_density_score_and_moments_are_torchs(gaussian):
    (posterior, dense), z, t = gaussian, torch.randn(5, 3, requires_grad=True), torch.rand(5)
    law = dense(t)
    assert_close(posterior.log_prob(z, t), law.log_prob(z))
    assert_close(matching.score(posterior, z, t), torch.autograd.grad(law.log_prob(z).sum(), z)[0])
    assert_close(posterior.moments(t), (law.mean, law.variance))
    assert_close(posterior(posterior.inverse(z, t), t), z)


def test_the_drift_is_that_of_the_same_map_as_a_flow(gaussian, make_sde):
    posterior, eps, t = gaussian[0], torch.randn(5, 3), torch.rand(5)
    expected = matching.posterior_drift(make_sde(), matching.Flow(posterior), eps, t)
    assert_close(matching.posterior_drift(make_sde(), posterior, eps, t), expected)


def test_the_initial_kl_is_torchs(gaussian, mixing):
    posterior, dense = gaussian
    mean, scale, start = torch.randn(3), torch.rand(3) + 0.5, dense(torch.zeros(5))
    correlated = MultivariateNormal(mean, mixing.matrix @ mixing.matrix.T)
    assert_close(matching.initial_kl(posterior, correlated), kl_divergence(start, correlated))
    independent = MultivariateNormal(mean, scale_tril=scale.diag())
    assert_close(matching.initial_kl(posterior, Normal(mean, scale)), kl_divergence(start, independent))


def test_the_initial_kl_to_any_law_is_unbiased():
    n, initial = 20_000, Laplace(torch.zeros(1), 1.0)
    found = matching.initial_kl(matching.Affine(lambda t: (0.5, 2.0), like=torch.empty(n, 1)), initial)
    assert abs(found.mean() - kl_divergence(Normal(0.5, 2.0), initial)) < 4 * found.std() / n**0.5


@pytest.mark.parametrize("log_det", [None, lambda eps, t: (t[:, None] * eps + t[:, None].log()).sum(1)])
def test_a_flows_density_is_the_log_normal(log_det):
    flow = matching.Flow(
        lambda eps, t: (t[:, None] * eps).exp(), lambda z, t: z.log() / t[:, None], 0.5, 1.0, log_det=log_det
    )
    z, t = torch.rand(4, 2) + 0.1, 0.5 + torch.rand(4) / 2
    assert_close(flow.log_prob(z, t), torch.distributions.LogNormal(0.0, t[:, None]).log_prob(z).sum(1))


def test_a_shared_matrix_is_factored_once_and_has_every_derivative(make_sde, mixing, monkeypatch):
    eps, posterior = torch.randn(4, 3), matching.Affine(lambda t: (t[:, None], 1.0))

    def loss(matrix, spread=lambda matrix: matrix[None]):
        sde = make_sde(g=lambda t, y: spread(matrix.T), noise_type="general")
        return matching.loss(sde, posterior, t=0.5, eps=eps)

    matrix = mixing.matrix.requires_grad_()
    assert_close(loss(matrix), loss(matrix, lambda matrix: matrix.repeat(4, 1, 1)))
    assert torch.autograd.gradcheck(loss, matrix) and torch.autograd.gradgradcheck(loss, matrix)

    factored, factor = [], torch.linalg.lu_factor_ex
    monkeypatch.setattr(torch.linalg, "lu_factor_ex", lambda matrix: factored.append(len(matrix)) or factor(matrix))
    loss(matrix, lambda matrix: matrix.expand(4, 3, 3))
    assert factored == [1]


@pytest.mark.parametrize(("mixes", "passes"), [(False, 1), (True, 24)])
def test_the_exact_divergence_takes_one_pass_only_where_g_is_elementwise(mixes, passes, make_sde, monkeypatch):
    def g(t, y):
        # Near the states that are drawn, the second form is element-wise too.
        return 2 + torch.sin(y + t) + (torch.relu(y.sum(1, keepdim=True) - 1e3) if mixes else 0)

    sde, posterior, eps = make_sde(g=g), matching.Affine(lambda t: (0.0, 1.0)), torch.randn(2, 24)
    _, f = matching.posterior_drift(sde, posterior, eps, 0.5)
    assert_close(f, -(g(0.5, eps) ** 2) * eps / 2 + g(0.5, eps) * torch.cos(eps + 0.5))

    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **keys: calls.append(None) or grad(*args, **keys))
    matching.posterior_drift(sde, posterior, eps, 0.5)
    assert len(calls) == 1 + passes
