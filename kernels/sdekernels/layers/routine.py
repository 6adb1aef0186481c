"""Launches hand-written kernels. LLVM is imported when the first one is needed."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@functools.cache
def native_lanes() -> int:
    from ..cpu.kernel import _register_bits

    return _register_bits() // 32


def dense(x: Tensor) -> Tensor:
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
    from ..cpu import threads
    from .machine import build

    function, fixed = build(write, lanes, settings)

    def launch(items: int, *arguments: Tensor | int, scratch: int = 0) -> None:
        workers, floats = max(1, min(items, torch.get_num_threads())), fixed + -(-scratch // 16) * 16
        memory = torch.empty(workers * floats, dtype=torch.float32, device="cpu")
        words = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
        block = array.array("q", [0, 0, items, memory.data_ptr(), 4 * floats, *words])
        threads.run(function, block.buffer_info()[0], workers)

    return launch
