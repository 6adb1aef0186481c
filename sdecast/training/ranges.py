"""Finding each channel's range, from the user's word, the metadata and the training data, in that order."""

import math

import numpy as np

from ..data.axes import spread_evenly
from ..data.layout import Layout
from ..data.names import identify
from ..data.series import Series
from ..nets.bounds import Bound

STATES, VALUES = 256, 400_000  # the most that are looked at; the values are those of one channel
SLACK = 0.05  # standard deviations by which packing or numerics may have taken the data past a stated bound
PILE = 0.01  # the share of the values that must lie exactly at an extreme to make it a bound
NEAR = 0.5  # standard deviations. Data crowd against a bound if the share PILE of them lies this near it.


def find_bounds(series: Series, stated: np.ndarray, asked: dict[str, list[float | None]]) -> tuple[Bound, ...]:
    """`stated` is the (channel, 2) ranges that the metadata give, and `asked` is `Config.bounds`."""
    overrides, bounds = _by_channel(series.layout, asked), []
    for channel, sample in enumerate(_samples(series)):
        if channel in overrides:
            low, high = overrides[channel]
        else:
            low, mirrored = _lower_bound(sample, stated[channel, 0]), _lower_bound(-sample, -stated[channel, 1])
            high = None if mirrored is None else 0.0 - mirrored
        bound = Bound(channel, low, high)
        if low is None and high is None:
            continue
        if np.ptp(sample.clip(*bound.ends)) == 0 < np.ptp(sample):
            raise ValueError(
                f"The bounds of {series.layout.channels[channel]!r} leave out all of its values, which run from "
                f"{sample.min():g} to {sample.max():g}. Give them in the data's unit."
            )
        crowded = _crowds(sample, bound.ends[0]) or _crowds(-sample, -bound.ends[1])
        bounds.append(bound.with_knots(sample) if crowded else bound)
    return tuple(bounds)


def _by_channel(layout: Layout, asked: dict[str, list[float | None]]) -> dict[int, list[float | None]]:
    owners = [variable.name for variable in layout.variables for _ in variable.channels]
    ranges: dict[int, list[float | None]] = {}
    for name, ends in asked.items():
        channels = [
            channel
            for channel, owner in enumerate(owners)
            if name in (owner, layout.channels[channel]) or identify(name) == identify(owner)
        ]
        if not channels:
            raise ValueError(f"bounds names {name!r}, but the model forecasts {', '.join(layout.names)}.")
        ranges |= dict.fromkeys(channels, ends)
    return ranges


def _samples(series: Series) -> list[np.ndarray]:
    """For each channel, values from all over the period and the cells that are not masked."""
    every = np.argwhere(np.ones((series.runs, len(series.times)), bool))
    windows = every[spread_evenly(len(every), STATES)]
    random, most = np.random.default_rng(0), VALUES // len(windows)
    cells = [random.permutation(np.flatnonzero(valid))[:most] for valid in series.layout.valid]
    parts: list[list[np.ndarray]] = [[] for _ in cells]
    for block in series.sample(windows):
        for channel, chosen in enumerate(cells):
            parts[channel].append(block[:, 0, channel].reshape(len(block), -1)[:, chosen].ravel())
    return [np.concatenate(part) for part in parts]


def _lower_bound(sample: np.ndarray, stated: float) -> float | None:
    """The lowest value if the data pile up on it. Else the stated bound, or 0, if the data bear it out."""
    least, spread = float(sample.min()), float(sample.std(dtype=np.float64))
    if not spread:
        return None
    stated_holds = math.isfinite(stated) and least >= stated - SLACK * spread
    at_least = (sample == least).sum()
    at_next = (sample == sample[sample > least].min()).sum()
    if at_least >= max(10, PILE * len(sample), 3 * at_next):
        return max(least, float(stated)) if stated_holds else least
    if stated_holds:
        return float(stated)
    return 0.0 if least >= 0 and _crowds(sample, 0.0) else None


def _crowds(sample: np.ndarray, low: float) -> bool:
    return bool(np.quantile(sample, PILE) - low < NEAR * sample.std(dtype=np.float64))


def describe_bounds(bounds: tuple[Bound, ...], layout: Layout) -> str:
    texts = []
    for bound in bounds:
        if bound.high is None:
            limits = f"at least {bound.low:g}"
        elif bound.low is None:
            limits = f"at most {bound.high:g}"
        else:
            limits = f"from {bound.low:g} to {bound.high:g}"
        texts.append(f"{layout.channels[bound.channel]} {limits}")
    return ", ".join(texts) or "none"
