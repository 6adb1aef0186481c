"""Ensembles from arrays: which noise each member gets, and how many are solved at once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

import sdesolve

from .nets.dynamics import Dynamics, hour_of_day
from .times import HOUR, show_duration, show_time

# Grid cells in one batch of members. On a CPU, larger batches fall out of the cache.
BATCH_CELLS = {"cpu": 2**15}
ACCELERATOR_BATCH_CELLS = 2**20
MOST_STEPS = 10**6


@dataclass(frozen=True)
class Start:
    """Where a forecast begins. Members take the `states`, (number, channel, y, x) in physical units, in turn."""

    states: np.ndarray
    time: np.datetime64
    trajectory: str = ""

    def seed(self, seed: int, member: int) -> int:
        """The member's own seed, so that its noise does not depend on what else is forecast with it."""
        name = f"{seed} {self.time.astype('M8[ns]').astype(np.int64)} {member} {self.trajectory}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


@torch.no_grad()
def run_ensembles(
    dynamics: Dynamics,
    starts: Sequence[Start],
    leads: np.ndarray,
    members: int,
    seed: int,
    dt_hours: float,
    progress: bool = False,
) -> np.ndarray:
    """Forecasts in physical units, shaped (start, member, lead, channel, y, x), at distinct rising `leads`."""
    hours, normaliser, device = leads / HOUR, dynamics.normaliser, dynamics.noise.device
    if (steps := hours[-1] / dt_hours) > MOST_STEPS:
        raise ValueError(
            f"A lead of {show_duration(leads[-1])} takes {steps:,.0f} steps, and the limit is {MOST_STEPS:,}. "
            "Ask for a shorter lead or a longer dt."
        )
    # Ending on a whole step keeps the last lead the same as it is in a longer forecast.
    ts = np.union1d([0.0, hours[-1] if abs(steps - round(steps)) < 1e-6 else np.ceil(steps) * dt_hours], hours)
    wanted = np.searchsorted(ts, hours).tolist()
    shape = starts[0].states.shape[1:]
    result = np.empty((len(starts) * members, len(leads), *shape), np.float32)
    size = max(1, BATCH_CELLS.get(device.type, ACCELERATOR_BATCH_CELLS) // (shape[1] * shape[2]))
    with tqdm(desc="forecasting", total=len(result), unit="member", disable=None if progress else True) as bar:
        for first in range(0, len(result), size):
            batch = [(starts[row // members], row % members) for row in range(first, min(first + size, len(result)))]
            states = np.stack([start.states[member % len(start.states)] for start, member in batch])
            sde = dynamics.sde(hour_of_day(np.array([start.time for start, _ in batch])).to(device))
            z0 = normaliser.encode(torch.from_numpy(states).to(device))
            seeds = [start.seed(seed, member) for start, member in batch]
            # The check below names the start and the member, where the solver knows only rows of this batch.
            zs = sdesolve.sdeint(sde, z0, ts, dt=dt_hours, method="euler", seed=seeds, on_nonfinite="ignore")
            block = result[first : first + size]
            block[...] = normaliser.decode(zs[wanted]).transpose(0, 1).cpu().numpy()
            block[:, hours == 0] = states[:, None]
            if len(bad := np.argwhere(~np.isfinite(block).all((2, 3, 4)))):
                (start, member), lead = batch[bad[0, 0]], leads[bad[0, 1]]
                run = f" in trajectory {start.trajectory}" if start.trajectory else ""
                raise FloatingPointError(
                    f"Member {member} of the forecast from {show_time(start.time)}{run} is not finite at lead "
                    f"{show_duration(lead)}. Try a shorter dt, or train for longer."
                )
            bar.update(len(batch))
    return result.reshape(len(starts), members, *result.shape[1:])
