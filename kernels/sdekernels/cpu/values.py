"""Prints the evaluation of graph nodes.

A value of width one is a vector across the lanes, or a scalar if all lanes agree. A wide value is an array of such
vectors, or a `View` of one. Connected pointwise operations share one loop over their components, with any sum of them.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.graph import BITS, NARROW, Node, components, ordered
from . import matrices, memory
from .pointwise import cast, pointwise
from .vectors import Builder, Value, scalar_type

_UNROLLED = 400
"""A loop over a narrow value is unrolled while it has at most this many operations in all."""

_CHEAP = 4
"""Operations that take less time than the latency of an addition."""


class View(NamedTuple):
    """A gather that is not copied: component k is component `indices[k]` of `source`."""

    source: Node
    indices: np.ndarray


class Position(NamedTuple):
    """A component, seen as a place in a row-major matrix with so many `columns`."""

    row: Value
    column: Value
    columns: int


class Values:
    """The nodes evaluated so far. `roots` are all that statements use; those in `copied` never become views."""

    def __init__(
        self, b: Builder, buffers: dict[str, Value], scratch: Value, roots: Sequence[Node], copied: Collection[Node]
    ) -> None:
        self.b, self.buffers, self._scratch, self._copied = b, buffers, scratch, copied
        self.known: dict[Node, Value] = {}
        self.scratch_bytes = 0
        self._users: dict[Node, list[Node | None]] = defaultdict(list, {root: [None] for root in roots})
        for node in ordered(roots):
            for arg in node.args:
                self._users[arg].append(node)

    def array(self, node: Node) -> Value:
        """Fresh memory for a node's components."""
        kind = self.b.vector_type(node.dtype)
        if node.width <= NARROW:
            return self.b.local(kind, node.width)
        start = self.scratch_bytes
        size = node.width * self.b.lanes * max(BITS[node.dtype], 32) // 8
        self.scratch_bytes += -(-size // 64) * 64
        return self.b.bitcast(self.b.at(self._scratch, start), kind.as_pointer())

    def component(self, node: Node, k: Value | int | Position) -> Value:
        """Component k of an evaluated node."""
        b, value = self.b, self.known[node]
        if node.width == 1:
            return value
        if isinstance(value, View):
            return self.component(value.source, self._entry(value.indices, k))
        index = self._flat(k)
        if node.op == "iota":
            return cast(b, index, "i64", node.dtype)
        return b.load(b.at(value, index), align=4 if node.op == "plane" else None)

    def _flat(self, k: Value | int | Position) -> Value:
        return self.b.affine(k.row, k.columns, k.column) if isinstance(k, Position) else self.b.integer(k)

    def _entry(self, numbers: np.ndarray, k: Value | int | Position) -> Value:
        """`numbers[k]`. Broadcasts and transposes are a term for the row plus one for the column."""
        if isinstance(k, Position):
            grid = numbers.reshape(-1, k.columns)
            down, across = grid[:, 0], grid[0] - grid[0, 0]
            if (grid == down[:, None] + across).all():
                return self.b.add(self.b.entry(down, k.row), self.b.entry(across, k.column))
        return self.b.entry(numbers, self._flat(k))

    def each(self, node: Node, body: Callable[[Value, Value], object]) -> None:
        """Run `body(k, vector)` on each component of an evaluated node."""
        b = self.b
        b.repeat(node.width, lambda k: body(k, b.splat(self.component(node, k))), unroll=node.width <= NARROW)

    def copy(self, node: Node, array: Value) -> Value:
        self.each(node, lambda k, vector: self.b.store(vector, self.b.at(array, k)))
        return array

    def in_memory(self, node: Node) -> Value:
        """An evaluated node as an array of vectors."""
        value = self.known[node]
        if isinstance(value, View):
            if value.source.width > 1 and value.source.varying and (np.diff(value.indices) == 1).all():
                return self.b.at(self.in_memory(value.source), int(value.indices[0]))
        elif node.width > 1 and node.varying:
            return value
        return self.copy(node, self.array(node))

    def evaluate(self, roots: Sequence[Node]) -> None:
        """Wide pointwise nodes wait until something else needs them, so that many share a loop."""
        for node in ordered(roots, self.known):
            if node.op in ("sum", "sums", "peak"):
                self.known[node] = self._reduce(node)
            elif node.width == 1 or not node.pointwise:
                self._sweep(node.args)
                self.known[node] = self._single(node)
        self._sweep(roots)

    def _compute(self, group: Sequence[Node], kept: dict[Node, Value], k: Value | Position) -> dict[Node, Value]:
        """Component k of some pointwise nodes. Those in `kept` go to their arrays too."""
        local: dict[Node, Value] = {}
        for node in group:
            for arg in node.args:
                if arg not in local:
                    local[arg] = self.component(arg, k)
            local[node] = pointwise(self.b, node, [local[arg] for arg in node.args])
        for node, array in kept.items():
            self.b.store(self.b.splat(local[node]), self.b.at(array, self._flat(k)))
        return local

    def _needed_outside(self, group: Sequence[Node], *others: Node) -> list[Node]:
        inside = {*group, *others}
        return [x for x in group if not inside.issuperset(self._users[x])]

    def _sweep(self, roots: Sequence[Node]) -> None:
        """Evaluate wide pointwise nodes, one loop for each width."""
        for width in dict.fromkeys(root.width for root in roots if root not in self.known):
            self._sweep_alike([root for root in roots if root.width == width], width)

    def _sweep_alike(self, roots: Sequence[Node], width: int) -> None:
        group = ordered(roots, self.known)
        outside = {*roots, *self._needed_outside(group)}
        kept = {x: self.array(x) for x in group if x in outside}
        unroll = width <= NARROW and width * len(group) <= _UNROLLED
        self.b.repeat(width, lambda k: self._compute(group, kept, k), unroll)
        self.known |= kept

    def _reduce(self, node: Node) -> Value:
        """result[row] = the sum, or the largest, of x[row, :]. Terms that nothing else needs are never stored."""
        b, (x,) = self.b, node.args
        group, columns = ordered([x], self.known), x.width // node.width
        kept = {other: self.array(other) for other in self._needed_outside(group, node)}
        results = self.array(node)
        # Cheap terms would wait for the sum before them, so they go to several sums in turn.
        chains = 4 if columns > NARROW and len(group) <= _CHEAP else 1
        running = [b.local(b.vector_type(node.dtype)) for _ in range(chains)]

        def combine(old: Value, term: Value) -> Value:
            if node.op == "peak":
                return b.select(b.fcmp_ordered(">", term, old), term, old)
            return b.fadd(old, term, flags=["contract"])

        def take(row: Value, column: Value, cell: Value) -> None:
            k = Position(row, column, columns)
            term = self._compute(group, kept, k)[x] if group else self.component(x, k)
            b.store(combine(b.load(cell), b.splat(term)), cell)

        def one_row(row: Value) -> None:
            def take_some(start: Value, count: int) -> None:
                for n in range(count):
                    take(row, b.affine(start, 1, n), running[n])

            for cell in running:
                b.store(b.splat(scalar_type(node.dtype)(-np.inf if node.op == "peak" else -0.0)), cell)
            if columns <= NARROW and columns * len(group) <= _UNROLLED:
                b.repeat(columns, lambda column: take(row, column, running[0]), unroll=True)
            else:
                b.blocks(columns, chains, take_some)
            b.store(functools.reduce(combine, map(b.load, running)), b.at(results, row))

        b.repeat(node.width, one_row, unroll=node.width == 1)
        self.known |= kept
        return b.load(results) if node.width == 1 else results

    def _single(self, node: Node) -> Value:
        """A node that shares no loop with others."""
        b, args = self.b, [self.known[arg] for arg in node.args]
        if node.pointwise:
            return pointwise(b, node, args)
        if node.op == "iota":
            return None
        if node.op == "any":
            return b.any(args[0])
        if node.op in ("load", "plane"):
            start = b.at(self.buffers[node.attr], args[0])
            if node.op == "plane":
                start = b.bitcast(start, b.vector_type(node.dtype).as_pointer())
            return b.load(start, align=4) if node.width == 1 else start
        if node.op == "gather" and len(args) == 1 and node.width > NARROW and node not in self._copied:
            return View(node.args[0], np.array(node.attr))
        array = self.array(node)
        if node.op == "gather":
            self._gather(node, array)
        elif node.op == "rows":
            base, offset, valid = args
            memory.load_rows(b, array, b.at(self.buffers[node.attr], base), offset, valid, node.width)
        elif node.op == "fetch":
            table, index = node.args
            self.each(index, lambda k, places: b.store(memory.fetch(b, args[0], table.width, places), b.at(array, k)))
        else:
            x, weights = node.args
            assert weights.op == "load", node.op
            transposed, count = (node.attr, 1) if node.op == "dense" else node.attr
            shape = node.width // count, x.width // count
            matrices.dense(b, array, self.in_memory(x), args[1], shape, transposed, count)
        return b.load(array) if node.width == 1 else array

    def _gather(self, node: Node, array: Value) -> None:
        moves = defaultdict(list)
        for target, (source, k) in enumerate(components(node)):
            moves[source].append((target, k))
        for source, pairs in moves.items():
            self._move(source, array, *np.array(pairs).T)

    def _move(self, source: Node, array: Value, targets: np.ndarray, origins: np.ndarray) -> None:
        b = self.b

        def move(n: Value) -> None:
            b.store(b.splat(self.component(source, b.entry(origins, n))), b.at(array, b.entry(targets, n)))

        b.repeat(len(targets), move, unroll=len(targets) <= NARROW)
