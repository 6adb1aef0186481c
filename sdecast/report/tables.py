"""Scores as text: a table to print, and CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from ..config.checks import check_choice
from ..config.times import HOUR, show_duration, show_span
from ..data.axes import LEAD
from ..verification.metrics import CONVENTIONS, METRICS


def summary(scores: xr.Dataset) -> str:
    members, scored, available = (scores.attrs[name] for name in ("members", "scored_starts", "available_starts"))
    size = f"{members} members" if members > 1 else "A deterministic forecast"
    share = f" (of {available})" if scored < available else ""
    return f"{size}, from {scored} start{'s' if scored > 1 else ''}{share}: {show_span(scores['time'].values)}"


def title_of(channel: xr.Dataset) -> str:
    """The name and unit of one channel of a result."""
    name, unit = channel["channel"].item(), channel["unit"].item()
    return f"{name} ({unit})" if unit else name


def table_columns(scores: xr.Dataset) -> list[tuple[str, str]]:
    """The (metric, forecast) pairs worth a column."""
    own = ["spread_skill", "bias"] if scores.attrs["members"] > 1 else ["bias"]
    compared = [(metric, str(forecast)) for metric in ("rmse", "crps") for forecast in scores["forecast"].values]
    return compared + [(metric, "model") for metric in own]


def score_table(scores: xr.Dataset, convention: str = "fair") -> str:
    """The result of `sdecast.score` as text, with one block for each channel. `convention` is "fair" or "andrae"."""
    check_choice("convention", convention, CONVENTIONS)
    columns = table_columns(scores)
    lines = [summary(scores) + ", in the convention of Andrae et al." * (convention == "andrae")]
    lines += [scores.attrs["overlap"]] * bool(scores.attrs["overlap"])
    for index in range(scores.sizes["channel"]):
        channel = scores.isel(channel=index)
        lines += [
            "",
            title_of(channel),
            f"{'':14}" + "".join(f"{METRICS[metric] * (forecast == 'model'):>13}" for metric, forecast in columns),
            f"{'lead':>7}{'starts':>7}" + "".join(f"{forecast:>13}" for _, forecast in columns),
        ]
        values = [
            channel[CONVENTIONS[convention][metric]].sel(forecast=forecast).values for metric, forecast in columns
        ]
        for lead, starts, *row in zip(scores[LEAD].values, scores["starts"].values, *values, strict=True):
            lines.append(f"{show_duration(lead):>7}{starts:7}" + "".join(f"{value:13.4g}" for value in row))
        lines += findings(channel)
    return "\n".join(lines)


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
    metrics = dict.fromkeys(name for convention in CONVENTIONS.values() for name in convention.values())
    names = [*metrics, *(f"{metric}_{bound}" for metric in metrics for bound in ("low", "high"))]
    values = np.stack([scores[name].transpose("forecast", "channel", LEAD).values for name in names], -1)
    forecasts, channels, units = (scores[name].values.tolist() for name in ("forecast", "channel", "unit"))
    hours, starts = scores[LEAD].values / HOUR, scores["starts"].values
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["forecast", "channel", "unit", "lead_hours", "starts", *names])
        for i, j, k in np.ndindex(values.shape[:3]):
            numbers = ["" if np.isnan(value) else value for value in values[i, j, k].tolist()]
            writer.writerow([forecasts[i], _text(channels[j]), _text(units[j]), hours[k], starts[k], *numbers])


def _text(value: str) -> str:
    """Keep a name from a user's file from being run as a formula by a spreadsheet."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
