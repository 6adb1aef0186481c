"""after_step and stop, against closed forms, on every tier."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import sdesolve
from sdesolve import SDE, Jumps, sdeint
from tests.support import assert_close, assert_like_torch, assert_mean, device_of, needs_triton

F64 = torch.float64
TS = [0, 0.02, 0.03, 0.1, 0.22, 0.33, 0.41]  # with dt = 0.05: two outputs in one step, one on the grid, a short end
TIERS = [
    {"backend": "numba", "tier": "trajectory"},
    {"backend": "numba", "tier": "step"},
    pytest.param({"backend": "triton", "tier": "trajectory"}, marks=needs_triton),
]
BROWNIAN = SDE(lambda t, y: 0.0, lambda t, y: 1.0)


def tier_name(options):
    return " ".join(options.values())


def test_reflected_brownian_motion_has_the_folded_normal_law_on_and_off_the_grid():
    sde = SDE(BROWNIAN.f, BROWNIAN.g, after_step=lambda t, y: y.abs())
    ts = [0, 0.3, 1]
    ys = sdeint(sde, torch.full((100_000,), 0.25), ts, dt=1 / 128, method="euler", seed=0)
    for t, y in zip(ts[1:], ys[1:], strict=True):
        assert stats.kstest(y, stats.foldnorm(0.25 / t**0.5, scale=t**0.5).cdf).pvalue > 1e-3


def test_after_step_may_write_to_its_argument_and_still_fuses():
    def absorb(t, y):
        y[y < 0] = 0
        return y

    options = {"y0": torch.zeros(20, 2), "ts": TS, "dt": 0.05, "method": "euler", "seed": 0}
    found = sdeint(SDE(BROWNIAN.f, BROWNIAN.g, after_step=absorb), tier="trajectory", **options)
    assert_close(
        found, sdeint(SDE(BROWNIAN.f, BROWNIAN.g, after_step=lambda t, y: y.relu()), backend="torch", **options)
    )


def test_after_step_runs_once_a_step_at_its_end():
    sde = SDE(lambda t, y: 0.0, lambda t, y: 0.0, after_step=lambda t, y: y + t)
    for direction in (1, -1):
        ys = sdeint(sde, torch.zeros(1), direction * torch.tensor([0, 1.5, 3]), dt=1)
        assert ys[:, 0].tolist() == [0, direction * (1 + 1.5), direction * (1 + 2 + 3)]


@pytest.mark.parametrize("options", TIERS[:2], ids=tier_name)
def test_after_step_and_its_gradient_are_the_same_on_every_tier(options):
    radius = torch.tensor(2.0, dtype=F64, requires_grad=True)
    sde = SDE(
        lambda t, y: y.roll(1, 1),
        lambda t, y: y.cos(),
        after_step=lambda t, y: radius * y / y.norm(dim=1, keepdim=True),
    )
    assert_like_torch(sde, torch.randn(5, 3, dtype=F64), TS, [radius], **options)


@pytest.mark.parametrize(
    "options", [{"adaptive": True, "rtol": 0.1, "atol": 0.1}, {"ts": [[0, 0.1], [1, 0.7]]}, {"method": "heun"}], ids=str
)
def test_after_step_holds_with_adaptive_steps_own_times_and_the_other_calculus(options):
    sde = SDE(lambda t, y: -5.0, lambda t, y: 1.0, after_step=lambda t, y: y.clamp(min=0))
    options = {"ts": [0, 1], "dt": 0.1, "backend": "torch"} | options
    assert sdeint(sdesolve.to_stratonovich(sde), torch.zeros(2, 50), **options).min() == 0


def test_first_passage_times_of_drifting_brownian_motion_have_the_inverse_gaussian_law():
    sde = SDE(lambda t, y: 0.5, lambda t, y: 0.8)
    ys, when = sdeint(sde, torch.zeros(200_000), [0, 2], dt=1 / 128, method="euler", seed=0, stop=lambda t, y: 1 - y)
    law = stats.invgauss(2 * 0.8**2, scale=1 / 0.8**2)
    for t in (0.25, 0.3, 1, 2):
        assert_mean(when <= t, law.cdf(t))
    assert_close(ys[-1, when.isfinite()], torch.ones(int(when.isfinite().sum())))
    assert_mean(ys[-1] - 0.5 * when.clamp(max=2), 0)  # optional stopping


@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "general"])
def test_crossings_use_the_noise_across_a_slanted_moving_boundary(noise_type):
    """c is a Brownian motion with drift, so even four steps give its exact chance of reaching zero."""
    normal, G = torch.tensor([1.0, -2.0]), torch.tensor([[0.3, 0.5, -0.2], [0.1, -0.1, 0.4]])
    g = {"diagonal": G[:, 0], "scalar": G[None, :, 1:2], "general": G[None]}[noise_type]
    sigma = float((g * normal if noise_type == "diagonal" else normal @ g).norm())
    sde = SDE(lambda t, y: 0.0, lambda t, y: g, noise_type)

    def stop(t, y):
        return 0.6 - 0.3 * t - y @ normal

    ys, when = sdeint(
        sde, torch.zeros(100_000, 2), [0, 1], dt=0.25, method="euler", seed=0, stop=stop, tier="trajectory"
    )
    assert_mean(when.isfinite(), stats.invgauss(2 * sigma**2 / 0.36, scale=0.36 / sigma**2).cdf(1))
    assert stop(when, ys[-1])[when.isfinite()].abs().max() < 1e-5


def up_and_out_call(spot, strike, barrier, rate, sigma):
    """At one year, from the density of a Brownian motion with drift that has stayed below a level."""
    drift, level = rate - sigma**2 / 2, math.log(barrier / spot)

    def weighted(x):
        alive = 1 - math.exp(-2 * level * (level - x) / sigma**2)
        return (spot * math.exp(x) - strike) * stats.norm.pdf(x, drift, sigma) * alive

    return math.exp(-rate) * integrate.quad(weighted, math.log(strike / spot), level)[0]


def test_a_barrier_option_has_its_price_at_128_steps():
    sde = SDE(lambda t, s: 0.05 * s, lambda t, s: 0.25 * s)
    s0 = torch.full((400_000, 1), 100.0)
    ys, when = sdeint(sde, s0, [0, 1], dt=1 / 128, method="euler", seed=0, stop=lambda t, s: 120 - s[:, 0])
    payoff = math.exp(-0.05) * (ys[-1, :, 0] - 100).relu() * when.isinf()
    assert_mean(payoff, up_and_out_call(100, 100, 120, 0.05, 0.25))


def test_stopping_has_weak_order_one():
    """An Ornstein-Uhlenbeck process is a Brownian motion in another time, which gives its chance of reaching zero."""
    sde, counts = SDE(lambda t, y: -y, lambda t, y: 1.0), np.array([8, 16, 32, 64])
    exact = 2 * stats.norm.sf(1 / (math.expm1(2) / 2) ** 0.5)
    options = {"method": "euler", "seed": 0, "stop": lambda t, y: y, "tier": "trajectory"}
    times = [sdeint(sde, torch.ones(4_000_000), [0, 1], dt=1 / n, **options)[1] for n in counts]
    errors = [abs(when.isfinite().double().mean() - exact) for when in times]
    assert np.polyfit(np.log(1 / counts), np.log(errors), 1)[0] == pytest.approx(1, abs=0.15)


def wandering(**extras):
    return SDE(lambda t, y: y.flip(1).sin(), lambda t, y: 1 + 0.3 * y.cos(), **extras)


def inside(t, y):
    return 0.5 - y[:, 0] - 0.2 * y[:, 1]


def with_everything():
    return wandering(
        jumps=Jumps(lambda t, y: 5 + y[:, 1] ** 2, lambda t, y, z: 0.3 * z), after_step=lambda t, y: y.clamp(min=-0.3)
    )


@pytest.mark.parametrize("options", TIERS, ids=tier_name)
def test_stopping_among_jumps_and_a_boundary_is_the_same_on_every_tier(options):
    y0 = torch.rand(70, 2, dtype=F64, device=device_of(options["backend"])) * 0.5
    found, expected = (
        sdeint(with_everything(), y0, TS, dt=0.05, method="euler", seed=1, stop=inside, **x)
        for x in (options, {"backend": "torch"})
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert 0.2 < expected[1].isfinite().double().mean() < 1


@pytest.mark.parametrize("make", [wandering, with_everything])
@pytest.mark.parametrize("options", [TIERS[0], {"backend": "torch"}], ids=tier_name)
def test_outputs_agree_with_the_times_and_depend_on_neither_each_other_nor_the_batch(options, make):
    y0, options = (
        torch.rand(2000, 2, dtype=F64) * 0.5,
        {"dt": 0.05, "method": "euler", "seed": 1, "stop": inside} | options,
    )
    ys, when = sdeint(make(), y0, TS, **options)
    for t, y in zip(TS, ys, strict=True):
        assert torch.equal(y[when <= t], ys[-1, when <= t])
        assert (inside(t, y)[when > t] > 0).all()
    assert torch.equal(when == 0, inside(0, y0) <= 0)
    assert_close(torch.stack([y for _, y in sdesolve.trajectory(make(), y0, TS, **options)]), ys)
    few, few_when = sdeint(make(), y0[500:], [TS[0], TS[4], TS[-1]], first_member=500, **options)
    torch.testing.assert_close((few, few_when), (ys[[0, 4, -1], 500:], when[500:]), rtol=0, atol=1e-12)


@pytest.mark.parametrize("given", [False, True])
def test_stopping_leaves_the_wiener_noise_as_it_is(given):
    y0 = torch.zeros(500, 2, dtype=F64)
    noise = {"bm": sdesolve.BrownianInterval(0, 1, y0.shape, F64, levy_area_approximation="space-time")}
    options = {"dt": 0.05, "backend": "torch"} | (noise if given else {"seed": 1})
    ys, when = sdeint(wandering(), y0, [0, 0.5], stop=inside, **options | {"seed": 1})
    assert 0 < when.isinf().sum() < 500
    assert torch.equal(ys[:, when.isinf()], sdeint(wandering(), y0, [0, 0.5], **options)[:, when.isinf()])


@pytest.mark.parametrize("options", [TIERS[0], {"backend": "torch"}], ids=tier_name)
def test_a_solve_ends_when_its_last_member_has_stopped(options):
    """The horizon is four billion steps away."""
    sde, y0 = SDE(lambda t, y: 1.0, lambda t, y: 0.0), -torch.arange(3.0)
    ys, when = sdeint(sde, y0, [0, 1e3, 1e9], dt=0.25, method="euler", stop=lambda t, y: 0.1 - y, **options)
    assert_close(when, 0.1 - y0)
    assert_close(ys[1:], torch.full((2, 3), 0.1))


def test_times_of_stopping_in_falling_time_far_from_zero_and_over_many_launches(monkeypatch):
    monkeypatch.setattr("sdesolve.integrate.grid.MAX_EVENTS", 3)
    sde, y0 = SDE(lambda t, y: 1.0, lambda t, y: 0.0), torch.tensor([-1, 0.3, 2.6, 9])
    ts = 1.7e9 - np.array([0, 0.1, 4])
    means, when = sdeint(sde, y0, ts, dt=0.25, stop=lambda t, y: y, save=lambda t, y: y.mean())
    assert (1.7e9 - when).tolist() == pytest.approx([0, 0.3, 2.6, -math.inf], abs=1e-5)
    assert means[-1] == pytest.approx(1)
    assert sdeint(sde, y0, [2], stop=lambda t, y: y)[1].tolist() == [2, math.inf, math.inf, math.inf]


SOLVERS = [
    (sdeint, {"tier": "trajectory"}),
    (sdeint, {"backend": "torch"}),
    (sdesolve.sdeint_adjoint, {"tier": "step"}),
]


@pytest.mark.parametrize(("solver", "options"), SOLVERS, ids=["trajectory", "torch", "adjoint"])
def test_gradients_with_stop_are_unbiased_or_an_error(solver, options):
    def solve(drift, income, sigma):
        """Component 1 earns an income until component 0 reaches 1."""
        both = torch.stack([drift, income])
        sde = SDE(lambda t, y: both.expand_as(y), lambda t, y: torch.tensor([sigma, 0], dtype=F64))
        y0 = torch.zeros(40, 2, dtype=F64)
        return solver(sde, y0, [0, 1], dt=0.05, method="euler", seed=0, stop=lambda t, y: 1 - y[:, 0], **options)

    drift, income = (torch.tensor(x, dtype=F64, requires_grad=True) for x in (1.7, 3.0))
    ys, when = solve(drift.detach(), income, 1.0)
    assert_close(torch.autograd.grad(ys[-1, :, 1].sum(), income)[0], when.detach().clamp(max=1).sum())
    for result in solve(drift, income, 1.0):
        with pytest.raises(RuntimeError, match="would be biased: it moves when members stop"):
            result.clamp(max=1).sum().backward()
    _, when = solve(drift, income, 0.0)
    assert_close(torch.autograd.grad(when.mean(), drift)[0], -1 / drift.detach() ** 2)


def raises_if_called(t, y):
    raise AssertionError("no step should be taken")


@pytest.mark.parametrize(
    ("extras", "options", "message"),
    [
        ({"after_step": raises_if_called}, {"logqp": True}, "after_step cannot be combined with logqp"),
        ({"after_step": raises_if_called}, {"method": "reversible_heun"}, "after_step .* method='reversible_heun'"),
        ({}, {"stop": inside, "adaptive": True}, "stop cannot be combined with adaptive"),
        ({}, {"stop": inside, "ts": [[0, 0], [1, 2]]}, "stop cannot be combined with times of each"),
        ({}, {"stop": inside, "extra": True}, "stop cannot be combined with extra"),
        ({"noise_operator": torch.clone}, {"stop": inside}, "stop cannot be combined with a noise_operator"),
        ({"jumps": Jumps(1, print)}, {"adaptive": "member"}, "jumps cannot be combined with adaptive"),
        ({}, {"antithetic": True, "seed": [1, 2]}, "antithetic=True cannot be combined with a seed for each"),
        ({}, {"antithetic": True, "bm": print}, "antithetic=True cannot be combined with bm"),
        ({}, {"method": "skrock", "adaptive": True}, "adaptive steps. Give options"),
        ({}, {"method": "skrock", "options": {"stages": 0}}, "whole number from 1"),
        ({}, {"options": {"stages": 3}}, "is for method='skrock'"),
    ],
)
def test_a_combination_that_is_not_supported_is_refused_by_name(extras, options, message):
    with pytest.raises(ValueError, match=message):
        sdeint(SDE(raises_if_called, raises_if_called, **extras), torch.zeros(2, 2), **{"ts": [0, 1]} | options)


@pytest.mark.parametrize(
    ("extras", "stop", "message"),
    [
        ({}, lambda t, y: y[:, 0] > 1, "stop returned a condition"),
        ({}, lambda t, y: 1 - y, r"stop returned shape \(3, 2\)"),
        ({}, lambda t, y: 1 - y.detach()[:, 0], "stop takes y out of autograd"),
        ({}, 1.0, "stop must be a function"),
        ({"after_step": lambda t, y: y.sum()}, None, r"after_step returned shape \(\)"),
        ({"after_step": lambda t, y: None}, None, "after_step must return a tensor"),
    ],
)
def test_a_wrong_result_is_named(extras, stop, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sdeint(wandering(**extras), torch.zeros(3, 2), [0, 1], dt=0.01, stop=stop)
