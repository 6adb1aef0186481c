"""Recognising the data that a model was trained on, from a small record."""

import base64
import hashlib
from typing import Any

import numpy as np
import xarray as xr

from ..config.times import USUAL
from .axes import at_times, spread_evenly, times_of
from .layout import Layout
from .series import Series

POINTS, STATES = 16, 48  # the values kept of each state, and the states to aim for, with two or more of every run
ALIKE = 0.5  # standard deviations: two analyses of one day are far closer, and unrelated states lie 1.4 apart
SAME = 0.05  # for simulations, whose copies match to rounding, and whose many runs would meet ALIKE by chance
COMPARED = 3  # times


def fingerprint(series: Series) -> dict[str, Any]:
    """A checksum of the times and states (of a sample, if they are many), and a few values of a few states."""
    calendar, nanoseconds = series.layout.calendar, series.times.astype("M8[s]").astype(np.int64) * 10**9
    digest = hashlib.sha256(nanoseconds.tobytes() + str(series.runs).encode())
    for block in series.sample():
        digest.update(block.tobytes())
    runs, last = series.runs, len(series.times) - 1
    indices = np.union1d(spread_evenly(last + 1, max(2, STATES // runs)), last)
    probes = [_points(series.at(run, time)) for time in series.times[indices] for run in range(runs)]
    record = {
        "sha256": digest.hexdigest(),
        "first": calendar.show(series.times[0]),
        "last": calendar.show(series.times[-1]),
        "probe_times": ",".join(map(calendar.show, series.times[indices])),
        "probes": base64.b64encode(np.array(probes, "<f4").tobytes()).decode(),
    }
    return record if calendar.name == USUAL else record | {"calendar": calendar.name}


def overlap(seen: dict[str, Any], data: xr.Dataset, layout: Layout, times: np.ndarray) -> np.ndarray:
    """Which of `times` of `data` hold weather that the fingerprint `seen` covers, as a mask. `layout` is the model's.

    Those are the times in its period, unless the values show `data` to be another run with the same dates.
    The entry "before" may hold the fingerprint of a model that training started from.
    """
    found = _overlap(seen, data, layout, times)
    return found | overlap(seen["before"], data, layout, times) if seen.get("before") else found


def _overlap(seen: dict[str, Any], data: xr.Dataset, layout: Layout, times: np.ndarray) -> np.ndarray:
    calendar = layout.calendar
    if seen.get("calendar", USUAL) != calendar.name:
        return np.zeros(len(times), bool)
    inside = (times >= calendar.parse(seen["first"], "first")) & (times <= calendar.parse(seen["last"], "last"))
    probed = np.array([calendar.parse(time, "probe_times") for time in seen["probe_times"].split(",")])
    if not inside.any():
        return inside
    ours = np.frombuffer(base64.b64decode(seen["probes"]), "<f4").reshape(len(probed), -1, POINTS).astype(np.float64)
    spread = ours.std((0, 1))
    if not (varying := spread > 0).any():
        return inside
    compared, theirs = [], []
    for index in np.flatnonzero(np.isin(probed, times_of(data, calendar)))[:COMPARED]:
        try:
            theirs.append(_points(layout.read(at_times(data, probed[index : index + 1], calendar))).reshape(-1, POINTS))
        except ValueError:  # A state that cannot be read is no evidence.
            continue
        compared.append(index)
    if not compared:
        return inside
    ours, others = (each[..., varying] / spread[varying] for each in (ours[compared], np.array(theirs)))
    limit = SAME if "trajectory" in data.dims or all(layout.grid.periodic) else ALIKE
    return inside & any(np.square(run[:, None] - ours).mean((0, 2)).min() < limit**2 for run in others.swapaxes(0, 1))


def _points(states: np.ndarray) -> np.ndarray:
    """POINTS fixed, scattered values of each state in (..., channel, y, x). Those under a mask are 0."""
    steps = np.arange(1, POINTS + 1)[:, None] * np.sqrt([2, 3, 5]) % 1
    return np.nan_to_num(states[..., *(steps * states.shape[-3:]).astype(int).T])
