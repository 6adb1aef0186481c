"""The tiers whose time loop is in Python: plain torch, and the fused step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sdekernels import DTYPES, Events, Node, Place, Pointwise, evaluator, slots, table

from ..equations.coefficients import matvec
from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Counter, Source
from ..schemes import Scheme
from ..schemes.equation import Form, Step
from ..schemes.plan import Plan

State = tuple[Tensor, ...]
Noise = Sequence[Tensor]
Stepper = Callable[[int, State], State]

_NOISE_CHUNK = 1 << 18
"""Normals drawn in one call: enough to hide the call, and few enough to stay in the cache."""


class TorchStep:
    """Runs the step function as it is."""

    def __init__(self, problem: Problem, source: Source) -> None:
        self.problem, self.source = problem, source

    def looks_ahead(self, state: State) -> bool:
        """Whether steps that may be thrown away are cheap, and harmless."""
        return False

    def most_events(self, stretch: int, low_memory: bool) -> int:
        return stretch if low_memory else 1024

    def advance(
        self, state: State, segment: Segment, initial: bool, low_memory: bool
    ) -> tuple[State, Sequence[Tensor]]:
        """The state after a segment, and its outputs, after the state before it if `initial`."""
        run = functools.partial(checkpoint, self._run, use_reentrant=False) if low_memory else self._run
        following, outputs = run(segment, *state)
        return following, [state[0], *outputs] if initial else outputs

    def _run(self, segment: Segment, *state: Tensor) -> tuple[State, list[Tensor]]:
        step, outputs = self._stepper(segment), []
        for row, (output, kept) in enumerate(zip(segment.slots.tolist(), segment.kept.tolist(), strict=True)):
            result = step(row, state)
            if output >= 0:
                outputs.append(result[0])
            if kept:
                state = result
        return state, outputs

    def _noise(self, segment: Segment, most: int = _NOISE_CHUNK) -> Callable[[int], Noise]:
        """Each event's noise, which is drawn for several events at a time."""
        chunk = max(1, most // max(1, len(self.problem.y0) * sum(self.problem.widths)))

        @functools.lru_cache(1)
        def draw(number: int) -> list[tuple[Tensor, ...]]:
            with torch._C._DisableFuncTorch():  # the noise is a constant, and its kernel needs real memory
                parts = self.source.draw(segment, np.arange(number * chunk, min((number + 1) * chunk, len(segment))))
            return list(zip(*self.problem.shaped(parts), strict=True))

        return lambda row: draw(row // chunk)[row % chunk]

    def _columns(self, segment: Segment) -> Callable[[int], Sequence[Tensor]]:
        """Each event's times as 0-d tensors. They are copies: the user's functions may write to them."""
        t0 = self.problem.t0
        return functools.cache(lambda j: table(segment.clock[:, j], t0.dtype, t0.device).unbind())

    def _stepper(self, segment: Segment) -> Stepper:
        step, equation = self.problem.scheme.step, self.problem.equation
        starts, ends = map(self._columns(segment), (0, 3))
        lengths, noise = segment.clock[:, 1:3].tolist(), self._noise(segment)

        def stepper(row: int, state: State) -> State:
            normals = self.problem.correlated(noise(row))
            return step(equation, Step((starts[row], *lengths[row], ends[row]), normals), *state)

        return stepper


class _CompiledPlan:
    """A `Plan` whose stretches are kernels. The arguments of calls (times, and noise for a matrix g) stay in torch."""

    def __init__(self, plan: Plan) -> None:
        self.state = plan.state
        self.stages: list[tuple[str | None, Callable[..., Any]]]
        self.stages = [(name, evaluator(nodes) if name else Pointwise(nodes)) for name, nodes in plan.stages]
        self.noise_users = [name for name, nodes in plan.stages if slots(nodes, "noise")]


@functools.cache
def _compiled(scheme: Scheme, form: Form, dtype: str, drawn: bool) -> _CompiledPlan:
    return _CompiledPlan(Plan(scheme, form, dtype, drawn))


class FusedStep(TorchStep):
    """Torch evaluates f and g, and each stretch of the step between them is one kernel.

    If only one stretch uses the noise, and elementwise, that kernel draws it, and it never reaches memory.
    With `gives_way`, plain torch takes over once the state requires a gradient.
    """

    def __init__(self, problem: Problem, source: Source, backend: str, gives_way: bool) -> None:
        super().__init__(problem, source)
        self.backend, self.gives_way = backend, gives_way
        self._plan = functools.partial(_compiled, problem.scheme, problem.form, DTYPES[problem.y0.dtype])
        elementwise = (
            problem.noise_shape == problem.y0.shape and not problem.sde.matrix and problem.sde.operator is None
        )
        self._draws = isinstance(source, Counter) and elementwise and self._plan(True).noise_users == [None]
        self._functions = problem.sde.functions | {"matvec": lambda g, v: (matvec(g, v),)}

    def _step(self, place: Place, row: int, time: Callable[[int], Tensor], state: State, noise: Noise) -> State:
        """`time(j)` is column j of the event's clock. With no `noise`, a kernel draws it."""
        plan, values = self._plan(not noise), [*state, *self.problem.correlated(noise)]

        def read(node: Node) -> Tensor:
            return values[node.attr[1]] if node.attr[0] == "x" else time(node.attr[1])

        for name, stage in plan.stages:
            values += self._functions[name](*stage(read)) if name else stage(place, row, values)
        return tuple([values[i] for i in plan.state])

    def _place(self, events: Events) -> Place:
        return Place(self.backend, self.source.keys, events, self.problem.y0.shape)

    def _given_noise(self, segment: Segment) -> Callable[[int], Noise]:
        """Each event's noise, or none where a kernel draws it."""
        noise = self._noise(segment, 0 if self._draws else _NOISE_CHUNK)
        drawn = ((segment.fractions == 1) & self._draws).tolist()
        return lambda row: () if drawn[row] else noise(row)

    def _stepper(self, segment: Segment) -> Stepper:
        y0, columns, noise = self.problem.y0, self._columns(segment), self._given_noise(segment)
        place = self._place(segment.events(y0.dtype, y0.device))
        in_torch = functools.cache(functools.partial(super()._stepper, segment))

        def step(row: int, state: State) -> State:
            if self.gives_way and state[0].requires_grad and torch.is_grad_enabled():
                return in_torch()(row, state)
            return self._step(place, row, lambda j: columns(j)[row], state, noise(row))

        return step
