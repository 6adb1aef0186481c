"""Refusing requests that cannot fit, before anything is allocated."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def memory(device: "torch.device | None" = None) -> float:
    """The bytes that this process may use: a CUDA card's, or else the machine's or its container's."""
    if device is not None and device.type == "cuda":
        import torch  # `prepare` runs without it.

        return torch.cuda.get_device_properties(device).total_memory
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require_memory(size: float, what: str, repair: str, device: "torch.device | None" = None) -> None:
    """Refuse `size` bytes unless they fit in half the memory, which leaves room for one working copy."""
    if size > (total := memory(device)) / 2:
        raise MemoryError(
            f"{what} would take {gigabytes(size)}, more than half of the {gigabytes(total)} of memory. {repair}"
        )
