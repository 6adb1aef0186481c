"""Scoring a model's forecasts against data, beside persistence and climatology."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from ..checks import check_count, check_seed
from ..data.layout import times_of
from ..data.series import at_times, spread_evenly
from ..forecasting.ensemble import run_ensembles
from ..model import Model
from ..nets.stepping import Stepping
from ..sizes import require_memory
from ..times import HOUR, Duration, Time, parse_leads, parse_time, show_duration, show_span, show_time
from .scores import ensemble_terms, finalise, gaussian_terms

FORECASTS = ("model", "persistence", "climatology")
USUAL_LEADS = np.array([1, 3, 6, 12, 24, 48, 72]) * HOUR


def score(
    model: Model,
    data: xr.Dataset,
    leads: Duration | Iterable[Duration] | None = None,
    members: int = 8,
    seed: int = 0,
    start: Time | None = None,
    end: Time | None = None,
    max_starts: int = 100,
    dt: Duration | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Forecast from the times of `data` and score against its later times, one initial time after another.

    Args:
        leads: By default, those of 1, 3, 6, 12, 24, 48 and 72 hours that the data can verify.
        start, end: The first and last initial time. By default, the model's test period.
        max_starts: If there are more starts (initial times times trajectories), a spread of the times is scored.
        members, seed, dt, progress: As for `Model.forecast`.

    Returns:
        `rmse`, `crps` and `spread_skill` over (forecast, channel, prediction_timedelta), area-weighted and in physical
        units, and the number of `starts` behind each lead. Climatology is the normal distribution with the training
        period's mean and standard deviation in each cell.
    """
    check_count("members", members, least=2)
    check_count("max_starts", max_starts)
    check_seed(seed)
    times, stepping = times_of(data), model.stepping_for(dt=dt)
    if data.sizes.get("number", 1) > 1:
        raise ValueError("The data hold an ensemble, but scores need one truth. Select one entry of 'number'.")
    runs = data.sizes.get("trajectory", 1)
    initial_times = _period(model, data, start, end)
    lead_times = _verifiable_leads(leads, model.interval, initial_times, times)
    size = 4 * np.prod((runs, members, len(lead_times), *model.layout.shape), dtype=float)
    require_memory(size, f"{runs * members:,} members x {len(lead_times):,} leads", "Ask for fewer members or leads.")

    verifiable = np.isin(initial_times[:, None] + lead_times, times)
    usable = np.flatnonzero(verifiable.any(1))
    chosen = usable[spread_evenly(len(usable), max(1, max_starts // max(1, runs)))]
    chosen = np.union1d(chosen, verifiable.argmax(0)[~verifiable[chosen].any(0)])  # Every lead keeps a start.

    sums = np.zeros((len(FORECASTS), len(lead_times), 3, len(model.layout.channels)))
    for row in tqdm(chosen, desc="scoring", unit="time", disable=None if progress else True):
        due = verifiable[row]
        sums[:, due] += _terms(model, data, initial_times[row], lead_times[due], members, seed, stepping)
    counts = runs * verifiable[chosen].sum(0)

    dims = ("forecast", "prediction_timedelta", "channel")
    scores = xr.Dataset(
        {name: (dims, values) for name, values in finalise(sums / counts[:, None, None]).items()},
        {
            "forecast": list(FORECASTS),
            "channel": model.layout.channels,
            "unit": ("channel", model.layout.units),
            "prediction_timedelta": lead_times,
            "starts": ("prediction_timedelta", counts),
            "time": initial_times[chosen],
        },
        {"members": members, "seed": seed, "dt_hours": stepping.hours, "available_times": len(usable)},
    )
    return scores.transpose("forecast", "channel", ...)


def _period(model: Model, data: xr.Dataset, start: Time | None, end: Time | None) -> np.ndarray:
    """The data's times from `start` to `end`, rising."""
    times, test_from = np.sort(times_of(data)), model.split.test_from
    last = times[-1] if end is None else parse_time(end, "end")
    first = test_from if start is None else parse_time(start, "start")
    if start is None and "trajectory" in data.dims and times[-1] < test_from:
        first = times[0]  # A simulation's dates are nominal, so another run may well end before the test period.
    chosen = times[(first <= times) & (times <= last)]
    if not len(chosen):
        whose = ", where the model's test period starts," if start is None else ""
        raise ValueError(
            f"The data run from {show_span(times)}, with no time from {show_time(first)}{whose} to {show_time(last)}. "
            "Choose another start or end."
        )
    if chosen[0] < test_from:
        warnings.warn(
            f"Scoring starts at {show_time(chosen[0])}, before the model's test period ({show_time(test_from)}). "
            "If it was trained or validated on these data, the scores are too good.",
            stacklevel=3,
        )
    return chosen


def _verifiable_leads(
    leads: Duration | Iterable[Duration] | None, interval: np.timedelta64, initial_times: np.ndarray, times: np.ndarray
) -> np.ndarray:
    wanted = parse_leads([interval, *USUAL_LEADS] if leads is None else leads)
    if wanted[0] == 0 * HOUR:
        raise ValueError("A lead of zero is the initial state, and has no score. Leave it out.")
    found = np.array([np.isin(initial_times + lead, times).any() for lead in wanted])
    if not (found.any() if leads is None else found.all()):
        raise ValueError(
            f"A lead of {show_duration(wanted[~found][0])} cannot be scored: the data hold no state that long after "
            f"any initial time from {show_span(initial_times)}."
        )
    return wanted[found]


def _terms(
    model: Model, data: xr.Dataset, time: np.datetime64, leads: np.ndarray, members: int, seed: int, stepping: Stepping
) -> np.ndarray:
    """The terms of one initial time, (forecast, lead, term, channel), summed over trajectories."""
    starts = model.starts(at_times(data, np.array([time])))
    truths = torch.from_numpy(model.layout.read(at_times(data, time + leads))[:, 0])
    ensembles = torch.from_numpy(run_ensembles(model.dynamics, starts, leads, members, seed, stepping))
    weights, climate = torch.from_numpy(model.layout.grid.weights()), model.climate()
    terms = [
        [
            (
                ensemble_terms(ensemble[:, lead], truth[lead], weights),
                ensemble_terms(torch.from_numpy(start.states), truth[lead], weights),
                gaussian_terms(*climate, truth[lead], weights),
            )
            for lead in range(len(leads))
        ]
        for start, ensemble, truth in zip(starts, ensembles, truths, strict=True)
    ]
    return np.sum(terms, 0).swapaxes(0, 1)
