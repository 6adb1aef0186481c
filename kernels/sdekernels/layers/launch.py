"""Launches hand-written kernels. LLVM is imported when the first one is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def native_lanes() -> int:
    from ..cpu.routine import register_bits

    return register_bits() // 32


def row_major(x: Tensor) -> Tensor:
    """`x` with its values in row-major memory, and no sign or conjugation pending."""
    return x.resolve_conj().resolve_neg().contiguous()


def channels_last(x: Tensor) -> Tensor:
    return x.resolve_neg().contiguous(memory_format=torch.channels_last)


def new_field(like: Tensor, channels: int) -> Tensor:
    """Uninitialised channels-last memory for the batch and the grid of `like`."""
    shape = len(like), channels, *like.shape[2:]
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


@functools.cache
def routine(write: Callable[..., None], lanes: int, *settings: Any) -> Callable[..., None]:
    """`launch(items, *arguments, scratch=0)` for the kernel that `write(writer, *settings)` writes.

    Arguments are integers and CPU tensors. Nothing checks a tensor's size or layout: that is the caller's duty.
    `scratch` is the number of floats at the writer's `remaining_scratch`.
    """
    from ..cpu.routine import Routine

    def emit(*place: Any) -> int:
        from .language import Writer  # it imports Numba, which a cached kernel does without

        k = Writer(*place)
        write(k, *settings)
        return 4 * k.scratch_floats

    compiled = Routine(repr([write.__module__, write.__name__, settings]), emit, lanes)

    def launch(items: int, *arguments: Tensor | int, scratch: int = 0) -> None:
        words = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
        compiled(max(1, min(items, torch.get_num_threads())), [0, items, *words], 4 * scratch)

    return launch
