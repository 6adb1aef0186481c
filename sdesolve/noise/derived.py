"""The other forms in which torchsde's programs ask for a `BrownianInterval`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .interval import DEPTH, BaseBrownian, BrownianInterval
from .seeds import Seed

_HORIZON = 2.0**16
"""The length of a `BrownianPath`'s first tree. Seeded paths depend on it."""


class BrownianTree(BrownianInterval):
    """A path like `w0` that starts there at t0 and, if `w1` is given, ends there at t1 (by default t0 + 1).

    `tree(t)` is its value and `tree(ta, tb)` its increment. With a seed for each member as `entropy`, row i is the
    path of a one-member tree with seed i. `pool_size`, `cache_depth` and `safety` have no effect.
    """

    def __init__(
        self,
        t0: Any,
        w0: Tensor,
        t1: Any = None,
        w1: Tensor | None = None,
        entropy: Seed = None,
        tol: float = 1e-6,
        pool_size: int = 24,
        cache_depth: int = 9,
        safety: float | None = None,
    ) -> None:
        end = float(t0) + 1 if t1 is None else t1
        W = None if w1 is None else w1 - w0
        super().__init__(t0, end, w0.shape, w0.dtype, w0.device, entropy, tol=tol, W=W)
        self._w0 = w0

    def __call__(self, t: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        result = super().__call__(t, tb, return_U, return_A)
        return result + self._w0 if tb is None and not (return_U or return_A) else result


class BrownianPath(BrownianTree):
    """A path like `w0` that starts there at t0. `window_size` has no effect."""

    def __init__(self, t0: Any, w0: Tensor, window_size: int = 8, *, entropy: Seed = None) -> None:
        super().__init__(t0, w0, float(t0) + _HORIZON, entropy=entropy, tol=2.0**-DEPTH)


class ReverseBrownian(BaseBrownian):
    """The increments of another path with time negated: the interval [ta, tb] is its [-tb, -ta]."""

    def __init__(self, base_brownian: Any) -> None:
        self.base_brownian = base_brownian
        for name in ("shape", "dtype", "device", "levy_area_approximation"):
            setattr(self, name, getattr(base_brownian, name))

    def __repr__(self) -> str:
        return f"ReverseBrownian({self.base_brownian!r})"

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        if tb is None:
            raise ValueError("ReverseBrownian gives increments only: pass both ends of the interval.")
        found = self.base_brownian(-tb, -ta, return_U=return_U, return_A=return_A)
        if not (return_U or return_A):
            return found
        W, *areas = found  # the same increments in the opposite order: H and A change sign
        if return_U:
            areas[0] = (tb - ta) * W - areas[0]
        if return_A:
            areas[-1] = -areas[-1]
        return W, *areas


def brownian_interval_like(
    y: Tensor,
    t0: Any = 0.0,
    t1: Any = 1.0,
    size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **keywords: Any,
) -> BrownianInterval:
    """A `BrownianInterval` with y's shape, dtype and device, unless others are given."""
    return BrownianInterval(t0, t1, y.shape if size is None else size, dtype or y.dtype, device or y.device, **keywords)
