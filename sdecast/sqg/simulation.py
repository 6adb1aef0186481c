"""SQG runs as datasets."""

import math
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from ..config.checks import check_count, check_number, check_seed, pick_device
from ..config.times import Duration, parse_duration
from ..data.sqg import DAY, Physics
from ..storage.sizes import require_memory
from .solver import SQG

START = np.datetime64("2000-01-01", "ns")
ONSET_DAYS = 20  # the jet's first instability overshoots, and can blow up unless it is taken in half steps
CHECKED_EVERY = 72  # steps
CPU_BATCH = 16  # 0.26 ms a step and trajectory at 64x64, against 0.55 ms for one; larger batches leave the cache


def simulate_sqg(
    trajectories: int = 4,
    days: float = 100,
    every: Duration = "6h",
    spinup_days: float = 300,
    size: int = 64,
    seed: int = 0,
    device: str = "auto",
    advection: float = Physics.advection,
    progress: bool = False,
) -> xr.Dataset:
    """Independent runs of SQG turbulence, as `theta(trajectory, time, surface, y, x)` in kelvin.

    Each starts from rest plus noise, spins up unrecorded, and is then saved at intervals
    of `every` for `days`, both ends included. The dates are nominal and begin at 2000-01-01.
    """
    check_count("trajectories", trajectories)
    check_count("size", size, most=2048)
    check_number("days", days, most=36_500)
    check_number("spinup_days", spinup_days, most=36_500)
    check_number("advection", advection)
    check_seed(seed)
    target = pick_device(device)
    # The step shrinks with the cells, to keep the Courant number of the 64x64 benchmark.
    physics = Physics(size=size, advection=advection, dt=Physics.dt / math.ceil(size / Physics.size))
    interval = parse_duration(every, "every")
    seconds = float(interval / np.timedelta64(1, "s"))
    stride, spinup = round(seconds / physics.dt), round(spinup_days * DAY / physics.dt)
    if stride == 0 or abs(stride * physics.dt - seconds) > 1e-6:
        raise ValueError(f"every is {every!r}, but must be a multiple of the time step, {physics.dt / 60:g}min.")
    count = int(days * DAY / seconds + 1e-9) + 1
    require_memory(8 * trajectories * count * size**2, "The runs", "Ask for fewer trajectories or days.")

    usual, careful = SQG(physics, target), SQG(replace(physics, dt=physics.dt / 2), target)
    onset = round(ONSET_DAYS * DAY / physics.dt)
    theta = np.empty((trajectories, count, 2, size, size), np.float32)
    batch = CPU_BATCH if target.type == "cpu" else max(1, 2**21 // size**2)
    total = trajectories * (spinup + stride * (count - 1))
    with tqdm(desc="simulating", total=total, unit="step", disable=None if progress else True) as bar:

        def advance(state: torch.Tensor, step: int, stop: int) -> torch.Tensor:
            while step < stop:
                part = min(CHECKED_EVERY, stop - step)
                solver, substeps = (careful, 2) if step < onset else (usual, 1)
                state = solver.advance_spectrum(state, substeps * part)
                step += part
                bar.update(part * len(state))
                if not state.isfinite().all():
                    day = step * physics.dt / DAY
                    raise FloatingPointError(f"The simulation blew up by day {day:.0f}. Lower advection ({advection}).")
            return state

        for first in range(0, trajectories, batch):
            runs = range(first, min(first + batch, trajectories))
            noise = np.stack([np.random.default_rng([seed, run]).normal(size=(2, size, size)) for run in runs])
            rest = torch.from_numpy(noise - noise.mean((-2, -1), keepdims=True)).to(usual.equilibrium)
            state = torch.fft.rfft2(rest, norm="forward")
            for index, (step, stop) in enumerate(pairwise([0, *range(spinup, spinup + stride * count, stride)])):
                state = advance(state, step, stop)
                theta[first : runs.stop, index] = torch.fft.irfft2(state, norm="forward").cpu().numpy()

    position = np.arange(size) * physics.length / size
    attrs = {"units": "K", "long_name": "surface potential temperature perturbation"}
    return xr.Dataset(
        {"theta": (("trajectory", "time", "surface", "y", "x"), theta, attrs)},
        {
            "trajectory": np.arange(trajectories),
            "time": START + interval * np.arange(count),
            "surface": [0, 1],
            "y": ("y", position, {"units": "m"}),
            "x": ("x", position, {"units": "m"}),
        },
        {"source": "sdecast SQG simulation", "seed": seed, "spinup_days": spinup_days, **asdict(physics)},
    )
