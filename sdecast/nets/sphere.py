"""Transport on the globe or a region: filtered fields advect each other, as in quasi-geostrophic models.

Learned filters turn the state and the static fields into pairs of a stream function a and a tracer b. Their
Jacobians, and terms linear in their gradients, are filtered back into a tendency. Coefficients vary with the
distance from the equator, and the two hemispheres share them, so a few weeks of data are enough to learn from.

    (a, b) = Into(z, static)
    change = Out(u b_x + v b_y + c_east a_x + s c_north a_y + c_growth b) + r (z - usual) + heating(t)
         u = w (c_down a_x - (1 + c_turn) s a_y) + c_u
         v = w (c_down a_y + (1 + c_turn) s a_x) + s c_v
         w = (1 + |grad a|^2 / SATURATION^2)^(-1/2)

Here s = tanh(3 latitude) is the sense of rotation. With every c at 0, u b_x + v b_y is the Jacobian s w J(a, b).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.grid import Grid
from .conditioning import DAILY_FEATURES, Conditioning
from .modes import BANDS, Modes, cell_widths, hats
from .normaliser import Normaliser

PAIRS_PER_CHANNEL, MOST_PAIRS = 4, 32
LATITUDE_KNOTS, TIDE_KNOTS = 6, 12
NARROWEST = 0.15  # of a cell's height: narrower cells near the poles count as this wide
SATURATION = 4.0  # of the gradients. Without it, products of products could blow up in finite time.
CELL_UNIT = 0.1  # slows the parameters that each cell has to itself, which would otherwise learn the data by heart


def _derivative(size: int, periodic: bool) -> Tensor:
    """The matrix D for which x @ D is the derivative: spectral on a circle, and else of fourth order inside."""
    identity = torch.eye(size)
    if periodic:
        return torch.fft.irfft(torch.fft.rfft(identity) * 2j * math.pi * torch.fft.rfftfreq(size), size)
    matrix = torch.gradient(identity, dim=1)[0]
    if size > 4:
        matrix[:, 2:-2] = (identity[:, :-4] - identity[:, 4:] + 8 * (identity[:, 3:-1] - identity[:, 1:-3])) / 12
    return matrix


class Coefficients(NamedTuple):
    """The c of the formula above, each (pair, y, 1)."""

    turn: Tensor
    down: Tensor
    east: Tensor
    u: Tensor
    north: Tensor
    v: Tensor
    growth: Tensor


class Mixer(nn.Module):
    """A matrix between channels that varies smoothly with the wavenumber, and fades out at the shortest waves."""

    def __init__(self, inputs: int, outputs: int, size: float):
        super().__init__()
        self.common = nn.Parameter(size * torch.randn(outputs, inputs) / math.sqrt(inputs))
        self.by_band = nn.Parameter(0.3 * size * torch.randn(BANDS, outputs, inputs) / math.sqrt(inputs))

    def gains(self, modes: Modes) -> Tensor:
        """(x mode, outputs, inputs, y mode)."""
        return torch.einsum("mnk,koi->moin", modes.bands[..., :BANDS], self.common + self.by_band)


class SphereTransport(nn.Module):
    d_dx: Tensor
    d_dy: Tensor
    stretch: Tensor
    spin: Tensor
    by_latitude: Tensor
    by_row: Tensor

    def __init__(self, grid: Grid, channels: int, modes: Modes, known: Conditioning, pairs: int | None = None):
        super().__init__()
        self.modes, self.pairs = modes, pairs or min(MOST_PAIRS, PAIRS_PER_CHANNEL * channels)
        rows, statics = torch.arange(grid.shape[0]), len(known.static)
        latitude = torch.tensor(grid.y).deg2rad() if grid.spherical else torch.ones(len(rows))
        tensors = {
            "d_dx": _derivative(grid.shape[1], grid.periodic[1]),
            "d_dy": _derivative(grid.shape[0], grid.periodic[0]).T,
            "stretch": 1 / cell_widths(grid).clamp(min=NARROWEST)[:, None],
            "spin": (3 * latitude).tanh()[:, None],
            "by_latitude": hats(latitude.abs(), LATITUDE_KNOTS, 0, math.pi / 2).T,
            "by_row": hats(rows, TIDE_KNOTS, 0, len(rows) - 1).T,
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous(), persistent=False)
        self.into = Mixer(channels + statics, 2 * self.pairs, size=1.0)
        self.out = Mixer(self.pairs, channels, size=0.0)
        self.coefficients = nn.Parameter(torch.zeros(len(Coefficients._fields), self.pairs, LATITUDE_KNOTS))
        self.relaxation = nn.Parameter(torch.zeros(channels, LATITUDE_KNOTS))
        # Heating: the waves of solar time and a constant, by row, by static field, and by cell.
        self.forcing = nn.Parameter(torch.zeros(1 + statics, channels, known.time_features + 1, TIDE_KNOTS))
        self.cell_forcing = nn.Parameter(torch.zeros(channels, known.time_features + 1, *grid.shape))
        # With subsets, each pair's weight depends on which channels are hidden.
        self.by_hidden = nn.Parameter(torch.zeros(known.flags, self.pairs)) if known.flags else None

    def _into(self, normaliser: Normaliser, known: Conditioning) -> Callable[[Tensor], Tensor]:
        """The map from z to all stream functions a, followed by all tracers b.

        Here and below, the constant factors bring each part to a size of about 1, so that one learning rate suits all.
        """
        modes, channels = self.modes, len(self.relaxation)
        k = modes.wavenumber[:, None, None] + 0.1
        stream, tracer = self.into.gains(modes).chunk(2, 1)
        gains = torch.cat([stream, 2 * k**1.5 * tracer], 1)[:, None]  # A tracer is rougher, as vorticity is.
        state_gains = gains[:, :, :, :channels] * 0.7 / normaliser.anomaly_size()[:, 0]
        from_static: Tensor | float = 0.0
        if len(known.static):
            from_static = _mixed(modes.analyse(known.static[None]), 0.3 * gains[:, :, :, channels:])
        return lambda z: modes.synthesise(_mixed(modes.analyse(z), state_gains) + from_static)

    def _out(self) -> Callable[[Tensor], Tensor]:
        """The map from the pairs' terms to the channels' tendencies."""
        modes = self.modes
        k = modes.wavenumber[:, None, None] + 0.1
        gains = (self.out.gains(modes) / (k + 0.2))[:, None]
        return lambda terms: modes.synthesise(_mixed(modes.analyse(terms), gains))

    def _heating(self, known: Conditioning) -> Callable[[Tensor], Tensor]:
        """The map from the time features to the tendency that does not depend on the state."""
        by_row = (self.forcing @ self.by_row)[..., None]
        by_static = (by_row[1:] * known.static[:, None, None]).sum(0)
        maps = by_row[0] + 0.3 * by_static + CELL_UNIT * self.cell_forcing
        daily, seasonal, steady = maps[:, :DAILY_FEATURES], maps[:, DAILY_FEATURES:-1], maps[:, -1]
        timed = torch.cat([3 * daily, 0.3 * seasonal], 1)
        return lambda time: (time[:, None] * timed).sum(2) + steady

    def pair_weights(self, hidden: Tensor | None) -> Tensor | None:
        """(member, pair), or None if all are 1."""
        return None if hidden is None or self.by_hidden is None else 1 + hidden @ self.by_hidden

    def drift(
        self, normaliser: Normaliser, known: Conditioning, hidden: Tensor | None = None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The change in one interval as a function of the state and the time features. The filters are made once."""
        into, out, heating = self._into(normaliser, known), self._out(), self._heating(known)
        c = Coefficients(*(self.coefficients @ self.by_latitude)[..., None])
        turning = (1 + c.turn) * self.spin
        steady_v = c.v * self.spin
        north = c.north * self.spin
        relaxation = 0.1 * (self.relaxation @ self.by_latitude)[..., None]
        usual, weights = normaliser.usual(), self.pair_weights(hidden)

        def drift(z: Tensor, time: Tensor) -> Tensor:
            pairs = into(z)
            b = pairs[:, self.pairs :]
            a_x, b_x = (pairs @ self.d_dx * self.stretch).chunk(2, 1)
            a_y, b_y = (self.d_dy @ pairs).chunk(2, 1)
            w = (1 + torch.addcmul(a_x * a_x, a_y, a_y) / SATURATION**2).rsqrt()
            u = torch.addcmul(c.u, w, c.down * a_x - turning * a_y)
            v = torch.addcmul(steady_v, w, c.down * a_y + turning * a_x)
            advection = (u * b_x).addcmul(v, b_y)
            terms = advection.addcmul(c.east, a_x).addcmul(north, a_y).addcmul(c.growth, b)
            if weights is not None:
                terms = terms * weights[..., None, None]
            return out(terms).addcmul(relaxation, z - usual) + heating(time)

        return drift


def _mixed(coefficients: Tensor, gains: Tensor) -> Tensor:
    """Each mode's matrix, (x mode, 1, outputs, inputs, y mode), applied to (x mode, batch, inputs, y mode)."""
    return (coefficients[:, :, None] * gains).sum(3)
