"""Scores as text: a table to print, and CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from ..config.checks import check_choice
from ..config.times import HOUR, show_duration
from ..data.axes import LEAD
from ..verification.metrics import CONVENTIONS, METRICS

BRIER = ("brier", "fair_brier")
COLUMN = 12  # characters


def summary(scores: xr.Dataset) -> str:
    members, scored, available = (scores.attrs[name] for name in ("members", "scored_starts", "available_starts"))
    size = f"{members} members" if members > 1 else "A deterministic forecast"
    starts = f"{scored} starts" if scored > 1 else "1 start"
    share = f" (of {available})" if scored < available else ""
    return f"{size}, from {starts}{share}: {scores.attrs['initial_times']}"


def limits(scores: xr.Dataset) -> Iterator[str]:
    """What the scores leave out, in a sentence each."""
    attrs = scores.attrs
    if "region" in attrs:
        south, north, west, east = attrs["region"]
        located = "latitude" in scores.coords or "units" in scores["y"].attrs
        y, x = ("latitude", "longitude") if located else ("y", "x")
        yield f"Only the cells at {y} {south:g} to {north:g} and {x} {west:g} to {east:g} are scored."
    if "boundary_cells" in attrs:
        yield (
            f"The boundary, {attrs['boundary_cells']} cells wide, is not scored. "
            f"It came from {attrs['boundary_source'].rstrip('.')}."
        )


def title_of(channel: xr.Dataset) -> str:
    """The name and unit of one channel of a result."""
    name, unit = channel["channel"].item(), channel["unit"].item()
    return f"{name} ({unit})" if unit else name


def compared(scores: xr.Dataset) -> dict[str, list[str]]:
    """The metrics that are worth showing, and for each the forecasts."""
    everyone = scores["forecast"].values.tolist()
    shown = {"rmse": everyone, "crps": everyone}
    if scores.attrs["members"] > 1:
        shown["spread_skill"] = ["model"]
    shown["bias"] = ["model"]
    if "acc" in scores:
        shown["acc"] = ["model", "persistence"]
    return shown


def events_of(channel: xr.Dataset) -> list[xr.Dataset]:
    """The part of one channel of a result about each of its events."""
    if "event" not in channel.dims:
        return []
    own = np.flatnonzero(channel["event_channel"].values == channel["channel"].item())
    return [channel.isel(event=index) for index in own]


def score_table(scores: xr.Dataset, convention: str = "fair") -> str:
    """The result of `sdecast.score` as text, with one block for each channel. `convention` is "fair" or "andrae"."""
    check_choice("convention", convention, CONVENTIONS)
    lines = [summary(scores)]
    if convention == "andrae":
        lines[0] += ", in the convention of Andrae et al."
    lines += filter(None, [scores.attrs["overlap"], *limits(scores)])
    groups = {METRICS[metric]: (CONVENTIONS[convention][metric], own) for metric, own in compared(scores).items()}
    for index in range(scores.sizes["channel"]):
        channel = scores.isel(channel=index)
        lines += ["", title_of(channel), *_rows(channel, groups), *findings(channel)]
        for event in events_of(channel):
            brier = {"Brier": ("brier", event["forecast"].values.tolist()), "fair Brier": ("fair_brier", ["model"])}
            lines += ["", event["event"].item(), *_rows(event, brier)]
    return "\n".join(lines)


def _rows(part: xr.Dataset, groups: dict[str, tuple[str, list[str]]]) -> list[str]:
    """Two lines of headings, and one for each lead. `groups` gives each heading its variable and its forecasts."""
    headings, names, columns = "", "", []
    for heading, (variable, forecasts) in groups.items():
        headings += f" {heading:>{COLUMN}}".ljust((COLUMN + 1) * len(forecasts))
        names += "".join(f" {forecast:>{COLUMN}}" for forecast in forecasts)
        columns += [part[variable].sel(forecast=forecast).values for forecast in forecasts]
    lines = [f"{'':14}{headings}".rstrip(), f"{'lead':>7}{'starts':>7}{names}"]
    for lead, starts, *row in zip(part[LEAD].values, part["starts"].values, *columns, strict=True):
        lines.append(f"{show_duration(lead):>7}{starts:7}" + "".join(f" {value:{COLUMN}.4g}" for value in row))
    return lines


def findings(channel: xr.Dataset) -> Iterator[str]:
    """The diagnostics of one channel, in a sentence each."""
    if "true tendency" in channel.indexes.get("reference", ()):
        errors = channel["tendency_error"].sel(reference="true tendency").drop_sel(rate="true tendency")
        found = [f"{rate} {error:.3g}" for rate, error in zip(errors["rate"].values, errors.values, strict=True)]
        zero = channel["tendency_rms"].sel(rate="true tendency").item()
        yield f"RMS error against the true tendency, per hour: {', '.join(found)}, zero {zero:.3g}."
    if "between_rmse" in channel:
        ours, line = (channel["between_rmse"] ** 2).mean("offset").values ** 0.5
        yield f"RMS error against the states in between: posterior mean {ours:.3g}, straight line {line:.3g}."


def write_csv(scores: xr.Dataset, path: Path) -> None:
    """A row for each forecast, channel and lead. After them, each event has rows that hold only its Brier scores."""
    metrics = dict.fromkeys(name for each in CONVENTIONS.values() for name in each.values() if name in scores)
    channels = [scores.isel(channel=index) for index in range(scores.sizes["channel"])]
    events = [event for channel in channels for event in events_of(channel)]
    of_channels, of_events = (
        [*names, *(f"{name}_{bound}" for name in names for bound in ("low", "high"))] for names in (metrics, BRIER)
    )
    columns = ["forecast", "channel", "unit", "lead_hours", "starts", *of_channels]
    if events:
        columns += ["event", *of_events]
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, columns)
        writer.writeheader()
        for parts, names in (channels, of_channels), (events, of_events):
            for forecast in scores["forecast"].values.tolist():
                for part in parts:
                    writer.writerows(_records(part.sel(forecast=forecast), names))


def _records(part: xr.Dataset, names: list[str]) -> Iterator[dict[str, object]]:
    labels = ["forecast", "channel", "unit", *(["event"] if names[0] in BRIER else [])]
    texts = {label: _text(part[label].item()) for label in labels}
    values = np.stack([part[name].values for name in names], -1).tolist()
    for lead, starts, row in zip(part[LEAD].values, part["starts"].values, values, strict=True):
        numbers = {name: value for name, value in zip(names, row, strict=True) if not np.isnan(value)}
        yield {**texts, "lead_hours": lead / HOUR, "starts": starts, **numbers}


def _text(value: str) -> str:
    """Keep a name from a user's file from being run as a formula by a spreadsheet."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
