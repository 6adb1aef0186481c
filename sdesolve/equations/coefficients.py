"""The user's SDE as a table of checked functions of (t, y, ...), which is all that the tiers see of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..noise.area import foster_area
from .derivatives import along
from .sde import NOISE_TYPES, SDE_TYPES, check_choice

_NAMES = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion": "f_and_g",
    "drift_and_diffusion_prod": "f_and_g_prod",
}


def _methods(sde: Any, names: Mapping[str, str] | None) -> dict[str, Callable[..., Any]]:
    chosen = {method: method for method in _NAMES.values()}
    for role, attribute in (names or {}).items():
        check_choice("A key of names", role, _NAMES)
        if not hasattr(sde, attribute):
            raise ValueError(f"names[{role!r}] is {attribute!r}, but the SDE has no such method.")
        chosen[_NAMES[role]] = attribute
    # A combined method would silently override a renamed part of it.
    renamed = {method for method, attribute in chosen.items() if method != attribute}
    parts = {"f_and_g": {"f", "g"}, "g_prod": {"g", "f_and_g"}, "f_and_g_prod": {"f", "g", "g_prod", "f_and_g"}}
    found: dict[str, Any] = {method: getattr(sde, attribute, None) for method, attribute in chosen.items()}
    found = {method: function for method, function in found.items() if callable(function)}
    if "f_and_g" in found:
        both = found["f_and_g"]
        if renamed & parts["f_and_g"]:
            found = {"f": lambda t, y: both(t, y)[0], "g": lambda t, y: both(t, y)[1]} | found
    return {m: x for m, x in found.items() if m in renamed or not renamed & parts.get(m, set())}


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def matvec(g: Tensor, v: Tensor) -> Tensor:
    """A matrix diffusion (members, ..., m) times (members, m)."""
    if g.shape[0] == 1 or g.stride(0) == 0:
        return torch.tensordot(v, g[0], dims=([1], [-1]))
    return (g * v.view(len(v), *[1] * (g.dim() - 2), -1)).sum(-1)


class Coefficients:
    """`functions[name](t, y, *v)` returns a tuple of tensors of y's dtype.

    A diagonal or scalar g broadcasts to y's shape, and a matrix g to y's shape plus an axis. A half-precision state
    is carried in float32 and narrowed for the user's functions, since most steps would be lost to its rounding.
    When time runs backwards, t is minus the user's time, and f is negated to match.
    """

    def __init__(self, sde: Any, names: Mapping[str, str] | None, dtype: torch.dtype, backwards: bool) -> None:
        for attribute, choices in (("noise_type", NOISE_TYPES), ("sde_type", SDE_TYPES)):
            if not hasattr(sde, attribute):
                raise ValueError(f"The SDE has no attribute {attribute}. Set it, or use sdesolve.SDE(f, g).")
            check_choice(attribute, getattr(sde, attribute), choices)
        self.sde, self.noise_type, self.sde_type = sde, sde.noise_type, sde.sde_type
        self.additive = self.noise_type == "additive" or getattr(sde, "additive", False) is True
        self.operator = getattr(sde, "noise_operator", None)
        self.matrix = self.noise_type in ("additive", "general")
        self._narrow = dtype if dtype.itemsize < 4 else None
        self._backwards = backwards
        self.methods = _methods(sde, names)
        self.functions = {name: self._checked(name, method) for name, method in self.methods.items()}
        for needed, word in (("f", "drift"), ("g", "diffusion")):
            if not any(needed in name.split("_") for name in self.functions):
                raise ValueError(f"The SDE has no {word}: define {needed}(t, y), or f_and_g(t, y).")
        self.provides = frozenset(self.functions)
        self.owners = [sde, *self.methods.values(), getattr(sde, "base", None)]
        self.functions |= {"g_dg": self._g_dg, "area": self._area, "bracket": self._bracket}

    def _checked(self, name: str, method: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
        results = name.split("_and_")

        adapted = self._backwards or self._narrow or (self.noise_type == "scalar" and name.endswith("prod"))
        like_y = name == "f" or (name == "g" and self.noise_type == "diagonal")

        def call(t: Tensor, y: Tensor, *v: Tensor) -> tuple[Tensor, ...]:
            if adapted:
                args = [y, *(x.reshape(len(y), 1) if self.noise_type == "scalar" else x for x in v)]
                values = method(-t if self._backwards else t, *(x.to(self._narrow or x.dtype) for x in args))
            else:
                values = method(t, y, *v)
                if (
                    like_y
                    and type(values) is Tensor
                    and values.shape == y.shape
                    and (values.dtype, values.device) == (y.dtype, y.device)
                ):
                    return (values,)
            if len(results) == 1:
                return (self._result(name, values, y),)
            if not isinstance(values, tuple | list) or len(values) != 2:
                raise TypeError(f"{name} must return a pair, but it returned {type(values).__name__}.")
            return tuple(self._result(result, value, y) for result, value in zip(results, values, strict=True))

        return call

    def _result(self, name: str, value: Any, y: Tensor) -> Tensor:
        if isinstance(value, int | float):
            value = y.new_full((), value)
        elif not isinstance(value, Tensor):
            raise TypeError(f"{name} must return a tensor, but it returned {type(value).__name__}.")
        if value.dtype != y.dtype:
            if value.is_complex() and not y.is_complex():
                raise TypeError(f"{name} returned complex numbers for a real state. Make y0 complex.")
            value = value.to(y.dtype)
        if value.device != y.device:  # a kernel would read it as if it were there
            if value.dim():
                raise ValueError(f"{name} returned a tensor on {value.device}, but y is on {y.device}.")
            value = value.to(y.device)
        shape, state = value.shape, y.shape
        if name != "g":
            if shape != state and shape:
                raise ValueError(f"{name} returned shape {tuple(shape)}, but it needs y's shape, {tuple(state)}.")
            return -value if self._backwards and name != "g_prod" else value
        if self.noise_type == "diagonal":
            if shape != state and not _broadcasts(shape, state):
                raise ValueError(
                    f"g returned shape {tuple(shape)}, but diagonal noise needs y's shape, {tuple(state)}, or one that "
                    "broadcasts to it. For a matrix, set noise_type='general'."
                )
            return value
        if len(shape) != len(state) + 1 or not _broadcasts(shape[:-1], state) or (shape[-1] != 1 and not self.matrix):
            needed = ", ".join(map(str, [*state, "m" if self.matrix else 1]))
            raise ValueError(
                f"g returned shape {tuple(shape)}, but {self.noise_type} noise needs ({needed}): y's shape and a last "
                "axis of Wiener processes. For one process for each element, set noise_type='diagonal'."
            )
        return value.expand(*state, shape[-1]) if self.matrix else value[..., 0]

    def _part(self, name: str, t: Tensor, y: Tensor) -> Tensor:
        if name not in self.provides and "f_and_g" not in self.provides:
            raise ValueError(f"This needs {name} by itself: define {name}(t, y) or f_and_g(t, y).")
        return self.functions[name](t, y)[0] if name in self.provides else self.functions["f_and_g"](t, y)[name == "g"]

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self._part("f", t, y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self._part("g", t, y)

    def _g_dg(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A diagonal or scalar g, and its derivative along itself."""
        g = self.g(t, y)
        return g, along(self.g, t, y, g)

    def _area(self, dt: Tensor, y: Tensor, dW: Tensor, H: Tensor, normals: Tensor) -> tuple[Tensor]:
        dt = dt.view(-1, 1, 1) if isinstance(dt, Tensor) and dt.dim() else dt
        return (foster_area(dW, H, dt, normals.view(*dW.shape, -1)).flatten(1),)

    def _bracket(self, t: Tensor, y: Tensor, area: Tensor) -> tuple[Tensor]:
        """The sum over i and j of area[i, j] times the derivative of g's column j along its column i."""
        g = self.g(t, y)
        m = g.shape[-1]
        directions = (g.reshape(len(y), -1, m) @ area.view(-1, m, m)).view(g.shape)
        terms = [along(self.g, t, y, directions[..., j])[..., j] for j in range(m)]
        return (sum(terms[1:], terms[0]),)
