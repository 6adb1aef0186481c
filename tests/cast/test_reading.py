import zipfile

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout, same_units, times_of
from sdecast.data.series import Series, Split, spread_evenly
from sdecast.times import HOUR, parse_leads, parse_time


def signed_longitudes(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


RELAYOUTS = {
    "long names": lambda data: data.rename(lat="latitude", lon="longitude", time="valid_time"),
    "longitude first": lambda data: data.transpose("lon", "time", "lat"),
    "falling latitude": lambda data: data.isel(lat=slice(None, None, -1)),
    "signed longitude": signed_longitudes,
    "rounded coordinates": lambda data: data.assign_coords(lat=data.lat.astype("f4") + 1e-3, lon=data.lon - 1e-3),
    "scalar number and expver": lambda data: data.assign_coords(number=0, expver="0001"),
    "a level of length one": lambda data: data.expand_dims(pressure_level=[500.0]),
    "another spelling of the unit": lambda data: data.assign(z500=data.z500.assign_attrs(units="m2/s2")),
}


def stacked(data):
    return np.stack([data.z500, data.t850], 1)


@pytest.mark.parametrize("relayout", RELAYOUTS.values(), ids=RELAYOUTS)
def test_any_layout_reads_as_the_same_tensor_and_is_given_back(weather, relayout):
    layout, other = Layout.of(weather), relayout(weather)
    values = layout.read(other)[0, 0]
    np.testing.assert_array_equal(values, stacked(weather))
    time = "valid_time" if "valid_time" in other.dims else "time"
    back = layout.label(values, [time], other)
    for name in other.data_vars:
        assert back[name].dims == other[name].transpose(time, ...).dims
        assert back[name].units == other[name].units
        np.testing.assert_array_equal(back[name], other[name].transpose(time, ...))


def test_levels_are_matched_by_value_in_hectopascal_or_pascal(weather):
    t = xr.concat([weather.t850 - 20, weather.t850], "level").assign_coords(level=[500, 850])
    layout = Layout.of(t.to_dataset(name="t"))
    other = xr.concat([weather.t850, weather.t850 + 9, weather.t850 - 20], "plev").to_dataset(name="t")
    other["plev"] = ("plev", [85_000, 100_000, 50_000], {"units": "Pa"})
    values = layout.read(other)[0, 0]
    assert layout.channels == ["t[500]", "t[850]"]
    np.testing.assert_array_equal(values, t.transpose("time", ...))
    np.testing.assert_array_equal(layout.label(values, ["time"], other).t.sel(plev=85_000), weather.t850)
    with pytest.raises(ValueError, match=r"levels \[850.0\], but \[500.0\]"):
        Layout.of(t.sel(level=500).to_dataset(name="t")).read(other.sel(plev=85_000))


MISFITS = {
    "'t850' is missing": lambda data: data.drop_vars("t850"),
    "'t850' is in 'degC'": lambda data: data.assign(t850=data.t850.assign_attrs(units="degC")),
    "'z500' is in 'gpm'": lambda data: data.assign(z500=data.z500.assign_attrs(units="gpm")),
    "another grid: 'lon'": lambda data: data.assign_coords(lon=data.lon + 15),
    "another grid: 'lat' has 5": lambda data: data.isel(lat=slice(1, None)),
    "latitude and longitude are needed": lambda data: data.rename(lat="y", lon="x"),
    "position 0 twice": lambda data: data.assign_coords(lon=np.linspace(0, 360, 12)),
    "no coordinate values": lambda data: data.drop_vars("lat"),
    "Duplicate times: 2021-01-01T06:00": lambda data: data.isel(time=[0, 1, 1]),
    "not dates": lambda data: data.assign_coords(time=np.arange(40)),
    "valid_time differs": lambda data: data.assign_coords(valid_time=data.time + HOUR),
    "dimension 'expver'": lambda data: data.expand_dims(expver=[1, 5]),
    "empty": lambda data: data.isel(time=[]),
    "'z500' has missing .* at 2021-01-01T18:00": lambda data: data.where((data.time != data.time[3]) | (data.lon > 0)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_data_that_do_not_fit_are_refused_by_cause(weather, message):
    with pytest.raises(ValueError, match=message):
        Layout.of(weather).read(MISFITS[message](weather))


def test_units_differ_by_power_and_by_scale():
    assert same_units("m s**-1", "m/s") and same_units("K", "kelvin") and same_units("", "K")
    assert not any(same_units(*pair) for pair in [("m s-1", "m s-2"), ("Pa", "hPa"), ("1e-5 s-1", "s-1"), ("1", "%")])


def test_only_a_full_circle_wraps_and_a_region_across_zero_stays_in_one_piece(weather):
    assert Grid.of(weather).periodic == Grid.of(signed_longitudes(weather)).periodic == (False, True)
    assert Grid.of(weather.isel(lon=slice(11))).periodic == (False, False)
    region = weather.sel(lon=[0, 30, 300, 330])
    layout = Layout.of(region)
    assert layout.grid.periodic == (False, False)
    np.testing.assert_array_equal(layout.read(region)[0, 0], stacked(region.sel(lon=[300, 330, 0, 30])))


def test_a_plane_wraps_only_if_it_is_sqg_or_declared_periodic(weather):
    plane = weather.rename(lat="y", lon="x")
    assert Grid.of(plane).periodic == (False, False)
    assert Grid.of(plane, periodic=True).periodic == (True, True)
    assert Grid.of(sdecast.simulate_sqg(1, 0, spinup_days=0, size=8)).periodic == (True, True)


def test_weights_are_cell_areas(weather):
    cosine = np.cos(np.deg2rad(weather.lat.values))
    np.testing.assert_allclose(Grid.of(weather).weights()[:, 0], cosine / cosine.mean())
    cap = (1 - np.sin(np.pi / 4)) / 2
    poles = Grid((-90, 0, 90), (0, 180), True, (False, True))
    np.testing.assert_allclose(poles.weights()[:, 0] / 3, [cap, 1 - 2 * cap, cap])


def test_no_pair_spans_a_gap_whatever_the_order_of_the_file(weather):
    data = weather.isel(time=[9, 0, 1, 2, 4, 5, 8])
    series = Series.read(data, Layout.of(data), times_of(data))
    assert series.interval() == 6 * HOUR
    assert series.pairs(6 * HOUR, "training")[:, 1].tolist() == [0, 1, 3, 5]
    np.testing.assert_array_equal(series.values[0], stacked(data.sortby("time")))


def test_default_split_holds_out_the_last_tenths(weather):
    times = weather.time.values
    assert Split.of(times) == Split(times[32], times[36])
    assert Split.of(times, test_from=times[20]) == Split(times[18], times[20])
    assert Split.of(times, valid_from=times[30]) == Split(times[30], times[36])


def test_a_spread_of_times_meets_every_hour_of_the_day():
    chosen = spread_evenly(400, 100)
    assert len(set(chosen)) == 100 and np.diff(chosen).max() <= 8
    assert np.bincount(chosen % 4).min() >= 20


def test_files_split_by_time_and_variable_are_joined_on_their_timestamps(weather, tmp_path):
    weather[["z500"]].isel(time=slice(20, None)).to_netcdf(tmp_path / "a.nc")
    foreign = RELAYOUTS["long names"](signed_longitudes(weather).isel(lat=slice(None, None, -1)))
    foreign[["z500"]].isel(valid_time=slice(20)).transpose().assign_coords(expver="0001").to_netcdf(tmp_path / "b.nc")
    foreign[["t850"]].isel(valid_time=slice(3, None)).to_zarr(tmp_path / "c.zarr", zarr_format=2)
    joined = sdecast.open_data([tmp_path / "*.nc", tmp_path / "c.zarr"])
    xr.testing.assert_equal(joined, weather.isel(time=slice(3, None)))
    assert joined.z500.units == "m**2 s**-2"
    assert sdecast.open_data(tmp_path / "*", ["z500"]).sizes["time"] == 40


def test_files_of_one_level_each_keep_their_levels(weather, tmp_path):
    weather[["z500"]].expand_dims(level=[500]).to_netcdf(tmp_path / "a.nc")
    weather[["t850"]].assign_coords(level=850).to_netcdf(tmp_path / "b.nc")
    joined = sdecast.open_data(tmp_path / "*.nc")
    np.testing.assert_array_equal(Layout.of(joined).read(joined)[0, 0], stacked(weather))
    assert [variable.levels for variable in Layout.of(joined).variables] == [(500,), (850,)]


def test_differently_packed_files_are_decoded_one_by_one(weather, tmp_path):
    for index, offset in enumerate((250, 280)):
        packing = {"dtype": "int16", "scale_factor": 0.002 * (index + 1), "add_offset": offset, "_FillValue": -32767}
        weather.t850[20 * index : 20 * index + 20].to_netcdf(tmp_path / f"{index}.nc", encoding={"t850": packing})
    np.testing.assert_allclose(sdecast.open_data(tmp_path / "*.nc").t850, weather.t850, atol=0.0021)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda data: data.isel(time=slice(19, None)), "a.nc, .*b.nc: Duplicate times: 2021-01-05T18:00"),
        (lambda data: MISFITS["'t850' is in 'degC'"](data.isel(time=[30])), "'K' in one file and in 'degC'"),
        (lambda data: data.isel(time=[30], lon=slice(6)), "b.nc: The data are on another grid"),
        (lambda data: data.isel(time=[30]).assign_coords(level=700), "other levels"),
        (lambda data: data.isel(time=[30]).rename(z500="u", t850="v"), "no time in common"),
    ],
)
def test_files_that_disagree_are_refused(weather, tmp_path, second, message):
    weather.isel(time=slice(20)).to_netcdf(tmp_path / "a.nc")
    second(weather).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(ValueError, match=message):
        sdecast.open_data(tmp_path / "*.nc")


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("lost_bytes", [40, 9000])
def test_a_truncated_file_is_named(weather, tmp_path, kind, lost_bytes):
    file = tmp_path / "cut.nc"
    xr.Dataset(coords=weather.coords).assign(weather.data_vars).to_netcdf(file, format=kind)
    xr.testing.assert_equal(sdecast.open_data(file).load(), weather)
    (short := tmp_path / "short.nc").write_bytes(file.read_bytes()[:-lost_bytes])
    with pytest.raises(ValueError, match=r"short\.nc.*cut short"):
        sdecast.open_data(short)


def test_what_is_not_a_dataset_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "download.nc", "w") as archive:
        archive.writestr("data.nc", "")
    with pytest.raises(ValueError, match=r"download\.nc is a ZIP"):
        sdecast.open_data(tmp_path / "download.nc")
    with pytest.raises(ValueError, match="not a Zarr store"):
        sdecast.open_data(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        sdecast.open_data(tmp_path / "absent.nc")


@pytest.mark.parametrize(
    ("file", "name", "wraps"),
    [
        ("gfs/gfs_z500_t850_6h_5.625deg.nc", "z500", True),
        ("era5/era5_vo850_2025-2026_djf_2.5x2.5.zarr", "vo", True),
        ("layouts/era5_tl31_19590102T00.nc", "temperature", True),
        ("layouts/test4.nc", "z", True),
        ("layouts/test_data_20180101.nc", "u10", False),
    ],
)
def test_real_layouts_read_as_xarray_sorts_them(real_data, file, name, wraps):
    data = sdecast.open_data(real_data / file, [name])
    layout = Layout.of(data)
    y, x = ("lat", "lon") if "lat" in data.dims else ("latitude", "longitude")
    expected = xr.open_dataset(real_data / file)[name].load().sortby([y, x]).transpose(..., y, x)
    np.testing.assert_array_equal(layout.read(data).ravel(), expected.values.astype("f4").ravel())
    assert layout.grid.periodic == (False, wraps)


@pytest.mark.parametrize(
    ("files", "message"),
    [("2m_temperature_198*.nc", "Duplicate times"), ("tasmax*.nc", "360_day calendar"), ("*.grib", "is GRIB")],
)
def test_real_files_that_cannot_be_used_say_why(real_data, files, message):
    with pytest.raises(ValueError, match=message):
        sdecast.open_data(real_data / "layouts" / files)


def test_leads_and_times_are_read_as_people_type_them():
    minutes = parse_leads("5d, 15min,1h30min,1.5h,6H") / np.timedelta64(1, "m")
    assert minutes.tolist() == [15, 90, 360, 7200]
    assert parse_time("2021-05-01T02:00+02:00", "time") == np.datetime64("2021-05-01")
    for lead in "6", 6, "-6h", "1m", "", "99999d", np.timedelta64(6), np.timedelta64("NaT", "h"):
        with pytest.raises(ValueError, match="A lead time is"):
            parse_leads([lead])
    for time in "01/05/2021", "", "2021-13-01", 2021:
        with pytest.raises(ValueError, match="must be a date"):
            parse_time(time, "time")
