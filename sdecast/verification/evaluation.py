"""Scoring forecasts against data, beside persistence and climatology, one start and lead at a time."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from tqdm import tqdm

from .. import ranks
from ..checks import check_count
from ..data.series import Series
from ..model import Model
from ..sizes import require_memory
from ..times import HOUR, Duration, Time, show_span
from .cases import PERIODS, Cases, Leads
from .channels import coordinates, pooling
from .diagnostics import Diagnostics, state_at
from .example import Example
from .forecasts import LEAD, ModelForecasts, StoredForecasts
from .intervals import blocks_of, with_intervals
from .published import published_tables
from .scores import ensemble_terms, gaussian_terms, in_both_conventions, rank_shares, with_roots
from .spectra import power_spectrum, wavenumbers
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
    if period not in PERIODS:
        raise ValueError(f"period is {period!r}, but must be {' or '.join(PERIODS)}.")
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
    scoring = _Scoring(source, cases, place)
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


class _Scoring:
    """The sums behind the scores, rank histograms and spectra of `cases`."""

    def __init__(self, source: ModelForecasts | StoredForecasts, cases: Cases, place: Sequence[float] | None):
        self.source, self.cases, self.grid = source, cases, source.layout.grid
        self.climatology, self.example = source.climatology(cases), Example(cases, self.grid, place)
        self.pooling, self.weights = pooling(source.layout), torch.from_numpy(self.grid.weights())
        self.blocks = np.full(cases.due.shape, -1, np.int8)
        for column, due in enumerate(cases.due.T):
            self.blocks[due, column] = blocks_of(cases.runs[due], cases.times[due], cases.leads[column])

    def add(self, tally: Tally, progress: bool) -> None:
        """Add this process's share of the starts."""
        cases, share = self.cases, ranks.share(len(self.cases))
        if not share:
            return
        series = Series.open(self.source.data, self.source.layout, cases.only(share).times_read())
        hidden = None if progress and ranks.rank() == 0 else True
        with tqdm(desc="scoring", total=int(cases.due[share].sum()), unit="ensemble", disable=hidden) as bar:
            for group in cases.groups(share, self.source.group_size):
                runs, times, columns = (
                    cases.runs[group],
                    cases.times[group],
                    np.flatnonzero(cases.due[group[0]]).tolist(),
                )
                initial = [state_at(series, run, time) for run, time in zip(runs, times, strict=True)]
                for column, ensembles in zip(
                    columns, self.source.stream(runs, times, cases.leads[columns]), strict=True
                ):
                    for start, before, members in zip(group, initial, ensembles, strict=True):
                        truth = state_at(series, cases.runs[start], cases.times[start] + cases.leads[column])
                        self._add_ensemble(tally, start, column, members, before.to(members), truth.to(members))
                    bar.update(len(group))

    def _add_ensemble(
        self, tally: Tally, start: int, column: int, members: Tensor, before: Tensor, truth: Tensor
    ) -> None:
        lead, weights = self.cases.leads[column], self.weights.to(members.device)
        terms = [ensemble_terms(members, truth, weights), ensemble_terms(before[None], truth, weights)]
        if self.climatology.description:
            mean, std = self.climatology(self.cases.times[start] + lead)
            terms.append(gaussian_terms(mean.to(truth), std.to(truth), truth, weights))
        tally.add(("terms", column, int(self.blocks[start, column])), with_roots(np.stack(terms) @ self.pooling.T))
        tally.add(("ranks", column), self.pooling @ rank_shares(members, truth, weights).T)
        power = power_spectrum(torch.cat([truth[None], members.mean(0)[None], members]), self.grid)
        tally.add(("spectrum", column), self.pooling @ np.stack([power[0], power[2:].mean(0), power[1]]))
        if start == self.example.start:
            self.example.add(tally, lead, members, before, truth)

    def variables(self, tally: Tally) -> dict[str, Any]:
        columns = range(len(self.cases.leads))
        keys = [
            [("terms", column, int(block)) for block in np.unique(each[each >= 0])]
            for column, each in enumerate(self.blocks.T)
        ]
        by_lead = [
            with_intervals(
                np.stack([tally.sums[key] for key in blocks]),
                np.array([tally.counts[key] for key in blocks]),
                in_both_conventions,
            )
            for blocks in keys
        ]

        def along_leads(name: str) -> np.ndarray:
            return np.stack([tally.mean((name, column)) for column in columns], -2)

        dims = ("forecast", "channel", LEAD)
        return {
            **{name: (dims, np.stack([scores[name] for scores in by_lead], -1)) for name in by_lead[0]},
            "forecast": ["model", "persistence", *["climatology"] * bool(self.climatology.description)],
            LEAD: self.cases.leads,
            "starts": (LEAD, self.cases.due.sum(0)),
            "blocks": (LEAD, [len(blocks) for blocks in keys]),
            "time": np.unique(self.cases.times),
            "rank_histogram": (("channel", LEAD, "rank"), along_leads("ranks")),
            "source": ["truth", "members", "ensemble mean"],
            "wavenumber": wavenumbers(self.grid),
            "spectrum": (("source", "channel", LEAD, "wavenumber"), along_leads("spectrum")),
            **self.example.variables(tally),
        }
