"""The table of schemes, and which SDEs each may solve."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from . import steps
from .equation import Equation, Step, Value
from .stabilised import skrock

BOTH = ("ito", "stratonovich")


@dataclass(frozen=True, eq=False)
class Scheme:
    """`orders` gives the strong order for each kind of noise that the scheme is right for.

    "diagonal" means that g_i depends on y_i alone: a coupled or correlated diagonal noise counts as "general".
    `parts` counts the random inputs of a step: the increment, the space-time area and the Levy area. A scheme that
    `carries` keeps (f, g, y) from one step to the next.
    """

    step: Callable[..., steps.State]
    calculi: tuple[str, ...]
    orders: Mapping[str, float]
    parts: int = 1
    carries: bool = False

    @property
    def states(self) -> int:
        """How many tensors a step takes and returns."""
        return 4 if self.carries else 1

    def accepts(self, sde_type: str, kind: str) -> bool:
        """With additive noise the two calculi agree."""
        return kind in self.orders and (sde_type in self.calculi or kind == "additive")

    def noise_parts(self, sde: Equation) -> int:
        """The Levy area only matters for a matrix g that depends on the state."""
        return 1 if self.parts == 3 and (sde.additive or not sde.matrix) else self.parts


_COMMUTING = ("diagonal", "scalar", "additive")
_HALF = {"diagonal": 0.5, "scalar": 0.5, "additive": 1.0, "general": 0.5}
_ONE = dict.fromkeys(_COMMUTING, 1.0) | {"general": 0.5}

SCHEMES = {
    "euler": Scheme(steps.euler, ("ito",), _HALF),
    "milstein": Scheme(steps.milstein, BOTH, dict.fromkeys(_COMMUTING, 1.0)),
    "srk": Scheme(steps.srk, ("ito",), dict.fromkeys(_COMMUTING, 1.5), parts=2),
    "midpoint": Scheme(steps.midpoint, ("stratonovich",), _ONE),
    "heun": Scheme(steps.heun, ("stratonovich",), _ONE),
    "euler_heun": Scheme(steps.euler_heun, ("stratonovich",), _ONE),
    "reversible_heun": Scheme(steps.reversible_heun, ("stratonovich",), _HALF, carries=True),
    "log_ode": Scheme(steps.log_ode, ("stratonovich",), _ONE, parts=3),
    "shark": Scheme(steps.shark, BOTH, {"additive": 1.5}, parts=2),
    "rk4": Scheme(steps.rk4, BOTH, {"additive": 1.0}),
    "skrock": Scheme(skrock, ("ito",), _HALF),
}


@functools.cache
def settling(scheme: Scheme) -> Scheme:
    """The scheme, followed by the SDE's `after_step`."""

    def step(sde: Equation, s: Step, y: Value) -> steps.State:
        return (sde.settled(s.t1, *scheme.step(sde, s, y)),)

    return replace(scheme, step=step)


def refusal(method: str, sde_type: str, kind: str, noise: str) -> str:
    """Why a method cannot solve an SDE, and what would work. `noise` describes its noise to the user."""
    working = ", ".join(repr(name) for name, scheme in SCHEMES.items() if scheme.accepts(sde_type, kind))
    message = f"method={method!r} is not right for {sde_type.title()} SDEs with {noise}. These methods are: {working}."
    scheme = SCHEMES[method]
    if kind in scheme.orders:
        return f"{message} Or convert the SDE with sdesolve.to_{scheme.calculi[0]}(sde)."
    if list(scheme.orders) == ["additive"]:
        return f"{message} If g ignores the state, say so with additive=True."
    return message
