"""Takes a problem from its first time to its last, by fixed steps, adaptive ones, or steps of each member's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from .adaptive import adaptive_steps, in_low_memory
from .control import Controller, resolution
from .grid import Segment
from .memberwise import Memberwise
from .problem import Problem
from .sources import Source
from .stopping import marked_advances, stopped_at_start
from .tier import Advance, Outputs, State, Tier


def advances(
    problem: Problem,
    source: Source,
    tier: Callable[[], Tier],
    tier_for: Callable[[Problem], Tier],
    most_outputs: int,
    low_memory: bool = False,
    lazy: bool = False,
) -> Iterator[Advance]:
    """The whole solve, with about `most_outputs` outputs at a time. The first output is y0.

    If `lazy`, y0 comes by itself before any step is taken. `tier` is asked afresh for each segment, and
    `tier_for` chooses one where skrock needs more stages than it started with.
    """
    request, grid = problem.request, problem.grid
    state = problem.initial_state(problem.y0, request.extra_solver_state)
    y0_apart = lazy or problem.own_times or bool(request.adaptive) or not grid.events
    if y0_apart:
        when = stopped_at_start(problem) if problem.equation.stops and not grid.events else None
        yield Advance(grid.times[0], state, state[:1], when)
    if problem.own_times:
        steps = _memberwise(problem, source, state, low_memory)
    elif request.adaptive:
        steps = (in_low_memory if low_memory else adaptive_steps)(tier, grid, _controller(problem), state)
    else:
        steps = _fixed(problem, tier, tier_for, state, most_outputs, not y0_apart, low_memory)
    yield from _with_progress(steps, grid.times) if request.progress else steps


def _fixed(
    problem: Problem,
    tier: Callable[[], Tier],
    tier_for: Callable[[Problem], Tier],
    state: State,
    most_outputs: int,
    initial: bool,
    low_memory: bool,
) -> Iterator[Advance]:
    grid, stiffness = problem.grid, problem.stiffness
    most_events = tier().most_events(grid.stretch, low_memory)
    if problem.request.progress:
        most_events = min(most_events, grid.events // 50 + 1)
    if stiffness:  # it looks after each segment, and so at the same steps on every tier
        most_events = max(grid.stretch, 8)
    segments = grid.segments(most_events, most_outputs)

    def advance(state: State, segment: Segment, initial: bool) -> tuple[State, Outputs]:
        def attempt(stages: int) -> tuple[State, Outputs]:
            chosen = tier() if stages == problem.equation.stages else tier_for(problem.with_stages(stages))
            return chosen.advance(state, segment, initial, low_memory)

        return stiffness.advance(state, segment, attempt) if stiffness else attempt(problem.equation.stages)

    if problem.marked:
        yield from marked_advances(problem, advance, state, segments, initial, most_outputs)
        return
    for segment in segments:
        state, outputs = advance(state, segment, initial)
        initial = False
        yield Advance(segment.ends[-1], state, outputs)


def _memberwise(problem: Problem, source: Source, state: State, low_memory: bool) -> Iterator[Advance]:
    controller = _controller(problem) if problem.request.adaptive else None
    states = Memberwise(problem, source).outputs(state, controller, low_memory)
    for t, reached in zip(problem.grid.times[1:], states, strict=True):
        yield Advance(t, reached, reached[:1])


def _controller(problem: Problem) -> Controller:
    request, sde = problem.request, problem.sde
    order = problem.scheme.orders["additive" if sde.additive else sde.noise_type]
    dt_min = max(request.dt_min, resolution(problem.ts.min(), problem.ts.max()))
    return Controller(request.rtol, max(request.atol, 1e-30), dt_min, order)


def _with_progress(steps: Iterator[Advance], times: np.ndarray) -> Iterator[Advance]:
    from tqdm.auto import tqdm

    span = times[-1] - times[0]
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
        for advance in steps:
            bar.update(round(100 * (advance.t - times[0]) / span) - bar.n)
            yield advance
