"""The map between fields in physical units and the SDE's state, and the views of it that networks see."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ..data.layout import Layout
from .bounds import Bound, Warp

USUAL_RANGE = 5.0  # standard deviations either side of a cell's mean


class Normaliser(nn.Module):
    """The SDE's state is (warp(field) - mean) / scale, where only channels that crowd against a bound are warped.

    With the typical change in one interval as the scale, drift, diffusion and observation noise are of one size
    in every channel, however slow or fast it is. A masked cell repeats the nearest cell that has values, so that
    a coast is no cliff, and what the data hold there has no effect.

    Attributes:
        climate_mean, climate_std: Each cell's moments in the training period, in physical units.
        warped_mean, warped_std: The same for the warped fields. They exist only if a channel is warped.
    """

    mean: Tensor
    scale: Tensor
    climate_mean: Tensor
    climate_std: Tensor
    warped_mean: Tensor
    warped_std: Tensor
    view_scale: Tensor
    ends: Tensor
    shares: Tensor
    nearest: Tensor | None

    def __init__(self, layout: Layout, bounds: tuple[Bound, ...] = ()):
        super().__init__()
        self.periodic, channels = layout.grid.periodic, len(layout.channels)
        self.features = channels * (3 if all(self.periodic) else 4)
        self.bounded = bool(bounds)
        self.warps = nn.ModuleDict({str(bound.channel): Warp(bound) for bound in bounds if bound.values})
        for name in "mean", "scale":
            self.register_buffer(name, torch.ones(channels, 1, 1), persistent=False)  # model.json holds these
        for name in "climate_mean", "climate_std", *(("warped_mean", "warped_std") if self.warps else ()):
            self.register_buffer(name, torch.ones(layout.shape))
        self.register_buffer("view_scale", torch.ones(self.features, 1, 1))

        ends = torch.tensor([-math.inf, math.inf]).repeat(channels, 1)
        for bound in bounds:
            ends[bound.channel] = torch.tensor(bound.ends)
        valid = torch.from_numpy(layout.valid).float()
        self.register_buffer("ends", ends.T[..., None, None].contiguous(), persistent=False)
        self.register_buffer("shares", valid / valid.mean((1, 2), keepdim=True), persistent=False)
        self.register_buffer("nearest", torch.from_numpy(layout.nearest) if layout.masked else None, persistent=False)

    def fit(
        self,
        climate: tuple[np.ndarray, np.ndarray],
        warped: tuple[np.ndarray, np.ndarray],
        change: np.ndarray,
        sample: np.ndarray,
    ) -> None:
        """Take the moments of the fields and of the warped fields, the latter's typical change, and some fields."""
        self.climate_mean.copy_(self.filled(torch.from_numpy(climate[0])))
        self.climate_std.copy_(self.filled(torch.from_numpy(climate[1])))
        for buffer, values in zip(self._moments(), warped, strict=True):
            buffer.copy_(self.filled(torch.from_numpy(values)))
        self.mean.copy_(self.cell_mean(self._moments()[0]))
        self.scale.copy_(torch.from_numpy(change)[:, None, None])
        self.view_scale.fill_(1)
        views = self.views(self.encode(torch.from_numpy(sample)))
        squares = views.square().mean(0).unflatten(0, (-1, len(self.mean)))
        self.view_scale.copy_(self.cell_mean(squares).flatten(0, 1).sqrt().clamp(min=0.01))

    def _moments(self) -> tuple[Tensor, Tensor]:
        return (self.warped_mean, self.warped_std) if self.warps else (self.climate_mean, self.climate_std)

    def cell_mean(self, fields: Tensor) -> Tensor:
        """The mean of (..., channel, y, x) over the cells that are not masked: (..., channel, 1, 1)."""
        return (fields * self.shares).mean((-2, -1), keepdim=True)

    def filled(self, fields: Tensor) -> Tensor:
        """(..., channel, y, x), with each masked cell replaced by the nearest that is not."""
        if self.nearest is None:
            return fields
        flat = fields.flatten(-2)
        return flat.gather(-1, self.nearest.expand_as(flat)).view(fields.shape)

    def warp(self, channel: int) -> Warp:
        return cast(Warp, self.warps[str(channel)])

    def _by_warp(self, function: Callable[[Warp, Tensor], Tensor], fields: Tensor) -> Tensor:
        if not self.warps:
            return fields
        channels = list(fields.unbind(-3))
        for channel in [int(name) for name in self.warps]:
            channels[channel] = function(self.warp(channel), channels[channel])
        return torch.stack(channels, -3)

    def warped(self, fields: Tensor) -> Tensor:
        return self._by_warp(Warp.forward, fields)

    def clipped(self, fields: Tensor) -> Tensor:
        """Fields in physical units, within their bounds."""
        return fields.clamp(*self.ends) if self.bounded else fields

    def encode(self, fields: Tensor) -> Tensor:
        return (self.warped(self.filled(fields)) - self.mean) / self.scale

    def unscaled(self, z: Tensor) -> Tensor:
        """The warped fields of a state."""
        return torch.addcmul(self.mean, z, self.scale)

    def decode(self, z: Tensor) -> Tensor:
        return self.clipped(self._by_warp(Warp.inverse, self.unscaled(z)))

    def censored(self, z: Tensor) -> Tensor:
        """The state with all values that decode to one bound made equal, as a score must see them."""
        return self._in_scores(lambda warp, scores: scores.clamp(warp.floor, warp.ceiling), z)

    def corrected(self, z: Tensor, intervals: float) -> Tensor:
        """A forecast state at this lead, without the bias of its warped channels."""
        return self._in_scores(lambda warp, scores: warp.corrected(scores, intervals), z)

    def _in_scores(self, function: Callable[[Warp, Tensor], Tensor], z: Tensor) -> Tensor:
        return (self._by_warp(function, self.unscaled(z)) - self.mean) / self.scale if self.warps else z

    def slope(self, z: Tensor) -> Tensor:
        """The physical units for one unit of the state, at z."""
        if not self.warps:
            return self.scale
        return torch.func.jvp(self.decode, (z,), (torch.ones_like(z),))[1]

    def usual(self) -> Tensor:
        """The mean state: (channel, y, x)."""
        return (self._moments()[0] - self.mean) / self.scale

    def anomaly_size(self) -> Tensor:
        """The root mean square anomaly of the state: (channel, 1, 1)."""
        return self.cell_mean(self._moments()[1].square()).sqrt() / self.scale

    def sound_range(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest values that a forecast from z may take, each (member, channel, 1, 1).

        That is the range of z and of the training climate anywhere on the grid, and half as much again either way.
        """
        reach = USUAL_RANGE * self._moments()[1] / self.scale
        low = torch.minimum(z, self.usual() - reach).amin((-2, -1), keepdim=True)
        high = torch.maximum(z, self.usual() + reach).amax((-2, -1), keepdim=True)
        margin = (high - low) / 2
        return low - margin, high + margin

    def views(self, z: Tensor) -> Tensor:
        """The state, its two gradients and, unless all places are alike, its anomaly: (batch, features, y, x).

        Raw fields are so smooth that a network is slow to learn their gradients. On the globe the anomaly is
        from the zonal mean, since the map of a short record is mostly that record's own weather.
        """
        views = [z]
        for axis, wraps in zip((-2, -1), self.periodic, strict=True):
            views.append((z.roll(-1, axis) - z.roll(1, axis)) / 2 if wraps else torch.gradient(z, dim=axis)[0])
        if not all(self.periodic):
            usual = self.usual()
            views.append(z - (usual.mean(-1, keepdim=True) if self.periodic[1] else usual))
        return torch.cat(views, 1) / self.view_scale
