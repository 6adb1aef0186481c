"""The fused trajectory: the step function, traced through the user's f and g, inside one kernel's time loop."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sdekernels import (
    CLOCK,
    Node,
    Run,
    Trajectory,
    agree,
    bind,
    concat,
    dense,
    gradient_inputs,
    ordered,
    slot,
    solve,
    widen,
)

from ..integrate.grid import Grid, Segment
from ..integrate.problem import Problem
from ..integrate.sources import Counter, Source
from ..schemes import Scheme
from ..schemes.equation import Equation, Form, Step
from ..tracing.rules.reductions import total
from ..tracing.symbols import Symbol, Unfusable
from ..tracing.trace import Graphs
from ..tracing.translate import pack
from .step import State, TorchStep

MAX_STATE, MAX_NODES = 128, 6000
"""The most numbers in a member's state, and operations in its step, that are compiled into one kernel."""

_SEGMENT_WORK = 1 << 36
"""Operations in one launch: a few seconds, after which Ctrl-C and the progress bar get their turn."""

_GIVEN_NOISE = 1 << 22
"""Numbers that a Brownian object is asked for at a time."""

_trajectory = functools.lru_cache(128)(Trajectory)  # nodes are interned, so equal steps share their kernels


@functools.lru_cache(128)
def _fused(graphs: Graphs, scheme: Scheme, form: Form, size: int, noise: tuple[int, ...]) -> tuple[Trajectory, dict]:
    """The step as one graph, and a place to note which of its kernels have been checked."""
    context = graphs.context
    dtype, m = context.dtype, noise[0]

    def call(name: str, *arguments: Node) -> list[Node]:
        return bind(graphs.outputs[name], **{f"argument{n}": x for n, x in enumerate(arguments)})

    def matvec(g: Node, v: Node) -> Node:
        if g.op == "slot" and g.attr[0] == "shared":
            return dense(v, g, size, False)
        return total(context, context.map(Node.__mul__, Symbol(g, (1, size, m), 0), Symbol(v, (1, 1, m), 0)), -1).node

    widths = [size, size, size * m if form.matrix else size, size][: scheme.states]
    state = [slot("state", sum(widths[:n]), dtype, width) for n, width in enumerate(widths)]
    normals = [slot(f"noise{k}", 0, dtype, width) for k, width in enumerate(noise)]
    step = Step([slot("clock", j, dtype) for j in range(len(CLOCK))], normals)
    results = scheme.step(Equation(form, call, matvec), step, *state)
    result = concat([widen(x, width) for x, width in zip(results, widths, strict=True)])
    if len(ordered([result])) > MAX_NODES:
        raise Unfusable(f"its step has more than {MAX_NODES} operations")
    return _trajectory(result, size, noise, sum(x.width for x in context.inputs["own"].values())), {}


class FusedTrajectory:
    """Raises `Unfusable` unless one kernel can do exactly what the torch step does."""

    def __init__(self, problem: Problem, source: Source, backend: str, insisted: bool) -> None:
        self.problem, self.source, self.backend = problem, source, backend
        y0 = problem.y0
        size = y0.numel() // len(y0)
        if size > MAX_STATE:
            raise Unfusable(f"a member has {size} numbers, and at most {MAX_STATE} stay in registers")
        if problem.sde.operator is not None:
            raise Unfusable("it has a noise_operator")
        graphs, recording = problem.trace()
        self.trajectory, checked = _fused(graphs, problem.scheme, problem.form, size, problem.widths)
        self.numbers = y0.new_tensor(recording.numbers or [0.0])
        self.shared, self.own = pack(graphs.context, recording.tensors, y0)
        self.variant = self.trajectory.variant(backend, len(y0), source.keys.keying, source.mode)
        variants: list[tuple] = [(self.variant,)]
        if self._needs_gradient(y0):
            variants.append((self.variant, gradient_inputs(self.shared.requires_grad, self.own.requires_grad)))
        kernels = (self.trajectory.kernels(backend, *variant) for variant in variants)
        if backend == "triton" and not all(kernel.fits(may_spill=insisted) for kernel in kernels):
            raise Unfusable("it is too wide for the GPU's registers")
        if (backend, self.variant) not in checked:
            if not self._agrees_with_torch():
                warnings.warn("A fused kernel disagreed with torch and is not used. Please report this.", stacklevel=1)
                raise Unfusable("its kernel disagreed with torch")
            checked[backend, self.variant] = True

    def _agrees_with_torch(self) -> bool:
        """Compare one step. Its noise is the counter's, so that a Brownian object is not disturbed."""
        problem, source = self.problem, self.source
        t0, dt = float(problem.t0), problem.dt
        segment = next(Grid(np.array([t0, t0 + 2 * dt]), dt, 0.0).segments(1, 1))
        counter = Counter(self.backend, source.keys, len(problem.y0), problem.widths, problem.y0.dtype, source.place)
        with torch.no_grad():
            state = problem.initial_state(None)
            expected, _ = TorchStep(problem, counter).advance(state, segment, False, False)
            found, _ = self._advance(counter, state, segment, False)
        return agree(found[0], expected[0], problem.y0, dt)

    def _needs_gradient(self, y: Tensor) -> bool:
        return torch.is_grad_enabled() and (y.requires_grad or self.shared.requires_grad or self.own.requires_grad)

    def looks_ahead(self, state: State) -> bool:
        """Whether steps that may be thrown away are cheap, and harmless."""
        return len(state) == 1 and not self._needs_gradient(state[0])

    def most_events(self, stretch: int, low_memory: bool) -> int:
        members = len(self.problem.y0)
        most = _SEGMENT_WORK * (1 if self.backend == "numba" else 256) // (members * self.trajectory.work)
        if self.source.mode == "given":
            most = min(most, _GIVEN_NOISE // (members * sum(self.problem.widths)))
        return max(1, most // stretch) * stretch

    def advance(self, state: State, segment: Segment, initial: bool, low_memory: bool) -> tuple[State, Tensor]:
        """The state after a segment, and its outputs, after the state before it if `initial`."""
        return self._advance(self.source, state, segment, initial)

    def _advance(self, source: Source, state: State, segment: Segment, initial: bool) -> tuple[State, Tensor]:
        y, all_given = state[0], self.variant.noise == "given"
        rows = np.arange(len(segment)) if all_given else segment.sides
        unused = [self.numbers] * len(self.problem.widths)

        def given() -> Sequence[Tensor]:
            return [part.contiguous() for part in source.draw(segment, rows)] if len(rows) else unused

        events = segment.events(y.dtype, y.device, all_given, int(initial))
        outputs = segment.outputs + initial
        run = Run(
            self.backend, self.variant, source.keys, events, outputs, initial, segment.grid.stretch, self.numbers, given
        )
        flat = torch.cat([x.reshape(len(y), -1) for x in state], 1) if state[1:] else y.reshape(len(y), -1).contiguous()
        last, out = solve(self.trajectory, run, flat, self.shared, self.own)
        parts = last.split([math.prod(x.shape[1:]) for x in state], 1) if state[1:] else [last]
        return tuple([new.reshape(old.shape) for new, old in zip(parts, state, strict=True)]), out.view(
            outputs, *y.shape
        )
