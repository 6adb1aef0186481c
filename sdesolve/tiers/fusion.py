"""The step function as one graph, with f and g replaced by theirs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sdekernels import CLOCK, Node, Table, Trajectory, bind, concat, dense, ordered, slot, slots, widen

from ..schemes import Scheme
from ..schemes.equation import Equation, Step
from ..tracing.graphs import Graphs
from ..tracing.rules.reductions import total
from ..tracing.symbols import Constant, Context, Symbol, Unfusable
from .marked import marked_graphs

MAX_NODES = 6000
"""The most operations in a step that are compiled into one kernel."""

_trajectory = functools.lru_cache(128)(Trajectory)  # nodes are interned, so equal steps share their kernels


Stored = tuple[Constant, int | None]
"""A constant, with the axis along which it has the members."""


class Evaluation(NamedTuple):
    """A step's call of a function, at a time that is a graph over the clock."""

    name: str
    t: Node


class Feed(NamedTuple):
    """What one of a kernel's tables holds: a timed constant, or else some of the numbers."""

    evaluation: Evaluation
    constant: Stored | None
    numbers: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Fused:
    """`feeds[k]` says what table k holds. `checked` has the kernels that have agreed with torch."""

    trajectory: Trajectory
    context: Context
    evaluations: Sequence[Evaluation]
    feeds: Sequence[Feed]
    checked: set = field(default_factory=set)


class _Inliner:
    """Puts a function's graph in place of each call, with a table of its own for whatever varies with the time."""

    def __init__(self, graphs: Graphs, varying: frozenset[int]) -> None:
        self.graphs, self.varying, self.dtype = graphs, varying, graphs.context.dtype
        self.evaluations: dict[Evaluation, None] = {}
        self.tables: dict[Feed, Table] = {}

    def _table(self, feed: Feed, width: int, own: bool) -> Node:
        at_start = feed.evaluation.t is slot("clock", CLOCK.index("t"), self.dtype)
        self.tables.setdefault(feed, Table(width, own, at_start))
        return slot(f"table{list(self.tables).index(feed)}", 0, self.dtype, width)

    def in_memory(self, node: Node) -> bool:
        """Whether a node is an input that all members share."""
        names = [f"table{k}" for k, table in enumerate(self.tables.values()) if not table.own]
        return node.op == "slot" and node.attr[0] in ("shared", *names)

    def call(self, name: str, *arguments: Node) -> list[Node]:
        outputs, evaluation = self.graphs.outputs[name], Evaluation(name, arguments[0])
        self.evaluations[evaluation] = None
        inputs = {f"argument{n}": x for n, x in enumerate(arguments)}
        for (constant, axis), node in self.graphs.context.inputs["timed"].items():
            if slots(outputs, node.attr[0]):
                inputs[node.attr[0]] = self._table(Feed(evaluation, (constant, axis)), node.width, axis is not None)
        numbers = tuple(sorted({x.attr[1] for x in slots(outputs, "numbers")} & self.varying))
        if not numbers:
            return bind(outputs, **inputs)
        row = self._table(Feed(evaluation, None, numbers), len(numbers), own=False)

        def number(offset: int, width: int) -> Node:
            return row[numbers.index(offset)] if offset in numbers else slot("numbers", offset, self.dtype)

        return bind(outputs, numbers=number, **inputs)


@functools.lru_cache(128)
def fused(
    graphs: Graphs, scheme: Scheme, equation: Equation, size: int, noise: tuple[int, ...], varying: frozenset[int]
) -> Fused:
    """A member's state has `size` numbers, and draws `noise[k]` for part k. The numbers `varying` change with t."""
    context, inliner = graphs.context, _Inliner(graphs, varying)
    dtype, m = context.dtype, noise[0]

    def matvec(g: Node, v: Node) -> Node:
        if inliner.in_memory(g):
            return dense(v, g, size, False)
        return total(context, context.map(Node.__mul__, Symbol(g, (1, size, m), 0), Symbol(v, (1, 1, m), 0)), -1).node

    widths = [size, size, size * m if equation.matrix else size, size][: scheme.states]
    state = [slot("state", sum(widths[:n]), dtype, width) for n, width in enumerate(widths)]
    normals = [slot(f"noise{k}", 0, dtype, width) for k, width in enumerate(noise)]
    step = Step([slot("clock", j, dtype) for j in range(len(CLOCK))], normals)
    sde = equation.on(inliner.call, matvec)
    results = scheme.step(sde, step, *state)
    result = concat([widen(x, width) for x, width in zip(results, widths, strict=True)])
    jump = running = None
    if sde.stops or sde.jumps:
        result, jump, running = marked_graphs(sde, step, state[0], result)
    if len(ordered([result])) > MAX_NODES:
        raise Unfusable(f"its step has more than {MAX_NODES} operations")
    own = sum(x.width for x in context.inputs["own"].values())
    trajectory = _trajectory(result, size, noise, own, tuple(inliner.tables.values()), jump=jump, running=running)
    return Fused(trajectory, context, list(inliner.evaluations), list(inliner.tables))
