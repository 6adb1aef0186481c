"""A U-Net that wraps around periodic axes and takes grids of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class WrappedConv(nn.Conv2d):
    """A 3x3 convolution that wraps on the periodic axes of (y, x) and sees zeros beyond the others."""

    def __init__(self, inputs: int, outputs: int, periodic: tuple[bool, bool]):
        super().__init__(inputs, outputs, 3, padding=(int(not periodic[0]), int(not periodic[1])))
        self.wrapped_axes = [axis for axis, wraps in zip((-2, -1), periodic, strict=True) if wraps]

    def forward(self, x: Tensor) -> Tensor:
        for axis in self.wrapped_axes:
            x = torch.cat([x.narrow(axis, -1, 1), x, x.narrow(axis, 0, 1)], axis)
        return super().forward(x)


class Block(nn.Module):
    """A gated residual block. The gate is a product of two fields, which is the form that advection has."""

    def __init__(self, width: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.spatial = WrappedConv(width, 2 * width, periodic)
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        # Without this bound, products of products let a forecast blow up in finite time.
        bounded = x * (1 + x.square().mean(1, keepdim=True)).rsqrt()
        value, gate = self.spatial(bounded).chunk(2, 1)
        return x + self.mix(value * gate)


class UNet(nn.Module):
    """Maps (batch, inputs, y, x) to (batch, outputs, y, x), and starts as the zero function.

    There is one level for each of `widths`, each at half the resolution of the one before, with `blocks`
    residual blocks on the way down and as many on the way up.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.stem = WrappedConv(inputs, widths[0], periodic)
        self.levels = _Level(widths, blocks, periodic)
        self.head = nn.Conv2d(widths[0], outputs, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.head(self.levels(self.stem(x))).contiguous()


class _Level(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        width, *coarser = widths
        self.down, self.up = (nn.Sequential(*(Block(width, periodic) for _ in range(blocks))) for _ in range(2))
        self.coarse = None
        if coarser:
            inner = _Level(coarser, blocks, periodic)
            self.coarse = nn.Sequential(nn.Conv2d(width, coarser[0], 1), inner, nn.Conv2d(coarser[0], width, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.coarse is not None:
            coarse = self.coarse(functional.avg_pool2d(x, 2, ceil_mode=True))
            x = x + functional.interpolate(coarse, size=x.shape[-2:])
        return self.up(x)
