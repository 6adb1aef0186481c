"""A Brownian path that does not depend on which times are asked for, or in what order."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdekernels import Tree, normals

from ..checks import check_memory, working_dtype
from ..equations.sde import check_choice
from .area import davie_area, foster_area
from .seeds import Seed, check_counter, make_keys, noise_place, resolve, scramble, time_bits

AREAS = {"none": 1, "space-time": 2, "davie": 3, "foster": 3}
"""How many parts each `levy_area_approximation` offers: the increment, the space-time area and the Levy area."""

DEPTH, _MAX_DEPTH = 40, 60
"""Levels of the tree. Within 2^-40 of the whole interval, the path is its conditional mean."""

_LARGE = 2048  # numbers in a path, from which a walk costs more than the calls that would save it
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
    """Brownian motion of shape `size` on [t0, t1]. Axis 0 is the member. It keeps only the last query's ends, so any
    number of queries take constant memory, and it can be pickled or shared between threads.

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
        self.t0, self.t1, self.tol, self.dt = float(t0), float(t1), float(tol), dt
        if not -math.inf < self.t0 < self.t1 < math.inf:
            raise ValueError(f"A Brownian path needs finite t0 < t1, but they are {self.t0} and {self.t1}.")
        if not self.tol >= 0:
            raise ValueError(f"tol must not be negative, but it is {tol}.")
        check_choice("levy_area_approximation", levy_area_approximation, AREAS)
        known = W if W is not None else H
        if known is not None:
            size, dtype, device = known.shape if size is None else size, dtype or known.dtype, device or known.device
        if size is None:
            raise ValueError("A Brownian path needs a size, or a W or H to take it from.")
        self.shape, self.levy_area_approximation = torch.Size(size), levy_area_approximation
        self.dtype, self.device = dtype or torch.get_default_dtype(), torch.device(device or torch.get_default_device())
        for name, value in (("W", W), ("H", H)):
            if value is not None and value.shape != self.shape:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, but the path has shape {tuple(self.shape)}.")
        self._W, self._H, self._real = W, H, working_dtype(self.dtype, "dtype").to_real()
        parts = 2 if AREAS[levy_area_approximation] > 1 or H is not None else 1
        field = math.prod(self.shape[:1]), math.prod(self.shape[1:])
        check_counter(first_member, *field)
        check_memory(self.shape, self._real, self.device, "Split the members, and number them with first_member.")
        self._span = self.t1 - self.t0
        depth = min(max(math.ceil(math.log2(self._span / self.tol)), 0), _MAX_DEPTH) if self.tol else DEPTH
        self.entropy, self._first_member = resolve(entropy, field[0]), first_member
        backend, place = noise_place(self.device)
        self._salt = scramble(time_bits(self.t0)) ^ _SALT
        keys = make_keys(self.entropy, self._salt, first_member, place)
        scales = [float(W is None), (H is None) * 12**-0.5, self._span**0.5]
        tables = torch.tensor(scales, dtype=torch.float64, device=place), self._real
        self._tree = Tree(backend, keys, field, depth, parts, *tables)
        unit = torch.tensor([*scales[:2], 1], dtype=torch.float64, device=place)
        self._unit_tree = dataclasses.replace(self._tree, scales=unit, dtype=torch.float64)
        self._recent: dict[float, Tensor] = {}
        self._one_interval = torch.tensor([[0, 1]], device=place)
        self._slack = 2.0**-22 * max(abs(self.t0), abs(self.t1))

    def __repr__(self) -> str:
        fields = f"t0={self.t0}, t1={self.t1}, size={tuple(self.shape)}, dtype={self.dtype}"
        return f"{type(self).__name__}({fields}, levy_area_approximation={self.levy_area_approximation!r})"

    def _check(self, earliest: float, latest: float) -> None:
        """A bound that was rounded to float32 still counts as the bound."""
        if not (earliest >= self.t0 - self._slack and latest <= self.t1 + self._slack):
            outside = earliest if earliest < self.t0 else latest
            raise ValueError(f"t={outside} is outside this Brownian path's interval, [{self.t0}, {self.t1}].")

    def increments(self, lower: np.ndarray, upper: np.ndarray, parts: int = 1) -> list[Tensor]:
        """The first `parts` of (W, H, A) over many intervals at once, each stacked along a new first axis.

        `lower` and `upper` are float64, of shape (intervals,) or (intervals, members). H is U / dt - W / 2.
        """
        if parts > AREAS[self.levy_area_approximation]:
            needed = "'space-time'" if parts == 2 else "'davie' or 'foster'"
            raise ValueError(f"This needs levy_area_approximation={needed}, not {self.levy_area_approximation!r}.")
        count, x = len(lower), np.array([lower, upper]).swapaxes(0, 1)
        self._check(x.min(), x.max())
        x = np.minimum(np.maximum((x - self.t0) / self._span, 0), 1)
        times, index = np.unique(x, return_inverse=True) if x.ndim == 2 else (np.concatenate(x), np.arange(2 * count))
        found = self._tree(self._table(times), self._table(index.reshape(count, 2)), (count, *self.shape))
        found = [part.to(self.device) for part in found]
        if self._W is not None or self._H is not None:
            found = self._conditioned(found, self._per_interval(x[:, 0]), self._per_interval(x[:, 1]))
        if parts > 2:
            found.append(self._levy_area(found[0], found[1], x))
        return found[:parts]

    def _table(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._one_interval.device)

    def _increment(self, a: float, b: float) -> Tensor:
        """Between two fractions of the interval. A large path keeps both ends, where a sampler will go on."""
        if self.shape.numel() < _LARGE:
            return self._tree(self._table([a, b]), self._one_interval, self.shape)[0]
        recent = self._recent
        Wa, Wb = (
            recent[x] if x in recent else self._unit_tree(self._table([0.0, x]), self._one_interval, self.shape)[0]
            for x in (a, b)
        )
        self._recent = {a: Wa, b: Wb}
        return (Wb - Wa).mul_(self._span**0.5).to(self._real)

    def _per_interval(self, values: np.ndarray) -> Tensor:
        shape = *values.shape, *[1] * (len(self.shape) + 1 - values.ndim)
        return torch.tensor(values, dtype=self._real, device=self.device).view(shape)

    def _conditioned(self, found: list[Tensor], a: Tensor, b: Tensor) -> list[Tensor]:
        """Add the line and the parabola that the given W and H put on the whole interval."""
        W, H = (0.0 if x is None else x for x in (self._W, self._H))
        return [x + y for x, y in zip(found, [(b - a) * (W + 6 * H * (1 - a - b)), H * (b - a) ** 2], strict=False)]

    def _levy_area(self, W: Tensor, H: Tensor, x: np.ndarray) -> Tensor:
        """The part that W and H leave open is drawn for each interval, from a key made of its ends."""
        if len(self.shape) < 2:
            return torch.zeros_like(W)
        tree, place = self._tree, self._tree.scales.device
        members, size = tree.shape
        ends = np.ascontiguousarray(x).view(np.uint64).reshape(len(x), 2, -1)
        salts = scramble(scramble(ends[:, 0] ^ np.uint64(self._salt)) ^ ends[:, 1])
        if x.ndim > 2 and not tree.keys.each:  # a key for each member: keep the members apart
            salts = scramble(salts) ^ (np.arange(members, dtype=np.uint64) + np.uint64(self._first_member))
        step, draws = torch.zeros(1, dtype=torch.int64, device=place), []
        for salt in salts:
            keys = make_keys(self.entropy, salt if x.ndim > 2 else int(salt[0]), self._first_member, place)
            draws.append(normals(tree.backend, keys, step, 2, members, size * self.shape[-1], self._real))
        area = davie_area if self.levy_area_approximation == "davie" else foster_area
        dt = self._per_interval((x[:, 1] - x[:, 0]) * self._span).unsqueeze(-1)
        return area(W, H, dt, torch.cat(draws).to(self.device).view(*W.shape, -1))

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        """With one time, the interval starts at t0."""
        ta, tb = (self.t0, float(ta)) if tb is None else (float(ta), float(tb))
        if not (ta <= tb or ta == self.t0):
            raise ValueError(f"A Brownian query needs ta <= tb, but they are {ta} and {tb}.")
        if not (return_U or return_A) and self._W is None and self._H is None:  # a sampler's call, kept lean
            self._check(min(tb, ta), tb)
            ends = (min(max((t - self.t0) / self._span, 0.0), 1.0) for t in (ta, tb))
            return self._increment(*ends).to(self.device, self.dtype)
        W, *areas = (x[0] for x in self.increments(np.array([ta]), np.array([tb]), 3 if return_A else 1 + return_U))
        if not areas:
            return W.to(self.dtype)
        results = [W, *[(tb - ta) * (areas[0] + W / 2)] * return_U, *areas[1:]]
        return tuple(x.to(self.dtype) for x in results)
