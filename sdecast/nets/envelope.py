"""Limits, taken from the training data, that keep a long forecast within what weather does.

Write P z for the state with each band of scales of its anomaly shrunk, if need be, to that band's ceiling. The drift

    h(z) = learned(P z) + (P z - z) / interval

is the learned one wherever the data have been. Elsewhere it is a bounded term plus a linear pull back, so it cannot
gain energy without bound, whatever the networks have learned.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .blueprint import Blueprint, is_globe
from .modes import Modes, hats

BANDS = 8
LONGEST, SHORTEST = 6.0, 6.0  # the outer bands' centres: half waves along y, and radians per cell
QUANTILE = 0.98  # of a band's energy in the training period
HEADROOM = 1.15  # over the initial state's energy
REGIONAL_ROOM = 9.0  # A region's energy is that of a few weather systems, which a short record does not exhaust.
CORRIDOR, STEP_ASIDE = 2.5, 0.5  # standard deviations of the global mean: about its average, and about its start


class Envelope(nn.Module):
    """A ceiling on the energy of each channel in each band and in all, and on a globe, a corridor for its mean.

    A member's `limits`, (member, channel, BANDS + 3), are its ceilings and then the ends of its corridor. They are
    widened to hold its initial state, so weather beyond the record is kept, but does not grow.
    """

    bands: Tensor
    areas: Tensor
    ceiling: Tensor
    average: Tensor
    deviation: Tensor

    def __init__(self, blueprint: Blueprint, modes: Modes):
        super().__init__()
        layout = blueprint.layout
        self.modes, self.whole_globe = modes, is_globe(layout.grid)
        longest = LONGEST * math.pi / max(layout.grid.shape[0], 2 * LONGEST)
        bands = hats(modes.wavenumber.clamp(min=longest).log(), BANDS, math.log(longest), math.log(SHORTEST))
        self.register_buffer("bands", bands, persistent=False)
        self.register_buffer("areas", torch.from_numpy(layout.weights()).float(), persistent=False)
        self.register_buffer("ceiling", torch.full((len(layout.channels), BANDS + 1), 1e30))
        self.register_buffer("average", torch.zeros(len(layout.channels)))
        self.register_buffer("deviation", torch.full((len(layout.channels),), 1e30))

    def fit(self, states: Iterable[Tensor], usual: Tensor) -> None:
        """Take the limits from batches of the training period's states."""
        measured = [(self._energies(z - usual)[0], self._mean(z)) for z in states]
        energies, means = (torch.cat(parts) for parts in zip(*measured, strict=True))
        room = 1.0 if self.whole_globe else REGIONAL_ROOM
        highest = energies.kthvalue(math.ceil(QUANTILE * len(energies)), 0).values
        self.ceiling.copy_((room * highest).clamp(min=1e-6))
        self.average.copy_(means.mean(0))
        self.deviation.copy_(means.std(0))

    def _mean(self, z: Tensor) -> Tensor:
        return (z * self.areas).mean((-2, -1))

    def _energies(self, anomaly: Tensor) -> tuple[Tensor, Tensor]:
        """The energy in each band and then in all, (member, channel, BANDS + 1), and the modes' coefficients."""
        coefficients = self.modes.analyse(anomaly)
        by_band = torch.einsum("xbcy,xyk->bck", coefficients.square(), self.bands)
        return torch.cat([by_band, anomaly.square().sum((-2, -1))[..., None]], -1), coefficients

    def limits(self, z0: Tensor, usual: Tensor) -> Tensor:
        ceilings = torch.maximum(self.ceiling, HEADROOM * self._energies(z0 - usual)[0])
        start = self._mean(z0)
        low = torch.minimum(self.average - CORRIDOR * self.deviation, start - STEP_ASIDE * self.deviation)
        high = torch.maximum(self.average + CORRIDOR * self.deviation, start + STEP_ASIDE * self.deviation)
        return torch.cat([ceilings, low[..., None], high[..., None]], -1)

    def centred(self, z: Tensor, limits: Tensor) -> Tensor:
        """The state, shifted so that its global mean lies in the corridor.

        A pull in the drift would not do: in one interval the noise can move a mean that the atmosphere conserves,
        such as that of pressure, by several of its standard deviations.
        """
        if not self.whole_globe:
            return z
        mean = self._mean(z)
        return z + (mean.clamp(limits[..., -2], limits[..., -1]) - mean)[..., None, None]

    def shrunk(self, z: Tensor, limits: Tensor, usual: Tensor) -> Tensor:
        """P z. The scales that the modes leave out shrink with the energy in all."""
        anomaly, ceilings = z - usual, limits[..., :-2]
        energies, coefficients = self._energies(anomaly)
        cuts = 1 - (ceilings / torch.maximum(energies, ceilings)).sqrt()
        by_band, rest = cuts[..., :-1], cuts[..., -1:]
        by_mode = torch.einsum("bck,xyk->xbcy", by_band - rest, self.bands)
        return z - self.modes.synthesise(by_mode * coefficients) - rest[..., None] * anomaly
