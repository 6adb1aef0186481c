"""The diffusion: how strong the noise is in each cell, and how it is correlated between cells."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .modes import BANDS, Modes

INITIAL_NOISE, HELD_NOISE = 0.3, 0.15  # of the typical change, over one interval
GAIN = 2.0  # lets logarithms move twice as fast as the other parameters that share their optimiser
FLOOR = 0.02  # on the spectrum, as a share of its root mean square: SDE Matching needs an inverse
WIDTH = 16
CALIBRATED = ("inflation", "growth", "tilt")
MEMORY, HEAD_START = 4.0, 0.1  # intervals


@dataclass(eq=False)  # torch.compile 2.11 cannot call a frozen one
class Filter:
    """Multiplies each mode by its `gain`, (x mode, 1, channel, y mode), and what the modes miss by `rest`."""

    modes: Modes
    gain: Tensor
    rest: Tensor

    def __call__(self, fields: Tensor) -> Tensor:
        excess = self.modes.analyse(fields) * (self.gain - self.rest)
        return self.modes.synthesise(excess) + self.rest[..., None] * fields

    def inverse(self, fields: Tensor) -> Tensor:
        return Filter(self.modes, 1 / self.gain, 1 / self.rest)(fields)

    def log_size(self) -> Tensor:
        """The logarithm of its determinant, for each cell: (channel, 1, 1)."""
        kept = self.modes.kept
        return (kept * self.gain.log().mean((0, 1, 3))[:, None] + (1 - kept) * self.rest.log())[..., None]

    def with_unit_determinant(self) -> "Filter":
        size = self.log_size()[..., 0].exp()
        return Filter(self.modes, self.gain / size, self.rest / size)

    def deviation(self) -> Tensor:
        """The standard deviation of filtered white noise in each cell: (channel, y, x)."""
        modes, excess = self.modes, (self.gain - self.rest)[:, 0]
        gram = modes.analysis.mT @ modes.analysis
        scaled = excess[..., None] * modes.synthesis[:, None]
        squares = (gram[:, None] @ scaled * scaled).sum(2)
        diagonal = (scaled * modes.analysis.mT[:, None]).sum(2)
        rows = squares + 2 * self.rest * diagonal
        return (self.rest[..., None] ** 2 + torch.einsum("mcy,xm->cyx", rows, modes.along_x.square())).sqrt()


class Noise(nn.Module):
    """`kind` is one of Config.noise's. `features` counts the inputs that the kinds field and state are given.

    Calibration sets `inflation`, `tilt` and `growth`. They multiply the noise, move it between long and short waves,
    and let it build up with the lead.
    """

    inflation: Tensor
    tilt: Tensor
    growth: Tensor

    def __init__(self, kind: str, shape: tuple[int, int, int], features: int, modes: Modes | None, held: bool = False):
        super().__init__()
        channels = shape[0]
        self.kind, self.modes = kind, modes
        level = math.log(HELD_NOISE / INITIAL_NOISE) / GAIN if held else 0.0
        self.level = nn.Parameter(torch.full((1, channels, 1, 1), level))
        self.cells = nn.Parameter(torch.zeros(shape)) if kind == "cell" else None
        self.spectrum = None if modes is None else nn.Parameter(torch.zeros(BANDS + 1, channels))
        self.network = None
        if kind in ("field", "state") and features:
            head = nn.Conv2d(WIDTH, channels, 1, bias=False)
            nn.init.zeros_(head.weight)
            self.network = nn.ModuleDict({"hidden": nn.Conv2d(features, WIDTH, 1), "head": head})
        for name in CALIBRATED:
            self.register_buffer(name, torch.zeros(channels))

    def calibration(self) -> dict[str, Tensor]:
        """White noise has no tilt."""
        return {name: self.get_buffer(name) for name in CALIBRATED if name != "tilt" or self.spectrum is not None}

    def log_spread(self, features: Tensor | None) -> Tensor:
        """The logarithm of the noise that one interval gathers. It broadcasts to (batch, channel, y, x)."""
        total = math.log(INITIAL_NOISE) + GAIN * self.level + self.inflation[:, None, None]
        if self.cells is not None:
            total = total + self.cells
        if self.network is not None:
            total = total + self.network["head"](self.network["hidden"](features).tanh())
        return total

    def log_growth(self, intervals: Tensor) -> Tensor:
        """The logarithm of a factor on the noise at leads shaped (batch, 1): (batch, channel, 1, 1).

        A model's errors persist, so at first they add up faster than white noise does. With `growth` at 1/2, the
        variance grows as it would under a forcing that is correlated over MEMORY intervals.
        """
        share = torch.expm1(-(intervals + HEAD_START) / MEMORY) / math.expm1(-(1 + HEAD_START) / MEMORY)
        return (self.growth * share.log())[..., None, None]

    def operator(self) -> Filter | None:
        """The filter that correlates white noise, and keeps its mean square. None if the noise stays white."""
        if self.modes is None or self.spectrum is None:
            return None
        slope = torch.linspace(1, -1, BANDS + 1, device=self.tilt.device)[:, None]
        knots = GAIN * self.spectrum + slope * self.tilt
        gain, rest = (self.modes.bands @ knots).exp().mT[:, None], knots[-1, :, None].exp()
        kept = self.modes.kept
        size = (kept * gain.square().mean((0, 1, 3))[:, None] + (1 - kept) * rest.square()).sqrt()
        return Filter(self.modes, gain / size + FLOOR, rest / size + FLOOR)
