"""Dates and durations: as people type them, as files hold them, and as points on one even line.

Inside sdecast a time is a datetime64[s] on a line on which every step of the data has one length, so that times and
leads add up in any calendar. A `Calendar` leads from dates to that line and back. For the usual calendar, and data
that are not monthly, a time is simply its date.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

import cftime
import numpy as np
import pandas as pd

Time = str | datetime | np.datetime64 | cftime.datetime
Duration = str | timedelta | np.timedelta64

EPOCH = np.datetime64("2000-01-01", "s")  # the same date in every calendar
SECOND, HOUR, DAY = np.timedelta64(1, "s"), np.timedelta64(1, "h"), np.timedelta64(1, "D")
YEAR_DAYS = 365.2425
MONTH = round(YEAR_DAYS * 86_400 / 12) * SECOND
USUAL = "proleptic_gregorian"  # NumPy's calendar

_SINCE_EPOCH = "seconds since 2000-01-01"
_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366, "julian": 365.25}
_NANOSECOND_RANGE = np.datetime64("1678-01-01"), np.datetime64("2262-01-01")
_STAMP_SLACK = 3 * 86_400  # seconds by which the dates of monthly data may wander within their months
_DATE = r"(\d{4})(?:[-/]?(\d\d?)(?:[-/]?(\d\d?))?)?([T ].*)?"
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TERM = r"(\d+\.?\d*|\.\d+)\s*(s|min|h|d|w|mo)\s*"
_LONGEST = 100 * YEAR_DAYS * 86_400


@dataclass(frozen=True)
class Calendar:
    """One of CF's calendars, by cftime's name for it.

    Attributes:
        stamp: For monthly data, where their dates lie in a month: a share of its length, plus some seconds.
            Each month is then one MONTH long on the line, and any date in it stands for the month.
    """

    name: str = USUAL
    stamp: tuple[float, int] | None = None

    @classmethod
    def of(cls, dates: np.ndarray) -> "Calendar":
        """The calendar of an array of datetime64 or cftime dates."""
        name = getattr(dates[0], "calendar", USUAL)
        if name == "standard" and dates.min().year > 1582:  # From then on, the two agree.
            name = USUAL
        plain = cls(name)
        seconds = np.unique(plain._seconds(dates))
        if len(seconds) < 2 or np.diff(seconds).min() < 28 * 86_400:
            return plain
        months = plain._months(seconds)
        offsets = {share: seconds - cls(name, (share, 0))._stamps(months) for share in (0.0, 0.5, 1.0)}
        share = min(offsets, key=lambda share: (np.ptp(offsets[share]), np.abs(offsets[share]).max()))
        if np.ptp(offsets[share]) > _STAMP_SLACK:
            return plain
        return cls(name, (share, round(np.median(offsets[share]))))

    @property
    def monthly(self) -> bool:
        return self.stamp is not None

    @property
    def year(self) -> np.timedelta64:
        """The length of a year on the line."""
        days = YEAR_DAYS if self.monthly else _YEAR_DAYS.get(self.name, YEAR_DAYS)
        return round(days * 86_400) * SECOND

    @property
    def year_hours(self) -> float:
        return float(self.year / HOUR)

    def clock(self, times: np.ndarray) -> np.ndarray:
        """The UTC hour of the day, which is 0 for monthly data, and the hour of the year: (time, 2)."""
        hours = (times - EPOCH) / HOUR
        of_day = np.zeros_like(hours) if self.monthly else hours % 24
        return np.stack([of_day, hours % self.year_hours], -1)

    def times(self, dates: np.ndarray) -> np.ndarray:
        """Where `dates`, which are datetime64 or cftime objects, lie on the line."""
        if dates.size and not self._takes(theirs := getattr(dates.flat[0], "calendar", USUAL)):
            raise ValueError(
                f"The data use the {theirs} calendar, but the {self.name} calendar is needed. "
                "Convert them, as with xarray's convert_calendar."
            )
        seconds = self._seconds(dates)
        return EPOCH + (self._months(seconds) * MONTH if self.monthly else seconds * SECOND)

    def dates(self, times: np.ndarray) -> np.ndarray:
        """The dates of `times`, as xarray would decode them: datetime64[ns] if they fit, and else cftime objects."""
        since = np.asarray(times).astype("M8[s]") - EPOCH
        if self.monthly:
            months, rest = since // MONTH, since % MONTH / MONTH
            this, following = self._stamps(months), self._stamps(months + 1)
            since = np.rint(this + rest * (following - this)).astype(np.int64) * SECOND
        dates, (first, last) = np.asarray(EPOCH + since), _NANOSECOND_RANGE
        if self.name == USUAL and ((first <= dates) & (dates < last)).all():
            return dates.astype("M8[ns]")
        return np.asarray(cftime.num2date(since // SECOND, _SINCE_EPOCH, self.name))

    def parse(self, value: Time, name: str) -> np.datetime64:
        """The time of a date in UTC. Text must be ISO 8601, since 01/05/2021 has two readings."""
        try:
            if not isinstance(value, Time):
                raise ValueError
            text = value.isoformat() if isinstance(value, datetime | cftime.datetime) else str(value)
            if not (match := re.fullmatch(_DATE, text.strip())):
                raise ValueError
            year, month, day = (int(part or 1) for part in match.groups()[:3])
            # Pandas knows only the usual calendar, so it reads the time of day on a date that all of them have.
            on_epoch = pd.to_datetime(f"2000-01-01{match[4] or ''}", format="ISO8601", utc=True)
            of_day = on_epoch.tz_localize(None).to_pydatetime() - datetime(2000, 1, 1)
            date = cftime.datetime(year, month, day, calendar=self.name) + of_day
        except ValueError:
            where = "" if self.name == USUAL else f", in the {self.name} calendar"
            raise ValueError(
                f"{name} is {value!r}, but must be a date such as 2021-05-01 or 2021-05-01T06:00{where}."
            ) from None
        return self.times(np.array([date]))[0]

    def show(self, time: np.datetime64) -> str:
        """Text that `parse` reads back."""
        (date,) = self.dates(np.array([time]))
        text = date.isoformat() if isinstance(date, cftime.datetime) else str(np.datetime_as_string(date, "s"))
        if self.monthly and not (time - EPOCH) % MONTH:
            return text[: len("YYYY-MM")]
        return text.removesuffix(":00")

    def span(self, times: np.ndarray) -> str:
        return " to ".join(map(self.show, np.unique([times.min(), times.max()])))

    def _takes(self, name: str) -> bool:
        """The standard calendar names some days before 1582 otherwise, but they are the same days."""
        return name == self.name or {name, self.name} == {USUAL, "standard"}

    def _seconds(self, dates: np.ndarray) -> np.ndarray:
        """The whole seconds from EPOCH to each of `dates`."""
        if dates.dtype.kind == "M":
            return (dates.astype("M8[ms]") + np.timedelta64(500, "ms") - EPOCH) // SECOND
        if not dates.size:
            return np.zeros(dates.shape, np.int64)
        return np.rint(cftime.date2num(dates, _SINCE_EPOCH, dates.flat[0].calendar)).astype(np.int64)

    def _months(self, seconds: np.ndarray) -> np.ndarray:
        """The month that holds each moment, counted from EPOCH."""
        dates = cftime.num2date(np.ravel(seconds), _SINCE_EPOCH, self.name)
        months = [12 * (date.year - 2000) + date.month - 1 for date in dates]
        return np.array(months, np.int64).reshape(np.shape(seconds))

    def _stamps(self, months: np.ndarray) -> np.ndarray:
        """The seconds from EPOCH to the date that monthly data give to each of `months`."""
        share, offset = self.stamp or (0, 0)
        starts, ends = self._starts(months), self._starts(months + 1)
        return starts + share * (ends - starts) + offset

    def _starts(self, months: np.ndarray) -> np.ndarray:
        years_and_months = (divmod(int(month), 12) for month in np.ravel(months))
        dates = [cftime.datetime(2000 + year, month + 1, 1, calendar=self.name) for year, month in years_and_months]
        return self._seconds(np.array(dates)).reshape(np.shape(months))


STANDARD = Calendar()


def end_of(value: Time, name: str, calendar: Calendar) -> np.datetime64:
    """The last second that `value` covers. Text that names only a year, a month or a day counts whole."""
    time = calendar.parse(value, name)
    if not isinstance(value, str) or not (match := re.fullmatch(_DATE, value.strip())) or match[4]:
        return time
    year, month = int(match[1]), int(match[2] or 12)
    following = time + DAY if match[3] else calendar.parse(f"{year + month // 12:04}-{month % 12 + 1}", name)
    return following - SECOND


def parse_duration(value: Duration, name: str, calendar: Calendar = STANDARD) -> np.timedelta64:
    """A duration of zero or more, to the nearest second. A bare number is refused, since it has no unit."""
    units = _UNIT_SECONDS | {"mo": calendar.year / SECOND / 12}
    if isinstance(value, str) and re.fullmatch(f"({_TERM})+", text := value.strip().lower()):
        seconds = sum(float(number) * units[unit] for number, unit in re.findall(_TERM, text))
    elif isinstance(value, np.timedelta64) and value.dtype in ("m8[M]", "m8[Y]"):
        seconds = value / np.timedelta64(1, "M") * units["mo"]
    elif isinstance(value, timedelta) or (isinstance(value, np.timedelta64) and value.dtype != "m8"):
        seconds = pd.Timedelta(value).total_seconds()
    else:
        raise ValueError(f"{name} is {value!r}, but must be a duration with a unit, such as 15min, 6h, 5d or 3mo.")
    if not 0 <= seconds <= _LONGEST:
        raise ValueError(f"{name} is {value!r}, but must be between zero and 100 years.")
    return round(seconds) * SECOND


def show_duration(duration: np.timedelta64) -> str:
    if duration and not duration % MONTH:
        return f"{duration // MONTH}mo"
    seconds = int(duration / SECOND)
    unit = next(unit for unit in ("h", "min", "s") if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def commonest_step(times: np.ndarray) -> np.timedelta64:
    """The commonest step between neighbours among two or more times."""
    steps, counts = np.unique(np.diff(np.sort(times)), return_counts=True)
    return steps[counts.argmax()]
