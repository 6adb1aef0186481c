"""The user's SDE as checked functions of (t, y, ...), which is all that the solver and matching see of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_choice
from ..noise.area import foster_area
from .derivatives import along, jacobian_diagonal, pull_back, recording, watched
from .sde import NOISE_TYPES, SDE_TYPES, jumps_of
from .slopes import is_diagonal_at
from .time import wide_time

_NAMES = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion": "f_and_g",
    "drift_and_diffusion_prod": "f_and_g_prod",
}

ATTRIBUTES = (*_NAMES.values(), "noise_type", "sde_type", "additive", "noise_operator", "after_step", "jumps")
"""All that is looked up on a user's SDE, apart from methods under other names."""

_PARTS = {"f_and_g": {"f", "g"}, "g_prod": {"g", "f_and_g"}, "f_and_g_prod": {"f", "g", "g_prod", "f_and_g"}}
"""The methods that each combined method stands in for."""


def _methods(sde: Any, names: Mapping[str, str] | None) -> dict[str, Callable[..., Any]]:
    """The SDE's methods by their usual names. A combined method is left out if a part of it is renamed."""
    present: dict[str, Any] = {name: getattr(sde, name, None) for name in _NAMES.values()}
    found = {name: method for name, method in present.items() if callable(method)}
    if not names:
        return found
    renamed = set()
    for role, attribute in names.items():
        check_choice("A key of names", role, _NAMES)
        if not callable(getattr(sde, attribute, None)):
            raise ValueError(f"names[{role!r}] is {attribute!r}, but the SDE has no such method.")
        found[_NAMES[role]] = getattr(sde, attribute)
        if attribute != _NAMES[role]:
            renamed.add(_NAMES[role])
    if "f_and_g" in found and renamed & _PARTS["f_and_g"]:
        both = found["f_and_g"]
        found = {"f": lambda t, y: both(t, y)[0], "g": lambda t, y: both(t, y)[1]} | found
    return {name: method for name, method in found.items() if name in renamed or not renamed & _PARTS.get(name, set())}


def _around_steps(sde: Any, stop: Callable[..., Any] | None) -> dict[str, Callable[..., Any]]:
    """The functions that act at the end of a step, where there are any."""
    found = {"after_step": getattr(sde, "after_step", None), "stop": stop}
    if jumps := jumps_of(sde):
        found |= {"rate": jumps.rate_at, "size": jumps.size}
    return {name: function for name, function in found.items() if callable(function)}


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def matvec(g: Tensor, v: Tensor) -> Tensor:
    """A matrix diffusion (members, ..., m) times (members, m)."""
    if g.shape[0] == 1 or g.stride(0) == 0:
        return torch.tensordot(v, g[0], dims=([1], [-1]))
    return (g * v.view(len(v), *[1] * (g.dim() - 2), -1)).sum(-1)


class Coefficients:
    """`call(name, t, y, *v)` runs one of the SDE's methods, and returns a tuple of tensors of y's dtype.

    A diagonal or scalar g broadcasts to y's shape. A matrix g has y's shape plus an axis, with stride 0 where it is
    shared. A state of half-precision `dtype` is carried in float32 and narrowed for the user's functions, since most
    steps would be lost to its rounding. If time runs `backwards`, t is minus the user's time, and f is negated.
    """

    def __init__(
        self,
        sde: Any,
        names: Mapping[str, str] | None = None,
        dtype: torch.dtype = torch.float32,
        backwards: bool = False,
        stop: Callable[..., Any] | None = None,
    ) -> None:
        for attribute, choices in (("noise_type", NOISE_TYPES), ("sde_type", SDE_TYPES)):
            if not hasattr(sde, attribute):
                raise ValueError(f"The SDE has no attribute {attribute}. Set it, or use sdesolve.SDE(f, g).")
            check_choice(attribute, getattr(sde, attribute), choices)
        self.noise_type, self.sde_type = sde.noise_type, sde.sde_type
        self.additive = self.noise_type == "additive" or getattr(sde, "additive", False) is True
        self.matrix = self.noise_type in ("additive", "general")
        self.operator = getattr(sde, "noise_operator", None)
        self.methods = _methods(sde, names)
        self.provides = frozenset(self.methods)
        if self.provides.isdisjoint(("f", "f_and_g", "f_and_g_prod")):
            raise ValueError("The SDE has no drift: define f(t, y), or f_and_g(t, y).")
        if self.provides <= {"f", "h"}:
            raise ValueError("The SDE has no diffusion: define g(t, y), or f_and_g(t, y).")
        self.methods |= _around_steps(sde, stop)
        self.elementwise = False
        """Whether the derivative of a diagonal g may be taken as if g_i depended on y_i alone."""
        self._narrow = dtype if dtype.itemsize < 4 else None
        self._backwards = backwards
        self._early: dict[str, tuple[Tensor, Tensor, tuple[Tensor, ...]]] = {}

    @property
    def g_name(self) -> str | None:
        """The method that gives g itself, if any does."""
        return "g" if "g" in self.provides else "f_and_g" if "f_and_g" in self.provides else None

    def roots(self, name: str | None = None) -> list[Any]:
        """The objects from which one function, or any step, reaches all the state that it uses."""
        if name is None:
            return [*self.methods.values(), self.operator, self._early]
        return [] if name == "area" else [self.methods.get(name) or self.methods.get(self.g_name or "")]

    def call(self, name: str, t: Tensor, y: Tensor, *v: Tensor) -> tuple[Tensor, ...]:
        method = self.methods.get(name)
        if method is None:
            return _DERIVED[name](self, t, y, *v)
        if self._early and name in self._early:
            early_t, early_y, results = self._early[name]
            if y is early_y and torch.equal(t, early_t):
                del self._early[name]
                return results
        if self._backwards:
            t = -t
        if t.dtype != y.dtype and t.itemsize > y.dtype.to_real().itemsize:
            t = wide_time(t)
        if name == "after_step":
            y = y.clone()  # so that it may be written as `y[y < 0] = 0; return y`
        if v and self.noise_type == "scalar" and name != "size":
            v = (v[0].reshape(len(y), 1),)
        values = method(t, *(x.to(self._narrow) for x in (y, *v))) if self._narrow else method(t, y, *v)
        if "_and_" not in name:
            return (self._checked(name, values, y),)
        if not isinstance(values, tuple | list) or len(values) != 2:
            raise TypeError(f"{name} must return a pair, but it returned {type(values).__name__}.")
        return self._checked("f", values[0], y), self._checked(name.removeprefix("f_and_"), values[1], y)

    def call_early(self, name: str, t: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """Make the first step's call now, for a function whose calls cannot be undone. The step gets this result."""
        results = self.call(name, t, y)
        self._early[name] = t, y, results
        return results

    def _checked(self, name: str, value: Any, y: Tensor) -> Tensor:
        """One result, in the form that the schemes take."""
        if name in ("stop", "rate"):
            return _per_member(name, value, y)
        if type(value) is not Tensor or value.dtype != y.dtype or value.device != y.device:
            value = _like_state(name, value, y)
        if name == "g":
            return self._checked_g(value, y.shape)
        shape = value.shape
        if name == "size" and _broadcasts(shape, y.shape):
            return value
        if (shape or name == "after_step") and shape != y.shape:
            raise ValueError(f"{name} returned shape {tuple(shape)}, but it needs y's shape, {tuple(y.shape)}.")
        return -value if self._backwards and name in ("f", "h") else value

    def _checked_g(self, value: Tensor, state: torch.Size) -> Tensor:
        shape = value.shape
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
        if name in self.provides:
            return self.call(name, t, y)[0]
        if "f_and_g" not in self.provides:
            raise ValueError(f"This needs {name} by itself: define {name}(t, y) or f_and_g(t, y).")
        f, g = self.call("f_and_g", t, y)
        return f if name == "f" else g

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self._part("f", t, y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self._part("g", t, y)

    def f_and_g(self, t: Tensor, y: Tensor) -> Sequence[Tensor]:
        return self.call("f_and_g", t, y) if "f_and_g" in self.provides else (self.f(t, y), self.g(t, y))

    def g_dg(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """g, and the sum over its columns of each one's derivative along itself."""
        g = self.g(t, y)
        if self.matrix:
            terms = [along(self.g, t, y, g[..., j])[..., j] for j in range(g.shape[-1])]
            return g, sum(terms[1:], terms[0])
        if self.noise_type == "scalar" or self.elementwise or is_diagonal_at(self.g, t, y):
            return g, along(self.g, t, y, g)
        return g, g * jacobian_diagonal(self.g, t, y)  # column j of a diagonal g has one entry

    def _stop_slope(self, t: Tensor, y: Tensor) -> tuple[Tensor]:
        """The gradient of the stopping function by y, as a constant."""
        with recording():
            y = watched(y.detach())
            (value,) = self.call("stop", t, y)
        with torch.no_grad():
            slope = pull_back([value], y, [torch.ones_like(value)])
            return (torch.zeros_like(y) if slope is None else slope,)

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


_DERIVED: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "g_dg": Coefficients.g_dg,
    "stop_slope": Coefficients._stop_slope,
    "area": Coefficients._area,
    "bracket": Coefficients._bracket,
}
"""What schemes call beside the SDE's own methods."""


def _per_member(name: str, value: Any, y: Tensor) -> Tensor:
    """One number, or one for each member with the state's axes."""
    if name == "stop" and (isinstance(value, bool) or getattr(value, "dtype", None) == torch.bool):
        raise TypeError(
            "stop returned a condition, but it must return a number that falls to 0, such as 120 - y[:, 0]."
        )
    value = _like_state(name, value, y)
    if not value.dim():
        return value
    if value.shape[0] not in (1, len(y)) or value.shape[1:].numel() != 1:
        advice = "take the least of several with amin" if name == "stop" else "add several up, and let size choose"
        raise ValueError(
            f"{name} returned shape {tuple(value.shape)}, but it needs one number for each member: {advice}."
        )
    return value if value.dim() == y.dim() else value.reshape(len(value), *[1] * (y.dim() - 1))


def _like_state(name: str, value: Any, y: Tensor) -> Tensor:
    """A result as a tensor of y's dtype and device."""
    if isinstance(value, int | float):
        return y.new_full((), value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must return a tensor, but it returned {type(value).__name__}.")
    if value.is_complex() and not y.is_complex():
        raise TypeError(f"{name} returned complex numbers for a real state. Make y0 complex.")
    if value.device != y.device and value.dim():  # a kernel would read it as if it were there
        raise ValueError(f"{name} returned a tensor on {value.device}, but y is on {y.device}.")
    if value.dtype != y.dtype:
        value = value.to(y.dtype)
    return value if value.device == y.device else value.to(y.device)
