"""The test that each kernel must pass against torch, on the data at hand, before its first result is used."""

from __future__ import annotations

import torch
from torch import Tensor

verified: set[object] = set()
"""The kernels that have passed in this process."""


def agree(found: Tensor, expected: Tensor, start: Tensor | float = 0.0, scale: float = 0.0) -> bool:
    """Whether two results differ by little compared with how far they moved from `start`.

    This looks for a wrong kernel, not for rounding: it allows for TF32, and for a few values that fall on different
    sides of a discontinuity. `scale` is the size of the terms, for a result in which they may cancel.
    """
    moved = (expected - start).abs().nan_to_num(0, 0, 0)
    allowed = 0.01 * (moved + moved.mean()) + 32 * torch.finfo(expected.dtype).eps * (expected.abs() + scale)
    close = ((found - expected).abs() <= allowed + 1e-30) | ~(found.isfinite() | expected.isfinite())
    return int((~close).sum()) <= close.numel() // 500


def require(agreed: bool, kernel: str) -> None:
    if not agreed:
        raise RuntimeError(f"The {kernel} kernel disagreed with torch. Please report this, and use backend='torch'.")
