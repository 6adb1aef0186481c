"""Forecasts that use earlier states."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
from sdecast.__main__ import main
from tests.cast.conftest import TINY, make_weather

STEP = np.timedelta64(6, "h")


def swinging(count=160):
    """Each cell swings with a period of 12 steps. One state does not tell which way it goes, and two do."""
    data, random = make_weather(count), np.random.default_rng(1)
    angles = random.uniform(0, 7, (4, 1, 6, 12)) + np.arange(count)[:, None, None] * np.pi / 6
    z500 = (54_000 + 100 * np.sin(angles) + random.normal(0, 1, angles.shape)).astype("f4")
    return xr.Dataset({"z500": (("trajectory", *data.z500.dims), z500)}, data.coords).assign_coords(trajectory=range(4))


@functools.cache
def remembering():
    settings = {"steps": 40, "matching_share": 0, "memory": 2, "steps_per_interval": 1, "spectral_weight": 0}
    return sdecast.fit(swinging(), TINY, learning_rate=0.03, warm_up=3, validation_starts=2, **settings)


def forecast(initial, **settings):
    return remembering().forecast(initial, "6h", members=4, **settings).z500


def test_earlier_states_halve_the_error_where_one_state_cannot_tell():
    data = swinging()
    start, truth = data.isel(time=[-2]), data.z500.isel(time=-1, drop=True)
    errors = [float((forecast(start, past=past).mean("number") - truth).std()) for past in (data, None)]
    persistence = float((start.z500 - truth).std())
    assert errors[0] < 0.5 * persistence
    assert errors[1] == pytest.approx(persistence, rel=0.25)


def test_the_past_may_lie_in_the_initial_data_or_be_given_in_any_order():
    data = swinging().isel(time=slice(-6, None))
    among = forecast(data).isel(time=[-1])
    shuffled = data.isel(time=[3, 0, 5, 4, 1], trajectory=[2, 0, 3, 1], lat=slice(None, None, -1))
    np.testing.assert_allclose(forecast(data.isel(time=[-1]), past=shuffled), among, rtol=1e-6)
    np.testing.assert_allclose(forecast(data.isel(time=-1, trajectory=2), past=data), among[2], rtol=1e-6)


def test_later_states_and_those_behind_a_gap_have_no_effect():
    data = swinging().isel(time=slice(8))
    alone = forecast(data.isel(time=[4]))
    np.testing.assert_array_equal(forecast(data.isel(time=[4]), past=data.drop_isel(time=3)), alone)
    np.testing.assert_allclose(forecast(data.isel(time=[1, 4, 5])).isel(time=[1]), alone, rtol=1e-6)


def test_an_earlier_state_with_holes_is_left_out_with_a_warning():
    data = swinging().isel(time=slice(3)).copy(deep=True)
    expected = forecast(data.isel(time=[2]), past=data.isel(time=[1]))
    data.z500[0, 0, 2, 2] = np.nan
    with pytest.warns(UserWarning, match="earlier state at 2021-01-01"):
        np.testing.assert_array_equal(forecast(data.isel(time=[2]), past=data), expected)


def test_a_past_of_other_members_is_refused():
    data = swinging().isel(time=slice(3))
    with pytest.raises(ValueError, match="members"):
        forecast(data.isel(time=[2]).expand_dims(number=2), past=data)


def test_the_command_and_the_scores_use_the_earlier_states_in_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = swinging()
    data.to_netcdf("data.nc")
    sdecast.save(remembering(), "model")
    main(["forecast", "model", "--data", "data.nc", "--leads", "6h", "--members", "4", "--out", "out.nc"])
    np.testing.assert_allclose(xr.load_dataset("out.nc").z500, forecast(data.isel(time=[-1]), past=data), rtol=1e-6)
    rmse = sdecast.score(remembering(), data, leads="6h", members=4, max_starts=2).rmse
    assert rmse.sel(forecast="model").item() < 0.5 * rmse.sel(forecast="persistence").item()


def test_the_drift_with_memory_is_one_graph():
    dynamics, data = remembering().dynamics, swinging()
    fields = torch.from_numpy(dynamics.layout.read(data.isel(time=[2, 1, 0]))[:, 0])
    z, context = dynamics.started(fields[:, 0], data.time.values[[2] * 4], past=fields[:, 1:])

    def drift(z):
        return dynamics.drift(context)(torch.tensor(1.0), z)

    torch.testing.assert_close(torch.compile(drift, fullgraph=True, backend="eager")(z), drift(z))


def test_memory_is_refused_for_a_driven_model(weather):
    with pytest.raises(ValueError, match="memory needs method sde, no forcing"):
        sdecast.fit(weather, TINY, memory=2, forcing=["t850"])
