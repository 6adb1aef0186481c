import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdesolve
from sdecast.config.stepping import Stepping
from sdecast.forecasting import ensemble
from sdecast.forecasting.schedule import parse_inits, parse_leads
from sdecast.storage.tiles import Tiling

ROUNDING = {"rtol": 1e-6, "atol": 0}


def test_a_forecast_follows_weatherbench_2s_convention(model, weather):
    result = model.forecast(weather.isel(time=[3, 1]), ["6h", "90min", "0h"], members=3)
    assert result.z500.dims == ("time", "number", "prediction_timedelta", "lat", "lon")
    assert (result.prediction_timedelta / np.timedelta64(1, "m")).values.tolist() == [0, 90, 360]
    assert result.t850.units == "K" and result.t850.dtype == np.float32
    assert result.valid_time.values[0, 1] == np.datetime64("2021-01-01T19:30")
    first = result.drop_vars("valid_time").isel(number=2, prediction_timedelta=0, drop=True)
    xr.testing.assert_equal(first, weather.isel(time=[3, 1]))


def test_another_layout_gets_the_same_forecast_in_that_layout(model, weather):
    def relayout(data):
        data = data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon").sortby("lat", ascending=False)
        return data.transpose(..., "lon", "lat").rename(lat="latitude", lon="longitude")

    initial = weather.isel(time=5)
    expected = relayout(model.forecast(initial, "2h", members=2))
    xr.testing.assert_identical(model.forecast(relayout(initial), "2h", members=2), expected)


def test_a_member_does_not_depend_on_what_is_forecast_with_it(model, weather, monkeypatch):
    alone = model.forecast(weather.isel(time=[7]), "3h,200min", members=2, seed=4)
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 3 * 72)
    among = model.forecast(weather.isel(time=[6, 7]), "10min,3h,200min,5h", members=5, seed=4)
    xr.testing.assert_allclose(among.sel(alone.indexes), alone, **ROUNDING)


def test_each_seed_trajectory_time_and_member_has_noise_of_its_own(model, weather):
    def rollout(fields, times, hours, seeds, *_):
        noise = sdesolve.SDE(lambda t, y: 0 * y, lambda t, y: torch.ones_like(y))
        return iter(sdesolve.sdeint(noise, fields, [0, *hours], dt=1, method="euler", seed=seeds, backend="torch")[1:])

    model.dynamics.rollout = rollout
    initial = weather.isel(time=[0, 4]).expand_dims(trajectory=[3, 8])
    noise = xr.concat([model.forecast(initial, "1h", 80, seed).t850 - initial.t850 for seed in (0, 1)], "seed")
    assert float(noise.std()) == pytest.approx(1, abs=0.02)
    for dim in "seed", "trajectory", "time", "number":
        first, second = (noise.isel({dim: slice(start, None, 2)}).values for start in (0, 1))
        assert abs((first * second).mean()) < 0.03


def test_members_start_from_an_initial_ensemble_in_turn(model, weather):
    initial = xr.concat([weather.isel(time=0), weather.isel(time=0) + 1], "number")
    result = model.forecast(initial, "0h", members=3)
    np.testing.assert_array_equal(result.t850.squeeze(), initial.t850[[0, 1, 0]])


def test_values_in_another_unit_are_caught_without_the_help_of_attributes(model, weather):
    celsius = weather.assign(t850=(weather.t850 - 273.15).drop_attrs()).isel(time=0)
    with pytest.raises(ValueError, match=r"'t850' .* Check its unit"):
        model.forecast(celsius, "1h")
    celsius.t850.attrs["units"] = "K"
    with pytest.warns(UserWarning, match="Check its unit"):
        model.forecast(celsius, "0h")


@pytest.mark.parametrize(("value", "message"), [(np.nan, "not finite"), (-np.inf, "far outside")])
def test_a_diverging_member_is_named(model, weather, value, message):
    def rollout(fields, times, hours, seeds, *_):
        yield fields
        fields[4, 1, 2, 3] = value
        yield fields

    model.dynamics.rollout = rollout
    with pytest.raises(
        FloatingPointError, match=f"Member 1 of the forecast from 2021-01-01T06:00 .*{message}.* lead 6h"
    ):
        model.forecast(weather.isel(time=[0, 1]), "1h,6h", members=3)


def test_lead_by_lead_is_the_whole_forecast(model, weather, monkeypatch):
    arguments = model.dynamics, model.starts(weather.isel(time=[0, 1])), parse_leads("0h,1h,2h"), 3, 0, model.stepping
    forecast = model.forecast(weather.isel(time=[0, 1]), "0h,1h,2h", 3)
    whole = forecast.to_dataarray().transpose(..., "variable", "lat", "lon")
    monkeypatch.setitem(ensemble.BATCH_CELLS, "cpu", 2 * 72)
    np.testing.assert_allclose(np.stack(list(ensemble.stream_ensembles(*arguments)), 2), whole, **ROUNDING)


def test_the_scheme_and_the_step_can_each_be_replaced(model, weather):
    assert model.stepping_for() == model.stepping
    assert model.stepping_for(dt="90min") == Stepping(model.stepping.method, 1.5)
    assert model.stepping_for("shark") == Stepping("shark", model.stepping.hours)
    euler, shark = (model.forecast(weather.isel(time=0), "6h", 1, method=name, dt="3h") for name in ("euler", "shark"))
    assert (shark.method, shark.dt_hours) == ("shark", 3) and not np.allclose(euler.z500, shark.z500)


@pytest.mark.parametrize(
    ("leads", "minutes"),
    [
        ("1h..3h", [60, 120, 180]),
        (" 1H .. 200min, 15min,", [15, 60, 120, 180]),
        ("0h..1d/12h,1d", [0, 720, 1440]),
        (["1.5h..3h", np.timedelta64(1, "m")], [1, 90, 180]),
    ],
)
def test_leads_may_be_ranges(leads, minutes):
    assert (parse_leads(leads) / np.timedelta64(1, "m")).tolist() == minutes


def test_initial_times_may_be_ranges(weather):
    times = weather.time.values
    np.testing.assert_array_equal(parse_inits(["2021-01-02..2021-01-02T13", "2021-01-01"], times), times[[0, 4, 5, 6]])
    np.testing.assert_array_equal(parse_inits(["2021-01-01T06..2021-01-03/1d"], times), times[[1, 5]])
    with pytest.raises(ValueError, match="no time in the range"):
        parse_inits(["2020-01-01..2020-02-01"], times)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 200))
@settings(max_examples=50, derandomize=True, deadline=None)
def test_batches_take_each_member_once_and_in_order(shape, most):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    batches = [numbers[box].ravel() for box in Tiling.of(shape, most)]
    assert max(map(len, batches)) <= most
    np.testing.assert_array_equal(np.concatenate(batches), numbers.ravel())


@pytest.fixture
def straight(model):
    """A model whose in-between states lie on straight lines, plus the hour at which their pair starts."""

    def between(before, after, times, fractions):
        hours = torch.tensor((times - times.astype("M8[D]")) / np.timedelta64(1, "h")).float()
        return torch.stack([before.lerp(after, float(fraction)) + hours.view(-1, 1, 1, 1) for fraction in fractions])

    model.dynamics.between = between
    return model


def test_interpolation_fills_each_pair_and_no_gap(straight, weather):
    data = weather.isel(time=[5, 0, 1, 2, 4]).transpose("lon", "lat", "time")
    data = xr.concat([data, data + 1], "number").assign_coords(number=[7, 9])
    data = xr.concat([data, data + 2], "trajectory")
    result = straight.interpolate(data, step="4h")
    hours = np.array([0, 4, 8, 12, 24, 28])
    expected = data.sortby("time").interp(time=weather.time.values[0] + hours.astype("m8[h]"))
    expected += xr.DataArray([0, 0, 6, 0, 0, 0], dims="time")
    assert result.t850.dims == ("trajectory", "time", "number", "lon", "lat") and result.t850.units == "K"
    xr.testing.assert_allclose(result, expected.transpose(*result.t850.dims), **ROUNDING)


def test_interpolated_states_meet_the_data(model, weather):
    result = model.interpolate(weather, ["2021-01-01T06:00:01", "2021-01-01T11:59:59", "2021-01-01T12"])
    ends = weather.z500.values[[1, 2, 2]]
    assert np.abs(result.z500.values - ends).mean() < 0.1 * np.abs(ends[0] - ends[1]).mean()
    np.testing.assert_array_equal(result.z500[2], ends[2])


@pytest.mark.parametrize(
    ("kept", "arguments", "message"),
    [
        ([0, 1, 3], {"times": "2021-01-01T09"}, "09:00 does not lie between two states that are 6h apart"),
        ([0, 1], {"times": "2020-12-31T23"}, "does not lie between"),
        ([0, 2], {"step": "1h"}, "No two times of the data are 6h apart"),
        ([0, 1], {"step": "0h"}, "at least one second"),
        ([0, 1], {}, "either times or step"),
    ],
)
def test_interpolation_refuses_what_the_data_do_not_bracket(model, weather, kept, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.interpolate(weather.isel(time=kept), **arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"members": 0}, ValueError, "members is 0"),
        ({"members": 10**9}, MemoryError, "1,000,000,000 members x 1 leads would take"),
        ({"dt": "0h"}, ValueError, "dt is '0h'"),
        ({"dt": "-1h"}, ValueError, "dt is '-1h'"),
        ({"leads": "30000d", "dt": "30min"}, ValueError, "1,440,000 steps"),
        ({"leads": "1s..30d"}, ValueError, "holds 2,592,000 times"),
        ({"leads": "0h..1d"}, ValueError, "needs a step"),
        ({"leads": "2d..1d"}, ValueError, "ends before it starts"),
        ({"leads": "1h...5d"}, ValueError, "three dots"),
        ({"leads": "1..24h"}, ValueError, "with a unit"),
        ({"method": "heun"}, ValueError, "this model takes euler"),
        ({"leads": []}, ValueError, "No lead time"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_requests_are_refused_by_name(model, weather, arguments, error, message):
    with pytest.raises(error, match=message):
        model.forecast(weather.isel(time=0), **{"leads": "6h"} | arguments)


def test_a_forecast_that_runs_away_from_the_training_range_is_stopped(model, weather):
    head = model.dynamics.network.unet.head
    head.weight.data.zero_()
    head.bias.data[:] = torch.tensor([0, 1.0])  # t850 rises by its typical change, 1.5 K, every 6 h
    assert model.forecast(weather.isel(time=0), "1d", members=1, dt="6h").t850.max() < 300
    with pytest.raises(FloatingPointError, match="t850 is far outside the range of the training data at lead 720h"):
        model.forecast(weather.isel(time=0), "1d,30d", members=1, dt="6h")
