"""The learned SDE, and the normalisation that defines its state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sdesolve

from ..config import Network
from ..data.layout import Layout
from ..times import HOUR
from .stepping import Stepping
from .unet import UNet

INITIAL_NOISE = 0.3  # of the typical change, over one interval
NOISE_GAIN = 3.0  # lets log g move three times as fast as the other parameters that share its optimiser


def hour_of_day(times: np.ndarray) -> Tensor:
    """UTC hours in [0, 24). Taking them before the cast keeps the calendar out of float32."""
    return torch.from_numpy((times - times.astype("M8[D]")) / HOUR).float()


class Normaliser(nn.Module):
    """The training period's statistics, and the networks' inputs that follow from them.

    The SDE's state is (field - mean) / scale. With the typical change in one interval as the scale, drift,
    diffusion and observation noise are of one size in every channel, however slow or fast it is.
    """

    mean: Tensor
    scale: Tensor
    climate_mean: Tensor
    climate_std: Tensor
    input_scale: Tensor
    position: Tensor
    longitude: Tensor

    def __init__(self, layout: Layout):
        super().__init__()
        self.grid, channels = layout.grid, len(layout.channels)
        for name in "mean", "scale":
            self.register_buffer(name, torch.ones(channels, 1, 1), persistent=False)  # model.json holds these
        for name in "climate_mean", "climate_std":
            self.register_buffer(name, torch.ones(layout.shape))
        self.register_buffer("input_scale", torch.ones(4 * channels, 1, 1))
        self.features = 4 * channels
        if self.grid.spherical:
            degrees = torch.meshgrid(torch.tensor(self.grid.y), torch.tensor(self.grid.x), indexing="ij")
            lat, lon = (angle.float().deg2rad() for angle in degrees)
            stretch = 0.2 / lat.cos().clamp(min=0.1)  # cells crossed per metre eastward
            position = torch.stack([lat.cos(), lat.sin(), stretch, lat.cos() * lon.sin(), lat.cos() * lon.cos()])
            self.register_buffer("position", position, persistent=False)
            self.register_buffer("longitude", lon[:1], persistent=False)
            self.features += len(position) + 2

    def fit(self, climate_mean: np.ndarray, climate_std: np.ndarray, change: np.ndarray, sample: np.ndarray) -> None:
        """Take the statistics of the training period, and a `sample` of its states, all in physical units."""
        self.climate_mean.copy_(torch.from_numpy(climate_mean))
        self.climate_std.copy_(torch.from_numpy(climate_std))
        self.mean.copy_(self.climate_mean.mean((-2, -1), keepdim=True))
        self.scale.copy_(torch.from_numpy(change)[:, None, None])
        views = self._views(self.encode(torch.from_numpy(sample)))
        self.input_scale.copy_(views.square().mean((0, 2, 3)).sqrt().clamp(min=0.01)[:, None, None])

    def encode(self, fields: Tensor) -> Tensor:
        return (fields - self.mean) / self.scale

    def decode(self, z: Tensor) -> Tensor:
        return torch.addcmul(self.mean, z, self.scale)

    def forward(self, z: Tensor, hour: Tensor) -> Tensor:
        """A network's inputs, (batch, features, y, x), from states and their UTC hours, (batch,)."""
        views = self._views(z) / self.input_scale
        if not self.grid.spherical:
            return views
        solar = hour.view(-1, 1, 1, 1) * (math.pi / 12) + self.longitude
        sun = torch.cat([solar.sin(), solar.cos()], 1) * self.position[0]
        return torch.cat([views, self.position.expand(len(z), -1, -1, -1), sun], 1)

    def _views(self, z: Tensor) -> Tensor:
        """The climate, the anomaly and its two gradients. Raw fields are so smooth that gradients are slow to learn."""
        climate = self.encode(self.climate_mean)
        anomaly = z - climate
        gradients = [
            (anomaly.roll(-1, axis) - anomaly.roll(1, axis)) / 2 if wraps else torch.gradient(anomaly, dim=axis)[0]
            for axis, wraps in zip((-2, -1), self.grid.periodic, strict=True)
        ]
        return torch.cat([climate.expand_as(z), anomaly, *gradients], 1)


class Dynamics(nn.Module):
    """dz = h(z, t) dt + g dW, with a U-Net for h and one g for each channel. Time is in hours."""

    def __init__(self, layout: Layout, network: Network, interval_hours: float):
        super().__init__()
        channels = len(layout.channels)
        self.interval_hours = interval_hours
        self.normaliser = Normaliser(layout)
        self.drift = UNet(self.normaliser.features, channels, network.widths, network.blocks, layout.grid.periodic)
        self.noise = nn.Parameter(torch.zeros(1, channels, 1, 1))

    continuous = True

    @property
    def device(self) -> torch.device:
        return self.noise.device

    def log_spread(self) -> Tensor:
        """log(g sqrt(interval)): the noise that one interval gathers, shaped (1, channel, 1, 1)."""
        return math.log(INITIAL_NOISE) + NOISE_GAIN * self.noise

    def sde(self, start_hour: Tensor) -> Any:
        """The SDE for members that start at these UTC hours, (batch,). Its time is the lead in hours."""
        diffusion = self.log_spread().exp() / math.sqrt(self.interval_hours)

        def f(t: Tensor, z: Tensor) -> Tensor:
            return self.drift(self.normaliser(z, start_hour + t.reshape(-1))) / self.interval_hours

        return sdesolve.SDE(f, lambda t, z: diffusion, noise_type="diagonal", additive=True)

    def rollout(
        self, fields: Tensor, times: np.ndarray, hours: np.ndarray, seeds: Sequence[int], stepping: Stepping
    ) -> Iterator[Tensor]:
        """The forecast at each of the rising, positive leads `hours`, like `fields`: (member, channel, y, x).

        Member i starts at `times[i]` and takes its noise from `seeds[i]`. Values are in physical units, and may be NaN.
        """
        sde, z0 = self.sde(hour_of_day(times).to(fields.device)), self.normaliser.encode(fields)
        steps = hours[-1] / stepping.hours
        # Ending on a whole step keeps the last lead the same as it is in a longer forecast.
        ts = np.union1d(
            [0.0, hours[-1] if abs(steps - round(steps)) < 1e-6 else np.ceil(steps) * stepping.hours], hours
        )
        states = sdesolve.trajectory(
            sde, z0, ts, dt=stepping.hours, method=stepping.method, seed=seeds, on_nonfinite="ignore"
        )
        next(states)
        for _, (_, z) in zip(hours, states, strict=False):
            yield self.normaliser.decode(z)

    def tendency(self, fields: Tensor, times: np.ndarray) -> Tensor:
        """The drift at these states and times, in physical units per hour."""
        sde = self.sde(hour_of_day(times).to(fields.device))
        return sde.f(fields.new_zeros(()), self.normaliser.encode(fields)) * self.normaliser.scale

    def noise_strength(self, fields: Tensor, times: np.ndarray) -> Tensor:
        """The noise's standard deviation in each cell after one hour without drift, in physical units."""
        sde = self.sde(hour_of_day(times).to(fields.device))
        return (sde.g(fields.new_zeros(()), self.normaliser.encode(fields)) * self.normaliser.scale).expand_as(fields)

    def between(self, before: Tensor, after: Tensor, times: np.ndarray, fractions: np.ndarray) -> Tensor:
        """The states at `fractions` of the interval from `before`, at `times`, to `after`: (fraction, *before.shape)."""
        return torch.stack([before.lerp(after, float(fraction)) for fraction in fractions])
