"""Every CF calendar, and monthly data."""

import cftime
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sdecast
from sdecast.config.times import DAY, MONTH, STANDARD, Calendar, end_of, parse_duration, show_duration
from sdecast.data.axes import calendar_of, times_of
from sdecast.data.layout import Layout

from .samples import HOUR, on_calendar, tensor

CALENDARS = ["standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(CALENDARS), st.integers(1, 3000), st.sampled_from(["5h", "30D", "MS", "ME", "YS"]))
def test_regular_dates_lie_evenly_on_the_line_and_come_back(name, year, step):
    dates = xr.date_range(f"{year:04}-01-01", periods=30, freq=step, calendar=name, use_cftime=True).values
    calendar = Calendar.of(dates)
    times = calendar.times(dates)
    assert len(set(np.diff(times))) == 1
    assert calendar.monthly == (step in ("MS", "ME", "YS") or (step, name) == ("30D", "360_day"))
    assert [str(date)[:19].replace("T", " ") for date in calendar.dates(times)] == list(map(str, dates))
    assert [calendar.parse(calendar.show(time), "time") for time in times] == list(times)


def test_dates_and_months_are_read_in_the_datas_calendar():
    days_360 = Calendar("360_day")
    assert days_360.parse("2095-03-01", "time") - days_360.parse("2095-02-30T00:00+01:00", "time") == 25 * HOUR
    assert end_of("2095-02", "end", days_360) + np.timedelta64(1, "s") == days_360.parse("2095-03", "time")
    assert parse_duration("2mo", "lead", days_360) == 60 * DAY and show_duration(parse_duration("3mo", "lead")) == "3mo"
    with pytest.raises(ValueError, match=r"must be a date .* in the noleap calendar"):
        Calendar("noleap").parse("2020-02-29", "time")
    with pytest.raises(ValueError, match="use the 360_day calendar, but the proleptic_gregorian"):
        STANDARD.times(np.array([cftime.Datetime360Day(2021, 1, 1)]))


@pytest.mark.parametrize(("name", "year"), [("360_day", "2095"), ("noleap", "0001"), ("standard", "2400")])
def test_files_of_any_calendar_and_year_are_joined_thinned_and_stored(weather, tmp_path, name, year):
    data = on_calendar(weather, name, f"{year}-02-25")
    data.isel(time=slice(20)).to_netcdf(tmp_path / "a.nc")
    data.isel(time=slice(20, None)).to_netcdf(tmp_path / "b.nc")
    store = sdecast.prepare_data(tmp_path / "*.nc", tmp_path / "a.zarr", every="1d", end=f"{year}-02")
    expected = data.isel(time=(data.time.dt.hour == 0) & (data.time.dt.month == 2))
    assert store.time.dt.day.values.tolist() == expected.time.dt.day.values.tolist()
    np.testing.assert_array_equal(tensor(store), tensor(expected))


@pytest.mark.parametrize("calendar", ["standard", "360"])
def test_months_since_a_date_are_the_calendars_months(weather, tmp_path, calendar):
    attrs = {"units": "months since 1958-1-1 00:00:00", "calendar": calendar}
    weather.assign_coords(time=("time", np.arange(40) + 0.5, attrs)).to_netcdf(tmp_path / "a.nc")
    data = sdecast.open_data(tmp_path / "a.nc")
    assert data.time.dt.month.values.tolist() == (np.arange(40) % 12 + 1).tolist()
    assert set(np.diff(times_of(data, calendar_of(data)))) == {MONTH}


def test_a_mean_dated_at_the_end_of_its_month_belongs_to_that_month(weather, tmp_path):
    edges = xr.date_range("1850-01-01", periods=41, freq="MS", calendar="noleap")
    data = weather.assign_coords(time=("time", edges[1:], {"bounds": "time_bnds"}))
    data["time_bnds"] = ("time", "nbnd"), np.stack([edges[:-1], edges[1:]], 1)
    data.to_netcdf(tmp_path / "a.nc", encoding={"time": {"units": "days since 1850-01-01"}})
    assert sdecast.open_data(tmp_path / "a.nc").time.dt.month.values.tolist() == list(edges[:-1].month)


def test_times_that_cannot_be_read_are_named_and_not_called_damage(weather, tmp_path):
    weather.assign_coords(time=("time", np.arange(40), {"units": "moons since then"})).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match=r"'time', in 'moons since then' .* cannot be read as dates"):
        sdecast.open_data(tmp_path / "a.nc")


def test_monthly_variables_meet_by_month_and_daily_data_are_not_monthly_ones(weather, tmp_path):
    monthly = on_calendar(weather, "standard", step="MS")
    monthly[["z500"]].to_netcdf(tmp_path / "a.nc")
    monthly[["t850"]].assign_coords(time=monthly.time + 14 * DAY).to_netcdf(tmp_path / "b.nc")
    xr.testing.assert_equal(sdecast.open_data(tmp_path), monthly)
    with pytest.raises(ValueError, match="Monthly data are needed"):
        Layout.of(monthly).read(weather)


@pytest.mark.filterwarnings("ignore:'time_vectors' is left out")
@pytest.mark.parametrize(
    ("file", "span", "step", "masked"),
    [
        ("layouts/pr_day_HadGEM2-CC_2095.nc", "2095-01-01T00:00 to 2095-12-30T00:00", DAY, 2),
        ("layouts/hgt.nc", "1958-01 to 1977-02", 12 * MONTH, 0),
        ("ocean/ostia_monthly.nc", "2006-04 to 2010-09", MONTH, 2055),
    ],
)
def test_real_files_have_their_calendars_and_masks(real_data, file, span, step, masked):
    data = sdecast.open_data(real_data / file)
    layout = Layout.of(data)
    times = times_of(data, layout.calendar)
    assert (layout.calendar.span(times), times[-1] - times[-2], (~layout.valid).sum()) == (span, step, masked)
    np.testing.assert_array_equal(layout.calendar.dates(times), data.time)
