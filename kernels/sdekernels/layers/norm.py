"""Group norm and SiLU on a channels-last field, whose channels are a multiple of 8.

An item is one member, so that the second pass over it finds it in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .launch import channels_last, native_lanes, new_field, routine, row_major

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer


class _Member:
    """Passes over a member's cells, and over its groups."""

    def __init__(self, k: Writer) -> None:
        self.k = k
        self.ny, self.nx, self.width, self.group = k.integers(4)
        self.row, self.per_cell = self.nx * self.width, 1 / k.as_float(self.ny * self.nx)

    def channels(self) -> Iterator[Number]:
        return self.k.range(self.width, self.k.lanes)

    def cells(self, member: Number) -> Iterator[tuple[Number, Number]]:
        """The index of each vector, and its first channel."""
        for cell in self.k.range(self.ny * self.nx):
            for c in self.channels():
                yield member * self.ny * self.row + cell * self.width + c, c

    def sums(
        self,
        member: Number,
        targets: Sequence[Pointer],
        streams: Sequence[Pointer],
        terms: Callable[[Number, Number], Sequence[Number]],
    ) -> None:
        """Each channel's sums of `terms(index, channel)`. Rows are summed first, which keeps long sums accurate."""
        for c in self.channels():
            for target in targets:
                target[c] = 0
        for y in self.k.range(self.ny):
            for c in self.channels():
                totals = self.k.registers(len(targets))
                for i in self.k.range(self.nx):
                    at = (member * self.ny + y) * self.row + i * self.width + c
                    for stream in streams:
                        (stream + (at + self.row)).prefetch()
                    for total, term in zip(totals, terms(at, c), strict=True):
                        total[0] += term
                for target, total in zip(targets, totals, strict=True):
                    target[c] += total[0]

    def group_means(self, target: Pointer, term: Callable[[Number], Number]) -> None:
        """Give each channel its group's mean of `term(channel)`."""
        for group in self.k.range(self.width // self.group):
            (total,) = self.k.registers(1)
            for i in self.k.range(self.group):
                total[0] += term(group * self.group + i)
            for i in self.k.range(self.group):
                target.put(group * self.group + i, total[0] / self.k.as_float(self.group))


def _write_forward(k: Writer) -> None:
    """out = u sigmoid(u), with u = weight n + bias and n = (x - mean) / sqrt(variance + eps) over each group."""
    m, (x, weight, bias, eps, out, statistics) = _Member(k), k.pointers(6)
    first, second = k.remaining_scratch(), k.remaining_scratch() + m.width

    def one(member: Number) -> None:
        mean, precision = (statistics + (2 * member + i) * m.width for i in range(2))
        # Moments about a typical value do not cancel.
        origin = x + ((member * m.ny + m.ny // 2) * m.row + m.nx // 2 * m.width)
        m.sums(member, (first, second), [x], lambda at, c: (offset := x[at] - origin[c], offset * offset))
        for c in m.channels():
            shift = first[c] * m.per_cell
            first[c], second[c] = origin[c] + shift, second[c] * m.per_cell - shift * shift
        m.group_means(mean, first.splat)
        m.group_means(precision, lambda c: second.splat(c) + (gap := first.splat(c) - mean.splat(c)) * gap)
        for c in m.channels():
            precision[c] = 1 / k.sqrt(k.where(precision[c] < 0, k.vector(0), precision[c]) + eps.splat(0))
            first[c] = precision[c] * weight[c]
        for at, c in m.cells(member):
            u = (x[at] - mean[c]) * first[c] + bias[c]
            out[at] = u / (1 + k.exp(-u))

    for item in k.items():
        one(item)


def _write_backward(k: Writer) -> None:
    """out = (d - mean(d) - n mean(d n)) / sqrt(variance + eps) over each group, with d = weight seed silu'(u).

    `affine` gets each channel's sums of n seed silu'(u) and of seed silu'(u): the gradients of weight and bias.
    """
    m, (x, weight, bias, statistics, seed, out, affine) = _Member(k), k.pointers(7)
    shift, slope = k.remaining_scratch(), k.remaining_scratch() + m.width

    def one(member: Number) -> None:
        mean, precision = (statistics + (2 * member + i) * m.width for i in range(2))
        for_weight, for_bias = (affine + (2 * member + i) * m.width for i in range(2))

        def through_silu(at: Number, c: Number) -> tuple[Number, Number]:
            normal = (x[at] - mean[c]) * precision[c]
            u = normal * weight[c] + bias[c]
            s = 1 / (1 + k.exp(-u))
            out[at] = gradient = seed[at] * s * (1 + u * (1 - s))
            return gradient * normal, gradient

        m.sums(member, (for_weight, for_bias), [x, seed, out], through_silu)
        m.group_means(shift, lambda c: for_bias.splat(c) * weight.splat(c) * m.per_cell)
        m.group_means(slope, lambda c: for_weight.splat(c) * weight.splat(c) * precision.splat(c) * m.per_cell)
        for at, c in m.cells(member):
            out[at] = precision[c] * (out[at] * weight[c] - shift[c] - (x[at] - mean[c]) * slope[c])

    for item in k.items():
        one(item)


def _launch(write: Callable[..., None], groups: int, x: Tensor, weight: Tensor, bias: Tensor, *others: Tensor) -> None:
    batch, width, ny, nx = x.shape
    arrays = channels_last(x), row_major(weight), row_major(bias), *others
    routine(write, math.gcd(native_lanes(), width))(batch, ny, nx, width, width // groups, *arrays, scratch=2 * width)


def forward(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each channel's mean and reciprocal standard deviation."""
    out, statistics = new_field(x, x.shape[1]), x.new_empty(len(x), 2, x.shape[1])
    _launch(_write_forward, groups, x, weight, bias, x.new_full((), eps), out, statistics)
    return out, statistics


def backward(seed: Tensor, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, groups: int) -> list[Tensor]:
    """The gradients for x, weight and bias."""
    out, affine = new_field(x, x.shape[1]), x.new_empty(statistics.shape)
    _launch(_write_backward, groups, x, weight, bias, statistics, channels_last(seed), out, affine)
    return [out, *affine.sum(0)]
