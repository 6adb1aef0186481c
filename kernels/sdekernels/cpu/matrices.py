"""Micro-kernels for dense layers and for moving between row-major memory and lanes.

A wide value is an array of vectors: one vector across the lanes for each component.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from ..ir.graph import NARROW
from .vectors import I32, I64, Builder, Value, constant

ACCUMULATORS = 12
"""Registers that hold sums. AVX2 has 16, and its two multipliers need at least 8 independent sums to stay busy."""


def _products(
    b: Builder, rows: int, depth: int, vector: Callable[[Value], Value], factor: Callable[[int, Value], Value]
) -> list[Value]:
    """For each of `rows`, the sum over k of vector(k) * factor(row, k), kept in registers."""
    first = vector(I64(0))
    sums = [b.local(first.type) for _ in range(rows)]
    for total in sums:
        b.store(ir.Constant(first.type, None), total)

    def terms(start: Value, length: int) -> None:
        for offset in range(length):
            k = b.affine(start, 1, offset)
            x = vector(k)
            for row, total in enumerate(sums):
                b.store(b.intrinsic("fmuladd", x, b.splat(factor(row, k), x.type.count), b.load(total)), total)

    b.blocks(depth, 2, terms)
    return [b.load(total) for total in sums]


def _even_block(count: int, registers: int) -> int:
    """Rows a block, so that the last block is not left too short to hide the multiplier's latency."""
    most = max(1, ACCUMULATORS // registers)
    return max(range(most, max(most * 2 // 3 - 1, 0), -1), key=lambda size: count % size or size)


def dense(
    b: Builder, out: Value, x: Value, weights: Value, shape: tuple[int, int], transposed: bool, registers: int
) -> None:
    """out = W x, for W of `shape`. A vector of lanes takes `registers` registers."""
    outputs, inputs = shape
    out_stride, in_stride = (1, outputs) if transposed else (inputs, 1)

    def block(start: Value, rows: int) -> None:
        corner = b.at(weights, b.affine(start, out_stride))
        sums = _products(
            b,
            rows,
            inputs,
            lambda k: b.load(b.at(x, k)),
            lambda row, k: b.load(b.at(corner, b.affine(k, in_stride, row * out_stride))),
        )
        for row, total in enumerate(sums):
            b.store(total, b.at(out, b.affine(start, 1, row)))

    b.blocks(outputs, _even_block(outputs, registers), block)


def _transposed(b: Builder, vectors: list[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping its off-diagonal blocks, at each power of two."""
    n = len(vectors)
    for size in (1 << level for level in range(n.bit_length() - 1)):
        low = [k + (n - size) * bool(k & size) for k in range(n)]
        pairs = [(vectors[k & ~size], vectors[k | size]) for k in range(n)]
        vectors = [b.shuffle(*pair, [i + (k & size) for i in low]) for k, pair in enumerate(pairs)]
    return vectors


def outer(b: Builder, out: Value, left: Value, right: Value, shape: tuple[int, int], registers: int) -> None:
    """out[i, j] += the sum over lanes of left[i] right[j]. Here the vectors run along j."""
    height, width = shape
    kind = out.type.pointee
    left, right = (b.bitcast(x, kind.as_pointer()) for x in (left, right))
    turned, side = b.local(kind, b.lanes**2), min(b.lanes // registers, 8)

    def panel(column: Value, columns: int) -> None:
        with b.counted(b.lanes // side) as n:
            lane = b.affine(n, side)
            for j in range(0, columns, side):
                starts = [b.affine(column, 1, min(j + k, columns - 1)) for k in range(side)]
                square = _transposed(b, [b.read(right, b.affine(start, b.lanes, lane), side) for start in starts])
                for k, vector in enumerate(square):
                    b.write(vector, turned, b.affine(lane, b.lanes, k * b.lanes + j))

        def block(start: Value, rows: int) -> None:
            corner = b.at(left, b.affine(start, b.lanes))
            sums = _products(
                b,
                rows,
                b.lanes,
                lambda k: b.read(turned, b.affine(k, b.lanes), columns),
                lambda row, k: b.load(b.at(corner, b.affine(k, 1, row * b.lanes))),
            )
            for row, total in enumerate(sums):
                index = b.affine(b.affine(start, 1, row), width, column)
                b.write(b.fadd(b.read(out, index, columns), total), out, index)

        b.blocks(height, _even_block(height, registers), block)

    b.blocks(width, b.lanes, panel)


def move_rows(b: Builder, value: Value, memory: Value, offset: Value, valid: Value, width: int, store: bool) -> None:
    """Copy between a wide value and each lane's row of memory."""
    lanes, kind = b.lanes, memory.type.pointee
    offset, valid = b.splat(offset), b.splat(valid)
    if valid.type.element != I32:
        valid = b.select(valid, b.splat(I32(width)), b.splat(I32(0)))

    def move(here: Value, there: Value, count: int) -> None:
        source, target = (here, there) if store else (there, here)
        b.write(b.read(source, 0, count), target, 0)

    def lane_by_lane(flat: Value, lane_stride: int, stride: int) -> None:
        offsets, counts = (b.local(I32, lanes) for _ in range(2))
        b.write(offset, offsets, 0)
        b.write(valid, counts, 0)
        with b.counted(lanes) as lane:
            start, count = (b.sext(b.load(b.at(x, lane)), I64) for x in (offsets, counts))
            here, there = b.at(flat, b.affine(lane, lane_stride)), b.at(memory, start)
            if stride == 1:
                whole = b.icmp_signed("==", count, I64(width))
                with b.if_then(whole):
                    move(here, there, width)
                count = b.select(whole, I64(0), count)
            with b.counted(count) as k:
                move(b.at(here, b.affine(k, stride)), b.at(there, k), 1)

    if width > NARROW:
        if not store:
            b.repeat(width, lambda k: b.store(ir.Constant(value.type.pointee, None), b.at(value, k)), unroll=False)
        lane_by_lane(b.bitcast(value, kind.as_pointer()), 1, lanes)
        return
    # Shuffles turn a narrow value into packed rows. If the rows in memory are not packed, they go through a copy.
    first, copy = b.extract_element(offset, I32(0)), b.local(kind, lanes * width)
    packed = b.add(b.splat(first), constant(I32, range(0, lanes * width, width)))
    uneven = b.any(b.or_(b.icmp_signed("!=", offset, packed), b.icmp_signed("!=", valid, b.splat(I32(width)))))
    rows = b.select(uneven, copy, b.at(memory, b.sext(first, I64)))
    if store:
        joined = b.join([b.load(b.at(value, k)) for k in range(width)])
        b.write(b.shuffle(joined, joined, [k * lanes + lane for lane in range(lanes) for k in range(width)]), rows, 0)
        # Fetch the next tile's rows. Wiener paths write more streams than the CPU can follow, and gain a tenth.
        for k in range(0, lanes * width, 16):
            b.prefetch(b.at(rows, lanes * width + k))
    with b.if_then(uneven):
        if not store:
            b.write(constant(kind, [0] * (lanes * width)), copy, 0)
        lane_by_lane(copy, width, 1)
    if not store:
        joined = b.read(rows, 0, lanes * width)
        for k in range(width):
            b.store(b.shuffle(joined, joined, range(k, lanes * width, width)), b.at(value, k))
