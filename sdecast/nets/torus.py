"""Transport on a doubly periodic plane: -u . grad z + L z + b, with u and L spectral filters of the state."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sdesolve import fields

from .normaliser import Normaliser

WIDTH = 64
SPEED_UNIT = 3.0  # cells an interval, for each unit of the state
LINEAR_UNIT = 0.3
FORCING_UNIT = 0.03  # at the longest wave. It tapers off, since the gradient of a short one is mostly noise.
MOST_DAMPING = 5.0  # for each interval, at the shortest wave along an axis


class TorusTransport(nn.Module):
    """Each channel moves with its own velocity, which has a rotational and a divergent part.

    One small network of the wavevector gives every filter. It is told nothing else of the physics.
    """

    features: Tensor
    k: Tensor
    taper: Tensor

    def __init__(self, shape: tuple[int, int, int]):
        super().__init__()
        self.channels, self.shape = shape[0], shape[1:]
        k = fields.wavenumbers(self.shape).float()
        size = k.norm(dim=0)
        x, y = k / size.clamp(min=1e-9)
        longest = 2 * math.pi / max(self.shape)
        features = [size.clamp(min=longest / 2).log(), longest * 4 / size.clamp(min=longest), size - 2, (size / 3) ** 4]
        self.register_buffer("features", torch.stack([*features, (x * x - y * y) / 4, x * y / 2], -1), persistent=False)
        self.register_buffer("k", k, persistent=False)
        self.hidden = nn.Sequential(nn.Linear(6, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU())
        self.head = nn.Linear(WIDTH, self.channels * (1 + 5 * self.channels))
        self.forcing = nn.Parameter(torch.zeros(self.channels, *size.shape, 2))
        self.register_buffer("taper", (longest / size.clamp(min=longest)) ** 3, persistent=False)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def _filters(self) -> Tensor:
        """From the state's spectrum to those of -u, -v and L z, stacked: (3 channels, channels, y, kx)."""
        outputs = self.head(self.hidden(self.features)).movedim(-1, 0)
        rotation, divergence, growth, east, north = outputs[self.channels :].unflatten(0, (5, self.channels, -1))
        size = self.k.norm(dim=0)
        x, y = self.k / size.clamp(min=1e-9)
        velocity = -1j * SPEED_UNIT * torch.cat([divergence * x - rotation * y, divergence * y + rotation * x])
        # Damping has a term of its own, since it is never negative and spans orders of magnitude.
        damping = MOST_DAMPING * (3 * outputs[: self.channels] - 2).sigmoid() * (size / math.pi) ** 2
        real = LINEAR_UNIT * growth - damping.movedim(0, -1).diag_embed().movedim((-2, -1), (0, 1))
        return torch.cat([velocity, torch.complex(real, LINEAR_UNIT * (east * x + north * y))])

    def drift(self, normaliser: Normaliser, *_: object) -> Callable[[Tensor, Tensor], Tensor]:
        """The change in one interval as a function of the state and the time features. The filters are made once."""
        filters = self._filters()
        climate = torch.fft.rfft2(normaliser.usual()[None], norm="forward")
        # L acts on anomalies of the long waves. Otherwise L and b cancel on the mean flow, and are slow to separate.
        offset = fields.apply_filters(filters[2 * self.channels :], climate)
        forcing = self.taper * (FORCING_UNIT * torch.view_as_complex(self.forcing) - offset)

        def drift(z: Tensor, _: Tensor) -> Tensor:
            q = torch.fft.rfft2(z, norm="forward")
            filtered = fields.apply_filters(filters, q).unflatten(1, (3, -1)).transpose(0, 1)
            against_flow, linear = filtered[:2], filtered[2]  # -u, and L z
            change = fields.advection(against_flow, q, self.shape) + linear + forcing  # -u . grad z + L z + b
            return torch.fft.irfft2(change, self.shape, norm="forward")

        return drift
