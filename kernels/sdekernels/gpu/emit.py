"""Prints a program as Triton source.

A narrow value is a list of expressions, one for each component, each a vector across the lanes (or a scalar if all
lanes agree). A wide value is one (lanes, width) block, padded to a power of two. Its padding holds anything at all,
so sums and products mask it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..ir.graph import BITS, NARROW, Node, components, ordered
from ..ir.program import Program, Statement

NATIVE = ("exp", "log", "sin", "cos", "erf")
TYPES = {"bool": "int1", "i32": "int32", "u32": "uint32", "i64": "int64", "f32": "float32", "f64": "float64"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {name: name for name in (*NATIVE, "fma", "abs", "sqrt", "floor", "where")} | {"mulhi": "umulhi"}

Value = list[str] | str


def _literal(value: float, dtype: str) -> str:
    return f"tl.full((), {f'float({str(value)!r})' if dtype[0] == 'f' else value}, tl.{TYPES[dtype]})"


def _pointwise(node: Node, args: Sequence[str]) -> str:
    if node.op == "const":
        return _literal(node.attr, node.dtype)
    if node.op in _INFIX and node.dtype == "bool" and node.args[0].real:
        # The interpreter broadcasts a bare scalar comparison as floats. The compiler drops the `where`.
        return f"tl.where({args[0]} {_INFIX[node.op]} {args[1]}, True, False)"
    if node.op in _INFIX:
        return f" {_INFIX[node.op]} ".join(args)
    if node.op == "neg":
        return f"{args[0]} * -1"  # Triton prints -x as 0 - x, which loses the sign of zero
    if node.op in ("cast", "bitcast"):
        return f"{args[0]}.to(tl.{TYPES[node.dtype]}, bitcast={node.op == 'bitcast'})"
    return f"tl.{_CALLS[node.op]}({', '.join(args)})"


class Emitter:
    """`source` defines `kernel(tables, *buffers, *integers)`, whose first argument holds `tables` as int32."""

    def __init__(self, program: Program) -> None:
        self.lanes, self.narrow = program.lanes, NARROW if program.narrow else 1
        self.tables: list[int] = []
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[Node, Value] = {program.lane: [self._new(f"tl.arange(0, {self.lanes})")]}
        self.values[program.worker] = [self._new("tl.program_id(0).to(tl.int64)")]
        self.values |= {program.integer(name): [self._new(f"{name}.to(tl.int64)")] for name in program.integers}
        self.lane = self.values[program.lane][0]
        self._block(program.lowered(NATIVE), ())
        parameters = [
            "tables",
            *(f"{name}_" for name in program.buffers),
            *(f"{x}: tl.int64" for x in program.integers),
        ]
        self.source = "\n".join([f"def kernel({', '.join(parameters)}):", *self.lines, ""])

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def _new(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self._line(f"{name} = {expression}")
        return name

    def _padded(self, width: int) -> int:
        return max(1 << (width - 1).bit_length(), 16 if self.narrow > 1 else 1)  # tl.dot needs 16

    def _range(self, width: int) -> str:
        return f"tl.arange(0, {self._padded(width)})"

    def _columns(self, width: int) -> str:
        return f"{self._range(width)}[None, :]"

    def _vector(self, name: str) -> str:
        return f"tl.broadcast_to({name}, ({self.lanes},))"

    def _spread(self, node: Node) -> str:
        """An evaluated node as something that broadcasts against a block."""
        value = self.values[node]
        if isinstance(value, str):
            return value
        return f"{self._vector(value[0])}[:, None]" if node.varying else value[0]

    def _whole(self, node: Node, fill: float | None = None) -> str:
        """An evaluated node as a full block, with `fill` in its padding."""
        value = self.values[node]
        if isinstance(value, list):
            value = self._assemble(node.width, [(name, [k]) for k, name in enumerate(value)])
        if fill is not None and node.width < self._padded(node.width):
            value = f"tl.where({self._columns(node.width)} < {node.width}, {value}, {_literal(fill, node.dtype)})"
        return self._new(f"tl.broadcast_to({value}, ({self.lanes}, {self._padded(node.width)}))")

    def _table(self, entries: dict[int, int], width: int) -> str:
        start = len(self.tables)
        self.tables += [entries.get(k, -1) for k in range(self._padded(width))]
        return self._new(f"tl.load(tables + {start} + {self._columns(width)})")

    def _assemble(self, width: int, parts: Sequence[tuple[str, Sequence[int]]], block: str | None = None) -> str:
        """Put vectors in the given columns of a block."""
        for name, columns in parts:
            column = f"{self._vector(name)}[:, None]"
            if block is None:
                block = self._new(column)
            elif len(columns) == 1:
                block = self._new(f"tl.where({self._columns(width)} == {columns[0]}, {column}, {block})")
            else:
                block = self._new(f"tl.where({self._table(dict.fromkeys(columns, 0), width)} == 0, {column}, {block})")
        assert block is not None
        return block

    def _pick(self, block: str, node: Node, k: int) -> str:
        """Column k of a block. Summing bits, not numbers, keeps it exact."""
        kind, cast = f"tl.int{max(BITS[node.dtype], 32)}", f"bitcast={node.dtype != 'bool'}"
        chosen = f"tl.where({self._columns(node.width)} == {k}, {block}.to({kind}, {cast}), 0)"
        return self._new(f"tl.sum({chosen}, 1).to(tl.{TYPES[node.dtype]}, {cast})")

    def _component(self, node: Node, k: int) -> str:
        value = self.values[node]
        if isinstance(value, list):
            return value[k]
        if node.op == "load":
            return self._new(f"tl.load({self._address(node.attr, node.args[0])} + {k})")
        return self._pick(self._whole(node), node, k)

    def _gather(self, node: Node) -> Value:
        if node.width <= self.narrow:
            return [self._component(source, k) for source, k in components(node)]
        moves: dict[Node, dict[int, int]] = defaultdict(dict)
        vectors = defaultdict(list)
        for target, (source, k) in enumerate(components(node)):
            if isinstance(self.values[source], list):
                vectors[self.values[source][k]].append(target)
            else:
                moves[source][target] = k
        block = None
        for source, entries in moves.items():
            index = self._table(entries, node.width)
            if source.op == "load":
                part = f"tl.load({self._address(source.attr, source.args[0])} + tl.maximum({index}, 0))"
            else:
                safe = f"tl.broadcast_to(tl.maximum({index}, 0), ({self.lanes}, {self._padded(node.width)}))"
                part = f"tl.gather({self._whole(source)}, {safe}, 1)"
                if source.dtype == "bool":
                    part = f"(tl.gather({self._whole(source)}.to(tl.int32), {safe}, 1) != 0)"
            block = self._new(part if block is None else f"tl.where({index} >= 0, {part}, {block})")
        return self._assemble(node.width, list(vectors.items()), block)

    def _address(self, buffer: str, start: Node) -> str:
        return f"{buffer}_ + {self.values[start][0]}"

    def _places(self, op: str, buffer: str, args: Sequence[Node], width: int) -> list[tuple[str, str]]:
        """The (pointers, mask) of each component of a narrow value, or of the one block of a wide value."""
        wide = width > self.narrow
        base, axis = self._address(buffer, args[0]), "[:, None]" * wide
        places = []
        for k in [self._columns(width)] if wide else range(width):
            masks = [f"({k} < {width})"] if wide and width < self._padded(width) else []
            if op == "rows":
                offset, valid = (self._vector(self.values[arg][0]) + axis for arg in args[1:])
                masks.append(valid if args[2].dtype == "bool" else f"({valid} > {k})")
                pointers = f"{base} + ({offset} + {k})"
            else:
                pointers = f"{base} + {k}" + f" * {self.lanes} + {self.lane}{axis}" * (op == "plane")
            places.append((pointers, " & ".join(masks) or "None"))
        return places

    def _matrix(self, base: str, shape: tuple[int, int], strides: tuple[int, int]) -> tuple[str, str]:
        rows, columns = f"{self._range(shape[0])}[:, None]", self._columns(shape[1])
        mask = f"({rows} < {shape[0]}) & ({columns} < {shape[1]})"
        return self._new(f"{base} + ({rows} * {strides[0]} + {columns} * {strides[1]})"), self._new(mask)

    def _dot(self, a: str, b: str, dtype: str) -> str:
        # The default, TF32, keeps 10 bits. Three TF32 products keep enough, but spill 900 bytes in a 64-wide backward.
        return self._new(f"tl.dot({a}, {b}, input_precision='ieee', out_dtype=tl.{TYPES[dtype]})")

    def _dense(self, node: Node) -> Value:
        x, weights = node.args
        strides = (1, node.width) if node.attr else (x.width, 1)
        pointers, mask = self._matrix(self._address(weights.attr, weights.args[0]), (node.width, x.width), strides)
        # With the weights on the left, the warps split them. On the right, every warp would hold them all, and spill.
        product = self._dot(f"tl.load({pointers}, {mask}, 0)", f"tl.trans({self._whole(x, 0)})", node.dtype)
        block = self._new(f"tl.trans({product})")
        return block if node.width > self.narrow else [self._pick(block, node, k) for k in range(node.width)]

    def _reduce(self, node: Node) -> str:
        x = node.args[0]
        value = self.values[x]
        if isinstance(value, str):
            return f"tl.sum({self._whole(x, 0)}, 1)" if node.op == "sum" else f"tl.max({self._whole(x, -1e999)}, 1)"
        result = value[0]
        for name in value[1:]:
            result = f"{result} + {name}" if node.op == "sum" else f"tl.maximum({result}, {name})"
        return result

    def _node(self, node: Node) -> Value:
        wide = node.width > self.narrow
        if node.pointwise and wide:
            return self._new(_pointwise(node, [self._spread(arg) for arg in node.args]))
        if node.pointwise:
            rows = [[self.values[arg][k % arg.width] for arg in node.args] for k in range(node.width)]
            return [self._new(_pointwise(node, row)) for row in rows]
        if node.op == "gather":
            return self._gather(node)
        if node.op == "dense":
            return self._dense(node)
        if node.op in ("sum", "peak"):
            return [self._new(self._reduce(node))]
        if node.op == "iota":
            literals = [_literal(k, node.dtype) for k in range(node.width)]
            return self._new(f"{self._columns(node.width)}.to(tl.{TYPES[node.dtype]})") if wide else literals
        places = self._places(node.op, node.attr, node.args, node.width)
        loads = [f"tl.load({pointers}{f', {mask}, 0' * (mask != 'None')})" for pointers, mask in places]
        if wide and node.op == "load":
            return loads[0]  # printed where it is used: a dense layer loads its weights in another shape
        return self._new(loads[0]) if wide else [self._new(load) for load in loads]

    def _full(self, node: Node, varying: bool = True) -> list[str]:
        """An evaluated node's expressions, each broadcast over the lanes."""
        value = self.values[node]
        if isinstance(value, str):
            return [self._whole(node)]
        return [self._new(self._vector(name) if varying else name) for name in value]

    def _store(self, statement: Statement) -> None:
        value, *rest = statement.args
        if statement.op in ("rows", "plane"):
            places = self._places(statement.op, statement.buffer, rest, value.width)
            for (pointers, mask), name in zip(places, self._full(value), strict=True):
                self._line(f"tl.store({pointers}, {name}, {mask})")
            return
        if statement.op == "outer":
            shape = value.width, rest[0].width
            places = [self._matrix(self._address(statement.buffer, rest[1]), shape, (shape[1], 1))]
            terms = [self._dot(f"tl.trans({self._whole(value)})", self._whole(rest[0]), value.dtype)]
        else:
            places = self._places("load", statement.buffer, rest, value.width)
            terms = [f"tl.sum({name}, 0, keep_dims={value.width > self.narrow})" for name in self._full(value)]
        for (pointers, mask), term in zip(places, terms, strict=True):
            self._line(f"tl.store({pointers}, tl.load({pointers}, {mask}) + {term}, {mask})")
        self._line("tl.debug_barrier()")

    def _carried(self, variables: Sequence[Node], values: Sequence[Node]) -> list[list[str]]:
        return [self._full(value, variable.varying) for variable, value in zip(variables, values, strict=True)]

    def _loop(self, statement: Statement) -> None:
        index, *variables = statement.variables
        names = self._carried(variables, statement.args[1:])
        for variable, group in zip(variables, names, strict=True):
            self.values[variable] = group[0] if variable.width > self.narrow else group
        outer, counter = dict(self.values), f"n{len(self.lines)}"
        self._line(f"for {counter} in range({self.values[statement.args[0]][0]}):")
        self.depth += 1
        self.values[index] = [self._new(f"tl.cast({counter}, tl.int64)")]
        self._block(statement.body, (variables, names))
        self.depth -= 1
        self.values = outer

    def _block(self, statements: Sequence[Statement], loop: tuple) -> None:
        for statement in statements:
            for node in ordered(statement.args, self.values):
                self.values[node] = self._node(node)
            if statement.op == "loop":
                self._loop(statement)
            elif statement.op == "barrier":
                self._line("tl.debug_barrier()")
            elif statement.op == "next":
                for old, new in zip(loop[1], self._carried(loop[0], statement.args), strict=True):
                    self._line(f"{', '.join(old)} = {', '.join(new)}")
            elif statement.buffer:
                self._store(statement)
