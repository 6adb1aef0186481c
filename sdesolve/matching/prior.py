"""The user's SDE at one batch of states: its drift, its diffusion, and the drift that a varying diffusion adds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..equations.derivatives import Tensors, linearise
from .checks import pair, require_finite, same_shape
from .diffusion import diffusion_of
from .times import column, narrowed


class Prior:
    """A torchsde-style object evaluated at states z and times t, (B,). f and g each run at most once."""

    def __init__(self, sde: Any, z: Tensor, t: Tensor) -> None:
        self.diffusion = diffusion_of(sde)
        if getattr(sde, "sde_type", None) not in ("ito", "stratonovich"):
            raise ValueError(
                f"sde.sde_type is {getattr(sde, 'sde_type', None)!r}, but must be 'ito' or 'stratonovich'."
            )
        self._joint = not (hasattr(sde, "f") and hasattr(sde, "g"))
        if self._joint and not hasattr(sde, "f_and_g"):
            raise TypeError("Matching needs an SDE with the methods f(t, y) and g(t, y), or f_and_g(t, y).")
        self._sde, self._z, self._t = sde, z, column(narrowed(t, z), z)
        self._f: Any = None
        if sde.noise_type == "additive" or getattr(sde, "additive", False):
            (self.g,), self._push = self._evaluate_g(z), None
        else:
            (self.g,), self._push = linearise("g", self._evaluate_g, z)
        require_finite("g", self.g)

    def _evaluate_g(self, z: Tensor) -> Tensors:
        if self._joint:
            self._f, g = pair("f_and_g", self._sde.f_and_g(self._t, z), "(f, g)")
        else:
            g = self._sde.g(self._t, z)
        return (self.diffusion.checked(g, z),)

    @property
    def state_dependent(self) -> bool:
        """Whether g depends on the state."""
        return self._push is not None

    def drift(self) -> Tensor:
        f = same_shape("The drift f(t, y)", self._f if self._joint else self._sde.f(self._t, self._z), self._z)
        require_finite("The drift f(t, y)", f)
        return f

    def score_term(self, score: Tensor) -> Tensor:
        """1/2 D score."""
        return self.diffusion.apply(self.g, self.diffusion.apply_transposed(self.g, score)) / 2

    def divergence_term(self, probes: Iterable[Tensor]) -> Tensor:
        """1/2 div D, less the Ito correction if the SDE is Stratonovich.

        Exact if the outer products v v^T of the probes sum to the identity, and unbiased if they do on average.
        With G' the derivative of G along v, div D is the sum of G G'^T v + G' G^T v. Half the second term is
        the Ito correction, so a Stratonovich drift leaves it out.
        """
        total, G = torch.zeros_like(self._z), self.diffusion
        if self._push is None:
            return total
        for v in probes:
            (dg,) = self._push(v)
            total = total + G.apply(self.g, G.apply_transposed(dg, v))
            if self._sde.sde_type == "ito":
                total = total + G.apply(dg, G.apply_transposed(self.g, v))
        return total / 2
