"""A program as a CPU routine."""

from __future__ import annotations

from typing import Any

import torch

from ..ir.graph import BITS, NARROW
from ..ir.program import Program
from .routine import Routine, register_bits

_THREADED_WORK = 100_000
"""Operations, summed over lanes, below which waking a second thread costs more than it saves."""

_CLOSED_FORM, _MANY_MEMBERS = 128, 2048


def lanes(dtype: str, members: int | None = None, width: int = 0, layers: bool = False) -> int:
    """Lanes in a tile of a field, or of members whose widest value is `width`, with dense `layers` or without.

    Two registers hide most of the latency of arithmetic. Closed forms are a fifth faster still with four, where there
    are members enough to keep every thread busy with such tiles.
    """
    one = register_bits() // BITS[dtype]
    if members is None:
        return 2 * one
    if members <= one:
        return one
    if width <= _CLOSED_FORM and not layers and members >= _MANY_MEMBERS:
        return 4 * one
    return min(4 * one, 32) if width <= NARROW else 2 * one


class Kernel:
    """A program as machine code."""

    def __init__(self, program: Program) -> None:
        def write(*place: Any) -> int:
            from .emit import emit  # it imports Numba, which a cached kernel does without

            return emit(program, *place)

        self.lanes = program.lanes
        self._buffers, self._integers = list(program.buffers), program.integers
        self._routine = Routine(program.digest(), write, program.lanes)

    def fits(self, device: torch.device, may_spill: bool) -> bool:
        return True

    def workers(self, tiles: int, work: float, memory: int = 0) -> int:
        """How many workers to share `tiles` among, where a lane does `work` operations."""
        return 1 if tiles * self.lanes * work < _THREADED_WORK else min(tiles, torch.get_num_threads())

    def __call__(self, tiles: int, workers: int, arguments: dict[str, Any]) -> None:
        arguments["tiles"], arguments["share"] = tiles, -(-tiles // workers)
        words = [arguments[name].data_ptr() for name in self._buffers]
        words += [arguments[name] for name in self._integers]
        self._routine(workers, words)
