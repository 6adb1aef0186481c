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
from ..verification.published import CONVENTION_BESIDE, NOTES, TABLES
from .charts import Chart, Histogram, Line, Map, Reliability, Scale, Spectra, data_url
from .figures import (
    BLACK,
    BLUE,
    GREEN,
    PINK,
    STYLES,
    is_spherical,
    lead_unit,
    map_aspect,
    map_of,
    over_leads,
    score_curves,
    score_line,
)
from .tables import compared, events_of, findings, limits, summary, title_of

MOST_DRAWN = 12  # channels; the others get only their table


@dataclass
class Panel:
    caption: str
    chart: Chart

    @property
    def image(self) -> str:
        return data_url(self.chart)

    @property
    def scale(self) -> Scale | None:
        return self.chart.scale if isinstance(self.chart, Map) else None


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
    if "latitude" in scores.coords:
        extent = f"the data's own grid of {scores.sizes['y']} by {scores.sizes['x']} cells"
    else:
        extent = _place(scores, scores["y"].values[[0, -1]], scores["x"].values[[0, -1]])
    return template.render(
        name=name,
        summary=summary(scores),
        limits=list(limits(scores)),
        attrs=scores.attrs,
        sections=sections,
        drawn=MOST_DRAWN,
        aspect=map_aspect(scores),
        extent=extent,
        has_events="event" in scores.dims,
    )


def _place(scores: xr.Dataset, y: Iterable[float], x: Iterable[float]) -> str:
    """A point, or the ranges between two."""
    if not is_spherical(scores) and "latitude" not in scores.coords:
        return f"y {' to '.join(map(_number, y))}, x {' to '.join(map(_number, x))}"
    latitudes = (f"{abs(value):.4g}°{'S' if value < 0 else 'N'}" for value in y)
    longitudes = (f"{abs((value + 180) % 360 - 180):.4g}°{'W' if value % 360 > 180 else 'E'}" for value in x)
    return f"{' to '.join(latitudes)}, {' eastward to '.join(longitudes)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _blocks(channel: xr.Dataset, drawn: bool) -> Iterator[Block]:
    """A pooled variable has the curves, and its surfaces have the maps."""
    name = channel["channel"].item()
    curves = drawn and not channel["pooled_in"].item()
    maps = drawn and name in channel.indexes["field"]
    channel = channel.sel(field=name) if maps else channel
    yield _scores(channel, curves)
    yield from map(_event, events_of(channel))
    if curves:
        if channel["published_as"].item():
            yield _published(channel)
        if channel.attrs["members"] > 1:
            yield _ranks(channel)
        if channel["wavenumber"].attrs["resolved"] > 1:
            yield _spectra(channel)
    if maps:
        yield _example(channel)
        if channel["plume_truth"].notnull().all():
            yield _plume(channel)
    if drawn and "tendency_map" in channel:
        yield _drift(channel, curves, maps)
    if drawn and "between_rmse" in channel:
        yield _between(channel, curves, maps)
    if maps and "noise_strength" in channel:
        note = "The standard deviation that the noise alone adds in one hour, as a root mean square over the starts."
        panels = _maps(channel, ["noise strength"], channel["noise_strength"].values[None], "positive")
        yield Block("Learned diffusion", note, [panels])


def _lines(x: np.ndarray, values: xr.DataArray, dim: str) -> list[Line]:
    return [Line(label, x, values.sel({dim: label}).values, *STYLES[label]) for label in values[dim].values]


def _maps(channel: xr.Dataset, captions: Iterable[str], fields: np.ndarray, scale: str | Scale) -> list[Panel]:
    scale = Scale.of(fields, scale) if isinstance(scale, str) else scale
    return [Panel(text, map_of(channel, each, scale)) for text, each in zip(captions, fields, strict=True)]


def _table(part: xr.Dataset, shown: dict[str, list[str]], names: dict[str, str]) -> list[list[str]]:
    """A row for each lead. The model's scores have their intervals on a second line."""
    columns = [["lead", *map(show_duration, part[LEAD].values)], ["starts", *map(str, part["starts"].values)]]
    for metric, forecasts in shown.items():
        for forecast in forecasts:
            columns.append([names[metric] if forecast == "model" else f"{forecast} {names[metric]}"])
            numbers = (part[metric + end].sel(forecast=forecast).values for end in ("", "_low", "_high"))
            for value, low, high in zip(*numbers, strict=True):
                interval = f"\n{_number(low)} to {_number(high)}" if forecast == "model" and np.isfinite(low) else ""
                columns[-1].append(_number(value) + interval)
    return [list(row) for row in zip(*columns, strict=True)]


def _scores(channel: xr.Dataset, curves: bool) -> Block:
    shown = compared(channel)
    table = _table(channel, shown, METRICS)
    if not curves:
        return Block("Scores", "", table=table)
    charts = {metric: score_curves(channel, metric, forecasts) for metric, forecasts in shown.items()}
    note = "Shading, and the range under a number, are 95% confidence intervals."
    if (channel["blocks"] < 2).any():
        note += " A lead has none where the period is too short to hold two independent forecasts."
    panels = [Panel(METRICS[metric], chart) for metric, chart in charts.items()]
    return Block("Scores", note, [panels], charts["rmse"].lines, table)


def _event(event: xr.Dataset) -> Block:
    forecasts = event["forecast"].values.tolist()
    curves = score_curves(event, "brier", forecasts)
    panels = [Panel("Brier score", curves)]
    for lead in showcase(event[LEAD].values):
        probability, frequency, share = (
            event[f"bin_{name}"].sel({LEAD: lead}).values for name in ("probability", "frequency", "share")
        )
        panels.append(Panel(f"reliability, +{show_duration(lead)}", Reliability(probability, frequency, share, BLUE)))
    note = "Reliable probabilities lie on the diagonal. A dot's size shows how often its probability was given."
    table = _table(event, {"brier": forecasts, "fair_brier": ["model"]}, {"brier": "Brier", "fair_brier": "fair Brier"})
    return Block(event["event"].item(), note, [panels], curves.lines, table)


def _published(channel: xr.Dataset) -> Block:
    key, panels = channel["published_as"].item(), []
    source = "sqg" if key == "sqg" else "era5"
    reach = 4 * max(hours for rows in TABLES[key].values() for hours in rows)  # Beyond it, they would be specks.
    channel = channel.isel({LEAD: slice(max(1, int((channel[LEAD].values / HOUR <= reach).sum())))})
    for column, metric in enumerate(("rmse", "crps")):
        lines = [score_line(channel, CONVENTIONS[CONVENTION_BESIDE[source]][metric], "model", HOUR)]
        for (label, rows), colour in zip(TABLES[key].items(), (BLACK, GREEN, PINK), strict=False):
            hours, values = np.array([(lead, row[column]) for lead, row in rows.items() if row[column]]).T
            lines.append(Line(f"{label}, as published", hours, values, colour, dashed=True))
        panels.append(Panel(METRICS[metric], over_leads(lines, "h", 0)))
    return Block("Beside published models", NOTES[source], [panels], lines)


def _ranks(channel: xr.Dataset) -> Block:
    shares = channel["rank_histogram"]
    panels = [
        Panel(f"+{show_duration(lead)}", Histogram(shares.sel({LEAD: lead}).values, BLUE))
        for lead in showcase(channel[LEAD].values)
    ]
    note = "A calibrated ensemble is flat at 1. A U is too narrow, a dome too wide, and a slope biased."
    return Block("Rank histograms", note, [panels])


def _spectrum(power: xr.DataArray, dim: str) -> Spectra:
    attrs = power["wavenumber"].attrs
    power = power.isel(wavenumber=slice(1, attrs["resolved"] + 1))
    return Spectra(_lines(power["wavenumber"].values, power, dim), attrs["long_name"])


def _spectra(channel: xr.Dataset) -> Block:
    power = channel["spectrum"]
    if channel.attrs["members"] == 1:
        power = power.drop_sel(source="ensemble mean")
    leads = showcase(channel[LEAD].values)
    charts = {f"power at +{show_duration(lead)}": _spectrum(power.sel({LEAD: lead}), "source") for lead in leads}
    note = (
        "Realistic members follow the truth at every scale. An ensemble's mean loses the scales that it cannot predict."
    )
    panels = [Panel(caption, chart) for caption, chart in charts.items()]
    return Block("Spectra", note, [panels], next(iter(charts.values())).lines)


def _example(channel: xr.Dataset) -> Block:
    example = channel["example"]
    rows: list[list[Panel]] = []
    states = Scale.of(example.sel(panel="truth").values, "state")
    for lead in example["example_lead"].values:
        rows.append([])
        for name in example["panel"].values.tolist():
            fields = example.sel(example_lead=lead, panel=[name]).values
            shown = "forecast" if name == "ensemble mean" and channel.attrs["members"] == 1 else name
            scale = "positive" if name == "spread" else states
            rows[-1] += _maps(channel, [f"{shown}, +{show_duration(lead)}"], fields, scale)
    return Block("One forecast", f"From {example.attrs['initial_time']}.", rows)


def _plume(channel: xr.Dataset) -> Block:
    plume, (name, unit) = channel["plume"], lead_unit(channel["plume_lead"].values)
    leads = channel["plume_lead"].values / unit
    lines = [
        Line("" if number else "members", leads, course, BLUE + "90", width=0.8)
        for number, course in enumerate(plume.values.T)
    ]
    lines.append(Line("truth", leads, channel["plume_truth"].values, *STYLES["truth"]))
    panel = Panel(_place(channel, [plume.attrs["place_y"]], [plume.attrs["place_x"]]), over_leads(lines, name))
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
        note += f" The finite difference looks {_interval(channel)} ahead, and blurs what moves faster."
    block = Block("Learned drift", note, table=table)
    if curves and channel["wavenumber"].attrs["resolved"] > 1:
        chart = _spectrum(channel["tendency_spectrum"], "rate")
        block.rows.append([Panel("power", chart)])
        block.legend = chart.lines
    if maps:
        fields = channel["tendency_map"].values
        captions = rates + [f"drift less {reference}" for reference in references]
        with_errors = np.concatenate([fields, fields[0] - fields[1:]])
        block.rows.append(_maps(channel, captions, with_errors, Scale.of(fields, "signed")))
    return block


def _between(channel: xr.Dataset, curves: bool, maps: bool) -> Block:
    *_, finding = findings(channel)
    block = Block("States in between", f"Both estimates know the states {_interval(channel)} apart. {finding}")
    if curves:
        name, unit = lead_unit(channel["offset"].values)
        block.legend = _lines(channel["offset"].values / unit, channel["between_rmse"], "interpolation")
        block.rows.append([Panel("RMSE within the interval", over_leads(block.legend, name, 0))])
    if maps:
        errors = channel["between_error_map"]
        captions = [f"{name}'s error, +{errors.attrs['offset_hours']:g}h" for name in errors["interpolation"].values]
        block.rows.append(_maps(channel, captions, errors.values, "signed"))
    return block


def _interval(channel: xr.Dataset) -> str:
    return show_duration(np.timedelta64(round(3600 * channel.attrs["interval_hours"]), "s"))
