"""One picture of a result: maps of a forecast of its first channel, above that channel's scores."""

from pathlib import Path

import matplotlib
import xarray as xr
from matplotlib.figure import Figure, SubFigure

from ..config.times import HOUR, show_duration
from ..data.axes import LEAD
from ..verification.metrics import METRICS
from .charts import Scale
from .page import STYLES, map_aspect
from .tables import table_columns

WIDTH, MAP_WIDTH, CURVES_HEIGHT = 12, 2.4, 3  # inches


def draw(scores: xr.Dataset, path: Path) -> None:
    scores = scores.isel(channel=0, field=0)
    name, unit, members = scores["channel"].item(), scores["unit"].item(), scores.attrs["members"]
    aspect = map_aspect(scores)
    height = scores.sizes["example_lead"] * (MAP_WIDTH / max(aspect, 0.8) + 0.1) + 0.8
    with matplotlib.rc_context({"text.parse_math": False}):  # A dollar sign in a user's name is not mathematics.
        figure = Figure(figsize=(WIDTH, height + CURVES_HEIGHT), layout="constrained")
        cells = figure.add_gridspec(2, height_ratios=[height, CURVES_HEIGHT])
        maps, curves = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
        title = f"{name} from {scores['example'].attrs['initial_time']}"
        maps.suptitle(f"{title}, {members} members" if members > 1 else title)
        _draw_maps(maps, scores["example"], aspect, unit)
        _draw_curves(curves, scores, unit)
        figure.savefig(path, dpi=110)


def _draw_maps(figure: SubFigure, example: xr.DataArray, aspect: float, unit: str) -> None:
    titles = {"truth": "truth", "ensemble mean": "ensemble mean", "member 0": "one member", "spread": "spread"}
    if "spread" not in example.indexes["panel"]:
        titles = {"truth": "truth", "ensemble mean": "forecast"}
    leads = example["example_lead"].values
    axes = figure.subplots(len(leads), len(titles), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    states = Scale.of(example.sel(panel="truth").values, "state")
    for column, (panel, title) in zip(axes.T, titles.items(), strict=True):
        fields = example.sel(panel=panel).values
        scale = Scale.of(fields, "positive") if panel == "spread" else states
        for axis, field in zip(column, fields, strict=True):
            image = axis.imshow(
                field, scale.colours, origin="lower", vmin=scale.low, vmax=scale.high, extent=(0, aspect, 0, 1)
            )
        column[0].set_title(title)
        if title not in ("truth", "ensemble mean"):
            figure.colorbar(image, ax=column, label=unit, shrink=0.7, aspect=30)
    for axis, lead in zip(axes[:, 0], leads, strict=True):
        axis.set_ylabel(f"+{show_duration(lead)}")


def _draw_curves(figure: SubFigure, scores: xr.Dataset, unit: str) -> None:
    hours, columns = scores[LEAD].values / HOUR, table_columns(scores)
    metrics = list(dict.fromkeys(metric for metric, _ in columns if metric != "bias"))
    axes = figure.subplots(1, len(metrics))
    for axis, metric in zip(axes, metrics, strict=True):
        ratio = metric == "spread_skill"
        for forecast in (forecast for other, forecast in columns if other == metric):
            colour, dashed = STYLES[forecast]
            axis.plot(
                hours,
                scores[metric].sel(forecast=forecast),
                "o--" if dashed else "o-",
                color=colour,
                markersize=4,
                label=forecast,
            )
        if ratio:
            axis.axhline(1, color="black", linewidth=0.8)
        axis.update_datalim([(0, 0)])  # so that the margin above is a share of the whole range
        axis.autoscale()
        axis.set(xlabel="lead (h)", ylabel="" if ratio else unit, title=METRICS[metric], xlim=(0, None), ylim=(0, None))
    axes[0].legend()
