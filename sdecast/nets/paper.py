"""The U-Net of the SDECast paper, built from its description: group norm, SiLU, and attention at the middle level."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sdesolve import fields

from .unet import WrappedConv, halve


class NormSiLU(nn.GroupNorm):
    def __init__(self, width: int):
        super().__init__(_groups(width), width)

    def forward(self, x: Tensor) -> Tensor:
        return fields.group_norm_silu(x, self.num_groups, self.weight, self.bias, self.eps)


def _groups(width: int) -> int:
    """As many as divide the channels, up to 32, with at least 4 channels in each."""
    return max((n for n in range(1, 33) if width % n == 0 and width // n >= 4), default=1)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.first = nn.Sequential(NormSiLU(inputs), WrappedConv(inputs, outputs, periodic))
        self.norm, self.second = NormSiLU(outputs), WrappedConv(outputs, outputs, periodic)
        self.shortcut = nn.Identity() if inputs == outputs else WrappedConv(inputs, outputs, size=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.norm(self.first(x)), self.shortcut(x))


class Attention(nn.Module):
    """One head, over all the cells of a level. Its time grows with the square of their number."""

    def __init__(self, width: int):
        super().__init__()
        self.norm = nn.GroupNorm(_groups(width), width)
        self.project, self.mix = WrappedConv(width, 3 * width, size=1), WrappedConv(width, width, size=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(fields.attend(self.project(self.norm(x))), x)


class PaperUNet(nn.Module):
    """Maps (batch, inputs, y, x) to (batch, outputs, y, x), and starts as the zero function.

    There is one level for each of `widths`, with `blocks` residual blocks on the way down and one more on the way up.
    The paper's has widths (64, 64, 64) and 4 blocks. `place`, (1 or batch, widths[0], y, x), is added after the stem.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        self.stem = WrappedConv(inputs, widths[0], periodic)
        self.levels = _Level(widths, 0, blocks, periodic)
        self.norm, self.head = NormSiLU(widths[0]), WrappedConv(widths[0], outputs, periodic)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, place: Tensor | None = None) -> Tensor:
        x = self.stem(x.contiguous(memory_format=torch.channels_last), place)
        return self.head(self.norm(self.levels(x))).contiguous()


class _Level(nn.Module):
    def __init__(self, widths: Sequence[int], depth: int, blocks: int, periodic: tuple[bool, bool]):
        super().__init__()
        width, self.coarsest = widths[depth], depth == len(widths) - 1
        self.down = nn.ModuleList(Residual(width, width, periodic) for _ in range(blocks))
        if self.coarsest:
            self.inner = nn.Sequential(*(Residual(width, width, periodic) for _ in range(blocks)))
        else:
            coarser = widths[depth + 1]
            self.inner = nn.Sequential(Residual(width, coarser, periodic), _Level(widths, depth + 1, blocks, periodic))
            self.refine = Residual(coarser, width, periodic)
        middle = depth == len(widths) // 2
        self.up = nn.ModuleList(
            nn.Sequential(Residual(2 * width, width, periodic), Attention(width) if middle else nn.Identity())
            for _ in range(blocks + 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = [x]
        for block in self.down:
            skips.append(x := block(x))
        if self.coarsest:
            x = self.inner(x)
        else:
            x = self.refine(functional.interpolate(self.inner(halve(x)), size=x.shape[-2:]))
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], 1))
        return x
