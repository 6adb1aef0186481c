"""One trajectory kernel, with the values that its inputs have in this solve."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdekernels import DTYPES, CheckFailed, KernelError, Run, Trajectory, agree, gradient_inputs, solve, table

from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Counter, Source
from ..integrate.tier import State
from ..tracing.graphs import graphs_of
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from ..tracing.trace import moved
from ..tracing.translate import pack
from .fusion import Fused, fused
from .torch import TorchStep


class Tables(NamedTuple):
    """What varies with the time. Event n reads row `rows[n, k]` of `tensors[k]`."""

    tensors: Sequence[Tensor] = ()
    rows: Tensor | None = None


NO_TABLES = Tables()

_TORCH_STEP = 3e6
"""What the calls of a step in torch cost at least, in a kernel's multiply-adds."""


class Kernel(NamedTuple):
    """A variant of a trajectory, and the values of its inputs."""

    trajectory: Trajectory
    backend: str
    variant: Any
    numbers: Tensor
    shared: Tensor
    own: Tensor


def fuse(
    problem: Problem, recordings: Mapping[str, Recording], varying: frozenset[int] = frozenset()
) -> tuple[Fused, list[Tensor], list[float]]:
    """The problem's step as one graph, with the tensors and the numbers of its inputs. Raises `Unfusable`."""
    y0 = problem.y0
    graphs, tensors, numbers = graphs_of(recordings, DTYPES[y0.dtype], problem.sde.matrix)
    size = y0.numel() // y0.shape[0]
    return fused(graphs, problem.scheme, problem.equation, size, problem.widths, varying), tensors, numbers


def _wins(trajectory: Trajectory, members: int, lanes: int) -> bool:
    """Whether a CPU kernel beats torch. It spreads only members over lanes and threads; torch spreads a layer too.

    Costs are in the kernel's multiply-adds, of which a core does 10^5 in a microsecond. They were fitted on one thread.
    """
    threads = torch.get_num_threads()
    work = trajectory.layers + 2 * (trajectory.work - trajectory.layers)
    kernel = math.ceil(math.ceil(members / lanes) / threads) * lanes * work
    return kernel < _TORCH_STEP + 3 * max(members, 2) * work / max(1, threads / 2)


class Launcher:
    """Raises `Unfusable` if the recordings do not make a kernel. The numbers `varying` come from tables."""

    def __init__(
        self,
        problem: Problem,
        source: Source,
        backend: str,
        recordings: Mapping[str, Recording],
        varying: frozenset[int] = frozenset(),
    ) -> None:
        self.problem, self.source, self.backend = problem, source, backend
        y0 = problem.y0
        self.fused, self.tensors, numbers = fuse(problem, recordings, varying)
        self.trajectory = self.fused.trajectory
        self.variant = self.trajectory.variant(backend, y0.shape[0], source.keys.keying, source.mode)
        if backend == "numba" and not problem.request.tier and not _wins(self.trajectory, len(y0), self.variant.lanes):
            raise Unfusable(f"a step is so large that {len(y0)} members cannot keep a kernel busy; use a larger batch")
        shared, own = pack(self.fused.context, self.tensors, y0)
        held = table(numbers or [0.0], y0.dtype, y0.device)
        self.kernel = Kernel(self.trajectory, backend, self.variant, held, shared, own)

    def needs_gradient(self, *others: Tensor) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in (self.kernel.shared, self.kernel.own, *others))

    def check(self, segment: Segment | None, tables: Tables = NO_TABLES) -> None:
        """Raises `Unfusable` unless the kernel fits the device, and agrees with torch on the segment's first event."""
        try:
            if self.backend == "triton" and not self._fits(tables):
                raise Unfusable("it is too wide for the GPU's registers")
            if segment is None or (self.backend, self.variant) in self.fused.checked:
                return
            agrees = self._agrees_with_torch(segment.part(0, 1), tables)
        except CheckFailed:
            raise Unfusable("one of its checks or branches goes another way at a nearby state") from None
        except KernelError as error:
            raise Unfusable(str(error)) from None
        if not agrees:
            warnings.warn("A fused kernel disagreed with torch and is not used. Please report this.", stacklevel=1)
            raise Unfusable("its kernel disagreed with torch")
        self.fused.checked.add((self.backend, self.variant))

    def _fits(self, tables: Tables) -> bool:
        variants: list[tuple] = [(self.variant,)]
        if self.needs_gradient(self.problem.y0, *tables.tensors):
            needed = [x.requires_grad for x in (self.kernel.shared, self.kernel.own, *tables.tensors)]
            variants.append((self.variant, gradient_inputs(*needed)))
        insisted = self.problem.request.tier is not None
        return all(self.trajectory.kernels(self.backend, *x).fits(self.problem.y0.device, insisted) for x in variants)

    def _agrees_with_torch(self, event: Segment, tables: Tables) -> bool:
        """The step starts from another state than the recorded one. A Brownian object is not asked for its noise."""
        problem, source = self.problem, self.source
        y = moved(problem.y0)
        counter = Counter(self.backend, source.keys, len(y), problem.widths, y.dtype, source.place)
        with torch.no_grad():
            state = problem.initial_state(y, None)
            found, found_outputs = launch(self.kernel, counter, state, event, False, tables)
            expected, outputs = TorchStep(problem, counter).advance(state, event, False, False)
        pair = (found_outputs[0], outputs[0]) if event.outputs else (found[0], expected[0])
        return agree(*pair, y, problem.request.dt)

    def launch(self, state: State, segment: Segment, initial: bool, tables: Tables = NO_TABLES) -> tuple[State, Tensor]:
        return launch(self.kernel, self.source, state, segment, initial, tables)


def launch(
    kernel: Kernel, source: Source, state: State, segment: Segment, initial: bool, tables: Tables = NO_TABLES
) -> tuple[State, Tensor]:
    """As a tier's `advance`. Raises `CheckFailed` where torch would raise, or would take another branch."""
    y = state[0]
    all_given = kernel.variant.noise == "given"
    rows = np.arange(len(segment)) if all_given else segment.sides

    def given() -> Sequence[Tensor]:
        if not len(rows):
            return [kernel.numbers] * len(source.widths)  # which the kernel never reads
        return [part.contiguous() for part in source.draw(segment, rows)]

    outputs = segment.outputs + initial
    run = Run(
        backend=kernel.backend,
        variant=kernel.variant,
        keys=source.keys,
        events=segment.events(y.dtype, y.device, all_given, int(initial)),
        outputs=outputs,
        initial=initial,
        stretch=segment.grid.stretch,
        numbers=kernel.numbers,
        given=given,
        rows=tables.rows,
    )
    last, out = solve(kernel.trajectory, run, _flattened(state), kernel.shared, kernel.own, tables.tensors)
    return _unflattened(last, state), out if y.dim() == 2 else out.view(outputs, *y.shape)


def _flattened(state: State) -> Tensor:
    """(members, width), with all that a member carries in one row."""
    rows = [x if x.dim() == 2 else x.reshape(x.shape[0], -1) for x in state]
    return torch.cat(rows, 1) if len(rows) > 1 else rows[0].contiguous()


def _unflattened(flat: Tensor, like: State) -> State:
    parts = flat.split([math.prod(x.shape[1:]) for x in like], 1) if len(like) > 1 else [flat]
    return tuple([part if x.dim() == 2 else part.reshape(x.shape) for part, x in zip(parts, like, strict=True)])
