"""Matrix products, cut into blocks whose sums fit the registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from .launch import native_lanes

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer


def blocking(columns: int, *others: int) -> tuple[int, int, int]:
    """(lanes, rows, vectors): a block of sums that fits the registers. Lanes divide `columns` and the others.

    AVX-512 has 32 registers, and AVX2 has 16. Rows are 4 or 6.
    """
    lanes, roomy = math.gcd(native_lanes(), columns, *others), native_lanes() == 16
    vectors = max(n for n in range(1, 5 if roomy else 4) if columns // lanes % n == 0)
    return lanes, 6 if roomy or vectors < 3 else 4, vectors


def multiply(
    k: Writer,
    block: tuple[int, int],
    shape: tuple[Number | int, Number | int, Number | int],
    left: tuple[Callable[[Number], Pointer], Number | int],
    right: tuple[Pointer, Number | int],
    finish: Callable[[Number, Number, Number], None],
) -> None:
    """Call `finish(row, column, sums)` for each vector of a product of `shape`: (rows, columns, depth).

    `left` is the start of each row with the stride along the depth, and `right` its corner with that stride.
    Rows are rounded up to whole blocks.
    """
    (height, vectors), (rows, columns, depth) = block, shape
    (row_start, left_stride), (corner, right_stride) = left, right
    for column in k.range(columns, vectors * k.lanes):
        for row in k.range(rows, height):
            starts = [row_start(row + i) for i in range(height)]
            sums = k.products(starts, left_stride, corner + column, right_stride, (depth, vectors))
            for i, totals in enumerate(sums):
                for j, total in enumerate(totals):
                    finish(row + i, column + j * k.lanes, total)


def multiply_into(
    k: Writer, block: tuple[int, int], shape: tuple[Number | int, Number, Number], out: Pointer, a: Pointer, b: Pointer
) -> None:
    """out = a b, for row-major matrices."""
    _, columns, depth = shape

    def store(row: Number, column: Number, sums: Number) -> None:
        out[row * columns + column] = sums

    multiply(k, block, shape, (lambda row: a + row * depth, 1), (b, columns), store)


def add_outer(
    k: Writer, vectors: int, shape: tuple[Number, Number, Number], out: Pointer, a: Pointer, b: Pointer
) -> None:
    """out += a^T b, for row-major matrices. The rows of `out` are a multiple of 4."""
    rows, columns, _ = shape

    def add(row: Number, column: Number, sums: Number) -> None:
        out[row * columns + column] += sums

    multiply(k, (4, vectors), shape, (lambda row: a + row, rows), (b, columns), add)
