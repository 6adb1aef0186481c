"""The cell-by-cell layers of a gated block, on channels-last fields whose channels are a multiple of 8."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from .launch import channels_last, native_lanes, new_field, routine

if TYPE_CHECKING:
    from .language import Number, Writer

CELLS = 256
"""Cells in one worker's item."""


def _cells(k: Writer, cells: Number) -> Iterator[Number]:
    for item in k.items():
        for i in k.range(k.minimum(cells - item * CELLS, CELLS)):
            yield item * CELLS + i


def _write_bound(k: Writer, adjoint: bool) -> None:
    """out = s x, with s = (1 + mean(x^2))^-1/2 over channels. The adjoint is s (seed - s^2 mean(x seed) x)."""
    (cells, width), (out, x, seed) = k.integers(2), k.pointers(3)
    per_channel = 1 / k.as_float(width)
    for cell in _cells(k, cells):
        squares, products = k.registers(2)
        for c in k.range(width, k.lanes):
            value = x[cell * width + c]
            squares[0] += value * value
            if adjoint:
                products[0] += value * seed[cell * width + c]
        scale = 1 / k.sqrt(1 + k.total(squares[0]) * per_channel)
        along = k.total(products[0]) * per_channel * scale * scale
        for c in k.range(width, k.lanes):
            at = cell * width + c
            out[at] = scale * (seed[at] - along * x[at] if adjoint else x[at])


def _write_gate(k: Writer, adjoint: bool) -> None:
    """out = a b, for x = [a, b]. The adjoint is [seed b, seed a]."""
    (cells, width), (out, x, seed) = k.integers(2), k.pointers(3)
    for cell in _cells(k, cells):
        for c in k.range(width, k.lanes):
            narrow, wide = cell * width + c, 2 * cell * width + c
            if adjoint:
                out[wide], out[wide + width] = seed[narrow] * x[wide + width], seed[narrow] * x[wide]
            else:
                out[narrow] = x[wide] * x[wide + width]


def _launch(write: Callable[..., None], width: int, channels: int, x: Tensor, seed: Tensor | None) -> Tensor:
    out, cells = new_field(x, channels), x.numel() // x.shape[1]
    launch = routine(write, math.gcd(native_lanes(), width), seed is not None)
    launch(-(-cells // CELLS), cells, width, out, channels_last(x), 0 if seed is None else channels_last(seed))
    return out


def bound(x: Tensor, seed: Tensor | None = None) -> Tensor:
    """x / sqrt(1 + its mean square over the channels), or with `seed`, the gradient for x."""
    return _launch(_write_bound, x.shape[1], x.shape[1], x, seed)


def gate(x: Tensor, seed: Tensor | None = None) -> Tensor:
    """The product of the two halves of the channels, or with `seed`, the gradient for x."""
    width = x.shape[1] // 2
    return _launch(_write_gate, width, width if seed is None else 2 * width, x, seed)
