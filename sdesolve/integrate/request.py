"""A solve's arguments, and the checks that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch import Tensor

from ..checks import Times, check_choice, positive, transformed
from ..equations.sde import jumps_of
from ..noise.seeds import Seed, check_counter
from ..schemes.stabilised import MOST_STAGES


def bad_members(ys: Tensor) -> Tensor | None:
    """The mask of (time, member) pairs with a NaN or an infinity, if there are any. One sum rules most out."""
    if transformed(ys) or math.isfinite(abs(ys.detach().sum().item())):
        return None
    bad = ~ys.isfinite().reshape(*ys.shape[:2], -1).all(2)
    return bad if bad.any() else None


@dataclass
class Request:
    """The arguments of `sdeint`, which documents them."""

    sde: Any
    y0: Tensor
    ts: Times
    bm: Any = None
    method: str | None = None
    dt: float = 1e-3
    adaptive: bool | str = False
    rtol: float = 1e-5
    atol: float = 1e-4
    dt_min: float = 1e-5
    options: Mapping[str, Any] | None = None
    names: Mapping[str, str] | None = None
    logqp: bool = False
    extra: bool = False
    extra_solver_state: Sequence[Tensor] | None = None
    seed: Seed = None
    first_member: int = 0
    backend: str = "auto"
    tier: str | None = None
    save: Callable[[Tensor, Tensor], Any] | None = None
    on_nonfinite: str = "warn"
    progress: bool = False
    stop: Callable[[Tensor, Tensor], Any] | None = None
    antithetic: bool = False
    repeated: bool = field(default=False, init=False)
    """Whether the solve is known to be made many times, and so repays any compile."""

    def check(self) -> None:
        y0 = self.y0
        if not isinstance(y0, Tensor):
            raise TypeError(f"y0 must be a tensor, not {type(y0).__name__}.")
        if not y0.dim():
            raise ValueError("y0 has shape (), but its axis 0 must run over the members. For one path, use y0[None].")
        self.dt = positive("dt", self.dt)
        check_choice("on_nonfinite", self.on_nonfinite, ("warn", "raise", "ignore"))
        check_choice("tier", self.tier, (None, "trajectory", "step"))
        check_choice("adaptive", self.adaptive or False, (False, True, "member"))
        if self.adaptive:
            self.dt_min = 0.0 if self.dt_min == 0 else positive("dt_min", self.dt_min)
            if not (self.rtol >= 0 and self.atol >= 0 and 0 < self.rtol + self.atol < math.inf):
                raise ValueError(
                    f"rtol and atol must be finite, not negative and not both zero: {self.rtol}, {self.atol}."
                )
        for option in self.options or ():
            check_choice("A key of options", option, ("grad_free", "stages"))
        if (stages := self.stages) is not None:
            if self.method != "skrock":
                raise ValueError(f"options['stages'] is for method='skrock', not {self.method!r}.")
            if not isinstance(stages, Integral) or not 1 <= int(stages) <= MOST_STAGES:
                raise ValueError(f"options['stages'] must be a whole number from 1 to {MOST_STAGES}, not {stages!r}.")
        if self.stop is not None and not callable(self.stop):
            raise TypeError(f"stop must be a function of (t, y), not {type(self.stop).__name__}.")
        check_choice("antithetic", self.antithetic, (False, True))
        check_counter(self.first_member, y0.shape[0], y0.shape[1:].numel())
        if self.on_nonfinite != "ignore" and (bad := bad_members(y0[None])) is not None:
            raise ValueError(f"y0 holds NaN or infinity in {self.listed(bad[0])}.")
        if self.seed is not None and not self.uses_seed:
            raise ValueError("Give bm or seed, not both: a Brownian object has its own seed.")

    @property
    def has_jumps(self) -> bool:
        return jumps_of(self.sde) is not None

    @property
    def uses_seed(self) -> bool:
        """Beside a Brownian object, the seed still gives the chances of crossings and jumps."""
        return self.bm is None or self.stop is not None or self.has_jumps

    @property
    def stages(self) -> Any:
        return self.options.get("stages") if self.options else None

    @property
    def finds_stages(self) -> bool:
        return self.method == "skrock" and self.stages is None

    def listed(self, members: Tensor) -> str:
        """A mask over the members, in words."""
        numbers = (members.nonzero()[:, 0] + self.first_member).tolist()
        shown = ", ".join(map(str, numbers[:8]))
        if len(numbers) > 8:
            shown += ", ..."
        return f"{len(numbers)} of {len(members)} members ({shown})"
