"""The test that each kernel must pass against torch, on the data at hand, before its first result is used."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .backends import KernelError

_verdicts: dict[Hashable, bool] = {}


def agree(found: Tensor, expected: Tensor, start: Tensor | float = 0.0, scale: float = 0.0) -> bool:
    """Whether two results differ by little compared with how far they moved from `start`.

    This looks for a wrong kernel, not for rounding: it allows for TF32, and for a few values that fall on different
    sides of a discontinuity. `scale` is the size of the terms, for a result in which they may cancel.
    """
    moved = (expected - start).abs().nan_to_num(0, 0, 0)
    allowed = 0.01 * (moved + moved.mean()) + 32 * torch.finfo(expected.dtype).eps * (expected.abs() + scale)
    close = ((found - expected).abs() <= allowed + 1e-30) | ~(found.isfinite() | expected.isfinite())
    return int((~close).sum()) <= close.numel() // 500


def trusted(key: Hashable, kernel: str, agrees: Callable[[], bool]) -> bool:
    """Whether the kernel that `key` names may be used. On first use `agrees` runs it beside torch.

    One that disagrees, or cannot be compiled or launched, is reported once, and its caller computes with torch.
    """
    if key not in _verdicts:
        try:
            fault = None if agrees() else "it disagreed with torch"
        except KernelError as error:
            fault = str(error)
        if fault:
            warnings.warn(f"A {kernel} kernel is not used, because {fault}. Please report this.", stacklevel=1)
        _verdicts[key] = fault is None
    return _verdicts[key]
