import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.config.stepping import EVALUATIONS, Stepping
from sdecast.data.series import Series
from sdecast.training import losses, schedule
from sdecast.training.calibration import Forecasts, calibrate
from sdecast.training.optimisers import Muon
from sdecast.training.period import Period
from sdecast.training.tuning import tune
from sdecast.training.validation import Validation
from tests.cast import trees


def same_weights(first, second):
    ours, theirs = first.dynamics.state_dict(), second.dynamics.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_training_learns_the_motion_of_a_wave(model, weather):
    rmse = sdecast.score(model, weather, "6h").rmse
    assert (rmse.sel(forecast="model") < 0.4 * rmse.sel(forecast="persistence")).all()


@pytest.mark.parametrize("method", ["sde", "flow"])
def test_training_recovers_an_ornstein_uhlenbeck_field_in_physical_units(tiny, method):
    decay, std, random = 0.7, 50.0, np.random.default_rng(0)
    values = [random.normal(0, std, (8, 4, 4))]
    for _ in range(299):
        values.append(decay * values[-1] + random.normal(0, std * (1 - decay**2) ** 0.5, (8, 4, 4)))
    times = np.datetime64("2020-01-01", "ns") + np.arange(300) * np.timedelta64(3, "h")
    data = xr.Dataset({"p": (("time", "trajectory", "y", "x"), 1000 + np.array(values))}, {"time": times})
    network = sdecast.Network((4,))
    recipe = {"drift": network, "posterior": network, "method": method, "scheme": "rk4", "steps_per_interval": 3}
    model = sdecast.fit(data, tiny, steps=400, batch_size=32, learning_rate=0.02, **recipe)

    initial = data.isel(time=-1)
    members = model.forecast(initial, "3h", members=64).p.squeeze() - 1000
    slope = (members.mean("number") * (initial.p - 1000)).sum() / ((initial.p - 1000) ** 2).sum()
    assert slope.item() == pytest.approx(decay, rel=0.1)
    assert members.var("number", ddof=1).mean().item() ** 0.5 == pytest.approx(std * (1 - decay**2) ** 0.5, rel=0.1)


def test_a_seed_fixes_the_weights_and_leaves_torchs_generator_alone(weather, tiny):
    state = torch.get_rng_state()
    first, again, other = (sdecast.fit(weather, tiny, steps=2, seed=seed) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_only_the_training_period_shapes_weights_and_normalisation(weather, tiny):
    dates = {"valid_from": "2021-01-07", "test_from": "2021-01-09", "steps": 1}
    changed = weather.copy(deep=True)
    changed.z500[24:] += 500
    changed.z500[32:] = np.nan
    first, second = (sdecast.fit(data, tiny, **dates) for data in (weather, changed))
    assert same_weights(first, second)
    change = weather.z500[:24].astype(float).diff("time") ** 2
    expected = change.weighted(np.cos(np.deg2rad(weather.lat))).mean() ** 0.5
    assert second.dynamics.normaliser.scale[0].item() == pytest.approx(expected.item(), rel=1e-6)


def test_the_weights_with_the_best_validation_score_are_kept(weather, tiny, monkeypatch):
    scores, seen = iter([3.0, 1.0, np.nan, 2.0]), []

    def validate(self, *_):
        seen.append(self.dynamics.noise.level.detach().clone())
        return dict.fromkeys(["crps", "rmse", "spectral_error"], np.full((1, 2), next(scores)))

    monkeypatch.setattr(Validation, "__call__", validate)
    model = sdecast.fit(weather, tiny, steps=8)
    assert [torch.equal(model.dynamics.noise.level, level) for level in seen] == [False, True, False, False]
    assert model.history[2]["validation_crps"] is None


@given(st.floats(0.001, 30), st.floats(1, 600))
@settings(max_examples=30, derandomize=True, deadline=None)
def test_a_timed_stage_has_the_rates_of_its_count_and_ends_on_time(seconds, allowed):
    rates, total = [], None
    while total is None:
        rates.append(schedule.rate(len(rates), None, 30))
        total = schedule.total_steps(len(rates), [seconds] * 2, len(rates) * seconds, allowed)
    assert rates == [schedule.rate(step, total, 30) for step in range(len(rates))]
    assert allowed - 1.01 * seconds <= total * seconds <= allowed + 2 * seconds


def test_minutes_too_few_for_one_step_take_one(weather, tiny):
    assert sdecast.fit(weather, tiny, minutes=1e-9).config.steps == [1]


def test_crps_training_learns_the_wave_and_still_interpolates(weather, tiny):
    recipe = {"transport": True, "drift": {"kind": "none"}, "scheme": "rk4", "steps_per_interval": 1}
    model = sdecast.fit(weather, tiny, matching_share=0, horizon=2, steps=[60, 10], learning_rate=0.03, **recipe)
    rmse = sdecast.score(model, weather, "6h").rmse
    assert (rmse.sel(forecast="model") < 0.4 * rmse.sel(forecast="persistence")).all()
    assert not model.dynamics.bridged
    states = torch.from_numpy(model.layout.read(weather.isel(time=[0, 1])))[0, 0]
    ends = model.dynamics.between(states[:1], states[1:], weather.time.values[:1], np.array([0.0, 1.0]))
    torch.testing.assert_close(ends[:, 0], states)


def test_low_memory_gradients_give_the_same_step(weather, tiny, monkeypatch):
    recipe = {"transport": True, "matching_share": 0, "steps": 2, "steps_per_interval": 4, "optimiser": "adamw"}
    kept = sdecast.fit(weather, tiny, **recipe)
    monkeypatch.setattr(losses, "KEPT_CELLS", 0)
    torch.testing.assert_close(sdecast.fit(weather, tiny, **recipe).dynamics.state_dict(), kept.dynamics.state_dict())


def validation_of(model, weather, horizon):
    return Validation(model.dynamics, Period(Series.open(weather, model.layout, weather.time.values[24:])), 8, horizon)


def test_calibration_repairs_noise_that_is_far_too_weak(model, weather):
    model.dynamics.noise.level.data -= 1.0
    validate = validation_of(model, weather, 1)
    assert validate(model.stepping)["spread_skill"].max() < 0.6
    calibrate(model.dynamics, model.stepping, Forecasts(validate, validate))
    np.testing.assert_allclose(validate(model.stepping)["spread_skill"], 1, atol=0.1)


def test_calibration_ends_on_many_starts_so_a_few_odd_ones_do_not_decide_it(model, weather):
    def forecasts(surprise):
        """Four starts that have no past, with so much more than the weather to miss at their ends."""
        data = weather.isel(time=[24, 25, 27, 28, 30, 31, 33, 34]).copy(deep=True)
        for name, field in data.data_vars.items():
            size = surprise * float(weather[name].diff("time").std())
            field[1::2] += size * np.random.default_rng(0).normal(size=field[1::2].shape)
        validate = Validation(model.dynamics, Period(Series.open(data, model.layout, data.time.values)), 4, 1)
        return Forecasts(validate, validate)

    few, many = forecasts(0), forecasts(0.2)
    calibrate(model.dynamics, model.stepping, few)
    assert many.short(model.stepping)["spread_skill"].max() < 0.8
    calibrate(model.dynamics, model.stepping, few, many)
    np.testing.assert_allclose(many.short(model.stepping)["spread_skill"], 1, atol=0.1)


def test_tuning_picks_a_cheap_stepping_that_scores_as_a_fine_one_does(model, weather):
    config = replace(model.config, scheme=None, steps_per_interval=None)
    model.dynamics.blueprint = replace(model.dynamics.blueprint, config=config)
    model.stepping, validate = Stepping("rk4", 1.5), validation_of(model, weather, 2)
    tune(model, validate, validate)
    chosen, fine, coarse = (
        validate(s, tree=True)["crps"] for s in (model.stepping, Stepping("rk4", 0.25), Stepping("euler", 6))
    )
    assert EVALUATIONS[model.stepping.method] * 6 / model.stepping.hours <= 16
    assert (chosen / fine).mean() < 1.015 < (coarse / fine).mean()


@pytest.mark.parametrize("preset", ["paper-sqg", "paper-era5"])
def test_the_papers_presets_take_real_steps(preset):
    data = sdecast.simulate_sqg(1, 3, spinup_days=0, size=8) if preset == "paper-sqg" else trees.era5(count=4)
    model = sdecast.fit(data, preset=preset, steps=3, batch_size=2, steps_per_interval=1, device="cpu")
    for network in model.dynamics.network, model.dynamics.posterior:
        assert network.unet.state_dict()[
            next(k for k in network.unet.state_dict() if "head" in k and "weight" in k)
        ].any()
    assert np.isfinite(model.history[-1]["loss"]) and model.stepping.method == "euler"


def test_an_autoregressive_model_forecasts_only_at_its_steps(weather, tiny):
    with pytest.raises(ValueError, match="step of 6h, so it cannot forecast 9h"):
        sdecast.fit(weather, tiny, method="flow").forecast(weather.isel(time=0), "6h,9h")


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_follows_torchs_on_matrices(shape):
    torch.manual_seed(0)
    ours, theirs = torch.zeros(*shape, 1, 1), torch.zeros(shape)
    optimisers = Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, weight_decay=0.01, momentum=0.9)
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient[..., None, None].clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours.squeeze() - theirs).norm() < 0.03 * theirs.norm()  # torch orthogonalises in bfloat16


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"variables": "z500,q700"}, ValueError, "'q700' is missing.*z500, t850"),
        ({"minutes": 0}, ValueError, "minutes is 0"),
        ({"minutes": float("nan")}, ValueError, "minutes is nan"),
        ({"steps": 2.5}, ValueError, "steps is 2.5"),
        ({"test_from": "May"}, ValueError, "test_from is 'May'"),
        ({"test_from": "2020-01-01"}, ValueError, "Only 0 of the data's 40 times"),
        ({"valid_from": "2020-01-01"}, ValueError, "two or more times before valid_from"),
        ({"valid_from": "2021-01-09", "test_from": "2021-01-08"}, ValueError, "must be earlier"),
        ({"valid_from": "2021-01-09", "test_from": "2021-01-09T06"}, ValueError, "validation period holds 1"),
        ({"batch_size": 65_536, "drift": sdecast.Network((1024,), 16)}, MemoryError, "batch of 65,536"),
        ({"learning_rate": 1e6}, FloatingPointError, "diverged"),
        ({"minutes": 1, "steps": 1}, ValueError, "Give one of them"),
        ({"steps": [1, 1]}, ValueError, "the stages are: SDE Matching"),
        ({"noise": "pink"}, ValueError, "scalar, cell, field, state"),
        ({"noise": "state", "scheme": "rk4"}, ValueError, "needs euler"),
        ({"drift": {"kind": "none"}}, ValueError, "nothing to learn"),
        ({"stepz": 1}, TypeError, "stepz"),
    ],
)
def test_bad_settings_are_refused_by_name(weather, tiny, settings, error, message):
    with pytest.raises(error, match=message):
        sdecast.fit(weather, tiny, **settings)


def test_a_constant_variable_is_refused(weather, tiny):
    with pytest.raises(ValueError, match="'t850' never changes"):
        sdecast.fit(weather.assign(t850=0 * weather.t850), tiny)


def test_datasets_in_memory_need_no_file_or_command_line_library():
    program = """
import sys
sys.modules.update(dict.fromkeys(["netCDF4", "zarr", "jsonargparse", "docstring_parser"]))
import sdecast
data = sdecast.simulate_sqg(trajectories=1, days=2, spinup_days=0, size=8)
model = sdecast.fit(data, steps=1, calibrate=False, steps_per_interval=1)
sdecast.score(model, data, "6h", members=2)
print(model.forecast(data.isel(time=-1), "1h", members=2).theta.shape)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "(1, 1, 2, 1, 2, 8, 8)", result.stderr


def test_a_short_run_on_real_analyses_beats_persistence(real_data):
    data = sdecast.open_data(real_data / "gfs/gfs_z500_t850_6h_5.625deg.nc").sel(time=slice(None, "2021-04-30"))
    small = {"drift": {"kind": "none"}, "posterior": {"widths": (8,)}, "horizon": 1, "calibrate": False}
    model = sdecast.fit(data, steps=[250, 20], batch_size=2, steps_per_interval=1, **small)
    rmse = sdecast.score(model, data, "6h", members=4, max_starts=6).rmse
    assert (rmse.sel(forecast="model") < 0.8 * rmse.sel(forecast="persistence")).all()


def test_an_error_in_a_step_is_not_called_divergence(weather, tiny, monkeypatch):
    def fail(*_, **__):
        raise ValueError("some other cause")

    monkeypatch.setattr(losses.matching, "loss", fail)
    with pytest.raises(ValueError, match=r"^some other cause$"):
        sdecast.fit(weather, tiny)


def test_training_says_which_static_fields_it_uses(weather, tiny, capsys):
    hills = weather.z500.isel(time=0, drop=True)
    for data, names in (weather, "none"), (weather.assign(orography=hills), "orography"):
        sdecast.fit(data, tiny, steps=1, progress=True)
        assert f"Static fields: {names}." in capsys.readouterr().out
