"""Forecasts from any source, in datasets that may divide them by start, lead, member or variable."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..config.times import SECOND, Calendar, show_duration
from ..data.axes import calendar_of, times_of
from ..data.fields import default_names, fields_of
from ..data.grid import Grid
from ..data.layout import Layout, Variable
from ..data.names import identify, locate, missing, preference, split_names
from ..data.opening import naming
from ..data.regrid import regridded
from .archive import Archive, Key, key_of
from .cases import Cases, Choice, Offer, within
from .climatology import Climatology
from .events import Events


@dataclass
class _Supply:
    """What one archive holds of the channels that are scored. Of two that hold one, the lower rank is used."""

    archive: Archive
    layout: Layout
    channels: list[int]
    ranks: list[tuple[bool, ...]]


class StoredForecasts:
    """They are read one start and lead at a time."""

    group_size = 1

    def __init__(self, forecasts: Sequence[xr.Dataset], data: xr.Dataset, variables: Sequence[str] | None):
        calendar = calendar_of(data)
        archives = _archives(forecasts, calendar)
        samples = [archive.state(min(archive.places)) for archive in archives]
        chosen = _asked_variables(samples, variables) if variables else _shared_variables(samples, data)
        layout = Layout(Grid.of(samples[0]), tuple(chosen), calendar)

        supplies = [supply for each in zip(archives, samples, strict=True) if (supply := _supply(layout, *each))]
        self._supplies: dict[Key, list[_Supply]] = defaultdict(list)
        for supply in supplies:
            for key in supply.archive.places:
                self._supplies[key].append(supply)

        # The first forecast shows the mask and the number of members, which all others must share.
        first = min(self._supplies)
        valid = np.ones(layout.shape, bool)
        for supply in self._supplies[first]:
            valid[supply.channels] &= supply.layout.masked_as(supply.archive.state(first)).valid
        for supply in supplies:
            supply.layout = supply.layout.with_valid(valid[supply.channels])
        self.members = len({label for supply in self._supplies[first] for label in _members(supply)})

        self.data = regridded(_matching_runs(data, archives), layout.with_valid(valid))
        self.layout = layout.with_valid(valid & _valid_in(self.data, layout))
        self._runs = len(archives[0].labels("trajectory") or [0])
        self._test_from = [archive.attrs["test_from"] for archive in archives if "test_from" in archive.attrs]
        self.attrs = _boundary_attrs(archives)

    def cases(self, choice: Choice) -> Cases:
        if choice.period != "test":
            raise ValueError(f"Stored forecasts have no {choice.period} period. Choose their starts by start and end.")
        calendar, (starts, leads) = self.layout.calendar, np.array(list(self._supplies)).T
        truth_times, times = np.sort(times_of(self.data, calendar)), np.unique(starts).astype("M8[s]")
        times = within(times, (times[0], times[-1]), choice, calendar, "The forecasts")
        if not len(known := np.intersect1d(times, truth_times)):
            raise ValueError(
                f"The data ({calendar.span(truth_times)}) hold none of the forecasts' initial times "
                f"({calendar.span(times)}). Give data that cover the forecasts from their start."
            )

        def has_forecast(wanted: np.ndarray) -> np.ndarray:
            seconds = (wanted // SECOND).tolist()
            return np.array(
                [[(start, lead) in self._supplies for lead in seconds] for start in known.astype(int).tolist()]
            )

        return Cases.choose(
            Offer(self._runs, known, np.unique(leads) * SECOND, truth_times, has_forecast), choice, calendar
        )

    def overlap(self, cases: Cases) -> tuple[np.ndarray, np.ndarray]:
        """Only our own files say where their test period starts, and nominal dates say nothing."""
        times, parse = cases.times_read(), self.layout.calendar.parse
        if not self._test_from or "trajectory" in self.data.coords:
            return times[:0], times[:0]
        test_from = max(parse(text, "The forecasts' attribute test_from") for text in self._test_from)
        return times[times < test_from], times[:0]

    def climatology(self, events: Events) -> Climatology:
        first_start, _ = min(self._supplies)
        return Climatology(self.data, self.layout, events, np.datetime64(first_start, "s"), None)

    def stream(self, runs: np.ndarray, times: np.ndarray, leads: np.ndarray) -> Iterator[Tensor]:
        (run,), (time,) = runs, times
        for lead in leads:
            try:
                members = self._read(key_of(time, lead), run)
            except ValueError as error:
                where = f"from {self.layout.calendar.show(time)} at lead {show_duration(lead)}"
                raise ValueError(f"The forecast {where} cannot be scored: {error}") from error
            yield torch.from_numpy(members[None])

    def _read(self, key: Key, run: int) -> np.ndarray:
        """(member, channel, y, x), gathered from every archive that holds a part of it."""
        labels = list(dict.fromkeys(label for supply in self._supplies[key] for label in _members(supply)))
        if len(labels) != self.members:
            raise ValueError(f"it has {len(labels)} members, but the first has {self.members}.")
        members = np.empty((self.members, *self.layout.shape), np.float32)
        taken: dict[tuple[int, int], tuple[bool, ...]] = {}  # the rank of what each member's channel holds
        for supply in self._supplies[key]:
            values = supply.layout.reader(supply.archive.state(key, run), exact_mask=True).everything()[0, :, 0]
            for member, fields in zip(map(labels.index, _members(supply)), values, strict=True):
                for channel, rank, field in zip(supply.channels, supply.ranks, fields, strict=True):
                    if taken.get((member, channel)) == rank:
                        raise ValueError(
                            f"member {labels[member]} of {self.layout.channels[channel]!r} is given twice."
                        )
                    if rank <= taken.get((member, channel), rank):
                        members[member, channel], taken[member, channel] = field, rank
        if lacking := set(np.ndindex(members.shape[:2])) - set(taken):
            member, channel = min(lacking)
            raise ValueError(f"member {labels[member]} has no {self.layout.channels[channel]!r}.")
        return members


def _archives(forecasts: Sequence[xr.Dataset], calendar: Calendar) -> list[Archive]:
    """Those that hold something to score."""
    archives = []
    for dataset in forecasts:
        with naming(dataset.encoding["source"]) if "source" in dataset.encoding else nullcontext():
            archives.append(Archive(dataset, calendar))
    if not any(archive.places for archive in archives):
        needed = "whole months, as monthly data need" if calendar.monthly else "more than zero"
        raise ValueError(f"The forecasts hold no lead of {needed}. A lead of zero is the initial state.")
    return [archive for archive in archives if archive.places]


def _boundary_attrs(archives: list[Archive]) -> dict[str, Any]:
    widest = max(archives, key=lambda archive: archive.attrs.get("boundary_cells", 0)).attrs
    if not (cells := int(widest.get("boundary_cells", 0))):
        return {}
    return {"boundary_cells": cells, "boundary_source": str(widest.get("boundary_source", "other data"))}


def _members(supply: _Supply) -> list[object]:
    return supply.archive.labels("number") or [0]


def _valid_in(data: xr.Dataset, layout: Layout) -> np.ndarray:
    """Where the truth holds values. What its first states lack must be missing from its last one too."""
    own = layout.masked_as(data)
    reader = own.reader(data, exact_mask=True)
    if own.masked:
        reader.states(np.zeros(1, int), np.array([reader.times.argmax()]))
    return own.valid


def _supply(layout: Layout, archive: Archive, sample: xr.Dataset) -> _Supply | None:
    fields, held = fields_of(sample), []
    channels: list[int] = []
    ranks: list[tuple[bool, ...]] = []
    for variable in layout.variables:
        places = [locate(fields, variable.name, level, variable.level_kind) for level in variable.levels or [None]]
        if all(places):
            held.append(variable)
            channels += map(layout.channels.index, variable.channels)
            ranks += [(place.name != variable.name, *preference(place.name)) for place in places if place]
    return _Supply(archive, replace(layout, variables=tuple(held)), channels, ranks) if held else None


def _asked_variables(samples: list[xr.Dataset], variables: Sequence[str]) -> list[Variable]:
    contents = list(map(fields_of, samples))
    available = {name: field for fields in contents for name, field in fields.items()}
    chosen = []
    for name in split_names(variables, available):
        holders = [(place.name, fields) for fields in contents if (place := locate(fields, name))]
        if not holders:
            raise missing(available, name)
        _, fields = min(holders, key=lambda holder: (holder[0] != name, preference(holder[0])))
        chosen.append(Variable.of(fields, name))
    return chosen


def _shared_variables(samples: list[xr.Dataset], data: xr.Dataset) -> list[Variable]:
    """Those of the forecasts' variables, or of their levels, that the data hold too."""
    truths, offered = fields_of(data), dict[Variable, dict[str, xr.DataArray]]()
    for sample in samples:
        fields = fields_of(sample)
        offered |= {Variable.of(fields, name): fields for name in default_names(sample, fields)}
    chosen, lacking = dict[str, Variable](), []
    for variable, fields in offered.items():
        levels, kind = variable.levels or [None], variable.level_kind
        held = [level for level in levels if locate(truths, variable.name, level, kind)]
        lacking += [channel for channel, level in zip(variable.channels, levels, strict=True) if level not in held]
        same_levels = all(other.levels == variable.levels for other in offered if other.name == variable.name)
        if len(held) == len(levels) and same_levels:
            chosen.setdefault(variable.name, variable)
        elif kind == "pressure":
            for name in (f"{identify(variable.name)[0]}{level:g}hPa" for level in held):
                chosen.setdefault(name, Variable.of(fields, name))
        elif held:
            chosen.setdefault(
                variable.name, replace(variable, levels=tuple(level for level in variable.levels if level in held))
            )
    if not chosen:
        theirs = ", ".join(dict.fromkeys(channel for variable in offered for channel in variable.channels))
        raise ValueError(f"The forecasts hold {theirs}, and the data {', '.join(truths)}: nothing is in both.")
    if lacking:
        warnings.warn(
            f"The data lack {', '.join(dict.fromkeys(lacking))}, whose forecasts are not scored.", stacklevel=4
        )
    return list(chosen.values())


def _matching_runs(data: xr.Dataset, archives: list[Archive]) -> xr.Dataset:
    """The data's trajectories in the order of the forecasts'."""
    theirs = archives[0].labels("trajectory")
    if any(archive.labels("trajectory") != theirs for archive in archives):
        raise ValueError("The forecasts' files hold different trajectories. Join them, or score each by itself.")
    if theirs is None or "trajectory" not in (*data.dims, *data.coords):
        if max(data.sizes.get("trajectory", 1), len(theirs or ())) > 1:
            raise ValueError("Either the forecasts or the data have several trajectories, but not both. Select one.")
        return data
    ours = np.atleast_1d(data["trajectory"]).tolist()
    if absent := [label for label in theirs if label not in ours]:
        raise ValueError(f"The forecasts start from trajectory {absent[0]}, which the data lack.")
    return data.isel(trajectory=list(map(ours.index, theirs)), missing_dims="ignore")
