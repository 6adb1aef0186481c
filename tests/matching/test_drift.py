"""The posterior's drift against its definition, with dense Jacobians taken one member at a time."""

import pytest
import torch
from torch.func import jacrev
from torch.testing import assert_close

from sdesolve import matching

RATES = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)


def mean_and_scale(t):
    return torch.sin(t[:, None] * RATES), torch.exp(0.3 * t[:, None] * RATES)


def coupled(t, y):
    """Each g_i depends on its own component and on the others."""
    return 1 + 0.4 * torch.sin(y + 2 * y.roll(1, -1) + t)


def matrix(columns):
    mix = torch.linspace(-1, 1, 9 * columns).reshape(3, 3 * columns)
    return lambda t, y: torch.eye(3, columns) + 0.3 * torch.sin(y @ mix + t).reshape(*y.shape, columns)


def noise_case(name, mixing):
    """The SDE's keywords, and G(t, y) of one member as a dense matrix."""
    if name == "diagonal":
        return {"g": coupled}, lambda t, y: torch.diag(coupled(t, y))
    if name == "correlated":
        return {"g": coupled, "noise_operator": mixing}, lambda t, y: coupled(t, y)[:, None] * mixing.matrix
    if name == "broadcast":
        return {"g": lambda t, y: 1 + y.square().sum(1, keepdim=True)}, lambda t, y: (1 + y @ y) * torch.eye(3)
    if name == "additive":
        constant = torch.eye(3) + 0.2 * torch.randn(3, 3)
        return {"g": lambda t, y: (1 + t[..., None]) * constant, "noise_type": name}, lambda t, y: (1 + t) * constant
    g = matrix({"scalar": 1, "narrow": 2, "square": 3, "wide": 5}[name])
    return {"g": g, "noise_type": "scalar" if name == "scalar" else "general"}, g


def ito_correction(G, t, z):
    return torch.einsum("ikj,jk->i", jacrev(G, 1)(t, z), G(t, z)) / 2


def ito_drift(G, t, eps):
    m, s = (part[0] for part in mean_and_scale(t[None]))
    z = m + s * eps
    velocity = RATES * torch.cos(t * RATES) + 0.3 * RATES * s * eps
    divergence = torch.einsum("ijj->i", jacrev(lambda y: G(t, y) @ G(t, y).T)(z))
    return z, velocity + G(t, z) @ G(t, z).T @ (-eps / s) / 2 + divergence / 2


INVERTIBLE = ["diagonal", "correlated", "broadcast", "additive", "square", "wide"]


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
@pytest.mark.parametrize("name", [*INVERTIBLE, "scalar", "narrow"])
def test_posterior_drift_is_the_definition(name, sde_type, make_sde, mixing):
    keywords, G = noise_case(name, mixing)
    eps, t = torch.randn(3, 3), torch.rand(3)
    z, f = matching.posterior_drift(make_sde(sde_type=sde_type, **keywords), matching.Affine(mean_and_scale), eps, t)
    for i in range(3):
        state, drift = ito_drift(G, t[i], eps[i])
        if sde_type == "stratonovich":
            drift = drift - ito_correction(G, t[i], state)
        assert_close((z[i], f[i]), (state, drift), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
@pytest.mark.parametrize("name", INVERTIBLE)
def test_loss_is_girsanovs_integrand_times_the_interval(name, sde_type, make_sde, mixing):
    keywords, G = noise_case(name, mixing)
    sde = make_sde(f=lambda t, y: torch.cos(t) * y, sde_type=sde_type, **keywords)
    eps, t0, t1 = torch.randn(3, 3), -torch.rand(3), 1 + torch.rand(3)
    t = torch.rand(3)
    found = matching.loss(sde, matching.Affine(mean_and_scale, t0, t1), t=t, eps=eps)
    for i in range(3):
        z, f = ito_drift(G, t[i], eps[i])
        gap = f - torch.cos(t[i]) * z - (ito_correction(G, t[i], z) if sde_type == "stratonovich" else 0)
        D = G(t[i], z) @ G(t[i], z).T
        assert_close(found[i], (t1[i] - t0[i]) * gap @ torch.linalg.solve(D, gap) / 2)


@pytest.mark.parametrize("name", ["diagonal", "correlated", "square"])
def test_estimated_divergence_leaves_the_loss_unbiased(name, make_sde, mixing):
    sde, posterior = make_sde(**noise_case(name, mixing)[0]), matching.Affine(mean_and_scale)
    eps = torch.randn(1, 3)
    exact = matching.loss(sde, posterior, t=0.4, eps=eps, divergence="exact")
    estimates = matching.loss(sde, posterior, t=0.4, eps=eps.expand(40_000, 3), divergence="estimate")
    assert estimates.std() > 0
    assert (estimates.mean() - exact).abs() < 4 * estimates.std() / 200


def test_estimated_divergence_is_exact_for_an_elementwise_g(make_sde):
    sde, posterior = make_sde(g=lambda t, y: 2 + torch.sin(y)), matching.Affine(lambda t: (0.0, 1.0))
    eps = torch.randn(2, 3, 4, 5)
    g = 2 + torch.sin(eps)
    residual = (-(g**2) * eps / 2 + g * torch.cos(eps) + eps) / g
    assert_close(matching.loss(sde, posterior, eps=eps), residual.square().sum((1, 2, 3)) / 2)


def test_g_is_differentiated_by_its_argument_alone(make_sde):
    """g closes over a tensor that the state also depends on, which is no dependence on the state."""
    shared = torch.rand(4, 3, requires_grad=True)
    sde, eps = make_sde(g=lambda t, y: shared), torch.randn(4, 3)
    _, f = matching.posterior_drift(sde, matching.Affine(lambda t: (shared, 1.0)), eps, 0.5)
    assert_close(f, -(shared**2) * eps / 2)


@pytest.mark.parametrize("declared", [True, False])
def test_a_g_that_ignores_the_state_is_called_once_and_never_differentiated(declared, make_sde):
    scale, events = torch.ones(3, requires_grad=True), []

    def g(t, y):
        events.append("forward")
        result = scale.exp()
        if result.requires_grad:
            result.register_hook(lambda grad: events.append("backward"))
        return result

    for _ in ("first use, with its checks", "second use"):
        events.clear()
        matching.loss(make_sde(g=g, additive=declared), matching.Affine(mean_and_scale), eps=torch.randn(4, 3))
    assert events == ["forward"]


def test_f_and_g_serves_in_place_of_f_and_g_apart(make_sde):
    joint = make_sde(f_and_g=lambda t, y: (-y, coupled(t, y)))
    del joint.f, joint.g
    posterior, draw = matching.Affine(mean_and_scale), {"t": torch.rand(4), "eps": torch.randn(4, 3)}
    assert_close(matching.loss(joint, posterior, **draw), matching.loss(make_sde(g=coupled), posterior, **draw))


@pytest.mark.parametrize("shape", [(4,), (4, 2, 3)])
def test_a_matrix_g_on_a_state_of_any_shape_agrees_with_its_diagonal(shape, make_sde):
    def diagonal(t, y):
        return 2 + torch.sin(y + y.reshape(4, -1).sum(1).reshape(t.shape))

    def dense(t, y):
        return torch.diag_embed(diagonal(t, y).reshape(4, -1)).reshape(*shape, -1)

    posterior = matching.Affine(lambda t: (0.5, 2.0))
    draw = {"t": 0.2, "eps": torch.randn(shape), "weights": torch.rand(shape[1:])}
    sde = make_sde(g=dense, noise_type="scalar" if len(shape) == 1 else "general")
    assert_close(matching.loss(sde, posterior, **draw), matching.loss(make_sde(g=diagonal), posterior, **draw))
