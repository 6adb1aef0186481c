import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.commands import prepare
from sdecast.data.grid import Grid
from sdecast.data.layout import Layout
from sdecast.data.reader import Reader
from sdecast.data.regrid import Regridder, regular_grid
from sdecast.data.static import static_of
from tests.cast import trees


def globe(rows, columns, poles=False, west=0):
    y = np.linspace(-90, 90, rows) if poles else (np.arange(rows) + 0.5) * 180 / rows - 90
    return Grid.of(xr.Dataset(coords={"lat": y, "lon": west + np.arange(columns) * 360 / columns}))


def run(*arguments):
    prepare.main(list(map(str, arguments)))


@pytest.fixture
def small_chunks(monkeypatch):
    """Seven times of `weather` to a chunk."""
    monkeypatch.setattr("sdecast.data.preparation.CHUNK", 7 * 4 * 72)


@contextmanager
def watching(interrupt_at=None):
    """Collect the time indices that are read, and interrupt at one."""
    read, states = [], Reader.states

    def watched(self, runs, times):
        if interrupt_at in times:
            raise KeyboardInterrupt
        read.extend(times)
        return states(self, runs, times)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "states", watched)
        yield read


GLOBES = st.builds(globe, st.integers(3, 30), st.integers(3, 40), st.booleans(), st.integers(-180, 20))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(GLOBES, GLOBES)
def test_regridding_keeps_the_global_mean_and_makes_no_new_extremes(source, target):
    old = np.random.default_rng(0).normal(size=source.shape)
    new = Regridder(source, target)(old)
    assert (new * target.weights()).mean() == pytest.approx((old * source.weights()).mean(), abs=1e-6)
    assert old.min() - 1e-6 <= new.min() and new.max() <= old.max() + 1e-6


def test_regridding_gives_the_exact_cell_means_of_a_smooth_field():
    source = globe(361, 720, poles=True, west=-180)
    target = regular_grid(5.625, source)
    assert target == globe(32, 64)
    (y, x), (lat, lon) = (map(np.deg2rad, (grid.y, grid.x)) for grid in (source, target))
    half = np.deg2rad(5.625 / 2)
    exact = np.outer(np.sin(lat) * np.cos(half), np.cos(lon - 1) * np.sin(half) / half)
    bound = 2 * np.deg2rad(0.5) ** 2 / 8 / (2 * half)  # from the old cells that an edge cuts, on each of two axes
    np.testing.assert_allclose(Regridder(source, target)(np.outer(np.sin(y), np.cos(x - 1))), exact, atol=bound)


def test_a_region_across_zero_keeps_the_whole_cells_inside_it(tmp_path):
    lat, lon = np.arange(58, 49.9, -0.25), np.arange(-10, 2.1, 0.25)
    data = xr.Dataset({"t2m": (("lat", "lon"), np.tile(lon, (len(lat), 1)))}, {"lat": lat, "lon": lon})
    data = data.assign_coords(time=np.datetime64("2019-03-01", "ns"))
    store = sdecast.prepare_data(data, tmp_path / "uk.zarr", resolution=2)
    assert (store.lat.values.tolist(), store.lon.values.tolist()) == ([51, 53, 55, 57], [-8, -6, -4, -2, 0])
    np.testing.assert_allclose(store.t2m[0], np.tile(store.lon, (4, 1)), atol=1e-6)
    assert Grid.of(store).periodic == (False, False)
    with pytest.raises(ValueError, match="latitude runs from 50 to 58, do not cover"):
        sdecast.prepare_data(data, tmp_path / "globe.zarr", like=trees.era5(count=1))


def test_the_command_selects_from_a_weatherbench1_tree_and_xarray_reads_the_store(tmp_path, capsys):
    root, out = trees.weatherbench1(tmp_path, (2016, 2017, 2018), 14), tmp_path / "era5.zarr"
    run(
        root,
        "--variables",
        "z500,t850",
        "u10",
        "--start",
        "2016-01-01T01",
        "--end",
        2017,
        "--every",
        "6h",
        "--out",
        out,
    )
    expected = trees.era5((2016, 2017), 3, 6).drop_vars(["t2m", "v10"]).isel(time=slice(1, None))
    xr.testing.assert_equal(xr.open_dataset(out), expected)
    xr.testing.assert_equal(sdecast.open_data(out), expected)
    assert Layout.of(sdecast.open_data(out, ["z500", "t850", "u10"])) == Layout.of(expected)
    assert Layout.of(sdecast.open_data(out)) == Layout.of(expected)
    assert "6h apart, with 1 gap(s)\nStatic fields: orography, lsm" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["22.5deg", "era5.zarr"]


def test_the_command_regrids_fields_and_static_fields(tmp_path):
    source = trees.weatherbench2(tmp_path / "source.zarr", (2018,), 3)
    trees.era5(count=1, resolution=45).to_netcdf(tmp_path / "coarse.nc")
    (fine := trees.era5(count=1, resolution=15)).orography.rename("height_above_sea").to_netcdf(tmp_path / "static.nc")
    run(source, "--variables", "t", "msl", "--resolution", 45, "--out", tmp_path / "a.zarr")
    run(source, "--like", tmp_path / "coarse.nc", "--static", tmp_path / "static.nc", "--out", tmp_path / "b.zarr")
    a, b = (sdecast.open_data(tmp_path / name) for name in ("a.zarr", "b.zarr"))
    xr.testing.assert_equal(a.t, b.temperature)
    assert Layout.of(a).channels == ["t[500]", "t[700]", "t[850]", "msl"]
    assert sorted(static_of(a, Grid.of(a))[0]) == ["geopotential_at_surface", "land_sea_mask"]
    expected = Regridder(globe(8, 16), globe(4, 8))(trees.era5((2018,), 3, 6).t850.values)
    np.testing.assert_array_equal(a.t.sel(level=850), expected)
    names, values = static_of(b, Grid.of(b))
    assert names == ["height_above_sea"]
    np.testing.assert_array_equal(values[0], Regridder(Grid.of(fine), globe(4, 8))(fine.orography.values))


def test_trajectories_and_members_keep_their_places_and_sqg_stays_periodic(tmp_path, small_chunks):
    values = np.random.default_rng(0).normal(size=(2, 3, 9, 2, 6, 6)).astype("f4")
    coords = {"trajectory": ["a", "b"], "number": [0, 1, 2], "time": trees.era5((2000,), 9).time, "surface": [0, 1]}
    coords |= {"y": np.arange(6.0), "x": np.arange(6.0)}
    data = xr.Dataset({"theta": (tuple(coords), values)}, coords, {"seed": np.int64(3)})
    store = sdecast.prepare_data(data, tmp_path / "sqg.zarr")
    key = {"number": [2, 0], "time": [8, 0, 6, 7], "surface": 1, "x": slice(1, None, 2)}
    xr.testing.assert_equal(store.isel(key), data.isel(key))
    assert Layout.of(store) == Layout.of(data) and store.seed == 3
    found = Layout.of(store).reader(store).states(np.array([5, 1, 5]), np.array([8, 2, 0]))
    np.testing.assert_array_equal(found, values[[1, 0, 1], [2, 1, 2], [8, 2, 0]])


def test_an_interrupted_store_is_never_read_and_is_finished_without_repeating_work(weather, tmp_path, small_chunks):
    weather.to_netcdf(source := tmp_path / "source.nc")
    out = tmp_path / "out.zarr"
    with watching(interrupt_at=23), pytest.raises(KeyboardInterrupt):
        sdecast.prepare_data(source, out)
    assert not out.exists()
    with pytest.raises(ValueError, match="not a Zarr store"):
        sdecast.open_data(tmp_path / "out.zarr.partial")
    with pytest.raises(FileExistsError, match="differs in its times"):
        sdecast.prepare_data(source, out, every="12h")
    with watching() as read:
        xr.testing.assert_equal(sdecast.prepare_data(source, out), weather)
    assert set(read) == {0, *range(21, 40)}


def test_a_source_that_has_changed_is_not_mixed_with_the_old_one(weather, tmp_path, small_chunks):
    weather.to_netcdf(file := tmp_path / "source.nc")
    for source, out in (file, "a.zarr"), (weather, "b.zarr"):
        with watching(interrupt_at=23), pytest.raises(KeyboardInterrupt):
            sdecast.prepare_data(source, tmp_path / out)
    weather.t850[3] += 1
    xr.testing.assert_equal(sdecast.prepare_data(weather, tmp_path / "b.zarr"), weather)
    weather.to_netcdf(tmp_path / "new.nc")
    (tmp_path / "new.nc").replace(file)
    with pytest.raises(FileExistsError, match="--overwrite"):
        sdecast.prepare_data(file, tmp_path / "a.zarr")
    xr.testing.assert_equal(sdecast.prepare_data(file, tmp_path / "a.zarr", overwrite=True), weather)


def test_a_store_is_replaced_only_on_request_and_only_by_a_whole_one(weather, tmp_path, small_chunks):
    sdecast.prepare_data(weather, out := tmp_path / "out.zarr")
    with pytest.raises(FileExistsError, match="already exists"):
        sdecast.prepare_data(weather + 1, out)
    with pytest.raises(ValueError, match="which is an input"):
        sdecast.prepare_data(out, out, every="12h", overwrite=True)
    with pytest.raises(ValueError, match=r"'z500' has missing .* at 2021-01-06T00:00"):
        sdecast.prepare_data(weather.where(weather.time != weather.time[20]), out, overwrite=True)
    xr.testing.assert_equal(sdecast.open_data(out), weather)
    xr.testing.assert_equal(sdecast.prepare_data(weather + 1, out, overwrite=True), weather + 1)
    assert list(tmp_path.iterdir()) == [out]


def test_a_damaged_or_newer_store_is_refused_and_a_rewritten_one_is_read(weather, tmp_path, small_chunks):
    store = sdecast.prepare_data(weather, out := tmp_path / "out.zarr")
    store.drop_encoding().to_zarr(tmp_path / "compressed.zarr", zarr_format=2)
    xr.testing.assert_equal(sdecast.open_data(tmp_path / "compressed.zarr"), weather)
    (out / "t850" / "1.0.0").write_bytes(b"0" * 100)
    with pytest.raises(ValueError, match=r"'t850' cannot be read.*cut short"):
        Layout.of(weather).read(sdecast.open_data(out))
    (out / ".zattrs").write_text(json.dumps({"sdecast_store_version": 2}))
    with pytest.raises(ValueError, match="version 2"):
        sdecast.open_data(out)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resolution": 7}, "divide 180"),
        ({"resolution": 0}, "above 0"),
        ({"resolution": 30, "like": "other.nc"}, "Give one of them"),
        ({"start": "2022"}, "No time lies between"),
        ({"every": "4h"}, "multiple of the data's step, 6h"),
        ({"variables": ["t2m"]}, "'t2m' is missing"),
        ({"variables": ["../up"]}, "cannot name a folder"),
        ({"static": trees.era5(count=2)}, "another grid"),
        ({"out": "store.nc"}, "ends in .zarr"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(weather, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        sdecast.prepare_data(weather.assign({"../up": weather.t850}), **{"out": "store.zarr"} | settings)
    assert not list(tmp_path.iterdir())


def test_a_store_too_large_for_the_disk_is_refused_with_its_size(weather, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"would take 2\.1 GB"):
        sdecast.prepare_data(weather, tmp_path / "out.zarr", resolution=0.1)


def test_real_era5_keeps_its_global_mean_on_weatherbenchs_grid(real_data, tmp_path):
    source, constants = real_data / "era5/era5_msl_2025-2026_djf_2.5x2.5.zarr", real_data / "gfs/constants_5.625deg.nc"
    store = sdecast.prepare_data(source, tmp_path / "msl.zarr", end="2025-12-02", resolution=5.625, static=constants)
    old = sdecast.open_data(source).isel(valid_time=slice(8))
    means = [(data.msl.values * Grid.of(data).weights()).mean((1, 2)) for data in (old, store)]
    np.testing.assert_allclose(*means, rtol=1e-7)
    xr.testing.assert_equal(store.lsm, xr.open_dataset(constants).lsm)
