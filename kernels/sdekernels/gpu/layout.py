"""How a program lies on a GPU: the size of a tile, and how each value is held.

A value is held in one of two ways.

- As *components*: one vector across the lanes for each component. A thread then has a whole member in its registers, so
  that moving components costs nothing and no thread waits for another.
- As a *block*: one (lanes, columns) tensor, padded to a power of two, which several threads share. Tensor cores need
  this, and so does a value that is too wide for one thread. The padding holds anything at all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..ir.graph import Node, ordered
from ..ir.program import Statement, walk

WARP = 32

FEW = 4
"""A member's values up to this wide are components even beside a large product, which would pad them to 16."""

SMALL_LAYER = 512
"""The most weights in a layer that each thread multiplies by itself."""

SMALL_OUTER = 96
"""The most weights in a layer whose gradients each thread sums by itself."""

_LARGEST_SHARE = 64
"""The most numbers of one block in a thread, which has 255 registers."""

_MOST_WARPS = 8
_MOST_WEIGHTS, _MOST_PRODUCTS = 1 << 16, 96

MANY_MEMBERS = 1 << 16
"""From here on, even the larger tiles give every scheduler of a large card a warp or two."""


class Tile(NamedTuple):
    """The lanes of a tile of members whose widest value is at most `width`, in a small and in a large ensemble."""

    width: int
    few_members: int
    many_members: int


TILES = {
    "f32": [Tile(FEW, 32, 64), Tile(16, 32, 128), Tile(32, 64, 128), Tile(128, 64, 64), Tile(256, 32, 32)],
    "f64": [Tile(16, 32, 128), Tile(64, 32, 32)],
}
"""Tensor cores read weights straight from shared memory only for 64 lanes or more. Wider members get 16 lanes."""

FIELD_LANES = 256


def lanes(dtype: str, members: int | None = None, width: int = 0, layers: bool = False) -> int:
    """Lanes in a tile of a field, or of members whose widest value is `width`. Only a CPU asks about `layers`."""
    if members is None:
        return FIELD_LANES
    for tile in TILES[dtype]:
        if width <= tile.width:
            return tile.many_members if members >= MANY_MEMBERS else tile.few_members
    return 16


def padded(width: int) -> int:
    """The columns of a block."""
    return 1 << (width - 1).bit_length()


def in_memory(node: Node) -> bool:
    """Whether a node is the same in all lanes, and is read where it is used, in the form that is needed there."""
    if node.op == "gather":
        return all(source.op in ("load", "const") for source in node.args)
    return node.op in ("load", "iota", "const")


def interleaves(node: Node) -> bool:
    """Whether a node takes a component from each of four sources in turn, as normals do from Philox's four words."""
    if node.op != "gather" or len(node.args) != 4:
        return False
    count = -(-node.width // 4)
    in_turn = tuple(k % 4 * count + k // 4 for k in range(node.width))
    return node.attr == in_turn and all(source.width == count for source in node.args)


def nodes_of(statements: Sequence[Statement]) -> list[Node]:
    return ordered(node for statement in walk(statements) for node in statement.args + statement.variables)


def _widest_in_registers(nodes: Sequence[Node]) -> int:
    """Components are printed one by one, so a long program keeps fewer of them, or it would take minutes to compile."""
    operations = sum(x.args[1].width if x.op == "dense" else x.width for x in nodes if x.pointwise or x.op == "dense")
    if operations <= 4_000:
        return 64
    return 32 if operations <= 10_000 else FEW


def _ties(statements: Sequence[Statement], nodes: Sequence[Node]) -> Iterator[tuple[Node, Hashable]]:
    """Pairs that are held alike, because it would cost a trip through shared memory to pass from one to the other."""
    for node in nodes:
        if node.op == "plane":
            yield node, (node.attr, node.width)
        elif node.pointwise or node.op == "fetch" or interleaves(node):
            yield from ((node, arg) for arg in node.args if arg.width > 1 and not in_memory(arg))
        elif node.op in ("gather", "dense") and node.width > FEW and not in_memory(node):
            yield from ((node, arg) for arg in node.args if arg.width > FEW and not in_memory(arg))
    for statement in walk(statements):
        if statement.op == "plane":  # how planes lie in memory depends on how their value is held
            yield statement.args[0], (statement.buffer, statement.args[0].width)
        elif statement.op in ("loop", "while"):
            for values in statement.args[1:], statement.body[-1].args:
                pairs = zip(statement.variables[1:], values, strict=True)
                yield from ((variable, value) for variable, value in pairs if not in_memory(value))


def _blocks(statements: Sequence[Statement], nodes: Sequence[Node]) -> set[Hashable]:
    """What is too wide for a thread, what a large product reads or writes, and all that is tied to those."""
    widest = _widest_in_registers(nodes)
    pending: list[Hashable] = [x for x in nodes if x.width > widest and not in_memory(x)]
    for node in nodes:
        if node.op == "dense" and node.args[1].width > SMALL_LAYER:
            pending += [x for x in (node, node.args[0]) if x.width > FEW]
    for statement in walk(statements):
        if statement.op == "outer" and statement.args[0].width * statement.args[1].width > SMALL_OUTER:
            pending += [x for x in statement.args if x.width > FEW]
    tied: dict[Hashable, list[Hashable]] = defaultdict(list)
    for one, other in _ties(statements, nodes):
        tied[one].append(other)
        tied[other].append(one)
    blocks = set()
    while pending:
        reached = pending.pop()
        if reached not in blocks:
            blocks.add(reached)
            pending += tied[reached]
    return blocks


class Layout:
    """Which of a program's values are `blocks`, and how many `warps` share a tile.

    In a field, a lane's few numbers lie side by side in memory, and are always a block so that they move as one vector.
    """

    def __init__(self, statements: Sequence[Statement], lanes: int, field: bool) -> None:
        nodes = nodes_of(statements)
        self.lanes, self.field = lanes, field
        held = {x for x in nodes if x.width > 1} if field else _blocks(statements, nodes)
        self.blocks = {x for x in nodes if x in held}
        self.products = [x for x in nodes if x.op == "dense" and self.multiplies_blocks(x)]
        self._widest = max(x.width for x in nodes if not in_memory(x))
        self._numbers = lanes * max((padded(x.width) for x in self.blocks if not in_memory(x)), default=0)
        self.warps = self._warps()
        self.share = self._numbers // (WARP * self.warps)  # a thread's numbers of the widest block

    def multiplies_blocks(self, dense: Node) -> bool:
        return dense in self.blocks or dense.args[0] in self.blocks

    def _warps(self) -> int:
        if self.field:
            return 4
        if self._widest <= FEW:  # two members a thread share the loop's own work
            return max(self.lanes // (2 * WARP), 1)
        if self.products:  # a warp multiplies 16 lanes at a time
            least, share = self.lanes // 16, _LARGEST_SHARE
        else:
            least, share = self.lanes // WARP, _LARGEST_SHARE // 4
        return max(least, min(self._numbers // (share * WARP), _MOST_WARPS), 1)

    def is_too_large(self) -> bool:
        """Whether the kernel would spill too much to be worth its long compile."""
        weights = sum(x.width for x in {dense.args[1] for dense in self.products})
        return weights > _MOST_WEIGHTS or len(self.products) > _MOST_PRODUCTS or self.share > _LARGEST_SHARE
