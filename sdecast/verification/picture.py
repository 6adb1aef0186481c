"""One picture of a model: maps of a forecast of its first channel, above that channel's scores."""

from pathlib import Path

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure, SubFigure

from ..data.layout import times_of
from ..data.series import at_times
from ..forecasting.ensemble import run_ensembles
from ..model import Model
from ..times import HOUR, show_duration, show_time
from .scores import METRICS

STYLES = {"model": "o-C0", "persistence": "s--C1", "climatology": "^:C7"}


def draw(scores: xr.Dataset, model: Model, data: xr.Dataset, path: Path) -> None:
    """Save the picture of the first start behind `scores`, with the members that were scored."""
    time, leads = scores["time"].values[0], scores["prediction_timedelta"].values
    leads = leads[np.isin(time + leads, times_of(data))]
    leads = leads[np.unique([0, len(leads) // 2, len(leads) - 1])]
    start = model.starts(at_times(data, np.array([time])))[0]
    settings = scores.members, scores.seed, model.stepping_for(dt=f"{scores.dt_hours}h")
    ensemble = run_ensembles(model.dynamics, [start], leads, *settings)[0, :, :, 0]
    truths = model.layout.read(at_times(data, time + leads))[0, 0, :, 0]

    rows, columns = model.layout.grid.shape
    height = len(leads) * (2.5 * np.clip(rows / columns, 0.3, 1.2) + 0.1) + 0.6
    name, unit = model.layout.channels[0], model.layout.units[0]
    with matplotlib.rc_context({"text.parse_math": False}):  # A dollar sign in a user's name is not mathematics.
        figure = Figure(figsize=(12, height + 3), layout="constrained")
        cells = figure.add_gridspec(2, height_ratios=[height, 3])
        maps, curves = figure.add_subfigure(cells[0]), figure.add_subfigure(cells[1])
        maps.suptitle(f"{name} from {show_time(time)}, {len(ensemble)} members")
        _draw_maps(maps, leads, truths, ensemble, unit)
        _draw_curves(curves, scores.isel(channel=0), unit)
        figure.savefig(path, dpi=110)


def _draw_maps(figure: SubFigure, leads: np.ndarray, truths: np.ndarray, ensemble: np.ndarray, unit: str) -> None:
    axes = figure.subplots(len(leads), 4, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    spread = ensemble.std(0, ddof=1)
    panels = {"truth": truths, "ensemble mean": ensemble.mean(0), "one member": ensemble[0], "spread": spread}
    for column, (title, fields) in zip(axes.T, panels.items(), strict=True):
        low, high = (0, np.quantile(spread, 0.999)) if title == "spread" else np.quantile(truths, [0.002, 0.998])
        colours = "viridis" if title == "spread" else "RdBu_r"
        for axis, field in zip(column, fields, strict=True):
            image = axis.imshow(field, origin="lower", vmin=low, vmax=high, cmap=colours)
        column[0].set_title(title)
        if title in ("one member", "spread"):
            figure.colorbar(image, ax=column, label=unit, shrink=0.7, aspect=30)
    for axis, lead in zip(axes[:, 0], leads, strict=True):
        axis.set_ylabel(f"+{show_duration(lead)}")


def _draw_curves(figure: SubFigure, scores: xr.Dataset, unit: str) -> None:
    hours = scores["prediction_timedelta"].values / HOUR
    axes = figure.subplots(1, len(METRICS))
    for axis, (metric, title) in zip(axes, METRICS.items(), strict=True):
        ratio = metric == "spread_skill"
        for forecast in ["model"] if ratio else STYLES:
            axis.plot(hours, scores[metric].sel(forecast=forecast), STYLES[forecast], label=forecast)
        if ratio:
            axis.axhline(1, color="black", linewidth=0.8)
        axis.update_datalim([(0, 0)])  # so that the margin above is a share of the whole range
        axis.autoscale()
        axis.set(xlabel="lead (h)", ylabel="" if ratio else unit, title=title, xlim=(0, None), ylim=(0, None))
    axes[0].legend()
