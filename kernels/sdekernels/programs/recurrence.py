"""What a trajectory kernel computes, and what follows from its graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.derivatives import named
from ..ir.graph import Node, all_checks, concat, const, dependents, first_reached, ordered, rewrite, slot
from .events import CLOCK
from .jumps import Jump, step_chances

_WORTH_SHARING = 20
"""Operations for each number of an opening, below which computing it again is as quick as carrying it."""


class Variant(NamedTuple):
    """What a kernel is specialised to. `noise` is "drawn", "given", or "mixed" if only side steps' noise is given."""

    lanes: int
    keying: str
    noise: str


class Table(NamedTuple):
    """Each event reads one row of it. It is (rows, width), or (rows, members, width) if members have their `own`.

    It is `at_start` if it holds a function of the time at which a step starts, and so is the same in its side steps.
    """

    width: int
    own: bool
    at_start: bool = False


class Parts(NamedTuple):
    """A step and its checks, in terms of the slot "opening" if there is an `opening`.

    That holds what the step computes from its first time and state alone, such as f(t, y) and g(t, y).
    """

    opening: Node | None
    step: Node
    passes: Node | None


def _products(node: Node) -> int:
    """The multiplications in a node, if it is a dense layer."""
    if node.op == "dense_each":
        _, count = node.attr
        return node.args[1].width * count
    return node.args[1].width if node.op == "dense" else 0


def _operations(roots: Sequence[Node]) -> int:
    return sum(_products(x) or x.width for x in ordered(roots) if x.args)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The recurrence state <- `step`, a graph over these slots:

    "state"; "clock"; "noise0", "noise1", ..., as wide as `noise` says; "numbers" (constants); "shared" (parameters
    of all members); "own" (each member's parameters, `own` wide); and "table0", "table1", ..., as `tables` says.
    There are also "chances", a uniform and an exponential number, and "kept", which is false in a side step.
    Outputs are the state's first `visible` numbers. A member for which `running` is false must stay as it is.
    """

    step: Node
    visible: int
    noise: tuple[int, ...]
    own: int
    tables: tuple[Table, ...] = ()
    jump: Jump | None = None
    running: Node | None = None

    @property
    def chance_stream(self) -> int:
        return step_chances(self.noise[0] if self.noise else 0)

    @property
    def graphs(self) -> list[Node]:
        return [self.step] if self.jump is None else [self.step, self.jump.step]

    @functools.cached_property
    def table_names(self) -> list[str]:
        return [f"table{k}" for k in range(len(self.tables))]

    @functools.cached_property
    def own_widths(self) -> dict[str, int]:
        """The inputs of which each member has a row of its own."""
        tables = zip(self.table_names, self.tables, strict=True)
        return {"own": self.own} | {name: table.width for name, table in tables if table.own}

    @functools.cached_property
    def passes(self) -> Node | None:
        """Whether a member passes all of a step's checks, if it has any."""
        passes = all_checks(self.step)
        if passes is None and self.jump is not None and self.jump.passes is not None:
            return const(True, "bool")
        return passes

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many operations a member's step takes."""
        return 40 * sum(self.noise) + _operations(self.graphs)

    @functools.cached_property
    def layers(self) -> int:
        """How much of the `work` is in dense layers."""
        return sum(map(_products, ordered(self.graphs)))

    @functools.cached_property
    def widest(self) -> int:
        """The width of the widest value that a lane holds."""
        in_memory = named("shared", *(name for name in self.table_names if name not in self.own_widths))
        return max(x.width for x in ordered(self.graphs) if not in_memory(x))

    @functools.cached_property
    def invariants(self) -> list[Node]:
        """The single numbers, such as a check on a table, that no step changes."""
        roots = [self.step]
        changing = dependents(roots, lambda leaf: not named("numbers", "shared", "own")(leaf))
        return first_reached(roots, {x for x in ordered(roots) if x.args and x.width == 1 and x not in changing})

    def parts(self, variant: Variant) -> Parts:
        """The step as a kernel takes it: whole, unless there can be side steps."""
        shares = variant.noise != "drawn" and self.running is None
        return (shares and self._opened) or Parts(None, self.step, self.passes)

    def _is_fixed_in_a_step(self, leaf: Node) -> bool:
        name, offset = leaf.attr
        if name in self.table_names:
            return self.tables[self.table_names.index(name)].at_start
        return name in ("state", "numbers", "shared", "own") or (name, offset) == ("clock", CLOCK.index("t"))

    @functools.cached_property
    def _opened(self) -> Parts | None:
        roots, dtype = [self.step] if self.passes is None else [self.step, self.passes], self.step.dtype
        of_event = dependents(roots, lambda leaf: not self._is_fixed_in_a_step(leaf))
        of_state = dependents(roots, named("state"))
        shared = first_reached(roots, {x for x in of_state - of_event if x.op not in ("slot", "gather")})
        if _operations(shared) <= _WORTH_SHARING * sum(x.width for x in shared):
            return None
        places, offset = {}, 0
        for node in shared:
            place = slot("opening", offset, dtype, node.width)
            places[node] = place.ne(0) if node.dtype == "bool" else place.to(node.dtype)
            offset += node.width
        step, *passes = rewrite(roots, places)
        return Parts(concat([x.to(dtype) for x in shared]), step, passes[0] if passes else None)
