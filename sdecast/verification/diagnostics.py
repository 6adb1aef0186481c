"""What a continuous-time model has learned, apart from its forecasts: its drift, its noise and its posterior."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..config.times import HOUR
from ..data.axes import dates_of, spread_evenly, time_name
from ..data.layout import Layout
from ..data.series import Series
from ..data.units import same_units
from ..model.model import Model
from ..storage import ranks
from .area import Area
from .cases import Cases
from .channels import pooling
from .metrics import area_mean
from .tally import Tally

TENDENCY = "tendency"
MOST_STARTS, MOST_OFFSETS = 100, 11
PER_HOUR = {"h-1": 1.0, "s-1": 3600.0}


def true_tendency(data: xr.Dataset, layout: Layout) -> np.ndarray | None:
    """The data's `tendency` at their first time, per hour, as (run, channel, y, x), for a model of one variable."""
    if TENDENCY not in data or len(layout.variables) > 1 or time_name(data) in data[TENDENCY].dims:
        return None
    (variable,), units = layout.variables, str(data[TENDENCY].attrs.get("units", ""))
    factors = [factor for rate, factor in PER_HOUR.items() if units and same_units(units, f"{variable.units} {rate}")]
    if not factors:
        needed = " or ".join(repr(f"{variable.units} {rate}") for rate in PER_HOUR)
        warnings.warn(f"{TENDENCY!r} is left out: its unit is {units!r}, but must be {needed}.", stacklevel=4)
        return None
    field = data[[TENDENCY]].assign_coords(time=dates_of(data).min())
    of_tendency = replace(layout, variables=(replace(variable, name=TENDENCY, units=units),))
    return factors[0] * of_tendency.read(field)[:, 0, 0]


def _offsets_between(cases: Cases, interval: np.timedelta64, has_end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some offsets into an interval at which the data hold states, and which starts have each: (start, offset)."""
    firsts = np.searchsorted(cases.truth_times, cases.times, side="right")
    ends = np.searchsorted(cases.truth_times, cases.times + interval)
    inside = [cases.truth_times[first:end] - time for time, first, end in zip(cases.times, firsts, ends, strict=True)]
    offsets = np.unique(np.concatenate(inside))
    offsets = offsets[spread_evenly(len(offsets), MOST_OFFSETS)]
    has_offset = np.isin(cases.times[:, None] + offsets, cases.truth_times) & has_end[:, None]
    used = has_offset.any(0)
    return offsets[used], has_offset[:, used]


class Diagnostics:
    """The diagnostics at an even spread of the scored starts, each where the data allow it."""

    @classmethod
    def of(cls, model: Model, data: xr.Dataset, cases: Cases, area: Area) -> "Diagnostics | None":
        """None unless the model is continuous in time and moves by its state alone."""
        return cls(model, data, cases, area) if model.dynamics.continuous and not model.driven else None

    def __init__(self, model: Model, data: xr.Dataset, cases: Cases, area: Area):
        self.model, self.data, self.area = model, data, area
        self.pooling, self.weights = pooling(model.layout), area.weights
        self.cases = cases.only(spread_evenly(len(cases), MOST_STARTS))
        self.has_end = np.isin(self.cases.times + model.interval, cases.truth_times)
        self.offsets, self.has_offset = _offsets_between(self.cases, model.interval, self.has_end)

        # All tendencies are compared at the same starts: those that have every reference.
        at_first = self.cases.times == cases.truth_times[0]
        self.true = true_tendency(data, model.layout) if at_first.any() else None
        self.has_drift = np.ones(len(self.cases), bool)
        self.references = []
        if self.true is not None:
            self.has_drift &= at_first
            self.references.append("true tendency")
        if (self.has_drift & self.has_end).any():
            self.has_drift &= self.has_end
            self.references.append("finite difference")

    @torch.no_grad()
    def add(self, tally: Tally) -> None:
        """Add this process's share of the starts."""
        cases, share = self.cases, ranks.share(len(self.cases))
        if not share:
            return
        later = cases.times[share, None] + np.array([0 * HOUR, self.model.interval, *self.offsets])
        series = Series.open(self.data, self.model.layout, np.intersect1d(later, cases.truth_times), exact_mask=False)
        for start in share:
            run, time = cases.runs[start], cases.times[start]
            before = torch.from_numpy(series.at(run, time))
            after = torch.from_numpy(series.at(run, time + self.model.interval)) if self.has_end[start] else before
            tally.add("noise", self._ask("noise_strength", time, before).square().numpy())
            if self.has_drift[start]:
                self._add_drift(tally, start, before, after)
            if self.has_offset[start].any():
                self._add_between(tally, start, before, after, series)

    def _ask(self, method: str, time: np.datetime64, *states: Tensor, **options: np.ndarray) -> Tensor:
        """A method of the dynamics, for one start."""
        dynamics = self.model.dynamics
        result = getattr(dynamics, method)(*(x[None].to(dynamics.device) for x in states), np.array([time]), **options)
        result = result.squeeze(-4).cpu()
        if not np.isfinite(result.numpy()[..., self.model.layout.valid]).all():
            raise FloatingPointError(f"The model's {method} is not finite. Train it again.")
        return result

    def _add_drift(self, tally: Tally, start: int, before: Tensor, after: Tensor) -> None:
        fields = [self._ask("tendency", self.cases.times[start], before)]
        if self.true is not None:
            fields.append(torch.from_numpy(self.true[self.cases.runs[start]]))
        if "finite difference" in self.references:
            fields.append((after - before) / float(self.model.interval / HOUR))
        rates = torch.stack(fields).double()
        tally.add("tendency_square", area_mean(rates.square(), self.weights))
        tally.add("tendency_error", area_mean((rates[:, None] - rates[1:]).square(), self.weights))
        tally.add("tendency_spectrum", self.area.spectrum(rates))
        if start == self.has_drift.argmax():
            tally.add("tendency_map", rates.float().numpy())

    def _add_between(self, tally: Tally, start: int, before: Tensor, after: Tensor, series: Series) -> None:
        run, time, offsets = self.cases.runs[start], self.cases.times[start], self.offsets[self.has_offset[start]]
        fractions = offsets / self.model.interval
        means = self._ask("between", time, before, after, fractions=fractions)
        middle = np.abs(self.offsets / self.model.interval - 0.5).argmin()
        for offset, fraction, mean in zip(offsets, fractions, means, strict=True):
            truth = torch.from_numpy(series.at(run, time + offset))
            guesses = torch.stack([mean, before.lerp(after, fraction)])
            tally.add(("between", offset), area_mean((guesses - truth).double().square(), self.weights))
            if offset == self.offsets[middle] and start == self.has_offset[:, middle].argmax():
                tally.add(("between_map", offset), (guesses - truth).numpy())

    def variables(self, tally: Tally) -> dict[str, Any]:
        def root(key: Any) -> np.ndarray:
            return np.sqrt(tally.mean(key) @ self.pooling.T)

        maps, blanked = ("field", "y", "x"), self.area.blanked
        result: dict[str, Any] = {
            "noise_strength": (maps, blanked(np.sqrt(tally.mean("noise")))),
            "rate": ["learned drift", *self.references],
            "tendency_rms": (("rate", "channel"), root("tendency_square"), {"starts": int(self.has_drift.sum())}),
            "tendency_spectrum": (("rate", "channel", "wavenumber"), self.pooling @ tally.mean("tendency_spectrum")),
            "tendency_map": (("rate", *maps), blanked(tally.sums["tendency_map"])),
        }
        if self.references:
            result["reference"] = self.references
            result["tendency_error"] = (("rate", "reference", "channel"), root("tendency_error"))
        if len(self.offsets):
            shown = next(offset for offset in self.offsets if ("between_map", offset) in tally)
            errors = np.stack([root(("between", offset)) for offset in self.offsets], 1)
            result |= {
                "interpolation": ["posterior mean", "straight line"],
                "offset": self.offsets.astype("m8[ns]"),
                "between_rmse": (("interpolation", "offset", "channel"), errors),
                "between_error_map": (
                    ("interpolation", *maps),
                    blanked(tally.sums["between_map", shown]),
                    {"offset_hours": shown / HOUR},
                ),
            }
        return result
