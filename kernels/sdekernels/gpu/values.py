"""The names of evaluated nodes, as components or as blocks, and the reading of what all lanes share."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence

from ..ir.graph import BITS, Node, components
from .blocks import Block, Blocks
from .layout import FEW, SMALL_LAYER, Layout, in_memory, padded
from .source import TYPES, Source

Value = list[str] | Block

_HELD = 96
"""The most registers of a thread that hold shared numbers through a loop. It reads the others on every pass."""

_LEAST_IN_FOURS, _MOST_AT_ONCE = 8, 64


class Values:
    """Gives any evaluated node in either form. Those that are `in_memory` are read only now."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.source, self.layout = source, layout
        self.blocks = Blocks(source, layout.lanes)
        self._readings = itertools.count(1)

    def __getitem__(self, node: Node) -> Value:
        return self.source.known[node]

    def __setitem__(self, node: Node, value: Value) -> None:
        self.source.known[node] = value

    def scalar(self, node: Node) -> str:
        """A node of width one."""
        return self.component(node, 0)

    def components(self, node: Node) -> list[str]:
        return [self.component(node, k) for k in range(node.width)]

    def component(self, node: Node, k: int) -> str:
        if node.op == "const":
            return self.source.constant(node.attr, node.dtype)
        if node.op == "iota":
            return self.source.constant(k, node.dtype)
        if node.op == "load":
            return self._shared_number(node, k)
        if in_memory(node):
            return self.component(*components(node)[k])
        value = self[node]
        return self.blocks.component(value, k, node.dtype) if isinstance(value, Block) else value[k]

    def block(self, node: Node) -> Block:
        columns = padded(node.width)
        if node.op == "iota":
            return Block(self.source.let(f"{self.blocks.numbers(columns)}.to({TYPES[node.dtype]})"), columns)
        if node.op == "load":
            return self._shared_row(node, {k: k for k in range(node.width)}, columns)
        if in_memory(node):
            return self.gathered(components(node))
        value = self[node]
        if isinstance(value, Block):
            return value
        if node.width <= FEW and not self.layout.field:
            return self._overlaid([(self.blocks.column(name), [k]) for k, name in enumerate(value)], columns)
        return self.blocks.of_components(value, columns)

    def operand(self, node: Node) -> str:
        """Something that broadcasts against a block."""
        if node.width > 1:
            return self.block(node).name
        return self.blocks.column(self.scalar(node)) if node.varying else self.scalar(node)

    def interleaved(self, node: Node) -> Block:
        """A gather that `interleaves`."""
        if node.width == 4:
            return self.blocks.of_components([self.scalar(source) for source in node.args], 4)
        return self.blocks.interleaved([self.blocks.full(self.block(x)) for x in node.args], padded(node.width))

    def gathered(self, origins: Sequence[tuple[Node, int]]) -> Block:
        """A block of these components of these nodes."""
        columns = padded(len(origins))
        moves: dict[Node, dict[int, int]] = defaultdict(dict)
        targets: dict[str, list[int]] = defaultdict(list)
        for target, (source, k) in enumerate(origins):
            if source.width > 1 and (source.op == "load" or source in self.layout.blocks):
                moves[source][target] = k
            else:
                targets[self.component(source, k)].append(target)
        if not moves and len(targets) > (1 if self.layout.field else FEW):
            return self.blocks.of_components([self.component(*origin) for origin in origins], columns)
        parts = [(self._moved(source, entries, columns).name, list(entries)) for source, entries in moves.items()]
        parts += [(self.blocks.column(name), chosen) for name, chosen in targets.items()]
        return self._overlaid(parts, columns)

    def _moved(self, source: Node, moves: dict[int, int], columns: int) -> Block:
        if source.op == "load":
            return self._shared_row(source, moves, columns)
        return self.blocks.moved(self.block(source), moves, columns, source.dtype)

    def _overlaid(self, parts: list[tuple[str, list[int]]], columns: int) -> Block:
        """A block that takes the listed columns from each part."""
        name = self.blocks.full(Block(parts[0][0], columns))
        for part, chosen in parts[1:]:
            name = self.source.let(f"tl.where({self.blocks.among(chosen, columns)}, {part}, {name})")
        return Block(name, columns)

    def address(self, buffer: str, start: Node) -> str:
        return self.source.let(f"{buffer}_ + {self.scalar(start)}")

    def unshared(self, address: str) -> str:
        """The same address, in a form that no compiler can match with another, or with itself on the next pass.

        Were two readings of a layer merged into one, all its weights would stay in registers in between, and spill.
        """
        reading = f"({self.source.known['pass']} + {next(self._readings)})"
        return self.source.let(f"{address} + _zero * {reading} * 16")

    def is_fixed(self, load: Node) -> bool:
        """Whether a load reads the same numbers throughout the kernel."""
        return load.args[0].op == "const"

    def _is_held(self, load: Node) -> bool:
        """Whether a load's numbers are read ahead of the innermost loop."""
        return self.is_fixed(load) and self.source.claim("registers", load, load.width * BITS[load.dtype] // 32, _HELD)

    def _shared_number(self, load: Node, k: int) -> str:
        held = self._is_held(load)
        if not held and self._comes_in_fours(load):
            return self._in_fours(load, f"{load.attr}_")[k]
        with self.source.before_loop() if held else contextlib.nullcontext():
            return self.source.let(f"tl.load({self.address(load.attr, load.args[0])} + {k})")

    def _shared_row(self, load: Node, entries: dict[int, int], columns: int) -> Block:
        """A block whose column k is number `entries[k]` of a load."""
        with self.source.before_loop() if self.is_fixed(load) else contextlib.nullcontext():
            pointers = f"{self.address(load.attr, load.args[0])} + {self.blocks.listed(entries, columns)}"
            return Block(self.source.let(f"tl.load({pointers}, {self.blocks.among(entries, columns)}, 0)"), columns)

    def _comes_in_fours(self, load: Node) -> bool:
        return self.is_fixed(load) and load.dtype == "f32" and _LEAST_IN_FOURS <= load.width <= SMALL_LAYER

    def _in_fours(self, load: Node, buffer: str) -> list[str]:
        """All of a load's numbers. Each thread reads the aligned ones four at a time, dealt as `memory` describes."""
        if (load, buffer) in self.source.known:
            return self.source.known[load, buffer]
        lanes, place = self.layout.lanes, load.args[0].attr
        stop = place + load.width
        names: list[str] = []
        while place < stop:
            count = min(1 << (stop - place).bit_length() - 1, _MOST_AT_ONCE)
            if place % 4 or count < 4:
                count = 1
                names.append(self.source.let(f"tl.load({buffer} + {place})"))
            else:
                flat = self.source.let(f"tl.arange(0, {lanes * count})")
                offsets = self.source.let(f"{flat} // {4 * lanes} * 4 + {flat} % 4")
                fours = f"tl.reshape(tl.load({buffer} + {place} + {offsets}), ({count // 4}, {lanes}, 4))"
                block = self.source.let(f"tl.reshape(tl.permute({fours}, (1, 0, 2)), ({lanes}, {count}))")
                names += self.blocks.components(Block(block, count))
            place += count
        self.source.known[load, buffer] = names
        return names

    def weights(self, load: Node) -> list[str]:
        """A small layer's weights as components."""
        if self._comes_in_fours(load) and not self._is_held(load):
            return self._in_fours(load, self.unshared(f"{load.attr}_"))
        return self.components(load)
