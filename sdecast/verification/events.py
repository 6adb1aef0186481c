"""Events such as "tp > 0.001": the chances that a forecast gives them, and how reliable those are."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..data.axes import LEAD
from ..data.layout import Layout
from .channels import channels_named

Thresholds = Mapping[str, float | Iterable[float]]

MOST_EVENTS = 100
MOST_BINS = 11


@dataclass(frozen=True)
class Event:
    """A channel lies strictly above the `threshold`, which is in the layout's unit, or strictly below it."""

    label: str
    channel: int
    above: bool
    threshold: float


class Events:
    """The events that `above` and `below` name, with thresholds in the units of `data`."""

    def __init__(self, layout: Layout, data: xr.Dataset, above: Thresholds, below: Thresholds):
        self.layout, found = layout, dict[str, Event]()
        lines = {
            channel: line
            for feed in layout.feeds(data)
            for channel, line in zip(feed.channels, feed.conversions, strict=True)
        }
        for sign, given in (">", above), ("<", below):
            for name, values in given.items():
                for channel in channels_named(layout, name):
                    scale, offset = lines[channel]
                    for value in _numbers(name, values):
                        label = f"{layout.channels[channel]} {sign} {value:.10g}"
                        found[label] = Event(label, channel, sign == ">", value * scale + offset)
        if len(found) > MOST_EVENTS:
            raise ValueError(f"above and below make {len(found):,} events, and the limit is {MOST_EVENTS}.")
        self.events, self.channels = list(found.values()), [event.channel for event in found.values()]
        self._signs = torch.tensor([1.0 if event.above else -1.0 for event in self.events]).view(-1, 1, 1)
        self._thresholds = torch.tensor([event.threshold for event in self.events]).view(-1, 1, 1)

    def __len__(self) -> int:
        return len(self.events)

    def happen(self, fields: Tensor) -> Tensor:
        """Whether each event holds in each cell: (..., event, y, x), for fields of (..., channel, y, x)."""
        return self._margins(fields) > 0

    def chances(self, members: Tensor) -> Tensor:
        """The share of the `members` in which each event holds: (event, y, x)."""
        return sum((self.happen(member) for member in members), members.new_zeros((), dtype=torch.float64)) / len(
            members
        )

    def normal_chances(self, mean: Tensor, std: Tensor) -> Tensor:
        return torch.special.ndtr(self._margins(mean).double() / std[self.channels]).nan_to_num(0)

    def _margins(self, fields: Tensor) -> Tensor:
        return (fields[..., self.channels, :, :] - self._thresholds.to(fields)) * self._signs.to(fields)

    def variables(self, reliability: np.ndarray) -> dict[str, Any]:
        """From the means of `reliability_terms`, (term, event, lead, bin)."""
        share, chance, happened = reliability
        dims, filled = ("event", LEAD, "bin"), np.where(share > 0, share, np.nan)
        return {
            "event": [event.label for event in self.events],
            "event_channel": ("event", [self.layout.channels[channel] for channel in self.channels]),
            "bin_share": (dims, share),
            "bin_probability": (dims, chance / filled),
            "bin_frequency": (dims, happened / filled),
        }


def reliability_terms(chances: Tensor, happened: Tensor, weights: Tensor, members: int) -> np.ndarray:
    """For each bin of `chances`: its share of the area, and that times the chance and the outcome. (3, event, bin)."""
    count = min(members + 1, MOST_BINS)
    bins = (chances * (count - 1)).round().long().flatten(1)
    terms = (torch.stack([torch.ones_like(chances), chances, happened.double()]) * weights).flatten(2)
    sums = terms.new_zeros(3, len(chances), count).scatter_add_(2, bins.expand_as(terms), terms)
    return sums.cpu().numpy() / bins.shape[1]


def _numbers(name: str, values: float | Iterable[float]) -> list[float]:
    numbers = list(values) if isinstance(values, Iterable) else [values]
    if not numbers or not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
        raise ValueError(f"The thresholds for {name!r} are {values!r}, but must be finite numbers.")
    return [float(number) for number in numbers]
