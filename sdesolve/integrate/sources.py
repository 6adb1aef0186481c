"""Where a solve's noise comes from: the counter, or a Brownian object.

Both give, for each event, the parts that its scheme asks for, scaled to unit variance: the increment, the space-time
area, and normals for the Levy area (from a Brownian object, that area itself).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sdekernels import Keys, normals, table, walk

from ..noise.bridge import bridge_terms
from ..noise.interval import BrownianInterval
from ..noise.seeds import SIDE, make_keys, noise_place, seeds_by_start, time_bits
from .grid import Segment
from .problem import Problem


@dataclass(frozen=True)
class Counter:
    """Noise that is a function of the keys and the step. Part k has `widths[k]` numbers for each member."""

    backend: str
    keys: Keys
    members: int
    widths: Sequence[int]
    dtype: torch.dtype
    place: torch.device
    mode: str = "drawn"  # or "mixed", if the solve has side steps, whose noise a kernel must be given

    def draw(self, segment: Segment, rows: np.ndarray) -> list[Tensor]:
        """One (rows, members, width) tensor for each part."""
        stream, steps, fractions = segment.grid.stream, segment.steps[rows], segment.fractions[rows]
        steps, parts = steps + segment.grid.counted, min(len(self.widths), 2)
        if (fractions == 1).all():
            return [self._normals(steps, stream + k, width) for k, width in enumerate(self.widths)]
        owners, nodes, weights = bridge_terms(fractions, parts)
        last = np.diff(owners, append=len(rows)) > 0
        index = np.stack([steps[owners], stream + SIDE * nodes, np.where(last, owners, -1)], 1)
        carried = (nodes > 0)[:, None, None] * np.eye(parts)
        tables = self._integers(index), table(np.concatenate([carried, weights], 2), self.dtype, self.place)
        result = walk(self.backend, self.keys, *tables, len(rows), self.members, self.widths[0])
        return result + [self._normals(steps, self._integers(index[last, 1] + 2), m) for m in self.widths[2:]]

    def _integers(self, values: np.ndarray) -> Tensor:
        return table(values, torch.int64, self.place)

    def _normals(self, steps: np.ndarray, stream: Tensor | int, width: int) -> Tensor:
        return normals(self.backend, self.keys, self._integers(steps), stream, self.members, width, self.dtype)


@dataclass(frozen=True)
class Given:
    """Noise from a Brownian object, called as torchsde calls it. Its increments must have one of `shapes`."""

    bm: Any
    shapes: Sequence[tuple[int, ...]]
    widths: Sequence[int]
    dtype: torch.dtype
    place: torch.device
    keys: Keys  # for the chances of crossings and jumps
    mode = "given"

    def draw(self, segment: Segment, rows: np.ndarray) -> list[Tensor]:
        starts, ends = segment.bounds[:, rows]
        return self.between(starts, ends, segment.grid.sign)

    def between(self, starts: np.ndarray, ends: np.ndarray, sign: int) -> list[Tensor]:
        """The parts over intervals, (n,) or (n, members), of the solver's time, which is `sign` times the user's."""
        lower, upper = (starts, ends) if sign > 0 else (-ends[::-1], -starts[::-1])
        if hasattr(self.bm, "increments"):
            parts = self.bm.increments(lower, upper, len(self.widths))
        else:
            parts = [torch.stack(x) for x in zip(*map(self._ask, lower.tolist(), upper.tolist()), strict=True)]
        if (shape := tuple(parts[0].shape[1:])) not in self.shapes:
            raise ValueError(f"bm gave increments of shape {shape}, but this SDE needs {self.shapes[-1]}.")
        dt = np.maximum(ends - starts, 1e-30)
        scales = sign * dt**-0.5, (12 / dt) ** 0.5, np.full_like(dt, sign)
        result = []
        for part, scale, width in zip(parts, scales, self.widths, strict=False):
            part = (part if sign > 0 else part.flip(0)).to(self.place, self.dtype).flatten(1)
            part = part.view(len(dt), shape[0], part.shape[1] // shape[0] if shape[0] else width)
            part = part * torch.from_numpy(scale.reshape(len(dt), -1, 1)).to(part)
            result.append(pad(part, (0, width - part.shape[-1])) if width > part.shape[-1] else part)
        return result

    def _ask(self, start: float, end: float) -> tuple[Tensor, ...]:
        areas = dict.fromkeys(("return_U", "return_A")[: len(self.widths) - 1], True)
        try:
            found = self.bm(start, end, **areas)
        except (TypeError, AttributeError):  # torchsde gives tensors, and some objects count on that
            found = self.bm(*torch.tensor([start, end], dtype=self.dtype, device=self.place), **areas)
        if not areas:
            return (found,)
        W, U, *A = found
        return W, U / (end - start) - W / 2, *A


Source = Counter | Given


def source_for(problem: Problem) -> Source:
    request, widths, dtype = problem.request, problem.widths, problem.y0.dtype.to_real()
    members, device = len(problem.y0), problem.y0.device
    backend, place = noise_place(device, problem.backend)
    keys = make_keys(problem.seed, time_bits(problem.start), request.first_member, place, request.antithetic)
    if request.bm is None and not request.adaptive:
        mode = "mixed" if len(problem.grid.side_steps) else "drawn"
        return Counter(backend, keys, members, widths, dtype, place, mode)
    shapes = [(members, widths[0]), problem.noise_shape]
    if request.logqp and problem.sde.noise_type == "diagonal":  # the divergence has no noise
        shapes += [tuple(request.y0.shape), (members, widths[0] - 1)]
    if request.bm is None:
        return Given(_tree(problem, shapes[0], dtype), shapes, widths, dtype, device, keys)
    if problem.own_times and not hasattr(request.bm, "increments"):
        raise ValueError("For members with times of their own, bm must be a BrownianInterval or a BrownianTree.")
    return Given(request.bm, shapes, widths, dtype, device, keys)


def own_seeds(problem: Problem) -> np.ndarray:
    """A seed for each member, where members have times of their own."""
    starts = np.broadcast_to(problem.ts[0], len(problem.y0))
    return seeds_by_start(problem.seed, starts, problem.request.first_member)


def _tree(problem: Problem, shape: tuple[int, ...], dtype: torch.dtype) -> BrownianInterval:
    """The noise of adaptive steps: a rejected step must keep its path."""
    first, last = (0, 1) if problem.own_times or len(problem.ts) == 1 else sorted(problem.ts[[0, -1]])
    return BrownianInterval(
        first,
        last,
        shape,
        dtype,
        problem.y0.device,
        own_seeds(problem) if problem.own_times else problem.seed,
        levy_area_approximation=("none", "space-time", "foster")[len(problem.widths) - 1],
        first_member=problem.request.first_member,
    )
