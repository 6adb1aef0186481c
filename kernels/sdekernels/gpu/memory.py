"""Each lane's own loads and stores: rows, planes, and lookups in a table.

Triton deals a flat tensor out to the threads in turn: singly if it is scattered in memory, and in fours if it is
contiguous. So a wide value moves as one flat tensor, in an order that deals each thread its own numbers. None of them
then passes through shared memory, and Triton, whose time grows with a kernel's size for each access, sees only one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.graph import Node
from ..ir.program import Statement, planes_for
from .blocks import Block
from .layout import FEW, padded
from .values import Value, Values


class _Place(NamedTuple):
    pointers: str
    mask: str | None = None


class _Deal(NamedTuple):
    """The lengths of the axes into which a (lanes, columns) block splits, and their order in a flat tensor.

    Triton deals all loads of one `shape` alike, so that of scattered numbers differs by an axis of length one.
    """

    axes: dict[str, int]
    order: str
    shape: tuple[int, ...]


class Memory:
    """A value of a few components has a place for each. Any other has one place, and moves as a block."""

    def __init__(self, values: Values, lane: str) -> None:
        self.values, self.source, self.blocks, self.layout = values, values.source, values.blocks, values.layout
        self.lane, self.lanes = lane, values.layout.lanes

    def _deal(self, op: str, value: Node) -> _Deal | None:
        columns = padded(value.width)
        if value.width <= FEW:
            return None
        if value not in self.layout.blocks:  # column 4 j + e of lane l lies in thread l
            axes = {"l": self.lanes, "j": columns // 4, "e": 4}
            in_fours, singly = "jle", "jel"
        elif self.layout.products:  # column 8 j + 2 q + e of lane 16 w + 8 h + g lies in thread 4 g + q of warp w
            axes = {"w": self.lanes // 16, "h": 2, "g": 8, "j": columns // 8, "q": 4, "e": 2}
            in_fours, singly = "jwgqhe", "jhewgq"
        else:
            return None
        size = self.lanes * columns
        return _Deal(axes, in_fours, (size,)) if op == "plane" else _Deal(axes, singly, (1, size))

    def _flattened(self, block: Block, deal: _Deal | None) -> str:
        if deal is None:
            return self.blocks.full(block)
        split = f"tl.reshape({self.blocks.full(block)}, {tuple(deal.axes.values())})"
        permutation = tuple(list(deal.axes).index(axis) for axis in deal.order)
        return self.source.let(f"tl.reshape(tl.permute({split}, {permutation}), {deal.shape})")

    def _unflattened(self, name: str, columns: int, deal: _Deal | None) -> Block:
        if deal is None:
            return Block(name, columns)
        split = f"tl.reshape({name}, {tuple(deal.axes[axis] for axis in deal.order)})"
        permutation = tuple(deal.order.index(axis) for axis in deal.axes)
        shape = self.lanes, columns
        return Block(self.source.let(f"tl.reshape(tl.permute({split}, {permutation}), {shape})"), columns)

    def _is_whole(self, value: Node) -> bool:
        return value.width > FEW or value in self.layout.blocks

    def _scattered(self, address: str, offsets: str, conditions: list[str], value: Node) -> list[_Place]:
        """The one place of a block, from its offsets and the conditions under which an entry exists."""
        columns, deal = padded(value.width), self._deal("rows", value)
        if value.width < columns:
            conditions = [*conditions, f"({self.blocks.numbers(columns)} < {value.width})"]
        mask = self._flattened(Block(" & ".join(conditions), columns), deal) if conditions else None
        return [_Place(f"{address} + {self._flattened(Block(offsets, columns), deal)}", mask)]

    def _rows(self, buffer: str, args: Sequence[Node], value: Node) -> list[_Place]:
        base, offset, valid = args
        address = self.values.address(buffer, base)
        offsets, valids = self.values.scalar(offset), self.values.scalar(valid)

        def exists(lanes: str, k: int | str) -> str:
            return lanes if valid.dtype == "bool" else f"({lanes} > {k})"

        if self._is_whole(value):
            k = self.blocks.numbers(padded(value.width))
            conditions = [exists(self.blocks.column(valids), k)]
            return self._scattered(address, f"{self.blocks.column(offsets)} + {k}", conditions, value)
        row = self.source.let(f"{address} + {self.blocks.vector(offsets)}")
        return [_Place(f"{row} + {k}", exists(self.blocks.vector(valids), k)) for k in range(value.width)]

    def _planes(self, buffer: str, start: Node, value: Node) -> list[_Place]:
        address, columns = self.values.address(buffer, start), padded(value.width)
        if self._deal("plane", value):
            flat, planes = self.source.let(f"tl.arange(0, {columns * self.lanes})"), planes_for(value.width)
            return [_Place(f"{address} + {flat}", f"{flat} < {planes * self.lanes}" if planes < columns else None)]
        if self._is_whole(value):
            offsets = f"{self.blocks.numbers(columns)} * {self.lanes} + {self.blocks.column(self.lane)}"
            return self._scattered(address, offsets, [], value)
        first = self.source.let(f"{address} + {self.lane}")
        return [_Place(f"{first} + {k * self.lanes}") for k in range(value.width)]

    def _looked_up(self, address: str, index: Node, value: Node) -> list[_Place]:
        if self._is_whole(value):
            return self._scattered(address, self.values.block(index).name, [], value)
        return [_Place(f"{address} + {self.blocks.vector(k)}") for k in self.values.components(index)]

    def load(self, node: Node) -> Value:
        """A "rows", "plane" or "fetch" node."""
        if node.op == "rows":
            places = self._rows(node.attr, node.args, node)
        elif node.op == "plane":
            places = self._planes(node.attr, node.args[0], node)
        else:
            table, index = node.args
            places = self._looked_up(self.values.address(table.attr, table.args[0]), index, node)
        names = [self.source.variable(f"tl.load({at}, {mask}, 0)" if mask else f"tl.load({at})") for at, mask in places]
        if not self._is_whole(node):
            return names
        block = self._unflattened(names[0], padded(node.width), self._deal(node.op, node))
        return block if node in self.layout.blocks else self.blocks.components(block)[: node.width]

    def _written(self, op: str, value: Node) -> list[str]:
        if self._is_whole(value):
            return [self._flattened(self.values.block(value), self._deal(op, value))]
        return [self.blocks.vector(component) for component in self.values.components(value)]

    def store(self, statement: Statement) -> None:
        """A "rows" or "plane" statement."""
        value, *where = statement.args
        if statement.op == "rows":
            places = self._rows(statement.buffer, where, value)
        else:
            places = self._planes(statement.buffer, where[0], value)
        for (pointers, mask), name in zip(places, self._written(statement.op, value), strict=True):
            self.source.lines.append(f"tl.store({pointers}, {name}, {mask})")

    def add(self, pointers: str, terms: str, mask: str | None) -> None:
        """Add to memory that only this worker uses. An atomic needs neither a load nor a barrier."""
        self.source.lines.append(f"tl.atomic_add({pointers}, {terms}, {mask}, sem='relaxed', scope='cta')")

    def scatter(self, statement: Statement) -> None:
        value, index, start = statement.args
        places = self._looked_up(self.values.address(statement.buffer, start), index, value)
        for (pointers, mask), terms in zip(places, self._written("scatter", value), strict=True):
            self.add(pointers, terms, mask)
