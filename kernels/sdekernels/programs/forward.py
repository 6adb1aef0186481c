"""One tile's pass over the events."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.graph import Node, any_lane, at_least, at_most, bind, const, where
from ..ir.program import Program
from .events import Event
from .jumps import JumpLoop
from .layout import MemberTile
from .recurrence import Recurrence, Table, Variant


class ForwardPass:
    """Builds the forward kernel's statements for a tile."""

    def __init__(self, recurrence: Recurrence, program: Program, variant: Variant, number: Node) -> None:
        self.recurrence, self.program, self.variant = recurrence, program, variant
        self.dtype, self.width = recurrence.step.dtype, recurrence.step.width
        self.parts = recurrence.parts(variant)
        self.tile = MemberTile(program, number, variant.keying)
        self.count, self.stretch = program.integer("count"), program.integer("stretch")
        self.stretches = (self.count + self.stretch - 1) // self.stretch
        self.own = self.read("own", recurrence.own, repeat=True) if recurrence.own else const(0, self.dtype)
        self.fixed: dict[str, Any] = {
            name: functools.partial(program.load, name, self.dtype) for name in ("numbers", "shared")
        }
        self.fixed["own"] = self.own
        program.let(self.own, *self.tile.identity(), *bind(recurrence.invariants, **self.fixed))

    def read(self, buffer: str, width: int, page: Node | int = 0, repeat: bool = False) -> Node:
        return self.program.load_rows(buffer, self.dtype, self.tile.rows(width, page, repeat), width)

    def write(self, buffer: str, value: Node, page: Node | int = 0) -> None:
        self.program.store_rows(buffer, self.tile.rows(value.width, page), value)

    def length(self, stretch: Node) -> Node:
        return at_most(self.count - stretch * self.stretch, self.stretch)

    def table_row(self, name: str, event: Event) -> Node:
        names = self.recurrence.table_names
        return self.program.load("table_rows", "i64", event.row * len(names) + names.index(name))

    def table(self, name: str, table: Table, event: Event) -> Node | Callable[[int, int], Node]:
        row = self.table_row(name, event)
        if table.own:
            return self.read(name, table.width, row, repeat=True)
        return lambda offset, width: self.program.load(name, self.dtype, row * table.width + offset, width)

    def bound(self, roots: Sequence[Node], event: Event, **inputs: Node) -> list[Node]:
        tables = zip(self.recurrence.table_names, self.recurrence.tables, strict=True)
        return bind(
            roots,
            clock=lambda column, _: event.clock(self.dtype, column),
            kept=event.kept,
            **{name: self.table(name, table, event) for name, table in tables},
            **self.fixed,
            **inputs,
        )

    def opens(self, event: Event, n: Node) -> Node:
        """Whether event n of a stretch is the first there to start from its state."""
        return n.eq(0) | Event(self.program, at_least(event.row - 1, 0)).kept

    def unopened(self) -> list[Node]:
        """First values for the loop variables that carry the opening: one, or none."""
        return [] if self.parts.opening is None else [self.program.zeros(self.dtype, self.parts.opening.width)]

    def open(self, event: Event, n: Node, state: Node, old: Sequence[Node]) -> list[Node]:
        """The opening that event n of a stretch reads, if the step has one."""
        opening = self.parts.opening
        if opening is None:
            return []
        return self.program.when(self.opens(event, n), lambda: self.bound([opening], event, state=state), *old)

    def advance(self, event: Event, state: Node, opening: Sequence[Node], also: Sequence[Node]) -> list[Node]:
        """The step's result, before any jumps, and the values of `also`."""
        widths = list(enumerate(self.recurrence.noise))

        def given() -> list[Node]:
            return [self.read(f"given{k}", width, event.given, repeat=True) for k, width in widths]

        def drawn() -> list[Node]:
            return [self.tile.normals(event.step, event.stream + k, width, self.dtype) for k, width in widths]

        noise = given() if self.variant.noise == "given" else drawn()
        if self.variant.noise == "mixed":
            noise = self.program.when(event.given >= 0, given, *noise)
        parts = {f"noise{k}": part for k, part in enumerate(noise)}
        parts |= zip(["opening"], opening, strict=False)
        chances = self.tile.chances(event.step, event.stream + self.recurrence.chance_stream, self.dtype)
        results = self.bound([self.parts.step, *also], event, state=state, chances=chances, **parts)
        self.program.let(*results)
        return results

    def jump_loop(self, event: Event) -> JumpLoop:
        assert self.recurrence.jump is not None
        bound = functools.partial(self.bound, event=event)
        return JumpLoop(self.recurrence.jump, self.program, self.tile, event, bound)

    def after_jumps(self, event: Event, result: Node, *failed: Node) -> list[Node]:
        if self.recurrence.jump is None:
            return [result, *failed]
        return self.jump_loop(event).run(result, *failed)[1:]

    def following(self, event: Event, state: Node, result: Node) -> Node:
        """The state to go on from."""
        return result if self.variant.noise == "drawn" else where(event.kept, result, state)

    def take(self, event: Event, state: Node, opening: Sequence[Node], *failed: Node) -> list[Node]:
        """An event's result, and `failed` after it. A tile whose members have all stopped computes nothing."""

        def work() -> list[Node]:
            result, *passed = self.advance(event, state, opening, [] if passes is None else [passes])
            flags = [where(now, before, 1) for now, before in zip(passed, failed, strict=True)]
            return self.after_jumps(event, result, *flags)

        passes, running = self.parts.passes, self.recurrence.running
        if running is None:
            return work()
        return self.program.when(any_lane(bind([running], state=state)[0]), work, state, *failed)

    def forward(self) -> None:
        """With checks, a second value is carried beside the state: 1 for a member that has failed one, or else 0."""
        program, visible = self.program, self.recurrence.visible
        checks = [] if self.recurrence.passes is None else [self.recurrence.passes]

        def run_stretch(stretch: Node, first: Node, *failed: Node) -> list[Node]:
            def step(n: Node, state: Node, *carried: Node) -> list[Node]:
                event = Event(program, stretch * self.stretch + n)
                opening = self.open(event, n, state, carried[len(failed) :])
                result, *flags = self.take(event, state, opening, *carried[: len(failed)])
                program.when(event.output >= 0, lambda: self.write("out", result[:visible], event.output))
                return [self.following(event, state, result), *flags, *opening]

            program.when(program.integer("keep").ne(0), lambda: self.write("checkpoints", first, stretch))
            return program.loop(self.length(stretch), step, first, *failed, *self.unopened())[: 1 + len(failed)]

        first = self.read("state", self.width, repeat=True)
        results = program.loop(self.stretches, run_stretch, first, *(program.zeros(self.dtype) for _ in checks))
        for buffer, value in zip(("last", "failed"), results, strict=False):
            self.write(buffer, value)
