"""What the model knows besides the state: the place, the time of day and the time of year."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..config.times import HOUR, YEAR_DAYS
from ..data.grid import Grid

YEAR_HOURS = 24 * YEAR_DAYS
SEASONS = 365
TIME_FEATURES = 6


def clock_of(times: np.ndarray) -> Tensor:
    """The UTC hour of the day and the hour of the year, (time, 2). Reducing them first keeps float32 precise."""
    hours = (times - np.datetime64("2000-01-01")) / HOUR
    return torch.from_numpy(np.stack([hours % 24, hours % YEAR_HOURS], 1)).float()


class Conditioning(nn.Module):
    """On a torus every place and time is like any other, so there it offers only the static fields given.

    If `zonal`, the position leaves out the longitude, by which a network would learn a short record by heart.
    """

    position: Tensor
    static: Tensor
    seasons: Tensor
    longitude: Tensor
    tides: Tensor

    def __init__(self, grid: Grid, static_fields: int, zonal: bool = False):
        super().__init__()
        self.timed = not all(grid.periodic)
        self.static_names: list[str] = []
        y, x = torch.meshgrid(torch.tensor(grid.y), torch.tensor(grid.x), indexing="ij")
        lat, lon = (y.deg2rad(), x.deg2rad()) if grid.spherical else (0 * y, 0 * x)
        if grid.spherical and grid.periodic[1]:
            sine, cosine = lat.sin(), lat.cos()
            position = torch.stack(
                [cosine, sine, sine.abs(), (sine * cosine).abs(), cosine * lon.sin(), cosine * lon.cos()]
            )
            position = position[:4] if zonal else position
        else:
            position = _standardised(torch.stack([y, x]))[: 2 * self.timed]
        self.register_buffer("position", position.float(), persistent=False)
        self.register_buffer("longitude", lon[:1].float(), persistent=False)
        self.register_buffer("tides", torch.stack([lat.cos(), lat.cos() ** 2])[..., :1].float(), persistent=False)
        self.register_buffer("static", torch.zeros(static_fields, *grid.shape))
        self.register_buffer("seasons", torch.zeros(SEASONS, 2))
        self.place_features, self.time_features = len(position) + static_fields, TIME_FEATURES * self.timed

    def fit_static(self, names: list[str], fields: np.ndarray) -> None:
        self.static_names = names
        self.static.copy_(_standardised(torch.from_numpy(fields)))

    def fit_seasons(self, times: np.ndarray) -> None:
        """A day of the year that training never saw counts as the nearest that it did, so nothing is extrapolated."""
        turns = torch.arange(SEASONS) * (2 * math.pi / SEASONS)
        circle = torch.stack([turns.sin(), turns.cos()], 1)
        days = (clock_of(times)[:, 1] * (SEASONS / YEAR_HOURS)).round().long().unique() % SEASONS
        seen = torch.cat([circle[days], self.seasons[self.seasons.any(1)]])  # with those of an earlier fit
        self.seasons.copy_(seen[(circle @ seen.T).argmax(1)])

    def place(self, mirrored: bool = False) -> Tensor:
        """Position and static fields: (1, place_features, y, x)."""
        return torch.cat([self.position, self.static.flip(-2) if mirrored else self.static])[None]

    def time(self, clock: Tensor) -> Tensor:
        """The daily and half-daily waves of local solar time, and the season: (batch, time_features, y, x)."""
        if not self.timed:
            return clock.new_zeros(len(clock), 0, *self.static.shape[1:])
        solar = clock[:, 0, None, None, None] * (math.pi / 12) + self.longitude
        waves = torch.cat([solar, 2 * solar], 1)
        day = clock[:, 1:] * (SEASONS / YEAR_HOURS)
        index = day[:, 0].long()
        season = self.seasons[index % SEASONS].lerp(self.seasons[(index + 1) % SEASONS], day.frac())
        seasonal = season[..., None, None].expand(-1, -1, *self.static.shape[1:])
        return torch.cat([waves.sin() * self.tides, waves.cos() * self.tides, seasonal], 1)


def _standardised(fields: Tensor) -> Tensor:
    centred = fields - fields.mean((-2, -1), keepdim=True)
    return centred / centred.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1e-30)
