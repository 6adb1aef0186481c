"""Dates and durations as people type them."""

import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

Time = str | datetime | np.datetime64
Duration = str | timedelta | np.timedelta64

HOUR, DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")
YEAR_DAYS = 365.2425
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TERM = r"(\d+\.?\d*|\.\d+)\s*(s|min|h|d|w)\s*"
_LONGEST = 100 * 365 * 86_400


def parse_time(value: Time, name: str) -> np.datetime64:
    """A time in UTC. Text must be ISO 8601, since 01/05/2021 has two readings."""
    try:
        if not isinstance(value, str | datetime | np.datetime64):
            raise ValueError
        time = pd.to_datetime(value, format="ISO8601", utc=True)
        if pd.isna(time):
            raise ValueError
        return time.tz_localize(None).as_unit("ns").to_datetime64()
    except ValueError:
        raise ValueError(f"{name} is {value!r}, but must be a date such as 2021-05-01 or 2021-05-01T06:00.") from None


def parse_duration(value: Duration, name: str) -> np.timedelta64:
    """A duration of zero or more, to the nearest second. A bare number is refused, since it has no unit."""
    if isinstance(value, str) and re.fullmatch(f"({_TERM})+", text := value.strip().lower()):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_TERM, text))
    elif isinstance(value, timedelta) or (isinstance(value, np.timedelta64) and value.dtype != "m8"):
        seconds = pd.Timedelta(value).total_seconds()
    else:
        raise ValueError(f"{name} is {value!r}, but must be a duration with a unit, such as 15min, 6h or 5d.")
    if not 0 <= seconds <= _LONGEST:
        raise ValueError(f"{name} is {value!r}, but must be between zero and 100 years.")
    return np.timedelta64(round(seconds), "s")


def commonest_step(times: np.ndarray) -> np.timedelta64:
    """The commonest step between neighbours among two or more times."""
    steps, counts = np.unique(np.diff(np.sort(times)), return_counts=True)
    return steps[counts.argmax()]


def show_time(time: np.datetime64) -> str:
    return str(np.datetime_as_string(time, "s")).removesuffix(":00")


def show_duration(duration: np.timedelta64) -> str:
    seconds = int(duration / np.timedelta64(1, "s"))
    unit = next(unit for unit in ("h", "min", "s") if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def show_span(times: np.ndarray) -> str:
    return " to ".join(map(show_time, np.unique([times.min(), times.max()])))
