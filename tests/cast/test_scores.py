import numpy as np
import pytest
import scoringrules
import torch
import xarray as xr

import sdecast
from sdecast.verification.scores import ensemble_terms, fair_crps, finalise, gaussian_crps


@pytest.mark.parametrize("count", [2, 3, 24])
def test_fair_crps_agrees_with_scoringrules(count):
    random = np.random.default_rng(count)
    members, truth = 54_000 + random.normal(size=(count, 5, 7)).round(1), 54_000 + random.normal(size=(5, 7))
    expected = scoringrules.crps_ensemble(truth, np.moveaxis(members, 0, -1), estimator="fair", backend="numpy")
    np.testing.assert_allclose(fair_crps(torch.tensor(members), torch.tensor(truth)), expected, atol=1e-9)


def test_gaussian_crps_agrees_with_scoringrules_and_with_no_spread_is_the_absolute_error():
    mean, std, truth = np.random.default_rng(0).uniform(0.1, 3, (3, 50))
    expected = scoringrules.crps_normal(truth, mean, std, backend="numpy")
    np.testing.assert_allclose(gaussian_crps(*map(torch.tensor, (mean, std, truth))), expected, atol=1e-12)
    np.testing.assert_allclose(gaussian_crps(*map(torch.tensor, (mean, 0 * std, truth))), abs(truth - mean))


@pytest.mark.parametrize("count", [2, 8])
def test_a_calibrated_ensemble_has_the_closed_form_scores(count):
    truth, *members = torch.randn(count + 1, 1, 500, 500, generator=torch.Generator().manual_seed(0))
    scores = finalise(ensemble_terms(torch.stack(members), truth, torch.ones(1)))
    expected = {"rmse": (1 + 1 / count) ** 0.5, "crps": np.pi**-0.5, "spread_skill": 1}
    assert {name: value.item() for name, value in scores.items()} == pytest.approx(expected, rel=0.008)


def test_scores_equal_those_computed_from_the_forecast_with_xarray_and_scoringrules(model, weather):
    data = weather.drop_isel(time=[35]).isel(lat=slice(None, None, -1))
    scores = sdecast.score(model, data, "6h,12h", members=3, seed=5)
    assert scores["starts"].values.tolist() == [5, 4]
    training = data.z500.sel(time=data.time < model.split.valid_from).astype(float)

    def average(field):
        return field.weighted(np.cos(np.deg2rad(data.lat))).mean().item()

    for lead in scores.prediction_timedelta.values:
        times = [time for time in data.time.values if time >= model.split.test_from and time + lead in data.time]
        initial = data.sel(time=times)
        truth = data.z500.sel(time=initial.time + lead).assign_coords(time=times).astype(float)
        members = model.forecast(initial, lead, members=3, seed=5).z500.squeeze().astype(float)
        mean, std = training.mean("time"), training.std("time", ddof=1)
        crps = scoringrules.crps_ensemble(truth.values, members.transpose(..., "number").values, estimator="fair")
        expected = {
            ("model", "rmse"): (rmse := average((members.mean("number") - truth) ** 2) ** 0.5),
            ("model", "crps"): average(truth.copy(data=crps)),
            ("model", "spread_skill"): (4 / 3 * average(members.var("number", ddof=1))) ** 0.5 / rmse,
            ("persistence", "rmse"): average((initial.z500 - truth) ** 2) ** 0.5,
            ("persistence", "crps"): average(abs(initial.z500 - truth)),
            ("climatology", "rmse"): average((mean - truth) ** 2) ** 0.5,
            ("climatology", "crps"): average(xr.apply_ufunc(scoringrules.crps_normal, truth, mean, std)),
        }
        row = scores.sel(channel="z500", prediction_timedelta=lead)
        found = {(forecast, metric): row[metric].sel(forecast=forecast).item() for forecast, metric in expected}
        assert found == pytest.approx(expected, rel=1e-4)


def test_default_leads_are_those_that_the_test_period_verifies_and_each_keeps_a_start(model, weather):
    scores = sdecast.score(model, weather, members=2, max_starts=2)
    assert (scores.prediction_timedelta / np.timedelta64(1, "h")).values.tolist() == [6, 12, 24]
    assert scores.time.size == 2 and scores.time.min() == model.split.test_from
    assert "2 initial times (of 7)" in sdecast.score_table(scores)


def test_scoring_before_the_test_period_warns(model, weather):
    with pytest.warns(UserWarning, match="before the model's test period"):
        sdecast.score(model, weather, "6h", members=2, start="2021-01-02", end="2021-01-02")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"leads": "6h,7h"}, "7h cannot be scored"),
        ({"leads": "0h"}, "lead of zero"),
        ({"members": 1}, "members is 1"),
        ({"start": "2022-01-01"}, "no time from 2022-01-01"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, weather, settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.score(model, weather, **settings)
