"""The state that lets one solve go on where another ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .grid import Grid, snap_tolerance


class SolverState(tuple[Tensor, ...]):
    """What the scheme carries between steps, as in torchsde, with the seed and the place in the noise stream."""

    seed: int | np.ndarray | None  # None if the solve was given none: each continuation then draws its own
    start: float
    end: float
    steps: int
    sign: int
    grid: tuple[float, float, int] | None  # origin, dt and last step, if the solve ended on a grid point

    @classmethod
    def after(cls, grid: Grid, carried: Sequence[Tensor], seed: int | np.ndarray | None, start: float) -> SolverState:
        state = cls(carried)
        state.seed, state.start = seed, start
        state.steps = grid.counted + grid.last
        state.sign = grid.sign
        state.end = float(grid.times[-1]) * grid.sign
        state.grid = (grid.origin, grid.dt, grid.last) if grid.ends_on_grid else None
        return state


def resumed_grid(state: SolverState, ts: np.ndarray, dt: float, precision: float) -> Grid:
    """The earlier solve's grid, continued if it can be. Either way the noise is new."""
    if abs(ts[0] - state.end) > snap_tolerance(state.end, state.start, dt, max(precision, 2.0**-23)):
        raise ValueError(f"extra_solver_state is from a solve that ended at t={state.end}, but ts starts at {ts[0]}.")
    if state.grid and state.grid[1] == dt and (ts[-1] - ts[0]) * state.sign >= 0:
        origin, _, last = state.grid
        return Grid(ts, dt, precision, origin, last, state.steps - last)
    return Grid(ts, dt, precision, counted=state.steps)
