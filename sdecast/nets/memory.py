"""What the recent past adds to a forecast: a hidden state that starts from the drift's last misses, and decays.

A few variables on a coarse grid are not the whole atmosphere, so the drift's errors persist. Its miss over each of
the intervals before the start says what it cannot see. A network maps the misses to four fields m, which follow a
linear equation dm = A m dt and force the state. The pair (z, m) is one SDE, and with no earlier states, m is 0.
"""

import math

import torch
from torch import Tensor, nn

from ..config.settings import Network
from .blueprint import Blueprint
from .conditioning import Conditioning
from .given import Context
from .mirror import Mirror
from .networks import Conditioned

NETWORK = Network((32, 32))
MODES = 4
FAST, SLOW = 1.5, 1 / 3  # rates of decay, for each interval
TURN = math.pi / 2  # radians an interval: at six hours, the daily tide
MISS_SIZE = 0.3  # in the state's unit
DIRECT_UNIT = 0.5


class Memory(nn.Module):
    """Misses are (member, lag, channel, y, x), the latest first, and 0 where `known`, (member, lag), is 0."""

    def __init__(self, blueprint: Blueprint, views: int, known: Conditioning):
        super().__init__()
        layout, lags = blueprint.layout, blueprint.config.memory or 0
        channels = len(layout.channels)
        inputs = views + known.time_features + lags * channels
        self.network = Conditioned(NETWORK, inputs, MODES * channels, known.place_features, layout.grid.periodic)
        self.mirror = Mirror(blueprint, extra=lags, outputs=MODES) if blueprint.config.mirror else None
        self.direct = nn.Parameter(torch.zeros(MODES, lags, channels))
        self.calm = nn.Parameter(torch.zeros(lags, channels))

    def start(self, misses: Tensor, features: list[Tensor], known: Conditioning, context: Context) -> Tensor:
        """m at lead 0: (member, MODES, channel, y, x). The `features` are the state's views and the time's.

        It is odd in the misses, so the network cannot learn the dates of a short record by heart from the state.
        """
        if self.mirror is None:
            network = self.network.at_place(known.place(hidden=context.hidden), "float32")
        else:
            network = self.mirror.around(self.network, known, "float32", context)
        flat = misses.flatten(1, 2) / MISS_SIZE
        odd = (network(*features, flat) - network(*features, -flat)).unflatten(1, (MODES, -1))
        return MISS_SIZE / 2 * odd + DIRECT_UNIT * torch.einsum("mlc,blcyx->bmcyx", self.direct, misses)

    def forcing(self, start: Tensor, intervals: Tensor) -> Tensor:
        """Its term of the drift, at leads shaped (1 or member, 1)."""
        fast, slow, angle = (-FAST * intervals).exp(), (-SLOW * intervals).exp(), TURN * intervals
        shares = torch.cat([fast, slow, slow * angle.cos(), slow * angle.sin()], 1)
        return (shares[..., None, None, None] * start).sum(1)

    def log_spread(self, known: Tensor, intervals: Tensor) -> Tensor:
        """The logarithm of its factor on the noise, which is smaller while the past is fresh."""
        return (known @ self.calm * (-SLOW * intervals).exp())[..., None, None]
