"""The fused trajectory: a whole time loop in one kernel, and its exact gradient in another.

The forward kernel keeps the state every `stretch` steps. The backward kernel takes those stretches last to first: it
runs one again, drawing the same noise and keeping what the derivative needs on a short tape, and then sweeps it back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.derivatives import cotangent_of, named, vjp
from ..ir.graph import Node, at_most, bind, concat, const, ordered, rewrite, slot, where, widen
from ..ir.program import Program
from ..runtime import backends
from .events import Event
from .layout import MemberTile


class Variant(NamedTuple):
    """What a kernel is specialised to. `noise` is "drawn", "given", or "mixed" if only side steps' noise is given."""

    lanes: int
    each: bool
    noise: str


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Kernels for the recurrence state <- `step`, a graph over these slots:

    "state"; "clock"; "noise0", "noise1", ..., as wide as `noise` says; "numbers" (constants); "shared" (parameters
    of all members); and "own" (each member's parameters, `own` wide). Outputs are the state's first `visible` numbers.
    """

    step: Node
    visible: int
    noise: tuple[int, ...]
    own: int

    @functools.cached_property
    def kernels(self) -> backends.Kernels:
        return backends.Kernels(self.build)

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many operations a member's step takes."""
        nodes = ordered([self.step])
        return 40 * sum(self.noise) + sum(x.args[1].width if x.op == "dense" else x.width for x in nodes if x.args)

    @functools.cached_property
    def widest(self) -> int:
        return max(x.width for x in ordered([self.step]) if x.args or not named("shared")(x))

    def variant(self, backend: str, members: int, each: bool, noise: str) -> Variant:
        return Variant(backends.module(backend).lanes(self.step.dtype, members, self.widest), each, noise)

    def build(self, backend: str, variant: Variant, gradients: tuple[str, ...] | None = None) -> Program:
        """The forward program, or the backward one for the state and the inputs named in `gradients`."""
        program = Program(variant.lanes)
        if gradients is None:
            program.tiles(lambda tile: _Sweep(self, program, variant, tile).forward())
        else:
            program.tiles(lambda tile: _Sweep(self, program, variant, tile).backward(self.adjoint(gradients)))
        return program

    @functools.cached_property
    def adjoint(self) -> Callable[[tuple[str, ...]], _Adjoint]:
        return functools.cache(functools.partial(_Adjoint, self))


class _Adjoint:
    """A step's derivative, in terms of the slot "cotangent" and of `kept`: the forward values that go on the tape."""

    def __init__(self, trajectory: Trajectory, gradients: tuple[str, ...]) -> None:
        step = trajectory.step
        pullback = vjp([step], [slot("cotangent", 0, step.dtype, step.width)], named("state", *gradients))
        self.state = cotangent_of(slot("state", 0, step.dtype, step.width), pullback.leaves)
        self.own = (
            [cotangent_of(slot("own", 0, step.dtype, trajectory.own), pullback.leaves)] if "own" in gradients else []
        )
        self.shared = {leaf: x for leaf, x in pullback.leaves.items() if named("shared")(leaf)}
        self.outers = [(weights.attr[1], left, right) for weights, left, right in pullback.outers]
        self.roots = [self.state, *self.own, *self.shared.values(), *(x for outer in self.outers for x in outer[1:])]
        moving: set[Node] = set()
        for node in ordered([step, *self.roots]):
            drawn = node.op == "slot" and node.attr[0].startswith(("state", "noise"))
            if drawn or any(arg in moving for arg in node.args):
                moving.add(node)
        forward = set(ordered([step]))
        stored = {x for x in moving if x.real and x.op != "gather" and (x in forward or x.op == "slot")}
        reached = [*self.roots, *(arg for node in ordered(self.roots, stored) for arg in node.args)]
        self.kept = list(dict.fromkeys(x for x in reached if x in stored))
        self.tape = sum(x.width for x in self.kept)


class _Sweep:
    """Builds one tile's pass over the events."""

    def __init__(self, trajectory: Trajectory, program: Program, variant: Variant, number: Node) -> None:
        self.trajectory, self.program, self.variant = trajectory, program, variant
        self.dtype, self.width = trajectory.step.dtype, trajectory.step.width
        self.tile = MemberTile(program, number, variant.each)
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

    def bound(self, roots: Sequence[Node], event: Event, **inputs: Node) -> list[Node]:
        return bind(
            roots,
            clock=lambda column, _: event.clock(self.dtype, column),
            numbers=functools.partial(self.program.load, "numbers", self.dtype),
            shared=functools.partial(self.program.load, "shared", self.dtype),
            own=self.own,
            **inputs,
        )

    def advance(self, event: Event, state: Node, kept: Sequence[Node] = ()) -> list[Node]:
        """The state to go on from, the step's result, and the values of `kept`."""
        widths = list(enumerate(self.trajectory.noise))

        def given() -> list[Node]:
            return [self.read(f"given{k}", width, event.given, repeat=True) for k, width in widths]

        def drawn() -> list[Node]:
            return [self.tile.normals(event.step, event.stream + k, width, self.dtype) for k, width in widths]

        noise = given() if self.variant.noise == "given" else drawn()
        if self.variant.noise == "mixed":
            noise = self.program.when(event.given >= 0, given, *noise)
        parts = {f"noise{k}": part for k, part in enumerate(noise)}
        result, *values = self.bound([self.trajectory.step, *kept], event, state=state, **parts)
        self.program.let(result, *values)
        return [result if self.variant.noise == "drawn" else where(event.kept, result, state), result, *values]

    def forward(self) -> None:
        program = self.program

        def run_stretch(stretch: Node, first: Node) -> list[Node]:
            def step(n: Node, state: Node) -> list[Node]:
                event = Event(program, stretch * self.stretch + n)
                state, result = self.advance(event, state)
                program.when(
                    event.output >= 0, lambda: self.write("out", result[: self.trajectory.visible], event.output)
                )
                return [state]

            program.when(program.integer("keep").ne(0), lambda: self.write("checkpoints", first, stretch))
            return program.loop(self.length(stretch), step, first)

        self.write("last", *program.loop(self.stretches, run_stretch, self.read("state", self.width, repeat=True)))

    def backward(self, adjoint: _Adjoint) -> None:
        program = self.program

        def run_stretch(done: Node, *carried: Node) -> list[Node]:
            stretch = self.stretches - 1 - done
            start, length = stretch * self.stretch, self.length(stretch)

            def replay(n: Node, state: Node) -> list[Node]:
                state, _, *values = self.advance(Event(program, start + n), state, adjoint.kept)
                for plane, value in zip(self.planes(adjoint, n), values, strict=True):
                    program.store_plane("tape", plane, value)
                return [state]

            def reverse(n: Node, *carried: Node) -> list[Node]:
                return self.reverse(adjoint, Event(program, start + length - 1 - n), length - 1 - n, *carried)

            program.loop(length, replay, self.read("checkpoints", self.width, stretch, repeat=True))
            program.barrier()
            zeros = [program.zeros(self.dtype, x.width) for x in adjoint.shared.values()]
            results = program.loop(length, reverse, *carried, *zeros)
            if adjoint.shared or adjoint.outers:
                self.collect(adjoint, results[len(carried) :])
            program.barrier()
            return results[: len(carried)]

        own = [program.zeros(self.dtype, x.width) for x in adjoint.own]
        results = program.loop(self.stretches, run_stretch, self.read("d_last", self.width), *own)
        for buffer, value in zip(("d_state", "d_own"), results, strict=False):
            self.write(buffer, value)

    def planes(self, adjoint: _Adjoint, n: Node) -> list[Node]:
        """Where step n of a stretch keeps each value on this worker's tape."""
        start = (self.program.worker * self.stretch + n) * adjoint.tape
        return [start + sum(x.width for x in adjoint.kept[:k]) for k in range(len(adjoint.kept))]

    @property
    def sums(self) -> Node:
        """The first plane of this worker's parameter gradients."""
        return self.program.worker * self.program.integer("sum_planes")

    def reverse(self, adjoint: _Adjoint, event: Event, n: Node, later: Node, *sums: Node) -> list[Node]:
        """Pull the cotangent `later` back through one event, and add to the parameters' running `sums`."""
        program, visible, sides = self.program, self.trajectory.visible, self.variant.noise != "drawn"
        cotangent = where(event.kept, later, 0) if sides else later

        def with_output() -> list[Node]:
            seen = self.read("d_out", visible, event.output)
            hidden = [widen(const(0, self.dtype), self.width - visible)] if visible < self.width else []
            return [cotangent + concat([seen, *hidden])]

        (total,) = program.when(event.output >= 0, with_output, cotangent)
        places = zip(adjoint.kept, self.planes(adjoint, n), strict=True)
        taped = {x: program.load_plane("tape", self.dtype, plane, x.width) for x, plane in places}
        earlier, *values = self.bound(rewrite(adjoint.roots, taped), event, cotangent=total)
        results = [earlier + where(event.kept, 0, later) if sides else earlier]
        results += [old + new for old, new in zip(sums, values, strict=False)]
        factors = values[len(sums) :]
        program.let(*results, *factors)
        for (offset, _, _), left, right in zip(adjoint.outers, factors[::2], factors[1::2], strict=True):
            program.add_outer("partial", self.sums * program.lanes + offset, left, right)
        return results

    def collect(self, adjoint: _Adjoint, sums: Sequence[Node]) -> None:
        """Move a stretch's parameter gradients into float64, so that long solves lose nothing to rounding."""
        program = self.program
        for leaf, value in zip(adjoint.shared, sums, strict=True):
            program.add_total("partial", self.sums * program.lanes + leaf.attr[1], value)

        def move(n: Node) -> None:
            plane = self.sums + n
            total = program.load_plane("d_shared", "f64", plane) + program.load_plane("partial", self.dtype, plane).to(
                "f64"
            )
            program.store_plane("d_shared", plane, total)
            program.store_plane("partial", plane, program.zeros(self.dtype))

        program.loop(program.integer("sum_planes"), move)
