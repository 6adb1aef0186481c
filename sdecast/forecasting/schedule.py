"""Lead times and initial times as people type them: lists, and ranges written FIRST..LAST/STEP."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..config.times import STANDARD, Calendar, Duration, parse_duration

MOST_LEADS = 100_000
MOST_INITS = 1_000_000


def parse_leads(leads: Duration | Iterable[Duration], calendar: Calendar = STANDARD) -> np.ndarray:
    """Distinct lead times in rising order, from a list or from text such as "15min,1h..5d,6d..15d/12h".

    A range with no step steps by its first lead, so "1h..5d" is hourly to five days.
    """
    parts, count = [], 0
    for lead in _entries([leads] if isinstance(leads, str) or not isinstance(leads, Iterable) else leads):
        if isinstance(lead, str) and ".." in lead:
            first, last, step = _range_parts(lead)
            ends = [parse_duration(end, f"An end of the range {lead!r}", calendar) for end in (first, last)]
            parts.append(_steps(lead, ends[0], ends[1], step or first, MOST_LEADS, calendar))
        else:
            parts.append(np.array([parse_duration(lead, "A lead time", calendar)]))
        if (count := count + len(parts[-1])) > MOST_LEADS:
            raise ValueError(f"More than {MOST_LEADS:,} lead times were given. Ask for fewer.")
    if not parts:
        raise ValueError("No lead time was given. Give some, such as 1h,6h,5d or 1h..5d.")
    return np.unique(np.concatenate(parts))


def parse_inits(texts: Iterable[str], available: np.ndarray, calendar: Calendar = STANDARD) -> np.ndarray:
    """Distinct initial times in rising order. A range with no step takes all the `available` times in it."""
    parts = []
    for text in _entries(texts):
        if ".." not in text:
            parts.append(np.array([calendar.parse(text, "--init")]))
            continue
        *ends, step = _range_parts(text)
        first, last = (calendar.parse(end, f"An end of the range {text!r}") for end in ends)
        if step:
            parts.append(_steps(text, first, last, step, MOST_INITS, calendar))
        else:
            parts.append(available[(first <= available) & (available <= last)])
        if not len(parts[-1]):
            raise ValueError(f"The data, from {calendar.span(available)}, have no time in the range {text!r}.")
    if not parts:
        raise ValueError("--init is empty. Give a date such as 2021-05-01T06:00.")
    return np.unique(np.concatenate(parts))


def _entries(values: Iterable) -> Iterable:
    for value in values:
        yield from filter(None, map(str.strip, value.split(","))) if isinstance(value, str) else [value]


def _range_parts(text: str) -> tuple[str, str, str]:
    first, _, rest = text.partition("..")
    last, _, step = rest.partition("/")
    if last.startswith("."):  # "1h...5d" would otherwise end at half a day.
        raise ValueError(f"The range {text!r} has three dots. Write two, as in 1h..5d.")
    return first.strip(), last.strip(), step.strip()


def _steps(text: str, first: Any, last: Any, step: str, most: int, calendar: Calendar) -> np.ndarray:
    stride = parse_duration(step, f"The step of the range {text!r}", calendar)
    if not stride:
        raise ValueError(f"The range {text!r} needs a step of at least one second, as in 0h..5d/6h.")
    if last < first:
        raise ValueError(f"The range {text!r} ends before it starts.")
    if (count := (last - first) // stride + 1) > most:
        raise ValueError(f"The range {text!r} holds {count:,} times, and the limit is {most:,}. Give a longer step.")
    return first + np.arange(count) * stride
