"""Which scheme solves an SDE. One that would converge to another process is refused."""

from __future__ import annotations

from ..checks import check_choice
from ..equations.structure import Trials
from ..schemes import SCHEMES, refusal

_DEFAULTS = {"ito": ("srk", "euler"), "stratonovich": ("midpoint",)}

_CALL_G_ALONE = "srk", "euler_heun"
"""Schemes that rely on g at states where they have not just called f."""


def choose_method(method: str | None, trials: Trials) -> str:
    """With no `method`, torchsde's default, or Euler-Maruyama where that one would be wrong."""
    if method is not None:
        check_choice("method", method, SCHEMES)
    for candidate in (method,) if method else _DEFAULTS[trials.sde.sde_type]:
        if (fault := _fault(candidate, trials)) is None:
            return candidate
    raise ValueError(fault)


def _fault(method: str, trials: Trials) -> str | None:
    """Why a scheme is not right for the SDE. g is examined only if the scheme relies on its form.

    Ito's srk and Milstein converge to the right process for any diagonal g, and lose only their order if it is
    coupled. So they are refused where g is known to be coupled, and need no proof that it is not.
    """
    sde, scheme = trials.sde, SCHEMES[method]
    if method in _CALL_G_ALONE and not sde.additive and trials.g_follows_f:
        return (
            f"method={method!r} calls g at other states than f, but g reads a tensor that f has stored. "
            "Compute it in g too, or return both from f_and_g(t, y)."
        )
    skips_area = sde.additive and scheme.parts == 3
    if scheme.accepts(sde.sde_type, "general") and not skips_area:
        return None
    kind = "additive" if sde.additive else sde.noise_type
    noise = f"{sde.noise_type} noise"
    if sde.operator is not None and kind == "diagonal":
        kind, noise = "general", "correlated noise that depends on the state"
    if not scheme.accepts(sde.sde_type, kind):
        return refusal(method, sde.sde_type, kind, noise)
    if sde.g_name is None and method != "rk4":
        return f"method={method!r} needs the diffusion itself: define g(t, y) or f_and_g(t, y)."
    if kind == "additive":
        if trials.depends_on_state():
            raise ValueError(
                "The SDE declares additive noise, but its g depends on y. Declare 'general' or 'diagonal'."
            )
        return None
    if kind == "diagonal" and trials.is_coupled():
        return refusal(method, sde.sde_type, "general", "a diagonal g whose g_i depends on other components")
    return None
