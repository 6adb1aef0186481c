"""Transport on the globe or a region: filtered fields advect each other, as in quasi-geostrophic models.

Learned filters turn the state and the static fields into pairs of a stream function a and a tracer b. Their
Jacobians, and terms linear in their gradients, are filtered back into a tendency. Coefficients vary with the
distance from the equator, and the two hemispheres share them, so a few weeks of data are enough to learn from.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..data.grid import Grid
from .conditioning import Conditioning
from .modes import BANDS, Modes, cell_widths, hats
from .normaliser import Normaliser

PAIRS_PER_CHANNEL, MOST_PAIRS = 4, 32
TERMS = 7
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

    def __init__(self, grid: Grid, channels: int, modes: Modes, known: Conditioning):
        super().__init__()
        self.modes, self.pairs = modes, min(MOST_PAIRS, PAIRS_PER_CHANNEL * channels)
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
        self.into, self.out = Mixer(channels + statics, 2 * self.pairs, 1.0), Mixer(self.pairs, channels, 0.0)
        self.coefficients = nn.Parameter(torch.zeros(TERMS, self.pairs, LATITUDE_KNOTS))
        self.relaxation = nn.Parameter(torch.zeros(channels, LATITUDE_KNOTS))
        # Heating and tides: the waves of solar time and a constant, by row, by static field, and by cell.
        self.forcing = nn.Parameter(torch.zeros(1 + statics, channels, known.time_features + 1, TIDE_KNOTS))
        self.cell_forcing = nn.Parameter(torch.zeros(channels, known.time_features + 1, *grid.shape))

    def drift(self, normaliser: Normaliser, known: Conditioning) -> Callable[[Tensor, Tensor], Tensor]:
        """The change in one interval as a function of the state and the time features. The filters are made once."""
        modes, channels = self.modes, len(self.relaxation)
        k = modes.wavenumber[:, None, None] + 0.1
        stream, tracer = self.into.gains(modes).chunk(2, 1)
        into, out = torch.cat([stream, 2 * k**1.5 * tracer], 1)[:, None], (self.out.gains(modes) / (k + 0.2))[:, None]
        of_state = into[:, :, :, :channels] * 0.7 / normaliser.anomaly_size()[:, 0]
        of_static: Tensor | float = 0.0
        if len(known.static):
            of_static = (0.3 * into[:, :, :, channels:] * modes.analyse(known.static[None])[:, :, None]).sum(3)
        c = (self.coefficients @ self.by_latitude)[..., None]
        turning, north_a, north_b = (1 + c[0]) * self.spin, c[4] * self.spin, c[5] * self.spin
        relaxation = 0.1 * (self.relaxation @ self.by_latitude)[..., None]
        by_row = (self.forcing @ self.by_row)[..., None]
        forcing = by_row[0] + 0.3 * (by_row[1:] * known.static[:, None, None]).sum(0) + CELL_UNIT * self.cell_forcing
        daily, steady = 3 * forcing[:, :4], forcing[:, -1]
        seasonal = 0.3 * forcing[:, 4:-1]
        timed = torch.cat([daily, seasonal], 1)

        def drift(z: Tensor, time: Tensor) -> Tensor:
            fields = modes.synthesise((modes.analyse(z)[:, :, None] * of_state).sum(3) + of_static)
            east, north = fields @ self.d_dx * self.stretch, self.d_dy @ fields
            (a_x, b_x), (a_y, b_y), b = east.chunk(2, 1), north.chunk(2, 1), fields[:, self.pairs :]
            limit = (1 + torch.addcmul(a_x * a_x, a_y, a_y) / SATURATION**2).rsqrt()
            u = torch.addcmul(c[3], limit, c[1] * a_x - turning * a_y)
            v = torch.addcmul(north_b, limit, c[1] * a_y + turning * a_x)
            terms = (u * b_x).addcmul(v, b_y).addcmul(c[2], a_x).addcmul(north_a, a_y).addcmul(c[6], b)
            change = modes.synthesise((modes.analyse(terms)[:, :, None] * out).sum(3))
            return change.addcmul(relaxation, normaliser.anomaly(z)) + (time[:, None] * timed).sum(2) + steady

        return drift
