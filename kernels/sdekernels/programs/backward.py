"""One tile's pass back over the events."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from ..ir.derivatives import named
from ..ir.graph import NARROW, Node, concat, const, rewrite, where, widen
from ..ir.program import planes_for
from .adjoint import Adjoint
from .events import Event
from .forward import ForwardPass

PLANES_AT_ONCE = 4
"""Planes of gradients that are moved together, so that a GPU waits for its memory once for all of them."""


class BackwardPass(ForwardPass):
    """Builds the backward kernel's statements for a tile."""

    def backward(self, adjoint: Adjoint, carried_sums: tuple[str, ...]) -> None:
        """Carries the cotangents of the state and of "own" throughout, and those of `carried_sums` over a stretch.

        Of those, only narrow ones: to sum a wide value over the lanes at once is quicker than to carry it.
        """
        program = self.program
        leaves = list(adjoint.summed | (adjoint.opening.summed if adjoint.opening else {}))
        own = [leaf for leaf in leaves if named("own")(leaf)]
        shared = [leaf for leaf in leaves if named(*carried_sums)(leaf) and leaf.width <= NARROW]

        def zeros(likes: Sequence[Node]) -> list[Node]:
            return [program.zeros(self.dtype, x.width) for x in likes]

        def run_stretch(done: Node, later: Node, *own_sum: Node) -> list[Node]:
            stretch = self.stretches - 1 - done
            start, length = stretch * self.stretch, self.length(stretch)

            def replay(n: Node, state: Node, *opening: Node) -> list[Node]:
                return self.replay(adjoint, Event(program, start + n), n, state, opening)

            def reverse(done: Node, later: Node, *carried: Node) -> list[Node]:
                n = length - 1 - done
                sums = dict(zip(own + shared, carried, strict=False))
                return self.reverse(adjoint, Event(program, start + n), n, later, sums, carried[len(sums) :])

            program.loop(length, replay, self.read("checkpoints", self.width, stretch, repeat=True), *self.unopened())
            program.barrier()
            earlier, *sums = program.loop(length, reverse, later, *own_sum, *zeros(shared), *self.unopened())
            for leaf, total in zip(shared, sums[len(own) :], strict=False):
                program.add_total("partial", self.partial + leaf.attr[1], total)
            if adjoint.reaches_shared:
                self.collect()
            program.barrier()
            return [earlier, *sums[: len(own)]]

        results = program.loop(self.stretches, run_stretch, self.read("d_last", self.width), *zeros(own))
        for buffer, value in zip(("d_state", "d_own"), results, strict=False):
            self.write(buffer, value)

    def planes(self, adjoint: Adjoint, part: Adjoint, n: Node) -> dict[Node, Node]:
        """Where event n of a stretch keeps, on this worker's tape, each value of the step or of its opening."""
        plane = (self.program.worker * self.stretch + n) * adjoint.tape
        offset, planes = 0 if part is adjoint else adjoint.tape - part.tape, {}
        for node in part.kept:
            planes[node] = plane + offset
            offset += planes_for(node.width)
        return planes

    def keep(self, planes: dict[Node, Node], values: Sequence[Node]) -> None:
        for plane, value in zip(planes.values(), values, strict=True):
            self.program.store_plane("tape", plane, value)

    def taped(self, planes: dict[Node, Node]) -> dict[Node, Node]:
        return {x: self.program.load_plane("tape", self.dtype, plane, x.width) for x, plane in planes.items()}

    def replay(self, adjoint: Adjoint, event: Event, n: Node, state: Node, opening: Sequence[Node]) -> list[Node]:
        """Take an event again, and fill its part of the tape. Returns the state and the opening to go on with."""

        def open_anew() -> list[Node]:
            assert self.parts.opening is not None and adjoint.opening is not None
            opening, *values = self.bound([self.parts.opening, *adjoint.opening.kept], event, state=state)
            self.program.let(opening, *values)
            self.keep(self.planes(adjoint, adjoint.opening, n), values)
            return [opening]

        if opening:
            opening = self.program.when(self.opens(event, n), open_anew, *opening)
        result, *values = self.advance(event, state, opening, adjoint.kept)
        self.keep(self.planes(adjoint, adjoint, n), values)
        return [self.following(event, state, *self.after_jumps(event, result)), *opening]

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
        width = self.recurrence.tables[self.recurrence.table_names.index(name)].width
        first = self.program.worker * self.program.integer(f"{name}_size")
        return f"d_{name}", first + self.table_row(name, event) * width + offset

    def cotangent(self, event: Event, later: Node) -> Node:
        """The cotangent of an event's result: from the events after it, and from its output."""
        visible = self.recurrence.visible
        onward = later if self.variant.noise == "drawn" else where(event.kept, later, 0)

        def with_output() -> list[Node]:
            seen = self.read("d_out", visible, event.output)
            hidden = [widen(const(0, self.dtype), self.width - visible)] if visible < self.width else []
            return [onward + concat([seen, *hidden])]

        return self.program.when(event.output >= 0, with_output, onward)[0]

    def reverse(
        self, adjoint: Adjoint, event: Event, n: Node, later: Node, sums: dict[Node, Node], opened: Sequence[Node]
    ) -> list[Node]:
        """Pull the cotangent `later` back through one event. Returns it, and then `sums` and `opened` after the event.

        `opened` is the opening's cotangent, which is summed over the events of a step and pulled back at its first.
        """
        taped, cotangent = self.taped(self.planes(adjoint, adjoint, n)), self.cotangent(event, later)
        if adjoint.jump is not None:
            own = [leaf for leaf in sums if named("own")(leaf)]
            before = taped[self.parts.step]
            cotangent, *totals = self.reverse_jumps(adjoint.jump, event, before, cotangent, *(sums[x] for x in own))
            sums = sums | dict(zip(own, totals, strict=True))
        passed = [] if self.variant.noise == "drawn" else [where(event.kept, 0, later)]  # a side step leaves the state
        results = self.pull(adjoint, event, taped, cotangent, passed, sums, opened)
        if (part := adjoint.opening) is None:
            return results

        def through_the_opening() -> list[Node]:
            earlier, *totals, cotangent = results
            taped = self.taped(self.planes(adjoint, part, n))
            pulled = self.pull(part, event, taped, cotangent, [earlier], dict(zip(sums, totals, strict=True)), [])
            return [*pulled, *self.unopened()]

        return self.program.when(self.opens(event, n), through_the_opening, *results)

    def pull(
        self,
        adjoint: Adjoint,
        event: Event,
        taped: dict[Node, Node],
        cotangent: Node,
        passed: Sequence[Node],
        sums: dict[Node, Node],
        opened: Sequence[Node],
    ) -> list[Node]:
        """Evaluate an adjoint, and add its terms: to what was `passed` for the state, to `sums` and to `opened`."""
        values = self.bound(rewrite(adjoint.roots, dict(taped)), event, cotangent=cotangent)
        value = dict(zip(adjoint.roots, values, strict=True))
        terms = {leaf: root for leaf, root in adjoint.summed.items() if leaf in sums}
        results = [sum(passed, value[adjoint.state])]
        results += [total + value[terms[leaf]] if leaf in terms else total for leaf, total in sums.items()]
        results += [total + value[root] for total, root in zip(opened, adjoint.opened, strict=True)]
        added = {adjoint.state, *terms.values(), *adjoint.opened}
        self.program.let(*results, *(value[root] for root in adjoint.roots if root not in added))
        self.add_to_memory(adjoint, event, value, terms)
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
            self.add_to_memory(adjoint, event, value, ())
            return [value[adjoint.state], *(total + value[adjoint.own["own"]] for total in own)]

        return program.loop(count, reverse, cotangent, *own)

    def add_to_memory(self, adjoint: Adjoint, event: Event, value: dict[Node, Node], carried: Container[Node]) -> None:
        """Add the `value` of each root to its gradient, but for "own" and the slots whose sums are `carried`."""
        program = self.program
        for weights, left, right in adjoint.outers:
            count = math.isqrt(left.width * right.width // weights.width)
            program.add_outer(*self.gradient_of(weights, event), value[left], value[right], count)
        for table, index, terms in adjoint.scatters:
            program.add_at(*self.gradient_of(table, event), value[index], value[terms])
        for leaf, root in adjoint.shared.items():
            if leaf not in carried:
                program.add_total(*self.gradient_of(leaf, event), value[root])
        for name, root in adjoint.own.items():
            if name != "own":
                self.add_to_row(f"d_{name}", self.table_row(name, event), value[root])

    def add_to_row(self, buffer: str, row: Node, value: Node) -> None:
        """Add to each member's part of a row, which this event may have added to already, and the next may too.

        Equal loads are one node, and are evaluated once. The index of a loop of one pass makes this load its own.
        """

        def add(zero: Node) -> None:
            self.write(buffer, self.read(buffer, value.width, row + zero) + value, row)

        self.program.loop(1, add)
        self.program.barrier()

    def collect(self) -> None:
        """Move a stretch's parameter gradients into float64, so that long solves lose nothing to rounding."""
        program = self.program

        def move(n: Node) -> None:
            planes = [self.first_plane + n * PLANES_AT_ONCE + k for k in range(PLANES_AT_ONCE)]
            totals = [
                program.load_plane("d_shared", "f64", plane)
                + program.load_plane("partial", self.dtype, plane).to("f64")
                for plane in planes
            ]
            program.let(*totals)
            for plane, total in zip(planes, totals, strict=True):
                program.store_plane("d_shared", plane, total)
                program.store_plane("partial", plane, program.zeros(self.dtype))

        program.barrier()
        program.loop(program.integer("sum_planes") // PLANES_AT_ONCE, move)
