import errno
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.forecasting import ensemble, job
from sdecast.storage.chunks import Store
from sdecast.storage.journal import Journal

EVERYTHING = {"keep": "members,mean,spread", "above": {"t850": [275, 270]}, "below": {"z500": 54_000}}
ROUNDING = {"rtol": 1e-6, "atol": 0}


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    """Batches of two members, and slabs of two leads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 2 * 72)
    monkeypatch.setattr(job, "SLAB_BYTES", 2 * 2 * 2 * 72 * 4)


@pytest.fixture
def write(model, weather):
    def write(out, **changes):
        usual = {"model": model, "initial": weather.isel(time=[2]), "leads": "15min,1h,2h", "members": 5, "dt": "1h"}
        sdecast.write_forecast(out=out, **usual | changes)
        return xr.load_dataset(out)

    return write


def fail_at(monkeypatch, owner, name, call, error=KeyboardInterrupt):
    """Make the method fail at that call, counted from 1. Return the counter."""
    original, calls = getattr(owner, name), itertools.count(1)

    def method(*arguments):
        if next(calls) == call:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, method)
    return calls


@pytest.mark.parametrize(("out", "members"), [("new/f.nc", 3), ("f.zarr", 1)])
def test_the_file_holds_the_python_forecast(model, weather, write, out, members):
    initial = weather.isel(time=[4, 1, 2], lat=slice(None, None, -1)).expand_dims(trajectory=["a", "b"])
    leads = "0h,1s,7min,90min,2h"
    written = write(out, initial=initial, leads=leads, members=members)
    del written.attrs["request_sha256"]
    expected = model.forecast(initial, leads, members, dt="1h")
    xr.testing.assert_allclose(written, expected, **ROUNDING)
    xr.testing.assert_identical(xr.zeros_like(written), xr.zeros_like(expected))
    assert os.listdir(Path(out).parent) == [Path(out).name]


@pytest.mark.parametrize("out", ["f.nc", "f.zarr"])
def test_running_statistics_are_those_of_the_members(weather, write, out):
    result = write(out, initial=weather.isel(time=[2, 3]), **EVERYTHING)
    exact = result[["z500", "t850"]].astype(float)
    xr.testing.assert_allclose(result.z500_mean, exact.z500.mean("number"), **ROUNDING)
    xr.testing.assert_allclose(result.z500_spread, exact.z500.std("number", ddof=1), **ROUNDING)
    for name, beyond in (
        ("t850_above", exact.t850 > result.t850_above_threshold),
        ("z500_below", exact.z500 < result.z500_below_threshold),
    ):
        xr.testing.assert_allclose(result[name], beyond.mean("number").transpose(*result[name].dims), **ROUNDING)
        assert ((result[name] > 0) & (result[name] < 1)).any()
    assert (result.t850_spread.units, result.t850_above.units, result.t850_above_threshold.units) == ("K", "1", "K")
    alone = write(out, initial=weather.isel(time=[2, 3]), keep="spread", overwrite=True)
    xr.testing.assert_equal(alone, result[["z500_spread", "t850_spread"]])


def test_statistics_are_in_the_names_levels_and_units_of_the_data(weather, write):
    usual = write("usual.nc", keep="spread", above={"t850": 273.15})
    fields = {
        "geopotential": weather.z500.expand_dims(level=[500, 850]),
        "temperature": (weather.t850 - 273.15).assign_attrs(units="degC").expand_dims(level=[500, 850]),
    }
    other = write("other.zarr", initial=xr.Dataset(fields).isel(time=2), keep="spread", above={"temperature": 0})
    np.testing.assert_allclose(other.temperature_spread.sel(level=850), usual.t850_spread, atol=1e-3)
    np.testing.assert_array_equal(other.temperature_above.sel(level=850), usual.t850_above)
    assert other.temperature_above.sel(level=500).isnull().all()


@pytest.mark.parametrize(
    ("out", "owner", "name", "call", "batches_left"),
    [
        ("f.zarr", Store, "write", 7, 2),
        ("f.nc", Journal, "commit", 3, 1),
        ("f.zarr", Store, "write", 15, 0),
        ("f.nc", Store, "copy_to_netcdf", 1, 0),
        ("f.zarr", Journal, "clear", 2, 0),
    ],
)
def test_an_interrupted_forecast_resumes_to_the_same_values(
    model, write, monkeypatch, out, owner, name, call, batches_left
):
    unbroken = write("unbroken.nc", **EVERYTHING)
    fail_at(monkeypatch, owner, name, call)
    with pytest.raises(KeyboardInterrupt):
        write(out, **EVERYTHING)
    assert Path(out).exists() == (name == "clear")
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 10**6)  # as on another device
    calls = fail_at(monkeypatch, type(model.dynamics), "rollout", None)
    xr.testing.assert_identical(write(out, resume=True, **EVERYTHING), unbroken)
    assert next(calls) - 1 == batches_left and not list(Path().glob("*.partial"))


def test_only_the_same_request_resumes(model, weather, write, monkeypatch):
    fail_at(monkeypatch, Journal, "commit", 2)
    with pytest.raises(KeyboardInterrupt):
        write("f.nc")
    with pytest.raises(FileExistsError, match="Pass --resume"):
        write("f.nc")
    with pytest.raises(ValueError, match="not a Zarr store"):
        sdecast.open_data("f.nc.partial")
    for changes, word in [
        ({"seed": 1}, "seed"),
        ({"members": 6}, "members"),
        ({"leads": "15min,1h,3h"}, "leads"),
        ({"dt": "2h"}, "dt"),
        ({"keep": "mean"}, "statistics"),
        (
            {"initial": weather.isel(time=[2]).assign(t850=lambda data: data.t850.copy(data=data.t850 + 1))},
            "initial states",
        ),
        ({"initial": weather.isel(time=[2], lat=slice(None, None, -1))}, "names and layout"),
    ]:
        with pytest.raises(FileExistsError, match=f"differs in its {word}\\."):
            write("f.nc", resume=True, **changes)
    next(model.dynamics.parameters()).data += 1e-3
    with pytest.raises(FileExistsError, match="differs in its model"):
        write("f.nc", resume=True)
    assert write("f.nc", overwrite=True, members=1).sizes["number"] == 1
    with pytest.raises(FileExistsError, match="already exists"):
        write("f.nc", resume=True)


def test_a_full_disk_keeps_the_old_output_and_the_work(write, monkeypatch):
    old = write("f.zarr", members=1)
    fail_at(monkeypatch, Store, "write", 6, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match="No space"):
        write("f.zarr", overwrite=True)
    xr.testing.assert_identical(xr.load_dataset("f.zarr"), old)
    assert Journal(Path("f.zarr"), {}).spans() == [range(1)]
    assert write("f.zarr", overwrite=True, resume=True).z500.notnull().all()


def test_a_diverging_forecast_leaves_nothing(model, write):
    model.dynamics.rollout = lambda fields, times, hours, *_: (fields * np.nan for _ in hours)
    with pytest.raises(FloatingPointError, match="Member 0"):
        write("f.nc")
    assert not os.listdir()


def test_an_autoregressive_model_forecasts_only_whole_intervals(weather, tiny, write):
    flow = sdecast.fit(weather, tiny, method="flow", steps=1, steps_per_interval=1)
    with pytest.raises(ValueError, match="multiple"):
        write("f.nc", model=flow, dt=None)
    assert not os.listdir()
    assert write("f.nc", model=flow, leads="0h,12h", members=1, dt=None).z500.notnull().all()


def test_a_forecast_keeps_out_of_folders_that_are_not_its_own(write):
    Path("f.nc.partial").mkdir()
    Path("f.nc.partial/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="in the way"):
        write("f.nc", overwrite=True)
    assert os.listdir("f.nc.partial") == ["notes.txt"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"members": 10**6}, r"1,000,000 members x 3 leads would take 3.5 GB, but the disk has 1.0 GB"),
        ({"members": 10**9, "keep": "mean"}, "are 3,000,000,000 states"),
        ({"keep": "median"}, "takes only members, mean, spread"),
        ({"keep": ()}, "Nothing would be written"),
        ({"keep": "spread", "members": 1}, "two members"),
        ({"above": {"t2m": 1}}, "the forecast has z500, t850"),
        ({"below": {"t850": [np.nan]}}, "finite numbers"),
    ],
)
def test_an_impossible_request_is_refused_before_any_work(model, write, monkeypatch, changes, message):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    model.dynamics.rollout = None
    with pytest.raises((ValueError, OSError), match=message):
        write("f.nc", **changes)
    assert not os.listdir()


def test_arrays_in_memory_do_not_grow_with_members_or_leads(model, weather, monkeypatch):
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 100 * 72)
    monkeypatch.setattr(job, "SLAB_BYTES", 10 * 100 * 2 * 72 * 4)
    model.dynamics.rollout = lambda fields, times, hours, *_: (fields for _ in hours)
    tracemalloc.start()
    try:
        sdecast.write_forecast(model, weather.isel(time=0), "f.zarr", "1h..80h", 400, keep="mean")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400 * 80 * 2 * 72 * 4 / 3


def test_two_processes_write_what_one_does(model, weather, write):
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    line = (
        "-m sdecast.forecast model --data data.nc --init 2021-01-01T12 --leads 15min,1h,2h --members 5 --dt 1h "
        "--keep members mean spread --above t850=270,275 --below z500=54000 --device cpu --out two.zarr"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, *line.split()],
            env=environment | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        one = write("one.zarr", **EVERYTHING)
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert printed == ["Wrote two.zarr: 5 members from 2021-01-01T12:00\n", ""]
    two = xr.load_dataset("two.zarr")
    xr.testing.assert_allclose(two.drop_vars("z500_spread"), one.drop_vars("z500_spread"), rtol=1e-6, atol=1e-4)
    xr.testing.assert_allclose(two.z500_spread, one.z500_spread, rtol=0, atol=54_000 * 1e-6)
