"""Ways to state an SDE. The solvers take any object with the same attributes, such as one written for torchsde."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..checks import check_choice

NOISE_TYPES = ("diagonal", "scalar", "additive", "general")
SDE_TYPES = ("ito", "stratonovich")

Coefficient = Callable[[Tensor, Tensor], Any]


class BaseSDE(nn.Module):
    """Subclass this and define `f(t, y)` and `g(t, y)`, for dy = f dt + g dW."""

    def __init__(self, noise_type: str, sde_type: str) -> None:
        super().__init__()
        check_choice("noise_type", noise_type, NOISE_TYPES)
        check_choice("sde_type", sde_type, SDE_TYPES)
        self.noise_type, self.sde_type = noise_type, sde_type


class SDEIto(BaseSDE):
    """A `BaseSDE` in Ito's calculus."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "ito")


class SDEStratonovich(BaseSDE):
    """A `BaseSDE` in Stratonovich's calculus."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "stratonovich")


class Jumps(nn.Module):
    """Jumps at `rate(t, y)` a unit of time, each of which adds `size(t, y, z)` to the state.

    The rate is one number, or one for each member. The size is like y, and z holds standard normals like y, new for
    each jump. A step may hold any number of jumps, and the rate is read again after each.
    """

    def __init__(self, rate: Coefficient | float, size: Callable[[Tensor, Tensor, Tensor], Any]) -> None:
        super().__init__()
        if not callable(size):
            raise TypeError(f"size must be a function of (t, y, z), not {type(size).__name__}.")
        if not callable(rate) and not isinstance(rate, int | float | Tensor):
            raise TypeError(f"rate must be a function of (t, y), or a number, not {type(rate).__name__}.")
        self.rate, self.size = rate, size

    def rate_at(self, t: Tensor, y: Tensor) -> Any:
        return self.rate(t, y) if callable(self.rate) else self.rate


def jumps_of(sde: Any) -> Jumps | None:
    """An SDE that was written for torchsde may have an attribute of this name for its own use."""
    jumps = getattr(sde, "jumps", None)
    if isinstance(jumps, tuple | list) and any(map(callable, jumps)):
        raise TypeError(f"jumps must be sdesolve.Jumps(rate, size), not a {type(jumps).__name__}.")
    return jumps if isinstance(jumps, Jumps) else None


class SDE(BaseSDE):
    """dy = f(t, y) dt + g(t, y) dW, from two functions or modules. Axis 0 of `y` is the member.

    `t` is a 0-d tensor, or has shape (members, 1, ...) where members have times of their own.
    f has y's shape. For "diagonal" noise, g broadcasts to y's shape and each element has a Wiener process of its own.
    Otherwise g has y's shape plus a last axis of m Wiener processes: one for "scalar" noise, and any number for
    "general" noise and for "additive" noise, whose g ignores y.

    `additive=True` declares that g ignores y, whatever the noise type. `noise_operator` is a linear map L of a batch
    of increments that correlates them: the noise term becomes g L(dW). `h` is the prior drift, for `logqp`.
    `after_step(t, y)` maps the state after every step, as a reflection does. `jumps` adds `Jumps`.
    """

    def __init__(
        self,
        f: Coefficient,
        g: Coefficient,
        noise_type: str = "diagonal",
        sde_type: str = "ito",
        *,
        additive: bool = False,
        noise_operator: Callable[[Tensor], Tensor] | None = None,
        h: Coefficient | None = None,
        after_step: Coefficient | None = None,
        jumps: Jumps | None = None,
    ) -> None:
        super().__init__(noise_type, sde_type)
        for name, function in (("f", f), ("g", g)):
            if not callable(function):
                raise TypeError(f"{name} must be a function of (t, y), not {type(function).__name__}.")
        if after_step is not None and not callable(after_step):
            raise TypeError(f"after_step must be a function of (t, y), not {type(after_step).__name__}.")
        if jumps is not None and not isinstance(jumps, Jumps):
            raise TypeError(f"jumps must be sdesolve.Jumps(rate, size), not {type(jumps).__name__}.")
        self.f, self.g, self.h = f, g, h
        self.after_step, self.jumps = after_step, jumps
        self.additive = additive
        self.noise_operator = noise_operator
