"""A Brownian path that does not depend on which times are asked for, or in what order."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdekernels import normals

from ..checks import check_choice, check_memory, working_dtype
from .area import davie_area, foster_area
from .pieces import MAX_DEPTH, Pieces
from .seeds import Seed, check_counter, make_keys, resolve, scramble, time_bits

AREAS = {"none": 1, "space-time": 2, "davie": 3, "foster": 3}
"""How many parts each `levy_area_approximation` offers: the increment, the space-time area and the Levy area."""

DEPTH = 40
"""Levels of the tree, where no `tol` is given. Within 2^-40 of the whole interval, the path is its conditional mean."""

_REACH = 2.0**256  # lengths of its interval that a path goes on for
_SALT = 0x7265657274  # keeps a tree's noise apart from the per-step noise of the same seed


class BaseBrownian(abc.ABC):
    """What `sdeint` needs of a Brownian object. Subclasses also give `shape`, `dtype`, `device` and
    `levy_area_approximation`."""

    shape: Any

    @abc.abstractmethod
    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        """W(tb) - W(ta). On request, also the integral U of W(t) - W(ta) over the interval, and the Levy area A."""

    def size(self) -> Sequence[int]:
        return self.shape


class BrownianInterval(BaseBrownian):
    """Brownian motion of shape `size` on [t0, t1], which goes on beyond both ends. Axis 0 is the member.

    Any number of queries take constant memory, and it can be pickled or shared between threads.

    Args:
        entropy: The seed: an integer, one for each member, or None to draw one from torch's generator.
        tol: The path is smooth below this time scale. Each halving of it costs a query one more draw.
        levy_area_approximation: "none", "space-time" (for srk and shark), or "davie" or "foster" (for log_ode).
        W, H: The increment and the space-time area over the whole interval, to condition on.
        dt, pool_size, cache_size, halfway_tree: Hints for torchsde's cache, which have no effect.
        first_member: The number of the first member, as in `sdeint`.
    """

    def __init__(
        self,
        t0: Any = 0.0,
        t1: Any = 1.0,
        size: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        entropy: Seed = None,
        dt: Any = None,
        tol: float = 0.0,
        pool_size: int = 8,
        cache_size: int | None = 45,
        halfway_tree: bool = False,
        levy_area_approximation: str = "none",
        W: Tensor | None = None,
        H: Tensor | None = None,
        *,
        first_member: int = 0,
    ) -> None:
        self.t0, self.t1, self.tol = float(t0), float(t1), float(tol)
        self.dt, self.pool_size, self.cache_size, self.halfway_tree = dt, pool_size, cache_size, halfway_tree
        span = self.t1 - self.t0
        if not 0 <= span < math.inf:
            raise ValueError(f"A Brownian path needs finite t0 <= t1, but they are {self.t0} and {self.t1}.")
        if not self.tol >= 0:
            raise ValueError(f"tol must not be negative, but it is {tol}.")
        check_choice("levy_area_approximation", levy_area_approximation, AREAS)
        self.levy_area_approximation = levy_area_approximation
        self.shape, self.dtype, self.device = _layout(size, dtype, device, W, H)
        if span == 0:
            if any(given is not None and given.any() for given in (W, H)):
                raise ValueError(f"A Brownian path cannot move in no time, but t0 and t1 are both {self.t0}.")
            W = H = None

        members = math.prod(self.shape[:1])
        real = working_dtype(self.dtype, "dtype").to_real()
        check_counter(first_member, members, math.prod(self.shape[1:]))
        check_memory(self.shape, real, self.device, "Split the members, and number them with first_member.")
        self.entropy = resolve(_folded(entropy), members)
        unit = span or 1.0
        self._pieces = Pieces(
            seed=self.entropy,
            salt=scramble(time_bits(self.t0)) ^ _SALT,
            first_member=first_member,
            shape=self.shape,
            dtype=real,
            device=self.device,
            unit=unit,
            depth=_depth(unit, self.tol),
            parts=2 if AREAS[levy_area_approximation] > 1 or H is not None else 1,
            W=W,
            H=H,
        )
        # A bound that was rounded to float32 still counts as the bound, unless that would drop noise that matters.
        self._slack_before, self._slack_after = (min(2.0**-22 * abs(t) / unit, 2.0**-16) for t in (self.t0, self.t1))

    def __repr__(self) -> str:
        fields = f"t0={self.t0}, t1={self.t1}, size={tuple(self.shape)}, dtype={self.dtype}"
        return f"{type(self).__name__}({fields}, levy_area_approximation={self.levy_area_approximation!r})"

    def display_binary_tree(self) -> None:
        """Print the intervals that are stored, as torchsde does. Here that is the root alone."""
        print(f"({self.t0}, {self.t1})")

    def _positions(self, times: np.ndarray) -> np.ndarray:
        """Times in lengths of the interval, from t0."""
        x = (times - self.t0) / self._pieces.unit
        reached = np.abs(x) < _REACH
        if not reached.all():
            raise ValueError(f"A Brownian path over [{self.t0}, {self.t1}] cannot reach t={times[~reached][0]}.")
        inside = (-self._slack_before <= x) & (x <= 1 + self._slack_after)
        return np.where(inside, x.clip(0, 1), x)

    def increments(self, lower: np.ndarray, upper: np.ndarray, parts: int = 1) -> list[Tensor]:
        """The first `parts` of (W, H, A) over many intervals at once, each stacked along a new first axis.

        `lower` and `upper` are float64, of shape (intervals,) or (intervals, members). H is U / dt - W / 2.
        """
        if parts > AREAS[self.levy_area_approximation]:
            needed = "'space-time'" if parts == 2 else "'davie' or 'foster'"
            raise ValueError(f"This needs levy_area_approximation={needed}, not {self.levy_area_approximation!r}.")
        ends = self._positions(np.stack([lower, upper], 1))
        found = self._pieces.increments(ends)
        if parts > 2:
            found.append(self._levy_area(found[0], found[1], ends))
        return found[:parts]

    def _levy_area(self, W: Tensor, H: Tensor, ends: np.ndarray) -> Tensor:
        """The part that W and H leave open is drawn for each interval, from a key made of its ends."""
        if len(self.shape) < 2:
            return torch.zeros_like(W)
        pieces, members, own_times = self._pieces, self.shape[0], ends.ndim > 2
        bits = np.ascontiguousarray(ends).view(np.uint64).reshape(len(ends), 2, -1)
        salts = scramble(scramble(bits[:, 0] ^ np.uint64(pieces.salt)) ^ bits[:, 1])
        if own_times and isinstance(self.entropy, int):  # each member gets a key, and they must differ
            salts = scramble(salts) ^ (np.arange(members, dtype=np.uint64) + np.uint64(pieces.first_member))
        step = torch.zeros(1, dtype=torch.int64, device=pieces.place)
        size = math.prod(self.shape[1:]) * self.shape[-1]
        draws = []
        for salt in salts:
            keys = make_keys(self.entropy, salt if own_times else int(salt[0]), pieces.first_member, pieces.place)
            draws.append(normals(pieces.backend, keys, step, 2, members, size, pieces.dtype))
        area = davie_area if self.levy_area_approximation == "davie" else foster_area
        dt = pieces.per_interval((ends[:, 1] - ends[:, 0]) * pieces.unit).unsqueeze(-1)
        return area(W, H, dt, torch.cat(draws).to(self.device).view(*W.shape, -1))

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        """With one time, the interval runs from t0 to it."""
        from_start = tb is None
        ta, tb = (self.t0, float(ta)) if from_start else (float(ta), float(tb))
        a, b = (ta - self.t0) / self._pieces.unit, (tb - self.t0) / self._pieces.unit
        if not 0 <= a <= b <= 1:
            a, b = self._positions(np.array([ta, tb])).tolist()
        if b < a and not from_start:
            raise ValueError(f"A Brownian query needs ta <= tb, but they are {ta} and {tb}.")
        if not (return_U or return_A):
            W = self._pieces.increment(a, b) if a <= b else -self._pieces.increment(b, a)
            return W.to(self.device, self.dtype)

        sign = 1 if a <= b else -1  # swapping the ends negates W and A, and keeps H
        found = self.increments(np.array([min(ta, tb)]), np.array([max(ta, tb)]), 3 if return_A else 2)
        W, H = sign * found[0][0], found[1][0]
        results = [W]
        if return_U:
            results.append((tb - ta) * (H + W / 2))
        if return_A:
            results.append(sign * found[2][0])
        return tuple(result.to(self.dtype) for result in results)


def _layout(
    size: Sequence[int] | None,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    W: Tensor | None,
    H: Tensor | None,
) -> tuple[torch.Size, torch.dtype, torch.device]:
    """A path's shape, dtype and device: those given, or else those of W or H, or else torch's defaults."""
    for name, given in (("W", W), ("H", H)):
        if given is None:
            continue
        size = given.shape if size is None else size
        dtype, device = dtype or given.dtype, device or given.device
        if given.shape != torch.Size(size):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, but the path has shape {tuple(size)}.")
    if size is None:
        raise ValueError("A Brownian path needs a size, or a W or H to take it from.")
    return torch.Size(size), dtype or torch.get_default_dtype(), torch.device(device or torch.get_default_device())


def _depth(length: float, tol: float) -> int:
    """How many halvings bring a length down to `tol`."""
    if not tol:
        return DEPTH
    return math.ceil(math.log2(min(max(length / tol, 1), 2.0**MAX_DEPTH)))


def _folded(entropy: Seed) -> Seed:
    """torchsde takes integers of any length, such as the 128 bits of a NumPy `SeedSequence`."""
    if isinstance(entropy, int) and entropy >= 2**64:
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
    return entropy
