import json

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
import sdesolve
from sdecast.forecasting import ensemble

ROUNDING = {"rtol": 1e-6, "atol": 0}


def test_a_forecast_follows_weatherbench_2s_convention(model, weather):
    result = model.forecast(weather.isel(time=[3, 1]), ["6h", "90min", "0h"], members=3)
    assert result.z500.dims == ("time", "number", "prediction_timedelta", "lat", "lon")
    assert (result.prediction_timedelta / np.timedelta64(1, "m")).values.tolist() == [0, 90, 360]
    assert result.t850.units == "K" and result.t850.dtype == np.float32
    xr.testing.assert_equal(result.isel(number=2, prediction_timedelta=0, drop=True), weather.isel(time=[3, 1]))


def test_another_layout_gets_the_same_forecast_in_that_layout(model, weather):
    def relayout(data):
        data = data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon").sortby("lat", ascending=False)
        return data.transpose(..., "lon", "lat").rename(lat="latitude", lon="longitude")

    initial = weather.isel(time=5)
    expected = relayout(model.forecast(initial, "2h", members=2))
    xr.testing.assert_identical(model.forecast(relayout(initial), "2h", members=2), expected)


def test_a_member_does_not_depend_on_what_is_forecast_with_it(model, weather, monkeypatch):
    alone = model.forecast(weather.isel(time=[7]), "3h,200min", members=2, seed=4)
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 3 * 72)
    among = model.forecast(weather.isel(time=[6, 7]), "10min,3h,200min,5h", members=5, seed=4)
    xr.testing.assert_allclose(among.sel(alone.coords), alone, **ROUNDING)


def test_with_no_drift_members_are_independent_brownian_motions(model, weather):
    for parameter in model.dynamics.drift.head.parameters():
        parameter.data.zero_()
    initial = weather.isel(time=[0, 4]).expand_dims(trajectory=[3, 8])
    g = (model.dynamics.log_spread().exp() * model.dynamics.normaliser.scale).flatten()[0].item() / 6**0.5
    moves = [model.forecast(initial, "7min,2h", members=40, seed=seed).z500 - initial.z500 for seed in (0, 1)]
    noise = xr.concat(moves, "seed") / g / (moves[0].prediction_timedelta / np.timedelta64(1, "h")) ** 0.5
    np.testing.assert_allclose(noise.std(set(noise.dims) - {"prediction_timedelta"}), 1, atol=0.02)
    for dim in "seed", "trajectory", "time", "number":
        first, second = (noise.isel({dim: slice(start, None, 2)}).values for start in (0, 1))
        assert abs((first * second).mean()) < 0.03


def test_the_hour_of_day_advances_within_a_forecast(model):
    z = model.dynamics.normaliser.encode(model.climate()[0])[None]

    def drift(start, lead):
        return model.dynamics.sde(torch.tensor([start])).f(torch.tensor(lead), z)

    torch.testing.assert_close(drift(18.0, 9.0), drift(3.0, 0.0))
    assert not torch.allclose(drift(18.0, 0.0), drift(3.0, 0.0))


def test_forecasts_run_on_the_fused_step(model):
    with torch.no_grad():
        sde, z = model.dynamics.sde(torch.zeros(8)), torch.zeros(8, *model.layout.shape)
        assert "fused step on numba" in str(sdesolve.explain(sde, z, [0, 240], dt=0.5, method="euler"))


def test_members_start_from_an_initial_ensemble_in_turn(model, weather):
    initial = xr.concat([weather.isel(time=0), weather.isel(time=0) + 1], "number")
    result = model.forecast(initial, "0h", members=3)
    np.testing.assert_array_equal(result.t850.squeeze(), initial.t850[[0, 1, 0]])


def test_values_in_another_unit_are_caught_without_the_help_of_attributes(model, weather):
    celsius = weather.assign(t850=(weather.t850 - 273.15).drop_attrs()).isel(time=0)
    with pytest.raises(ValueError, match=r"'t850' .* Check its unit"):
        model.forecast(celsius, "1h")
    celsius.t850.attrs["units"] = "K"
    with pytest.warns(UserWarning, match="Check its unit"):
        model.forecast(celsius, "0h")


def test_a_diverging_member_is_named(model, weather):
    model.dynamics.drift.head.weight.data *= 1e9
    with pytest.raises(FloatingPointError, match=r"Member 0 of the forecast from 2021-01-01T06:00 .* lead 6h"):
        model.forecast(weather.isel(time=1), "1s,6h", members=2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"members": 0}, ValueError, "members is 0"),
        ({"members": 10**9}, MemoryError, "1,000,000,000 members x 1 leads would take"),
        ({"dt": "0h"}, ValueError, "dt is '0h'"),
        ({"dt": "-1h"}, ValueError, "dt is '-1h'"),
        ({"leads": "30000d"}, ValueError, "1,440,000 steps"),
        ({"leads": []}, ValueError, "No lead time"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_requests_are_refused_by_name(model, weather, settings, error, message):
    with pytest.raises(error, match=message):
        model.forecast(weather.isel(time=0), **{"leads": "6h"} | settings)


def test_a_saved_model_forecasts_the_same(model, weather, tmp_path):
    sdecast.save(model, tmp_path / "run")
    loaded = sdecast.load(tmp_path / "run", "cpu")
    assert sorted(file.name for file in (tmp_path / "run").iterdir()) == ["model.json", "weights.safetensors"]
    for name in "layout", "config", "split", "interval", "history":
        assert getattr(loaded, name) == getattr(model, name)
    xr.testing.assert_identical(*(each.forecast(weather.isel(time=0), "3h", members=2) for each in (loaded, model)))


def test_saving_destroys_nothing_unasked(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="holds other files"):
        sdecast.save(model, tmp_path, overwrite=True)
    sdecast.save(model, run := tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        sdecast.save(model, run)
    sdecast.save(model, run, overwrite=True)
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.safetensors", lambda data: data[:-4], "is damaged"),
        ("model.json", lambda data: data[:-40], "cannot be loaded"),
        ("model.json", lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(), "version 2"),
        ("model.json", lambda data: data.replace(b'"grid"', b'"grit"'), "lacks the entry 'grid'"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(model, tmp_path, file, damage, message):
    sdecast.save(model, tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        sdecast.load(tmp_path)
