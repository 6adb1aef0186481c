"""The parts of the model, against closed forms."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy.special import sph_harm_y
from torch.testing import assert_close

import sdecast
import sdesolve
from sdecast.config.presets import configure
from sdecast.config.times import DAY, EPOCH, HOUR
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout, Variable
from sdecast.data.series import Split
from sdecast.nets import modes as modes_module
from sdecast.nets.blueprint import Blueprint, chosen_for
from sdecast.nets.build import build
from sdecast.nets.given import Context
from sdecast.nets.modes import Modes
from sdecast.nets.noise import Noise
from sdecast.nets.torus import SPEED_UNIT, TorusTransport

GLOBE = Grid(tuple(np.arange(-87.1875, 90, 5.625)), tuple(np.arange(64) * 5.625), True, (False, True))
POLES = Grid(tuple(np.linspace(-90, 90, 7)), tuple(np.arange(12) * 30.0), True, (False, True))
REGION = Grid(tuple(np.arange(50.0, 55)), tuple(np.arange(9.0)), True, (False, False))
TORUS = Grid(tuple(np.arange(8.0)), tuple(np.arange(12.0)), False, (True, True))


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def untrained(grid, names=("a", "b"), statics=0, preset=None, **settings):
    layout = Layout(grid, tuple(Variable(name, "") for name in names))
    config, split = chosen_for(configure(None, preset, **settings), layout), Split(EPOCH, EPOCH)
    return build(Blueprint(config, layout, split, 6 * HOUR, 6.0, ("hills",) * statics))


@pytest.mark.parametrize("grid", [POLES, REGION, TORUS])
def test_modes_are_complete(grid):
    modes, fields = Modes(grid), torch.randn(2, 3, *grid.shape)
    assert_close(modes.synthesise(modes.analyse(fields)), fields, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("degree", "order"), [(1, 0), (3, 2), (6, 6), (7, 1)])
def test_modes_of_the_globe_have_the_wavenumbers_of_spherical_harmonics(degree, order):
    colatitude, longitude = np.meshgrid(np.deg2rad(90 - np.array(GLOBE.y)), np.deg2rad(GLOBE.x), indexing="ij")
    modes, harmonic = Modes(GLOBE), torch.tensor(sph_harm_y(degree, order, colatitude, longitude).real).float()
    power = modes.analyse(harmonic[None, None]).squeeze() ** 2
    found = (power * modes.wavenumber).sum() / power.sum()
    assert found.item() == pytest.approx((degree * (degree + 1)) ** 0.5 * np.pi / 32, rel=0.03)


@pytest.mark.parametrize("most", [129, 5])
@pytest.mark.parametrize("grid", [POLES, REGION, TORUS])
def test_the_noise_filter_has_an_inverse_and_knows_its_deviation(grid, most, monkeypatch):
    monkeypatch.setattr(modes_module, "MOST_MODES", most)
    operator = scrambled(Noise("scalar", (2, *grid.shape), 0, Modes(grid))).operator()
    impulses = torch.eye(np.prod(grid.shape)).view(-1, 1, *grid.shape).expand(-1, 2, -1, -1)
    assert_close(operator.inverse(operator(impulses)), impulses, atol=1e-4, rtol=0)
    assert_close(operator.deviation(), operator(impulses).square().sum(0).sqrt(), atol=1e-4, rtol=0)


def test_transport_on_a_torus_is_the_jacobian_of_its_stream_function():
    """With a rotational gain of one from channel 1 to channel 0, channel 0 moves with psi = b / |k|."""
    transport = TorusTransport((2, *TORUS.shape))
    transport.head.bias.data[:2] = -20  # no damping
    transport.head.bias.data[3] = 1 / SPEED_UNIT
    y, x = torch.meshgrid(torch.arange(8.0), torch.arange(12.0), indexing="ij")
    k, l = 2 * np.pi / 6, 2 * np.pi / 8
    z = torch.stack([torch.sin(k * x), torch.cos(l * y)])[None]
    expected = torch.stack([-torch.sin(l * y) * k * torch.cos(k * x), 0 * x])[None]
    assert_close(transport.drift(untrained(TORUS).normaliser)(z, None), expected, atol=1e-5, rtol=0)


def test_the_mirrored_drift_of_a_mirrored_world_is_mirrored():
    dynamics = scrambled(untrained(POLES, ("t2m", "v10"), transport=False))
    dynamics.normaliser.mean.zero_()
    dynamics.normaliser.climate_mean.zero_()
    z, signs, clock = torch.randn(2, 2, *POLES.shape), torch.tensor([1.0, -1])[:, None, None], torch.ones(2, 2)
    drift, t = dynamics.drift(Context(clock)), torch.tensor(0.0)
    assert_close(drift(t, z.flip(-2) * signs), drift(t, z).flip(-2) * signs, atol=1e-5, rtol=0)
    flips = torch.tensor([True, False])
    one, other = (dynamics.drift(Context(clock, flipped=each))(t, z) for each in (flips, ~flips))
    assert_close((one + other) / 2, drift(t, z), atol=1e-5, rtol=0)
    assert not torch.allclose(one, other)


@pytest.mark.parametrize("noise", ["field", "state"])
def test_the_time_of_day_and_of_year_advance_within_a_forecast(noise):
    dynamics = scrambled(untrained(POLES, statics=1, noise=noise))
    dynamics.conditioning.fit_seasons(np.arange("2020", "2021", dtype="M8[D]"), DAY)
    z = torch.randn(1, 2, *POLES.shape)

    def coefficients(start, lead):
        sde = dynamics.sde(Context(dynamics.conditioning.clock(np.array([start], "M8[s]"))))
        return torch.stack([function(torch.tensor(lead), z) for function in (sde.f, sde.g)])

    now = coefficients("2021-01-30T03", 0.0)
    assert_close(coefficients("2020-12-30T18", 30 * 24 + 9.0), now, atol=1e-3, rtol=0)
    for other in "2021-01-30T09", "2021-07-30T03":
        assert ((coefficients(other, 0.0) - now).abs().flatten(1).amax(1) > 1e-2).all()
    dynamics.conditioning.static.normal_()
    assert ((coefficients("2021-01-30T03", 0.0) - now).abs().flatten(1).amax(1) > 1e-2).all()


def test_a_season_that_training_never_saw_counts_as_the_nearest_that_it_did():
    known = untrained(POLES).conditioning
    known.fit_seasons(np.arange("2020-12-01", "2021-02-01", dtype="M8[D]"), DAY)
    days = np.array(["2021-01-31T12", "2021-04-01T12", "2021-01-10T12"], "M8[ns]")
    last, later, inside = known.time(known.clock(days))[:, -2:, 0, 0]
    assert_close(later, last, atol=0.02, rtol=0)
    assert (inside - last).norm() > 0.3
    known.fit_seasons(days[1:2], DAY)
    _, learned, kept = known.time(known.clock(days))[:, -2:, 0, 0]
    assert (learned - last).norm() > 0.5 and torch.equal(kept, inside)


@pytest.mark.parametrize(("preset", "grid", "channels"), [("paper-sqg", TORUS, 2), ("paper-era5", GLOBE, 5)])
def test_the_papers_networks_have_the_published_size(preset, grid, channels):
    dynamics = untrained(grid, "abcde"[:channels], preset=preset)
    for network in dynamics.network, dynamics.posterior:
        assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(3.55e6, rel=0.1)


def test_with_no_drift_members_are_independent_brownian_motions(model, weather):
    for parameter in model.dynamics.network.unet.head.parameters():
        parameter.data.zero_()
    model.dynamics.noise.network = model.dynamics.noise.spectrum = None
    initial = weather.isel(time=[0, 4]).expand_dims(trajectory=[3, 8])
    g = model.dynamics.noise_strength(model.climate()[0][None], weather.time.values[:1]).flatten()[0].item()
    moves = [model.forecast(initial, "7min,2h", members=40, seed=seed).z500 - initial.z500 for seed in (0, 1)]
    noise = xr.concat(moves, "seed") / g / (moves[0].prediction_timedelta / np.timedelta64(1, "h")) ** 0.5
    np.testing.assert_allclose(noise.std(set(noise.dims) - {"prediction_timedelta", "valid_time"}), 1, atol=0.02)
    for dim in "seed", "trajectory", "time", "number":
        first, second = (noise.isel({dim: slice(start, None, 2)}).values for start in (0, 1))
        assert abs((first * second).mean()) < 0.03


def test_forecasts_run_on_the_fused_step(model):
    with torch.no_grad():
        sde, z = model.dynamics.sde(Context(torch.zeros(8, 2))), torch.zeros(8, *model.layout.shape)
        assert "fused step on numba" in str(sdesolve.explain(sde, z, [0, 240], dt=0.5, method="euler"))


def test_the_deterministic_ablation_has_no_spread(weather, tiny):
    members = sdecast.fit(weather, tiny, deterministic=True).forecast(weather.isel(time=0), "6h", members=2).z500
    np.testing.assert_allclose(members.isel(number=0), members.isel(number=1), rtol=1e-6)


def test_the_linear_ablation_bridges_by_a_straight_line(weather, tiny):
    model = sdecast.fit(weather, tiny, posterior={"kind": "none"})
    pair = weather.isel(time=[0, 1])
    line = pair.interp(time=pair.time.values[:1] + np.timedelta64(2, "h"))
    np.testing.assert_allclose(model.interpolate(pair, line.time.values).t850, line.t850, rtol=1e-6)
