"""Moves numbers between the lanes and memory that is laid out by rows.

A wide value is an array of vectors: one vector across the lanes for each component.
"""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from ..ir.graph import NARROW
from .vectors import I32, I64, Builder, Value, constant

_SIDE = 8
"""Wide rows move in squares of this many lanes by this many components."""

_PERMUTED_REGISTERS = 8
"""A table that fills up to this many registers is quicker to permute than to read lane by lane."""


class _Permute(NamedTuple):
    feature: str
    name: str


_PERMUTES = {
    ("f32", 16): _Permute("+avx512f", "llvm.x86.avx512.permvar.sf.512"),
    ("f64", 8): _Permute("+avx512f", "llvm.x86.avx512.permvar.df.512"),
    ("f32", 8): _Permute("+avx2", "llvm.x86.avx2.permps"),
}


def fetch(b: Builder, table: Value, length: int, places: Value) -> Value:
    """table[place], for each lane's place, which lies within `length`.

    A short table is permuted in registers. So is a window of a long one, if all lanes read near the first.
    """
    kind = ir.VectorType(table.type.pointee, b.lanes)
    size = b.lanes // b.registers(kind)
    permute = _PERMUTES.get((kind.element.intrinsic_name, size))
    if permute is None or permute.feature not in b.features:
        return _lane_by_lane(b, table, places)

    def permuted(table: Value, length: int, places: Value) -> Value:
        parts = [b.shuffle(places, places, range(first, first + size)) for first in range(0, b.lanes, size)]
        return b.join([_from_registers(b, table, length, part, permute.name) for part in parts])

    if length <= _PERMUTED_REGISTERS * size:
        return permuted(table, length, places)
    window, result = _PERMUTED_REGISTERS * size // 2, b.local(kind)
    centred = b.sub(b.extract_element(places, I32(0)), I32(window // 2))
    start = b.minimum(b.select(b.icmp_signed("<", centred, I32(0)), I32(0), centred), I32(length - window))
    inside = b.sub(places, b.splat(start))
    with b.if_else(b.any(b.icmp_unsigned(">=", inside, b.splat(I32(window))))) as (apart, near):
        with apart:
            b.store(_lane_by_lane(b, table, places), result)
        with near:
            b.store(permuted(b.at(table, b.zext(start, I64)), window, inside), result)
    return b.load(result)


def _lane_by_lane(b: Builder, table: Value, places: Value) -> Value:
    result = b.splat(table.type.pointee(0))
    for lane in map(I32, range(b.lanes)):
        place = b.zext(b.extract_element(places, lane), I64)
        result = b.insert_element(result, b.load(b.at(table, place)), lane)
    return result


def _from_registers(b: Builder, table: Value, length: int, places: Value, permute: str) -> Value:
    """Permute each register's worth of the table by the low bits of the places, and choose by the high bits."""
    size, result = places.type.count, None
    if isinstance(table.type.pointee, ir.DoubleType):
        places = b.zext(places, ir.VectorType(I64, size))
    for start in range(0, length, size):
        count = min(size, length - start)
        part = b.read(table, start, count)
        part = b.shuffle(part, part, [min(k, count - 1) for k in range(size)])
        found = b.external(permute, part.type, part, places)
        here = b.icmp_signed(">=", places, b.splat(places.type.element(start), size))
        result = found if result is None else b.select(here, found, result)
    return result


def add_at(b: Builder, table: Value, places: Value, terms: Value) -> None:
    """table[place] += term, one lane at a time, since lanes may share a place."""
    places, terms = b.spilled(b.splat(places)), b.spilled(terms)
    with b.counted(b.lanes) as lane:
        cell = b.at(table, b.zext(b.load(b.at(places, lane)), I64))
        b.store(b.fadd(b.load(cell), b.load(b.at(terms, lane))), cell)


def add_total(b: Builder, cell: Value, terms: Value) -> None:
    """cell += the sum over the lanes."""
    while (half := terms.type.count // 2) > 0:
        terms = b.fadd(b.shuffle(terms, terms, range(half)), b.shuffle(terms, terms, range(half, 2 * half)))
    b.write(b.fadd(b.read(cell, 0, 1), terms), cell, 0)


class _Rows:
    """Each lane's row: it starts at `memory + offset`, and `valid` says whether it exists, or how much of it."""

    def __init__(self, b: Builder, memory: Value, offset: Value, valid: Value, width: int, store: bool) -> None:
        self.b, self.memory, self.width, self.store = b, memory, width, store
        self.kind = memory.type.pointee
        self.offset, self.count = b.splat(offset), b.splat(valid)
        if self.count.type.element != I32:
            self.count = b.select(self.count, b.splat(I32(width)), b.splat(I32(0)))
        self.ragged = b.any(b.icmp_signed("!=", self.count, b.splat(I32(width))))

    def _move(self, here: Value, there: Value, count: int) -> None:
        source, target = (here, there) if self.store else (there, here)
        self.b.write(self.b.read(source, 0, count), target, 0)

    def lane_by_lane(self, flat: Value, lane_stride: int, stride: int) -> None:
        """Component k of a lane is at `flat[lane * lane_stride + k * stride]`."""
        b = self.b
        offsets, counts = b.spilled(self.offset), b.spilled(self.count)
        with b.counted(b.lanes) as lane:
            count = b.sext(b.load(b.at(counts, lane)), I64)
            here = b.at(flat, b.affine(lane, lane_stride))
            there = b.at(self.memory, b.sext(b.load(b.at(offsets, lane)), I64))
            if stride == 1:
                whole = b.icmp_signed("==", count, I64(self.width))
                with b.if_then(whole):
                    self._move(here, there, self.width)
                count = b.select(whole, I64(0), count)
            with b.counted(count) as k:
                self._move(b.at(here, b.affine(k, stride)), b.at(there, k), 1)

    def by_squares(self, flat: Value) -> None:
        """Whole rows, transposed in registers. The last square of a row may overlap the one before it."""
        b, side = self.b, min(_SIDE, self.b.lanes)
        offsets = b.spilled(self.offset)
        with b.counted(b.lanes // side) as group:
            lane = b.affine(group, side)
            starts = [b.sext(b.load(b.at(offsets, b.affine(lane, 1, n))), I64) for n in range(side)]
            with b.counted(-(-self.width // side)) as square:
                k = b.minimum(b.affine(square, side), I64(self.width - side))
                rows = [b.at(self.memory, b.add(start, k)) for start in starts]
                columns = [b.at(flat, b.affine(b.affine(k, 1, n), b.lanes, lane)) for n in range(side)]
                sources, targets = (columns, rows) if self.store else (rows, columns)
                turned = b.transposed([b.read(source, 0, side) for source in sources])
                for vector, target in zip(turned, targets, strict=True):
                    b.write(vector, target, 0)

    def wide(self, value: Value) -> None:
        b = self.b
        flat = b.bitcast(value, self.kind.as_pointer())
        with b.if_else(self.ragged) as (ragged, whole):
            with ragged:
                if not self.store:
                    with b.counted(self.width) as k:
                        b.store(ir.Constant(value.type.pointee, None), b.at(value, k))
                self.lane_by_lane(flat, 1, b.lanes)
            with whole:
                self.by_squares(flat)

    def packed(self) -> tuple[Value, Value, Value]:
        """For narrow rows: whether they need a copy to lie end to end; that copy; and the copy or else the memory."""
        b, size = self.b, self.b.lanes * self.width
        first, copy = b.extract_element(self.offset, I32(0)), b.local(self.kind, size)
        end_to_end = b.add(b.splat(first), constant(I32, range(0, size, self.width)))
        uneven = b.or_(self.ragged, b.any(b.icmp_signed("!=", self.offset, end_to_end)))
        return uneven, copy, b.select(uneven, copy, b.at(self.memory, b.sext(first, I64)))


def load_rows(b: Builder, value: Value, memory: Value, offset: Value, valid: Value, width: int) -> None:
    """value[k][lane] = memory[offset[lane] + k], or 0 where that is not valid."""
    rows, size = _Rows(b, memory, offset, valid, width, store=False), b.lanes * width
    if width > NARROW:
        rows.wide(value)
        return
    uneven, copy, packed = rows.packed()
    with b.if_then(uneven):
        b.write(constant(rows.kind, [0] * size), copy, 0)
        rows.lane_by_lane(copy, width, 1)
    joined = b.read(packed, 0, size)
    for k in range(width):
        b.store(b.shuffle(joined, joined, range(k, size, width)), b.at(value, k))


def store_rows(b: Builder, value: Value, memory: Value, offset: Value, valid: Value, width: int) -> None:
    """memory[offset[lane] + k] = value[k][lane], where that is valid."""
    rows, size = _Rows(b, memory, offset, valid, width, store=True), b.lanes * width
    if width > NARROW:
        rows.wide(value)
        return
    uneven, copy, packed = rows.packed()
    joined = b.join([b.load(b.at(value, k)) for k in range(width)])
    order = [k * b.lanes + lane for lane in range(b.lanes) for k in range(width)]
    b.write(b.shuffle(joined, joined, order), packed, 0)
    # Fetch the next tile's rows. Wiener paths write more streams than the CPU can follow, and gain a tenth.
    for k in range(0, size, 16):
        b.prefetch(b.at(packed, size + k))
    with b.if_then(uneven):
        rows.lane_by_lane(copy, width, 1)
