"""The loss against closed-form KL divergences, and its options."""

import math

import pytest
import torch
from torch.testing import assert_close

from sdesolve import matching


def random_bridge(shape=(4, 2, 3), **keywords):
    terms = (shape[0], 3, *shape[1:])
    polynomial = matching.Polynomial(torch.randn(terms, requires_grad=True), 0.2 * torch.randn(terms))
    return matching.Bridge(polynomial, torch.randn(shape), torch.randn(shape), **keywords)


def test_loss_vanishes_on_the_priors_own_marginals(make_sde):
    """Geometric Brownian motion is a non-affine map of noise, with state-dependent diffusion."""

    def lognormal(eps, t):
        return torch.exp((0.3 - 0.5**2 / 2) * t[:, None] + 0.5 * t[:, None].sqrt() * eps)

    posterior = matching.Flow(lognormal, t0=0.5, t1=2.0, like=torch.empty(16, 2))
    ito = make_sde(lambda t, y: 0.3 * y, lambda t, y: 0.5 * y)
    stratonovich = make_sde(lambda t, y: (0.3 - 0.5**2 / 2) * y, lambda t, y: 0.5 * y, sde_type="stratonovich")
    assert matching.loss(ito, posterior).max() < 1e-25
    assert matching.loss(stratonovich, posterior).max() < 1e-25
    assert_close(matching.loss(make_sde(lambda t, y: 1.3 * y, ito.g), posterior), torch.full((16,), 6.0))


@pytest.mark.parametrize("draws", [1, 4])
def test_loss_of_a_brownian_bridge_averages_to_the_closed_form(draws, make_sde):
    """For dz = g dW and s^2 = delta^2 + a(1-a) g^2 T, the integrand's mean is (dx/T)^2 / 2g^2 + (g a / s)^2 / 2."""
    n, g, delta, dx, T = 200_000, 0.7, 0.05, 0.4, 2.5
    c = g * math.sqrt(T)
    polynomial = matching.Polynomial(torch.zeros(1, 1, 1), torch.full((1, 1, 1), math.log(c)))
    bridge = matching.Bridge(polynomial, torch.zeros(n, 1), torch.full((n, 1), dx), 3.0, 3.0 + T, delta=delta)
    root = math.sqrt(1 + 4 * (delta / c) ** 2)
    exact = dx**2 / (2 * g**2 * T) + ((1 + root**2) / root * math.atanh(1 / root) - 1) / 2
    estimates = matching.loss(make_sde(lambda t, y: 0 * y, lambda t, y: g), bridge, draws=draws)
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / math.sqrt(n) < 0.05 * exact


def test_uniform_times_cover_each_members_own_interval(make_sde):
    """A mean of t^2 / 2 against a driftless prior costs (t1^3 - t0^3) / 6 more than a mean of zero."""
    t0, t1 = torch.tensor([0.0, 2.0]), torch.tensor([1.0, 5.0])
    posterior = matching.Affine(lambda t: (t[:, None] ** 2 / 2, 1.0), t0, t1)
    found = matching.loss(make_sde(f=lambda t, y: 0 * y), posterior, eps=torch.zeros(2, 1), draws=100)
    assert_close(found, (t1**3 - t0**3) / 6, rtol=4 * 100**-1.5, atol=0)  # the error of stratified sampling


def test_affine_finds_the_states_shape_from_its_mean(make_sde):
    mean = torch.randn(5, 2)
    inferred, told = (matching.Affine(lambda t: (mean * t[:, None], 1.0), like=like) for like in (None, mean))
    first, second = (matching.loss(make_sde(), p, generator=torch.Generator().manual_seed(1)) for p in (inferred, told))
    assert first.shape == (5,)
    assert torch.equal(first, second)


def test_weights_multiply_each_components_share(make_sde):
    sde, bridge, eps = make_sde(g=lambda t, y: 0.5), random_bridge(delta=0.05), torch.randn(4, 2, 3)
    weights = torch.tensor([[0.5], [1.5]])
    z, f = matching.posterior_drift(sde, bridge, eps, 0.3)
    expected = (weights * ((f + z) / 0.5) ** 2).sum((1, 2)) / 2
    assert_close(matching.loss(sde, bridge, t=0.3, eps=eps, weights=weights), expected)


def test_a_generator_fixes_every_draw_and_leaves_the_global_one_alone(make_sde):
    sde, bridge = make_sde(g=lambda t, y: 2 + torch.sin(y.roll(1, 1))), random_bridge((4, 40))
    state = torch.get_rng_state()
    first, again, other = (matching.loss(sde, bridge, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["polynomial", "function", "affine", "flow"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_values_are_the_same_and_have_no_graph(mode, kind, make_sde, mixing):
    w, x = torch.rand(4, 3, requires_grad=True), torch.randn(4, 3)
    posterior = {
        "polynomial": random_bridge((4, 3), noise_operator=mixing),
        "function": matching.Bridge(lambda x0, x1, a: (w * a[:, None], w), x, -x, noise_operator=mixing),
        "affine": matching.Affine(lambda t: (w * t[:, None], 1 + w), noise_operator=mixing),
        "flow": matching.Flow(lambda eps, t: torch.sinh(eps) * (1 + w * t[:, None])),
    }[kind]
    sde, eps = make_sde(g=lambda t, y: 2 + torch.sin(w * y), noise_operator=mixing), torch.randn(4, 3)

    def results():
        return matching.loss(sde, posterior, t=0.6, eps=eps), *matching.posterior_drift(sde, posterior, eps, 0.6)

    expected = results()
    with mode():
        found = results()
    assert_close(found, expected)
    assert not any(part.requires_grad for part in found)


def test_float32_stays_float32_under_autocast(make_sde):
    net, x = torch.nn.Linear(3, 3).float(), torch.randn(4, 3).float()
    bridge = matching.Bridge(lambda x0, x1, a: (net(x0 * a[:, None]), 1.0), x, -x)
    sde, draw = make_sde(lambda t, y: net(t * y)), {"t": 0.5, "eps": x}
    with torch.autocast("cpu", torch.bfloat16):
        found = matching.loss(sde, bridge, **draw)
    assert found.dtype == torch.float32
    assert_close(found, matching.loss(sde, bridge, **draw), rtol=4 * torch.finfo(torch.bfloat16).eps, atol=0)


def test_with_a_generator_for_each_member_a_loss_does_not_depend_on_its_batch(make_sde):
    sde, mean, x = (
        make_sde(lambda t, y: -y, lambda t, y: 2 + y.roll(1, 1).sin()),
        torch.randn(4, 2, 3),
        torch.randn(4, 3),
    )

    def losses(rows):
        bridge = matching.Bridge(matching.Polynomial(mean[rows], 0 * mean[rows]), x[rows], -x[rows])
        generators = [torch.Generator().manual_seed(row) for row in rows]
        return matching.loss(sde, bridge, divergence="estimate", generator=generators)

    assert_close(losses([3, 1]), losses([0, 1, 2, 3])[[3, 1]])
