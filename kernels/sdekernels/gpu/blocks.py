"""Builds blocks, takes them apart and moves their columns, in the ways that keep numbers in their threads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..ir.graph import BITS
from .source import TYPES, Source

_GROUP = 8
"""Columns that four threads share in a tensor core's result. Whole groups move without leaving their threads."""


class Block(NamedTuple):
    """A tensor of shape (lanes, columns), or (1, columns) if all lanes agree."""

    name: str
    columns: int


class Blocks:
    """`tables` collects the lists of columns that the kernel reads from its first argument."""

    def __init__(self, source: Source, lanes: int) -> None:
        self.source, self.lanes = source, lanes
        self.tables: list[int] = []
        self._starts: dict[tuple[int, ...], int] = {}

    def numbers(self, columns: int) -> str:
        """Each column's number."""
        return self.source.let(f"tl.arange(0, {columns})[None, :]")

    def vector(self, component: str) -> str:
        """A component with an entry for each lane. One on which the lanes agree may be a scalar."""
        return self.source.let(f"tl.broadcast_to({component}, ({self.lanes},))")

    def column(self, component: str) -> str:
        return self.source.let(f"{self.vector(component)}[:, None]")

    def full(self, block: Block) -> str:
        return self.source.let(f"tl.broadcast_to({block.name}, ({self.lanes}, {block.columns}))")

    def filled(self, block: Block, width: int, fill: str) -> Block:
        """With `fill` in the columns from `width` on."""
        if width == block.columns:
            return block
        return Block(
            self.source.let(f"tl.where({self.numbers(block.columns)} < {width}, {block.name}, {fill})"), block.columns
        )

    def listed(self, entries: Mapping[int, int], columns: int) -> str:
        """A row that holds `entries[k]` in column k, and anything where there is none."""
        shifts = {entry - k for k, entry in entries.items()}
        if len(shifts) == 1:
            return self.source.let(f"{self.numbers(columns)} + {shifts.pop()}")
        return self._table(entries, columns)

    def _table(self, entries: Mapping[int, int], columns: int) -> str:
        """A row that holds `entries[k]` in column k, and 0 where there is none."""
        row = tuple(entries.get(k, 0) for k in range(columns))
        if row not in self._starts:
            self._starts[row] = len(self.tables)
            self.tables += row
        return self.source.let(f"tl.load(tables + {self._starts[row]} + {self.numbers(columns)})")

    def among(self, chosen: Collection[int], columns: int) -> str:
        """Whether each column is one of `chosen`."""
        first, last = min(chosen), max(chosen)
        if last - first + 1 == len(chosen):
            return self.source.let(f"({self.numbers(columns)} >= {first}) & ({self.numbers(columns)} <= {last})")
        return self.source.let(f"{self._table(dict.fromkeys(chosen, 1), columns)} != 0")

    def _joined(self, parts: Sequence[str]) -> str:
        if len(parts) == 1:
            return parts[0]
        return self.source.let(f"tl.join({self._joined(parts[::2])}, {self._joined(parts[1::2])})")

    def interleaved(self, parts: Sequence[str], columns: int) -> Block:
        """Columns taken in turn from a power of two of parts of one shape.

        Were they chosen with `tl.where`, Triton 3.6 would compute every part again in each thread of a row.
        """
        return Block(self.source.let(f"tl.reshape({self._joined(parts)}, ({self.lanes}, {columns}))"), columns)

    def of_components(self, components: Sequence[str], columns: int) -> Block:
        vectors = [self.vector(component) for component in components]
        return self.interleaved(vectors + vectors[-1:] * (columns - len(vectors)), columns)

    def components(self, block: Block) -> list[str]:
        """All columns of a block whose rows each lie in one thread."""
        if block.columns == 2:
            return list(self.source.split(block.name))
        half = block.columns // 2
        halves = self.source.split(f"tl.reshape({block.name}, ({self.lanes}, {half}, 2))")
        even, odd = (self.components(Block(name, half)) for name in halves)
        return [name for pair in zip(even, odd, strict=True) for name in pair]

    def component(self, block: Block, k: int, dtype: str) -> str:
        """Column k. Summing bits, not numbers, keeps the sign of zero."""
        bitcast = dtype != "bool"
        bits = self.source.let(f"{self.full(block)}.to(tl.int{max(BITS[dtype], 32)}, bitcast={bitcast})")
        total = f"tl.sum(tl.where({self.numbers(block.columns)} == {k}, {bits}, 0), 1)"
        return self.source.let(f"{total}.to({TYPES[dtype]}, bitcast={bitcast})")

    def resized(self, block: Block, columns: int, start: int = 0) -> Block:
        """The columns from `start` on, which is a multiple of `columns`. A narrower block is repeated."""
        while block.columns > columns:
            half = block.columns // 2
            halves = self.source.split(
                f"tl.permute(tl.reshape({self.full(block)}, ({self.lanes}, 2, {half})), (0, 2, 1))"
            )
            block = Block(halves[start // half], half)
            start %= half
        while block.columns < columns:
            twice = f"tl.permute(tl.join({self.full(block)}, {self.full(block)}), (0, 2, 1))"
            block = Block(
                self.source.let(f"tl.reshape({twice}, ({self.lanes}, {2 * block.columns}))"), 2 * block.columns
            )
        return block

    def moved(self, block: Block, moves: Mapping[int, int], columns: int, dtype: str) -> Block:
        """A block whose column k is column `moves[k]` of `block`."""
        size = min(_GROUP, block.columns, columns)
        while size <= min(block.columns, columns):
            start = min(moves.values()) // size * size
            if all(origin == start + target % size for target, origin in moves.items()):
                return self.resized(self.resized(block, size, start), columns)
            size *= 2
        origins = self.full(Block(self._table(moves, columns), columns))
        if dtype == "bool":
            return Block(self.source.let(f"tl.gather({self.full(block)}.to(tl.int32), {origins}, 1) != 0"), columns)
        return Block(self.source.let(f"tl.gather({self.full(block)}, {origins}, 1)"), columns)
