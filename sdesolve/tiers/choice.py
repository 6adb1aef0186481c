"""Picks the fastest tier that is exactly right, from the problem alone: never from a timing or from what is cached."""

from __future__ import annotations

from collections.abc import Iterable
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
from .cuda_graph import ReplayedStep, repays_replay
from .step import FusedStep
from .torch import TorchStep
from .trajectory import FusedTrajectory

_FEW_STEPS, _LITTLE_WORK = 64, 1 << 24
"""A solve with fewer steps, and fewer state numbers over all its steps, does not repay a compile of its own."""

_ADAPTIVE_STEPS = 1000
"""What an adaptive solve is expected to take, at least."""

_SMALL_STATE = 1 << 17
"""Below this many numbers, an autograd function in Python costs more than a fused step saves."""


@dataclass(frozen=True)
class Explanation:
    """How a solve runs. `tier` is "trajectory", "step" or "torch", and `backend` is "numba", "triton" or "torch"."""

    tier: str
    backend: str
    method: str
    reason: str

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


def choose(problem: Problem, source: Source) -> tuple[Tier, Explanation]:
    """A named back end or tier runs or raises. Choosing again takes in any change to the SDE since."""
    try:
        return _choose(problem, source)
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

    automatic = not request.tier and not problem.backend
    steps = max(problem.grid.events, _ADAPTIVE_STEPS) if request.adaptive else problem.grid.events
    if request.tier == "step":
        reason = "tier='step' was asked for"
    elif automatic and steps < _FEW_STEPS and steps * problem.y0.numel() < _LITTLE_WORK:
        reason = f"{steps} small steps do not repay compiling a whole trajectory"
    else:
        try:
            fused = FusedTrajectory(problem, source, backend)
            return fused, Explanation("trajectory", backend, problem.method, "f and g were traced into the time loop")
        except Unfusable as error:
            reason = f"the SDE cannot be one kernel, because {error}"
            if request.tier:
                raise ValueError(f"tier='trajectory' cannot run: {reason}.") from None

    gives_way = automatic and problem.y0.numel() < _SMALL_STATE
    if gives_way and _needs_gradient(problem):
        reason += ", and the state is too small for a fused step to speed up its gradient"
        return TorchStep(problem, source), Explanation("torch", "torch", problem.method, reason)
    if not request.adaptive and repays_replay(problem, steps) and not _needs_gradient(problem):
        reason += "; steps replay as a CUDA graph if f and g allow it"
        stepwise: FusedStep = ReplayedStep(problem, source, backend, gives_way, steps)
    else:
        stepwise = FusedStep(problem, source, backend, gives_way)
    return stepwise, Explanation("step", backend, problem.method, reason)
