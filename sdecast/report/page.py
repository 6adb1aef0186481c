"""The HTML report: which figures it holds, and what it says about them. report.html lays them out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
import numpy as np
import xarray as xr

from ..config.times import HOUR, show_duration
from ..data.axes import LEAD
from ..verification.example import showcase
from ..verification.metrics import CONVENTIONS, METRICS
from ..verification.published import NOTES, TABLES
from . import charts
from .charts import Line, Scale
from .tables import findings, summary, table_columns, title_of

MOST_DRAWN = 12  # channels; the others get only their table
BLUE, ORANGE, GREY, BLACK, GREEN, PINK = "#0072b2", "#d55e00", "#8a8a8a", "#111111", "#009e73", "#cc79a7"
STYLES = {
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


@dataclass
class Panel:
    caption: str
    image: str
    scale: Scale | None = None  # for a map


@dataclass
class Block:
    """A heading, a note, and under them a legend, rows of panels and a table whose first row is its head."""

    title: str
    note: str
    rows: list[list[Panel]] = field(default_factory=list)
    legend: Sequence[Line] = ()
    table: list[list[str]] = field(default_factory=list)


def render(scores: xr.Dataset, name: str) -> str:
    """The whole page, for the result of `sdecast.score` of the model or file called `name`."""
    order = np.argsort(scores["pooled_in"].values != "", kind="stable")  # A pooled variable precedes its surfaces.
    channels = [scores.isel(channel=index) for index in order]
    sections = [(title_of(each), list(_blocks(each, index < MOST_DRAWN))) for index, each in enumerate(channels)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.render(
        name=name,
        summary=summary(scores),
        attrs=scores.attrs,
        sections=sections,
        drawn=MOST_DRAWN,
        aspect=map_aspect(scores),
        extent=_place(scores, *(scores[axis].values[[0, -1]] for axis in "yx")),
    )


def map_aspect(scores: xr.Dataset) -> float:
    """A map's width over its height, true at its middle latitude."""
    y, x = scores["y"].values, scores["x"].values
    width, height = (np.ptp(axis) * len(axis) / (len(axis) - 1) for axis in (x, y))
    return float(np.clip(width / height * (np.cos(np.deg2rad(y.mean())) if _spherical(scores) else 1), 0.5, 4))


def _spherical(scores: xr.Dataset) -> bool:
    return "units" in scores["y"].attrs


def _place(scores: xr.Dataset, y: Iterable[float], x: Iterable[float]) -> str:
    """A point, or the ranges between two."""
    if not _spherical(scores):
        return f"y {' to '.join(map(_number, y))}, x {' to '.join(map(_number, x))}"
    latitudes = (f"{abs(value):.4g}°{'S' if value < 0 else 'N'}" for value in y)
    longitudes = (f"{abs((value + 180) % 360 - 180):.4g}°{'W' if value % 360 > 180 else 'E'}" for value in x)
    return f"{' to '.join(latitudes)}, {' eastward to '.join(longitudes)}"


def _blocks(channel: xr.Dataset, drawn: bool) -> Iterator[Block]:
    """A pooled variable has the curves, and its surfaces have the maps."""
    name = channel["channel"].item()
    curves, maps = drawn and not channel["pooled_in"].item(), drawn and name in channel.indexes["field"]
    channel = channel.sel(field=name) if maps else channel
    yield _scores(channel, curves)
    if curves:
        if channel["published_as"].item():
            yield _published(channel)
        if channel.attrs["members"] > 1:
            yield _ranks(channel)
        yield _spectra(channel)
    if maps:
        yield _example(channel)
        yield _plume(channel)
    if drawn and "tendency_map" in channel:
        yield _drift(channel, curves, maps)
    if drawn and "between_rmse" in channel:
        yield _between(channel, curves, maps)
    if maps and "noise_strength" in channel:
        note = "The standard deviation that the noise alone adds in one hour, as a root mean square over the starts."
        yield Block(
            "Learned diffusion", note, [_maps(["noise strength"], channel["noise_strength"].values[None], "positive")]
        )


def _lines(x: np.ndarray, values: xr.DataArray, dim: str) -> list[Line]:
    return [Line(label, x, values.sel({dim: label}).values, *STYLES[label]) for label in values[dim].values]


def _score_line(channel: xr.Dataset, metric: str, forecast: str) -> Line:
    value, low, high = (channel[metric + end].sel(forecast=forecast).values for end in ("", "_low", "_high"))
    return Line(forecast, channel[LEAD].values / HOUR, value, *STYLES[forecast], band=(low, high))


def _maps(captions: Iterable[str], fields: np.ndarray, scale: str | Scale) -> list[Panel]:
    scale = Scale.of(fields, scale) if isinstance(scale, str) else scale
    return [Panel(text, charts.map_image(each, scale), scale) for text, each in zip(captions, fields, strict=True)]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _scores(channel: xr.Dataset, curves: bool) -> Block:
    columns = table_columns(channel)
    lines = {column: _score_line(channel, *column) for column in columns}
    table = [["lead", "starts", *(METRICS[m] if f == "model" else f"{f} {METRICS[m]}" for m, f in columns)]]
    for index, (lead, starts) in enumerate(zip(channel[LEAD].values, channel["starts"].values, strict=True)):
        table.append([show_duration(lead), str(starts)])
        for line in lines.values():
            assert line.band is not None
            low, high = (_number(bound[index]) for bound in line.band)
            shown = line.label == "model" and low != "nan"
            table[-1].append(_number(line.y[index]) + f"\n{low} to {high}" * shown)
    if not curves:
        return Block("Scores", "", table=table)
    panels = []
    for metric in dict.fromkeys(metric for metric, _ in columns):
        own = [line for (other, _), line in lines.items() if other == metric]
        panels.append(Panel(METRICS[metric], charts.curves(own, "lead (h)", float(metric == "spread_skill"))))
    note = "Shading, and the range under a number, are 95% confidence intervals."
    if (channel["blocks"] < 2).any():
        note += " A lead has none where the period is too short to hold two independent forecasts."
    return Block("Scores", note, [panels], [line for (metric, _), line in lines.items() if metric == "rmse"], table)


def _published(channel: xr.Dataset) -> Block:
    key, panels = channel["published_as"].item(), []
    reach = 4 * max(hours for rows in TABLES[key].values() for hours in rows)  # Beyond it, they would be specks.
    channel = channel.isel({LEAD: slice(max(1, int((channel[LEAD].values / HOUR <= reach).sum())))})
    for column, metric in enumerate(("rmse", "crps"), 1):
        lines = [_score_line(channel, CONVENTIONS["andrae"][metric], "model")]
        for (label, rows), colour in zip(TABLES[key].items(), (BLACK, GREEN, PINK), strict=False):
            points = np.array([(hours, *values) for hours, values in rows.items()], float)
            points = points[np.isfinite(points[:, column])]
            lines.append(Line(f"{label}, as published", points[:, 0], points[:, column], colour, dashed=True))
        panels.append(Panel(METRICS[metric], charts.curves(lines, "lead (h)", 0)))
    return Block("Beside published models", NOTES["sqg" if key == "sqg" else "era5"], [panels], lines)


def _ranks(channel: xr.Dataset) -> Block:
    shares = channel["rank_histogram"]
    panels = [
        Panel(f"+{show_duration(lead)}", charts.histogram(shares.sel({LEAD: lead}).values, BLUE))
        for lead in showcase(channel[LEAD].values)
    ]
    note = "A calibrated ensemble is flat at 1. A U is too narrow, a dome too wide, and a slope biased."
    return Block("Rank histograms", note, [panels])


def _spectrum(caption: str, power: xr.DataArray, dim: str) -> tuple[Panel, list[Line]]:
    attrs = power["wavenumber"].attrs
    power = power.isel(wavenumber=slice(1, attrs["resolved"] + 1))
    lines = _lines(power["wavenumber"].values, power, dim)
    return Panel(caption, charts.log_curves(lines, attrs["long_name"])), lines


def _spectra(channel: xr.Dataset) -> Block:
    power = channel["spectrum"].isel(source=slice(None if channel.attrs["members"] > 1 else 2))
    leads = showcase(channel[LEAD].values)
    drawn = [_spectrum(f"power at +{show_duration(lead)}", power.sel({LEAD: lead}), "source") for lead in leads]
    note = (
        "Realistic members follow the truth at every scale. An ensemble's mean loses the scales that it cannot predict."
    )
    return Block("Spectra", note, [[panel for panel, _ in drawn]], drawn[0][1])


def _example(channel: xr.Dataset) -> Block:
    example, rows = channel["example"], []
    names = example["panel"].values.tolist() if channel.attrs["members"] > 1 else ["truth", "forecast"]
    states = Scale.of(example.sel(panel="truth").values, "state")
    for lead, fields in zip(example["example_lead"].values, example.values, strict=True):
        captions = [f"{name}, +{show_duration(lead)}" for name in names]
        rows.append(_maps(captions[:4], fields[:4], states))
        if "spread" in names:
            rows[-1] += _maps(captions[4:], fields[4:], "positive")
    return Block("One forecast", f"From {example.attrs['initial_time']}.", rows)


def _plume(channel: xr.Dataset) -> Block:
    hours, plume = channel["plume_lead"].values / HOUR, channel["plume"]
    lines = [Line("members" * (i == 0), hours, each, BLUE + "90", width=0.8) for i, each in enumerate(plume.values.T)]
    lines += [Line("truth", hours, channel["plume_truth"].values, *STYLES["truth"])]
    place = _place(channel, [plume.attrs["place_y"]], [plume.attrs["place_x"]])
    panel = Panel(place, charts.curves(lines, "lead (h)"))
    return Block("Plume", "The same forecast in one cell, at the scored leads.", [[panel]], lines)


def _drift(channel: xr.Dataset, curves: bool, maps: bool) -> Block:
    rates, size = channel["rate"].values.tolist(), channel["tendency_rms"]
    references = channel["reference"].values.tolist() if "reference" in channel.coords else []
    table = [["per hour", "RMS", *(f"RMS difference from the {reference}" for reference in references)]]
    for index, rate in enumerate(rates):
        errors = channel["tendency_error"].values[index] if references else []
        table.append([rate, *map(_number, (size.values[index], *errors))])
    note = f"Rates of change per hour, at {size.attrs['starts']} starts; the maps show the first."
    if "finite difference" in rates:
        note += (
            f" The finite difference looks {channel.attrs['interval_hours']:g} h ahead, and blurs what moves faster."
        )
    block = Block("Learned drift", note, table=table)
    if curves:
        panel, block.legend = _spectrum("power", channel["tendency_spectrum"], "rate")
        block.rows.append([panel])
    if maps:
        fields = channel["tendency_map"].values
        captions = rates + [f"drift less {reference}" for reference in references]
        block.rows.append(_maps(captions, np.concatenate([fields, fields[0] - fields[1:]]), Scale.of(fields, "signed")))
    return block


def _between(channel: xr.Dataset, curves: bool, maps: bool) -> Block:
    *_, finding = findings(channel)
    note = f"Both estimates know the states {channel.attrs['interval_hours']:g} h apart. {finding}"
    block = Block("States in between", note)
    if curves:
        block.legend = _lines(channel["offset"].values / HOUR, channel["between_rmse"], "interpolation")
        block.rows.append([Panel("RMSE", charts.curves(block.legend, "hours into the interval", 0))])
    if maps:
        errors = channel["between_error_map"]
        captions = [f"{name}'s error, +{errors.attrs['offset_hours']:g}h" for name in errors["interpolation"].values]
        block.rows.append(_maps(captions, errors.values, "signed"))
    return block
