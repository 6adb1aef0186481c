"""Small charts and maps as data URLs. They hold no text of the user's: the page writes captions and legends."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, MultipleLocator, NullLocator

MOST_PIXELS = 360
MOST_MARKERS = 16
HOUR_TICKS = (1, 2, 3, 6, 12, 24, 48, 120, 240)
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sdecast",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


@dataclass(frozen=True)
class Line:
    """A curve, with an interval around it if `band` is given. One with no label stays out of the legend."""

    label: str
    x: np.ndarray
    y: np.ndarray
    colour: str
    dashed: bool = False
    band: tuple[np.ndarray, np.ndarray] | None = None
    width: float = 1.6


@dataclass(frozen=True)
class Scale:
    """The colours of a map, from `low` to `high`."""

    low: float
    high: float
    colours: str

    @classmethod
    def of(cls, values: np.ndarray, kind: str) -> "Scale":
        """A scale for `values` of a "state", a "signed" quantity or a "positive" one, unmoved by a few outliers."""
        if kind == "state":
            low, high = np.quantile(values, [0.002, 0.998])
            return cls(float(low), float(high), "RdYlBu_r")
        top = float(np.quantile(np.abs(values), 0.998)) or 1.0
        return cls(-top, top, "RdBu_r") if kind == "signed" else cls(0.0, top, "viridis")

    @property
    def stops(self) -> str:
        return ",".join(map(to_hex, matplotlib.colormaps[self.colours](np.linspace(0, 1, 11))))


def map_image(field: np.ndarray, scale: Scale) -> str:
    """One pixel for each cell, or for every few cells of a fine grid, with y upward."""
    stride, buffer = -(-max(field.shape) // MOST_PIXELS), io.BytesIO()
    imsave(
        buffer,
        field[::stride, ::stride],
        scale.low,
        scale.high,
        scale.colours,
        "png",
        "lower",
        metadata={"Software": "sdecast"},
    )
    return _data_url("image/png", buffer)


def curves(lines: Sequence[Line], xlabel: str, level: float | None = None) -> str:
    """`lines` over hours, on linear axes, which take in `level` and mark it."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_chart(xlabel)
        for line in lines:
            _plot(axes, line, "o" if len(line.x) <= MOST_MARKERS and line.width > 1 else "")
        if level is not None:
            axes.axhline(level, color="black", linewidth=0.7)
            axes.update_datalim([(0, level)])
        axes.update_datalim([(0, 0)], updatey=False)
        axes.margins(0.03, 0.15)
        axes.autoscale_view()
        low, high = axes.get_ylim()  # The interval of a few starts can be so wide that it would flatten the curves.
        for line in lines:
            if line.band is not None:
                band = np.clip(line.band, low, high)
                axes.fill_between(line.x, *band, color=line.colour, alpha=0.15, linewidth=0)
                if len(line.x) <= MOST_MARKERS:
                    axes.vlines(line.x, *band, color=line.colour, alpha=0.5, linewidth=0.8)
        never_negative = level is not None and not any((line.y < 0).any() for line in lines)
        axes.set(xlim=(0, None), ylim=(max(low, 0) if never_negative else low, high))
        last = axes.get_xlim()[1]
        if 2 < last < 7 * HOUR_TICKS[-1]:
            axes.xaxis.set_major_locator(MultipleLocator(next(step for step in HOUR_TICKS if last < 7 * step)))
        return _svg(figure)


def log_curves(lines: Sequence[Line], xlabel: str) -> str:
    """`lines` on logarithmic axes."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_chart(xlabel)
        axes.set(xscale="log", yscale="log")
        top = max(line.y.max() for line in lines) or 1.0
        for line in lines:
            _plot(axes, Line(line.label, line.x, line.y.clip(top * 1e-12), line.colour, line.dashed), "")
        for axis, locator in (axes.xaxis, LogLocator(subs=(1, 2, 5))), (axes.yaxis, LogLocator(numticks=6)):
            axis.set_major_locator(locator)
            axis.set_minor_locator(NullLocator())
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        return _svg(figure)


def histogram(shares: np.ndarray, colour: str) -> str:
    """A rank histogram, over the flat one of a calibrated ensemble."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_chart("members below the truth")
        axes.stairs(shares * len(shares), np.arange(len(shares) + 1) - 0.5, fill=True, color=colour, alpha=0.75)
        axes.axhline(1, color="black", linewidth=0.7)
        axes.set_ylim(0, max(2, axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return _svg(figure)


def _new_chart(xlabel: str) -> tuple[Figure, Axes]:
    """Margins are fixed, since working them out takes longer than the drawing."""
    figure = Figure(figsize=(3.4, 2.5))
    axes = figure.add_axes((0.17, 0.18, 0.79, 0.75))
    axes.set_xlabel(xlabel)
    axes.xaxis.set_label_coords(0.5, -0.14)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure, axes


def _plot(axes: Axes, line: Line, marker: str) -> None:
    style = "--" if line.dashed else "-"
    axes.plot(line.x, line.y, linestyle=style, marker=marker, markersize=3, color=line.colour, linewidth=line.width)


def _svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _data_url("image/svg+xml", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
