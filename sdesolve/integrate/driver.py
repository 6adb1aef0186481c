"""The one driver behind `sdeint`, `sdeint_adjoint`, `trajectory` and `explain`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_backend, read_times, working_dtype
from ..equations.calculus import Converted
from ..equations.coefficients import Coefficients
from ..equations.logqp import WithDivergence
from ..noise.interval import BrownianInterval
from ..noise.seeds import make_keys, noise_place, resolve, seeds_by_start, time_bits
from ..tiers import choose
from .adaptive import adaptive_steps, in_low_memory
from .control import Controller
from .grid import Grid, grid_for
from .memberwise import Memberwise, from_counter, from_path, from_tree
from .problem import Problem
from .request import Request, bad_members
from .resume import SolverState, resumed_grid
from .sources import Counter, Given, Source

Chunk = Tensor | Sequence[Tensor]


class Solve:
    """A request, with its scheme, grid, noise and tier settled. `chunks` runs it."""

    def __init__(self, request: Request, low_memory: bool = False) -> None:
        self.request, self.low_memory = request, low_memory and torch.is_grad_enabled()
        members, resumed = len(request.y0), request.extra_solver_state
        self.ts, self.precision = read_times(request.ts)
        if self.ts.shape[1:] not in ((), (members,)):
            raise ValueError(f"ts has shape {self.ts.shape}, but {members} members need (T,) or (T, {members}).")
        self.sign = -1 if self.ts.flat[-1] < self.ts[0].flat[-1] else 1
        self.own_times = self.ts.ndim > 1 or request.adaptive == "member"
        self.kernels, self.place = noise_place(request.y0.device, check_backend(request.backend, request.y0.device))
        self.problem = self._problem()
        self.state = self.problem.initial_state(resumed)
        # Where members have times of their own, the longest solve stands for all.
        ts = self.ts if self.ts.ndim == 1 else self.ts[:, np.ptp(self.ts, axis=0).argmax()]
        seed = request.seed
        if isinstance(resumed, SolverState):
            self.grid: Grid = resumed_grid(resumed, ts, request.dt, self.precision)
            self.start, seed = resumed.start, resumed.seed if seed is None else seed
        else:
            self.grid, self.start = grid_for(ts, request.dt, self.precision), float(ts[0])
        self.seed = resolve(seed, members) if request.bm is None else 0
        self.source = self._source()
        self._choose()
        self._reported = request.on_nonfinite == "ignore"

    def _problem(self) -> Problem:
        request, sde = self.request, self.request.sde
        y = request.y0.to(working_dtype(request.y0.dtype, "y0"))
        t0 = torch.tensor(self.ts[0].tolist(), dtype=y.dtype.to_real(), device=y.device)
        t0 = t0.expand(len(y)).reshape(len(y), *[1] * (y.dim() - 1)) if self.own_times else t0
        sde = sde.near(t0, request.y0) if isinstance(sde, Converted) else sde
        coefficients = Coefficients(sde, request.names, request.y0.dtype, self.sign < 0 and not request.logqp)
        if request.logqp:
            owners = coefficients.owners
            coefficients = Coefficients(WithDivergence(coefficients, y.shape), None, y.dtype, self.sign < 0)
            coefficients.owners, y = owners, torch.nn.functional.pad(y.reshape(len(y), -1), (0, 1))
            t0 = t0.reshape(-1, 1) if self.own_times else t0
        t0 = t0 if self.sign > 0 else -t0
        given = request.bm is not None or bool(request.adaptive)
        grad_free = bool((request.options or {}).get("grad_free"))
        return Problem(coefficients, y, t0, request.dt, request.method, bm=request.bm, given=given, grad_free=grad_free)

    def _source(self) -> Source:
        request, problem = self.request, self.problem
        members, widths, dtype = len(problem.y0), problem.widths, problem.t0.dtype
        if request.bm is None and not request.adaptive:
            keys = make_keys(self.seed, time_bits(self.start), request.first_member, self.place)
            mode = "mixed" if len(self.grid.side_steps) else "drawn"
            return Counter(self.kernels, keys, members, widths, dtype, self.place, mode)
        shapes = [(members, widths[0]), problem.noise_shape]
        if request.logqp and problem.sde.noise_type == "diagonal":  # the divergence has no noise
            shapes += [tuple(request.y0.shape), (members, widths[0] - 1)]
        bm = request.bm
        if bm is None:  # a rejected step must keep its path, so the noise is a tree
            first, last = (0, 1) if self.own_times or len(self.ts) == 1 else sorted(self.ts[[0, -1]])
            area = ("none", "space-time", "foster")[len(widths) - 1]
            seed = self._own_seeds() if self.own_times else self.seed
            options = {"levy_area_approximation": area, "first_member": request.first_member}
            bm = BrownianInterval(first, last, shapes[0], dtype, problem.y0.device, seed, **options)  # type: ignore[arg-type]
        elif self.own_times and not hasattr(bm, "increments"):
            raise ValueError("For members with times of their own, bm must be a BrownianInterval or a BrownianTree.")
        return Given(bm, shapes, widths, dtype, problem.y0.device)

    def _own_seeds(self) -> np.ndarray:
        return seeds_by_start(self.seed, np.broadcast_to(self.ts[0], len(self.problem.y0)), self.request.first_member)

    def _choose(self) -> None:
        self.tier, self.explanation = choose(self.problem, self.source, self.request, self.grid.events)

    def refresh(self) -> None:
        """For when the caller's code has run. Only a fused trajectory holds values that it may have changed."""
        if self.explanation.tier == "trajectory":
            self.problem.forget_traces()
            self._choose()

    def _controller(self) -> Controller | None:
        request, problem = self.request, self.problem
        if not request.adaptive:
            return None
        if problem.method == "euler" and not problem.sde.additive:
            advice = "Use method='srk', or 'heun' on sdesolve.to_stratonovich(sde)."
            warnings.warn(f"With adaptive steps, Euler-Maruyama may not converge to this SDE. {advice}", stacklevel=1)
        order = problem.scheme.orders["additive" if problem.sde.additive else problem.sde.noise_type]
        resolvable = 2.0**-36 * np.ptp(self.ts) + 64 * np.spacing(np.abs(self.ts).max())  # by the tree, and by float64
        return Controller(request.rtol, max(request.atol, 1e-30), max(request.dt_min, resolvable), order)

    def _advances(self, most_outputs: int, initial: bool) -> Iterator[tuple[float, Chunk]]:
        """The time reached, and the outputs on the way there."""
        grid, controller = self.grid, self._controller()
        if initial and (controller or self.own_times or not grid.events):
            yield grid.times[0], self.state[:1]
        if self.own_times:
            times = np.broadcast_to(self.sign * self.ts.reshape(len(self.ts), -1), (len(self.ts), len(self.state[0])))
            if isinstance(self.source, Counter):
                noise = from_counter(self.source, self._own_seeds(), self.sign)
            else:
                noise = from_tree(self.source, times) if self.request.bm is None else from_path(self.source, self.sign)
            states = Memberwise(self.problem, times, self.precision, noise).outputs(
                self.state, controller, self.low_memory
            )
            for t, state in zip(grid.times[1:], states, strict=True):
                self.state = state
                yield t, state[:1]
        elif controller:
            steps = in_low_memory if self.low_memory else adaptive_steps
            for t, state, outputs in steps(lambda: self.tier, grid, controller, self.state):
                self.state = state
                yield t, outputs
        else:
            most = self.tier.most_events(grid.stretch, self.low_memory)
            for segment in grid.segments(
                min(most, grid.events // 50 + 1) if self.request.progress else most, most_outputs
            ):
                self.state, outputs = self.tier.advance(self.state, segment, initial, self.low_memory)
                initial = False
                yield segment.clock[-1, 3], outputs

    def chunks(self, most_outputs: int, initial: bool = True) -> Iterator[Chunk]:
        """The outputs, at most about `most_outputs` at a time, starting with y0 if `initial`."""
        times = self.grid.times
        with _progress() if self.request.progress else contextlib.nullcontext() as bar:
            for t, outputs in self._advances(most_outputs, initial):
                if bar is not None:
                    bar.update(round(100 * (t - times[0]) / (times[-1] - times[0] or 1)) - bar.n)
                if len(outputs):
                    yield outputs

    def finish(self, chunks: Sequence[Any], first: int) -> tuple[Tensor, Tensor | None]:
        """Outputs `first` and on as one tensor like y0, searched for NaN and infinity, and their running divergence."""
        if all(isinstance(chunk, Tensor) for chunk in chunks):
            ys = chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))
        else:
            ys = torch.stack([y for chunk in chunks for y in chunk])
        request, totals = self.request, None
        if request.logqp:
            ys, totals = ys[..., :-1].reshape(len(ys), *request.y0.shape), ys[..., -1]
        ys = ys.to(request.y0.dtype)
        if not self._reported and (bad := bad_members(ys)) is not None:
            self._reported = True
            index, member = bad.nonzero()[0].tolist()
            t = np.broadcast_to(self.ts[first + index], bad.shape[1:])[member]
            message = (
                f"The solution became NaN or infinite in {request.listed(bad.any(0))}, first seen at output "
                f"{first + index}, t={t:g}. Try a smaller dt, and check the domains of f and g."
            )
            if request.on_nonfinite == "raise":
                raise FloatingPointError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return ys, totals

    def solver_state(self) -> tuple[Tensor, ...]:
        if self.ts.ndim > 1:
            return self.state[1:]
        return SolverState.after(self.grid, self.state[1:], self.seed, self.start)


def _progress() -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
