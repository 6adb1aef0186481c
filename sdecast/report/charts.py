"""Curves, histograms and maps. Each draws itself on some axes, of the picture or of an image for the page.

They hold no text of the user's: their callers write captions and legends.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, MultipleLocator, NullLocator

MOST_PIXELS = 480
MOST_MARKERS = 16
WIDE = 4  # Intervals that reach this many times as high as their curves would flatten them on a linear axis.
MASKED = "#d4d4d4"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sdecast",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "text.parse_math": False,  # A dollar sign in a user's name is not mathematics.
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

    def draw(self, axes: Axes, marked: bool = True) -> None:
        few = marked and len(self.x) <= MOST_MARKERS and self.width > 1
        style = ("o" if few else "") + ("--" if self.dashed else "-")
        axes.plot(self.x, self.y, style, markersize=3, color=self.colour, linewidth=self.width, label=self.label)
        if self.band is not None:
            axes.fill_between(self.x, *self.band, color=self.colour, alpha=0.15, linewidth=0)
            if few:
                axes.vlines(self.x, *self.band, color=self.colour, alpha=0.5, linewidth=0.8)


@dataclass(frozen=True)
class Curves:
    """Lines from x = 0, on axes that hold all their intervals, and `level` too, which is marked.

    Attributes:
        steps: The spacings of the ticks along x to choose from, if not any will do.
    """

    lines: Sequence[Line]
    xlabel: str
    level: float | None = None
    steps: Sequence[float] = ()

    def draw(self, axes: Axes) -> None:
        values = np.concatenate([line.y for line in self.lines])
        ends = np.concatenate([values, *(np.ravel(line.band) for line in self.lines if line.band is not None)])
        values, ends = values[np.isfinite(values)], ends[np.isfinite(ends)]
        logarithmic = len(values) and ends.min() > 0 and ends.max() > WIDE * values.max()
        for line in self.lines:
            line.draw(axes)
        if logarithmic:
            axes.set_yscale("log")
            _plain_ticks(axes.yaxis, LogLocator(subs=(1,) if ends.max() > 300 * ends.min() else (1, 3), numticks=7))
        else:
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if self.level is not None and (self.level or not logarithmic):
            axes.axhline(self.level, color="black", linewidth=0.7)
            axes.update_datalim([(0, self.level), (0, self.level if logarithmic else 0)])
        axes.update_datalim([(0, 0)], updatey=False)
        axes.margins(0.03, 0.06)
        axes.autoscale_view()
        axes.set(xlabel=self.xlabel, xlim=(0, None))
        if self.level is not None and not logarithmic and not (ends < 0).any():
            axes.set_ylim(bottom=0)
        last = axes.get_xlim()[1]
        if step := next((step for step in self.steps if step < last < 7 * step), None):
            axes.xaxis.set_major_locator(MultipleLocator(step))


@dataclass(frozen=True)
class Spectra:
    """Lines on logarithmic axes."""

    lines: Sequence[Line]
    xlabel: str

    def draw(self, axes: Axes) -> None:
        axes.set(xscale="log", yscale="log", xlabel=self.xlabel)
        top = max(line.y.max() for line in self.lines) or 1.0
        for line in self.lines:
            Line(line.label, line.x, line.y.clip(top * 1e-12), line.colour, line.dashed).draw(axes, marked=False)
        _plain_ticks(axes.xaxis, LogLocator(subs=(1, 2, 5) if self.lines[0].x.max() < 100 else (1, 3)))
        _plain_ticks(axes.yaxis, LogLocator(numticks=6))


@dataclass(frozen=True)
class Histogram:
    """A rank histogram, over the flat one of a calibrated ensemble."""

    shares: np.ndarray
    colour: str

    def draw(self, axes: Axes) -> None:
        count = len(self.shares)
        axes.stairs(self.shares * count, np.arange(count + 1) - 0.5, fill=True, color=self.colour, alpha=0.75)
        axes.axhline(1, color="black", linewidth=0.7)
        axes.set(xlabel="members below the truth", ylim=(0, max(2, axes.get_ylim()[1])))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


@dataclass(frozen=True)
class Reliability:
    """How often an event happened against the chance that it was given. A dot's area is its bin's share."""

    probability: np.ndarray
    frequency: np.ndarray
    share: np.ndarray
    colour: str

    def draw(self, axes: Axes) -> None:
        used = self.share > 0
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.7)
        axes.plot(self.probability[used], self.frequency[used], color=self.colour, linewidth=1.2)
        axes.scatter(
            self.probability[used], self.frequency[used], 6 + 150 * self.share[used], self.colour, clip_on=False
        )
        axes.set(xlabel="forecast probability", ylabel="observed frequency", xlim=(0, 1), ylim=(0, 1))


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
            low, high = np.nanquantile(values, [0.002, 0.998])
            return cls(float(low), float(high if high > low else max(np.nanmax(values), low + 1e-30)), "RdYlBu_r")
        top = float(np.nanquantile(np.abs(values), 0.998)) or 1.0
        return cls(-top, top, "RdBu_r") if kind == "signed" else cls(0.0, top, "viridis")

    @property
    def mappable(self) -> ScalarMappable:
        colours = matplotlib.colormaps[self.colours].with_extremes(bad=MASKED)
        return ScalarMappable(Normalize(self.low, self.high), colours)

    @property
    def stops(self) -> str:
        return ",".join(map(to_hex, self.mappable.cmap(np.linspace(0, 1, 11))))


@dataclass(frozen=True)
class Map:
    """A field, with y upward, and grey where it is NaN.

    Attributes:
        aspect: The map's width over its height.
        coast: True on one side of the coastlines.
        scored: True inside a dashed outline.
    """

    field: np.ndarray
    scale: Scale
    aspect: float
    coast: np.ndarray
    scored: np.ndarray

    def draw(self, axes: Axes) -> None:
        rows, columns = self.field.shape
        stride = -(-max(rows, columns) // MOST_PIXELS)
        image = self.scale.mappable.to_rgba(self.field[::stride, ::stride], bytes=True)
        axes.imshow(image, origin="lower", extent=(0, columns, 0, rows), interpolation="nearest")
        for inside, style in (self.coast, "solid"), (self.scored, "dashed"):
            if inside.any() and not inside.all():
                centres = np.arange(columns) + 0.5, np.arange(rows) + 0.5
                axes.contour(*centres, inside, [0.5], colors="black", linewidths=0.6, linestyles=style)
        axes.set(xticks=[], yticks=[], aspect=columns / rows / self.aspect, frame_on=False)


Chart = Curves | Spectra | Histogram | Reliability | Map


def data_url(chart: Chart) -> str:
    """The chart as an image of its own. Margins are fixed, since working them out takes longer than the drawing."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        if isinstance(chart, Map):
            width = 3.6 if chart.aspect <= 2.5 else 7.2
            figure = Figure(figsize=(width, width / chart.aspect))
            chart.draw(figure.add_axes((0, 0, 1, 1)))
            figure.savefig(buffer, format="png", dpi=100, metadata={"Software": "sdecast"})
        else:
            figure = Figure(figsize=(3.4, 2.5))
            axes = figure.add_axes((0.17, 0.18, 0.79, 0.75))
            axes.xaxis.set_label_coords(0.5, -0.14)
            chart.draw(axes)
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    kind = "png" if isinstance(chart, Map) else "svg+xml"
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _plain_ticks(axis: Any, locator: LogLocator) -> None:
    axis.set_major_locator(locator)
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
