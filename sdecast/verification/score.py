"""Scoring forecasts against data, beside persistence and climatology."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..config.checks import check_choice, check_count
from ..config.times import HOUR, Duration, Time, show_span
from ..data.axes import LEAD
from ..model.model import Model
from ..storage import ranks
from ..storage.sizes import require_memory
from .cases import PERIODS, Leads
from .channels import coordinates
from .diagnostics import Diagnostics
from .forecasts import ModelForecasts, StoredForecasts
from .published import published_tables
from .sums import Scoring
from .tally import Tally, tally_on_all_ranks

DEFAULT_MEMBERS = 8
BYTES_PER_VALUE = 40  # an ensemble's float32, and the float64 copies and indices that sorting it takes
ABSURD = 20  # times the worst error of persistence


def score(
    model: Model | xr.Dataset,
    data: xr.Dataset,
    leads: Leads | None = None,
    members: int | None = None,
    seed: int = 0,
    start: Time | None = None,
    end: Time | None = None,
    max_starts: int = 100,
    method: str | None = None,
    dt: Duration | None = None,
    progress: bool = False,
    period: str = "test",
    place: Sequence[float] | None = None,
    variables: Sequence[str] | None = None,
) -> xr.Dataset:
    """Score a model's forecasts, or stored ones, against `data`. Under torchrun, every process must call it.

    Args:
        model: A model, which forecasts from the times of `data`, or a dataset of forecasts from any source.
        leads: By default, those that the data can verify: of 1, 3, 6, 12, 24, 48 and 72 hours, or of those stored.
        members, seed, method, dt: As for `Model.forecast`, with 8 members by default. Only for a model.
        start, end: The first and last initial time. By default, those of `period`, or all that are stored.
        max_starts: If there are more starts (initial times times trajectories), an even spread of them is scored.
        period: "test", or "validation", which reads nothing of the test period. A simulation that the model was not
            trained on is test data from its first time on.
        place: Where the plume is taken: (latitude, longitude), or (y, x).
        variables: Those of the stored forecasts to score. By default, all that the data hold.

    Returns:
        `rmse`, `crps`, `spread_skill` and `bias` over (forecast, channel, prediction_timedelta), area-weighted and in
        physical units, each with a 95% interval as NAME_low and NAME_high; the same in the convention of Andrae et
        al.; rank histograms, spectra, one forecast's maps, and the diagnostics. docs/verification.md lists them all.
    """
    check_count("max_starts", max_starts)
    check_choice("period", period, PERIODS)
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"The data must be an xarray Dataset, not {type(data).__name__}.")
    if data.sizes.get("number", 1) > 1:
        raise ValueError("The data hold an ensemble, but scores need one truth. Select one entry of 'number'.")
    source: ModelForecasts | StoredForecasts
    if isinstance(model, Model):
        _refuse("A model is scored on all its variables", variables=variables)
        members = DEFAULT_MEMBERS if members is None else members
        source = ModelForecasts(model, data, members, seed, model.stepping_for(method, dt))
    elif isinstance(model, xr.Dataset):
        _refuse("Stored forecasts are scored as they are", members=members, seed=seed or None, method=method, dt=dt)
        source = StoredForecasts(model, data, variables)
    else:
        raise TypeError(f"model must be a Model or an xarray Dataset of forecasts, not {type(model).__name__}.")
    size = BYTES_PER_VALUE * float(source.members) * math.prod(source.layout.shape)
    require_memory(size, f"Scoring {source.members:,} members at one lead", "Ask for fewer members or variables.")

    cases = source.cases(leads, period, start, end, max_starts)
    overlap = _overlap(*source.overlap(cases), expected=period == "validation")
    scoring = Scoring(source, cases, place)
    diagnostics = Diagnostics(model, data, cases) if isinstance(model, Model) and model.dynamics.continuous else None

    def work(tally: Tally) -> None:
        scoring.add(tally, progress)
        if diagnostics:
            diagnostics.add(tally)

    tally = tally_on_all_ranks(work)
    contents = (
        coordinates(source.layout) | scoring.variables(tally) | (diagnostics.variables(tally) if diagnostics else {})
    )
    attrs = source.attrs | {
        "members": source.members,
        "scored_starts": len(cases),
        "available_starts": cases.available,
        "overlap": overlap,
        "climatology": scoring.climatology.description,
    }
    if isinstance(model, Model):
        attrs["interval_hours"] = model.interval / HOUR
    scores = xr.Dataset(contents | {"published_as": ("channel", published_tables(source.layout))}, attrs=attrs)
    if isinstance(source, StoredForecasts):
        _warn_if_absurd(scores)
    return scores.set_coords(["unit", "pooled_in", "published_as", "starts", "blocks"])


def _refuse(reason: str, **settings: Any) -> None:
    if given := [name for name, value in settings.items() if value is not None]:
        raise ValueError(f"{reason}. Leave out {' and '.join(given)}.")


def _overlap(trained: np.ndarray, validated: np.ndarray, expected: bool) -> str:
    """What to tell the reader about scored times that the model has seen. It is a warning too, unless `expected`."""
    if len(trained):
        message = f"The scored times overlap training ({show_span(trained)}), so the scores are too good."
    elif len(validated):
        message = f"The scored times overlap validation ({show_span(validated)}), which helped to choose the model."
    else:
        return ""
    if (len(trained) or not expected) and ranks.rank() == 0:
        warnings.warn(message, stacklevel=3)
    return message


def _warn_if_absurd(scores: xr.Dataset) -> None:
    """Catch another unit, which attributes cannot do if they are absent or wrong."""
    best = scores["rmse"].sel(forecast="model").min(LEAD).values
    yardstick = scores["rmse"].sel(forecast="persistence").max(LEAD).values
    for index in np.flatnonzero((best > ABSURD * yardstick) & (yardstick > 0))[: int(ranks.rank() == 0)]:
        warnings.warn(
            f"The forecasts of {str(scores['channel'].values[index])!r} are {best[index] / yardstick[index]:.0f} times "
            "as far from the data as persistence is. Check their unit.",
            stacklevel=3,
        )
