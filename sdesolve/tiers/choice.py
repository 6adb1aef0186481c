"""Picks the fastest tier that is exactly right, from the problem alone: never from a timing or from what is cached."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sdekernels import DTYPES, backend_for

from ..checks import transformed
from ..integrate.problem import Problem
from ..integrate.sources import Source
from ..integrate.tier import Tier
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from ..tracing.timed.split import PRODUCTS
from .cuda_graph.replayed import ReplayedStep, repays_replay
from .cuda_graph.scripted import ScriptedSteps, repays_script
from .step import FusedStep
from .torch import TorchStep
from .trajectory import FusedTrajectory, function_obstacles, plain_obstacles

_FEW_STEPS, _LITTLE_WORK = 64, 1 << 24
"""A solve with fewer steps, and fewer state numbers over all its steps, does not repay a compile of its own."""

_FEW_REPEATED_STEPS = 8
"""The same for a solve with a gradient or a network."""

_ADAPTIVE_STEPS = 1000
"""What an adaptive solve is expected to take, at least."""

_SMALL_STATE = 1 << 17
"""Below this many numbers, an autograd function in Python costs more than a fused step saves."""


@dataclass(frozen=True)
class Explanation:
    """How a solve runs. `tier` is "trajectory", "step" or "torch", and `backend` is "numba", "triton" or "torch".

    `obstacles` are all that keep it from being one kernel, each with its file and line if it has one.
    """

    tier: str
    backend: str
    method: str
    reason: str
    obstacles: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = "in torch" if self.tier == "torch" else f"as a fused {self.tier} on {self.backend}"
        return f"{self.method} runs {where}: {self.reason}."


def parameters_of(sde: Any) -> Iterable[Tensor]:
    """An SDE's parameters. A module that has skipped `super().__init__()` has none."""
    return sde.parameters() if isinstance(sde, torch.nn.Module) and "_parameters" in vars(sde) else ()


def _needs_gradient(problem: Problem) -> bool:
    """As far as can be seen before f runs. A tensor that f closes over shows after the first step."""
    if not torch.is_grad_enabled():
        return False
    return problem.y0.requires_grad or any(x.requires_grad for x in parameters_of(problem.request.sde))


def _needs_torch(problem: Problem, backend: str | None) -> str | None:
    y = problem.y0
    if problem.request.backend == "torch":
        return "backend='torch' was asked for"
    if backend is None:
        return f"there are no kernels for {y.device.type} here"
    if y.dtype not in DTYPES:
        return f"there are no kernels for {y.dtype}"
    if transformed(y):
        return "torch.func, forward-mode autograd, torch.compile or a tensor subclass must see each operation"
    if problem.own_times:
        return "members have times of their own"
    return None if y.numel() else "the state is empty"


def choose(problem: Problem, source: Source, note: Callable[[Tier], None] | None = None) -> tuple[Tier, Explanation]:
    """A named back end or tier runs or raises. Choosing again takes in any change to the SDE since.

    `note` is shown the tier while the problem still has its recordings.
    """
    try:
        tier, explanation = _choose(problem, source)
        if note is not None:
            note(tier)
        return tier, explanation
    finally:
        problem.trials.forget()


def _choose(problem: Problem, source: Source) -> tuple[Tier, Explanation]:
    request = problem.request
    backend = problem.backend or backend_for(problem.y0.device)
    if reason := _needs_torch(problem, backend):
        if request.tier or problem.backend:
            asked = f"tier={request.tier!r}" if request.tier else f"backend={request.backend!r}"
            raise ValueError(f"{asked} cannot run: {reason}.")
        return TorchStep(problem, source), Explanation("torch", "torch", problem.method, reason)
    assert backend is not None

    if request.tier == "step":
        return _stepwise(problem, source, backend, "tier='step' was asked for")
    try:
        fused = _fused(problem, source, backend)
    except Unfusable as error:
        reason = f"the SDE cannot be one kernel, because {error}"
        if request.tier:
            raise ValueError(f"tier='trajectory' cannot run: {reason}.") from None
        return _stepwise(problem, source, backend, reason, error.args)
    return fused, Explanation("trajectory", backend, problem.method, "f and g were traced into the time loop")


def _expected_steps(problem: Problem) -> int:
    return max(problem.grid.events, _ADAPTIVE_STEPS) if problem.request.adaptive else problem.grid.events


def _is_automatic(problem: Problem) -> bool:
    return not problem.request.tier and not problem.backend


def _repays_compiling(problem: Problem, recordings: Mapping[str, Recording] | None) -> bool:
    """Before there are `recordings`, whether it may. A solve with a gradient or a network is nearly always repeated."""
    steps = _expected_steps(problem)
    if problem.request.repeated or not _is_automatic(problem):
        return True
    if steps >= _FEW_STEPS or steps * problem.y0.numel() >= _LITTLE_WORK:
        return True
    if steps < _FEW_REPEATED_STEPS or recordings is None:
        return steps >= _FEW_REPEATED_STEPS
    tensors = problem.y0, *(x for recording in recordings.values() for x in recording.outside)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(call.name in PRODUCTS for recording in recordings.values() for call in recording.tape.calls)


def _fused(problem: Problem, source: Source, backend: str) -> FusedTrajectory:
    """Raises `Unfusable`: at the first obstacle, or with all of them if the problem is to be explained."""
    explaining = problem.trials.locate
    obstacles = plain_obstacles(problem)
    recordings = None
    if explaining or (not obstacles and _repays_compiling(problem, None)):
        recordings, untried = problem.recordings()
        obstacles += untried
    if not _repays_compiling(problem, recordings):
        obstacles.append(
            f"its {_expected_steps(problem)} small steps do not repay compiling; if it is to be repeated, pass "
            "tier='trajectory' or use sdesolve.compile"
        )
    if obstacles:
        raise Unfusable(*obstacles, *(function_obstacles(problem, recordings) if explaining and recordings else ()))
    assert recordings is not None
    fused = FusedTrajectory(problem, source, backend, recordings, lambda: _stepwise(problem, source, backend, "")[0])
    if explaining or problem.request.tier:
        fused.look_ahead()
    return fused


def _stepwise(
    problem: Problem, source: Source, backend: str, reason: str, obstacles: tuple[str, ...] = ()
) -> tuple[Tier, Explanation]:
    """The fastest tier whose time loop is in Python."""
    steps, gradient = _expected_steps(problem), _needs_gradient(problem)
    gives_way = _is_automatic(problem) and problem.y0.numel() < _SMALL_STATE
    scripted = _is_automatic(problem) and repays_script(problem, source, gradient)
    replayed = not gradient and repays_replay(problem, steps)
    if gives_way and gradient:
        reason += ", and the state is too small for a fused step to speed up its gradient"
        tier, name, backend = TorchStep(problem, source), "torch", "torch"
    elif replayed:
        tier, name = ReplayedStep(problem, source, backend, gives_way, steps), "step"
    else:
        tier, name = FusedStep(problem, source, backend, gives_way), "step"
    if scripted or replayed:
        reason += "; steps replay as a CUDA graph if f and g allow it"
    chosen = ScriptedSteps(problem, source, tier) if scripted else tier
    return chosen, Explanation(name, backend, problem.method, reason, obstacles)
