"""Prints a program's statements, for one worker."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.graph import Node
from ..ir.program import Program, Statement, walk
from . import matrices, memory
from .values import Values
from .vectors import I32, Builder, Value, constant, scalar_type


def emit(program: Program, b: Builder, worker: Value, scratch: Value, arguments: Value) -> int:
    """`arguments` points at the buffers' addresses and then the integers. Returns the bytes of scratch it needs."""
    statements = program.lowered(native=["sums", "dense_each", "outer_each"])
    words = {name: b.load(b.at(arguments, n)) for n, name in enumerate([*program.buffers, *program.integers])}
    buffers = {x: b.inttoptr(words[x], scalar_type(dtype).as_pointer()) for x, dtype in program.buffers.items()}
    roots = [node for statement in walk(statements) for node in statement.args]
    # A view of a loop's variable would change while the variables are being assigned.
    carried = {node for statement in walk(statements) if statement.op == "next" for node in statement.args}
    values = Values(b, buffers, scratch, roots, copied=carried)
    values.known |= {program.integer(name): words[name] for name in program.integers}
    values.known |= {program.lane: constant(I32, range(program.lanes)), program.worker: worker}
    _block(values, statements)
    return values.scratch_bytes


def _block(values: Values, statements: Sequence[Statement]) -> None:
    for statement in statements:
        values.evaluate(statement.args)
        if statement.op in ("loop", "while"):
            _loop(values, statement)
        elif statement.buffer:
            _store(values, statement)


def _loop(values: Values, loop: Statement) -> None:
    b = values.b
    (count, *first), (index, *variables) = loop.args, loop.variables
    cells = {x: values.array(x) if x.varying else b.local(scalar_type(x.dtype)) for x in variables}

    def assign(nodes: Sequence[Node]) -> None:
        for variable, node in zip(variables, nodes, strict=True):
            assert node is variable or node.width == 1 or node not in cells, "wide variables cannot be swapped"
            if variable.varying:
                values.copy(node, cells[variable])
            else:
                b.store(values.known[node], cells[variable])

    def current() -> dict[Node, Value]:
        return {x: b.load(cell) if x.width == 1 else cell for x, cell in cells.items()}

    assign(first)
    outside = values.known
    going = cells[variables[0]] if loop.op == "while" else None
    with b.counted(outside[count], going) as n:
        values.known = outside | {index: n} | current()
        _block(values, loop.body)
        assign(loop.body[-1].args)
    values.known = outside | current()


def _store(values: Values, statement: Statement) -> None:
    b, known = values.b, values.known

    def at(start: Node) -> Value:
        return b.at(values.buffers[statement.buffer], known[start])

    match statement.op, statement.args:
        case "rows", (value, base, offset, valid):
            memory.store_rows(b, values.in_memory(value), at(base), known[offset], known[valid], value.width)
        case "plane", (value, start):
            values.each(value, lambda k, vector: b.write(vector, at(start), b.affine(k, b.lanes)))
        case "total", (value, start):
            values.each(value, lambda k, vector: memory.add_total(b, b.at(at(start), k), vector))
        case "scatter", (value, index, start):
            values.each(value, lambda k, vector: memory.add_at(b, at(start), values.component(index, k), vector))
        case "outer" | "outer_each", (left, right, start, *several):
            count = several[0].attr if several else 1
            shape = left.width // count, right.width // count
            matrices.outer(b, at(start), values.in_memory(left), values.in_memory(right), shape, count)
        case _:
            raise NotImplementedError(statement.op)
