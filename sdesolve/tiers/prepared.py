"""A solve that is one launch of one kernel, kept so that its repeats skip all the rest.

A repeat calls neither f nor g. It goes ahead only if a guard shows that they would do what they did before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdekernels import CheckFailed

from ..checks import transformed
from ..equations.coefficients import ATTRIBUTES
from ..integrate.problem import Problem
from ..integrate.request import Request
from ..integrate.sources import Counter, Source
from ..integrate.tier import Tier
from ..noise.seeds import check_counter, make_keys, resolve, time_bits
from ..tracing.constants import Constants
from ..tracing.guard import Guard
from ..tracing.symbols import Unfusable
from ..tracing.translate import pack
from .launcher import launch
from .trajectory import FusedTrajectory

_MOST_TIMES = 1 << 12
_MOST_KEYS, _MOST_FOR_A_KEY = 64, 4


class Prepared:
    """Raises `Unfusable` unless the solve is one launch. With `fixed`, the SDE's Python numbers are not looked at."""

    def __init__(self, problem: Problem, source: Source, tier: Tier, fixed: bool) -> None:
        request, grid = problem.request, problem.grid
        launcher = tier.launcher if isinstance(tier, FusedTrajectory) else None
        simple = not (problem.marked or problem.stiffness or problem.scheme.carries)
        if launcher is None or not isinstance(source, Counter) or not simple or problem.y0.dtype != request.y0.dtype:
            raise Unfusable("it is not one kernel on y0")
        segment = next(grid.segments(tier.most_events(grid.stretch, False), len(grid.times)), None)
        if segment is None or len(segment) < grid.events:
            raise Unfusable("it is not one launch")
        self._guard = Guard(request.sde, (*ATTRIBUTES, *(request.names or {}).values()), numbers=not fixed)
        reached = self._guard.tensors(request.sde)
        if reached is None or not (fixed or self._guard.whole):
            raise Unfusable("it depends on more than a guard can see")
        self._constants = Constants(list(problem.recordings()[0].values()), reached, launcher.tensors)
        self._segment, self._source, self._context = segment, source, launcher.fused.context
        self._salt, self._size = time_bits(problem.start), problem.y0.shape[1:].numel()
        self._differentiable = torch.is_grad_enabled()  # or else the recordings do not show what autograd follows
        self._kernel = launcher.kernel
        if launcher.tensors:  # which are the user's, with their graphs
            self._kernel = self._kernel._replace(shared=self._kernel.numbers, own=self._kernel.numbers)

    def inputs(self, sde: Any) -> list[Tensor] | None:
        """The kernel's tensors as they are now, or None if the SDE is not the one that was prepared."""
        if torch.is_grad_enabled() and not self._differentiable:
            return None
        reached = self._guard.tensors(sde)
        return None if reached is None else self._constants(reached)

    def solve(self, request: Request, tensors: list[Tensor]) -> Tensor | None:
        """The states, or None if there is anything to report. The request's seed is settled."""
        y0, kernel, old = request.y0, self._kernel, self._source
        check_counter(request.first_member, old.members, self._size)
        request.seed = resolve(request.seed, old.members)
        keys = make_keys(request.seed, self._salt, request.first_member, old.place, request.antithetic)
        source = Counter(old.backend, keys, old.members, old.widths, old.dtype, old.place, old.mode)
        if tensors:
            shared, own = pack(self._context, tensors, y0)
            kernel = kernel._replace(shared=shared, own=own)
        try:
            _, ys = launch(kernel, source, (y0,), self._segment, True)
        except CheckFailed:
            return None
        return ys if request.on_nonfinite == "ignore" or math.isfinite(ys.detach().sum().item()) else None


def _times_key(ts: Any) -> Hashable | None:
    if type(ts) is Tensor:
        plain = ts.dim() == 1 and not ts.requires_grad and ts.shape[0] <= _MOST_TIMES
        return (ts.dtype, *ts.tolist()) if plain else None
    if type(ts) is np.ndarray:
        return (ts.dtype.str, ts.tobytes()) if ts.ndim == 1 and ts.dtype.kind in "fiu" else None
    if type(ts) in (list, tuple) and len(ts) <= _MOST_TIMES and {*map(type, ts)} <= {int, float}:
        return tuple(ts)
    return None


def _is_plain(request: Request) -> bool:
    """Whether it takes fixed steps on one seed's noise, and returns only the states."""
    if request.bm is not None or request.extra_solver_state is not None:
        return False
    if request.adaptive or request.options or request.progress:
        return False
    if request.logqp or request.extra or request.save or request.stop:
        return False
    return type(request.dt) in (float, int) and (request.seed is None or type(request.seed) is int)


def _is_observed() -> bool:
    """Whether a mode or a global hook would see, or alter, the operations of f and g."""
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        return True
    return torch._C._is_any_autocast_enabled() or bool(nn.modules.module._has_any_global_hook())


def _key(request: Request, fixed: bool) -> tuple | None:
    """All that a prepared solve depends on, beside the SDE and the seed. None for a solve that is never prepared."""
    y0 = request.y0
    if not _is_plain(request) or not isinstance(y0, Tensor) or transformed(y0) or _is_observed():
        return None
    if (times := _times_key(request.ts)) is None:
        return None
    gradients = None if fixed else (torch.is_grad_enabled(), y0.requires_grad)  # which decide whether to compile
    modes = gradients, torch.is_inference_mode_enabled(), torch.get_default_dtype()
    choices = request.method, request.backend, request.tier, request.on_nonfinite, request.antithetic
    names = tuple((request.names or {}).items())
    return type(request.sde), y0.shape, y0.dtype, y0.device, times, request.dt, choices, names, modes


@dataclass
class _Entry:
    """The solves that share a key. `misses` counts the calls since one of them served."""

    solves: list[Prepared] = field(default_factory=list)
    misses: int = 0


class Memory:
    """The prepared solves of `sdeint`, or with `fixed`, those of one `compile`."""

    def __init__(self, fixed: bool = False) -> None:
        self._fixed = fixed
        self._entries: dict[tuple | None, _Entry] = {}

    def entry(self, request: Request) -> _Entry | None:
        key = _key(request, self._fixed)
        try:
            entry = self._entries.get(key)
        except TypeError:  # an argument that is about to be refused
            return None
        if entry is None and key is not None:
            if len(self._entries) >= _MOST_KEYS:
                self._entries = {}
            entry = self._entries[key] = _Entry()
        return entry

    @staticmethod
    def repeat(entry: _Entry, request: Request) -> Tensor | None:
        """The result, if a prepared solve gives it."""
        for prepared in entry.solves:
            if (tensors := prepared.inputs(request.sde)) is not None:
                ys = prepared.solve(request, tensors)
                if ys is not None:
                    entry.misses = 0
                    return ys
                entry.solves = [other for other in entry.solves if other is not prepared]
                break
        return None

    def keeper(self, entry: _Entry | None, problem: Problem, source: Source) -> Callable[[Tier], None] | None:
        """What prepares a solve that was missed. An SDE that changes on every call is prepared ever more rarely."""
        if entry is None:
            return None
        entry.misses += 1
        power_of_two = entry.misses.bit_count() == 1
        may_be_the_only_call = entry.misses == 1 and not self._fixed
        if may_be_the_only_call or not power_of_two:
            return None

        def keep(tier: Tier) -> None:
            try:
                prepared = Prepared(problem, source, tier, self._fixed)
            except (Unfusable, ValueError):  # the latter from a cell that is not yet filled
                return
            entry.solves = [prepared, *entry.solves[: _MOST_FOR_A_KEY - 1]]

        return keep
