"""Each scheme converges at its declared rate, to the right process."""

import numpy as np
import pytest
import torch

import sdesolve
from sdesolve.schemes import SCHEMES

F64 = torch.float64
A = torch.tensor([[-1.0, 0.8], [-0.3, -0.5]], dtype=F64)
B = torch.tensor([[0.2, -0.6], [0.4, 0.1]], dtype=F64)
G = torch.tensor([[0.5, -0.2, 0.1], [0.3, 0.4, -0.6]], dtype=F64)
MATRIX_NOISE = {"diagonal": 2, "scalar": 1, "additive": 3, "general": 2}
CASES = [(m, calculus, noise) for m, s in SCHEMES.items() for calculus in s.calculi for noise in s.orders]

DIFFUSIONS = {
    "diagonal": lambda t, y: 0.5 * y.sin() + 0.3 + 0.2 * t,
    "scalar": lambda t, y: (y.tanh() @ B.T + 0.3)[..., None],
    "additive": lambda t, y: G[None] * (1 + t * t),
    "general": lambda t, y: torch.stack([y.tanh() @ B.T, 0.5 * y.flip(1).cos()], 2),
}


def slope(steps, errors):
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


def tree(members, noise_type):
    size = members, MATRIX_NOISE[noise_type]
    return sdesolve.BrownianInterval(0, 1, size, F64, entropy=3, levy_area_approximation="foster")


def strong_order(sde, **options):
    """From the distance between solves at dt and dt / 2 on one path, which shrinks at the same rate as the error."""
    y0, steps = torch.tensor([0.8, -0.4], dtype=F64).repeat(1000, 1), 2.0 ** -np.arange(4, 9)
    ys = [
        sdesolve.sdeint(sde, y0, [0, 1], tree(1000, sde.noise_type), dt=dt, backend="torch", **options)[-1]
        for dt in steps
    ]
    return slope(steps[:-1], torch.stack(ys).diff(dim=0).square().mean((1, 2)).sqrt())


@pytest.mark.parametrize(("method", "calculus", "noise_type"), CASES)
def test_each_scheme_has_its_declared_strong_order(method, calculus, noise_type):
    sde = sdesolve.SDE(lambda t, y: y @ A.T + y.flip(1).sin() * t, DIFFUSIONS[noise_type], noise_type, calculus)
    assert strong_order(sde, method=method) >= SCHEMES[method].orders[noise_type] - 0.15


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
@pytest.mark.parametrize("noise_type", ["diagonal", "scalar"])
def test_derivative_free_milstein_has_strong_order_one(calculus, noise_type):
    sde = sdesolve.SDE(lambda t, y: y @ A.T, DIFFUSIONS[noise_type], noise_type, calculus)
    assert strong_order(sde, method="milstein", options={"grad_free": True}) >= 0.85


def linear_problem(noise_type, calculus, bm, y0):
    """An SDE with a non-symmetric Jacobian where the noise type allows one, and its exact solution at t = 1."""
    W, ito = bm(0, 1), calculus == "ito"
    if noise_type == "diagonal":
        rate, volatility = A[0], B[0]
        exact = y0 * (rate - ito * volatility**2 / 2 + volatility * W).exp()
        return (lambda t, y: rate * y), (lambda t, y: volatility * y), exact
    if noise_type == "additive":  # a free particle: the position integrates the velocity's noise
        W, U = bm(0, 1, return_U=True)
        exact = y0 + W @ G.T + torch.stack([y0[:, 1] + U @ G[1], 0 * U[:, 0]], 1)
        return (lambda t, y: torch.stack([y[:, 1], 0 * y[:, 0]], 1)), (lambda t, y: G[None]), exact
    columns = [B] if noise_type == "scalar" else [B, B @ B]  # these commute with each other and with the drift
    exponent = -0.5 * B + sum(W[:, j, None, None] * C - ito * C @ C / 2 for j, C in enumerate(columns))
    exact = (torch.linalg.matrix_exp(exponent) @ y0[..., None])[..., 0]
    return (lambda t, y: -0.5 * y @ B.T), (lambda t, y: torch.stack([y @ C.T for C in columns], 2)), exact


@pytest.mark.parametrize(("method", "calculus", "noise_type"), CASES)
def test_each_scheme_converges_to_the_closed_form(method, calculus, noise_type):
    bm, y0, dt = tree(100, noise_type), torch.tensor([0.8, -0.4], dtype=F64).repeat(100, 1), 2.0**-9
    f, g, exact = linear_problem(noise_type, calculus, bm, y0)
    y = sdesolve.sdeint(sdesolve.SDE(f, g, noise_type, calculus), y0, [0, 1], bm, method, dt, backend="torch")[-1]
    error, size = (y - exact).square().mean().sqrt(), exact.square().mean().sqrt()
    assert error < 2 * size * dt ** SCHEMES[method].orders[noise_type]
    if noise_type != "additive":
        other = linear_problem(noise_type, "ito" if calculus != "ito" else "stratonovich", bm, y0)[2]
        assert error < (other - exact).square().mean().sqrt() / 5


@pytest.mark.parametrize("tier", ["step", "trajectory"])
def test_euler_has_strong_order_one_half_and_weak_order_one_on_geometric_brownian_motion(tier):
    def solve(rate, volatility, members, steps):
        sde = sdesolve.SDE(lambda t, y: rate * y, lambda t, y: volatility * y)
        y = sdesolve.sdeint(
            sde, torch.ones(members, 4, dtype=F64), [0, 1], dt=1 / steps, method="euler", seed=0, tier=tier
        )
        return y[-1]

    counts, strong = np.array([16, 32, 64, 128]), []
    for steps in counts:
        W = sdesolve.wiener_paths(np.arange(steps + 1) / steps, (5000, 4), seed=0, dtype=F64)[-1]
        strong.append((solve(0.1, 0.6, 5000, steps) - (0.1 - 0.18 + 0.6 * W).exp()).abs().mean())
    weak = [abs(solve(1.0, 0.3, 100_000, steps).mean() - np.e) for steps in counts // 2]
    assert slope(1 / counts, strong) == pytest.approx(0.5, abs=0.05)
    assert slope(2 / counts, weak) == pytest.approx(1, abs=0.1)


def test_log_ode_gives_the_levy_area_its_full_variance():
    """In one step of dy = (dW0, y0 dW1), the midpoint rule leaves the area out, and so halves the variance of y1."""
    sde = sdesolve.SDE(
        lambda t, y: 0, lambda t, y: torch.stack([1 + 0 * y[:, 0], y[:, 0]], 1).diag_embed(), "general", "stratonovich"
    )
    for method, variance in (("log_ode", 0.5), ("midpoint", 0.25)):
        ys = sdesolve.sdeint(sde, torch.zeros(100_000, 2), [0, 0.5, 1], dt=1, method=method, seed=0, backend="torch")
        assert ys[1:, :, 1].var(1).tolist() == pytest.approx([variance / 4, variance], rel=0.04)


def test_rk4_takes_long_steps_on_an_advected_field_where_heun_blows_up():
    def advection(t, y):
        return (y.roll(1, -1) - y.roll(-1, -1)) / 2

    sde, y0 = sdesolve.SDE(advection, lambda t, y: 0.01, additive=True), torch.randn(3, 2, 8, 16)
    stable, unstable = (sdesolve.sdeint(sde, y0, [0, 100], dt=2.5, method=m)[-1].std() for m in ("rk4", "heun"))
    assert stable < y0.std() < 1e-6 * unstable
