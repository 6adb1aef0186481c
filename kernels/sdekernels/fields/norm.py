"""Group norm and SiLU in two passes over a channels-last field, whose channels are a multiple of 8.

The first pass sums over each row of the grid, torch combines those few sums, and the second pass applies them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .routine import channels_last, native_lanes, new_field, routine

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer


class _Rows:
    """An item is one row of one member. `numbers` holds some values for each member and channel."""

    def __init__(self, k: Writer, count: int) -> None:
        self.k, self._count = k, count
        (self.ny, self.nx, self.width), (self._numbers,) = k.integers(3), k.pointers(1)

    def strips(self) -> Iterator[tuple[Number, Number, list[Number]]]:
        """The row, its first channel, and the numbers for that vector of channels."""
        for row in self.k.items():
            for c in self.k.range(self.width, self.k.lanes):
                start = row // self.ny * self._count
                yield row, c, [self._numbers[(start + i) * self.width + c] for i in range(self._count)]

    def cells(self, row: Number, c: Number) -> Iterator[Number]:
        for i in self.k.range(self.nx):
            yield (row * self.nx + i) * self.width + c

    def store(self, out: Pointer, row: Number, c: Number, sums: list[Pointer]) -> None:
        for i, total in enumerate(sums):
            out[(row * len(sums) + i) * self.width + c] = total[0]


def _sigmoid(u: Number) -> Number:
    return 1 / (1 + u.k.exp(-u))


def _write_moments(k: Writer) -> None:
    rows, (x, out) = _Rows(k, 1), k.pointers(2)
    for row, c, (origin,) in rows.strips():
        first, second = sums = k.registers(2)
        for at in rows.cells(row, c):
            offset = x[at] - origin
            first[0] += offset
            second[0] += offset * offset
        rows.store(out, row, c, sums)


def _write_activation(k: Writer) -> None:
    rows, (x, out) = _Rows(k, 3), k.pointers(2)
    for row, c, (mean, scale, bias) in rows.strips():
        for at in rows.cells(row, c):
            u = (x[at] - mean) * scale + bias
            out[at] = u / (1 + k.exp(-u))


def _write_activation_adjoint(k: Writer) -> None:
    rows, (x, seed, out, row_sums) = _Rows(k, 3), k.pointers(4)
    for row, c, (mean, scale, bias) in rows.strips():
        first, second = sums = k.registers(2)
        for at in rows.cells(row, c):
            offset = x[at] - mean
            s = _sigmoid(u := offset * scale + bias)
            out[at] = gradient = seed[at] * s * (1 + u * (1 - s))
            first[0] += gradient
            second[0] += gradient * offset
        rows.store(row_sums, row, c, sums)


def _write_norm_adjoint(k: Writer) -> None:
    rows, (x, out) = _Rows(k, 4), k.pointers(2)
    for row, c, (mean, scale, shift, slope) in rows.strips():
        for at in rows.cells(row, c):
            out[at] = out[at] * scale - shift - (x[at] - mean) * slope


def _launch(write: Callable[..., None], numbers: list[Tensor], x: Tensor, *others: Tensor) -> None:
    """`numbers` broadcast to (batch, groups, channels in a group)."""
    batch, width, ny, nx = x.shape
    table = torch.stack(torch.broadcast_tensors(*numbers), 1).contiguous()
    routine(write, math.gcd(native_lanes(), width))(batch * ny, ny, nx, width, table, x, *others)


def forward(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each group's mean and reciprocal standard deviation."""
    x, (batch, width, ny, nx) = channels_last(x), x.shape
    sums, out = x.new_empty(batch, ny, 2, groups, width // groups), new_field(x, width)
    origin = x[:, :, ny // 2, nx // 2].view(batch, groups, -1)  # moments about a typical value do not cancel
    _launch(_write_moments, [origin], x, sums)
    first, second = sums.sum(1).div_(ny * nx).unbind(1)
    mean = (means := origin + first).mean(2, keepdim=True)
    variance = (second - first.square()).clamp_(min=0).add_((means - mean).square_()).mean(2, keepdim=True)
    precision = variance.add_(eps).rsqrt_()
    _launch(_write_activation, [mean, precision * weight.view(groups, -1), bias.view(groups, -1)], x, out)
    return out, mean, precision


def backward(seed: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, precision: Tensor) -> list[Tensor]:
    """The gradients for x, weight and bias."""
    x, (batch, width, ny, nx), groups = channels_last(x), x.shape, mean.shape[1]
    sums, out = x.new_empty(batch, ny, 2, groups, width // groups), new_field(x, width)
    scale = precision * weight.view(groups, -1)
    _launch(_write_activation_adjoint, [mean, scale, bias.view(groups, -1)], x, channels_last(seed), out, sums)
    first, second = sums.sum(1).unbind(1)
    shift, slope = ((total * scale).mean(2, keepdim=True) / (ny * nx) for total in (first, second))
    _launch(_write_norm_adjoint, [mean, scale, shift, slope * precision.square()], x, out)
    return [out, (second * precision).sum(0).flatten(), first.sum(0).flatten()]
