"""One picture of a result: maps of a forecast of its first channel, above that channel's scores."""

from pathlib import Path

import matplotlib
import xarray as xr
from matplotlib.figure import Figure, SubFigure

from ..config.times import show_duration
from ..verification.metrics import METRICS
from .charts import STYLE, Scale
from .figures import map_aspect, map_of, score_curves
from .tables import compared

WIDTH, MAP_WIDTH, CURVES_HEIGHT = 12, 2.4, 3  # inches
LEAST_ROW = 0.55  # inches: the room for a row's label


def draw(scores: xr.Dataset, path: Path) -> None:
    channel = scores.isel(channel=0, field=0)
    name, unit, members = channel["channel"].item(), channel["unit"].item(), channel.attrs["members"]
    row = max(MAP_WIDTH / max(map_aspect(channel), 0.8), LEAST_ROW) + 0.1
    height = channel.sizes["example_lead"] * row + 0.8
    with matplotlib.rc_context(STYLE | {"font.size": 10}):
        figure = Figure(figsize=(WIDTH, height + CURVES_HEIGHT), layout="constrained")
        cells = figure.add_gridspec(2, height_ratios=[height, CURVES_HEIGHT])
        maps, curves = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
        title = f"{name} from {channel['example'].attrs['initial_time']}"
        maps.suptitle(f"{title}, {members} members" if members > 1 else title)
        _draw_maps(maps, channel, unit)
        _draw_curves(curves, channel, unit)
        figure.savefig(path, dpi=110)


def _draw_maps(figure: SubFigure, channel: xr.Dataset, unit: str) -> None:
    example = channel["example"]
    titles = {"truth": "truth", "ensemble mean": "ensemble mean", "member 0": "one member", "spread": "spread"}
    if "spread" not in example.indexes["panel"]:
        titles = {"truth": "truth", "ensemble mean": "forecast"}
    leads = example["example_lead"].values
    axes = figure.subplots(len(leads), len(titles), squeeze=False)
    states = Scale.of(example.sel(panel="truth").values, "state")
    for column, (panel, title) in zip(axes.T, titles.items(), strict=True):
        fields = example.sel(panel=panel).values
        scale = Scale.of(fields, "positive") if panel == "spread" else states
        for axis, field in zip(column, fields, strict=True):
            map_of(channel, field, scale).draw(axis)
        column[0].set_title(title)
        if title not in ("truth", "ensemble mean"):
            figure.colorbar(scale.mappable, ax=column, label=unit, shrink=0.7, aspect=30)
    for axis, lead in zip(axes[:, 0], leads, strict=True):
        axis.set_ylabel(f"+{show_duration(lead)}")


def _draw_curves(figure: SubFigure, channel: xr.Dataset, unit: str) -> None:
    metrics = {metric: forecasts for metric, forecasts in compared(channel).items() if metric != "bias"}
    axes = figure.subplots(1, len(metrics))
    for axis, (metric, forecasts) in zip(axes, metrics.items(), strict=True):
        score_curves(channel, metric, forecasts).draw(axis)
        axis.set(title=METRICS[metric], ylabel=unit if metric in ("rmse", "crps") else "")
    axes[0].legend()
