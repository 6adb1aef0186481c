"""sdecast.score: which cases it takes, and what it finds for a model and for stored forecasts."""

import functools

import numpy as np
import pytest
import scoringrules
import torch
import xarray as xr

import sdecast
from sdecast.report.page import render

from .conftest import TINY, make_weather

HOUR = np.timedelta64(1, "h")
SCORES = ["rmse", "crps", "spread_skill", "bias", "andrae_rmse", "andrae_crps", "andrae_spread_skill"]
pytestmark = pytest.mark.filterwarnings("error:The scored times overlap")


def make_runs(hours, seed, runs=3):
    """Runs in SQG's layout whose cells each follow a parabola in time, with their true tendency at 0 h."""
    level, slope, curve = np.random.default_rng(seed).normal(size=(3, runs, 1, 2, 8, 8))
    t = np.reshape(hours, (-1, 1, 1, 1))
    theta = (8 * level + slope * t / 20 + curve * t**2 / 4000).astype("f4")
    dims = ("trajectory", "time", "surface", "y", "x")
    coords = {"trajectory": range(runs), "surface": [0, 1], "y": np.arange(8.0), "x": np.arange(8.0)}
    return xr.Dataset(
        {
            "theta": (dims, theta, {"units": "K"}),
            "tendency": (dims[:1] + dims[2:], slope[:, 0] / 20, {"units": "K h-1"}),
        },
        coords | {"time": np.datetime64("2000-01-01", "ns") + np.array(hours) * HOUR},
    )


TRAINING_RUNS, REFERENCE = make_runs(range(0, 180, 6), 0).drop_vars("tendency"), make_runs([0, 1, 3, 6, 12, 24], 1)


@functools.cache
def plane_model(**settings):
    return sdecast.fit(TRAINING_RUNS, TINY, steps=1, **settings)


def hours(scores):
    return (scores.prediction_timedelta / HOUR).values.tolist()


def test_scores_equal_those_computed_from_the_forecast_with_xarray_and_scoringrules(model, weather):
    data = weather.drop_isel(time=[35]).isel(lat=slice(None, None, -1))
    scores = sdecast.score(model, data, "6h,12h", members=3, seed=5)
    assert scores["starts"].values.tolist() == [5, 4]

    def area(field):
        return field.weighted(np.cos(np.deg2rad(data.lat))).mean(["lat", "lon"])

    for lead in scores.prediction_timedelta.values:
        times = [time for time in data.time.values if time >= model.split.test_from and time + lead in data.time]
        initial = data.sel(time=times)
        truth = data.z500.sel(time=initial.time + lead).assign_coords(time=times).astype(float)
        members = model.forecast(initial, lead, members=3, seed=5).z500.squeeze().astype(float)
        fair, biased = (
            scoringrules.crps_ensemble(
                truth.values, members.transpose(..., "number").values, estimator=name, backend="numpy"
            )
            for name in ("fair", "nrg")
        )
        error, variance = members.mean("number") - truth, area(4 / 3 * members.var("number", ddof=1))
        expected = {
            ("model", "rmse"): area(error**2).mean() ** 0.5,
            ("model", "crps"): area(truth.copy(data=fair)).mean(),
            ("model", "spread_skill"): (variance.mean() / area(error**2).mean()) ** 0.5,
            ("model", "bias"): area(error).mean(),
            ("model", "andrae_rmse"): (area(error**2) ** 0.5).mean(),
            ("model", "andrae_crps"): area(truth.copy(data=biased)).mean(),
            ("model", "andrae_spread_skill"): ((variance / area(error**2)) ** 0.5).mean(),
            ("persistence", "rmse"): area((initial.z500 - truth) ** 2).mean() ** 0.5,
            ("persistence", "crps"): area(abs(initial.z500 - truth)).mean(),
        }
        row = scores.sel(channel="z500", prediction_timedelta=lead)
        for (forecast, metric), value in expected.items():
            assert row[metric].sel(forecast=forecast).item() == pytest.approx(
                value.item(), rel=1e-4, abs=5e-3 * (metric == "bias")
            )
        below = (members < truth).sum("number")
        np.testing.assert_allclose(row.rank_histogram, [area(below == rank).mean() for rank in range(4)], atol=1e-9)
        squares = [area(each**2).mean() for each in (truth, members, members.mean("number"))]
        np.testing.assert_allclose(row.spectrum.sum("wavenumber"), squares, rtol=1e-6)


def test_the_maps_and_the_plume_show_the_scored_forecast(model, weather):
    scores = sdecast.score(model, weather, "6h,12h", members=3, place=(44, -28)).sel(field="t850")
    forecast = model.forecast(weather.sel(time=[model.split.test_from]), "6h,12h", members=3).t850.isel(time=0)
    np.testing.assert_allclose(scores.plume[1:].T, forecast.sel(lat=45, lon=330), rtol=1e-6)
    np.testing.assert_allclose(scores.example.sel(panel="member 1"), forecast.sel(number=1), rtol=1e-6)
    np.testing.assert_allclose(scores.example.sel(panel="spread"), forecast.std("number", ddof=1), atol=1e-3)
    np.testing.assert_array_equal(scores.plume_truth, weather.t850.sel(lat=45, lon=330)[32:35])


def test_climatology_knows_the_hour_and_the_season_and_only_the_past():
    data = make_weather(4 * 400)[["t850"]]
    data["t850"] += 5 * (data.time.dt.hour == 12) + 10 * np.cos(data.time.dt.dayofyear * 2 * np.pi / 365)
    initial = data.sel(time=["2022-01-18T06"])
    scores = sdecast.score(initial.expand_dims(step=[6 * HOUR]), data).sel(forecast="climatology")
    past = data.t850.sel(time=data.time < initial.time[0]).astype(float)
    past = past.sel(time=(past.time.dt.hour == 12) & (past.time.dt.dayofyear <= 36) & (past.time.dt.dayofyear >= 7))
    truth = data.t850.sel(time="2022-01-18T12").values
    crps = scoringrules.crps_normal(truth, past.mean("time").values, past.std("time", ddof=1).values, backend="numpy")
    assert scores.crps.item() == pytest.approx(np.average(crps.mean(1), weights=np.cos(np.deg2rad(data.lat))), rel=1e-4)


def test_climatology_is_the_models_own_where_the_data_do_not_reach_back(model, weather):
    scores = sdecast.score(model, weather.isel(time=[-2, -1]), members=2).sel(forecast="climatology", channel="t850")
    error = weather.t850.sel(time=weather.time < model.split.valid_from).mean("time") - weather.t850[-1]
    expected = (error**2).weighted(np.cos(np.deg2rad(weather.lat))).mean() ** 0.5
    assert scores.rmse.item() == pytest.approx(expected.item(), rel=1e-4)


def test_default_leads_are_those_that_the_test_period_verifies_and_each_keeps_a_start(model, weather):
    scores = sdecast.score(model, weather, members=2, max_starts=2)
    assert hours(scores) == [6, 12, 24] and scores.time.min() == model.split.test_from
    assert "2 starts (of 7)" in sdecast.score_table(scores)


def test_scoring_the_training_period_warns_and_says_so_in_the_result(model, weather):
    with pytest.warns(UserWarning, match="overlap training"):
        scores = sdecast.score(model, weather, "6h", members=2, start="2021-01-02", end="2021-01-02")
    assert "overlap training" in sdecast.score_table(scores)


def test_a_tuned_model_is_not_tested_on_what_its_forerunner_saw(model, weather):
    tuned = sdecast.fit(weather, TINY, init_from=model, test_from="2021-01-05")
    assert sdecast.score(tuned, weather, "6h", members=2).time.min() == model.split.test_from
    with pytest.warns(UserWarning, match="overlap training"):
        sdecast.score(tuned, weather, "6h", members=2, start="2021-01-05", max_starts=1)


def test_the_validation_period_reads_nothing_of_the_test_period(model, weather):
    scores = sdecast.score(model, weather.where(weather.time < model.split.test_from), members=2, period="validation")
    assert scores.time.min() == model.split.valid_from and "overlap validation" in scores.overlap


def test_another_simulation_is_scored_from_its_first_time_and_our_own_on_its_test_period():
    model = plane_model()
    other = sdecast.score(model, REFERENCE, members=2)
    assert hours(other) == [1, 3, 6, 12, 24] and (other.starts == 3).all() and not other.overlap
    assert other.time.values == REFERENCE.time.values[:1]
    assert sdecast.score(model, TRAINING_RUNS, "6h", members=2).time.min() == model.split.test_from
    with pytest.warns(UserWarning, match="overlap training"):
        sdecast.score(model, TRAINING_RUNS.isel(trajectory=[2]), "6h", members=2, start="2000-01-01", max_starts=1)


def test_surfaces_are_pooled_before_the_root():
    scores = sdecast.score(plane_model(), REFERENCE, "6h", members=2)
    pooled, surfaces = scores.sel(channel="theta"), scores.sel(channel=["theta[0]", "theta[1]"])
    np.testing.assert_allclose(pooled.rmse, (surfaces.rmse**2).mean("channel") ** 0.5)
    np.testing.assert_allclose(pooled.crps, surfaces.crps.mean("channel"))


def test_the_drift_and_the_posterior_are_compared_with_the_truth(monkeypatch):
    model, theta, true = plane_model(), REFERENCE.theta.values.astype(float), REFERENCE.tendency.values

    def between(before, after, times, fractions):
        return torch.stack([before for _ in fractions])

    monkeypatch.setattr(model.dynamics, "tendency", lambda fields, times: fields / 100)
    monkeypatch.setattr(model.dynamics, "noise_strength", lambda fields, times: fields.abs())
    monkeypatch.setattr(model.dynamics, "between", between)
    per_second = REFERENCE.assign(tendency=(REFERENCE.tendency / 3600).assign_attrs(units="K/s"))
    scores = sdecast.score(model, per_second, "6h", members=2).sel(channel="theta")

    def rms(values):
        return np.square(values).mean() ** 0.5

    first, change = theta[:, 0], theta[:, 3] - theta[:, 0]
    expected = [rms(first / 100 - true), 0, rms(change / 6 - true)]
    np.testing.assert_allclose(scores.tendency_error.sel(reference="true tendency"), expected, rtol=1e-3)
    np.testing.assert_allclose(scores.tendency_spectrum.sum("wavenumber"), scores.tendency_rms**2)
    np.testing.assert_allclose(scores.tendency_map.sel(rate="true tendency"), true[0], rtol=1e-6)
    expected = [[rms(first + slope * t - theta[:, i]) for i, t in ((1, 1), (2, 3))] for slope in (0, change / 6)]
    np.testing.assert_allclose(scores.between_rmse, expected, rtol=1e-3)
    np.testing.assert_allclose(scores.noise_strength, np.square(first).mean(0) ** 0.5, rtol=1e-5)


def test_an_autoregressive_model_is_scored_at_its_own_steps_without_diagnostics():
    scores = sdecast.score(plane_model(method="flow"), REFERENCE, members=2)
    assert hours(scores) == [6, 12, 24] and not {"noise_strength", "tendency_map", "between_rmse"} & set(scores)


def test_data_coarser_than_the_model_give_its_drift_with_nothing_to_compare(model, weather):
    scores = sdecast.score(model, weather.isel(time=slice(None, None, 2)), "12h", members=2)
    assert scores.rate.values.tolist() == ["learned drift"] and not {"tendency_error", "between_rmse"} & set(scores)
    assert "Learned drift" in render(scores.isel(channel=[0]), "model")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverging_member_is_never_scored(model, weather, monkeypatch, value):
    def rollout(fields, times, hours, seeds, *_):
        yield fields
        yield fields.index_fill(0, torch.tensor(1), value)

    monkeypatch.setattr(model.dynamics, "rollout", rollout)
    with pytest.raises(FloatingPointError, match=r"Member 1 .* 12h"):
        sdecast.score(model, weather, "6h,12h", members=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"leads": "6h,7h"}, "7h cannot be scored"),
        ({"leads": "0h"}, "lead of zero"),
        ({"members": 1}, "members is 1"),
        ({"start": "2022-01-01"}, "no time from 2022-01-01"),
        ({"period": "train"}, "must be one of test, validation"),
        ({"place": (151, -34)}, "Give latitude first"),
        ({"variables": ["t2m"]}, "'t2m' is not among"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, weather, settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.score(model, weather, **settings)


@pytest.fixture
def stored(model, weather):
    return model.forecast(weather.isel(time=slice(32, None)), "0h,6h,12h", members=3).drop_vars(
        "valid_time", errors="ignore"
    )


def as_ecmwf(forecasts):
    forecasts = forecasts.rename(prediction_timedelta="step", lat="latitude", lon="longitude")
    forecasts = forecasts.isel(latitude=slice(None, None, -1)).transpose("number", ...)
    return forecasts.assign_coords(valid_time=forecasts.time + forecasts.step)


def as_copernicus(forecasts):
    forecasts = forecasts.rename(time="forecast_reference_time", prediction_timedelta="forecast_period")
    return forecasts.assign_coords(forecast_period=("forecast_period", [0, 6, 12], {"units": "hours"}))


def as_weatherbench(forecasts):
    forecasts = forecasts.rename(number="realization", lat="latitude", lon="longitude")
    return forecasts.transpose(..., "longitude", "latitude").isel(prediction_timedelta=[2, 0, 1])


@pytest.mark.parametrize("convert", [lambda forecasts: forecasts, as_ecmwf, as_copernicus, as_weatherbench])
def test_stored_forecasts_score_as_their_model_does(model, weather, stored, convert):
    expected = sdecast.score(model, weather, "6h,12h", members=3).drop_sel(forecast="climatology")
    found = sdecast.score(convert(stored), weather).drop_sel(forecast="climatology")
    xr.testing.assert_allclose(found[SCORES], expected[SCORES], rtol=1e-3)


def test_stored_trajectories_are_matched_by_name():
    stored = plane_model().forecast(REFERENCE.isel(time=[0], trajectory=[2, 0]), "6h", members=2)
    expected = sdecast.score(plane_model(), REFERENCE.isel(trajectory=[0, 2]), "6h", members=2).sel(forecast="model")
    xr.testing.assert_allclose(
        sdecast.score(stored, REFERENCE).sel(forecast="model")[SCORES], expected[SCORES], rtol=1e-3
    )


def test_one_deterministic_forecast_has_its_absolute_error_as_crps(weather):
    forecast = (weather.isel(time=3) + 2).assign_coords(time=weather.time.values[0], step=18 * HOUR)
    scores = sdecast.score(forecast, weather, variables=["t850"])
    assert scores.forecast.values.tolist() == ["model", "persistence"]  # The data hold no past to take a climate from.
    assert [scores[name][0].item() for name in ("rmse", "crps", "bias")] == pytest.approx([2, 2, 2], rel=1e-4)


def test_only_the_levels_that_the_data_hold_are_scored(weather, stored):
    levels = xr.concat([stored.z500, 0 * stored.z500], "level").assign_coords(level=[500, 850])
    with pytest.warns(UserWarning, match=r"lack geopotential\[850\]"):
        scores = sdecast.score(levels.to_dataset(name="geopotential"), weather, "6h", max_starts=1)
    assert scores.crps[0].item() == sdecast.score(stored[["z500"]], weather, "6h", max_starts=1).crps[0].item()


def test_an_impossible_ensemble_is_refused_with_its_size(model, weather):
    with pytest.raises(MemoryError, match=r"999,999,999 members .* GB"):
        sdecast.score(model, weather, members=999_999_999)


def test_stored_forecasts_warn_of_training_dates_and_of_another_unit(weather, stored):
    with pytest.warns(UserWarning, match="overlap training"):
        sdecast.score(stored.assign_attrs(test_from="2021-01-10"), weather, max_starts=1)
    with pytest.warns(UserWarning, match="'t850' .* Check their unit"):
        sdecast.score(stored.assign(t850=(stored.t850 - 273.15).drop_attrs()), weather, max_starts=1)


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda f: f.where((f.number < 2) | (f.prediction_timedelta < 7 * HOUR)), {}, "at lead 12h cannot be scored"),
        (lambda f: f.isel(prediction_timedelta=1, drop=True), {}, "no lead time"),
        (lambda f: f.assign_coords(prediction_timedelta=[0, 6, 12]), {}, "no unit of time"),
        (lambda f: f.assign_coords(valid_time=f.time - f.prediction_timedelta), {}, "initial time is unclear"),
        (lambda f: f.assign_coords(time=f.time + HOUR), {}, "none of the forecasts' initial times"),
        (lambda f: f.assign_coords(lon=f.lon + 10), {}, "another grid"),
        (lambda f: f, {"leads": "18h"}, "no lead of 18h"),
        (lambda f: f, {"members": 2}, "Leave out members"),
    ],
)
def test_stored_forecasts_that_cannot_be_scored_are_refused(weather, stored, spoil, settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.score(spoil(stored), weather, **settings)
