import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.config.times import HOUR, STANDARD
from sdecast.data.axes import spread_evenly, times_of
from sdecast.data.fingerprint import fingerprint, overlap
from sdecast.data.layout import Layout
from sdecast.data.series import Series, Split, statistics
from tests.cast import trees

HOURLY = trees.era5((2018,), 16, resolution=45)


def series_of(data, times=None):
    return Series.open(data, Layout.of(data), times_of(data, STANDARD) if times is None else times)


def random_runs(seed, runs=3):
    values = np.random.default_rng(seed).normal(size=(runs, 100, 6, 8)).astype("f4")
    times = np.datetime64("2000-01-01", "ns") + np.arange(100) * HOUR
    return xr.Dataset({"theta": (("trajectory", "time", "y", "x"), values)}, {"time": times})


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr("sdecast.data.series.IN_MEMORY", 0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 15), min_size=1, unique=True), st.integers(2, 5))
def test_windows_are_exactly_those_without_a_gap_whatever_the_order_of_the_file(hours, steps):
    series = series_of(HOURLY.isel(time=hours))
    starts = [hour for hour in sorted(hours) if all(hour + step in hours for step in range(steps + 1))]
    windows = series.windows(HOUR, steps, "training")
    assert windows.tolist() == [[0, sorted(hours).index(hour)] for hour in starts]
    expected = HOURLY.t2m.values[np.array(starts, int)[:, None] + np.arange(steps + 1)]
    np.testing.assert_array_equal(series.take(windows, steps)[:, :, 2], expected)


def test_a_period_without_one_pair_is_named(weather):
    series = series_of(weather.isel(time=[0, 1, 2, 4, 6]))
    with pytest.raises(ValueError, match="validation period holds 2 times, and no two are 6h apart"):
        series.cut(weather.time.values[3])[1].windows(6 * HOUR, 1, "validation")


@pytest.mark.parametrize("kind", ["files", "store", "prepared"])
def test_states_read_on_demand_by_several_threads_are_the_right_ones(tmp_path, on_disk, monkeypatch, kind):
    monkeypatch.setattr("sdecast.data.preparation.CHUNK", 5 * 512)
    years = 2017, 2018
    source = (
        trees.weatherbench2(tmp_path / "a.zarr", years, 9)
        if kind == "store"
        else trees.weatherbench1(tmp_path, years, 9)
    )
    data = sdecast.open_data(source, trees.VARIABLES)
    data = sdecast.prepare_data(data, tmp_path / "b.zarr") if kind == "prepared" else data
    expected = trees.era5(years, 9, 6 if kind == "store" else 1)[trees.VARIABLES].to_dataarray().values.swapaxes(0, 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        series = series_of(data, times_of(data, STANDARD)[1:]).cut(times_of(data, STANDARD)[3])[1]
    assert any("chunks of 100 times" in str(warning.message) for warning in caught) == (kind == "store")
    batches = np.random.default_rng(0).choice(series.windows(series.interval(), 2, "training"), (6, 4))
    with ThreadPoolExecutor(3) as pool:
        found = np.stack(list(pool.map(lambda batch: series.take(batch, 2), batches)))
    assert found.dtype == "f4"
    np.testing.assert_array_equal(found, expected[3 + batches[..., 1:] + np.arange(3)])


def test_a_state_read_on_demand_is_checked_when_it_is_taken(weather, on_disk):
    weather.t850[7, 2, 3] = np.nan
    series = series_of(weather)
    series.take(np.array([[0, 5], [0, 8]]), 1)
    with pytest.raises(ValueError, match=r"'t850' has missing .* at 2021-01-02T18:00"):
        series.take(np.array([[0, 6]]), 1)


def test_statistics_are_those_of_the_period_alone(weather, monkeypatch):
    monkeypatch.setattr("sdecast.data.series.BLOCK", 5000)
    training = series_of(weather.isel(time=[*range(10), *range(13, 40)])).cut(weather.time.values[30])[0]
    mean, std, change = statistics(training, training.windows(6 * HOUR, 1, "training"), training.layout)
    known = weather.to_dataarray().astype("f8").isel(time=slice(30))
    known[:, 10:13] = np.nan
    np.testing.assert_allclose(mean, known.mean("time"), rtol=1e-12)
    np.testing.assert_allclose(std, known.std("time", ddof=1), rtol=1e-10)
    squares = (known.diff("time") ** 2).weighted(np.cos(np.deg2rad(known.lat))).mean(["time", "lat", "lon"])
    np.testing.assert_allclose(change, np.sqrt(squares), rtol=1e-6)


def test_statistics_of_a_long_series_come_from_a_bounded_sample_of_all_of_it(on_disk):
    data = random_runs(0) + xr.DataArray(np.arange(100.0), dims="time")
    series = series_of(data)
    assert sum(map(len, series.sample())) == 64
    mean, _, change = statistics(series, series.windows(HOUR, 1, "training"), series.layout)
    assert mean.mean() == pytest.approx(49.5, abs=2) and change == pytest.approx(3**0.5, rel=0.05)


def test_a_fingerprint_survives_json_and_changes_with_any_value_or_time(weather):
    seen = json.loads(json.dumps(fingerprint(series_of(weather))))
    assert seen == fingerprint(series_of(weather.transpose().isel(lat=slice(None, None, -1))))
    assert seen != fingerprint(series_of(weather.assign_coords(time=weather.time + HOUR)))
    weather.t850[17, 1, 5] += 0.01
    assert seen != fingerprint(series_of(weather))


def test_overlap_tells_the_same_weather_from_another_run_with_the_same_dates():
    data = random_runs(0)
    layout, times = Layout.of(data), times_of(data, STANDARD)
    seen = fingerprint(series_of(data, times[:80]))
    for same in data, data.isel(trajectory=[2]), data.round(2), (data + 0.1 * random_runs(5)).isel(trajectory=1):
        assert overlap(seen, same, layout, times).tolist() == [True] * 80 + [False] * 20
    assert not overlap(seen, data + 0.3 * random_runs(5), layout, times).any()
    tuned = fingerprint(series_of(random_runs(9))) | {"before": seen}
    assert overlap(tuned, data, layout, times).sum() == 80
    assert not any(overlap(seen, random_runs(seed, 20), layout, times).any() for seed in range(1, 6))


def test_overlap_knows_the_last_of_many_runs():
    data = random_runs(0, 200)
    last = data.isel(trajectory=[199])
    assert overlap(fingerprint(series_of(data)), last, Layout.of(data), times_of(data, STANDARD)).all()


def test_overlap_goes_by_dates_where_it_has_no_values_to_compare():
    data = random_runs(0)
    seen = fingerprint(series_of(data, times_of(data, STANDARD)[::2]))
    between = data.isel(time=slice(1, 90, 2))
    assert overlap(seen, between, Layout.of(data), times_of(between, STANDARD)).all()


def test_default_split_holds_out_the_last_tenths(weather):
    times = weather.time.values
    assert Split.of(times) == Split(times[32], times[36])
    assert Split.of(times, test_from=times[20]) == Split(times[18], times[20])
    assert Split.of(times, valid_from=times[30]) == Split(times[30], times[36])


def test_a_spread_of_times_meets_every_hour_of_the_day():
    chosen = spread_evenly(400, 100)
    assert len(set(chosen)) == 100 and np.diff(chosen).max() <= 8
    assert np.bincount(chosen % 4).min() >= 20
