"""Models on disk."""

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.model.folder import PACKAGED


@pytest.mark.parametrize(
    "settings", [{}, {"method": "flow"}, {"transport": True, "mirror": True, "matching_share": 0, "noise": "state"}]
)
def test_a_saved_model_forecasts_the_same(weather, tiny, tmp_path, settings):
    static = weather.z500.isel(time=0, drop=True).to_dataset(name="orography")
    model = sdecast.fit(weather, tiny, static=static, steps_per_interval=2, **settings)
    sdecast.save(model, tmp_path / "run")
    loaded = sdecast.load(tmp_path / "run", "cpu")
    assert sorted(file.name for file in (tmp_path / "run").iterdir()) == ["model.json", "weights.safetensors"]
    for name in "layout", "config", "split", "interval", "stepping", "history", "seen":
        assert getattr(loaded, name) == getattr(model, name)
    xr.testing.assert_identical(*(each.forecast(weather.isel(time=0), "6h", members=2) for each in (loaded, model)))


def test_a_model_from_a_gpu_runs_in_float32_on_a_cpu(model, tmp_path):
    model.dynamics.precision = "bfloat16"
    sdecast.save(model, tmp_path)
    assert sdecast.load(tmp_path, "cpu").dynamics.precision == "float32"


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
        ("weights.safetensors", lambda data: data[:-9], "is damaged"),
        ("model.json", lambda data: data[:-9], "cannot be loaded"),
        ("model.json", lambda data: data.replace(b'"version": 2', b'"version": 3'), "version 3"),
        ("model.json", lambda data: data.replace(b'"stepping"', b'"step"'), "lacks the entry 'stepping'"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(model, tmp_path, file, damage, message):
    sdecast.save(model, tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        sdecast.load(tmp_path)


def test_the_packaged_model_is_small_and_forecasts_sqgturbs_runs(real_data):
    assert sum(file.stat().st_size for file in (PACKAGED / "sqg").iterdir()) < 10**6
    truth = xr.load_dataset(real_data / "sqg/reference.nc")[["theta"]].isel(trajectory=[0, 1])
    members = sdecast.load("sqg", "cpu").forecast(truth.isel(time=0), "6h", members=4).theta.squeeze()
    assert np.sqrt(((members.mean("number") - truth.theta.isel(time=3)) ** 2).mean()) < 0.2
