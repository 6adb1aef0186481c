"""What version 0.1 stored still opens, resumes and forecasts as it did. released/make.py wrote the files."""

import shutil

import numpy as np
import pytest
import torch
import xarray as xr
from torch.testing import assert_close

import sdecast
from sdecast.__main__ import main
from tests.cast.released.make import FORECAST, HERE, generated

EXPECTED = np.load(HERE / "expected.npz")


def assert_as_before(values, name):
    """Each variable, on the first axis, to rounding at its own size."""
    for ours, theirs in zip(values, EXPECTED[name], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def test_a_store_opens_whole():
    xr.testing.assert_equal(sdecast.open_data(HERE / "store.zarr"), generated())


@pytest.mark.parametrize("name", ["globe", "region", "flow"])
def test_a_model_forecasts_as_before_and_again_after_saving(name, tmp_path):
    initial = generated().isel(time=[-1], lon=slice(5 if name == "region" else None))
    model = sdecast.load(HERE / name, "cpu")
    sdecast.save(model, tmp_path)
    for each in model, sdecast.load(tmp_path, "cpu"):
        assert_as_before(each.forecast(initial, **FORECAST).to_dataarray().values, name)


def test_a_model_interpolates_as_before():
    between = sdecast.load(HERE / "region", "cpu").interpolate(generated().isel(lon=slice(5)), "2021-01-02T02")
    assert_as_before(between.to_dataarray().values, "between")


def test_the_model_that_it_packaged_forecasts_as_before():
    initial = sdecast.simulate_sqg(1, 1, spinup_days=0).isel(time=[0])
    y, x = np.meshgrid(*[np.arange(64) * np.pi / 32] * 2, indexing="ij")
    initial.theta.values[:] = 8 * np.cos(y) + 3 * np.sin(3 * x + 2 * y)
    theta = sdecast.load(HERE / "sqg", "cpu").forecast(initial, "1h", members=1).theta
    assert_as_before(theta.values[..., ::8, ::8], "sqg")


def test_a_checkpoint_resumes_to_the_weights_of_the_unbroken_run(tmp_path):
    run = shutil.copytree(HERE / "unfinished", tmp_path / "run")
    main(["train", "--data", str(HERE / "store.zarr"), "--out", str(run), "--resume"])
    ours, theirs = (sdecast.load(folder, "cpu") for folder in (run, HERE / "globe"))
    assert [record["loss"] for record in ours.history] == pytest.approx([r["loss"] for r in theirs.history], rel=1e-3)
    for model in ours, theirs:  # Calibration follows the last checkpoint, and is by each version's own method.
        settings = list(model.dynamics.calibration().values())
        assert torch.cat(settings).any()
        for setting in settings:
            setting.zero_()
    assert_close(ours.dynamics.state_dict(), theirs.dynamics.state_dict(), rtol=0, atol=2e-3)


def test_a_model_goes_on_training():
    source = sdecast.load(HERE / "globe", "cpu")
    quick = {"steps": 1, "learning_rate": 1e-9, "calibrate": False, "scheme": "rk4", "steps_per_interval": 1}
    more = sdecast.fit(generated(), init_from=source, **quick)
    states, times = source.climate()[0][None], generated().time.values[:1]
    assert_close(more.dynamics.tendency(states, times), source.dynamics.tendency(states, times))
