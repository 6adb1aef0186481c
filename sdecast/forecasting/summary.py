"""What a forecast's file holds: members, means, spreads and exceedance probabilities."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import xarray as xr

KINDS = ("members", "mean", "spread")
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
    """What to keep of an ensemble."""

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
        coordinates: dict[str, xr.Variable] = {}
        for field, sides in self.thresholds.items():
            units = {"units": sample[field].attrs["units"]} if "units" in sample[field].attrs else {}
            for side, values in sides.items():
                name = f"{field}_{side}_threshold"
                coordinates[name] = xr.Variable(name, values, units)
        return coordinates
