"""Scoring forecasts against data, beside persistence and climatology."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..config.checks import check_choice, check_count
from ..config.times import Duration, Time
from ..data.axes import LEAD
from ..data.conventions import as_data
from ..data.names import identify, split_names
from ..data.static import static_fields, static_of
from ..model.model import Model
from ..storage import ranks
from ..storage.sizes import require_memory
from .area import Area
from .cases import Cases, Choice, Leads
from .channels import channels_named, coordinates
from .diagnostics import Diagnostics
from .events import Events, Thresholds
from .example import Example
from .forecasts import Forecasts, ModelForecasts
from .published import published_tables
from .stored import StoredForecasts
from .sums import Sums
from .tally import Tally, tally_on_all_ranks

PERIODS = ("test", "validation")
DEFAULT_MEMBERS = 8
BYTES_PER_VALUE = 40  # an ensemble's float32, and the float64 copies and indices that sorting it takes
ABSURD = 20  # times the worst error of persistence
_COORDINATES = ("unit", "pooled_in", "published_as", "starts", "blocks", "event_channel", "latitude", "longitude")


def score(
    model: Model | xr.Dataset | Sequence[xr.Dataset],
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
    region: Sequence[float] | None = None,
    above: Thresholds | None = None,
    below: Thresholds | None = None,
) -> xr.Dataset:
    """Score a model's forecasts, or stored ones, against `data`. Under torchrun, every process must call it.

    Args:
        model: A model, which forecasts from the times of `data`, or a dataset of forecasts from any source. Several
            datasets may divide the forecasts by start, lead, member or variable.
        leads: By default, those that the data can verify: of 1, 3, 6, 12, 24, 48 and 72 hours, or of those stored.
        members, seed, method, dt: As for `Model.forecast`, with 8 members by default. Only for a model.
        start, end: The first and last initial time. By default, those of `period`, or all that are stored.
        max_starts: If there are more starts (initial times times trajectories), an even spread of them is scored.
        period: "test", or "validation", which reads nothing of the test period. A simulation that the model was not
            trained on is test data from its first time on.
        place: Where the plume is taken: (latitude, longitude), or (y, x).
        variables: Those to score. By default, all that the data hold too.
        region: Score only the cells within (south, north, west, east), or on a plane between two y and two x.
        above, below: Thresholds for Brier scores, in the units of `data`, such as {"t2m": [300, 305]}.

    Returns:
        `rmse`, `crps`, `spread_skill`, `bias` and `acc` over (forecast, channel, prediction_timedelta), area-weighted
        and in physical units, each with a 95% interval as NAME_low and NAME_high; `brier` for each event; rank
        histograms, spectra, one forecast's maps, and the diagnostics. docs/verification.md lists them all.
    """
    check_count("max_starts", max_starts)
    check_choice("period", period, PERIODS)
    data = as_data(data)
    if data.sizes.get("number", 1) > 1:
        raise ValueError("The data hold an ensemble, but scores need one truth. Select one entry of 'number'.")
    forecasts: Forecasts
    if isinstance(model, Model):
        members = DEFAULT_MEMBERS if members is None else members
        forecasts = ModelForecasts(model, data, members, seed, model.stepping_for(method, dt))
    else:
        _refuse("Stored forecasts are scored as they are", members=members, seed=seed or None, method=method, dt=dt)
        forecasts = StoredForecasts(_datasets(model), data, variables)
    layout = forecasts.layout
    size = BYTES_PER_VALUE * float(forecasts.members) * math.prod(layout.shape)
    require_memory(size, f"Scoring {forecasts.members:,} members at one lead", "Ask for fewer members or variables.")

    names = split_names(variables or (), layout.channels) if isinstance(model, Model) else []
    shown = [layout.channels[channel] for name in names for channel in channels_named(layout, name)]
    area = Area(layout, region, forecasts.attrs.get("boundary_cells", 0))
    events = Events(layout, forecasts.data, above or {}, below or {})
    if shown and (others := {layout.channels[channel] for channel in events.channels} - set(shown)):
        raise ValueError(f"above or below names {min(others)!r}, which variables leaves out. Add it there.")
    cases = forecasts.cases(Choice(leads, period, start, end, max_starts))
    overlap = _overlap(forecasts, cases, expected=period == "validation")
    example = Example(cases, area, place)
    sums = Sums(forecasts, cases, area, events, example)
    diagnostics = Diagnostics.of(model, forecasts.data, cases, area) if isinstance(model, Model) else None

    def work(tally: Tally) -> None:
        sums.add(tally, progress)
        if diagnostics:
            diagnostics.add(tally)

    tally = tally_on_all_ranks(work)
    contents = coordinates(layout) | area.variables() | sums.variables(tally) | example.variables(tally)
    contents |= diagnostics.variables(tally) if diagnostics else {}
    contents |= {"published_as": ("channel", published_tables(layout))} | _land(model, forecasts)
    attrs = forecasts.attrs | {
        "members": forecasts.members,
        "scored_starts": len(cases),
        "available_starts": cases.available,
        "initial_times": layout.calendar.span(cases.times),
        "overlap": overlap,
        "climatology": sums.climatology.description,
    }
    if region is not None:
        attrs["region"] = [float(bound) for bound in region]
    scores = xr.Dataset(contents, attrs=attrs).set_coords([name for name in _COORDINATES if name in contents])
    if not isinstance(model, Model):
        _warn_if_absurd(scores)
    return _only(scores, shown) if shown else scores


def _datasets(forecasts: Any) -> Sequence[xr.Dataset]:
    listed = forecasts if isinstance(forecasts, list | tuple) else [forecasts]
    if not listed or not all(isinstance(each, xr.Dataset) for each in listed):
        kind = type(forecasts).__name__
        raise TypeError(f"model must be a Model, or one or more xarray Datasets of forecasts, not {kind}.")
    return listed


def _refuse(reason: str, **settings: Any) -> None:
    if given := [name for name, value in settings.items() if value is not None]:
        raise ValueError(f"{reason}. Leave out {' and '.join(given)}.")


def _overlap(forecasts: Forecasts, cases: Cases, expected: bool) -> str:
    """What to tell the reader about scored times that the model has seen. It is a warning too, unless `expected`."""
    (trained, validated), span = forecasts.overlap(cases), forecasts.layout.calendar.span
    if len(trained):
        message = f"The scored times overlap training ({span(trained)}), so the scores are too good."
    elif len(validated):
        message = f"The scored times overlap validation ({span(validated)}), which helped to choose the model."
    else:
        return ""
    if (len(trained) or not expected) and ranks.rank() == 0:
        warnings.warn(message, stacklevel=3)
    return message


def _land(model: object, forecasts: Forecasts) -> dict[str, Any]:
    """The land-sea mask of the data, or else of the model, from which maps take their coastlines."""
    data, layout = forecasts.data, forecasts.layout
    others = [name for name in static_fields(data) if identify(name)[0] != "lsm"]
    masks = list(static_of(data.drop_vars(others), layout.grid, used=np.zeros(layout.grid.shape, bool))[1])
    if isinstance(model, Model):
        masks += [values for name, values in model.static_fields().items() if identify(name)[0] == "lsm"]
    if not masks:
        return {}
    return {"land": (("y", "x"), masks[0] > (masks[0].min() + masks[0].max()) / 2)}


def _only(scores: xr.Dataset, fields: list[str]) -> xr.Dataset:
    """The part about these channels, with each pooled variable that they make up."""
    fields, pooled_in = list(dict.fromkeys(fields)), scores["pooled_in"].to_series()
    pools = [pool for pool in pooled_in.unique() if pool and set(pooled_in.index[pooled_in == pool]) <= set(fields)]
    scores = scores.sel(channel=fields + pools, field=fields)
    scores["pooled_in"] = scores["pooled_in"].where(scores["pooled_in"].isin(pools), "")
    return scores


def _warn_if_absurd(scores: xr.Dataset) -> None:
    """Catch another unit, which attributes cannot do if they are absent or wrong."""
    best = scores["rmse"].sel(forecast="model").min(LEAD).values
    yardstick = scores["rmse"].sel(forecast="persistence").max(LEAD).values
    absurd = np.flatnonzero((best > ABSURD * yardstick) & (yardstick > 0))
    if len(absurd) and ranks.rank() == 0:
        name, times = str(scores["channel"].values[absurd[0]]), best[absurd[0]] / yardstick[absurd[0]]
        warnings.warn(
            f"The forecasts of {name!r} are {times:.0f} times as far from the data as persistence is. "
            "Check their unit.",
            stacklevel=3,
        )
