"""Jumps, against closed forms, on every tier."""

import math

import pytest
import torch
from scipy import stats

import sdesolve
from sdesolve import SDE, Jumps, sdeint
from tests.support import assert_close, assert_like_torch, assert_mean, device_of, needs_triton

F64 = torch.float64
TS = [0, 0.03, 0.1, 0.12]
FUSED = {"method": "euler", "seed": 0, "tier": "trajectory"}


def pure(rate, size):
    return SDE(lambda t, y: 0.0, lambda t, y: 0.0, jumps=Jumps(rate, size))


@pytest.mark.parametrize("jumps_a_step", [0.3, 20])
def test_a_compound_poisson_process_has_its_cumulants_on_and_off_the_grid(jumps_a_step):
    rate, ts = jumps_a_step * 8, [0, 0.3, 1]
    sde = pure(lambda t, y: rate, lambda t, y, z: 0.5 + 0.4 * z)
    ys = sdeint(sde, torch.zeros(100_000, dtype=F64), ts, dt=1 / 8, **FUSED)
    for t, y in zip(ts[1:], ys[1:], strict=True):
        mean = rate * t * 0.5
        assert_mean(y, mean)
        assert_mean((y - mean) ** 2, rate * t * (0.5**2 + 0.4**2))
        assert_mean((y - mean) ** 3, rate * t * (0.5**3 + 3 * 0.5 * 0.4**2))


def test_counts_are_poisson_at_a_rate_that_varies_in_time_and_never_fall():
    sde = pure(lambda t, y: 6 * t, lambda t, y, z: 1.0)
    ys = sdeint(sde, torch.zeros(100_000, 1), [0, 0.5, 0.75, 1], dt=0.25, **FUSED)
    for count in range(8):
        assert_mean(ys[-1] == count, stats.poisson.pmf(count, 3))
    assert (ys.diff(dim=0) >= 0).all()


def test_a_rate_that_depends_on_the_state_thins_a_population_binomially_at_any_step():
    sde = pure(lambda t, y: 1.5 * y, lambda t, y, z: -1.0)
    y = sdeint(sde, torch.full((100_000,), 10.0), [0, 1], dt=0.5, **FUSED)[-1]
    assert y.min() == 0
    for count in range(7):
        assert_mean(y == count, stats.binom.pmf(count, 10, math.exp(-1.5)))


def test_a_self_exciting_process_has_its_mean():
    """The rate decays to 1 at a speed of 2, and each jump raises it by 1."""
    sde = SDE(lambda t, y: 2 * (1 - y), lambda t, y: 0.0, jumps=Jumps(lambda t, y: y, lambda t, y, z: 1.0))
    assert_mean(sdeint(sde, torch.ones(50_000), [0, 1], dt=1 / 512, **FUSED)[-1], 2 - math.exp(-1))


def merton_call(strike, rate, sigma, jump_rate, mean, spread):
    """With a spot of 1, at one year: a Poisson mixture of log-normal prices."""
    price, gain = 0.0, torch.expm1(mean + spread**2 / 2)
    for n in range(30):
        forward, root = torch.exp(rate - jump_rate * gain) * (1 + gain) ** n, (sigma**2 + n * spread**2) ** 0.5
        d1 = torch.log(forward / strike) / root + root / 2
        black = forward * torch.special.ndtr(d1) - strike * torch.special.ndtr(d1 - root)
        price += stats.poisson.pmf(n, jump_rate) * math.exp(-rate) * black
    return price


def test_merton_s_prices_and_their_gradients_for_the_jump_size():
    means = torch.full((200_000,), -0.1, requires_grad=True)
    compensated = 0.03 - 1.5 * torch.expm1(means + 0.2**2 / 2)
    jumps = Jumps(lambda t, s: 1.5, lambda t, s, z: s * torch.expm1(means + 0.2 * z))
    sde = SDE(lambda t, s: compensated * s, lambda t, s: 0.2 * s, jumps=jumps)
    final = sdeint(sde, torch.ones(200_000), [0, 1], dt=1 / 128, **FUSED)[-1]
    mean = torch.tensor(-0.1, dtype=F64, requires_grad=True)
    for strike in (0.8, 1.2, 1.0):
        payoff, exact = math.exp(-0.03) * (final - strike).relu(), merton_call(strike, 0.03, 0.2, 1.5, mean, 0.2)
        assert_mean(payoff, exact.item())
    assert_mean(torch.autograd.grad(payoff.sum(), means)[0], torch.autograd.grad(exact, mean)[0].item())


class Marked(sdesolve.SDEIto):
    """The sizes come from a network, and the rate depends on time alone."""

    def __init__(self):
        super().__init__("diagonal")
        self.net = torch.nn.Linear(3, 3).double()
        self.jumps = Jumps(lambda t, y: 20 + t, self.size)

    def f(self, t, y):
        return self.net(y).sin()

    def g(self, t, y):
        return 0.5 * y.cos()

    def size(self, t, y, z):
        return self.net(y + z).tanh() * (1 + t)


@pytest.mark.parametrize(
    "options",
    [
        {"tier": "trajectory"},
        {"tier": "step", "method": "srk"},
        {"tier": "step", "solver": sdesolve.sdeint_adjoint},
        pytest.param({"tier": "trajectory", "backend": "triton"}, marks=needs_triton),
    ],
    ids=["trajectory", "step", "adjoint", "triton"],
)
def test_jumps_and_their_gradients_are_the_same_on_every_tier(options):
    device = device_of(options.get("backend"))
    sde = Marked().to(device)
    assert_like_torch(sde, torch.randn(6, 3, dtype=F64, device=device), TS, list(sde.parameters()), **options)


def test_gradients_are_those_of_finite_differences_in_every_mode_and_to_second_order():
    def final(scale, **options):
        sde = SDE(lambda t, y: -y, lambda t, y: 0.3, jumps=Jumps(9.0, lambda t, y, z: (scale * y + z).sin()))
        return sdeint(sde, torch.ones(4, dtype=F64), [0, 0.3], dt=0.1, method="euler", seed=2, **options)[-1].sum()

    scale = torch.tensor(0.7, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(final, scale, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda scale: final(scale, tier="trajectory"), scale)
    assert_close(torch.func.grad(final)(scale), torch.autograd.grad(final(scale), scale)[0])


@pytest.mark.parametrize("options", [{"tier": "trajectory"}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize(
    "rate",
    [None, lambda t, y: y.abs(), lambda t, y: torch.where(y > 1, 3.0, 1.0), lambda t, y: y.detach().abs()],
    ids=["itself", "smoothly", "by a threshold", "detached"],
)
def test_a_gradient_that_moves_the_rate_is_an_error(rate, options):
    level = torch.nn.Parameter(torch.ones(()))
    sde = SDE(lambda t, y: level * y, lambda t, y: 0.1, jumps=Jumps(rate or level, lambda t, y, z: z))
    sde.level = level
    ys = sdeint(sde, torch.ones(9), [0, 1], dt=0.1, method="euler", **options)
    with pytest.raises(RuntimeError, match="the parameter level would be biased: it moves the rate of the jumps"):
        ys.mul_(2).sum().backward()
    assert sde.level.grad is None


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_so_is_one_by_torch_func(transform):
    def total(rate):
        return sdeint(pure(rate, lambda t, y, z: z), torch.ones(9), [0, 1], dt=0.5, seed=0).sum()

    with pytest.raises((RuntimeError, ValueError), match=r"would be biased|cannot be combined with torch\.vmap"):
        transform(total)(torch.tensor(1.0))


def test_a_member_s_jumps_are_the_same_in_any_batch_after_a_resume_and_beside_the_same_wiener_noise():
    sde = SDE(lambda t, y: 0.0, lambda t, y: 1.0, jumps=Jumps(3.0, lambda t, y, z: z))
    y0, options = torch.zeros(60, 2, 3, dtype=F64), {"dt": 0.125, "method": "euler", "backend": "torch"}
    ys = sdeint(sde, y0, [0, 0.5, 1], seed=4, **options)
    assert torch.equal(sdeint(sde, y0[7:9], [0, 1], seed=4, first_member=7, **options)[-1], ys[-1, 7:9])
    first, state = sdeint(sde, y0, [0, 0.5], seed=4, extra=True, **options)
    assert torch.equal(sdeint(sde, first[-1], [0.5, 1], extra_solver_state=state, **options)[-1], ys[-1])
    jumps_alone = sdeint(pure(3.0, lambda t, y, z: z), y0, [0, 0.5, 1], seed=4, **options)
    wiener = sdesolve.wiener_paths(torch.arange(9) / 8, y0.shape, 4, dtype=F64)[::4]
    assert_close(ys, jumps_alone + wiener)


def test_a_jump_across_a_barrier_stops_at_its_own_time_and_stays_where_it_lands():
    sde = pure(2.0, lambda t, y, z: 1.0)
    ys, when = sdeint(sde, torch.zeros(100_000), [0, 40], dt=1, stop=lambda t, y: 2.5 - y, **FUSED)
    assert (ys[-1] == 3).all()
    assert stats.kstest(when, stats.gamma(3, scale=0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("options", [{"tier": "trajectory"}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize(("rate", "message"), [(-1, "was negative"), (math.nan, "was NaN"), (math.inf, "8,192 jumps")])
def test_a_wrong_rate_is_named_with_its_members(rate, message, options):
    rates = torch.tensor([1.0, rate, 0.0])
    with pytest.raises(ValueError, match=rf"1 of 3 members \(1\).*{message}"):
        sdeint(pure(rates, lambda t, y, z: z), torch.zeros(3), [0, 1], dt=0.25, method="euler", **options)


def test_jumps_must_be_given_as_jumps():
    with pytest.raises(TypeError, match=r"sdesolve\.Jumps"):
        SDE(print, print, jumps=(print, print))
    with pytest.raises(ValueError, match=r"rate returned shape \(3, 2\)"):
        sdeint(pure(lambda t, y: y, lambda t, y, z: z), torch.ones(3, 2), [0, 1], dt=0.5)
