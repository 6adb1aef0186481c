"""The packaged model globe, and the runs that start from it."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
from sdecast.model.folder import PACKAGED
from sdecast.training import loop

QUICK = {"calibrate": False, "scheme": "rk4", "steps_per_interval": 1, "validation_starts": 1, "horizon": 1}
SHORT = QUICK | {"steps": 2, "batch_size": 2}


@functools.cache
def simulated():
    """Six days of globe's own z500 and t850, a month after a start from its mean state."""
    globe = sdecast.load("globe", "cpu")
    grid, means = globe.layout.grid, globe.climate()[0]
    fields = {name: (("lat", "lon"), mean.numpy()) for name, mean in zip(globe.layout.names, means, strict=True)}
    start = np.datetime64("2001-03-01", "ns")
    climate = xr.Dataset(fields, {"lat": list(grid.y), "lon": list(grid.x), "time": start})
    run = globe.forecast(climate, "30d..36d/6h", members=1)[["z500", "t850"]].squeeze(drop=True)
    times = start + run.prediction_timedelta.values
    return (
        run.reset_coords(drop=True)
        .drop_vars("prediction_timedelta")
        .rename(prediction_timedelta="time")
        .assign_coords(time=times)
    )


def test_globe_is_small_and_its_weather_moves_within_its_climate():
    globe = sdecast.load("globe", "cpu")
    assert globe.layout.names == ["z500", "t850", "t2m", "u10", "v10", "msl"]
    assert sum(file.stat().st_size for file in (PACKAGED / "globe").iterdir()) <= 5_000_000
    deviations = globe.climate()[1]
    assert 0 < simulated().z500.diff("time").std() < deviations[0].mean().item() / 2


def test_weather_that_globe_forecasts_starts_from_it_and_keeps_all_its_test_period(capsys):
    model = sdecast.fit(simulated(), progress=True, **SHORT)
    assert "Starting from the packaged model globe" in capsys.readouterr().out
    assert model.config.pretrained and model.config.drift == sdecast.load("globe", "cpu").config.drift
    assert [record["stage"] for record in model.history] == ["CRPS over 6h"] * len(model.history)
    assert model.layout.names == ["z500", "t850"] and list(model.static_fields()) == ["orography", "lsm"]
    scores = sdecast.score(model, simulated(), "6h", members=4)
    assert scores.time.min() == model.split.test_from  # though globe was trained on those dates
    assert (scores.rmse.sel(forecast="model") < 0.7 * scores.rmse.sel(forecast="persistence")).all()

    again = sdecast.fit(simulated(), model.config)
    torch.testing.assert_close(again.dynamics.state_dict(), model.dynamics.state_dict())
    assert not sdecast.fit(simulated(), model.config, init_from=model).config.pretrained


def test_weather_that_runs_backwards_starts_from_scratch_as_if_globe_had_not_been_tried(capsys):
    backwards = simulated().isel(time=slice(None, None, -1)).assign_coords(time=simulated().time.values)
    model = sdecast.fit(backwards, progress=True, **SHORT)
    assert "Starting from scratch" in capsys.readouterr().out
    unasked = sdecast.fit(backwards, pretrained=False, **SHORT)
    assert model.config == unasked.config
    torch.testing.assert_close(model.dynamics.state_dict(), unasked.dynamics.state_dict())


@pytest.mark.parametrize("choice", [{"drift": {"widths": (8,)}}, {"steps": [1, 1]}], ids=str)
def test_a_choice_of_networks_or_of_each_stages_steps_starts_from_scratch(choice, capsys):
    model = sdecast.fit(simulated(), progress=True, **SHORT | choice)
    assert not model.config.pretrained and model.history[0]["stage"] == "SDE Matching"
    assert "globe" not in capsys.readouterr().out


def test_a_run_from_globe_resumes(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    unbroken = sdecast.fit(simulated(), **SHORT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "_return_to_best", stop)
        sdecast.fit(simulated(), checkpoints=tmp_path, **SHORT)
    resumed = sdecast.fit(simulated(), checkpoints=tmp_path, **SHORT)
    assert resumed.config.pretrained
    torch.testing.assert_close(resumed.dynamics.state_dict(), unbroken.dynamics.state_dict())
