"""The posterior over a series and the whole bound, against a Kalman filter and smoother written out in NumPy."""

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.stats import multivariate_normal
from torch import nn
from torch.distributions import Independent, Laplace, LogNormal, MultivariateNormal, Normal, Poisson
from torch.testing import assert_close

import sdesolve
from sdesolve import matching

A, G, NOISE = np.array([[-1.0, -2.0], [1.5, -1.2]]), np.array([[0.6, 0.0], [0.3, 0.5]]), 0.3


def discretised(gap, A=A, G=G):
    stationary, matrix = scipy.linalg.solve_continuous_lyapunov(A, -G @ G.T), scipy.linalg.expm(A * gap)
    return matrix, stationary - matrix @ stationary @ matrix.mT


def simulated(members, count, noise=NOISE, seed=0):
    """Times with exponential gaps, and observations of which half the components are missing."""
    rng = np.random.default_rng(seed)
    times, states = rng.exponential(0.4, (members, count)).cumsum(1), rng.normal(size=(members, count, 2))
    for k in range(1, count):
        matrix, covariance = discretised((times[:, k] - times[:, k - 1])[:, None, None], A, G)
        shock = np.linalg.cholesky(covariance) @ states[:, k, :, None]
        states[:, k] = (matrix @ states[:, k - 1, :, None] + shock)[..., 0]
    values = states + noise * rng.normal(size=states.shape)
    values[rng.random(values.shape) < 0.5] = np.nan
    return torch.tensor(times), torch.tensor(values)


def kalman(times, values, noise=NOISE, matrix=None, A=A, G=G):
    """One series' log likelihood, and its smoothed means and variances."""
    mean, covariance, log_likelihood, history = np.zeros(2), np.eye(2), 0.0, []
    for gap, x in zip(np.diff(times, prepend=times[0]), values, strict=True):
        step, added = discretised(gap, A, G)
        predicted = mean, covariance = step @ mean, step @ covariance @ step.T + added
        if (seen := ~np.isnan(x)).any():
            H = (np.eye(2) if matrix is None else matrix)[seen]
            spread = H @ covariance @ H.T + noise**2 * np.eye(len(H))
            log_likelihood += multivariate_normal.logpdf(x[seen], H @ mean, spread)
            gain = covariance @ H.T @ np.linalg.inv(spread)
            mean, covariance = mean + gain @ (x[seen] - H @ mean), covariance - gain @ H @ covariance
        history.append((step, predicted, (mean, covariance)))
    smoothed = [(mean, covariance)]
    for (step, predicted, _), (_, _, filtered) in zip(history[:0:-1], history[-2::-1], strict=True):
        gain = filtered[1] @ step.T @ np.linalg.inv(predicted[1])
        mean = filtered[0] + gain @ (mean - predicted[0])
        covariance = filtered[1] + gain @ (covariance - predicted[1]) @ gain.T
        smoothed.insert(0, (mean, covariance))
    return log_likelihood, np.array([m for m, _ in smoothed]), np.array([c.diagonal() for _, c in smoothed])


def linear(A=A, G=G):
    A, G = torch.as_tensor(A), torch.as_tensor(G)
    return sdesolve.SDE(lambda t, z: z @ A.T, lambda t, z: G[None], "additive")


def standard():
    return Normal(torch.zeros(2), 1.0)


@pytest.mark.parametrize("count", [2, 7, 16])
@pytest.mark.parametrize("decoder", [None, np.array([[1.0, 0.5], [0.0, -2.0]])])
def test_means_and_variances_are_the_kalman_smoothers_at_and_between_the_times(decoder, count):
    times, values = simulated(3, count)
    matrix = None if decoder is None else torch.tensor(decoder)
    series = matching.Series(linear(), standard(), times, values, NOISE, matrix=matrix)
    between = (times[:, 0] + 3 * times[:, 1]) / 4
    for member, (own_times, own_values) in enumerate(zip(times.numpy(), values.numpy(), strict=True)):
        more = np.insert(own_times, 1, between[member]), np.insert(own_values, 1, np.nan, 0)
        expected = kalman(*more, matrix=decoder)[1:]
        for at_times, inside, exact in zip(
            (series.mean, series.variance), series.moments(between), expected, strict=True
        ):
            np.testing.assert_allclose(at_times[member], np.delete(exact, 1, 0), atol=1e-6)
            np.testing.assert_allclose(inside[member], exact[1], atol=1e-6)


@pytest.mark.parametrize("noise", [NOISE, 1e-3])
def test_the_bound_is_the_kalman_filters_likelihood(noise):
    times, values = simulated(4, 30, noise)
    exact = sum(kalman(*one, noise)[0] for one in zip(times.numpy(), values.numpy(), strict=True))
    copies, sde = 32, linear()
    times, values = times.repeat(copies, 1), values.repeat(copies, 1, 1)
    series = matching.Series(sde, standard(), times, values, noise)
    found = matching.elbo(sde, series, standard(), times, values, lambda z: Normal(z, noise), draws=8)
    found = found.view(copies, -1).sum(1)
    error = found.std().item() / copies**0.5
    print(f"noise {noise}: bound {found.mean():.2f} +- {error:.2f}, exact {exact:.2f}")
    assert abs(found.mean() - exact) < 4 * error
    assert found.mean() == pytest.approx(exact, rel=0.03)


def test_the_sampled_integrand_averages_to_the_closed_form():
    """The loss at given times is Girsanov's integrand itself, with no part taken from the linear model."""
    n, sde = 20_000, sdesolve.SDE(lambda t, z: -z.flip(1).sin(), lambda t, z: 1 + 0.3 * z.cos())
    values = torch.tensor([[[1.0, np.nan], [np.nan, -0.5], [0.5, 1.0]]]).expand(n, -1, -1)
    series = matching.Series(sde, standard(), [0.0, 0.3, 1.0], values, NOISE)
    difference = matching.loss(sde, series) - matching.loss(sde, series, t=torch.rand(n))
    assert abs(difference.mean()) < 4 * difference.std() / n**0.5 < 0.2


def test_the_parameters_of_a_linear_model_are_recovered():
    times, values = simulated(2048, 40)
    drift, root = nn.Parameter(torch.tensor([[-0.3, -0.5], [0.5, -0.3]])), nn.Parameter(torch.eye(2))
    log_noise, steps = nn.Parameter(torch.tensor(-0.5)), 200
    optimiser = torch.optim.Adam([drift, root, log_noise], lr=0.06, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(times), (steps, 64)):
        sde, batch, noise = linear(drift, root.tril()), (times[rows], values[rows]), log_noise.exp()
        with torch.no_grad():  # the posterior is exact, so the bound is stationary in it
            series = matching.Series(sde, standard(), *batch, noise, sweeps=1)
        optimiser.zero_grad()
        bound = matching.elbo(sde, series, standard(), *batch, lambda z, noise=noise: Normal(z, noise))
        (-bound.mean()).backward()
        optimiser.step()
        schedule.step()
    found = np.r_[drift.detach().flatten(), root.detach().tril().flatten(), log_noise.exp().item()]
    print("drift, noise and observation noise", found.round(3))
    np.testing.assert_allclose(found, np.r_[A.flatten(), G.flatten(), NOISE], rtol=0.1)


def test_paths_of_the_posterior_sde_have_its_moments_and_go_on_as_forecasts():
    members, sde = 2000, linear()
    times, values = torch.tensor([0.0, 0.3, 1.0]), torch.tensor([[[1.0, np.nan], [np.nan, -0.5], [0.5, 1.0]]])
    series = matching.Series(sde, standard(), times, values.expand(members, -1, -1), NOISE)
    ts, z0 = [0.0, 0.3, 0.6, 1.0, 1.5], series(torch.randn(members, 2), 0.0)
    paths = sdesolve.sdeint(matching.posterior_sde(sde, series), z0, ts, dt=0.01, method="euler", seed=0)
    padded = np.insert(values[0].numpy(), [2, 3], np.nan, 0)
    _, mean, variance = kalman(np.array(ts), padded)
    assert (abs(paths.mean(1).numpy() - mean) < 4 * (variance / members) ** 0.5 + 0.02).all()  # and Euler's error
    np.testing.assert_allclose(paths.var(1), variance, rtol=4 * (2 / members) ** 0.5 + 0.03)


def test_masks_padding_and_repeated_times_change_nothing():
    times, values = simulated(2, 6)
    sde, seen = linear(), ~values.isnan()
    plain = matching.Series(sde, standard(), times[:1, :4], values[:1, :4], NOISE)
    times[0, 4:] = np.nan
    times, values, seen = (x[:, [0, 1, 1, 2, 3, 4, 5]] for x in (times, values.nan_to_num(np.inf), seen))
    seen[:, 2] = False
    ragged = matching.Series(sde, standard(), times, values, NOISE, mask=seen)
    assert_close(ragged.mean[:1, [0, 1, 3, 4]], plain.mean, atol=1e-6, rtol=0)

    copies = [x[:1].expand(20_000, *x.shape[1:]) for x in (times, values, seen)]
    series = matching.Series(sde, standard(), *copies[:2], NOISE, mask=copies[2])
    found = matching.elbo(sde, series, standard(), *copies[:2], lambda z: Normal(z, NOISE), mask=copies[2])
    exact = kalman(times[0, :5].numpy(), values.masked_fill(~seen, np.nan)[0, :5].numpy())[0]
    assert abs(found.mean() - exact) < 4 * found.std() / 20_000**0.5


def test_a_diagonal_covariance_is_exact_for_independent_components():
    (times, values), rates, noise = simulated(2, 9), np.diag([-0.5, -30.0]), np.diag([0.5, 2.0])
    series = matching.Series(linear(rates, noise), standard(), times, values, NOISE, covariance="diagonal")
    _, mean, variance = kalman(times[0].numpy(), values[0].numpy(), A=rates, G=noise)
    np.testing.assert_allclose(np.stack([series.mean[0], series.variance[0]]), [mean, variance], atol=1e-6)


@pytest.mark.parametrize("vectorisable", [True, False])
def test_each_member_keeps_its_own_context_and_its_own_draws(vectorisable):
    (times, values), rates = simulated(3, 5), torch.tensor([[0.1], [1.0], [3.0]])

    def bounds(rows):
        def f(t, z):
            assert vectorisable or z.isfinite().all()
            return -rates[rows] * z.flip(1).sin() + t.cos()

        sde = sdesolve.SDE(f, lambda t, z: 1 + 0.3 * z.cos())
        series = matching.Series(sde, standard(), times[rows], values[rows], NOISE, sweeps=2)
        generators = [torch.Generator().manual_seed(row) for row in rows]
        arguments = standard(), times[rows], values[rows], lambda z: Normal(z, NOISE)
        return matching.elbo(sde, series, *arguments, generator=generators)

    assert_close(bounds([2, 0]), bounds([0, 1, 2])[[2, 0]], rtol=1e-5, atol=0)


def test_the_gradient_by_an_encoders_outputs_matches_finite_differences():
    (times, values), sde = simulated(2, 4), linear()

    def bound(mean, log_scale):
        series = matching.Series(sde, standard(), times, mean, log_scale.exp(), mask=~values.isnan())
        generator = torch.Generator().manual_seed(0)
        return matching.elbo(sde, series, standard(), times, values, lambda z: Normal(z, NOISE), generator=generator)

    assert torch.autograd.gradcheck(bound, [torch.randn(2, 4, 2, requires_grad=True) for _ in range(2)])


def test_the_bound_takes_any_posterior_and_a_likelihood_whose_support_excludes_zero(make_sde):
    """The posterior is the stationary prior itself, so the bound is the mean log likelihood."""
    n, sde = 20_000, make_sde(g=lambda t, y: 2**0.5)
    values = torch.tensor([[[np.e, np.nan], [1.0, 1.0]]]).expand(n, -1, -1)
    posterior = matching.Flow(lambda eps, t: eps, like=torch.empty(n, 2))
    initial = Independent(standard(), 1)
    found = matching.elbo(sde, posterior, initial, [0.0, 1.0], values, lambda z: LogNormal(z, 1.0))
    exact = -1.5 * np.log(2 * np.pi) - 3 / 2 - 1 / 2 - 1
    assert abs(found.mean() - exact) < 4 * found.std() / n**0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": [0.0, 2.0, 1.0]}, "times must not fall"),
        ({"times": [np.nan, 0.0, 1.0]}, "start with a number"),
        ({"times": [0.0, 0.0, np.nan]}, "two different times"),
        ({"times": [0.0, 1.0]}, r"values has shape \(2, 3, 2\), but needs \(2, 2\)"),
        ({"values": torch.full((2, 3, 2), np.inf)}, "values is not finite"),
        ({"mask": torch.ones(3, 2)}, "mask has shape"),
        ({"mask": torch.full((2, 3), 0.5)}, "mask must hold booleans"),
        ({"scale": 0.0}, "scale is not positive"),
        ({"initial": Laplace(torch.zeros(3), 1.0)}, r"initial draws shape \(3,\)"),
        ({"likelihood": lambda z: Normal(z[..., 0], 1.0)}, "likelihood draws shape"),
        ({"likelihood": lambda z: MultivariateNormal(z, torch.eye(2))}, "cannot leave out some components"),
    ],
)
def test_a_bad_series_is_refused(change, message):
    values = torch.zeros(2, 3, 2).index_fill(2, torch.tensor([0]), np.nan)
    given = {"initial": standard(), "times": [0.0, 1.0, 2.0], "values": values, "mask": None} | change
    scale, likelihood = given.pop("scale", 1.0), given.pop("likelihood", lambda z: Normal(z, 1.0))
    with pytest.raises(ValueError, match=message):
        matching.elbo(linear(), matching.Series(linear(), scale=scale, **given), likelihood=likelihood, **given)


def test_an_encoder_learns_the_evidence_of_counts():
    """Poisson counts of rate exp(2 + z), where dz = -z dt + 0.7 dW. A third of them are missing."""
    times, z = (0.1 + 0.4 * torch.rand(1024, 16)).cumsum(1), 0.7 / 2**0.5 * torch.randn(1024, 16, 1)
    for k, memory in enumerate(torch.exp(-times.diff()).T[..., None], start=1):
        z[:, k] = memory * z[:, k - 1] + (1 - memory**2).sqrt() * z[:, k]
    counts, seen = torch.poisson((2 + z).exp()), torch.rand(1024, 16) > 1 / 3
    logs, encoder, steps = nn.Parameter(torch.tensor([-1.0, 0.3])), nn.Linear(1, 2), 200
    sde = sdesolve.SDE(lambda t, z: -logs[0].exp() * z, lambda t, z: logs[1].exp(), additive=True)
    initial = Normal(torch.zeros(1), 0.7 / 2**0.5)
    optimiser = torch.optim.Adam([logs, *encoder.parameters()], lr=0.08, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(1024, (steps, 128)):
        mean, log_scale = encoder((counts[rows] + 0.5).log() - 2).chunk(2, 2)
        series = matching.Series(sde, initial, times[rows], mean, log_scale.exp(), mask=seen[rows], sweeps=1)
        data = times[rows], counts[rows], lambda z: Poisson((2 + z).exp())
        optimiser.zero_grad()
        (-matching.elbo(sde, series, initial, *data, mask=seen[rows]).mean()).backward()
        optimiser.step()
        schedule.step()
    print("rate and noise", logs.exp().tolist())
    assert logs.exp().tolist() == pytest.approx([1, 0.7], rel=0.1)
