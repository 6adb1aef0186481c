"""One head of self-attention over the cells of a channels-last field. Cells and channels are multiples of 8."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from .gemm import blocking, multiply
from .launch import channels_last, new_field, routine

if TYPE_CHECKING:
    from .language import Number, Writer

QUERIES = 48
"""Queries whose scores are held at once."""


def _write_attention(k: Writer, score_block: tuple[int, int], value_block: tuple[int, int]) -> None:
    """out = softmax(Q K^T / sqrt(width)) V. `keys` is K^T, and `projected` holds [Q, K, V] for each cell."""
    (projected, keys, out), (cells, width) = k.pointers(3), k.integers(2)
    reciprocals, scores = k.scratch(QUERIES), k.remaining_scratch()
    stride, scale, parts = cells + 16, 1 / k.sqrt(k.as_float(width)), (cells + (QUERIES - 1)) // QUERIES

    def larger(a: Number, b: Number) -> Number:
        return k.where(a < b, b, a)

    def some_queries(member: Number, first: Number) -> None:
        def cell(row: Number) -> Number:
            return member * cells + k.minimum(first + row, cells - 1)  # a ragged last part repeats its last cell

        def store_score(row: Number, column: Number, sums: Number) -> None:
            scores[row * stride + column] = sums * scale

        def store(row: Number, column: Number, sums: Number) -> None:
            out[cell(row) * width + column] = sums * reciprocals.splat(row)

        queries = (lambda row: projected + cell(row) * 3 * width), 1
        multiply(
            k, score_block, (QUERIES, cells, width), queries, (keys + member * width * stride, stride), store_score
        )
        for row in k.range(QUERIES):
            line, (highest, total) = scores + row * stride, k.registers(2)
            highest[0] = line[0]
            for i in k.range(cells, k.lanes):
                highest[0] = larger(highest[0], line[i])
            top = k.total(highest[0], larger)
            for i in k.range(cells, k.lanes):
                line[i] = weight = k.exp(line[i] - top)
                total[0] += weight
            reciprocals.put(row, 1 / k.total(total[0]))
        values = projected + (member * cells * 3 + 2) * width, 3 * width
        multiply(k, value_block, (QUERIES, width, cells), (lambda row: scores + row * stride, 1), values, store)

    for item in k.items():
        some_queries(item // parts, item % parts * QUERIES)


def attend(projected: Tensor) -> Tensor:
    """The channels of `projected` are the queries, the keys and the values."""
    projected, width, cells = channels_last(projected), projected.shape[1] // 3, math.prod(projected.shape[2:])
    out, keys = new_field(projected, width), projected.new_empty(len(projected), width, cells + 16)
    keys[..., :cells] = projected[:, width : 2 * width].flatten(2)  # rows of 2^n floats would share cache sets
    (lanes, *score_block), (_, *value_block) = blocking(cells, width), blocking(width, cells)
    launch = routine(_write_attention, lanes, tuple(score_block), tuple(value_block))
    launch(len(out) * -(-cells // QUERIES), projected, keys, out, cells, width, scratch=QUERIES * (cells + 16))
    return out
