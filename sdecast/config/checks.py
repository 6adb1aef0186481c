"""Checks on the plain arguments that several public functions share."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def check_choice(name: str, value: str | None, choices: Collection[str | None]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(filter(None, choices))}.")


def check_count(name: str, value: int, least: int = 1, most: int = 10**9) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= value <= most:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} to {most:,}.")


def check_seed(seed: int) -> None:
    check_count("seed", seed, least=0, most=2**63 - 1)


def check_number(name: str, value: float, positive: bool = False, most: float = math.inf) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or not 0 <= value <= most or (positive and value == 0):
        limit = f" and at most {most:,}" if most < math.inf else ""
        raise ValueError(
            f"{name} is {value!r}, but must be {'above 0' if positive else '0 or more'}{limit}, and finite."
        )


def pick_device(device: "str | torch.device") -> "torch.device":
    """The named device, checked and ready for work. "auto" is CUDA if there is one, and else the CPU."""
    import torch  # Commands import this module to build their --help.

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The device {str(device)!r} cannot be used: {reason}. Try cpu or auto.") from None
    if probe.is_cpu:
        # glibc returns freed blocks to the system, and faults them in again, until it has seen a larger one freed.
        # Freeing one near its 32 MB limit takes an SQG step from 3.2 ms to 1.3 ms.
        torch.empty(30_000_000, dtype=torch.uint8)
    return probe.device
