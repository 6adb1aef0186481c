"""Prints a program as the body of a Numba intrinsic.

A value of width one is a vector across the lanes, or a scalar if all lanes agree. A wide value is an array of such
vectors, and connected pointwise operations on it share one loop over its components.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from llvmlite import ir

from ..ir.graph import BITS, NARROW, Node, components, ordered
from ..ir.program import Program, Statement, walk
from . import matrices
from .vectors import I32, I64, Builder, Value, constant, is_vector, scalar_type

_REAL = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {"add": "add", "sub": "sub", "mul": "mul", "quotient": "udiv", "and": "and_", "or": "or_", "xor": "xor"}
_INTRINSICS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_UNROLLED = 400
"""A pointwise loop over a narrow value is unrolled while it has at most this many operations in all."""


def _cast(b: Builder, x: Value, source: str, target: str) -> Value:
    kind = b.vector_type(target) if is_vector(x) else scalar_type(target)
    grows = BITS[target] > BITS[source]
    if source[0] == "f":
        return (b.fptosi if target[0] != "f" else b.fpext if grows else b.fptrunc)(x, kind)
    if target[0] == "f":
        return (b.sitofp if source[0] == "i" else b.uitofp)(x, kind)
    if BITS[target] == BITS[source]:
        return x
    return (b.trunc if not grows else b.sext if source[0] == "i" else b.zext)(x, kind)


def _pointwise(b: Builder, node: Node, args: list[Value]) -> Value:
    op = node.op
    if op == "const":
        return scalar_type(node.dtype)(node.attr)
    if any(map(is_vector, args)):
        args = [b.splat(arg) for arg in args]
    x, source = args[0], node.args[0].dtype
    if op in _COMPARISONS:
        real = b.fcmp_unordered if op == "ne" else b.fcmp_ordered
        return (real if source[0] == "f" else b.icmp_signed if source[0] == "i" else b.icmp_unsigned)(
            _COMPARISONS[op], *args
        )
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    if op in _REAL and node.real:
        return getattr(b, _REAL[op])(*args, flags=["contract"])
    if op in _INTEGER:
        return getattr(b, _INTEGER[op])(*args)
    match op:
        case "where":
            return b.select(*args)
        case "neg":
            return b.fneg(x) if node.real else b.neg(x)
        case "shl":
            return b.shl(*args)
        case "shr":
            return (b.ashr if source[0] == "i" else b.lshr)(*args)
        case "cast":
            return _cast(b, x, source, node.dtype)
        case "bitcast":
            return b.bitcast(x, b.vector_type(node.dtype) if is_vector(x) else scalar_type(node.dtype))
        case "mulhi":
            product = b.mul(*(_cast(b, arg, "u32", "u64") for arg in args))
            return _cast(b, b.lshr(product, b.splat(I64(32)) if is_vector(x) else I64(32)), "u64", "u32")
    assert op == "far", op
    name, limit = node.attr
    bound = scalar_type(source)(limit)
    far = b.fcmp_ordered(">", b.intrinsic("fabs", x), b.splat(bound) if is_vector(x) else bound)
    result = b.local(x.type)
    b.store(args[1], result)
    with b.if_then(b.any(far), likely=False):
        if is_vector(x):
            with b.counted(b.lanes) as lane:
                exact = b.intrinsic(name, b.extract_element(x, lane))
                b.store(b.insert_element(b.load(result), exact, lane), result)
        else:
            b.store(b.intrinsic(name, x), result)
        b.store(b.select(far, b.load(result), args[1]), result)
    return b.load(result)


class Emitter:
    """Builds one worker's run of a program. `arguments` points at the buffers' addresses and then the integers."""

    def __init__(self, block: Value, program: Program, register_bits: int, arguments: Value, worker: Value) -> None:
        self.b = b = Builder(block, program.lanes)
        self.register_bits = register_bits
        self.statements = program.lowered(native=())
        words = {name: b.load(b.at(arguments, n)) for n, name in enumerate([*program.buffers, *program.integers])}
        self.buffers = {
            name: b.inttoptr(words[name], scalar_type(dtype).as_pointer()) for name, dtype in program.buffers.items()
        }
        self.values: dict[Node, Value] = {program.integer(name): words[name] for name in program.integers}
        self.values |= {program.lane: constant(I32, range(program.lanes)), program.worker: worker}
        roots = [node for statement in walk(self.statements) for node in statement.args]
        self.users: dict[Node, list[Node | None]] = defaultdict(list, {root: [None] for root in roots})
        for node in ordered(roots):
            for arg in node.args:
                self.users[arg].append(node)
        self.scratch_bytes = 0

    def emit(self, scratch: Value) -> None:
        """Afterwards `scratch_bytes` says how much aligned memory `scratch` must point to."""
        self.scratch = scratch
        self._block(self.statements, ())

    def _array(self, node: Node) -> Value:
        kind = self.b.vector_type(node.dtype)
        if node.width <= NARROW:
            return self.b.local(kind, node.width)
        start = self.scratch_bytes
        self.scratch_bytes += -(-node.width * self.b.lanes * max(BITS[node.dtype], 32) // 512) * 64
        return self.b.bitcast(self.b.at(self.scratch, start), kind.as_pointer())

    def _each(self, width: int, body: Callable[[Value], object]) -> None:
        self.b.repeat(width, body, unroll=width <= NARROW)

    def _component(self, node: Node, k: Value) -> Value:
        """Component k of an evaluated node."""
        b, value = self.b, self.values[node]
        if node.width == 1:
            return value
        if node.op == "iota":
            return _cast(b, I64(k) if isinstance(k, int) else k, "i64", node.dtype)
        return b.load(b.at(value, k), align=4 if node.op == "plane" else None)

    def _copy(self, node: Node, array: Value) -> Value:
        b = self.b
        self._each(node.width, lambda k: b.store(b.splat(self._component(node, k)), b.at(array, k)))
        return array

    def _in_memory(self, node: Node) -> Value:
        """An evaluated node as an array of vectors."""
        return self.values[node] if node.width > 1 and node.varying else self._copy(node, self._array(node))

    def _registers(self, node: Node) -> int:
        return max(1, self.b.lanes * BITS[node.dtype] // self.register_bits)

    def _evaluate(self, roots: Sequence[Node]) -> None:
        for node in ordered(roots, self.values):
            if node.width == 1 or not node.pointwise:
                self._sweep(node.args)
                self.values[node] = self._node(node)
        self._sweep(roots)

    def _sweep(self, roots: Sequence[Node]) -> None:
        """Evaluate wide pointwise nodes, one loop for each width, and keep those that are needed outside it."""
        b = self.b
        for width in dict.fromkeys(root.width for root in roots if root not in self.values):
            group = ordered([root for root in roots if root.width == width], self.values)
            inside = set(group)
            kept = {x: self._array(x) for x in group if x in roots or not inside.issuperset(self.users[x])}

            def body(k: Value, group: list[Node] = group, kept: dict[Node, Value] = kept) -> None:
                local: dict[Node, Value] = {}
                for node in group:
                    args = [local[arg] if arg in local else self._component(arg, k) for arg in node.args]
                    local[node] = _pointwise(b, node, args)
                for node, array in kept.items():
                    b.store(b.splat(local[node]), b.at(array, k))

            b.repeat(width, body, unroll=width <= NARROW and width * len(group) <= _UNROLLED)
            self.values |= kept

    def _node(self, node: Node) -> Value:
        b, args = self.b, [self.values[arg] for arg in node.args]
        if node.pointwise:
            return _pointwise(b, node, args)
        if node.op == "iota":
            return None
        if node.op in ("sum", "peak"):
            return self._reduce(node)
        if node.op in ("load", "plane"):
            array = b.at(self.buffers[node.attr], args[0])
            array = b.bitcast(array, b.vector_type(node.dtype).as_pointer()) if node.op == "plane" else array
            return b.load(array, align=4) if node.width == 1 else array
        array = self._array(node)
        if node.op == "gather":
            self._gather(node, array)
        elif node.op == "rows":
            matrices.move_rows(b, array, b.at(self.buffers[node.attr], args[0]), args[1], args[2], node.width, False)
        else:
            assert node.op == "dense" and node.args[1].op == "load", node.op
            x = node.args[0]
            matrices.dense(b, array, self._in_memory(x), args[1], (node.width, x.width), node.attr, self._registers(x))
        return b.load(array) if node.width == 1 else array

    def _gather(self, node: Node, array: Value) -> None:
        b = self.b
        moves = defaultdict(list)
        for target, (source, k) in enumerate(components(node)):
            moves[source].append((target, k))
        for source, pairs in moves.items():

            def move(target: Value, k: Value, source: Node = source) -> None:
                b.store(b.splat(self._component(source, k)), b.at(array, target))

            if len(pairs) <= NARROW:
                for pair in pairs:
                    move(*pair)
                continue
            with b.counted(len(pairs)) as n:
                move(*(self._lookup(column, n) for column in zip(*pairs, strict=True)))

    def _lookup(self, numbers: Sequence[int], n: Value) -> Value:
        stride = numbers[1] - numbers[0]
        if all(number == numbers[0] + stride * k for k, number in enumerate(numbers)):
            return self.b.affine(n, stride, numbers[0])
        return self.b.load(self.b.at(self.b.table(numbers), n))

    def _reduce(self, node: Node) -> Value:
        b, x = self.b, node.args[0]
        result = b.local(b.vector_type(node.dtype))
        b.store(b.splat(self._component(x, 0)), result)

        def body(k: Value) -> None:
            old, new = b.load(result), b.splat(self._component(x, b.affine(k, 1, 1)))
            if node.op == "sum":
                b.store(b.fadd(old, new, flags=["contract"]), result)
            else:
                b.store(b.select(b.fcmp_ordered(">", new, old), new, old), result)

        b.repeat(x.width - 1, body, unroll=x.width <= NARROW)
        return b.load(result)

    def _assign(self, cells: Sequence[Value], variables: Sequence[Node], values: Sequence[Node]) -> None:
        for cell, variable, value in zip(cells, variables, values, strict=True):
            assert value is variable or value.width == 1 or value not in variables, "wide variables cannot be swapped"
            if variable.varying:
                self._copy(value, cell)
            else:
                self.b.store(self.values[value], cell)

    def _loop(self, statement: Statement) -> None:
        b = self.b
        index, *variables = statement.variables
        cells = [self._array(x) if x.varying else b.local(scalar_type(x.dtype)) for x in variables]
        self._assign(cells, variables, statement.args[1:])

        def current() -> dict[Node, Value]:
            return {x: b.load(cell) if x.width == 1 else cell for x, cell in zip(variables, cells, strict=True)}

        outer = self.values
        with b.counted(self.values[statement.args[0]]) as n:
            self.values = outer | {index: n} | current()
            self._block(statement.body, (cells, variables))
        self.values = outer | current()

    def _block(self, statements: Sequence[Statement], loop: tuple) -> None:
        for statement in statements:
            self._evaluate(statement.args)
            if statement.op == "loop":
                self._loop(statement)
            elif statement.op == "next":
                self._assign(loop[0], loop[1], statement.args)
            elif statement.buffer:
                self._store(statement)

    def _store(self, statement: Statement) -> None:
        b, value = self.b, statement.args[0]
        memory, args = self.buffers[statement.buffer], [self.values[arg] for arg in statement.args]
        if statement.op == "outer":
            other = statement.args[1]
            factors = self._in_memory(value), self._in_memory(other)
            matrices.outer(b, b.at(memory, args[2]), *factors, (value.width, other.width), self._registers(value))
            return
        memory = b.at(memory, args[1])
        if statement.op == "rows":
            matrices.move_rows(b, self._in_memory(value), memory, args[2], args[3], value.width, True)
            return

        def body(k: Value) -> None:
            vector = b.splat(self._component(value, k))
            if statement.op == "plane":
                b.write(vector, memory, b.affine(k, b.lanes))
                return
            while (half := vector.type.count // 2) > 0:
                vector = b.fadd(*(b.shuffle(vector, vector, range(start, start + half)) for start in (0, half)))
            b.write(b.fadd(b.read(memory, k, 1), vector), memory, k)

        self._each(value.width, body)


def emit_kernel(builder: Value, program: Program, register_bits: int, block: Value) -> int:
    """Emit a kernel that takes `block` = (next worker, workers, scratch, scratch stride, *arguments).

    Every thread that enters claims workers until none is left, so the result does not depend on how many enter.
    Returns the scratch bytes that a worker needs.
    """
    b = Builder(builder.block, program.lanes)
    claim, run, done = (b.append_basic_block() for _ in range(3))
    b.branch(claim)
    b.position_at_end(claim)
    worker = b.atomic_rmw("add", block, I64(1), "monotonic")
    workers, scratch, stride = (b.load(b.at(block, n)) for n in (1, 2, 3))
    arguments = b.at(block, 4)
    scratch = b.inttoptr(b.add(scratch, b.mul(worker, stride)), ir.IntType(8).as_pointer())
    b.cbranch(b.icmp_signed("<", worker, workers), run, done)
    emitter = Emitter(run, program, register_bits, arguments, worker)
    emitter.emit(scratch)
    emitter.b.branch(claim)
    builder.position_at_end(done)
    return emitter.scratch_bytes
