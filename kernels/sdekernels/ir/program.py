"""A kernel as loops, loads and stores around graph nodes. Both emitters print this.

A kernel runs on several *workers* (threads, or GPU programs). Each takes its share of the *tiles*, and a tile is
`lanes` lanes that advance together.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from .functions import FUNCTIONS
from .graph import Node, Operand, at_most, const, make, ordered, rewrite, runs, separate_dense, separate_sums


@dataclass(frozen=True)
class Statement:
    """`op` is "let", "barrier", "loop", "while", or a way to write to `buffer`: see the methods of `Program`.

    A loop reads `args` = (count, *first values) and defines `variables` = (index, *carried values). Its body ends
    with a "next" statement that holds the new carried values. After the loop the variables keep their last values.
    """

    op: str
    args: tuple[Node, ...] = ()
    buffer: str = ""
    variables: tuple[Node, ...] = ()
    body: tuple[Statement, ...] = ()


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        yield from walk(statement.body)


@dataclass(frozen=True)
class Rows:
    """Where each lane's row lies in a row-major buffer: at `base` (all lanes) plus `offset` (32 bits, per lane).

    `valid` says whether a lane has a row, or how many of its components exist. The rest read as zero.
    """

    base: Node
    offset: Node
    valid: Node

    def shifted(self, distance: Operand) -> Rows:
        return replace(self, base=self.base + distance)


def planes_for(width: int) -> int:
    """The planes to set aside for a value. A GPU orders a wide one in groups of eight, so load it as it was stored."""
    return width if width <= 4 else -(-width // 8) * 8


def _index(value: Operand) -> Node:
    return value if isinstance(value, Node) else const(value, "i64")


@dataclass
class Program:
    """Collects a kernel's statements. Nodes are evaluated where a statement first needs them."""

    lanes: int
    narrow: bool = True  # whether a GPU should keep narrow values component by component
    buffers: dict[str, str] = field(default_factory=dict)
    integers: list[str] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    _variables: int = 0

    @property
    def lane(self) -> Node:
        return make("variable", (), "lane", "i32")

    @property
    def worker(self) -> Node:
        return make("variable", (), "worker", "i64", varying=False)

    def integer(self, name: str) -> Node:
        """A 64-bit argument of the kernel."""
        if name not in self.integers:
            self.integers.append(name)
        return make("variable", (), name, "i64", varying=False)

    def _buffer(self, name: str, dtype: str) -> str:
        assert self.buffers.setdefault(name, dtype) == dtype
        return name

    def load(self, buffer: str, dtype: str, start: Operand, width: int = 1) -> Node:
        """Consecutive numbers, the same for all lanes."""
        return make("load", [_index(start)], self._buffer(buffer, dtype), dtype, width, varying=False)

    def load_rows(self, buffer: str, dtype: str, rows: Rows, width: int) -> Node:
        return make("rows", [rows.base, rows.offset, rows.valid], self._buffer(buffer, dtype), dtype, width)

    def load_plane(self, buffer: str, dtype: str, plane: Node, width: int = 1) -> Node:
        """From the kernel's own layout: a plane is one number for each lane, and `width` planes follow each other."""
        return make("plane", [plane * self.lanes], self._buffer(buffer, dtype), dtype, width)

    def _write(self, op: str, buffer: str, value: Node, *args: Node) -> None:
        self.statements.append(Statement(op, (value, *args), self._buffer(buffer, value.dtype)))

    def store_rows(self, buffer: str, rows: Rows, value: Node) -> None:
        self._write("rows", buffer, value, rows.base, rows.offset, rows.valid)

    def store_plane(self, buffer: str, plane: Node, value: Node) -> None:
        self._write("plane", buffer, value, plane * self.lanes)

    def add_total(self, buffer: str, start: Node, value: Node) -> None:
        """Add each component's sum over lanes to memory that only this worker uses."""
        self._write("total", buffer, value, start)

    def add_outer(self, buffer: str, start: Node, rows: Node, columns: Node, count: int = 1) -> None:
        """Add the sum over lanes of an outer product to a row-major matrix that only this worker uses.

        The factors may be `count` vectors end to end, and then the sum runs over those too.
        """
        if count == 1:
            self._write("outer", buffer, rows, columns, start)
        else:
            self._write("outer_each", buffer, rows, columns, start, const(count, "i64"))

    def add_at(self, buffer: str, start: Node, index: Node, value: Node) -> None:
        """Add each lane's `value[k]` at `start + index[k]`, in memory that only this worker uses."""
        self._write("scatter", buffer, value, index, start)

    def let(self, *nodes: Node) -> None:
        """Evaluate here: ahead of a loop, or together, so that they share one pass over their components."""
        self.statements.append(Statement("let", nodes))

    def barrier(self) -> None:
        """Make this worker's stores and sums visible to its later loads."""
        self.statements.append(Statement("barrier"))

    def loop(self, count: Operand, body: Callable[..., Sequence[Node] | None], *first: Node) -> list[Node]:
        """Run `body(index, *carried)`, which returns the next carried values, `count` times. Returns the last ones."""
        variables = []
        for like in (const(0, "i64"), *first):
            self._variables += 1
            variables.append(make("variable", (), f"x{self._variables}", like.dtype, like.width, like.varying))
        outer, self.statements = self.statements, []
        following = tuple(body(*variables) or ())
        for old, new in zip(first, following, strict=True):
            assert (old.dtype, old.width) == (new.dtype, new.width) and old.varying >= new.varying
        inner, self.statements = (*self.statements, Statement("next", following)), outer
        outer.append(Statement("loop", (_index(count), *first), variables=tuple(variables), body=inner))
        return variables[1:]

    def loop_while(self, most: Operand, body: Callable[..., Sequence[Node]], going: Node, *first: Node) -> list[Node]:
        """A `loop` that also ends once its first carried value, a condition common to all lanes, is false."""
        assert not going.varying
        last = self.loop(most, body, going, *first)
        self.statements[-1] = replace(self.statements[-1], op="while")
        return last

    def when(self, condition: Node, body: Callable[[], Sequence[Node] | None], *otherwise: Node) -> list[Node]:
        """Run `body` if a condition common to all lanes holds. Returns its values, or else `otherwise`."""
        return self.loop(condition.to("i64"), lambda *_: body(), *otherwise)

    def zeros(self, dtype: str, width: int = 1) -> Node:
        """A first value for a loop variable that will differ between lanes."""
        return make("gather", [const(0, dtype)], (0,) * width, dtype, width)

    def tiles(self, body: Callable[[Node], None]) -> None:
        """Run `body(tile)` on this worker's tiles."""
        share = self.integer("share")
        first = self.worker * share
        self.loop(at_most(self.integer("tiles") - first, share), lambda n: body(first + n))

    def lowered(self, native: Collection[str], special: Callable[[Node], Node] = lambda x: x) -> list[Statement]:
        """The statements, with every function, "sums", "dense_each" and "outer_each" written out unless `native`.

        `special` sees each node first, and may give a back end's own definition.
        """
        memo: dict[Node, Node] = {}

        def rule(node: Node) -> Node:
            node = special(node)
            if node.op in ("surrogate", "checked"):
                return node.args[0]
            if node.op == "sums" and node.op not in native:
                return separate_sums(node.args[0], node.width)
            if node.op == "dense_each" and node.op not in native:
                (x, weights), (transposed, count) = node.args, node.attr
                return separate_dense(x, weights, count, transposed)
            if node.op in FUNCTIONS and node.op not in native:
                definition = FUNCTIONS[node.op].define(*node.args)
                return rewrite([definition], {arg: arg for arg in node.args}, rule)[0]
            return node

        def lower(statements: Sequence[Statement]) -> Iterator[Statement]:
            for statement in statements:
                args = tuple(rewrite(statement.args, memo, rule))
                if statement.op == "outer_each" and statement.op not in native:
                    rows, columns, start, count = args
                    for pair in zip(runs(rows, count.attr), runs(columns, count.attr), strict=True):
                        yield Statement("outer", (*pair, start), statement.buffer)
                else:
                    yield replace(statement, args=args, body=tuple(lower(statement.body)))

        return list(lower(self.statements))

    def digest(self) -> str:
        """A hash of everything that the printed kernel depends on."""
        statements = list(walk(self.statements))
        nodes = ordered(node for statement in statements for node in statement.args + statement.variables)
        number = {node: n for n, node in enumerate(nodes)}.__getitem__
        text = repr(
            [
                (self.lanes, self.narrow, self.buffers, self.integers),
                [(x.op, list(map(number, x.args)), x.attr, x.dtype, x.width, x.varying) for x in nodes],
                [(s.op, list(map(number, s.args + s.variables)), s.buffer, len(s.body)) for s in statements],
            ]
        )
        return hashlib.sha256(text.encode()).hexdigest()
