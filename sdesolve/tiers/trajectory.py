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
    DTYPES,
    CheckFailed,
    KernelError,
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

from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Counter, Source
from ..integrate.tier import Outputs, State
from ..schemes import Scheme
from ..schemes.equation import Equation, Step
from ..tracing.graphs import Graphs, graphs_of
from ..tracing.rules.reductions import total
from ..tracing.symbols import Symbol, Unfusable
from ..tracing.trace import moved
from ..tracing.translate import pack
from .marked import marked_graphs
from .torch import TorchStep

MAX_STATE, MAX_NODES = 128, 6000
"""The most numbers in a member's state, and operations in its step, that are compiled into one kernel."""

_SEGMENT_WORK = 1 << 36
"""Operations in one launch: a few seconds, after which Ctrl-C and the progress bar get their turn."""

_GIVEN_NOISE = 1 << 22
"""Numbers that a Brownian object is asked for at a time."""

_trajectory = functools.lru_cache(128)(Trajectory)  # nodes are interned, so equal steps share their kernels


@functools.lru_cache(128)
def _fused(
    graphs: Graphs, scheme: Scheme, equation: Equation, size: int, noise: tuple[int, ...]
) -> tuple[Trajectory, dict]:
    """The step as one graph, and a place to note which of its kernels have been checked."""
    context = graphs.context
    dtype, m = context.dtype, noise[0]

    def call(name: str, *arguments: Node) -> list[Node]:
        return bind(graphs.outputs[name], **{f"argument{n}": x for n, x in enumerate(arguments)})

    def matvec(g: Node, v: Node) -> Node:
        if g.op == "slot" and g.attr[0] == "shared":
            return dense(v, g, size, False)
        return total(context, context.map(Node.__mul__, Symbol(g, (1, size, m), 0), Symbol(v, (1, 1, m), 0)), -1).node

    widths = [size, size, size * m if equation.matrix else size, size][: scheme.states]
    state = [slot("state", sum(widths[:n]), dtype, width) for n, width in enumerate(widths)]
    normals = [slot(f"noise{k}", 0, dtype, width) for k, width in enumerate(noise)]
    step = Step([slot("clock", j, dtype) for j in range(len(CLOCK))], normals)
    sde = equation.on(call, matvec)
    results = scheme.step(sde, step, *state)
    result = concat([widen(x, width) for x, width in zip(results, widths, strict=True)])
    jump = running = None
    if sde.stops or sde.jumps:
        result, jump, running = marked_graphs(sde, step, state[0], result)
    if len(ordered([result])) > MAX_NODES:
        raise Unfusable(f"its step has more than {MAX_NODES} operations")
    return _trajectory(
        result, size, noise, sum(x.width for x in context.inputs["own"].values()), jump=jump, running=running
    ), {}


class FusedTrajectory:
    """A `Tier`. Raises `Unfusable` unless one kernel can do exactly what the torch step does."""

    def __init__(self, problem: Problem, source: Source, backend: str) -> None:
        self.problem, self.source, self.backend = problem, source, backend
        y0 = problem.y0
        size = y0.numel() // len(y0)
        if size > MAX_STATE:
            raise Unfusable(f"a member has {size} numbers, and at most {MAX_STATE} stay in registers")
        if problem.sde.operator is not None:
            raise Unfusable("it has a noise_operator")
        graphs, tensors, numbers = graphs_of(problem.recordings(), DTYPES[y0.dtype], problem.sde.matrix)
        self.trajectory, checked = _fused(graphs, problem.scheme, problem.equation, size, problem.widths)
        self.numbers = y0.new_tensor(numbers or [0.0])
        self.shared, self.own = pack(graphs.context, tensors, y0)
        self.variant = self.trajectory.variant(backend, len(y0), source.keys.keying, source.mode)
        try:
            self._check_kernels(checked)
        except KernelError as error:
            raise Unfusable(str(error)) from None

    def _check_kernels(self, checked: dict) -> None:
        variants: list[tuple] = [(self.variant,)]
        if self._needs_gradient(self.problem.y0):
            variants.append((self.variant, gradient_inputs(self.shared.requires_grad, self.own.requires_grad)))
        kernels = (self.trajectory.kernels(self.backend, *variant) for variant in variants)
        insisted = self.problem.request.tier is not None
        if self.backend == "triton" and not all(kernel.fits(self.problem.y0.device, insisted) for kernel in kernels):
            raise Unfusable("it is too wide for the GPU's registers")
        if (self.backend, self.variant) not in checked:
            if not self._agrees_with_torch():
                warnings.warn("A fused kernel disagreed with torch and is not used. Please report this.", stacklevel=1)
                raise Unfusable("its kernel disagreed with torch")
            checked[self.backend, self.variant] = True

    def _agrees_with_torch(self) -> bool:
        """Compare one step, from another state than the recorded one. A Brownian object is not asked for its noise."""
        problem, source = self.problem, self.source
        y = moved(problem.y0)
        segment = next(problem.grid.segments(1, 1), None)
        if segment is None:
            return True
        counter = Counter(self.backend, source.keys, len(y), problem.widths, y.dtype, source.place)
        try:
            with torch.no_grad():
                state = problem.initial_state(y, None)
                found, found_outputs = self._launch(counter, state, segment, False)
                expected, outputs = TorchStep(problem, counter).advance(state, segment, False, False)
        except CheckFailed:
            raise Unfusable("one of its checks or branches goes another way at a nearby state") from None
        pair = (found_outputs[0], outputs[0]) if segment.outputs else (found[0], expected[0])
        return agree(*pair, y, problem.request.dt)

    def _needs_gradient(self, y: Tensor) -> bool:
        return torch.is_grad_enabled() and (y.requires_grad or self.shared.requires_grad or self.own.requires_grad)

    def looks_ahead(self, state: State) -> bool:
        return len(state) == 1 and not self._needs_gradient(state[0])

    def most_events(self, stretch: int, low_memory: bool) -> int:
        members = len(self.problem.y0)
        most = _SEGMENT_WORK * (1 if self.backend == "numba" else 256) // (members * self.trajectory.work)
        if self.source.mode == "given":
            most = min(most, _GIVEN_NOISE // (members * sum(self.problem.widths)))
        return max(1, most // stretch) * stretch

    def advance(self, state: State, segment: Segment, initial: bool, low_memory: bool) -> tuple[State, Outputs]:
        try:
            return self._launch(self.source, state, segment, initial)
        except CheckFailed:  # torch raises its own error there, or takes the branch that was not recorded
            return TorchStep(self.problem, self.source).advance(state, segment, initial, low_memory)

    def _launch(self, source: Source, state: State, segment: Segment, initial: bool) -> tuple[State, Tensor]:
        y = state[0]
        all_given = self.variant.noise == "given"
        rows = np.arange(len(segment)) if all_given else segment.sides

        def given() -> Sequence[Tensor]:
            if not len(rows):
                return [self.numbers] * len(self.problem.widths)  # which the kernel never reads
            return [part.contiguous() for part in source.draw(segment, rows)]

        events = segment.events(y.dtype, y.device, all_given, int(initial))
        outputs = segment.outputs + initial
        stretch = segment.grid.stretch
        run = Run(self.backend, self.variant, source.keys, events, outputs, initial, stretch, self.numbers, given)
        last, out = solve(self.trajectory, run, _flattened(state), self.shared, self.own)
        return _unflattened(last, state), out.view(outputs, *y.shape)


def _flattened(state: State) -> Tensor:
    """(members, width), with all that a member carries in one row."""
    rows = [x.reshape(len(state[0]), -1) for x in state]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0].contiguous()


def _unflattened(flat: Tensor, like: State) -> State:
    parts = flat.split([math.prod(x.shape[1:]) for x in like], 1) if len(like) > 1 else [flat]
    return tuple([part.reshape(x.shape) for part, x in zip(parts, like, strict=True)])
