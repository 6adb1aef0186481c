"""3x3 convolutions of channels-last fields by Winograd's F(4x4, 3x3) (Lavin and Gray 2016).

A tile of 4x4 outputs takes 36 products for each pair of channels, where the direct sum takes 144. Tiles read across
the edge of the grid, or from a row of zeros, so no padded copy is made. Channels are a multiple of 8.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .gemm import add_outer, blocking, multiply_into
from .launch import channels_last, new_field, routine, row_major

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer

A, B = math.sqrt(0.5), math.sqrt(2)
"""The interpolation points are 0, +-A, +-B and infinity, with A B = 1. Points near 1 keep rounding errors small."""
GROUP, GRADIENT_GROUP = 12, 16
"""Tiles that are transformed together. A group and the transformed weights share the L2 cache."""
POINTS = 36
SKEW = 16  # floats between the points' matrices, which would otherwise all fall in one cache set


def _to_points(d: Sequence[Number]) -> list[Number]:
    pairs = [(d[4] - q * q * d[2], d[3] - q * q * d[1], p) for p, q in ((A, B), (B, A))]
    first, last = (d[i] + d[i + 4] - (A * A + B * B) * d[i + 2] for i in (0, 1))
    return [first, *(even + sign * p * odd for even, odd, p in pairs for sign in (1, -1)), last]


def _from_points(m: Sequence[Number]) -> list[Number]:
    a_even, a_odd, b_even, b_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + a_even + b_even,
        A * a_odd + B * b_odd,
        A**2 * a_even + B**2 * b_even,
        m[5] + A**3 * a_odd + B**3 * b_odd,
    ]


def _from_points_adjoint(y: Sequence[Number]) -> list[Number]:
    pairs = [(y[0] + p * p * y[2], y[1] + p * p * y[3], p) for p in (A, B)]
    return [y[0], *(even + sign * p * odd for even, odd, p in pairs for sign in (1, -1)), y[3]]


def _taps_to_points(g: Sequence[Number]) -> list[Number]:
    pairs = [(g[0] + p * p * g[2], p, 1 / (2 * p * p * (p * p - q * q))) for p, q in ((A, B), (B, A))]
    return [g[0], *((even + sign * p * g[1]) * scale for even, p, scale in pairs for sign in (1, -1)), g[2]]


def _taps_to_points_adjoint(m: Sequence[Number]) -> list[Number]:
    a, b = (1 / (2 * p * p * (p * p - q * q)) for p, q in ((A, B), (B, A)))
    a_even, b_even = a * (m[1] + m[2]), b * (m[3] + m[4])
    odd = a * A * (m[1] - m[2]) + b * B * (m[3] - m[4])
    return [m[0] + a_even + b_even, odd, m[5] + A * A * a_even + B * B * b_even]


def _both_axes(
    transform: Callable[[Sequence[Number]], list[Number]], n: int, at: Callable[[int], Number]
) -> list[Number]:
    """Transform an n x n square, of which `at` reads the row-major entries."""
    columns = [transform([at(i * n + j) for i in range(n)]) for j in range(n)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def _prefetch_next_tile(cells: list[Pointer], channel: Number, channels: Number) -> None:
    """A tile has more streams than the CPU can follow. This gains up to a sixth."""
    for cell in cells:
        (cell + (channel + 4 * channels)).prefetch()


class _Tiles:
    """Finds the cells of a tile. Tiles are numbered through the whole batch."""

    def __init__(self, k: Writer, group: int, in_place: bool) -> None:
        """`in_place` puts each point's outputs where the inputs of the point before were, and so still in cache."""
        self.k = k
        self.count, self.ny, self.nx, self.wrap_y, self.wrap_x, self.inputs, self.outputs = k.integers(7)
        widest = k.where(self.inputs < self.outputs, self.outputs, self.inputs)
        self.stride = group * (widest if in_place else self.inputs + self.outputs) + SKEW
        self.output_points = k.remaining_scratch()
        self.input_points = self.output_points + (self.stride if in_place else group * self.outputs)
        self.zeros = self.output_points + (POINTS + 1) * self.stride
        self.unused = self.zeros + (self.inputs + self.outputs)
        for i in k.range(self.inputs + self.outputs, k.lanes):
            self.zeros[i] = 0

    def cells(self, tile: Number, field: Pointer, channels: Number, beyond: Pointer, halo: bool) -> list[Pointer]:
        """The 4x4 cells, or 6x6 with the halo. Those off the grid point to `beyond`."""
        k, across, down = self.k, (self.nx + 3) // 4, (self.ny + 3) // 4

        def along(start: Number, size: Number, wraps: Number, stride: Number) -> list[Number]:
            """Offsets, far below zero where there is no cell."""
            offsets = []
            for i in range(-1, 5) if halo else range(4):
                index = start + i
                if halo:  # only the first cell past the edge reaches an output that is kept
                    index = k.where(index < 0, wraps * size - 1, k.where(index < size, index, wraps - 1))
                inside = k.builder.and_(index < size, -index < 1)
                offsets.append(k.where(inside, index * stride, -(2**60)))
            return offsets

        rows = along(tile // across % down * 4, self.ny, self.wrap_y, self.nx * channels)
        columns = along(tile % across * 4, self.nx, self.wrap_x, channels)
        member = field + tile // (across * down) * self.ny * self.nx * channels
        return [k.where(row + column < 0, beyond, member + (row + column)) for row in rows for column in columns]

    def gather(self, field: Pointer, first: Number, count: Number, inputs: bool) -> None:
        """Transform a group of tiles: the convolution's inputs, or else the gradient for its outputs."""
        channels, points, transform, n = (
            (self.inputs, self.input_points, _to_points, 6)
            if inputs
            else (self.outputs, self.output_points, _from_points_adjoint, 4)
        )
        for t in self.k.range(count):
            cells = self.cells(first + t, field, channels, self.zeros, halo=inputs)
            for c in self.k.range(channels, self.k.lanes):
                _prefetch_next_tile([cell for i, cell in enumerate(cells) if i % n >= n - 4], c, channels)
                for p, value in enumerate(_both_axes(transform, n, lambda i: cells[i][c])):  # noqa: B023
                    points[p * self.stride + t * channels + c] = value

    def matrices(self, point: Number) -> tuple[Pointer, Pointer]:
        return self.input_points + point * self.stride, self.output_points + point * self.stride


def _write_weights(k: Writer) -> None:
    """From (outputs, inputs, 3, 3) with any strides, to (36, inputs, outputs)."""
    (weight, points), (outputs, inputs, by_output, by_input, by_row, by_column) = k.pointers(2), k.integers(6)
    for i in k.items():
        for o in k.range(outputs, k.lanes):
            taps = weight + (o * by_output + i * by_input)
            square = [(taps + (y * by_row + x * by_column)).every(by_output) for y in range(3) for x in range(3)]
            for p, value in enumerate(_both_axes(_taps_to_points, 3, square.__getitem__)):
                points[p * (inputs * outputs + SKEW) + i * outputs + o] = value


def _write_weights_adjoint(k: Writer) -> None:
    """From (36, inputs, outputs) to (3, 3, inputs, outputs)."""
    (points, taps), (pairs,) = k.pointers(2), k.integers(1)
    for _ in k.items():
        for i in k.range(pairs, k.lanes):
            for tap, value in enumerate(_both_axes(_taps_to_points_adjoint, 6, (points + i).strided(pairs + SKEW))):
                taps[tap * pairs + i] = value


def _write_convolution(k: Writer, rows: int, vectors: int, add: bool) -> None:
    """A tile of out = A^T [the sum over inputs of (G w G^T) * (B^T x B)] A + bias, with * point by point."""
    (x, weights, bias, residual, out), tiles = k.pointers(5), _Tiles(k, GROUP, in_place=True)
    inputs, outputs = tiles.inputs, tiles.outputs
    for item in k.items():
        first = item * GROUP
        count = k.minimum(tiles.count - first, GROUP)
        tiles.gather(x, first, count, inputs=True)
        for point in k.range(POINTS):
            source, target = tiles.matrices(point)
            multiply_into(
                k,
                (rows, vectors),
                (count, outputs, inputs),
                target,
                source,
                weights + point * (inputs * outputs + SKEW),
            )
        for t in k.range(count):
            cells = tiles.cells(first + t, out, outputs, tiles.unused, halo=False)
            others = tiles.cells(first + t, residual, outputs, tiles.zeros, halo=False) if add else []
            for c in k.range(outputs, k.lanes):
                _prefetch_next_tile(cells + others, c, outputs)
                corner, shift = tiles.output_points + (t * outputs + c), bias[c]
                for i, value in enumerate(_both_axes(_from_points, 6, corner.strided(tiles.stride))):
                    cells[i][c] = value + shift + others[i][c] if add else value + shift


def _write_weight_gradient(k: Writer, vectors: int) -> None:
    """Each item sums its own share of the tiles, so that the result does not depend on which worker is quicker."""
    (x, seed, sums), (share,), tiles = k.pointers(3), k.integers(1), _Tiles(k, GRADIENT_GROUP, in_place=False)
    inputs, outputs = tiles.inputs, tiles.outputs
    for item in k.items():
        mine = k.minimum(tiles.count - item * share, share)
        for done in k.range(mine, GRADIENT_GROUP):
            first, count = item * share + done, k.minimum(mine - done, GRADIENT_GROUP)
            tiles.gather(x, first, count, inputs=True)
            tiles.gather(seed, first, count, inputs=False)
            for point in k.range(POINTS):
                target = sums + (item * POINTS + point) * (inputs * outputs + SKEW)
                add_outer(k, vectors, (inputs, outputs, count), target, *tiles.matrices(point))


def _geometry(x: Tensor, outputs: int, periodic: tuple[bool, bool]) -> tuple[int, ...]:
    batch, inputs, ny, nx = x.shape
    return batch * -(-ny // 4) * -(-nx // 4), ny, nx, int(periodic[0]), int(periodic[1]), inputs, outputs


def _scratch(group: int, inputs: int, outputs: int) -> int:
    return (POINTS + 2) * (group * (inputs + outputs) + SKEW)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, periodic: tuple[bool, bool]) -> Tensor:
    outputs, inputs = weight.shape[:2]
    out, geometry = new_field(x, outputs), _geometry(x, outputs, periodic)
    (lanes, *block), points = blocking(outputs, inputs), x.new_empty(POINTS, inputs * outputs + SKEW)
    routine(_write_weights, lanes)(inputs, weight.resolve_neg(), points, outputs, inputs, *weight.stride())
    launch = routine(_write_convolution, lanes, *block, residual is not None)
    arrays = channels_last(x), points, row_major(bias), 0 if residual is None else channels_last(residual), out
    launch(-(-geometry[0] // GROUP), *arrays, *geometry, scratch=_scratch(GROUP, inputs, outputs))
    return out


def weight_gradient(x: Tensor, seed: Tensor, periodic: tuple[bool, bool]) -> Tensor:
    inputs, outputs = x.shape[1], seed.shape[1]
    geometry, (lanes, _, vectors) = _geometry(x, outputs, periodic), blocking(outputs, inputs)
    share = -(-geometry[0] // torch.get_num_threads())
    sums = x.new_zeros(-(-geometry[0] // share), POINTS, inputs * outputs + SKEW)
    arrays, scratch = (channels_last(x), channels_last(seed), sums), _scratch(GRADIENT_GROUP, inputs, outputs)
    routine(_write_weight_gradient, lanes, vectors)(len(sums), *arrays, share, *geometry, scratch=scratch)
    taps = x.new_empty(3, 3, inputs, outputs)
    routine(_write_weights_adjoint, lanes)(1, sum(sums[1:], sums[0]), taps, inputs * outputs)
    return taps.permute(3, 2, 0, 1)
