"""The one driver behind `sdeint`, `sdeint_adjoint`, `trajectory` and `explain`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import Times, check_backend, positive, read_times, working_dtype
from .coefficients import Coefficients
from .grid import Grid, grid_for
from .noise.seeds import Seed, check_counter, make_keys, noise_place, resolve, time_bits
from .noise.sources import Counter, Given, Source
from .problem import Problem, transformed
from .resume import SolverState, resumed_grid
from .sde import check_choice
from .tiers import choose

Chunk = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Request:
    """The arguments of `sdeint`, which documents them."""

    sde: Any
    y0: Tensor
    ts: Times
    bm: Any = None
    method: str | None = None
    dt: float = 1e-3
    adaptive: bool | str = False
    rtol: float = 1e-5
    atol: float = 1e-4
    dt_min: float = 1e-5
    options: Mapping[str, Any] | None = None
    names: Mapping[str, str] | None = None
    logqp: bool = False
    extra: bool = False
    extra_solver_state: Sequence[Tensor] | None = None
    seed: Seed = None
    first_member: int = 0
    backend: str = "auto"
    tier: str | None = None
    save: Callable[[Tensor, Tensor], Any] | None = None
    on_nonfinite: str = "warn"
    progress: bool = False


def _bad_members(y: Tensor) -> Tensor | None:
    """The mask of (time, member) pairs with a NaN or an infinity, if there are any. One sum rules most out."""
    if transformed(y) or math.isfinite(abs(y.detach().sum().item())):
        return None
    bad = ~y.isfinite().reshape(*y.shape[:2], -1).all(2)
    return bad if bad.any() else None


def _listed(members: Tensor, first: int) -> str:
    numbers = (members.nonzero()[:, 0] + first).tolist()
    return (
        f"{len(numbers)} of {len(members)} members ({', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)})"
    )


def _check(request: Request) -> None:
    y0 = request.y0
    if not isinstance(y0, Tensor):
        raise TypeError(f"y0 must be a tensor, not {type(y0).__name__}.")
    if not y0.dim():
        raise ValueError("y0 has shape (), but its axis 0 must run over the members. For one path, use y0[None].")
    check_choice("on_nonfinite", request.on_nonfinite, ("warn", "raise", "ignore"))
    check_choice("tier", request.tier, (None, "trajectory", "step"))
    check_choice("adaptive", request.adaptive, (False, True, "member"))
    for option in request.options or ():
        check_choice("A key of options", option, ("grad_free",))
    check_counter(request.first_member, len(y0), math.prod(y0.shape[1:]))
    if request.on_nonfinite != "ignore" and (bad := _bad_members(y0[None])) is not None:
        raise ValueError(f"y0 holds NaN or infinity in {_listed(bad[0], request.first_member)}.")
    if request.bm is not None and request.seed is not None:
        raise ValueError("Give bm or seed, not both: a Brownian object has its own seed.")


class Solve:
    """A checked request. `chunks` runs it."""

    def __init__(self, request: Request, low_memory: bool = False) -> None:
        _check(request)
        self.request, self.low_memory = request, low_memory and torch.is_grad_enabled()
        y0, resumed = request.y0, request.extra_solver_state
        self.dt = positive("dt", request.dt)
        self.ts, precision = read_times(request.ts)
        named = check_backend(request.backend, y0.device)
        y = y0.to(working_dtype(y0.dtype, "y0"))
        backwards = bool((self.ts[-1] < self.ts[0]).any())
        sde = Coefficients(request.sde, request.names, y0.dtype, backwards)
        t0 = torch.tensor(-self.ts[0] if backwards else self.ts[0], dtype=y.dtype.to_real(), device=y.device)
        self.problem = problem = Problem(sde, y, t0, self.dt, request.method, request.options or {}, request.bm)
        self.state = problem.initial_state(resumed)
        if isinstance(resumed, SolverState):
            self.grid: Grid = resumed_grid(resumed, self.ts, self.dt, precision)
            self.start, seed = resumed.start, resumed.seed if request.seed is None else request.seed
        else:
            self.grid, self.start, seed = grid_for(self.ts, self.dt, precision), float(self.ts[0]), request.seed
        self.seed = resolve(seed, len(y)) if request.bm is None else 0
        kernels, place = noise_place(y.device, named)
        if request.bm is None:
            keys = make_keys(self.seed, time_bits(self.start), request.first_member, place)
            mode = "mixed" if len(self.grid.side_steps) else "drawn"
            self.source: Source = Counter(kernels, keys, len(y), problem.widths, t0.dtype, place, mode)
        else:
            shape = (len(y), 1) if sde.noise_type == "scalar" else problem.noise_shape
            self.source = Given(request.bm, shape, problem.widths, t0.dtype, y.device)
        self.choose()
        self._reported = request.on_nonfinite == "ignore"

    def choose(self) -> None:
        request = self.request
        self.tier, self.explanation = choose(self.problem, self.source, request.backend, request.tier, self.grid.events)

    def chunks(self, most_outputs: int, initial: bool = True) -> Iterator[Chunk]:
        """The outputs, at most about `most_outputs` at a time, starting with y0 if `initial`."""
        if initial and not self.grid.events:
            yield self.state[:1]
        bar = None
        if self.request.progress:
            from tqdm.auto import tqdm

            bar = tqdm(total=self.grid.events, unit="step")
        stretch = self.grid.stretch
        most = self.tier.most_events(stretch, self.low_memory)
        try:
            for segment in self.grid.segments(min(most, max(1, self.grid.events // 50)) if bar else most, most_outputs):
                self.state, outputs = self.tier.advance(self.state, segment, initial, self.low_memory)
                initial = False
                if bar:
                    bar.update(len(segment))
                if len(outputs):
                    yield outputs
        finally:
            if bar:
                bar.close()

    def finish(self, chunks: Sequence[Chunk], first: int) -> Tensor:
        """Outputs `first` and on as one tensor of y0's dtype, which is searched for NaN and infinity."""
        if all(isinstance(chunk, Tensor) for chunk in chunks):
            ys = chunks[0] if len(chunks) == 1 else torch.cat(chunks)  # type: ignore[arg-type]
        else:
            ys = torch.stack([y for chunk in chunks for y in chunk])
        assert isinstance(ys, Tensor)
        ys = ys.to(self.request.y0.dtype)
        if not self._reported and (bad := _bad_members(ys)) is not None:
            self._reported = True
            index, member = bad.nonzero()[0].tolist()
            t = np.broadcast_to(self.ts[first + index], bad.shape[1:])[member]
            message = (
                f"The solution became NaN or infinite in {_listed(bad.any(0), self.request.first_member)}, first seen "
                f"at output {first + index}, t={t:g}. Try a smaller dt, and check the domains of f and g."
            )
            if self.request.on_nonfinite == "raise":
                raise FloatingPointError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return ys

    def time(self, index: int) -> Tensor:
        return self.problem.t0.new_tensor(self.ts[index])

    def solver_state(self) -> SolverState:
        return SolverState.after(self.grid, self.state[1:], self.seed, self.start)
