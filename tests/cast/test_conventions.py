"""What a file says about its levels, times, units and holes is honoured or refused."""

import tempfile
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.commands import evaluate
from sdecast.config.times import STANDARD
from sdecast.data.axes import times_of
from sdecast.data.conventions import as_data
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout
from sdecast.data.static import read_static, static_of
from sdecast.data.units import conversion

from .conftest import make_weather
from .samples import HOUR, tensor, write_grib

PLAIN = make_weather(6)
NAMES = ["z500", "t850"]


def opened(data, folder, variables=None, **options):
    data.to_netcdf(file := folder / f"{len(list(folder.iterdir()))}.nc", **options)
    return sdecast.open_data(file, variables)


def with_scalar_level(data, name, value, **attrs):
    return data.z500.assign_coords({name: ((), value, attrs)}).to_dataset(name="z")


@st.composite
def respellings(draw):
    """PLAIN as another file that CF would call the same data."""

    def pick(*options):
        return draw(st.sampled_from(options))

    z_units, z_scale = pick(("m2 s-2", 1), ("J/kg", 1), ("m^2/s^2", 1), ("gpm", 9.80665), ("dam", 98.0665))
    t_units, t_offset = pick(("K", 0), ("kelvin", 0), ("degree_Celsius", 273.15), ("deg C", 273.15))
    z = (PLAIN.z500.astype("f8") / z_scale).assign_attrs(units=z_units, standard_name="geopotential")
    t = (PLAIN.t850.astype("f8") - t_offset).assign_attrs(units=t_units, standard_name="air_temperature")

    level, (units, scale) = pick("pressure", "p", "isobaric3", "height"), pick(("Pa", 100), ("mbar", 1), ("kPa", 0.1))
    attrs = {"units": units} | pick({}, {"standard_name": "air_pressure"}, {"positive": "down"}, {"axis": "Z"})
    z_name, t_name = pick(("z", "t"), ("geopotential", "air_temperature"), ("phi", "TEMP"))
    if pick("stacked", "scalars") == "stacked":
        stacks = {z_name: xr.concat([z - 9, z], level), t_name: xr.concat([t, t + 9], level)}
        data = xr.Dataset(stacks, {level: (level, [850 * scale, 500 * scale], attrs)})
    else:
        data = xr.Dataset({z_name: z, t_name: t}, {level: ((), 500 * scale, attrs), "other": ((), 850 * scale, attrs)})
        data[z_name].encoding["coordinates"], data[t_name].encoding["coordinates"] = level, "other"

    data = data.assign_coords(lon=data.lon - 360 * (data.lon >= pick(360, 180, 0)))
    for dim in "time", "lat", "lon":
        data = data.isel({dim: draw(st.permutations(range(data.sizes[dim])))})
    data.lat.attrs = pick({"units": "degrees_north"}, {"units": "degreeN"}, {"standard_name": "latitude"})
    data.lon.attrs = pick({"units": "degrees_east"}, {"units": "degree_E", "axis": "X"})
    placing = pick("axes", "auxiliary", "2-D")
    y, x = pick(("y", "x"), ("x", "y"), ("row", "column"), ("lon", "lat"))
    data = data.rename(lat="_y", lon="_x").rename(_y=y, _x=x)
    if placing != "axes":
        north, east = data[y].variable.to_base_variable(), data[x].variable.to_base_variable()
        if placing == "2-D":
            north, east = (each.set_dims({y: 6, x: 12}).copy() for each in (north, east))
        data = data.drop_vars([y, x]).assign_coords(nav_n=north, nav_e=east)
        if y in ("lat", "lon"):
            data = data.rename({y: "j", x: "i"})
        for field in data.data_vars.values():
            if "coordinates" in field.encoding:
                field.encoding["coordinates"] += " nav_n nav_e"

    time = pick("time", "t_axis", "date")
    data = data.rename(time=time)
    data[time].attrs = pick({}, {"standard_name": "time"}, {"axis": "T"})
    data[time].encoding = {
        "units": pick(
            "hours since 1900-01-01", "days since 1970-1-1 00:00:00", "seconds since 2021-01-01 03:00 +03:00"
        ),
        "dtype": pick("f8", "f4"),
        "calendar": pick("standard", "gregorian", "proleptic_gregorian"),
    }
    return data.transpose(*draw(st.permutations(list(data.dims))))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(respellings(), st.booleans())
def test_any_cf_respelling_gives_the_same_tensors(data, keep_names):
    with tempfile.TemporaryDirectory() as folder:
        data.to_netcdf(file := Path(folder) / "respelled.nc")
        found = sdecast.open_data(file, NAMES, keep_names=keep_names)
        times = times_of(found, STANDARD)
        np.testing.assert_array_equal(np.sort(times), PLAIN.time)
        np.testing.assert_allclose(tensor(found, like=PLAIN)[np.argsort(times)], tensor(PLAIN), rtol=3e-7)
        assert Grid.of(found) == Grid.of(PLAIN)


@pytest.mark.parametrize(
    ("name", "attrs"),
    [("pressure", {"units": "hPa"}), ("heightAboveGround", {"units": "m", "positive": "up"}), ("k", {"axis": "Z"})],
)
def test_scalar_levels_are_never_spliced_or_swapped(weather, tmp_path, name, attrs):
    low, high = (with_scalar_level(weather, name, value, **attrs) for value in (850, 500))
    low.isel(time=slice(20)).to_netcdf(tmp_path / "a.nc")
    high.isel(time=slice(20, None)).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(ValueError, match="other levels"):
        sdecast.open_data(tmp_path)
    with pytest.raises(ValueError, match=r"levels \[850.0\], but \[500.0\]"):
        tensor(low, like=high)
    with pytest.raises(ValueError, match="changes in time"):
        tensor(xr.concat([low.isel(time=[0]), high.isel(time=[1])], "time", coords="different", compat="equals"))


def test_a_real_scalar_pressure_is_found_by_its_unit(real_data):
    file = real_data / "layouts/gfs_z_written_by_iris.nc"
    np.testing.assert_allclose(sdecast.open_data(file, ["z500"]).z500[0], xr.open_dataset(file).z, rtol=1e-7)


@pytest.mark.parametrize(
    "attrs",
    [
        {"long_name": "model_level_number"},
        {"units": "m"},
        {"units": "K"},
        {"units": "hPa", "standard_name": "atmosphere_hybrid_sigma_pressure_coordinate"},
    ],
)
def test_a_level_that_is_no_pressure_is_not_taken_for_one(weather, tmp_path, attrs):
    data = weather.t850.expand_dims(level=[100, 137]).to_dataset(name="t")
    pressures = Layout.of(data)
    data.level.attrs = attrs
    with pytest.raises(ValueError, match="but the pressure level"):
        opened(data, tmp_path, ["t100"])
    with pytest.raises(ValueError, match="but the pressure level"):
        pressures.read(sdecast.prepare_data(data, tmp_path / "store.zarr"))


def test_a_field_at_a_height_is_found_by_its_short_name_but_not_its_maximum(weather):
    field = weather.t850.assign_attrs(standard_name="air_temperature").assign_coords(
        h=((), 2, {"positive": "up", "units": "m"})
    )
    np.testing.assert_array_equal(tensor(field.to_dataset(name="TEMP"), ["t2m"])[:, 0], field)
    with pytest.raises(ValueError, match="'t2m' is missing"):
        tensor(field.to_dataset(name="tasmax"), ["t2m"])


@pytest.mark.parametrize("mark", [9.96921e36, -9999, -999.9, 1e20, -32767, np.inf])
@pytest.mark.parametrize("cells", [np.s_[:], np.s_[2, 3]], ids=["record", "cell"])
def test_an_undeclared_fill_value_is_named_with_its_variable_and_time(weather, tmp_path, mark, cells):
    weather.t850[7][cells] = mark
    with pytest.raises(ValueError, match=r"'t850' has missing values at 2021-01-02T18:00"):
        sdecast.prepare_data(weather, tmp_path / "store.zarr")


@pytest.mark.parametrize("packing", [{}, {"dtype": "i2", "scale_factor": 0.01, "add_offset": 270.0}])
@pytest.mark.filterwarnings("ignore:saving variable")
def test_a_record_that_was_never_written_is_named_in_any_unit(weather, tmp_path, packing):
    encoding = {"t850": {"_FillValue": None} | packing}
    weather[["t850"]].isel(time=slice(7)).to_netcdf(file := tmp_path / "a.nc", encoding=encoding, unlimited_dims="time")
    with netCDF4.Dataset(file, "a") as raw:
        raw["time"][7] = 42
    (weather.t850[8:] - 273.15).assign_attrs(units="degC").to_netcdf(tmp_path / "0.nc")
    for source in file, tmp_path:
        with pytest.raises(ValueError, match=r"'t850' has missing values at 2021-01-02T18:00"):
            tensor(sdecast.open_data(source))


def test_a_round_number_among_its_like_is_a_value(weather):
    data = (weather.z500 - weather.z500.min() - 999).to_dataset()
    assert tensor(data).min() == -999


def test_values_outside_a_packed_valid_range_are_holes(weather, tmp_path):
    weather.t850.attrs["valid_range"] = np.array([-2000, 2000], "i2")
    packing = {"t850": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 270.0, "_FillValue": -32767}}
    data = opened(weather, tmp_path, encoding=packing)
    np.testing.assert_allclose(Layout.of(data).ranges_in(data), [[-np.inf, np.inf], [250, 290]])
    weather.t850[3, 0, 0] = 300
    with pytest.raises(ValueError, match=r"'t850' has missing values at 2021-01-01T18:00"):
        tensor(opened(weather, tmp_path, encoding=packing))


@pytest.mark.parametrize(
    ("name", "attrs", "expected"),
    [
        ("pr", {"units": "mm s-1"}, [0, np.inf]),
        ("x", {"standard_name": "sea_ice_area_fraction", "units": "%"}, [0, 100]),
        ("x", {"units": "(0 - 1)"}, [0, 1]),
        ("q", {"units": "g/kg"}, [0, np.inf]),
        ("x", {"long_name": "Precipitation anomaly"}, [-np.inf, np.inf]),
        ("t2m", {"units": "K"}, [-np.inf, np.inf]),
    ],
)
def test_a_range_follows_from_what_the_quantity_is(weather, name, attrs, expected):
    data = weather.t850.drop_attrs().assign_attrs(attrs).to_dataset(name=name)
    assert Layout.of(data).ranges_in(data).tolist() == [expected]


@pytest.mark.parametrize("units", ["days since 2020-12-20", "days since 1900-01-01", "seconds since 1970-01-01"])
def test_a_float32_time_axis_reads_as_the_clean_one(weather, tmp_path, units):
    hourly = weather.assign_coords(time=weather.time[0].values + HOUR * np.arange(40))
    hourly.to_netcdf(file := tmp_path / "a.nc", encoding={"time": {"units": units, "dtype": "f4"}})
    assert (xr.open_dataset(file).time.values != hourly.time.values).any()
    np.testing.assert_array_equal(sdecast.open_data(file).time, hourly.time)
    np.testing.assert_array_equal(times_of(xr.open_dataset(file).isel(time=1), STANDARD), hourly.time[1:2])


def test_days_that_were_rounded_to_four_decimals_are_whole_hours(weather, tmp_path):
    days = ("time", (np.arange(40) / 24).round(4), {"units": "days since 2021-01-01"})
    assert set(np.diff(opened(weather.assign_coords(time=days), tmp_path).time) / HOUR) == {1}


@pytest.mark.parametrize("says", ["valid_time", "step", "iris"])
def test_data_with_a_lead_lie_at_their_valid_time(weather, tmp_path, says):
    early = weather.assign_coords(time=weather.time - 12 * HOUR)
    reference = ("time", early.time.values, {"standard_name": "forecast_reference_time"})
    data = {
        "valid_time": early.assign_coords(valid_time=("time", weather.time.values)),
        "step": early.assign_coords(step=((), 12, {"units": "hour"})),
        "iris": weather.assign_coords(reftime=reference, forecast_period=((), 12, {"units": "hours"})),
    }[says]
    np.testing.assert_array_equal(times_of(data, STANDARD), weather.time)
    np.testing.assert_array_equal(opened(data, tmp_path).time, weather.time)


@pytest.mark.parametrize("start", [0, [0]])
def test_one_forecast_is_data_along_its_valid_times(weather, start):
    leads = ("step", 6 * np.arange(40), {"units": "hours"})
    forecast = weather.rename(time="step").assign_coords(step=leads).expand_dims(time=weather.time[:1])
    xr.testing.assert_equal(as_data(forecast.isel(time=start)), weather)


def copernicus(weather):
    height = weather.z500.isel(time=0, drop=True) - 52_000
    static = xr.Dataset({"z": height.assign_attrs(units="m**2 s**-2"), "lsm": (height > 2000).astype("f4")})
    return static.expand_dims(time=weather.time).assign(t2m=weather.t850), height


@pytest.mark.parametrize("apart", [False, True])
def test_orography_and_land_with_a_time_axis_are_static_fields(weather, tmp_path, apart):
    surface, height = copernicus(weather)
    weather.z500.expand_dims(pressure_level=[500]).to_dataset(name="z").to_netcdf(tmp_path / "aloft.nc")
    if apart:
        surface[["z", "lsm"]].isel(time=[0]).to_netcdf(tmp_path / "invariant.nc")
    (surface[["t2m"]] if apart else surface).to_netcdf(tmp_path / "surface.nc")
    data = sdecast.open_data(tmp_path)
    np.testing.assert_array_equal(tensor(data), tensor(weather))
    names, values = static_of(data, Grid.of(data))
    assert names == ["geopotential_at_surface", "lsm"]
    np.testing.assert_array_equal(values[0], height)


def test_geopotential_that_changes_is_not_orography(weather):
    np.testing.assert_array_equal(tensor(weather.rename(z500="z")), tensor(weather))


def test_a_cycle_whose_ends_agree_is_not_static(weather):
    cycle = weather[["t850"]].isel(time=[0, 1, 2, 3, 0]).assign_coords(time=weather.time[:5])
    with pytest.raises(ValueError, match="No field is constant"):
        read_static(cycle, Grid.of(weather))


def test_a_store_that_is_filled_only_in_part_gives_that_part(weather, tmp_path):
    filled = weather.time.dt.day.isin([3, 4, 5])
    attrs = {"valid_time_start": "2021-01-03", "valid_time_stop": "2021-01-05"}
    weather.where(filled).assign_attrs(attrs).to_zarr(tmp_path / "arco.zarr", zarr_format=2)
    xr.testing.assert_equal(
        sdecast.prepare_data(tmp_path / "arco.zarr", tmp_path / "a.zarr"), weather.isel(time=filled)
    )


@pytest.mark.parametrize(
    ("source", "target", "kind", "scale"),
    [
        ("mm/day", "mm d-1", "", 1),
        ("mm hr-1", "m/s", "", 1 / 3.6e6),
        ("kg m-2 s-1", "mm/day", "water", 86_400),
        ("ft", "m2 s-2", "geopotential", 0.3048 * 9.80665),
        ("psu", "psu", "", 1),
    ],
)
def test_udunits_spellings_are_read(source, target, kind, scale):
    assert conversion("x", source, target, kind) == pytest.approx((scale, 0))


@pytest.mark.parametrize("pair", [("s", "Hz"), ("ppmv", "kg kg-1"), ("kg m-2", "mm"), ("psu", "K"), ("m s-1", "s m-1")])
def test_units_that_only_look_convertible_are_refused(pair):
    with pytest.raises(ValueError, match="no conversion is known"):
        conversion("x", *pair)


def test_a_dimension_of_no_known_kind_leaves_its_variable_out_by_default(weather):
    with pytest.warns(UserWarning, match="'parts' is left out"):
        assert Layout.of(weather.assign(parts=weather.t850.expand_dims(ts=3))).names == NAMES


class TestGrib:
    @pytest.fixture(autouse=True)
    def needs_eccodes(self):
        pytest.importorskip("cfgrib")

    def test_steps_are_data_at_their_valid_times_and_the_shortest_lead_counts(self, tmp_path):
        cases = [(hour, step) for hour in (0, 12) for step in (0, 6, 12)][1:]
        messages = [
            ({"shortName": "2t", "dataTime": 100 * hour, "step": step}, 100 * hour + step) for hour, step in cases
        ]
        data = sdecast.open_data(write_grib(tmp_path / "a.grib", messages))
        assert ((data.time.values - np.datetime64("2021-01-02")) / HOUR).tolist() == [6, 12, 18, 24]
        assert tensor(data)[:, 0, 0, 0].tolist() == [6, 1200, 1206, 1212]

    @pytest.mark.parametrize("files", [1, 2])
    def test_sums_over_equal_periods_are_read_and_running_sums_are_refused(self, tmp_path, files):
        def rain(*periods):
            keys = {"productDefinitionTemplateNumber": 8, "paramId": 228228}
            messages = [(keys | {"stepRange": period}, index) for index, period in enumerate(periods)]
            parts = [messages] if files == 1 else [messages[:1], messages[1:]]
            return [write_grib(tmp_path / f"{periods[1]}-{index}.grib", part) for index, part in enumerate(parts)]

        assert tensor(sdecast.open_data(rain("0-6", "6-12")))[:, 0, 0, 0].tolist() == [0, 1]
        with pytest.raises(ValueError, match="'tp' is accumulated over 6 h at some times and 12 h at others"):
            tensor(sdecast.open_data(rain("0-6", "0-12")))

    def test_geopotential_comes_before_its_height_on_other_levels(self, tmp_path):
        fields = [("z", 500, 50_000), ("z", 850, 14_000), ("gh", 500, 5000), ("gh", 300, 9000), ("gh", 200, 12_000)]
        messages = [
            ({"shortName": name, "level": level, "dataTime": 100 * hour}, value)
            for hour in (0, 6)
            for name, level, value in fields
        ]
        file = write_grib(tmp_path / "a.grib", messages)
        assert tensor(sdecast.open_data(file, ["z500", "z300"]))[1, :, 0, 0].tolist() == [50_000, 9000]
        store = sdecast.prepare_data(file, tmp_path / "a.zarr")
        assert sorted(Layout.of(store).channels) == ["gh[200]", "gh[300]", "gh[500]", "z[500]", "z[850]"]

    def test_a_control_run_is_a_member_like_the_others(self, weather, tmp_path):
        messages = []
        for step, number in np.ndindex(2, 3):
            keys = {"productDefinitionTemplateNumber": 1, "typeOfProcessedData": 4 if number else 3, "number": number}
            keys |= {"shortName": "t", "level": 850, "step": 6 + 6 * step}
            messages.append((keys, weather.t850.values[5 + step] + number))
        file = write_grib(tmp_path / "a.grib", messages)
        weather.to_netcdf(tmp_path / "truth.nc")
        evaluate.main([str(file), "--data", str(tmp_path / "truth.nc"), "--out", str(tmp_path)])
        scores = xr.load_dataset(tmp_path / "scores.nc")
        assert scores.members == 3 and sdecast.open_data(file).sizes["number"] == 3
        np.testing.assert_allclose(scores.bias.sel(forecast="model"), 1, rtol=1e-3)

    def test_a_real_lambert_forecast_opens_whole_at_its_valid_time(self, real_data):
        data = sdecast.open_data(real_data / "layouts/fh.0012_tl.press_gr.awp211.grb2")
        assert data.time.values == np.datetime64("2007-01-24T12") and {"t", "t2m", "t_tropopause"} <= set(data)
        layout = Layout.of(data, ["z500", "t2m"])
        # The cells are 81.271 km wide where the cone touches the globe, and narrower elsewhere.
        assert layout.grid.frame().cell_area.max() ** 0.5 == pytest.approx(81_271, rel=1e-3)
        water = Layout.of(data, ["pwat"])
        assert data.pwat.standard_name == "unknown"
        assert "standard_name" not in water.label(water.read(data)[0, 0], ["time"], data).pwat.attrs
