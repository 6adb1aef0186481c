"""Refusing requests that cannot fit, before anything is allocated."""

import os
from contextlib import suppress
from pathlib import Path


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def memory() -> float:
    """The bytes that this process may use: the machine's memory, or its container's limit."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_memory(size: float, what: str, repair: str) -> None:
    """Refuse `size` bytes unless they fit in half the memory, which leaves room for one working copy."""
    if size > memory() / 2:
        raise MemoryError(
            f"{what} would take {gigabytes(size)}, more than half of the {gigabytes(memory())} of memory. {repair}"
        )
