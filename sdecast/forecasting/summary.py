"""Means, spreads and exceedance probabilities, gathered one batch of members at a time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

KINDS = ("members", "mean", "spread")
SIDES = {"above": np.greater, "below": np.less}
MOST_THRESHOLDS = 1000

Thresholds = Mapping[str, float | Iterable[float]]


@dataclass(frozen=True)
class Output:
    """A variable of the file. Its axes are the starts, `extra`, the leads and then those of the `field`."""

    field: str
    attrs: dict[str, Any]
    extra: dict[str, int]


@dataclass(frozen=True)
class Summary:
    """What to keep of an ensemble.

    A field's tally is float64, shaped (trajectory, time, term, lead, ...). Its terms are the sum, the sum of squared
    deviations from the mean, and the number of members beyond each threshold.
    """

    keep: tuple[str, ...]
    thresholds: dict[str, dict[str, list[float]]]  # by field, then by side

    @classmethod
    def of(
        cls, keep: str | Iterable[str], above: Thresholds, below: Thresholds, sample: xr.Dataset, members: int
    ) -> "Summary":
        asked = {kind.strip() for text in ([keep] if isinstance(keep, str) else keep) for kind in text.split(",")}
        if unknown := asked - set(KINDS):
            raise ValueError(f"keep has {min(unknown)!r}, but takes only {', '.join(KINDS)}.")
        if "spread" in asked and members < 2:
            raise ValueError("A spread needs at least two members.")
        thresholds: dict[str, dict[str, list[float]]] = {}
        for side, given in ("above", above), ("below", below):
            for name, values in given.items():
                if name not in sample.data_vars:
                    raise ValueError(f"{side} names {name!r}, but the forecast has {', '.join(map(str, sample))}.")
                numbers = list(values) if isinstance(values, Iterable) else [values]
                finite = all(isinstance(number, Real) and math.isfinite(number) for number in numbers)
                if not finite or not 0 < len(numbers) <= MOST_THRESHOLDS:
                    raise ValueError(f"{side} needs 1 to {MOST_THRESHOLDS:,} finite numbers for {name!r}.")
                thresholds.setdefault(name, {})[side] = sorted(set(map(float, numbers)))
        if not asked and not thresholds:
            raise ValueError(f"Nothing would be written. Keep some of {', '.join(KINDS)}, or give a threshold.")
        return cls(tuple(kind for kind in KINDS if kind in asked), thresholds)

    def terms(self, field: str) -> int:
        """The length of the field's tally, which is 0 if it needs none."""
        counts = sum(map(len, self.thresholds.get(field, {}).values()))
        return 2 + counts if counts or {"mean", "spread"} & set(self.keep) else 0

    def outputs(self, sample: xr.Dataset, members: int) -> dict[str, Output]:
        outputs: list[tuple[str, Output]] = []
        for field, attrs in ((str(name), variable.attrs) for name, variable in sample.items()):
            if "members" in self.keep:
                outputs.append((field, Output(field, attrs, {"number": members})))
            for kind, method in ("mean", "mean"), ("spread", "standard_deviation"):
                if kind in self.keep:
                    own = {"long_name": f"ensemble {kind} of {field}", "cell_methods": f"realization: {method}"}
                    outputs.append((f"{field}_{kind}", Output(field, attrs | own, {})))
            for side, values in self.thresholds.get(field, {}).items():
                own = {"long_name": f"probability that {field} is {side} the threshold", "units": "1"}
                outputs.append((f"{field}_{side}", Output(field, own, {f"{field}_{side}_threshold": len(values)})))
        if len(dict(outputs)) < len(outputs):
            raise ValueError("A statistic would take the name of a variable. Rename it, or do not keep the members.")
        return dict(outputs)

    def coordinates(self, sample: xr.Dataset) -> dict[str, xr.Variable]:
        coordinates = {}
        for field, sides in self.thresholds.items():
            units = {"units": sample[field].attrs["units"]} if "units" in sample[field].attrs else {}
            for side, values in sides.items():
                name = f"{field}_{side}_threshold"
                coordinates[name] = xr.Variable(name, values, units)
        return coordinates

    def tally(self, field: str, values: np.ndarray) -> np.ndarray:
        """The tally of `values`, shaped (trajectory, time, member, lead, ...)."""
        terms = [values.sum(2, dtype=np.float64), values.var(2, dtype=np.float64) * values.shape[2]]
        for side, thresholds in self.thresholds.get(field, {}).items():
            terms += [SIDES[side](values, threshold).sum(2) for threshold in thresholds]
        return np.stack(terms, 2)

    def results(self, field: str, tally: np.ndarray, members: int) -> dict[str, np.ndarray]:
        """The field's statistics by name, from the tally of all its members."""
        mean, results, first = tally[:, :, 0] / members, {}, 2
        if "mean" in self.keep:
            results[f"{field}_mean"] = mean
        if "spread" in self.keep:
            results[f"{field}_spread"] = np.sqrt(tally[:, :, 1] / (members - 1))
        for side, thresholds in self.thresholds.get(field, {}).items():
            shares = tally[:, :, first : first + len(thresholds)] / members
            results[f"{field}_{side}"] = np.where(np.isnan(mean)[:, :, None], np.nan, shares)  # levels not forecast
            first += len(thresholds)
        return results


def merge(first: np.ndarray, first_members: int, second: np.ndarray, second_members: int) -> np.ndarray:
    """The tally of two sets of members together. Working with deviations keeps a small spread about a large mean."""
    total, shift = first + second, second[:, :, 0] / second_members - first[:, :, 0] / first_members
    total[:, :, 1] += shift**2 / (1 / first_members + 1 / second_members)
    return total
