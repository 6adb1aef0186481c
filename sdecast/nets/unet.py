"""A U-Net that wraps around periodic axes and takes grids of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sdesolve import fields


class WrappedConv(nn.Conv2d):
    """A 3x3 or 1x1 convolution that wraps on the periodic axes of (y, x) and sees zeros beyond the others."""

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, periodic: tuple[bool, bool] = (False, False), size: int = 3):
        super().__init__(inputs, outputs, size)
        self.periodic = periodic

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return fields.convolve(x, self.weight, self.bias, self.periodic, residual)


def halve(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2, ceil_mode=True)


class Block(nn.Module):
    """A gated residual block. The gate is a product of two fields, which is the form that advection has."""

    def __init__(self, width: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.spatial = WrappedConv(width, 2 * width, periodic)
        self.mix = WrappedConv(width, width, size=1)

    def forward(self, x: Tensor) -> Tensor:
        # Without the bound, products of products let a forecast blow up in finite time.
        return self.mix(fields.gate(self.spatial(fields.bound(x))), x)


class UNet(nn.Module):
    """Maps (batch, inputs, y, x) to (batch, outputs, y, x), and starts as the zero function.

    There is one level for each of `widths`, each at half the resolution of the one before, with `blocks`
    residual blocks on the way down and as many on the way up. `place`, (1 or batch, widths[0], y, x), is added
    after the stem, so that static conditioning is embedded once.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.stem = WrappedConv(inputs, widths[0], periodic)
        self.levels = _Level(widths, blocks, periodic)
        self.head = WrappedConv(widths[0], outputs, size=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, place: Tensor | None = None) -> Tensor:
        x = self.stem(x.contiguous(memory_format=torch.channels_last), place)
        return self.head(self.levels(x)).contiguous()


class _Level(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        width, *coarser = widths
        self.down, self.up = (nn.Sequential(*(Block(width, periodic) for _ in range(blocks))) for _ in range(2))
        self.coarse = None
        if coarser:
            inner = _Level(coarser, blocks, periodic)
            widen, narrow = WrappedConv(width, coarser[0], size=1), WrappedConv(coarser[0], width, size=1)
            self.coarse = nn.Sequential(widen, inner, narrow)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.coarse is not None:
            coarse = self.coarse(halve(x))
            x = x + functional.interpolate(coarse, size=x.shape[-2:])
        return self.up(x)
