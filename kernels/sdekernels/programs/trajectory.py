"""The fused trajectory: a whole time loop in one kernel, and its exact gradient in another.

    for each event:  result = step(state, clock, noise, parameters, this event's rows of the tables)
                     result = jump(result, ...), for as long as one is pending
                     out[event.output] = result, if it has an output;  state = result, if it is kept

The forward kernel keeps the state every `stretch` steps. The backward kernel takes those stretches last to first: it
runs one again, drawing the same noise and keeping what the derivative needs on a short tape, and then sweeps it back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.derivatives import named
from ..ir.graph import Node, all_checks, any_lane, at_most, bind, concat, const, ordered, rewrite, where, widen
from ..ir.program import Program
from ..runtime import backends
from .adjoint import Adjoint
from .events import Event
from .jumps import Jump, JumpLoop, step_chances
from .layout import MemberTile


class Variant(NamedTuple):
    """What a kernel is specialised to. `noise` is "drawn", "given", or "mixed" if only side steps' noise is given."""

    lanes: int
    keying: str
    noise: str


class Table(NamedTuple):
    """Each event reads one row of it. It is (rows, width), or (rows, members, width) if members have their `own`."""

    width: int
    own: bool


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Kernels for the recurrence state <- `step`, a graph over these slots:

    "state"; "clock"; "noise0", "noise1", ..., as wide as `noise` says; "numbers" (constants); "shared" (parameters
    of all members); "own" (each member's parameters, `own` wide); and "table0", "table1", ..., as `tables` says.
    There are also "chances", two uniform numbers, and "kept", which is false in a side step.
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
    def kernels(self) -> backends.Kernels:
        return backends.Kernels(self.build)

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
        nodes = ordered(self.graphs)
        return 40 * sum(self.noise) + sum(x.args[1].width if x.op == "dense" else x.width for x in nodes if x.args)

    @functools.cached_property
    def widest(self) -> int:
        """The width of the widest value that a lane holds."""
        in_memory = named("shared", *(name for name in self.table_names if name not in self.own_widths))
        return max(x.width for x in ordered(self.graphs) if not in_memory(x))

    def variant(self, backend: str, members: int, keying: str, noise: str) -> Variant:
        return Variant(backends.module(backend).lanes(self.step.dtype, members, self.widest), keying, noise)

    def build(self, backend: str, variant: Variant, gradients: tuple[str, ...] | None = None) -> Program:
        """The forward program, or the backward one for the state and the inputs named in `gradients`."""
        program = Program(variant.lanes)
        if gradients is None:
            program.tiles(lambda tile: _Pass(self, program, variant, tile).forward())
        else:
            program.tiles(lambda tile: _BackwardPass(self, program, variant, tile).backward(self.adjoint(gradients)))
        return program

    @functools.cached_property
    def adjoint(self) -> Callable[[tuple[str, ...]], Adjoint]:
        jump = None if self.jump is None else self.jump.step
        return functools.cache(functools.partial(Adjoint, self.step, self.own_widths, jump=jump))


class _Pass:
    """Builds one tile's pass over the events."""

    def __init__(self, trajectory: Trajectory, program: Program, variant: Variant, number: Node) -> None:
        self.trajectory, self.program, self.variant = trajectory, program, variant
        self.dtype, self.width = trajectory.step.dtype, trajectory.step.width
        self.tile = MemberTile(program, number, variant.keying)
        self.count, self.stretch = program.integer("count"), program.integer("stretch")
        self.stretches = (self.count + self.stretch - 1) // self.stretch
        self.own = self.read("own", trajectory.own, repeat=True) if trajectory.own else const(0, self.dtype)
        program.let(self.own, *self.tile.identity())

    def read(self, buffer: str, width: int, page: Node | int = 0, repeat: bool = False) -> Node:
        return self.program.load_rows(buffer, self.dtype, self.tile.rows(width, page, repeat), width)

    def write(self, buffer: str, value: Node, page: Node | int = 0) -> None:
        self.program.store_rows(buffer, self.tile.rows(value.width, page), value)

    def length(self, stretch: Node) -> Node:
        return at_most(self.count - stretch * self.stretch, self.stretch)

    def table_row(self, name: str, event: Event) -> Node:
        names = self.trajectory.table_names
        return self.program.load("table_rows", "i64", event.row * len(names) + names.index(name))

    def table(self, name: str, table: Table, event: Event) -> Node | Callable[[int, int], Node]:
        row = self.table_row(name, event)
        if table.own:
            return self.read(name, table.width, row, repeat=True)
        return lambda offset, width: self.program.load(name, self.dtype, row * table.width + offset, width)

    def bound(self, roots: Sequence[Node], event: Event, **inputs: Node) -> list[Node]:
        tables = zip(self.trajectory.table_names, self.trajectory.tables, strict=True)
        return bind(
            roots,
            clock=lambda column, _: event.clock(self.dtype, column),
            numbers=functools.partial(self.program.load, "numbers", self.dtype),
            shared=functools.partial(self.program.load, "shared", self.dtype),
            own=self.own,
            kept=event.kept,
            **{name: self.table(name, table, event) for name, table in tables},
            **inputs,
        )

    def advance(self, event: Event, state: Node, also: Sequence[Node] = ()) -> list[Node]:
        """The step's result, before any jumps, and the values of `also`."""
        widths = list(enumerate(self.trajectory.noise))

        def given() -> list[Node]:
            return [self.read(f"given{k}", width, event.given, repeat=True) for k, width in widths]

        def drawn() -> list[Node]:
            return [self.tile.normals(event.step, event.stream + k, width, self.dtype) for k, width in widths]

        noise = given() if self.variant.noise == "given" else drawn()
        if self.variant.noise == "mixed":
            noise = self.program.when(event.given >= 0, given, *noise)
        parts = {f"noise{k}": part for k, part in enumerate(noise)}
        chances = self.tile.chances(event.step, event.stream + self.trajectory.chance_stream, self.dtype)
        results = self.bound([self.trajectory.step, *also], event, state=state, chances=chances, **parts)
        self.program.let(*results)
        return results

    def jump_loop(self, event: Event) -> JumpLoop:
        assert self.trajectory.jump is not None
        bound = functools.partial(self.bound, event=event)
        return JumpLoop(self.trajectory.jump, self.program, self.tile, event, bound)

    def after_jumps(self, event: Event, result: Node, *failed: Node) -> list[Node]:
        if self.trajectory.jump is None:
            return [result, *failed]
        return self.jump_loop(event).run(result, *failed)[1:]

    def following(self, event: Event, state: Node, result: Node) -> Node:
        """The state to go on from."""
        return result if self.variant.noise == "drawn" else where(event.kept, result, state)

    def take(self, event: Event, state: Node, *failed: Node) -> list[Node]:
        """An event's result, and `failed` after it. A tile whose members have all stopped computes nothing."""

        def work() -> list[Node]:
            result, *passed = self.advance(event, state, [] if passes is None else [passes])
            flags = [where(now, before, 1) for now, before in zip(passed, failed, strict=True)]
            return self.after_jumps(event, result, *flags)

        passes, running = self.trajectory.passes, self.trajectory.running
        if running is None:
            return work()
        return self.program.when(any_lane(bind([running], state=state)[0]), work, state, *failed)

    def forward(self) -> None:
        """With checks, a second value is carried beside the state: 1 for a member that has failed one, or else 0."""
        program, visible = self.program, self.trajectory.visible
        checks = [] if self.trajectory.passes is None else [self.trajectory.passes]

        def run_stretch(stretch: Node, first: Node, *failed: Node) -> list[Node]:
            def step(n: Node, state: Node, *failed: Node) -> list[Node]:
                event = Event(program, stretch * self.stretch + n)
                result, *flags = self.take(event, state, *failed)
                program.when(event.output >= 0, lambda: self.write("out", result[:visible], event.output))
                return [self.following(event, state, result), *flags]

            program.when(program.integer("keep").ne(0), lambda: self.write("checkpoints", first, stretch))
            return program.loop(self.length(stretch), step, first, *failed)

        first = self.read("state", self.width, repeat=True)
        results = program.loop(self.stretches, run_stretch, first, *(program.zeros(self.dtype) for _ in checks))
        for buffer, value in zip(("last", "failed"), results, strict=False):
            self.write(buffer, value)


class _BackwardPass(_Pass):
    """Builds one tile's pass back over the events."""

    def backward(self, adjoint: Adjoint) -> None:
        """Carries the state's cotangent and that of "own" throughout, and those of "shared" over a stretch."""
        program = self.program
        shared = {leaf: x for leaf, x in adjoint.shared.items() if named("shared")(leaf)}
        own = [adjoint.own["own"]] if "own" in adjoint.own else []

        def run_stretch(done: Node, *carried: Node) -> list[Node]:
            stretch = self.stretches - 1 - done
            start, length = stretch * self.stretch, self.length(stretch)

            def replay(n: Node, state: Node) -> list[Node]:
                event = Event(program, start + n)
                result, *values = self.advance(event, state, adjoint.kept)
                for plane, value in zip(self.planes(adjoint, n), values, strict=True):
                    program.store_plane("tape", plane, value)
                return [self.following(event, state, *self.after_jumps(event, result))]

            def reverse(done: Node, later: Node, *sums: Node) -> list[Node]:
                n = length - 1 - done
                running = list(zip([*own, *shared.values()], sums, strict=True))
                return self.reverse(adjoint, Event(program, start + n), n, later, running)

            program.loop(length, replay, self.read("checkpoints", self.width, stretch, repeat=True))
            program.barrier()
            zeros = [program.zeros(self.dtype, x.width) for x in shared.values()]
            results = program.loop(length, reverse, *carried, *zeros)
            for leaf, total in zip(shared, results[len(carried) :], strict=True):
                program.add_total("partial", self.partial + leaf.attr[1], total)
            if adjoint.reaches_shared:
                self.collect()
            program.barrier()
            return results[: len(carried)]

        zeros = [program.zeros(self.dtype, x.width) for x in own]
        results = program.loop(self.stretches, run_stretch, self.read("d_last", self.width), *zeros)
        for buffer, value in zip(("d_state", "d_own"), results, strict=False):
            self.write(buffer, value)

    def planes(self, adjoint: Adjoint, n: Node) -> list[Node]:
        """Where step n of a stretch keeps each value on this worker's tape."""
        start = (self.program.worker * self.stretch + n) * adjoint.tape
        return [start + sum(x.width for x in adjoint.kept[:k]) for k in range(len(adjoint.kept))]

    @property
    def first_plane(self) -> Node:
        """Where this worker's gradients of "shared" start, in planes."""
        return self.program.worker * self.program.integer("sum_planes")

    @property
    def partial(self) -> Node:
        """The same place, in numbers."""
        return self.first_plane * self.program.lanes

    def gradient_of(self, leaf: Node, event: Event) -> tuple[str, Node]:
        """The buffer and the place where this worker sums the gradient of a slot that all members share."""
        name, offset = leaf.attr
        if name == "shared":
            return "partial", self.partial + offset
        width = self.trajectory.tables[self.trajectory.table_names.index(name)].width
        first = self.program.worker * self.program.integer(f"{name}_size")
        return f"d_{name}", first + self.table_row(name, event) * width + offset

    def cotangent(self, event: Event, later: Node) -> Node:
        """The cotangent of an event's result: from the events after it, and from its output."""
        visible = self.trajectory.visible
        onward = later if self.variant.noise == "drawn" else where(event.kept, later, 0)

        def with_output() -> list[Node]:
            seen = self.read("d_out", visible, event.output)
            hidden = [widen(const(0, self.dtype), self.width - visible)] if visible < self.width else []
            return [onward + concat([seen, *hidden])]

        return self.program.when(event.output >= 0, with_output, onward)[0]

    def reverse(
        self, adjoint: Adjoint, event: Event, n: Node, later: Node, running: Sequence[tuple[Node, Node]]
    ) -> list[Node]:
        """Pull the cotangent `later` back through one event. `running` pairs roots of the adjoint with their sums."""
        program = self.program
        places = zip(adjoint.kept, self.planes(adjoint, n), strict=True)
        taped = {x: program.load_plane("tape", self.dtype, plane, x.width) for x, plane in places}
        cotangent, totals = self.cotangent(event, later), [total for _, total in running]
        if adjoint.jump is not None:
            own = int("own" in adjoint.own)  # its running sum comes first
            before = taped[self.trajectory.step]
            cotangent, *totals[:own] = self.reverse_jumps(adjoint.jump, event, before, cotangent, *totals[:own])
        values = self.bound(rewrite(adjoint.roots, taped), event, cotangent=cotangent)
        value = dict(zip(adjoint.roots, values, strict=True))
        earlier = value[adjoint.state]
        if self.variant.noise != "drawn":
            earlier += where(event.kept, 0, later)
        results = [earlier, *(total + value[root] for (root, _), total in zip(running, totals, strict=True))]
        summed = {adjoint.state, *(root for root, _ in running)}
        program.let(*results, *(value[root] for root in adjoint.roots if root not in summed))
        self.add_to_memory(adjoint, event, value, "shared")
        return results

    def reverse_jumps(self, adjoint: Adjoint, event: Event, before: Node, cotangent: Node, *own: Node) -> list[Node]:
        """Pull a cotangent back through the jumps from the state `before`. Each state on the way is computed again."""
        program, jumps = self.program, self.jump_loop(event)
        count, _ = jumps.run(before)

        def reverse(done: Node, later: Node, *own: Node) -> list[Node]:
            number = count - 1 - done
            _, state = jumps.run(before, most=number)
            values = jumps.at(number, adjoint.roots, state=state, cotangent=later)
            value = dict(zip(adjoint.roots, values, strict=True))
            program.let(*values)
            self.add_to_memory(adjoint, event, value)
            return [value[adjoint.state], *(total + value[adjoint.own["own"]] for total in own)]

        return program.loop(count, reverse, cotangent, *own)

    def add_to_memory(self, adjoint: Adjoint, event: Event, value: dict[Node, Node], *carried: str) -> None:
        """Add the `value` of each root to its gradient, but for "own" and the inputs whose sums are `carried`."""
        program = self.program
        for weights, left, right in adjoint.outers:
            program.add_outer(*self.gradient_of(weights, event), value[left], value[right])
        for table, index, terms in adjoint.scatters:
            program.add_at(*self.gradient_of(table, event), value[index], value[terms])
        for leaf, root in adjoint.shared.items():
            if not named(*carried)(leaf):
                program.add_total(*self.gradient_of(leaf, event), value[root])
        for name, root in adjoint.own.items():
            if name != "own":
                row = self.table_row(name, event)
                self.write(f"d_{name}", self.read(f"d_{name}", root.width, row) + value[root], row)
                program.barrier()  # the next event may add to the same row

    def collect(self) -> None:
        """Move a stretch's parameter gradients into float64, so that long solves lose nothing to rounding."""
        program = self.program

        def move(n: Node) -> None:
            plane = self.first_plane + n
            partial = program.load_plane("partial", self.dtype, plane)
            program.store_plane("d_shared", plane, program.load_plane("d_shared", "f64", plane) + partial.to("f64"))
            program.store_plane("partial", plane, program.zeros(self.dtype))

        program.loop(program.integer("sum_planes"), move)
