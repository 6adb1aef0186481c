"""The charts that both the page and the picture make of one channel of a result."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from ..config.times import DAY, HOUR, MONTH
from ..data.axes import LEAD
from ..data.curvilinear import on_sphere
from .charts import Curves, Line, Map, Scale

BLUE, ORANGE, GREY, BLACK, GREEN, PINK = "#0072b2", "#d55e00", "#8a8a8a", "#111111", "#009e73", "#cc79a7"
STYLES = {  # a colour, and whether the line is dashed
    "model": (BLUE, False),
    "persistence": (ORANGE, True),
    "climatology": (GREY, True),
    "truth": (BLACK, False),
    "members": (BLUE, False),
    "ensemble mean": (GREEN, True),
    "learned drift": (BLUE, False),
    "true tendency": (BLACK, False),
    "finite difference": (ORANGE, True),
    "posterior mean": (BLUE, False),
    "straight line": (ORANGE, True),
}
TICKS = {"h": (1, 2, 3, 6, 12, 24, 48, 120), "days": (1, 2, 5, 10), "months": (1, 3, 6, 12)}
ASPECTS = 0.5, 8  # the narrowest and the widest map


def lead_unit(leads: np.ndarray) -> tuple[str, np.timedelta64]:
    """The unit in which to draw these leads, and its length."""
    if leads.max() >= MONTH and not (leads % MONTH).any():
        return "months", MONTH
    return ("days", DAY) if leads.max() > 20 * DAY else ("h", HOUR)


def over_leads(lines: Sequence[Line], unit: str, level: float | None = None) -> Curves:
    return Curves(lines, f"lead ({unit})", level, TICKS[unit])


def score_line(channel: xr.Dataset, metric: str, forecast: str, unit: np.timedelta64) -> Line:
    value, low, high = (channel[metric + end].sel(forecast=forecast).values for end in ("", "_low", "_high"))
    return Line(forecast, channel[LEAD].values / unit, value, *STYLES[forecast], band=(low, high))


def score_curves(channel: xr.Dataset, metric: str, forecasts: Sequence[str]) -> Curves:
    name, unit = lead_unit(channel[LEAD].values)
    ideal = 1 if metric in ("spread_skill", "acc") else 0
    return over_leads([score_line(channel, metric, forecast, unit) for forecast in forecasts], name, ideal)


def map_of(channel: xr.Dataset, field: np.ndarray, scale: Scale) -> Map:
    """Coastlines follow the land-sea mask or, without one, the field's own mask."""
    masked = np.isnan(field)
    coast = channel["land"].values if "land" in channel else masked
    return Map(field, scale, map_aspect(channel), coast, _outlined(channel["scored"].values, masked))


def _outlined(scored: np.ndarray, masked: np.ndarray) -> np.ndarray:
    """The scored cells, with each masked one taken as its nearest neighbour, so that no outline repeats the coast."""
    if not masked.any():
        return scored
    from scipy.ndimage import distance_transform_edt

    return scored[*distance_transform_edt(masked, return_distances=False, return_indices=True)]


def is_spherical(scores: xr.Dataset) -> bool:
    return "units" in scores["y"].attrs


def map_aspect(scores: xr.Dataset) -> float:
    """A map's width over its height, true at its middle."""
    if "latitude" in scores.coords:
        points = on_sphere(scores["latitude"].values, scores["longitude"].values)
        middles = points[len(points) // 2], points[:, points.shape[1] // 2]
        width, height = (np.linalg.norm(np.diff(line, axis=0), axis=-1).sum() for line in middles)
    else:
        y, x = scores["y"].values, scores["x"].values
        width, height = (np.ptp(axis) * len(axis) / (len(axis) - 1) for axis in (x, y))
        if is_spherical(scores):
            width *= np.cos(np.deg2rad(y.mean()))
    return float(np.clip(width / height, *ASPECTS))
