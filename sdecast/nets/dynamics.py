"""The learned SDE, dz = h(z, t) dt + g(z, t) L dW, and its posterior between two states. Time is in hours."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import sdesolve
from sdesolve import matching

from ..config.settings import Config
from ..config.stepping import EVALUATIONS, Stepping
from ..data.layout import Layout
from .forecaster import Forecaster, without_noise
from .mirror import Mirror
from .modes import Modes
from .networks import Conditioned
from .noise import Noise
from .sphere import SphereTransport
from .torus import TorusTransport

Coefficient = Callable[[Tensor, Tensor], Tensor]

TREE_INTERVALS = 128


class Dynamics(Forecaster):
    """The drift is a transport term, a U-Net or their sum.

    Attributes:
        bridged: Whether the posterior belongs to the drift. It does not once CRPS training has moved the drift on.
    """

    continuous = True

    def __init__(self, layout: Layout, config: Config, interval_hours: float, static_fields: int):
        super().__init__(layout, config, interval_hours, static_fields)
        grid, channels, known = layout.grid, len(layout.channels), self.conditioning
        self.bridged, self.config = True, config
        self.schemes = ("euler",) if config.noise == "state" else tuple(EVALUATIONS)
        torus = all(grid.periodic)
        modes = Modes(grid) if config.correlated or (config.transport and not torus) else None

        self.transport: TorusTransport | SphereTransport | None = None
        if config.transport and torus:
            self.transport = TorusTransport(layout.shape)
        elif config.transport and modes is not None:
            self.transport = SphereTransport(grid, channels, modes, known)

        inputs, place = self.normaliser.features + known.time_features, known.place_features
        self.network = self.posterior = None
        if config.drift.kind != "none":
            self.network = Conditioned(config.drift, inputs, channels, place, grid.periodic)
        self.mirror = Mirror(layout) if config.mirror else None
        if config.posterior.kind != "none":
            outputs = 2 * config.terms * channels
            self.posterior = Conditioned(config.posterior, inputs + channels, outputs, place, grid.periodic)
        features = place + known.time_features + 2 * self.normaliser.features * (config.noise == "state")
        spectrum, held = modes if config.correlated else None, config.hold_noise > 0
        self.noise = Noise(config.noise or "scalar", layout.shape, features, spectrum, held)

    def drift(self, clock: Tensor, flipped: Tensor | None = None) -> Coefficient:
        """h, for members that start at `clock`. Its time is the lead. Training gives `flipped`, for `Mirror`."""
        transport = None if self.transport is None else self.transport.drift(self.normaliser, self.conditioning)
        network = None
        if self.network is not None and self.mirror is not None:
            network = self.mirror.bound(self.network, self.conditioning, self.precision, flipped)
        elif self.network is not None:
            network = self.network.bound(self.conditioning.place(), self.precision)

        def h(t: Tensor, z: Tensor) -> Tensor:
            time = self.conditioning.time(clock + t.reshape(-1, 1))
            terms = [] if transport is None else [transport(z, time)]
            terms += [] if network is None else [network(self.normaliser.views(z), time)]
            return sum(terms[1:], terms[0]) / self.unit_hours

        return h

    def _log_spread(self, clock: Tensor, z: Tensor) -> Tensor:
        if self.noise.network is None:
            return self.noise.log_spread(None)
        features = [self.conditioning.place().expand(len(z), -1, -1, -1), self.conditioning.time(clock)]
        if self.noise.kind == "state":
            views = self.normaliser.views(z)
            features += [views, views.square().log1p()]
        return self.noise.log_spread(torch.cat(features, 1))

    def sde(self, clock: Tensor, flipped: Tensor | None = None) -> sdesolve.SDE:
        def g(t: Tensor, z: Tensor) -> Tensor:
            lead = t.reshape(-1, 1)
            log_spread = self._log_spread(clock + lead, z) + self.noise.log_growth(lead / self.interval_hours)
            return log_spread.exp() / math.sqrt(self.unit_hours)

        additive = self.noise.kind != "state"
        return sdesolve.SDE(self.drift(clock, flipped), g, additive=additive, noise_operator=self.noise.operator())

    def bridge(self, z0: Tensor, z1: Tensor, clock: Tensor, sde: sdesolve.SDE) -> matching.Bridge:
        """The posterior between states one interval apart. Without a network, it is a Brownian bridge."""
        middle, clock = (z0 + z1) / 2, clock + self.interval_hours / 2
        spread = self._log_spread(clock, middle)[:, None] + math.log(self.interval_hours / self.unit_hours) / 2
        polynomial = matching.Polynomial(torch.zeros_like(spread), spread)
        if self.posterior is not None:
            network = self.posterior.bound(self.conditioning.place(), self.precision)
            outputs = network(self.normaliser.views(middle), self.conditioning.time(clock), z1 - z0)
            mean, log_scale = outputs.unflatten(1, (2, self.config.terms, -1)).unbind(1)
            first, rest = (2 * (log_scale / 2).tanh()).split([1, self.config.terms - 1], 1)
            polynomial = matching.Polynomial(mean, torch.cat([first + spread, rest], 1))
        delta = self.config.observation_noise
        return matching.Bridge(
            polynomial, z0, z1, 0.0, self.interval_hours, delta=delta, noise_operator=sde.noise_operator
        )

    def drop_posterior(self) -> None:
        self.posterior, self.bridged = None, False

    def solve(
        self, z: Tensor, clock: Tensor, hours: np.ndarray, seeds: Sequence[int], stepping: Stepping, tree: bool = False
    ) -> Iterator[Tensor]:
        sde = without_noise(self.drift(clock)) if self.config.deterministic else self.sde(clock)
        noise: dict = {"seed": seeds}
        if tree:
            # One tree for all leads and steppings, with a node at the end of every interval.
            end, area, tol = self.interval_hours * TREE_INTERVALS, "space-time", self.interval_hours / 256
            noise = {
                "bm": sdesolve.BrownianInterval(
                    0, end, z.shape, z.dtype, z.device, seeds, tol=tol, levy_area_approximation=area
                )
            }
        ts = np.append(0.0, hours)
        states = sdesolve.trajectory(
            sde, z, ts, dt=stepping.hours, method=stepping.method, on_nonfinite="ignore", **noise
        )
        next(states)
        return (state for _, state in states)

    def follow(self, z: Tensor, clock: Tensor, hours: np.ndarray, steps: int) -> Tensor:
        """The states at `hours`, from 0 on, under the drift alone, by rk4 with `steps` an interval."""
        ode, dt = without_noise(self.drift(clock)), self.interval_hours / steps
        return sdesolve.sdeint(ode, z, hours, dt=dt, method="rk4", seed=0, on_nonfinite="ignore")

    def tendency(self, fields: Tensor, times: np.ndarray) -> Tensor:
        z, clock = self.started(fields, times)
        return self.drift(clock)(z.new_zeros(()), z) * self.normaliser.scale

    def noise_strength(self, fields: Tensor, times: np.ndarray) -> Tensor:
        (z, clock), operator = self.started(fields, times), self.noise.operator()
        g = self._log_spread(clock, z).exp() / math.sqrt(self.unit_hours) * (not self.config.deterministic)
        return (g * self.normaliser.scale * (1 if operator is None else operator.deviation())).expand_as(z)

    def between(self, before: Tensor, after: Tensor, times: np.ndarray, fractions: np.ndarray) -> Tensor:
        """The posterior's mean or, if that is dropped, the drift's path, with its miss at the end spread over it."""
        (z0, clock), (z1, _) = self.started(before, times), self.started(after, times)
        hours = np.asarray(fractions, float) * self.interval_hours
        if self.bridged:
            bridge = self.bridge(z0, z1, clock, self.sde(clock))
            return self.normaliser.decode(torch.stack([bridge(torch.zeros_like(z0), float(t)) for t in hours]))
        ts = np.union1d([0.0, self.interval_hours], hours)
        path = self.follow(z0, clock, ts, int(self.accurate_steps))
        shares = z0.new_tensor(hours / self.interval_hours).view(-1, 1, 1, 1, 1)
        return self.normaliser.decode(path[np.searchsorted(ts, hours).tolist()] + shares * (z1 - path[-1]))
