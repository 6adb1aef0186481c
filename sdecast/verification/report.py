"""Scores as a table to print and as files to keep."""

import csv
from collections.abc import Iterator
from pathlib import Path

import xarray as xr

from ..files import check_output, new_files
from ..model import Model
from ..times import HOUR, show_duration, show_span
from .evaluation import FORECASTS
from .picture import draw
from .scores import METRICS

TABLE, PICTURE = "scores.csv", "forecast.png"


def score_table(scores: xr.Dataset) -> str:
    """The result of `sdecast.score` as text, with one block for each channel."""
    times, available = scores["time"].values, scores.attrs["available_times"]
    share = f" (of {available})" if len(times) < available else ""
    lines = [f"{scores.attrs['members']} members, from {len(times)} initial times{share}: {show_span(times)}"]
    columns = [(metric, forecast) for metric in ("rmse", "crps") for forecast in FORECASTS] + [
        ("spread_skill", "model")
    ]
    for name, unit in zip(scores["channel"].values, scores["unit"].values, strict=True):
        lines += [
            "",
            f"{name} ({unit})" if unit else str(name),
            f"{'':14}{METRICS['rmse']:>13}{METRICS['crps']:>39}{METRICS['spread_skill']:>39}",
            f"{'lead':>7}{'starts':>7}" + "".join(f"{forecast:>13}" for _, forecast in columns),
        ]
        for lead, starts in zip(scores["prediction_timedelta"].values, scores["starts"].values, strict=True):
            row = scores.sel(channel=name, prediction_timedelta=lead)
            cells = (f"{row[metric].sel(forecast=forecast).item():13.4g}" for metric, forecast in columns)
            lines.append(f"{show_duration(lead):>7}{starts:7}" + "".join(cells))
    return "\n".join(lines)


def check_report_output(folder: Path, overwrite: bool) -> None:
    """Any folder will do, the model's own included, as long as no earlier report is lost unasked."""
    for name in TABLE, "scores.nc", PICTURE:
        check_output(folder / name, overwrite)


def write_report(scores: xr.Dataset, model: Model, data: xr.Dataset, folder: Path, overwrite: bool = False) -> None:
    """Write the scores as CSV and NetCDF, and a picture of them with the first forecast."""
    check_report_output(folder, overwrite)
    with new_files(folder) as staging:
        scores.to_netcdf(staging / "scores.nc")
        with (staging / TABLE).open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows(_rows(scores))
        draw(scores, model, data, staging / PICTURE)


def _rows(scores: xr.Dataset) -> Iterator[list[object]]:
    yield ["forecast", "channel", "unit", "lead_hours", "starts", *METRICS]
    frame = scores.drop_vars("time").to_dataframe(["forecast", "channel", "prediction_timedelta"])
    for (forecast, channel, lead), row in frame.iterrows():
        yield [forecast, _text(channel), _text(row["unit"]), lead / HOUR, row["starts"], *row[list(METRICS)]]


def _text(value: str) -> str:
    """Keep a name from a user's file from being run as a formula by a spreadsheet."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
