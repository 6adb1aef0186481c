import shutil
import sys
import zipfile

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.config.times import HOUR, STANDARD, parse_duration
from sdecast.data.axes import leads_in
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout
from sdecast.data.names import identify
from sdecast.data.opening import open_parts
from sdecast.data.static import read_static, static_of
from sdecast.data.units import conversion, same_units
from tests.cast import trees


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
    "'t850' is in 'm', but 'K'": lambda data: data.assign(t850=data.t850.assign_attrs(units="m")),
    "'z500' is in 'K'": lambda data: data.assign(z500=data.z500.assign_attrs(units="K")),
    "'z' states no level": lambda data: data.rename(z500="z"),
    r"'z' has the levels \[700.0\], but \[500.0\]": lambda data: data.rename(z500="z").assign_coords(level=700),
    "'z500' is missing": lambda data: data.rename(z500="z").assign_coords(height=500),
    "another grid: 'lon'": lambda data: data.assign_coords(lon=data.lon + 15),
    "another grid: 'lat' has 5": lambda data: data.isel(lat=slice(1, None)),
    "latitude and longitude are needed": lambda data: data.rename(lat="y", lon="x"),
    "position 0 twice": lambda data: data.assign_coords(lon=np.linspace(0, 360, 12)),
    "no coordinate values": lambda data: data.drop_vars("lat"),
    "Duplicate times: 2021-01-01T06:00": lambda data: data.isel(time=[0, 1, 1]),
    "not dates": lambda data: data.assign_coords(time=np.arange(40)),
    "dimension 'scenario'": lambda data: data.expand_dims(scenario=[1, 5]),
    "'t850' is still packed": lambda data: data.assign(t850=data.t850.assign_attrs(scale_factor=0.01)),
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
        (lambda data: MISFITS["'z500' is in 'K'"](data.isel(time=[30])), "b.nc: 'z500' is in 'K'"),
        (lambda data: data.isel(time=[30], lon=slice(6)), "b.nc: The data are on another grid"),
        (lambda data: data.isel(time=[30]).assign_coords(level=700), "lies at 700 hPa, but its name says 500"),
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
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="not a Zarr store"):
        sdecast.open_data(tmp_path / "empty")
    with pytest.raises(FileNotFoundError, match="absent"):
        sdecast.open_data(tmp_path / "absent.nc")


@pytest.mark.parametrize(
    ("file", "name", "wraps"),
    [
        ("gfs/gfs_z500_t850_6h_5.625deg.nc", "z500", True),
        ("era5/era5_vo850_2025-2026_djf_2.5x2.5.zarr", "vo", True),
        ("layouts/era5_tl31_19590102T00.nc", "temperature", True),
        ("layouts/test4.nc", "z", True),
        ("layouts/2m_temperature_1980_5.625deg.nc", "t2m", True),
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


def test_real_files_whose_times_collide_say_so(real_data):
    with pytest.raises(ValueError, match="Duplicate times"):
        sdecast.open_data(real_data / "layouts/2m_temperature_198*.nc")


def test_durations_and_times_are_read_as_people_type_them():
    typed = ["5d", " 15min", "1h30min", "1.5h", "6H", "2w"]
    assert [parse_duration(text, "lead") / HOUR for text in typed] == [120, 0.25, 1.5, 1.5, 6, 336]
    assert STANDARD.parse("2021-05-01T02:00+02:00", "time") == np.datetime64("2021-05-01")
    for lead in "6", 6, "-6h", "1m", "", "99999d", np.timedelta64(6), np.timedelta64("NaT", "h"):
        with pytest.raises(ValueError, match="lead is"):
            parse_duration(lead, "lead")
    for time in "01/05/2021", "", "2021-13-01", 2021:
        with pytest.raises(ValueError, match="must be a date"):
            STANDARD.parse(time, "time")


def tensor(data, variables=None):
    return Layout.of(data, variables).read(data)[0, 0]


def in_other_terms(data):
    """Geopotential height and degrees Celsius, on levels in Pa."""
    z, t = (data.z500 / 9.80665).assign_attrs(units="gpm"), (data.t850 - 273.15).assign_attrs(units="deg C")
    stacks = {"gh": xr.concat([z - 4000, z], "plev"), "temperature": xr.concat([t, t - 20], "plev")}
    return xr.Dataset(stacks, {"plev": ("plev", [85_000, 50_000], {"units": "Pa"})}).transpose("time", "lon", ...)


def test_other_names_and_units_are_converted_and_given_back(weather):
    layout, other = Layout.of(weather), in_other_terms(weather)
    np.testing.assert_allclose(layout.read(other)[0, 0], stacked(weather), rtol=3e-7)
    assert layout.units_in(other) == ["gpm", "deg C"]
    back = layout.label(stacked(weather), ["time"], other)
    assert (back.gh.dims, back.gh.units, back.temperature.units) == (other.gh.dims, "gpm", "deg C")
    np.testing.assert_allclose(back.gh.sel(plev=50_000), other.gh.sel(plev=50_000), rtol=3e-7)
    np.testing.assert_allclose(back.temperature.sel(plev=85_000), other.temperature.sel(plev=85_000), atol=1e-4)
    assert back.gh.sel(plev=85_000).isnull().all()
    assert [variable.levels for variable in Layout.of(back.assign_coords(time=weather.time)).variables] == [
        (500,),
        (850,),
    ]


def test_a_stack_of_levels_is_found_in_fields_of_one_level_each(weather):
    stack = xr.concat([weather.t850 - 20, weather.t850], "level").assign_coords(level=[500, 850]).to_dataset(name="t")
    apart = xr.Dataset({"t850": weather.t850, "T500": weather.t850 - 20})
    np.testing.assert_array_equal(Layout.of(stack).read(apart)[0, 0], tensor(stack))
    with pytest.raises(ValueError, match="levels none"):
        Layout.of(stack).read(weather.rename(t850="t"))


def test_a_height_without_units_is_not_taken_for_geopotential(weather):
    height = (weather.z500 / 9.80665).drop_attrs().assign_coords(level=500).to_dataset(name="gh")
    np.testing.assert_allclose(Layout.of(weather, ["z500"]).read(height)[0, 0, :, 0], weather.z500, rtol=3e-7)


def test_short_names_tell_levels_from_heights_and_gases():
    assert identify("Z500") == identify("geopotential_500") == identify("gh500hPa") == ("z", 500)
    assert identify("u10") == identify("10m_u_component_of_wind") == ("u10", None)
    assert (identify("u10hPa"), identify("co2"), identify("t2m")) == (("u", 10), ("co2", None), ("t2m", None))


@pytest.mark.parametrize(
    ("value", "source", "expected", "target"),
    [(212, "degF", 100, "°C"), (1013, "mb", 101_300, "Pa"), (36, "km/h", 10, "m s**-1"), (5, "g/kg", 0.005, "kg kg-1")],
)
def test_units_convert_by_their_definitions(value, source, expected, target):
    scale, offset = conversion("x", source, target)
    assert value * scale + offset == pytest.approx(expected)


def test_only_geopotential_is_converted_from_height():
    with pytest.raises(ValueError, match="'tke' is in 'm'"):
        conversion("tke", "m", "m2 s-2")


def test_era5_is_filled_from_era5t_and_never_added(weather, tmp_path):
    index = xr.DataArray(np.arange(40), dims="time")
    mixed = xr.concat([weather.where(index >= 20) + (index < 30), weather.where(index < 30)], "expver")
    mixed = mixed.assign_coords(expver=[5, 1])
    np.testing.assert_array_equal(tensor(mixed), stacked(weather))
    weather.isel(time=slice(10)).to_netcdf(tmp_path / "a.nc")
    mixed.isel(time=slice(10, None)).to_netcdf(tmp_path / "b.nc")
    xr.testing.assert_equal(sdecast.open_data(tmp_path / "b.nc"), weather.isel(time=slice(10, None)))
    xr.testing.assert_equal(sdecast.open_data(tmp_path), weather)


def test_files_in_other_names_units_and_levels_are_joined(weather, tmp_path):
    weather.isel(time=slice(0, None, 2)).to_netcdf(tmp_path / "a.nc")
    in_other_terms(weather.isel(time=slice(3, None, 2))).to_netcdf(tmp_path / "b.nc")
    weather.isel(time=1).to_netcdf(tmp_path / "c.nc")
    for keep_names in False, True:
        joined = sdecast.open_data(tmp_path, "z500, t850", keep_names=keep_names)
        xr.testing.assert_allclose(joined, weather, rtol=3e-7)
    key = {"time": [7, 1, 7, 30], "lon": slice(None, None, -2), "lat": 2}
    xr.testing.assert_allclose(sdecast.open_data(tmp_path, ["z500"]).z500[key], weather.z500[key], rtol=3e-7)


def test_old_and_new_copernicus_levels_are_joined_by_value(weather, tmp_path):
    t = xr.concat([weather.t850 - 20, weather.t850], "level").assign_coords(level=[500, 850]).to_dataset(name="t")
    t.isel(time=slice(20)).to_netcdf(tmp_path / "a.nc")
    new = RELAYOUTS["long names"](t.isel(time=slice(20, None), level=[1, 0])).rename(level="pressure_level")
    new.assign_coords(number=0, expver=("valid_time", ["0001"] * 20)).to_netcdf(tmp_path / "b.nc")
    xr.testing.assert_equal(sdecast.open_data(tmp_path), t)


def test_a_weatherbench1_folder_gives_the_variables_asked_for_and_its_constants(tmp_path):
    root, expected = trees.weatherbench1(tmp_path, (2017, 2018), 12), trees.era5((2017, 2018), 12)
    shutil.copytree(root / "geopotential_500", root / "geopotential")  # The real one holds 500 hPa too.
    (root / "total_cloud_cover").mkdir()
    (root / "total_cloud_cover" / "unfinished.nc").touch()
    xr.testing.assert_equal(sdecast.open_data(root, trees.VARIABLES), expected)
    kept = sdecast.open_data(root, ["z500", "t850"], keep_names=True)
    assert list(kept) == ["z", "t", "orography", "lsm"]
    np.testing.assert_array_equal(tensor(kept, ["z500", "t850"]), stacked(expected))
    with pytest.raises(ValueError, match=r"'q700' is missing.*t2m"):
        sdecast.open_data(root / "2m_temperature", ["q700"])


@pytest.mark.parametrize("where", ["{}/era5.zarr", "file://{}/era5.zarr", "memory:/{}/era5.zarr"])
def test_a_weatherbench2_store_opens_by_path_or_url(tmp_path, where):
    store, expected = where.format(tmp_path), trees.era5((2018,), 8, 6)
    trees.weatherbench2(store.removeprefix("file://"), (2018,), 8)
    assert (found := list(sdecast.open_data(store))[:6]) == sorted(found)
    data = sdecast.open_data(store, trees.VARIABLES)
    np.testing.assert_array_equal(tensor(data), tensor(expected))
    names, values = static_of(data, Grid.of(expected))
    assert sorted(names) == ["geopotential_at_surface", "land_sea_mask"]
    np.testing.assert_array_equal(values[names.index("land_sea_mask")], expected.lsm)
    kept = sdecast.open_data(store, ["z500", "t2m"], keep_names=True)
    np.testing.assert_array_equal(tensor(kept, ["z500", "t2m"]), tensor(expected, ["z500", "t2m"]))
    assert kept.geopotential.dims == ("time", "level", "longitude", "latitude")


def test_a_lost_or_damaged_chunk_is_named_by_variable_and_time(tmp_path):
    store = trees.weatherbench2(tmp_path / "era5.zarr", (2018,), 104)
    (store / "geopotential" / "1.0.0.0").unlink()
    (store / "2m_temperature" / "0.0.0").write_bytes(b"not a chunk" * 9)
    with pytest.raises(ValueError, match=r"'z500' has missing .* at 2018-01-26T00:00"):
        tensor(sdecast.open_data(store, ["z500"]))
    with pytest.raises(ValueError, match="'t2m' cannot be read for 2018-01-01"):
        tensor(sdecast.open_data(store, ["t2m"]))


def test_a_missing_extra_names_the_command_that_installs_it(tmp_path, monkeypatch):
    def absent(protocol):
        raise ImportError(protocol)

    monkeypatch.setitem(sys.modules, "cfgrib", None)
    monkeypatch.setattr("fsspec.get_filesystem_class", absent)
    monkeypatch.setattr(xr, "open_dataset", None)
    (tmp_path / "download").write_bytes(b"GRIB")
    with pytest.raises(ValueError, match="pip install cfgrib"):
        sdecast.open_data(tmp_path / "download")
    with pytest.raises(ValueError, match="pip install gcsfs"):
        sdecast.open_data("gs://bucket/era5.zarr")


def test_thinning_keeps_the_hours_of_the_clock(tmp_path):
    trees.era5((2018,), 30).isel(time=slice(7, None)).to_netcdf(file := tmp_path / "hourly.nc")
    assert sdecast.open_data(file, every="6h").time.dt.hour.values.tolist() == [12, 18, 0]
    assert sdecast.open_data(file, every="2d").time.dt.hour.values.tolist() == [7]
    for every in "90min", "0h":
        with pytest.raises(ValueError, match="multiple of the data's step, 1h"):
            sdecast.open_data(file, every=every)


def test_leads_in_hours_are_decoded_and_durations_in_fields_are_not(tmp_path):
    leads = {"prediction_timedelta": ("prediction_timedelta", [0.25, 6], {"units": "hours"})}
    xr.Dataset({"sunshine": ("prediction_timedelta", [1, 2], {"units": "hours"})}, leads).to_netcdf(tmp_path / "f.nc")
    opened = open_parts(tmp_path / "f.nc")[0]
    assert (leads_in(opened.prediction_timedelta) / np.timedelta64(1, "m")).tolist() == [15, 360]
    assert opened.sunshine.values.tolist() == [1, 2]


def test_static_fields_are_aligned_and_those_that_say_nothing_are_left_out(tmp_path):
    root, expected = trees.weatherbench1(tmp_path, (2018,), 2), trees.era5((2018,), 2)
    grid, constants = Grid.of(expected), xr.open_dataset(next(root.glob("constants/*")))
    foreign = RELAYOUTS["long names"](signed_longitudes(constants).expand_dims(time=expected.time).transpose())
    for source in root / "constants", foreign.assign(flat=0 * foreign.lsm), expected:
        names, values = read_static(source, grid)
        assert names == ["orography", "lsm"] and values.dtype == "f4"
        np.testing.assert_array_equal(values, [expected.orography, expected.lsm])
    assert static_of(expected[["z500"]], grid)[1].shape == (0, 8, 16)
    for source, message in [
        (root / "2m_temperature", "No field is constant"),
        (constants.isel(lon=slice(8)), "another grid"),
        (constants.where(constants.lsm > 0), "'orography' has missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_static(source, grid)


def test_real_grib_reads_as_cfgrib_decodes_it_and_leaves_no_index(real_data, tmp_path):
    pytest.importorskip("cfgrib")
    file = shutil.copy(real_data / "layouts/era5-levels-members.grib", tmp_path / "members [1].grib")
    raw = xr.open_dataset(file, backend_kwargs={"indexpath": ""}).isel(time=[0, 1, 3]).sortby("latitude")
    data = sdecast.open_data(tmp_path, ["z500", "t850"]).isel(time=[0, 1, 3])
    expected = np.stack([raw.z.sel(isobaricInhPa=500), raw.t.sel(isobaricInhPa=850)], 2)
    np.testing.assert_array_equal(Layout.of(data).read(data)[0], expected)
    assert list(tmp_path.iterdir()) == [file]
    (tmp_path / "short.grib").write_bytes(file.read_bytes()[:50_000])
    with pytest.raises(ValueError, match=r"short\.grib.*cut short"):
        sdecast.open_data(tmp_path / "short.grib")


def test_one_grib_file_may_mix_surface_and_pressure_levels(tmp_path):
    eccodes = pytest.importorskip("eccodes")
    with (tmp_path / "mixed.grib").open("wb") as stream:
        for hour in 0, 6:
            for sample, keys in [("sfc", {"paramId": 167}), ("pl", {"paramId": 129, "level": 500})]:
                message = eccodes.codes_grib_new_from_samples(f"regular_ll_{sample}_grib1")
                eccodes.codes_set_key_vals(message, keys | {"dataTime": 100 * hour})
                eccodes.codes_set_values(
                    message, np.full(eccodes.codes_get_size(message, "values"), hour + len(keys), float)
                )
                eccodes.codes_write(message, stream)
                eccodes.codes_release(message)
    values = tensor(sdecast.open_data(tmp_path / "mixed.grib", ["t2m", "z500"]))
    assert values[..., 0, 0].tolist() == [[1, 2], [7, 8]]


def test_real_gaussian_state_gives_short_names_and_whole_polar_caps(real_data):
    file = real_data / "layouts/era5_tl31_19590102T00.nc"
    data = sdecast.open_data(file, ["z500"])
    np.testing.assert_array_equal(tensor(data)[0, 0], xr.open_dataset(file).geopotential.sel(level=500).T)
    np.testing.assert_allclose(Grid.of(data).weights()[:, 0] / 16, np.polynomial.legendre.leggauss(32)[1], rtol=0.07)
