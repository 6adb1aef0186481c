"""The one matrix product of the CPU kernels, and the dense layers that are built on it.

A wide value is an array of vectors: one vector across the lanes for each component.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from .vectors import Builder, Value


def products(
    b: Builder,
    shape: tuple[int, Sequence[Value]],
    depth: Value | int,
    scalar: Callable[[int, Value], Value],
    vector: Callable[[int, Value], Value],
) -> list[list[Value]]:
    """result[i][j] = the sum over k < depth of scalar(i, k) * vector(j, k), with every sum in a register.

    `shape` is the number of rows i, and the vector type of each column j.
    """
    rows, kinds = shape
    sums = [[b.local(kind) for kind in kinds] for _ in range(rows)]
    for row in sums:
        for total in row:
            b.store(ir.Constant(total.type.pointee, None), total)

    def add_terms(k: Value) -> None:
        vectors = [vector(j, k) for j in range(len(kinds))]
        for i, row in enumerate(sums):
            factor = scalar(i, k)
            for x, total in zip(vectors, row, strict=True):
                b.store(b.intrinsic("fmuladd", x, b.splat(factor, x.type.count), b.load(total)), total)

    def add_some(start: Value, count: int) -> None:
        for offset in range(count):
            add_terms(b.affine(start, 1, offset))

    if isinstance(depth, int):
        b.blocks(depth, 2, add_some)
    else:
        b.repeat(depth, add_terms, unroll=False)
    return [[b.load(total) for total in row] for row in sums]


def _block_height(b: Builder, count: int, kind: Value) -> int:
    """Rows a block, so that the sums fit the registers and the last block still hides the multiplier's latency.

    Two multipliers need at least 8 independent sums to stay busy. AVX2 has 16 registers, and AVX-512 has 32.
    """
    most = max(1, (16 if b.register_bits == 512 else 12) // b.registers(kind))
    return max(range(most, max(most * 2 // 3 - 1, 0), -1), key=lambda height: count % height or height)


def dense(
    b: Builder, out: Value, x: Value, weights: Value, shape: tuple[int, int], transposed: bool, count: int
) -> None:
    """out = W x, for `count` vectors x end to end."""

    def one(n: Value) -> None:
        _dense(b, b.at(out, b.affine(n, shape[0])), b.at(x, b.affine(n, shape[1])), weights, shape, transposed)

    b.repeat(count, one, unroll=count == 1)


def outer(b: Builder, out: Value, left: Value, right: Value, shape: tuple[int, int], count: int) -> None:
    """out += the outer products of `count` pairs of vectors, which lie end to end."""

    def one(n: Value) -> None:
        _outer(b, out, b.at(left, b.affine(n, shape[0])), b.at(right, b.affine(n, shape[1])), shape)

    b.repeat(count, one, unroll=count == 1)


def _dense(b: Builder, out: Value, x: Value, weights: Value, shape: tuple[int, int], transposed: bool) -> None:
    """out[i] = the sum over k of W[i, k] x[k], for W of `shape`."""
    outputs, inputs = shape
    out_stride, in_stride = (1, outputs) if transposed else (inputs, 1)
    kind = x.type.pointee

    def block(start: Value, rows: int) -> None:
        corner = b.at(weights, b.affine(start, out_stride))

        def weight(row: int, k: Value) -> Value:
            return b.load(b.at(corner, b.affine(k, in_stride, row * out_stride)))

        for row, (total,) in enumerate(products(b, (rows, [kind]), inputs, weight, lambda _, k: b.load(b.at(x, k)))):
            b.store(total, b.at(out, b.affine(start, 1, row)))

    b.blocks(outputs, _block_height(b, outputs, kind), block)


def _outer(b: Builder, out: Value, left: Value, right: Value, shape: tuple[int, int]) -> None:
    """out[i, j] += the sum over lanes of left[i] right[j]. Here the vectors run along j, a panel of them at a time."""
    height, width = shape
    lanes, number = b.lanes, out.type.pointee
    rows_a_block = _block_height(b, height, left.type.pointee)
    side = min(lanes // b.registers(left.type.pointee), 8)
    left, right = (b.bitcast(x, number.as_pointer()) for x in (left, right))
    turned = b.local(number, lanes * lanes)

    def turn(column: Value, columns: int) -> None:
        """turned[lane, j] = right[column + j][lane]."""
        with b.counted(lanes // side) as n:
            lane = b.affine(n, side)
            for j in range(0, columns, side):
                starts = [b.affine(column, 1, min(j + k, columns - 1)) for k in range(side)]
                square = b.transposed([b.read(right, b.affine(start, lanes, lane), side) for start in starts])
                for k, vector in enumerate(square):
                    b.write(vector, turned, b.affine(lane, lanes, k * lanes + j))

    def panel(column: Value, columns: int) -> None:
        def block(start: Value, rows: int) -> None:
            corner = b.at(left, b.affine(start, lanes))
            sums = products(
                b,
                (rows, [ir.VectorType(number, columns)]),
                lanes,
                lambda row, lane: b.load(b.at(corner, b.affine(lane, 1, row * lanes))),
                lambda _, lane: b.read(turned, b.affine(lane, lanes), columns),
            )
            for row, (total,) in enumerate(sums):
                index = b.affine(b.affine(start, 1, row), width, column)
                b.write(b.fadd(b.read(out, index, columns), total), out, index)

        turn(column, columns)
        b.blocks(height, rows_a_block, block)

    b.blocks(width, lanes, panel)
