"""SDE Matching on pairs of neighbouring states."""

import torch
from torch import Tensor, nn

from sdesolve import matching

from ..config import Config
from ..data.layout import Layout
from ..nets.dynamics import Dynamics
from ..nets.unet import UNet

TERMS = 3  # of each polynomial in time


class Matching(nn.Module):
    """The forecast SDE together with the network that corrects its bridge. Calling it gives the loss."""

    weights: Tensor

    def __init__(self, dynamics: Dynamics, layout: Layout, config: Config):
        super().__init__()
        channels, network = len(layout.channels), config.posterior
        inputs = dynamics.normaliser.features + channels
        self.dynamics, self.delta = dynamics, config.observation_noise
        self.posterior = UNet(inputs, 2 * TERMS * channels, network.widths, network.blocks, layout.grid.periodic)
        self.register_buffer("weights", torch.from_numpy(layout.grid.weights()).float())

    def forward(self, before: Tensor, after: Tensor, hour: Tensor, noise: torch.Generator) -> Tensor:
        """The path KL in nats per value, for physical states one interval apart; `before` is at the UTC `hour`."""
        normaliser, length = self.dynamics.normaliser, self.dynamics.interval_hours
        x0, x1 = normaliser.encode(before), normaliser.encode(after)
        inputs = torch.cat([normaliser((x0 + x1) / 2, hour + length / 2), x1 - x0], 1)
        mean, log_scale = self.posterior(inputs).unflatten(1, (2, TERMS, -1)).unbind(1)
        first, rest = (2 * (log_scale / 2).tanh()).split([1, TERMS - 1], 1)
        log_scale = torch.cat([first + self.dynamics.log_spread(), rest], 1)
        bridge = matching.Bridge(matching.Polynomial(mean, log_scale), x0, x1, 0.0, length, delta=self.delta)
        loss = matching.loss(self.dynamics.sde(hour), bridge, weights=self.weights, generator=noise)
        return loss.mean() / x0[0].numel()
