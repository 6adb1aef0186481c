"""The fused trajectory: a whole time loop in one kernel, and its exact gradient in another.

    for each event:  result = step(state, clock, noise, parameters, this event's rows of the tables)
                     result = jump(result, ...), for as long as one is pending
                     out[event.output] = result, if it has an output;  state = result, if it is kept

An output between two steps is a side step from the same state, and shares that step's `Parts.opening`.

The forward kernel keeps the state every `stretch` steps. The backward kernel takes those stretches last to first: it
runs one again, drawing the same noise and keeping what the derivative needs on a short tape, and then sweeps it back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..ir.program import Program
from ..runtime import backends
from .adjoint import Adjoint
from .backward import BackwardPass
from .forward import ForwardPass
from .recurrence import Recurrence, Variant


@dataclass(frozen=True, eq=False)
class Trajectory(Recurrence):
    """The kernels of a recurrence."""

    @functools.cached_property
    def kernels(self) -> backends.Kernels:
        return backends.Kernels(self.build)

    def variant(self, backend: str, members: int, keying: str, noise: str) -> Variant:
        lanes = backends.module(backend).lanes(self.step.dtype, members, self.widest, bool(self.layers))
        return Variant(lanes, keying, noise)

    def build(self, backend: str, variant: Variant, gradients: tuple[str, ...] | None = None) -> Program:
        """The forward program, or the backward one for the state and the inputs named in `gradients`."""
        program = Program(variant.lanes)
        if gradients is None:
            program.tiles(lambda tile: ForwardPass(self, program, variant, tile).forward())
        else:
            adjoint = self.adjoint(variant, gradients)
            sums = () if backend == "triton" else ("shared",)  # a GPU's emitter keeps sums in registers by itself
            program.tiles(lambda tile: BackwardPass(self, program, variant, tile).backward(adjoint, sums))
        return program

    @functools.cached_property
    def adjoint(self) -> Callable[[Variant, tuple[str, ...]], Adjoint]:
        return functools.cache(self._differentiate)

    def _differentiate(self, variant: Variant, gradients: tuple[str, ...]) -> Adjoint:
        opening, step, _ = self.parts(variant)
        jump = None if self.jump is None else self.jump.step
        return Adjoint(step, self.step.width, self.own_widths, gradients, jump, opening)
