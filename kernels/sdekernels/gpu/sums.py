"""Sums over the lanes, which are the gradients of what all members share. They stay in registers through a loop."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..ir.graph import BITS, Node, ordered
from ..ir.program import Statement
from .layout import FEW, SMALL_OUTER, WARP, padded
from .memory import Memory
from .products import Products, side
from .source import TYPES

SUMS = ("total", "outer", "scatter")

_PATCH = 64
"""The side of the largest part of an outer product that is computed at once."""

_REGISTERS, _LIVE_BLOCKS = 224, 3
"""Sums may take what a few of the widest blocks leave of these registers. Further sums go to memory on every pass."""

_Write = Callable[[str, list[str]], None]
"""Adds terms to the memory at an address."""


@dataclass
class _Loop:
    variables: set[Node]
    registers: int = 0
    running: dict[tuple, list[str]] = field(default_factory=dict)
    endings: list[tuple[Statement, _Write, list[str]]] = field(default_factory=list)


def layer_by_layer(body: Sequence[Statement]) -> list[Statement]:
    """Put each run of sums in the order in which a backward pass reaches them, and ahead of the "let" before it.

    A layer's cotangent is then used up before the next one is computed. In the other order all are live at once.
    """

    def depth(statement: Statement) -> int:
        return sum(node.op == "dense" for node in ordered(statement.args))

    result: list[Statement] = []
    run: list[Statement] = []
    for statement in body:
        if statement.op in SUMS:
            run.append(statement)
            continue
        place = len(result) - 1 if result and result[-1].op == "let" else len(result)
        result[place:place] = sorted(run, key=depth)
        result.append(statement)
        run = []
    return result + run


class Sums:
    """Prints the statements "total" and "outer". `evaluate` makes a node known in the present scope."""

    def __init__(self, memory: Memory, products: Products, evaluate: Callable[[Node], None]) -> None:
        self.memory, self.products, self.evaluate = memory, products, evaluate
        self.values, self.source, self.blocks, self.layout = memory.values, memory.source, memory.blocks, memory.layout
        self._room = _REGISTERS - _LIVE_BLOCKS * max(self.layout.share, 32)
        self._loops: list[_Loop] = []

    @contextlib.contextmanager
    def loop(self, variables: Sequence[Node]) -> Iterator[None]:
        """Goes around a loop's scope, and writes that loop's sums after it."""
        self._loops.append(_Loop(set(variables), self._loops[-1].registers if self._loops else 0))
        yield
        for statement, write, running in self._loops.pop().endings:
            write(self._address(statement), running)

    def _address(self, statement: Statement) -> str:
        start = statement.args[-1]
        self.evaluate(start)
        return self.values.address(statement.buffer, start)

    def _add(
        self, statement: Statement, terms: list[str], shape: tuple[int, ...], write: _Write, part: Hashable = None
    ) -> None:
        """Add terms of one shape to running sums, if they go to one place throughout the loop and there is room."""
        *factors, start = statement.args
        loop, dtype = self._loops[-1], factors[0].dtype
        key = statement.buffer, start, part, shape, *(factor.width for factor in factors)
        if key not in loop.running:
            registers = len(terms) * math.ceil(math.prod(shape) / (WARP * self.layout.warps)) * BITS[dtype] // 32
            if loop.variables.intersection(ordered([start])) or loop.registers + registers > self._room:
                write(self._address(statement), terms)
                return
            with self.source.before_loop():
                loop.running[key] = [self.source.variable(f"tl.zeros({shape}, {TYPES[dtype]})") for _ in terms]
            loop.registers += registers
            loop.endings.append((statement, write, loop.running[key]))
        self.source.lines.extend(f"{total} += {term}" for total, term in zip(loop.running[key], terms, strict=True))

    def _write_columns(self, address: str, name: str, width: int) -> None:
        k = self.source.let(f"tl.arange(0, {padded(width)})")
        self.memory.add(f"{address} + {k}", f"tl.sum({name}, 0)", f"{k} < {width}")

    def _add_components(self, statement: Statement, terms: list[str]) -> None:
        def write(address: str, sums: list[str]) -> None:
            self._write_columns(address, self.blocks.of_components(sums, padded(len(sums))).name, len(sums))

        self._add(statement, terms, (self.layout.lanes,), write)

    def total(self, statement: Statement) -> None:
        value, lanes = statement.args[0], self.layout.lanes
        if value not in self.layout.blocks:
            self._add_components(statement, [self.blocks.vector(name) for name in self.values.components(value)])
            return
        block = self.values.block(value)
        term, shape = self.blocks.full(block), (lanes, block.columns)
        if (
            self.layout.products and value.width > FEW
        ):  # a thread holds two lanes, eight apart, and needs only their sum
            shape = lanes // 2, block.columns
            term = f"tl.reshape(tl.sum(tl.reshape({term}, ({lanes // 16}, 2, 8, {block.columns})), 1), {shape})"
        self._add(statement, [term], shape, lambda address, sums: self._write_columns(address, sums[0], value.width))

    def outer(self, statement: Statement) -> None:
        left, right, _ = statement.args
        if left.width * right.width <= SMALL_OUTER and not {left, right} & self.layout.blocks:
            rows, columns = ([self.blocks.vector(name) for name in self.values.components(x)] for x in (left, right))
            self._add_components(statement, [f"({a} * {b})" for a in rows for b in columns])
            return
        strides = right.width, 1
        if left.width < right.width:  # the warps share the rows of a product
            left, right, strides = right, left, strides[::-1]
        for corner in itertools.product(range(0, left.width, _PATCH), range(0, right.width, _PATCH)):
            self._add_patch(statement, (left, right), strides, corner)

    def _add_patch(
        self, statement: Statement, factors: tuple[Node, Node], strides: tuple[int, int], corner: tuple[int, int]
    ) -> None:
        """The part of an outer product that starts at `corner`, and is at most `_PATCH` long each way."""
        parts = list(zip(factors, corner, strict=True))
        sizes = [min(x.width - first, _PATCH) for x, first in parts]
        rows, columns = (
            self.blocks.resized(self.values.block(x), side(size), first)
            for (x, first), size in zip(parts, sizes, strict=True)
        )

        def write(address: str, sums: list[str]) -> None:
            i = self.source.let(f"tl.arange(0, {rows.columns})[:, None]")
            j = self.blocks.numbers(columns.columns)
            offsets = f"({i} + {corner[0]}) * {strides[0]} + ({j} + {corner[1]}) * {strides[1]}"
            self.memory.add(f"{address} + ({offsets})", sums[0], f"({i} < {sizes[0]}) & ({j} < {sizes[1]})")

        term = self.products.over_lanes(rows, columns, factors[0].dtype)
        self._add(statement, [term], (rows.columns, columns.columns), write, corner)
