"""The accepted strings as constants, under the names that torchsde gives them."""

from __future__ import annotations

from types import SimpleNamespace

# Absolute, so that this module also loads where sdesolve is registered as `sys.modules["torchsde"]`.
from sdesolve.equations import sde
from sdesolve.noise.interval import AREAS
from sdesolve.schemes import SCHEMES


class Choices(SimpleNamespace):
    """Each name is an attribute, with an underscore for a hyphen."""

    def __init__(self, *names: str, **aliases: str) -> None:
        super().__init__(**{name.replace("-", "_"): name for name in names}, **aliases)

    def all(self) -> list[str]:
        return sorted(set(vars(self).values()))

    def __contains__(self, name: object) -> bool:
        return name in self.all()

    def __str__(self) -> str:
        return str(self.all())


METHODS = Choices(*SCHEMES, "adjoint_reversible_heun", log_ode_midpoint="log_ode")
NOISE_TYPES = Choices(*sde.NOISE_TYPES)
SDE_TYPES = Choices(*sde.SDE_TYPES)
LEVY_AREA_APPROXIMATIONS = Choices(*AREAS)
METHOD_OPTIONS = Choices("grad_free", "stages")
