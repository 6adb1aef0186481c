"""What the model knows besides the state: the place, the time of day and the time of year."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..config.times import DAY
from ..data.grid import Grid
from .blueprint import Blueprint

SEASONS = 365
DAILY_FEATURES, TIME_FEATURES = 4, 6


class Conditioning(nn.Module):
    """On a torus every place and time is like any other, so there it offers only the static fields given.

    A clock is (member, 2): the UTC hour of the day, and the hour of the year.
    """

    position: Tensor
    static: Tensor
    seasons: Tensor
    longitude: Tensor
    tides: Tensor

    def __init__(self, blueprint: Blueprint):
        super().__init__()
        grid, self.calendar = blueprint.layout.grid, blueprint.layout.calendar
        self.timed, self.year_hours = not all(grid.periodic), self.calendar.year_hours
        degrees = np.stack(grid.latlon()) if grid.located else np.zeros((2, *grid.shape))
        lat, lon = torch.from_numpy(np.deg2rad(degrees)).float()
        position = _position(grid, lat, lon, zonal=blueprint.config.mirror)
        tides = torch.stack([lat.cos(), lat.cos() ** 2]) * blueprint.daily
        if not grid.cells:  # One row holds all longitudes, and one column all latitudes.
            lon, tides = lon[:1], tides[..., :1]
        self.register_buffer("position", position, persistent=False)
        self.register_buffer("longitude", lon.contiguous(), persistent=False)
        self.register_buffer("tides", tides.contiguous(), persistent=False)
        self.register_buffer("static", torch.zeros(len(blueprint.static), *grid.shape))
        self.register_buffer("seasons", torch.zeros(SEASONS, 2))
        self.flags = len(blueprint.layout.channels) if blueprint.config.subsets else 0
        self.place_features = len(position) + len(blueprint.static) + self.flags
        self.time_features = TIME_FEATURES if self.timed else 0

    def fit_static(self, fields: np.ndarray) -> None:
        self.static.copy_(_standardised(torch.from_numpy(fields)))

    def fit_seasons(self, times: np.ndarray, interval: np.timedelta64) -> None:
        """A day of the year that training never saw counts as the nearest that it did, so nothing is extrapolated.

        Training sees the days between two `times` that are one `interval` apart.
        """
        firsts = times[:-1][np.diff(times) == interval]
        between = firsts[:, None] + np.arange(min(int(interval / DAY), SEASONS)) * DAY
        hours = self.clock(np.append(times, between))[:, 1]
        days = (hours * (SEASONS / self.year_hours)).round().long().unique() % SEASONS
        turns = torch.arange(SEASONS) * (2 * math.pi / SEASONS)
        circle = torch.stack([turns.sin(), turns.cos()], 1)
        seen = torch.cat([circle[days], self.seasons[self.seasons.any(1)]])  # with those of an earlier fit
        self.seasons.copy_(seen[(circle @ seen.T).argmax(1)])

    def clock(self, times: np.ndarray) -> Tensor:
        return torch.from_numpy(self.calendar.clock(times)).float()

    def place(self, mirrored: bool = False, hidden: Tensor | None = None) -> Tensor:
        """Position, static fields and, with subsets, which channels are `hidden`: (1 or member, feature, y, x)."""
        fixed = torch.cat([self.position, self.static.flip(-2) if mirrored else self.static])[None]
        if not self.flags:
            return fixed
        flags = fixed.new_zeros(1, self.flags) if hidden is None else hidden
        planes = flags[..., None, None].expand(-1, -1, *fixed.shape[2:])
        return torch.cat([fixed.expand(len(flags), -1, -1, -1), planes], 1)

    def time(self, clock: Tensor) -> Tensor:
        """The daily and half-daily waves of local solar time, and the season: (member, time_features, y, x)."""
        shape = self.static.shape[1:]
        if not self.timed:
            return clock.new_zeros(len(clock), 0, *shape)
        hour_of_day, hour_of_year = clock.unbind(1)
        solar = hour_of_day[:, None, None, None] * (math.pi / 12) + self.longitude
        waves = torch.cat([solar, 2 * solar], 1)
        day = hour_of_year * (SEASONS / self.year_hours)
        whole = day.floor()  # The past can reach back before the year's start.
        today, tomorrow = self.seasons[whole.long() % SEASONS], self.seasons[(whole.long() + 1) % SEASONS]
        season = today.lerp(tomorrow, (day - whole)[:, None])[..., None, None].expand(-1, -1, *shape)
        return torch.cat([waves.sin() * self.tides, waves.cos() * self.tides, season], 1)


def _position(grid: Grid, lat: Tensor, lon: Tensor, zonal: bool) -> Tensor:
    """(feature, y, x). If `zonal`, it leaves out the longitude, by which a network learns a short record by heart."""
    if all(grid.periodic):
        return torch.zeros(0, *grid.shape)
    if not (grid.located and grid.periodic[1]):
        axes = torch.tensor(grid.y), torch.tensor(grid.x)
        return _standardised(torch.stack(torch.meshgrid(*axes, indexing="ij"))).float()
    sine, cosine = lat.sin(), lat.cos()
    features = [cosine, sine, sine.abs(), (sine * cosine).abs()]
    if not zonal:
        features += [cosine * lon.sin(), cosine * lon.cos()]
    return torch.stack(features)


def _standardised(fields: Tensor) -> Tensor:
    centred = fields - fields.mean((-2, -1), keepdim=True)
    return centred / centred.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1e-30)
