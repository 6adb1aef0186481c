"""Runs a compiled function on several threads at once.

Where torch uses OpenMP we borrow its team. Those threads spin for a while after every torch operation, so threads of
our own would fight them for the cores, and would take about 50 microseconds to wake.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL during a call


def _openmp() -> Callable[..., None] | None:
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = [Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start


_team = _openmp()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sdekernels")


def _after_fork() -> None:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _team
    _team = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(entry: Callable[[int], None], address: int, threads: int) -> None:
    """Call `entry(address)` on up to `threads` threads and wait for them all."""
    if threads == 1:
        entry(address)
    elif _team is not None:
        _team(entry, address, threads, 0)
    else:
        others = [_pool().submit(entry, address) for _ in range(threads - 1)]
        try:
            entry(address)
        finally:  # even an interrupt must wait: the caller frees the memory that the others write
            for other in others:
                if not other.cancel():
                    other.result()
