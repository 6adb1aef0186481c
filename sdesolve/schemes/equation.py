"""What a step function sees. Its values are tensors on the torch tier and graph nodes on the fused tiers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

type Value = Any


class Step:
    """One step's times and noise. H is the space-time Levy area: the time average of W's bridge over the step."""

    def __init__(self, clock: Sequence[Value], normals: Sequence[Value], scale: Value = None) -> None:
        """`scale` is the root of dt in a shape that broadcasts against the noise, if that differs."""
        self.t, self.dt, self.sqrt_dt, self.t1 = clock
        self.normals = normals
        scale = self.sqrt_dt if scale is None else scale
        self.dW = normals[0] * scale
        self.H = normals[1] * (scale * 12**-0.5) if len(normals) > 1 else None

    def at(self, fraction: float) -> Value:
        """The time at a fraction of the step."""
        if fraction == 1:
            return self.t1
        return self.t + self.dt * fraction if fraction else self.t


def _unbound(*arguments: Value) -> Any:
    raise TypeError("this equation has no values yet: use `on`")


class Equation(NamedTuple):
    """The SDE's coefficients, from whichever of them the user provides. Its fields are all that a step may branch on.

    `call(name, t, y, *v)` runs one of the functions of `Coefficients`, and `matvec(g, v)` applies a matrix g. Until
    `on` supplies those, an equation is the key under which its compiled steps are kept.
    """

    matrix: bool
    additive: bool
    ito: bool
    provides: frozenset[str]
    area_given: bool = False
    grad_free: bool = False
    stages: int = 1  # of skrock
    scalar: bool = False  # one Wiener process drives all components
    settles: bool = False  # there is an after_step
    stops: bool = False
    jumps: bool = False
    decided_unseen: bool = False  # the state may decide on stops or jumps in ways that have no derivative
    call: Callable[..., Sequence[Value]] = _unbound
    matvec: Callable[[Value, Value], Value] = _unbound

    def on(self, call: Callable[..., Sequence[Value]], matvec: Callable[[Value, Value], Value]) -> Equation:
        """The equation on tensors, or on graph nodes."""
        return self._replace(call=call, matvec=matvec)

    def settled(self, t: Value, y: Value) -> Value:
        """The state to go on from."""
        return self.call("after_step", t, y)[0] if self.settles else y

    def prod(self, g: Value, v: Value) -> Value:
        return self.matvec(g, v) if self.matrix else g * v

    def _either(self, alone: str, paired: str, *args: Value) -> Value:
        if alone in self.provides:
            return self.call(alone, *args)[0]
        if paired not in self.provides:
            raise ValueError(f"This method needs {alone} by itself: define {alone}(t, y) or {paired}(t, y).")
        drift, diffusion = self.call(paired, *args)
        return drift if alone == "f" else diffusion

    def f(self, t: Value, y: Value) -> Value:
        return self._either("f", "f_and_g", t, y)

    def g(self, t: Value, y: Value) -> Value:
        return self._either("g", "f_and_g", t, y)

    def f_and_g(self, t: Value, y: Value) -> Sequence[Value]:
        return self.call("f_and_g", t, y) if "f_and_g" in self.provides else (self.f(t, y), self.g(t, y))

    def g_prod(self, t: Value, y: Value, v: Value) -> Value:
        if "g_prod" not in self.provides and self.provides & {"g", "f_and_g"}:
            return self.prod(self.g(t, y), v)
        return self._either("g_prod", "f_and_g_prod", t, y, v)

    def f_and_g_prod(self, t: Value, y: Value, v: Value) -> Sequence[Value]:
        if "f_and_g_prod" in self.provides:
            return self.call("f_and_g_prod", t, y, v)
        if "g_prod" in self.provides:
            return self.f(t, y), self.g_prod(t, y, v)
        f, g = self.f_and_g(t, y)
        return f, self.prod(g, v)
