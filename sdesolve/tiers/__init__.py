"""The three ways to run a step function, and the choice between them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from sdekernels import DTYPES, backend_for

from ..integrate.problem import Problem, transformed
from ..integrate.request import Request
from ..integrate.sources import Source
from ..tracing.symbols import Unfusable
from .cuda_graph import ReplayedStep, repays_replay
from .step import FusedStep, TorchStep
from .trajectory import FusedTrajectory

Tier = TorchStep | FusedTrajectory

_FEW_STEPS, _LITTLE_WORK = 64, 1 << 24
"""A solve with fewer steps, and fewer state numbers over all its steps, does not repay a compile of its own."""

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


def _needs_torch(problem: Problem, backend: str | None) -> str | None:
    y = problem.y0
    if backend is None:
        return f"there are no kernels for {y.device.type} here"
    if y.dtype not in DTYPES:
        return f"there are no kernels for {y.dtype}"
    if transformed(y):
        return "torch.func, forward-mode autograd, torch.compile or a tensor subclass must see each operation"
    if problem.t0.dim():
        return "members have times of their own"
    return None if y.numel() else "the state is empty"


def _needs_gradient(problem: Problem) -> bool:
    """As far as can be seen before f runs. A tensor that f closes over shows after the first step."""
    sde = problem.sde.owners[0]
    parameters = sde.parameters() if isinstance(sde, torch.nn.Module) else ()
    return torch.is_grad_enabled() and any(x.requires_grad for x in (problem.y0, *parameters))


def choose(problem: Problem, source: Source, request: Request, steps: int) -> tuple[Tier, Explanation]:
    """The fastest tier that is exactly right, from the problem alone. A named back end or tier runs or raises."""
    backend, tier, adaptive = request.backend, request.tier, request.adaptive
    steps = max(steps, 1000) if adaptive else steps
    kernels = backend_for(problem.y0.device) if backend in ("auto", "torch") else backend
    if reason := "backend='torch' was asked for" if backend == "torch" else _needs_torch(problem, kernels):
        if tier is not None or backend not in ("auto", "torch"):
            raise ValueError(f"{f'tier={tier!r}' if tier else f'backend={backend!r}'} cannot run: {reason}.")
        return TorchStep(problem, source), Explanation("torch", "torch", problem.method, reason)
    assert kernels is not None
    if tier == "step":
        reason = "tier='step' was asked for"
    elif (backend, tier) == ("auto", None) and steps < _FEW_STEPS and steps * problem.y0.numel() < _LITTLE_WORK:
        reason = f"{steps} small steps do not repay compiling a whole trajectory"
    else:
        try:
            fused = FusedTrajectory(problem, source, kernels, insisted=tier is not None)
            return fused, Explanation("trajectory", kernels, problem.method, "f and g were traced into the time loop")
        except Unfusable as error:
            reason = f"the SDE cannot be one kernel, because {error}"
            if tier is not None:
                raise ValueError(f"tier='trajectory' cannot run: {reason}.") from None
    gives_way = (backend, tier) == ("auto", None) and problem.y0.numel() < _SMALL_STATE
    if gives_way and _needs_gradient(problem):
        reason += ", and the state is too small for a fused step to speed up its gradient"
        return TorchStep(problem, source), Explanation("torch", "torch", problem.method, reason)
    if not adaptive and repays_replay(problem, steps) and not _needs_gradient(problem):
        reason += "; steps replay as a CUDA graph if f and g allow it"
        stepwise: FusedStep = ReplayedStep(problem, source, kernels, gives_way, steps)
    else:
        stepwise = FusedStep(problem, source, kernels, gives_way)
    return stepwise, Explanation("step", kernels, problem.method, reason)
