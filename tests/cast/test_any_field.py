"""Training and forecasting with masks, bounds, calendars and grids of any kind."""

import shlex

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.__main__ import main
from sdecast.nets.bounds import Bound, Warp
from tests.cast.conftest import make_weather

FULL = {"transport": True, "matching_share": 0.5, "steps": [2, 2], "scheme": "rk4", "steps_per_interval": 1}
ROUNDING = {"rtol": 1e-6, "atol": 0}


def on_a_plane(values, **attrs):
    times = np.datetime64("2021-01-01", "ns") + np.arange(len(values)) * np.timedelta64(1, "D")
    return xr.Dataset({"v": (("time", "y", "x"), values.astype("f4"), attrs)}, {"time": times})


def persistent_normals(count=300, shape=(6, 6), decay=0.6):
    random = np.random.default_rng(0)
    values = [random.normal(size=shape)]
    for _ in range(count - 1):
        values.append(decay * values[-1] + (1 - decay**2) ** 0.5 * random.normal(size=shape))
    return np.array(values)


@pytest.mark.parametrize("method", ["sde", "flow"])
def test_masked_cells_take_no_part_and_are_nan_in_forecasts(weather, tiny, tmp_path, method):
    sea = (weather.lon > 60) | (weather.lat < 0)
    data = weather.assign(t850=weather.t850.where(sea))
    model = sdecast.fit(data, tiny, **FULL if method == "sde" else {"method": method})
    training = data.t850[data.time < model.split.valid_from]
    assert model.dynamics.normaliser.mean[1].item() == pytest.approx(training.mean().item())
    sdecast.save(model, tmp_path / "model")
    forecast = sdecast.load(tmp_path / "model").forecast(data.isel(time=[0]), "0h,12h", 2)
    assert (forecast.t850.notnull() == sea).all() and forecast.z500.notnull().all()
    xr.testing.assert_equal(model.forecast(data.isel(time=[0]).fillna(350.0), "0h,12h", 2), forecast)
    sdecast.write_forecast(model, data.isel(time=[0]), tmp_path / "f.nc", "6h", 2, keep="spread", above={"t850": 0})
    for name in "t850_spread", "t850_above":
        assert (xr.load_dataset(tmp_path / "f.nc")[name].notnull() == sea).all()


def test_rain_is_never_negative_and_keeps_its_mean_and_its_dry_cells(tiny, capsys):
    data = on_a_plane((persistent_normals() + 0.4).clip(0) ** 2.5 / 1000)
    recipe = {"drift": {"widths": (4,)}, "posterior": {"kind": "none"}, "scheme": "rk4", "steps_per_interval": 1}
    model = sdecast.fit(data, tiny, matching_share=0, steps=120, batch_size=16, progress=True, **recipe)
    assert "Bounds: v at least 0." in capsys.readouterr().out
    rain = model.forecast(data.isel(time=slice(0, None, 4)), "1d,4d", members=4).v
    assert rain.min() == 0
    for _, forecast in rain.groupby("prediction_timedelta"):
        assert forecast.mean().item() == pytest.approx(data.v.mean().item(), rel=0.15)
        assert (forecast == 0).mean().item() == pytest.approx((data.v == 0).mean().item(), abs=0.05)


@given(st.floats(-1.5, 1.5), st.floats(0.3, 4), st.floats(0.5, 4), st.sampled_from([1e-6, 1, 100]))
@settings(max_examples=25)
def test_normal_scores_decode_to_the_datas_distribution(shift, power, top, unit):
    normals = torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    data = unit * ((normals[0] + shift).clamp(0, top) / top) ** power
    warp = Warp(Bound(0, 0.0, unit).with_knots(data.numpy()))
    torch.testing.assert_close(warp.inverse(warp(data)), data, rtol=1e-4, atol=1e-5 * unit)
    drawn = warp.inverse(normals[1])
    assert drawn.mean().item() == pytest.approx(data.mean().item(), abs=0.02 * data.std().item())
    for end in data.min(), data.max():
        assert (drawn == end).float().mean().item() == pytest.approx((data == end).float().mean().item(), abs=0.01)


@pytest.mark.parametrize(
    ("shape", "attrs", "bounds", "expected"),
    [
        (lambda x: (50 + 60 * x).clip(0, 100), {}, None, [(0, 100)]),
        (lambda x: (275 + 4 * x).clip(271.25), {}, None, [(271.25, None)]),
        (np.exp, {}, None, [(0, None)]),
        (lambda x: 0.5 + x / 20, {"standard_name": "sea_ice_area_fraction", "units": "1"}, None, [(0, 1)]),
        (lambda x: x, {"standard_name": "precipitation_flux"}, None, []),  # anomalies under their parent's name
        (lambda x: 280 + x, {}, None, []),
        (lambda x: 280 + x, {}, "v=279,281", [(279, 281)]),
        (np.exp, {}, {"v": (-np.inf, None)}, []),
    ],
)
def test_the_range_comes_from_the_user_the_metadata_and_the_data(tiny, tmp_path, shape, attrs, bounds, expected):
    data = on_a_plane(shape(persistent_normals(40)), **attrs)
    sdecast.save(sdecast.fit(data, tiny, steps=1, steps_per_interval=1, bounds=bounds), tmp_path)
    model = sdecast.load(tmp_path)
    assert [(bound.low, bound.high) for bound in model.dynamics.blueprint.bounds] == expected
    values = model.forecast(data.isel(time=[0]), "0h,1h,5d", members=8).v
    for bound in model.dynamics.blueprint.bounds:
        assert bound.ends[0] <= values.min() and values.max() <= bound.ends[1]


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ("t850=3", "a low and a higher end"),
        ("t850=9,1", "a low and a higher end"),
        ("t850=nan,1", "a low and a higher end"),
        ("tp=0,1", "'tp', but the model forecasts z500, t850"),
        ("t850=-50,50", "leave out all of its values"),
    ],
)
def test_impossible_bounds_are_refused(weather, tiny, bounds, message):
    with pytest.raises(ValueError, match=message):
        sdecast.fit(weather, tiny, bounds=bounds)


@pytest.mark.parametrize(
    ("calendar", "start", "step", "init", "leads", "valid"),
    [
        ("360_day", "2095-02-01", "1D", "2095-02-29", "1d,2d", ["2095-02-30", "2095-03-01"]),
        ("noleap", "0001-01-01", "MS", "0002-12", "1mo..3mo/2mo", ["0003-01-01", "0003-03-01"]),
        ("standard", "2019-01-01", "MS", "2020-01", "1mo,2mo", ["2020-02-01", "2020-03-01"]),
    ],
)
def test_forecasts_keep_the_datas_calendar(
    weather, tiny, tmp_path, monkeypatch, calendar, start, step, init, leads, valid
):
    monkeypatch.chdir(tmp_path)
    data = weather.assign_coords(time=xr.date_range(start, periods=40, freq=step, calendar=calendar))
    data.to_netcdf("data.nc")
    sdecast.save(sdecast.fit(data, tiny, **FULL), "model")
    main(shlex.split(f"forecast model --data data.nc --init {init} --leads {leads} --members 2 --out f.nc"))
    forecast = xr.load_dataset("f.nc", decode_times=xr.coders.CFDatetimeCoder(use_cftime=True))
    assert [date.isoformat()[:10] for date in forecast.valid_time.values[0]] == valid
    assert forecast.t850.notnull().all()


def test_finer_initial_data_give_the_forecast_of_their_cell_means(model, weather):
    initial = weather.isel(time=[2])
    fine = initial.isel(lon=np.arange(12).repeat(2)).assign_coords(lon=np.arange(24) * 15.0 - 7.5)
    fine = fine + xr.DataArray(np.tile([0.5, -0.5], 12), dims="lon")
    ours, theirs = (model.forecast(each, "6h", 2) for each in (fine, initial))
    np.testing.assert_allclose(ours.t850, theirs.t850, rtol=1e-6)


def test_places_hold_the_whole_forecast_there(model, weather, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")
    line = "forecast model --data data.nc --leads 1h,6h --members 3 --keep members mean --out f.nc"
    main(shlex.split(f"{line} --place 51.5 0 --place -20 -100"))
    points = xr.load_dataset("f.nc")
    whole = model.forecast(weather.isel(time=[-1]), "1h,6h", 3)
    expected = whole.t850.interp(lat=xr.DataArray([51.5, -20], dims="place"), lon=xr.DataArray([0, 260], dims="place"))
    assert points.t850.dims == expected.dims and points.longitude.values.tolist() == [0, -100]
    np.testing.assert_allclose(points.t850, expected, **ROUNDING)
    np.testing.assert_allclose(points.t850_mean, expected.mean("number"), **ROUNDING)


def on_the_grid_of(template, count=24):
    """Generated weather on a corner of the grid of `template`, a DataArray whose last two dimensions are the grid's."""
    y, x = template.dims[-2:]
    corner = template.isel({y: slice(6), x: slice(12)})
    coordinates = {name: c.variable for name, c in corner.coords.items() if c.dims and set(c.dims) <= {y, x}}
    weather = make_weather(count).drop_vars(["lat", "lon"]).rename(lat=y, lon=x).assign_coords(coordinates)
    return weather, y, x


@pytest.mark.parametrize("file", ["tas_rotated_grid_EUR11.nc", "fh.0012_tl.press_gr.awp211.grb2"])
def test_rotated_and_lambert_grids_give_one_forecast_in_any_order(real_data, tiny, tmp_path, file):
    opened = sdecast.open_data(real_data / "layouts" / file, "tas" if file.startswith("tas") else "t2m")
    (template,) = (field for field in opened.values() if field.ndim >= 2)
    data, y, x = on_the_grid_of(template)
    if mapping := template.attrs.get("grid_mapping"):
        data = data.assign_coords({mapping: opened[mapping].variable})
        data.t850.attrs["grid_mapping"] = data.z500.attrs["grid_mapping"] = mapping
    model = sdecast.fit(data, tiny, **FULL)
    assert model.layout.grid.located and not model.layout.grid.spherical

    def reordered(dataset):
        return dataset.isel({y: slice(None, None, -1), x: slice(None, None, -1)}).transpose(..., x, y)

    expected = reordered(model.forecast(data.isel(time=[0]), "6h", 2))
    retrained = sdecast.fit(reordered(data), tiny, **FULL)
    for index, each in enumerate([model, retrained]):
        sdecast.write_forecast(each, reordered(data).isel(time=[0]), tmp_path / f"{index}.nc", "6h", 2)
        written = xr.load_dataset(tmp_path / f"{index}.nc")
        np.testing.assert_allclose(written.t850, expected.t850, **ROUNDING)
        assert set(data.coords) <= set(written.variables) and written.t850.attrs.get("grid_mapping") == mapping


def test_solar_time_follows_the_true_longitude_of_a_curvilinear_grid(weather, tiny):
    rows, columns = np.meshgrid(np.arange(6.0), np.arange(12.0), indexing="ij")
    latitude, longitude = 40 + 2 * rows - columns / 2, 3 * columns + rows
    data = weather.drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
    data = data.assign_coords(lat=(("y", "x"), latitude), lon=(("y", "x"), longitude))
    known = sdecast.fit(data, tiny, steps=1).dynamics.conditioning
    daily_sine = known.time(known.clock(data.time.values[1:2]))[0, 0]
    expected = np.cos(np.deg2rad(latitude)) * np.sin(np.deg2rad(90 + longitude))
    np.testing.assert_allclose(daily_sine, expected, atol=1e-5)


def test_a_forecast_from_grib_states_no_unknown_standard_name(model, weather):
    weather.t850.attrs["standard_name"] = "unknown"
    assert "standard_name" not in model.forecast(weather.isel(time=0), "0h").t850.attrs
