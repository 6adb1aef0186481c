"""A request, settled: its times, SDE, state, scheme and seed, checked against each other."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdekernels import table

from ..checks import check_backend, read_times, working_dtype
from ..equations.calculus import Converted
from ..equations.coefficients import Coefficients
from ..equations.decisions import decided_unseen
from ..equations.logqp import WithDivergence
from ..equations.structure import Trials
from ..noise.seeds import resolve
from ..schemes import SCHEMES, settling
from ..schemes.equation import Equation
from ..schemes.marks import Marks, called_by_marks
from ..schemes.plan import called_functions
from ..tracing.dependence import Dependence
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from .combinations import refuse_combinations
from .grid import grid_for
from .method import choose_method
from .request import Request
from .resume import SolverState, resumed_grid
from .stiffness import Stiffness
from .tier import State

_FAR_FROM_ZERO = 64
"""Times that are this many times their span have lost six bits of it in any float."""


class Problem:
    """`y0` is in the working dtype, and has a last column for the divergence if that is wanted.

    `t0` is in the solver's time, which always rises: it is `sign` times the user's. Its dtype is that in which f and g
    get their times. With `locate`, the recordings say which line of the user's code made each call.
    """

    def __init__(self, request: Request, locate: bool = False) -> None:
        request.check()
        self.request = request
        self.backend = check_backend(request.backend, request.y0.device)
        self._locate = locate
        self._settle_times()
        self._settle_seed()
        self._settle_sde(request.sde, request.names)
        self.noise_shape = self._noise_shape()
        self.method = choose_method(request.method, self.trials)
        if request.adaptive and self.method == "euler":
            self._avoid_adaptive_euler()
        self.scheme = SCHEMES[self.method]
        self.stiffness = None
        if request.finds_stages:
            self.stiffness = Stiffness(self.sde, self.t0, self.y0, request.dt, request.y0.dtype)
        self.equation = self._equation()
        if self.equation.settles:
            self.scheme = settling(self.scheme)
        self.marked = self.equation.stops or self.equation.jumps
        """Whether members carry `Marks` after their state."""
        count = math.prod(self.noise_shape[1:])
        self.widths = (count, count, count * count)[: self.scheme.noise_parts(self.equation)]
        """How many numbers a member draws for each part of a step's noise."""
        if self.sde.operator is not None and len(self.widths) == 3:
            raise ValueError("method='log_ode' cannot take a noise_operator. Put the operator into g.")

    def _settle_times(self) -> None:
        request, members = self.request, len(self.request.y0)
        self.ts, self.precision = read_times(request.ts)
        if self.ts.shape[1:] not in ((), (members,)):
            raise ValueError(f"ts has shape {self.ts.shape}, but {members} members need (T,) or (T, {members}).")
        self.own_times = self.ts.ndim > 1 or request.adaptive == "member"
        # Where members have times of their own, the longest solve stands for all.
        ts = self.ts if self.ts.ndim == 1 else self.ts[:, np.ptp(self.ts, axis=0).argmax()]
        resumed = request.extra_solver_state
        if isinstance(resumed, SolverState):
            self.grid = resumed_grid(resumed, ts, request.dt, self.precision)
            self.start = resumed.start
        else:
            self.grid = grid_for(ts, request.dt, self.precision)
            self.start = float(ts[0])
        self.sign = self.grid.sign

    def _settle_seed(self) -> None:
        request, seed = self.request, self.request.seed
        if seed is None and isinstance(request.extra_solver_state, SolverState):
            seed = request.extra_solver_state.seed
        self.seeded = seed is not None
        self.seed = resolve(seed, len(request.y0)) if request.uses_seed else 0

    def _time_dtype(self, y: Tensor) -> torch.dtype:
        """float64 if the state or `ts` has it, or if the times are too far from zero for float32."""
        first, last = self.sign * self.start, self.grid.times[-1]  # a continuation counts from the first solve's start
        declared = getattr(self.request.ts, "dtype", None)
        wide = declared is torch.float64 or (isinstance(declared, np.dtype) and declared == np.float64)
        if self.ts.ndim > 1:
            wide = wide or bool((np.abs(self.ts[0]) > _FAR_FROM_ZERO * np.ptp(self.ts, axis=0)).any())
        elif last > first:
            wide = wide or abs(first) > _FAR_FROM_ZERO * (last - first)
        return torch.float64 if wide and not y.is_mps else y.dtype.to_real()

    def _time(self, values: Any, y: Tensor, dtype: torch.dtype) -> Tensor:
        """One time, or each member's, as f and g get it."""
        t = table(values.tolist(), dtype, y.device)
        return t.expand(len(y)).reshape(len(y), *[1] * (y.dim() - 1)) if self.own_times else t

    def _settle_sde(self, sde: Any, names: Any) -> None:
        request, backwards = self.request, self.sign < 0
        y = request.y0.to(working_dtype(request.y0.dtype, "y0"))
        dtype = self._time_dtype(y)
        if isinstance(sde, Converted):
            sde = sde.for_solve(self._time(self.ts[0], y, dtype), request.y0)
        self.sde = Coefficients(sde, names, request.y0.dtype, backwards and not request.logqp, request.stop)
        refuse_combinations(request, self.sde, self.own_times, self.seed)
        if request.logqp:
            self.sde = Coefficients(WithDivergence(self.sde, y.shape), None, y.dtype, backwards)
            y = torch.nn.functional.pad(y.reshape(len(y), -1), (0, 1))
        first, last = self.sign * self.ts[0], self.sign * self.ts[-1]
        self.y0 = y
        self.t0 = self._time(first, y, dtype)
        self.trials = Trials(
            self.sde, self.t0, y, lambda: self._time(first + 0.618 * (last - first), y, dtype), self._locate
        )

    def _noise_shape(self) -> tuple[int, ...]:
        sde, members = self.sde, len(self.y0)
        if sde.noise_type == "diagonal":
            return tuple(self.y0.shape)
        if sde.noise_type == "scalar":
            return (members, *[1] * (self.y0.dim() - 1))
        if sde.g_name is None:
            if self.request.bm is None:
                raise ValueError("With only g_prod, the number of Wiener processes is unknown. Define g, or pass bm.")
            return members, self.request.bm.shape[-1]
        if recording := self.trials.g():
            return members, recording.results[-1].shape[-1]
        if "f" in sde.provides and "f_and_g" not in sde.provides:
            sde.call_early("f", self.t0, self.y0)  # a step calls it first, and g may read what it leaves
        return members, sde.call_early("f_and_g" if "f_and_g" in sde.provides else "g", self.t0, self.y0)[-1].shape[-1]

    def _avoid_adaptive_euler(self) -> None:
        """Adaptive steps make Euler-Maruyama converge to another process if g depends on y (Gaines and Lyons, 1997).

        Heun's scheme does not suffer from this (Foster and Jelincic, 2023), so it solves the Stratonovich form.
        """
        if self.sde.additive or self.trials.shown_dependence() == Dependence.NONE:
            return
        if self.sde.g_name is None or self.sde.operator is not None:
            raise ValueError(
                "With adaptive steps, Euler-Maruyama converges to another process if g depends on y, and its "
                "replacement needs g(t, y) itself and no noise_operator. Take fixed steps, or declare additive=True."
            )
        self._settle_sde(Converted(self.request.sde, "stratonovich", self.request.names), None)
        self.method = "heun"

    def _equation(self) -> Equation:
        request, sde = self.request, self.sde
        ito = sde.sde_type == "ito"
        grad_free = bool(request.options and request.options.get("grad_free"))
        if self.method == "milstein" and not sde.additive:
            # In Ito's calculus the term with g's derivative has mean zero. In Stratonovich's it is part of the drift.
            sde.elementwise = ito or self.trials.shown_dependence() in (Dependence.NONE, Dependence.ELEMENTWISE)
            grad_free = grad_free and (sde.elementwise or (sde.noise_type == "scalar" and not self.trials.g_follows_f))
            if not ito and not grad_free and (fault := self.trials.derivative_fault()):
                raise ValueError(f"Milstein's scheme needs the derivative of g, but {fault}. Use method='heun'.")
        given = request.bm is not None or bool(request.adaptive)
        return Equation(
            sde.matrix,
            sde.additive,
            ito,
            sde.provides,
            given,
            grad_free,
            stages=self.stiffness.stages if self.stiffness else int(request.stages or 1),
            scalar=sde.noise_type == "scalar",
            settles="after_step" in sde.methods,
            stops="stop" in sde.methods,
            jumps="rate" in sde.methods,
            decided_unseen=decided_unseen(self.trials),
        )

    def with_stages(self, stages: int) -> Problem:
        """A copy, since the steps taken so far may be taken again for their gradient."""
        changed = copy.copy(self)
        changed.equation = self.equation._replace(stages=stages)
        return changed

    def recordings(self) -> tuple[dict[str, Recording], list[str]]:
        """One call of each function that a step calls, and why not for those that cannot be tried."""
        calls = called_functions(self.scheme, self.equation)
        if self.marked:
            calls = calls | called_by_marks(self.equation)
        recordings = {}
        obstacles: list[str] = []
        for name, count in calls.items():
            try:
                recordings[name] = self.trials.recording(name, self.argument_shapes(name, count))
            except Unfusable as reason:
                obstacles += reason.args
        return recordings, obstacles

    def argument_shapes(self, name: str, count: int) -> list[tuple[int, ...]]:
        """The shapes of a function's arguments after t and y."""
        shapes = [tuple(self.y0.shape) if name == "size" else self.noise_shape] * count
        if name in ("area", "bracket"):
            shapes[-1] = len(self.y0), self.widths[2]
        return shapes

    def initial_state(self, y: Tensor, carried: Sequence[Tensor] | None) -> State:
        if self.marked:
            return y, *[y.new_zeros((len(y), *[1] * (y.dim() - 1)))] * len(Marks._fields)
        if not self.scheme.carries:
            return (y,)
        f, g, z = carried or (*self.sde.f_and_g(self.t0, y), y)
        return y, f.expand_as(z), g if self.sde.matrix else g.expand_as(z), z

    def shaped(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """(events, members, width) noise in the shape, dtype and device that a step takes it in."""
        first = [part.to(self.y0).view(len(part), *self.noise_shape) for part in parts[:2]]
        return *first, *(part.to(self.y0) for part in parts[2:])

    def correlated(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """One event's noise, through the SDE's noise_operator."""
        return parts if self.sde.operator is None else [self._correlated(part) for part in parts]

    def _correlated(self, noise: Tensor) -> Tensor:
        assert self.sde.operator is not None
        result = self.sde.operator(noise)
        if result.shape != noise.shape:
            raise ValueError(
                f"noise_operator turned shape {tuple(noise.shape)} into {tuple(result.shape)}: it must keep it."
            )
        return result.to(noise.dtype)
