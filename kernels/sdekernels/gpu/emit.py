"""Prints a program as Triton source: its loops and branches here, and each kind of node through the module for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.graph import Node, components, ordered
from ..ir.program import Program, Statement
from .blocks import Block
from .layout import Layout, in_memory, interleaves, padded
from .memory import Memory
from .pointwise import expression
from .products import Products
from .source import Source
from .sums import Sums, layer_by_layer
from .values import Value, Values


class Target(NamedTuple):
    """What the source depends on beside the program: see `Products` for the first two, and `expression` for `ptx`."""

    precision: str
    room: int
    ptx: bool


class Emitter:
    """`text` defines `kernel(tables, *buffers, *integers, _zero)`, from a program's lowered `statements`.

    The first argument holds `tables` as int32, and the last is 0.
    """

    def __init__(self, program: Program, statements: Sequence[Statement], layout: Layout, target: Target) -> None:
        self.layout, self.target, self.source = layout, target, Source()
        self.values = values = Values(self.source, self.layout)
        self.blocks, self.tables = values.blocks, values.blocks.tables
        values[program.lane] = [self.source.let(f"tl.arange(0, {program.lanes})")]
        values[program.worker] = [self.source.let("tl.program_id(0).to(tl.int64)")]
        for name in program.integers:
            values[program.integer(name)] = [self.source.let(f"{name}.to(tl.int64)")]
        self.memory = Memory(values, values.scalar(program.lane))
        self.products = Products(values, target.precision, target.room)
        self.sums = Sums(self.memory, self.products, self._evaluate)
        for statement in statements:
            self._statement(statement)
        parameters = ["tables", *(f"{name}_" for name in program.buffers)]
        parameters += [f"{name}: tl.int64" for name in program.integers]
        parameters.append("_zero")
        self.text = "\n    ".join([f"def kernel({', '.join(parameters)}):", *self.source.lines]) + "\n"

    def _pointwise(self, node: Node) -> Value:
        def named(args: Sequence[str]) -> str:
            return self.source.let(expression(node, args, self.target.ptx))

        if node in self.layout.blocks:
            return Block(named([self.values.operand(arg) for arg in node.args]), padded(node.width))
        args = [self.values.components(arg) * (node.width // arg.width) for arg in node.args]
        return [named(row) for row in zip(*args, strict=True)]

    def _gather(self, node: Node) -> Value:
        if node not in self.layout.blocks:
            return [self.values.component(*origin) for origin in components(node)]
        return self.values.interleaved(node) if interleaves(node) else self.values.gathered(components(node))

    def _reduction(self, node: Node) -> str:
        (x,) = node.args
        if x in self.layout.blocks:
            function, neutral = ("tl.sum", 0.0) if node.op == "sum" else ("tl.max", float("-inf"))
            block = self.blocks.filled(self.values.block(x), x.width, self.source.constant(neutral, x.dtype))
            return self.source.let(f"{function}({self.blocks.full(block)}, 1)")
        form = "{} + {}" if node.op == "sum" else "tl.maximum({}, {})"
        return functools.reduce(lambda a, b: self.source.let(form.format(a, b)), self.values.components(x))

    def _node(self, node: Node) -> Value:
        if in_memory(node):
            return []  # read where it is used
        if node.pointwise:
            return self._pointwise(node)
        if node.op == "gather":
            return self._gather(node)
        if node.op == "dense":
            return self.products.dense(node)
        if node.op in ("sum", "peak"):
            return [self._reduction(node)]
        if node.op == "any":
            lanes = self.blocks.vector(self.values.scalar(node.args[0]))
            return [self.source.let(f"tl.max({lanes}.to(tl.int32), 0) != 0")]
        return self.memory.load(node)

    def _evaluate(self, *nodes: Node) -> None:
        for node in ordered(nodes, self.source.known):
            self.values[node] = self._node(node)

    def _statement(self, statement: Statement) -> None:
        self._evaluate(*statement.args)
        if statement.op in ("loop", "while"):
            self._loop(statement)
        elif statement.op == "barrier":
            self.source.lines.append("tl.debug_barrier()")
        elif statement.op in ("rows", "plane"):
            self.memory.store(statement)
        elif statement.op == "scatter":
            self.memory.scatter(statement)
        elif statement.op == "outer":
            self.sums.outer(statement)
        elif statement.op == "total":
            self.sums.total(statement)

    def _carried(self, variable: Node, value: Node) -> list[str]:
        """A value in the form of a loop's variable, which must keep one shape."""
        if variable in self.layout.blocks:
            return [self.blocks.full(self.values.block(value))]
        names = self.values.components(value)
        return [self.blocks.vector(name) for name in names] if variable.varying else names

    def _body(self, statement: Statement, names: Sequence[str]) -> None:
        for inner in layer_by_layer(statement.body):
            self._statement(inner)
        pairs = zip(statement.variables[1:], statement.body[-1].args, strict=True)
        following = [name for pair in pairs for name in self._carried(*pair)]
        if names:  # all at once, since one variable's next value may be another's present one
            self.source.lines.append(f"{', '.join(names)} = {', '.join(following)}")

    def _loop(self, statement: Statement) -> None:
        count, *first = statement.args
        index, *variables = statement.variables
        names = []
        for variable, value in zip(variables, first, strict=True):
            parts = [self.source.variable(name) for name in self._carried(variable, value)]
            self.values[variable] = Block(parts[0], padded(variable.width)) if variable in self.layout.blocks else parts
            names += parts
        if count.op == "cast" and count.args[0].dtype == "bool":  # `Program.when`
            with self.source.scope(f"if {self.values.scalar(count.args[0])}:", is_loop=False):
                self._body(statement, names)
            return
        if statement.op == "while":  # a loop of jumps, which is mostly skipped, so nothing is moved ahead of it
            counter = self.source.variable(self.source.constant(0, "i64"))
            with self.source.scope(f"while {names[0]} & ({counter} < {self.values.scalar(count)}):", is_loop=False):
                self.values[index] = [self.source.variable(counter)]
                self.source.lines.append(f"{counter} += 1")
                self._body(statement, names)
            return
        counter = self.source.name()
        header = f"for {counter} in range({self.values.scalar(count)}):"
        with self.sums.loop(statement.variables), self.source.scope(header, is_loop=True):
            self.values[index] = [self.source.let(f"tl.cast({counter}, tl.int64)")]
            self.source.known["pass"] = self.source.let(f"tl.cast({counter}, tl.int32)")
            self._body(statement, names)
