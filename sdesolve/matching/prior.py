"""The user's SDE as matching asks for it: at a time for each member, with its noise as a linear map G. D = G G^T."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..equations.coefficients import Coefficients
from ..equations.derivatives import Tensors, linearise
from ..equations.structure import Trials
from ..tracing.dependence import Dependence
from .audit import is_due, require_apart, require_smooth_between
from .checks import NumericalError, require, require_finite
from .correlation import INFINITE_KL, WHITE, Matrix, correlation_of
from .root import Root
from .sampling import Generators, components, probes
from .times import column, narrowed

TRACED_FROM = 8  # components; below, a pass through g for each costs less than finding out whether one will do


class Prior:
    """`length` is that of the posterior's interval, which decides how precise a time must be.

    With `copies`, a batch holds that many states for each member, one block of members after another.
    """

    def __init__(self, sde: Any, length: Tensor, copies: int = 1) -> None:
        self.sde = Coefficients(sde)
        for name in "jumps", "after_step":
            if getattr(sde, name, None) is not None:
                raise ValueError(f"SDE Matching fits diffusions, but this SDE has {name}. Train it through sdeint.")
        if self.sde.operator is not None and self.sde.noise_type != "diagonal":
            raise ValueError(
                f"noise_operator needs diagonal noise, not {self.sde.noise_type}. Multiply it into the matrix g."
            )
        self.correlation = correlation_of(self.sde.operator)
        self._length, self._copies = length.min(), copies
        self._shared: tuple[Tensor, Root] | None = None  # the last matrix g that all members shared

    def _time(self, t: Tensor, z: Tensor) -> Tensor:
        return column(narrowed(t, z, self._length.to(t.device)), z)

    def _call(self, function: Callable[[Tensor, Tensor], Tensors], t: Tensor, z: Tensor) -> Tensors:
        """f and g may close over something for each member, so they always see one batch of members."""
        t = self._time(t, z)
        if self._copies == 1:
            return function(t, z)
        t, z = t.unflatten(0, (self._copies, -1)), z.unflatten(0, (self._copies, -1))
        try:
            results = torch.vmap(function, randomness="different")(t, z)
        except RuntimeError:  # not every function can be vectorised
            results = tuple(map(torch.stack, zip(*map(function, t, z), strict=True)))
        return tuple(result.flatten(0, 1) for result in results)

    def _full_g(self, g: Tensor, z: Tensor) -> Tensor:
        if self.sde.matrix:
            return g
        return g.expand_as(z) if self.sde.noise_type == "diagonal" else g.expand_as(z).unsqueeze(-1)

    def _compact(self, g: Tensor) -> Tensor:
        """A matrix g as (B, d, m), or as (1, d, m) if all members share it."""
        if self.sde.noise_type == "diagonal":
            return g
        if len(g) > 1 and g.stride(0) == 0:
            # The gradient of g[:1] would be filled out to one matrix for each member.
            base = g._base if g._base is not None and g._base.requires_grad else g
            g = base.as_strided((1, *g.shape[1:]), g.stride(), g.storage_offset())
        return g.reshape(len(g), -1, g.shape[-1])

    def drift(self, t: Tensor, z: Tensor) -> Tensor:
        return self._call(lambda t, z: (self.sde.f(t, z).expand_as(z),), t, z)[0]

    def diffusion(self, t: Tensor, z: Tensor) -> Tensor:
        """g: like the state for diagonal noise, and otherwise (B or 1, d, m)."""
        return self._compact(self._call(lambda t, z: (self._full_g(self.sde.g(t, z), z),), t, z)[0])

    def both(self, t: Tensor, z: Tensor) -> Tensors:
        """The drift and the diffusion, from one call if the SDE gives them so."""

        def call(t: Tensor, z: Tensor) -> Tensors:
            f, g = self.sde.f_and_g(t, z)
            return f.expand_as(z), self._full_g(g, z)

        f, g = self._call(call, t, z)
        return f, self._compact(g)

    def noise(self, g: Tensor, like: Tensor) -> Root:
        require_finite("g", g)
        if self.sde.noise_type == "diagonal":
            return Root(g, self.correlation)
        if self._shared is not None and _same_matrix(g, self._shared[0]):
            return self._shared[1]  # with its factors
        noise = Root.of_matrix("g", g, like.shape[1:])
        if len(g) == 1 and (torch.is_grad_enabled() or not g.requires_grad):
            self._shared = g, noise
        return noise

    def invertible_noise(self, t: Tensor, z: Tensor) -> Root:
        return invertible(self.noise(self.diffusion(t, z), z))

    def is_elementwise(self, t: Tensor, z: Tensor) -> bool:
        """Whether g's operations show that D is diagonal, and that D_ii depends on z_i alone."""
        if self.sde.noise_type != "diagonal" or self.correlation is not WHITE or components(z) < TRACED_FROM:
            return False
        members = len(z) // self._copies
        t, z = t[:members].detach(), z[:members].detach()
        return Trials(self.sde, self._time(t, z), z).shown_dependence() == Dependence.ELEMENTWISE

    def audit(self, t: Tensor, z: Tensor, t0: Tensor, t1: Tensor) -> None:
        """Check f and g on first use, at states z and at times t in [t0, t1]."""
        with is_due(*self.sde.methods.values()) as due:
            if not due:
                return
            t, z = t.detach(), z.detach()
            elsewhere = (0.4 * t0 + 0.6 * t1).to(t).expand_as(t)
            require_apart("The SDE", "time", lambda t: self.both(t, z), t, elsewhere)
            if not self.sde.additive:
                require_smooth_between("g", "the state", lambda z: self.diffusion(t, z), z, z.roll(1, 0))


def _same_matrix(g: Tensor, other: Tensor) -> bool:
    """Whether they have the same values and the same gradients."""
    if g.requires_grad or other.requires_grad:
        one_source = g._base is not None and g._base is other._base and g.is_set_to(other)
        return one_source and g.requires_grad == other.requires_grad
    return g.dtype == other.dtype and torch.equal(g, other)


def invertible(noise: Root) -> Root:
    if isinstance(noise.correlation, Matrix):
        noise.correlation.require_full_rank()
    else:
        repair = f"{INFINITE_KL}: put a floor on g."
        require(noise.scale != 0, "g is singular: it has a zero entry", repair, NumericalError)
    return noise


class Local:
    """The SDE at one batch of states z and times t, (B,). f and g each run at most once."""

    def __init__(self, prior: Prior, t: Tensor, z: Tensor) -> None:
        self._prior, self._t, self._z = prior, t, z
        self._f: Tensor | None = None
        if prior.sde.additive:
            (g,), self._push = self._evaluate_g(z), None
        else:
            (g,), self._push = linearise("g", self._evaluate_g, z)
        self.noise = prior.noise(g, z)

    def _evaluate_g(self, z: Tensor) -> Tensors:
        if self._prior.sde.provides >= {"f", "g"}:
            return (self._prior.diffusion(self._t, z),)
        self._f, g = self._prior.both(self._t, z)
        return (g,)

    @property
    def state_dependent(self) -> bool:
        """Whether g depends on the state."""
        return self._push is not None

    def drift(self) -> Tensor:
        f = self._prior.drift(self._t, self._z) if self._f is None else self._f
        require_finite("The drift f(t, y)", f)
        return f

    def score_term(self, score: Tensor) -> Tensor:
        """1/2 D score."""
        return self.noise.apply(self.noise.apply_transposed(score)) / 2

    def divergence_term(self, exact: bool, generator: Generators) -> Tensor:
        """1/2 div D, less the Ito correction if the SDE is Stratonovich. Unless `exact`, an unbiased estimate.

        With G' the derivative of G along v, div D is the sum over probes v of G G'^T v + G' G^T v. Half the second
        term is the Ito correction, so a Stratonovich drift leaves it out.
        """
        assert self._push is not None
        one_pass = exact and self._prior.is_elementwise(self._t, self._z)
        total, G = torch.zeros_like(self._z), self.noise
        for v in [torch.ones_like(self._z)] if one_pass else probes(self._z, exact, generator):
            (dg,) = self._push(v)
            dG = Matrix("g", dg, v.shape[1:]) if isinstance(G.correlation, Matrix) else Root(dg, G.correlation)
            total = total + G.apply(dG.apply_transposed(v))
            if self._prior.sde.sde_type == "ito":
                total = total + dG.apply(G.apply_transposed(v))
        return total / 2
