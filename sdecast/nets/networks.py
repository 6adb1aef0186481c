"""A U-Net of the model's inputs, in either design."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..config.settings import Network
from .paper import PaperUNet
from .precision import run
from .unet import UNet

DESIGNS = {"gated": UNet, "paper": PaperUNet}


class Conditioned(nn.Module):
    """A U-Net that embeds what it knows of the place once, however often it is then called."""

    def __init__(self, network: Network, inputs: int, outputs: int, place_features: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.unet = DESIGNS[network.kind or "gated"](inputs, outputs, network.widths, network.blocks, periodic)
        self.embedding = nn.Conv2d(place_features, network.widths[0], 1, bias=False) if place_features else None

    def at_place(self, place: Tensor, precision: str) -> Callable[..., Tensor]:
        """The network as a function of its inputs, which it joins along the channels.

        Each of the places serves an equal run of the members.
        """
        embedded = None if self.embedding is None else self.embedding(place)

        def network(*inputs: Tensor) -> Tensor:
            x, each = torch.cat(inputs, 1), embedded
            if each is not None and 1 < len(each) < len(x):
                each = each.repeat_interleave(len(x) // len(each), 0)
            return run(self.unet, x, each, precision)

        return network
