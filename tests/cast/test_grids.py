"""Rotated, projected and curvilinear grids, masks, regridding between any of them, and points."""

import json
from dataclasses import asdict

import numpy as np
import pyproj
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.data.conventions import as_data
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout
from sdecast.data.points import Points
from sdecast.data.regrid import Regridder, regridded, regular_grid
from sdecast.data.series import Series, statistics
from sdecast.data.static import static_of

from .samples import HOUR, LAMBERT, ROTATED, curvilinear, projected, smooth, tensor

KINDS = {
    "rotated": lambda: projected(ROTATED),
    "lambert": lambda: projected(LAMBERT),
    "lambert with positions": lambda: projected(LAMBERT, with_latlon=True),
    "curvilinear": curvilinear,
}


def regular(south, north, west, east, step):
    lat, lon = np.arange(south, north + step / 2, step), np.arange(west, east + step / 2, step)
    values = smooth(lat[:, None], lon).astype("f4")
    coords = {"time": [np.datetime64("2021-01-01", "ns")], "lat": lat, "lon": lon}
    return xr.Dataset({"t2m": (("time", "lat", "lon"), values[None], {"units": "K"})}, coords)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(list(KINDS)), st.permutations(range(7)), st.permutations(range(9)), st.booleans())
def test_rows_and_columns_in_any_order_read_alike_and_are_given_back(kind, rows, columns, transposed):
    data = KINDS[kind]()
    layout, (_, y, x) = Layout.of(data), data.t2m.dims
    other = data.isel({y: rows, x: columns})
    other = other.transpose("time", x, y) if transposed else other
    values = layout.read(other)[0, 0]
    np.testing.assert_array_equal(values[:, 0], data.t2m)
    back = layout.label(values, ["time"], other)
    xr.testing.assert_equal(back.t2m.drop_vars("crs", errors="ignore"), other.t2m.drop_vars("time"))
    assert kind == "curvilinear" or back[back.t2m.grid_mapping].attrs == data.crs.attrs


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_or_transposed_file_has_the_same_layout_and_it_survives_json_and_a_store(kind, tmp_path):
    data = KINDS[kind]()
    layout, (_, y, x) = Layout.of(data), data.t2m.dims
    other = data.isel({y: slice(None, None, -1), x: slice(None, None, -1)}).transpose("time", x, y)
    assert Layout.of(other) == layout == Layout.from_json(json.loads(json.dumps(asdict(layout))))
    store = sdecast.prepare_data(other, tmp_path / "a.zarr")
    assert Layout.of(store) == layout and ("crs" in store.coords) == (kind != "curvilinear")
    np.testing.assert_array_equal(tensor(store), tensor(data))


def test_a_mapping_places_cells_where_its_own_positions_do_in_any_unit():
    data = projected()
    in_km = data.assign_coords({dim: (data[dim] / 1000).assign_attrs(data[dim].attrs, units="km") for dim in "yx"})
    np.testing.assert_array_equal(tensor(in_km, like=curvilinear()), tensor(data))


def test_another_place_with_the_same_indices_is_refused():
    here = curvilinear()
    with pytest.raises(ValueError, match="another grid: they have 7x9 cells around latitude -25"):
        tensor(here.assign_coords(lat=here.lat - 80, lon=here.lon + 135), like=here)
    with pytest.raises(ValueError, match="2-D latitude and longitude are needed"):
        tensor(here.drop_vars(["lat", "lon"]), like=here)
    with pytest.raises(ValueError, match="not in the order"):
        Grid.of(curvilinear(shape=(12, 9)).isel(y=np.random.default_rng(0).permutation(12)))


def test_unstructured_data_are_refused(weather):
    with pytest.raises(ValueError, match="Regrid unstructured"):
        Layout.of(weather.stack(cell=["lat", "lon"]).reset_index("cell"))


def test_a_globe_under_y_and_x_keeps_its_areas_and_its_order(weather):
    lat, lon = xr.broadcast(weather.lat, weather.lon)
    bare = weather.rename(lat="y", lon="x").drop_vars(["y", "x"])
    data = bare.assign_coords(latitude=(("y", "x"), lat.values), longitude=(("y", "x"), lon.values))
    assert Grid.of(data) == Grid.of(weather)
    np.testing.assert_array_equal(tensor(data.isel(y=slice(None, None, -1)), like=data), tensor(weather))
    # A model that took such data for a plane goes on matching them by y and x.
    np.testing.assert_array_equal(tensor(data, like=bare), tensor(weather))


def test_files_on_a_curvilinear_grid_are_joined_by_position(tmp_path):
    data = curvilinear()
    data.isel(time=slice(5)).to_netcdf(tmp_path / "a.nc")
    data.isel(time=slice(5, None), y=slice(None, None, -1)).transpose().to_netcdf(tmp_path / "b.nc")
    xr.testing.assert_equal(sdecast.open_data(tmp_path), data)


def test_a_grid_that_is_repeated_at_every_time_is_read_as_wrf_writes_it(tmp_path):
    data, dims = curvilinear(), ("Time", "south_north", "west_east")
    angles = {
        name: (dims, np.broadcast_to(angle, data.t2m.shape).copy(), angle.attrs)
        for name, angle in {"XLAT": data.lat, "XLONG": data.lon}.items()
    }
    wrf = xr.Dataset({"T2": (dims, data.t2m.values)}, angles | {"XTIME": ("Time", data.time.values)})
    wrf.isel(Time=slice(5)).to_netcdf(tmp_path / "a.nc")
    wrf.isel(Time=slice(5, None)).to_netcdf(tmp_path / "b.nc")
    for found in wrf, sdecast.open_data(tmp_path):
        np.testing.assert_array_equal(tensor(found), tensor(data))
        assert Grid.of(found) == Grid.of(data)
    wrf.XLAT[-1] += 1
    with pytest.raises(ValueError, match="'XLAT' changes in time"):
        tensor(wrf)


def test_areas_are_those_of_the_projection_or_those_stated():
    data = projected(shape=(20, 20), with_latlon=True)
    scale = pyproj.Proj(pyproj.CRS.from_cf(LAMBERT)).get_factors(data.lon.values, data.lat.values).areal_scale
    np.testing.assert_allclose(Grid.of(data).frame().cell_area, 100e3**2 / scale, rtol=5e-3)
    stated = (("y", "x"), np.arange(1.0, 401).reshape(20, 20), {"units": "km2", "standard_name": "cell_area"})
    np.testing.assert_allclose(Grid.of(data.assign(area=stated)).weights(), stated[1] / 200.5)


def test_real_rotated_and_tripolar_files_lie_where_they_should(real_data):
    europe = Grid.of(sdecast.open_data(real_data / "layouts/tas_rotated_grid_EUR11.nc"))
    # The corners of CORDEX's EUR-11 domain
    np.testing.assert_allclose(
        np.array(europe.latlon())[:, [0, -1], [0, -1]], [[21.99, 66.69], [-10.06, 64.96]], atol=0.01
    )
    ice = sdecast.open_data(real_data / "ocean/sic_SImon_CanESM5_2020.nc")
    layout = Layout.of(ice)
    assert layout.grid.periodic == (False, True) and layout.ranges_in(ice).tolist() == [[0, 100]]
    mean = np.nanmean(layout.read(ice)[0, 0, 0] * layout.weights()) * layout.valid.mean()
    assert mean == pytest.approx(ice.siconc[0].weighted(ice.areacello.fillna(0)).mean().item(), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_finer_data_are_averaged_and_coarser_ones_only_interpolated_on_request(kind):
    coarse = KINDS[kind]().isel(time=[0])
    layout = Layout.of(coarse)
    np.testing.assert_allclose(
        tensor(regridded(regular(40, 66, -14, 34, 0.2), layout), like=coarse), tensor(coarse), atol=0.03
    )
    rough = regular(40, 66, -14, 34, 2)
    with pytest.raises(ValueError, match="another grid"):
        regridded(rough, layout)
    np.testing.assert_allclose(tensor(regridded(rough, layout, coarser=True), like=coarse), tensor(coarse), atol=0.02)
    with pytest.raises(ValueError, match="do not cover"):
        regridded(regular(53, 66, -14, 34, 0.2), layout)


@pytest.mark.parametrize("make", [curvilinear, lambda: regular(40, 50, 0, 12, 1)])
def test_a_larger_domain_of_the_same_cells_is_cut_exactly(make):
    whole = make()
    part = whole.isel(dict.fromkeys(whole.t2m.dims[1:], slice(1, 5)))
    np.testing.assert_array_equal(tensor(regridded(whole, Layout.of(part)), like=part), tensor(part))


def test_a_projected_source_is_regridded_to_degrees_and_masked_beyond_its_edge(tmp_path):
    store = sdecast.prepare_data(projected(shape=(60, 60), step=20e3, count=2), tmp_path / "a.zarr", resolution=1)
    error = store.t2m[0] - smooth(store.lat, store.lon)
    assert 0.5 < Layout.of(store).valid.mean() < 1 and abs(error).max() < 0.02


def test_points_interpolate_on_any_grid_and_refuse_what_lies_outside():
    places = np.array([[54.2, -1.3], [55.0, 357.5]])
    for data in curvilinear(), regular(50, 60, -8, 4, 1):
        grid = Grid.of(data)
        np.testing.assert_allclose(Points(grid, places)(tensor(data)[0])[0], smooth(*places.T), atol=0.01)
        with pytest.raises(ValueError, match="outside the grid"):
            Points(grid, [(-54, 0)])


def test_a_point_across_the_seam_or_at_a_coast_takes_the_cells_with_values(weather):
    layout, state = Layout.of(weather), tensor(weather)[0]
    np.testing.assert_allclose(Points(layout.grid, [(15, -15)])(state)[:, 0], state[:, 3, [0, -1]].mean(1), rtol=1e-6)
    valid = layout.valid.copy()
    valid[:, 3, 0] = False
    assert Points(layout.grid, [(15, -15)], valid)(np.where(valid, state, np.nan))[0] == state[0, 3, -1]
    with pytest.raises(ValueError, match="under the data's mask"):
        Points(layout.grid, [(15, 0)], valid)


@pytest.fixture
def ocean(weather):
    return weather.assign(t850=weather.t850.where((weather.lat < 30) | (weather.lon > 100)))


@pytest.mark.parametrize("mark", [np.nan, -999.0, 1e20])
def test_cells_that_are_always_missing_are_masked_and_stay_so(ocean, tmp_path, mark):
    data = ocean.fillna(mark)
    layout = Layout.of(data)
    np.testing.assert_array_equal(layout.valid, ocean.isel(time=0).notnull().to_dataarray())
    xr.testing.assert_equal(sdecast.prepare_data(data, tmp_path / "a.zarr"), ocean)
    back = layout.label(np.nan_to_num(tensor(data)), ["time"], data)
    xr.testing.assert_equal(back, ocean.drop_vars("time"))


def test_masked_cells_take_no_part_in_statistics(ocean):
    layout = Layout.of(ocean)
    series = Series.open(ocean, layout, ocean.time.values)
    _, _, change = statistics(series, series.windows(6 * HOUR, 1, "training"), layout)
    squares = (ocean.t850.astype(float).diff("time") ** 2).weighted(np.cos(np.deg2rad(ocean.lat))).mean()
    assert change[1] == pytest.approx(squares.item() ** 0.5, rel=1e-6)


@pytest.mark.parametrize("times", [[0], [0, 1, 2], [5], slice(5, None)])
def test_a_hole_that_comes_or_goes_is_no_mask(ocean, tmp_path, times):
    ocean.t850[times, 0, 0] = np.nan
    first = str(ocean.time.values[times][0])[:16]
    with pytest.raises(ValueError, match=f"'t850' has missing values at {first}"):
        sdecast.prepare_data(ocean, tmp_path / "a.zarr")


def test_regridding_averages_the_cells_with_values_alone():
    fine = regular(0.5, 3.5, 0.5, 3.5, 1)
    values = np.arange(16.0).reshape(4, 4)
    values[:2, :2], values[2, 2] = np.nan, np.nan
    new = Regridder(Grid.of(fine), Grid.of(regular(1, 3, 1, 3, 2)))(values)
    np.testing.assert_allclose(new, [[np.nan, 4.5], [10.5, 40 / 3]], rtol=1e-3)
    assert regular_grid(1, Grid.of(fine)).shape == (4, 3)


def test_a_hole_in_finer_data_is_not_averaged_away():
    coarse, fine = regular(41, 45, 1, 5, 2), regular(39.5, 46.5, -0.5, 6.5, 0.5)
    fine.t2m[0, 5, 5] = np.nan
    with pytest.raises(ValueError, match="'t2m' has missing values"):
        tensor(regridded(fine, Layout.of(coarse)), like=coarse)


def test_a_static_field_may_be_missing_under_the_mask_alone(ocean):
    data = as_data(ocean[["t850"]].assign(depth_below=ocean.t850.isel(time=0, drop=True)))
    layout = Layout.of(data)
    assert np.isfinite(static_of(data, layout.grid, used=layout.valid.any(0))[1]).all()
    with pytest.raises(ValueError, match="'depth_below' has missing"):
        static_of(data, layout.grid)
