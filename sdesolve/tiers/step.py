"""The fused step: torch evaluates f and g, and each stretch of the step between them is one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdekernels import CLOCK, DTYPES, Events, Node, Place, Pointwise, evaluator, slots

from ..equations.coefficients import matvec
from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Counter, Source
from ..integrate.tier import State
from ..schemes import Scheme
from ..schemes.equation import Equation
from ..schemes.plan import Plan
from .torch import NOISE_CHUNK, Caller, Noise, Stepper, TorchStep


@functools.cache
def _compiled(
    scheme: Scheme, equation: Equation, dtype: str, drawn: bool
) -> tuple[Plan, list[tuple[str | None, Callable[..., Any]]]]:
    """A plan, with its stretches as kernels. The arguments of calls (times, and noise for a matrix g) stay in torch."""
    plan = Plan(scheme, equation, dtype, drawn)
    return plan, [(name, evaluator(nodes) if name else Pointwise(nodes)) for name, nodes in plan.stages]


@functools.cache
def _one_kernel_uses_noise(scheme: Scheme, equation: Equation) -> bool:
    stages = Plan(scheme, equation, "f32", drawn=True).stages
    return [name for name, nodes in stages if slots(nodes, "noise")] == [None]


class FusedStep(TorchStep):
    """If only one stretch uses the noise, and elementwise, that kernel draws it, and it never reaches memory.

    With `gives_way`, plain torch takes over once the state requires a gradient.
    """

    def __init__(self, problem: Problem, source: Source, backend: str, gives_way: bool) -> None:
        super().__init__(problem, source)
        self.backend, self.gives_way = backend, gives_way
        dtype = DTYPES[problem.y0.dtype]
        self._plan = functools.cache(functools.partial(_compiled, problem.scheme, problem.equation, dtype))
        sde = problem.sde
        elementwise = problem.noise_shape == problem.y0.shape and not sde.matrix and sde.operator is None
        self._draws = (
            isinstance(source, Counter) and elementwise and _one_kernel_uses_noise(problem.scheme, problem.equation)
        )

    def _step(
        self, place: Place, row: int, time: Callable[[str], Tensor], state: State, noise: Noise, call: Caller
    ) -> State:
        """`time(name)` is a column of the event's clock. With no `noise`, a kernel draws it."""
        plan, stages = self._plan(not noise)
        values = [*state, *self.problem.correlated(noise)]

        def read(node: Node) -> Tensor:
            name, number = node.attr
            return values[number] if name == "x" else time(CLOCK[number])

        for name, stage in stages:
            if name is None:
                values += stage(place, row, values)
            elif name == "matvec":
                values.append(matvec(*stage(read)))
            else:
                values += call(name, *stage(read))
        return tuple([values[i] for i in plan.state])

    def _place(self, events: Events) -> Place:
        return Place(self.backend, self.source.keys, events, self.problem.y0.shape)

    def _given_noise(self, segment: Segment) -> Callable[[int], Noise]:
        """Each event's noise, or none where a kernel draws it."""
        noise = self._noise(segment, 0 if self._draws else NOISE_CHUNK)
        drawn = ((segment.fractions == 1) & self._draws).tolist()
        return lambda row: () if drawn[row] else noise(row)

    def _stepper(self, segment: Segment) -> Stepper:
        y0 = self.problem.y0
        place = self._place(segment.events(y0.dtype, y0.device))
        columns, noise = self._columns(segment), self._given_noise(segment)
        in_torch = functools.cache(functools.partial(super()._stepper, segment))

        def step(row: int, state: State, call: Caller) -> State:
            if self.gives_way and state[0].requires_grad and torch.is_grad_enabled():
                return in_torch()(row, state, call)
            return self._step(place, row, lambda name: columns(name)[row], state, noise(row), call)

        return step
