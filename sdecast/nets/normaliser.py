"""The training period's statistics, which define the SDE's state and scale the networks' inputs."""

import numpy as np
import torch
from torch import Tensor, nn

from ..data.layout import Layout


class Normaliser(nn.Module):
    """The SDE's state is (field - mean) / scale.

    With the typical change in one interval as the scale, drift, diffusion and observation noise are of one size
    in every channel, however slow or fast it is.
    """

    mean: Tensor
    scale: Tensor
    climate_mean: Tensor
    climate_std: Tensor
    view_scale: Tensor

    def __init__(self, layout: Layout):
        super().__init__()
        self.periodic, channels = layout.grid.periodic, len(layout.channels)
        self.features = channels * (3 if all(self.periodic) else 4)
        for name in "mean", "scale":
            self.register_buffer(name, torch.ones(channels, 1, 1), persistent=False)  # model.json holds these
        for name in "climate_mean", "climate_std":
            self.register_buffer(name, torch.ones(layout.shape))
        self.register_buffer("view_scale", torch.ones(self.features, 1, 1))

    def fit(self, climate_mean: np.ndarray, climate_std: np.ndarray, change: np.ndarray, sample: np.ndarray) -> None:
        """Take the statistics of the training period, and a `sample` of its states, all in physical units."""
        self.climate_mean.copy_(torch.from_numpy(climate_mean))
        self.climate_std.copy_(torch.from_numpy(climate_std))
        self.mean.copy_(self.climate_mean.mean((-2, -1), keepdim=True))
        self.scale.copy_(torch.from_numpy(change)[:, None, None])
        self.view_scale.fill_(1)
        views = self.views(self.encode(torch.from_numpy(sample)))
        self.view_scale.copy_(views.square().mean((0, 2, 3)).sqrt().clamp(min=0.01)[:, None, None])

    def encode(self, fields: Tensor) -> Tensor:
        return (fields - self.mean) / self.scale

    def decode(self, z: Tensor) -> Tensor:
        return torch.addcmul(self.mean, z, self.scale)

    def anomaly(self, z: Tensor) -> Tensor:
        return z - self.encode(self.climate_mean)

    def anomaly_size(self) -> Tensor:
        """The root mean square anomaly of the state: (channel, 1, 1)."""
        return self.climate_std.square().mean((-2, -1), keepdim=True).sqrt() / self.scale

    def views(self, z: Tensor) -> Tensor:
        """The state, its two gradients and, unless all places are alike, its anomaly: (batch, features, y, x).

        Raw fields are so smooth that a network is slow to learn their gradients. On the globe the anomaly is
        from the zonal mean, since the map of a short record is mostly that record's own weather.
        """
        gradients = [
            (z.roll(-1, axis) - z.roll(1, axis)) / 2 if wraps else torch.gradient(z, dim=axis)[0]
            for axis, wraps in zip((-2, -1), self.periodic, strict=True)
        ]
        if all(self.periodic):
            return torch.cat([z, *gradients], 1) / self.view_scale
        usual = self.climate_mean.mean(-1, keepdim=True) if self.periodic[1] else self.climate_mean
        return torch.cat([z, *gradients, z - self.encode(usual)], 1) / self.view_scale
