"""1x1 convolutions of channels-last fields, whose channels are a multiple of 8."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .gemm import add_outer, blocking, multiply
from .launch import channels_last, new_field, routine, row_major

if TYPE_CHECKING:
    from .language import Number, Writer

CELLS = 48
"""Cells that stay in the L1 cache together."""


def _write_convolution(k: Writer, rows: int, vectors: int, add: bool) -> None:
    """out[cell] = x[cell] weights + bias, plus residual[cell] if it is to `add`."""
    (x, weights, bias, residual, out), (cells, inputs, outputs) = k.pointers(5), k.integers(3)

    def some_cells(first: Number) -> None:
        def cell(row: Number) -> Number:
            return k.minimum(first + row, cells - 1)  # a ragged last block repeats its last cell

        def store(row: Number, column: Number, sums: Number) -> None:
            at = cell(row) * outputs + column
            for stream in (out, residual)[: 1 + add]:
                (stream + (at + CELLS * outputs)).prefetch()
            out[at] = sums + bias[column] + residual[at] if add else sums + bias[column]

        shape = k.minimum(cells - first, CELLS), outputs, inputs
        multiply(k, (rows, vectors), shape, (lambda row: x + cell(row) * inputs, 1), (weights, outputs), store)

    for item in k.items():
        some_cells(item * CELLS)


def _write_weight_gradient(k: Writer, vectors: int) -> None:
    """sums[item] = the sum over the item's share of the cells of x[cell]^T seed[cell]."""
    (x, seed, sums), (share, cells, inputs, outputs) = k.pointers(3), k.integers(4)
    for item in k.items():
        mine = k.minimum(cells - item * share, share)
        for done in k.range(mine, CELLS):
            first, shape = item * share + done, (inputs, outputs, k.minimum(mine - done, CELLS))
            add_outer(k, vectors, shape, sums + item * inputs * outputs, x + first * inputs, seed + first * outputs)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, periodic: tuple[bool, bool]) -> Tensor:
    outputs, inputs = weight.shape[:2]
    out, cells = new_field(x, outputs), x.numel() // inputs
    launch = routine(_write_convolution, *blocking(outputs), residual is not None)
    arrays = channels_last(x), row_major(weight.transpose(0, 1)), row_major(bias)
    launch(-(-cells // CELLS), *arrays, 0 if residual is None else channels_last(residual), out, cells, inputs, outputs)
    return out


def weight_gradient(x: Tensor, seed: Tensor, periodic: tuple[bool, bool]) -> Tensor:
    inputs, outputs = x.shape[1], seed.shape[1]
    cells, (lanes, _, vectors) = x.numel() // inputs, blocking(outputs)
    share = -(-cells // torch.get_num_threads())
    sums = x.new_zeros(-(-cells // share), inputs, outputs, 1, 1)
    launch = routine(_write_weight_gradient, lanes, vectors)
    launch(len(sums), channels_last(x), channels_last(seed), sums, share, cells, inputs, outputs)
    return sums.sum(0).transpose(0, 1)
