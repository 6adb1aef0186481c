"""Models that are given fields at every lead: forcing, and a boundary."""

import functools
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.__main__ import main
from tests.cast.conftest import TINY

HOUR = np.timedelta64(1, "h")
QUICK = {"drift": {"widths": (4,)}, "posterior": {"kind": "none"}, "scheme": "rk4", "steps_per_interval": 1}
ROUNDING = {"rtol": 1e-6, "atol": 0}


def on_a_region(**fields):
    count, rows, columns = next(iter(fields.values())).shape
    coordinates = {
        "time": np.datetime64("2021-01-01", "ns") + 6 * HOUR * np.arange(count),
        "lat": 50.0 + np.arange(rows),
        "lon": 10.0 + np.arange(columns),
    }
    dims = tuple(coordinates)
    return xr.Dataset({name: (dims, values.astype("f4")) for name, values in fields.items()}, coordinates)


def heated(count=200):
    """dx/dt = heat - x / 2 in intervals, where the heat is white at the data's times and linear between."""
    heat = np.random.default_rng(0).normal(size=(count, 4, 4))
    s = (np.arange(100) + 0.5) / 100
    early, late = (np.mean(share * np.exp((s - 1) / 2)) for share in (1 - s, s))
    x = [np.zeros((4, 4))]
    for index in range(count - 1):
        x.append(np.exp(-0.5) * x[-1] + early * heat[index] + late * heat[index + 1])
    return on_a_region(x=280 + np.array(x), heat=heat)


def blown_in(count=200):
    """Smooth random weather that enters from the west, at one cell an interval."""
    random = np.random.default_rng(0)
    stream = np.convolve(random.normal(size=count + 12), np.hanning(7), "same")
    along = stream[np.arange(count)[:, None] + np.arange(8)[::-1]]
    return on_a_region(x=280 + along[:, None] + random.normal(0, 0.02, (count, 6, 8)))


@functools.cache
def forced():
    return sdecast.fit(heated(), TINY, forcing="heat", matching_share=0, steps=120, learning_rate=0.04, **QUICK)


@functools.cache
def bounded():
    return sdecast.fit(blown_in(), TINY, boundary=1, matching_share=0, steps=60, learning_rate=0.04, **QUICK)


def error_of(model, data, intervals, **given):
    """The ensemble mean's RMS error in the test period, away from the edges, over the data's standard deviation."""
    starts = np.arange(182, 194)
    mean = model.forecast(data.isel(time=starts), 6 * HOUR * intervals, 8, **given).x.mean("number").squeeze()
    return np.square(mean.values - data.x.values[starts + intervals])[:, 1:-1, 1:-1].mean() ** 0.5 / data.x.std().item()


def test_a_known_forcing_is_recovered_with_it_and_not_without():
    data = heated()
    blind = sdecast.fit(data, TINY, variables="x", matching_share=0, steps=120, learning_rate=0.04, **QUICK)
    assert forced().layout.names == ["x"]
    assert error_of(forced(), data, 4, forcing=data) < 0.3 and error_of(blind, data, 4) > 0.85


def test_a_boundary_brings_in_weather_that_the_initial_state_cannot_know():
    assert error_of(bounded(), data := blown_in(), 5, boundary=data) < 0.5


def test_forcing_is_linear_in_time_and_more_leads_change_nothing():
    data, model = heated(), forced()
    initial = data.isel(time=[3])
    expected = model.forecast(initial, "2h,12h", 2, forcing=data)
    hourly = data.isel(time=slice(8)).resample(time="1h").interpolate("linear")
    xr.testing.assert_allclose(model.forecast(initial, "2h,12h", 2, forcing=hourly), expected, **ROUNDING)
    longer = model.forecast(initial, "2h,12h,3d", 2, forcing=data.isel(lat=slice(None, None, -1)))
    xr.testing.assert_allclose(longer.sel(expected.indexes), expected, **ROUNDING)
    sparse = data.isel(time=slice(0, 12, 2))
    filled = sparse.resample(time="6h").interpolate("linear")
    xr.testing.assert_allclose(*(model.forecast(initial, "1d", 2, forcing=f) for f in (sparse, filled)), **ROUNDING)


def test_the_outer_cells_follow_the_data_whose_inside_is_never_read():
    data, model = blown_in(), bounded()
    rim = xr.DataArray(np.pad(np.zeros((4, 6), bool), 1, constant_values=True), dims=("lat", "lon"))
    initial = data.isel(time=[3, 9])
    forecast = model.forecast(initial, "2h,12h", 3, boundary=data)
    given = data.x.interp(time=forecast.valid_time.rename(time="start")).rename(time="valid", start="time")
    assert abs(forecast.x.variable - given.variable).where(rim.variable).max() < 1e-4
    assert forecast.boundary_cells == 1 and (forecast.x.std("number") > 0).values[..., 1:-1, 1:-1].all()
    for inside in np.nan, 999.0:
        xr.testing.assert_equal(model.forecast(initial, "2h,12h", 3, boundary=data.where(rim, inside)), forecast)


def test_members_follow_those_of_a_coarser_forecast_that_began_earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = blown_in()
    coordinates = {
        "time": data.time.values[[0, 2, 20]],
        "number": [0, 1],
        "prediction_timedelta": (12 * HOUR * np.arange(4)).astype("m8[ns]"),
        "lat": np.arange(46.0, 62, 3),
        "lon": np.arange(6.0, 24, 3),
    }
    start, number, lead, lat, lon = np.meshgrid(*(np.arange(len(each)) for each in coordinates.values()), indexing="ij")
    values = 280 + start + number / 2 + lead / 4 + 0.03 * lat - 0.06 * lon
    xr.Dataset({"x": (tuple(coordinates), values)}, coordinates).to_netcdf("globe.nc")
    data.to_netcdf("data.nc")
    sdecast.save(bounded(), "model")
    line = "forecast model --data data.nc --boundary globe.nc --init 2021-01-01T18 --leads 12h --members 3 --out f.nc"
    main(shlex.split(line))
    forecast = xr.load_dataset("f.nc")
    south = forecast.x.squeeze().sel(lat=50)  # 18 h into the forecast from the second start
    expected = 281 + south.number % 2 / 2 + 1.5 / 4 + 0.01 * (50 - 46) - 0.02 * (south.lon - 6)
    np.testing.assert_allclose(south, expected, atol=1e-3)
    assert forecast.boundary_source == "another forecast"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.isel(time=slice(6)), r"forcing \(heat\) is missing at 2021-01-02T12:00, 18h into"),
        (lambda data: data.drop_isel(time=5), "missing at 2021-01-02T06:00"),
        (lambda data: data.where(data.time != data.time[6]), "'heat' has missing .* at 2021-01-02T12:00"),
        (lambda data: data.drop_vars("heat"), "'heat' is missing"),
        (lambda data: None, "as --forcing"),
    ],
)
def test_missing_forcing_is_refused_before_any_work(tmp_path, monkeypatch, change, message):
    data, model = heated(), forced()
    monkeypatch.setattr(model.dynamics, "rollout", None)
    with pytest.raises(ValueError, match=message):
        sdecast.write_forecast(model, data.isel(time=[3]), tmp_path / "f.nc", "1d", forcing=change(data))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("method", ["sde", "flow"])
def test_the_commands_train_forecast_and_score_a_model_with_both(tmp_path, monkeypatch, capsys, method):
    monkeypatch.chdir(tmp_path)
    data = heated(60)
    data[["x"]].to_netcdf("x.nc")
    data[["heat"]].where(data.lat + data.lon > 60).to_netcdf("heat.nc")
    quick = f"--steps 3 --drift.widths 4 --posterior.widths 4 --steps-per-interval 1 --horizon 2 --method {method}"
    main(shlex.split(f"train --data x.nc heat.nc --variables x --forcing heat --boundary 1 --out model {quick}"))
    assert "Forcing: heat.\nBoundary: the outer 1 cells" in capsys.readouterr().out
    main(shlex.split("forecast model --data x.nc --forcing heat.nc --init 2021-01-02 --leads 12h --out f.nc"))
    model = sdecast.load("model")
    both = sdecast.open_data(["x.nc", "heat.nc"])
    expected = model.forecast(both.isel(time=[4]), "12h", forcing=both, boundary=both)
    xr.testing.assert_allclose(xr.load_dataset("f.nc"), expected, **ROUNDING)
    assert np.isfinite(sdecast.score(model, both, "6h,12h", members=2).crps).all()
    if method == "sde":
        assert model.interpolate(both.isel(time=[0, 1]), step="3h").x.notnull().all()
    assert list(expected) == ["x"] and Path("model/model.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"boundary": 2}, "leaves no cell of the 4x4 grid"),
        ({"forcing": "sst"}, "'sst' is missing"),
        ({"forcing": "heat", "variables": "x,heat"}, "'heat' is among both"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.fit(heated(40), TINY, **settings)


def test_a_model_without_forcing_refuses_some(model, weather):
    with pytest.raises(ValueError, match="trained without one"):
        model.forecast(weather.isel(time=0), "6h", forcing=weather)
