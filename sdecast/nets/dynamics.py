"""The learned SDE, dz = h(z, t) dt + g(z, t) L dW, and its posterior between two states. Time is in hours."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

import sdesolve
from sdesolve import matching

from ..config.stepping import EVALUATIONS, Stepping
from .blueprint import Blueprint
from .compiling import Coefficient
from .envelope import Envelope
from .forecaster import Forecaster, as_lead, without_noise
from .given import Context
from .memory import Memory
from .mirror import Mirror
from .modes import Modes
from .networks import Conditioned
from .noise import Noise
from .sphere import SphereTransport
from .torus import TorusTransport

TREE_INTERVALS = 128


class Dynamics(Forecaster):
    """The drift is a sum of up to four terms, each the change in one interval:

    h = (transport(z, t) + U-Net(z, t, given) + linear response to the given fields + memory) / unit_hours

    An `Envelope` may bound it.
    """

    continuous = True

    def __init__(self, blueprint: Blueprint):
        super().__init__(blueprint)
        config, layout, known = blueprint.config, blueprint.layout, self.conditioning
        grid, channels = layout.grid, len(layout.channels)
        self.bridged = True
        self.schemes = ("euler",) if config.noise == "state" else tuple(EVALUATIONS)
        torus = all(grid.periodic)
        modes = Modes(grid) if config.correlated or config.envelope or (config.transport and not torus) else None

        self.transport: TorusTransport | SphereTransport | None = None
        if config.transport and torus:
            self.transport = TorusTransport(layout.shape)
        elif config.transport and modes is not None:
            self.transport = SphereTransport(grid, channels, modes, known, config.pairs)

        inputs = self.normaliser.features + known.time_features + self.given.features
        self.network = self.posterior = None
        if config.drift.kind != "none":
            self.network = Conditioned(config.drift, inputs, channels, known.place_features, grid.periodic)
        self.mirror = Mirror(blueprint) if config.mirror else None
        if config.posterior.kind != "none":
            outputs = 2 * config.terms * channels
            self.posterior = Conditioned(
                config.posterior, inputs + channels, outputs, known.place_features, grid.periodic
            )

        self.memory = Memory(blueprint, self.normaliser.features, known) if config.memory else None
        if config.envelope and modes is not None:
            self.envelope = Envelope(blueprint, modes)

        features = known.place_features + known.time_features + self.given.forced
        if config.noise == "state":
            features += 2 * self.normaliser.features
        spectrum = modes if config.correlated else None
        self.noise = Noise(config.noise or "scalar", layout.shape, features, spectrum, held=config.hold_noise > 0)

    def drift(self, context: Context) -> Coefficient:
        """h, whose time is the lead. What does not depend on the state or the lead is computed once, here."""
        normaliser, envelope, memory = self.normaliser, self.envelope, self.memory
        learned, recalled, usual = self._learned(context), self._recalled(context), normaliser.usual()

        def h(t: Tensor, raw: Tensor) -> Tensor:
            lead = as_lead(t, raw)
            z, given = self.settled(raw, context, t)
            pull = None
            if envelope is not None and context.limits is not None:
                z = envelope.shrunk(z, context.limits, usual)
                pull = (z - raw) / self.interval_hours
            change = learned(z, self.conditioning.time(context.clock + lead), given)
            if memory is not None and recalled is not None:
                change = change + memory.forcing(recalled, lead / self.interval_hours)
            rate = normaliser.filled(change) / self.blueprint.unit_hours
            return rate if pull is None else rate + pull

        return h

    def _learned(self, context: Context) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        """The change in `unit_hours` as a function of the state, the time features and the given fields."""
        normaliser, known = self.normaliser, self.conditioning
        anomaly_size = normaliser.anomaly_size()
        transport = None if self.transport is None else self.transport.drift(normaliser, known, context.hidden)
        network = None
        if self.network is not None and self.mirror is not None:
            network = self.mirror.around(self.network, known, self.precision, context)
        elif self.network is not None:
            network = self.network.at_place(known.place(hidden=context.hidden), self.precision)

        def learned(z: Tensor, time: Tensor, given: Tensor | None) -> Tensor:
            terms = []
            if transport is not None:
                terms.append(transport(context.shown(z), time))
            if network is not None:
                views = context.shown(normaliser.views(z))
                terms.append(network(views, time, *self.given.views(z, given, anomaly_size)))
            if given is not None:
                terms.append(self.given.drift(z, given))
            return sum(terms[1:], terms[0])

        return learned

    def _recalled(self, context: Context) -> Tensor | None:
        """The memory of each member at lead 0, found once for each course. None if there is no past."""
        if self.memory is None or context.past is None or context.known is None or context.firsts is None:
            return None
        own, known = context.of_members(context.firsts), self.conditioning
        misses = self._misses(context.past, own) * context.known[..., None, None, None]
        features = [own.shown(self.normaliser.views(context.past[:, 0])), known.time(own.clock)]
        return self.memory.start(misses, features, known, own)[context.rows]

    @torch.no_grad()
    def _misses(self, past: Tensor, context: Context) -> Tensor:
        """What the drift leaves unexplained of each earlier interval, by the midpoint rule: (course, lag, ...)."""
        later, earlier = past[:, :-1].transpose(0, 1), past[:, 1:].transpose(0, 1)
        hours = self.interval_hours * (torch.arange(len(later), device=past.device) + 0.5)
        each = context.repeated(len(later))
        time = self.conditioning.time(each.clock - hours.repeat_interleave(len(past))[:, None])
        expected = self._learned(each)(((later + earlier) / 2).flatten(0, 1), time, None)
        seen = (later - earlier).flatten(0, 1) * (self.blueprint.unit_hours / self.interval_hours)
        return each.shown(self.normaliser.filled(seen - expected)).view(later.shape).transpose(0, 1)

    def _log_spread(self, z: Tensor, context: Context, lead: Tensor) -> Tensor:
        if self.noise.network is None:
            return self.noise.log_spread(None)
        known = self.conditioning
        features = [known.place(hidden=context.hidden).expand(len(z), -1, -1, -1), known.time(context.clock + lead)]
        if self.given.forced and (given := self.given.at(context, lead)) is not None:
            features.append(given[:, : self.given.forced])
        if self.noise.kind == "state":
            views = self.normaliser.views(self.settled(z, context, lead)[0])
            features += [views, views.square().log1p()]
        return self.noise.log_spread(torch.cat(features, 1))

    def sde(self, context: Context, for_bridge: bool = False) -> sdesolve.SDE:
        """The same SDE `for_bridge` has an L of determinant 1, and a g that makes up for it.

        L also shapes a bridge's spread at the data. If its determinant were free, SDE Matching would shrink that spread
        by putting most of the noise into the few longest waves.
        """
        root_hours, operator = math.sqrt(self.blueprint.unit_hours), self.noise.operator()
        log_size: Tensor | float = 0.0
        if for_bridge and operator is not None:
            log_size, operator = operator.log_size(), operator.with_unit_determinant()

        def g(t: Tensor, z: Tensor) -> Tensor:
            lead = as_lead(t, z)
            log_spread = self._log_spread(z, context, lead) + self.noise.log_growth(lead / self.interval_hours)
            if self.memory is not None and context.known is not None:
                known = context.known[context.rows]
                log_spread = log_spread + self.memory.log_spread(known, lead / self.interval_hours)
            return (log_spread + log_size).exp() / root_hours

        additive = self.noise.kind != "state"
        h = self.compiler(self.drift(context))
        diffusion = self.compiler(g) if additive else g  # Matching takes second derivatives of a g of the state.
        return sdesolve.SDE(h, diffusion, additive=additive, noise_operator=operator)

    def bridge(self, z0: Tensor, z1: Tensor, context: Context, sde: sdesolve.SDE) -> matching.Bridge:
        """The posterior between states one interval apart. Without a network, it is a Brownian bridge.

        `sde` is the one `for_bridge`.
        """
        config, known = self.blueprint.config, self.conditioning
        middle, halfway = (z0 + z1) / 2, z0.new_full((1, 1), self.interval_hours / 2)
        z1 = z1 - self.given.carried(context, self.given.at(context, 2 * halfway))
        intervals = self.interval_hours / self.blueprint.unit_hours
        spread = self._log_spread(middle, context, halfway)[:, None] + math.log(intervals) / 2
        if (operator := self.noise.operator()) is not None:
            spread = spread + operator.log_size()
        polynomial = matching.Polynomial(torch.zeros_like(spread), spread)
        if self.posterior is not None:
            network = self.posterior.at_place(known.place(hidden=context.hidden), self.precision)
            given = self.given.views(middle, self.given.at(context, halfway), self.normaliser.anomaly_size())
            outputs = network(self.normaliser.views(middle), known.time(context.clock + halfway), *given, z1 - z0)
            mean, log_scale = outputs.unflatten(1, (2, config.terms, -1)).unbind(1)
            first, rest = (2 * (log_scale / 2).tanh()).split([1, config.terms - 1], 1)
            polynomial = matching.Polynomial(mean, torch.cat([first + spread, rest], 1))
        return matching.Bridge(
            polynomial,
            z0,
            z1,
            0.0,
            self.interval_hours,
            delta=config.observation_noise,
            noise_operator=sde.noise_operator,
            turning=False,
        )

    def calibration(self) -> dict[str, Tensor]:
        return {} if self.blueprint.config.deterministic else self.noise.calibration()

    def noise_parameters(self) -> list[nn.Parameter]:
        return list(self.noise.parameters())

    def drop_posterior(self) -> None:
        self.posterior, self.bridged = None, False

    def solve(
        self,
        z: Tensor,
        context: Context,
        hours: np.ndarray,
        seeds: Sequence[int],
        stepping: Stepping,
        tree: bool = False,
    ) -> Iterator[Tensor]:
        self.compiler.check(lambda: attrgetter("f", "g")(self.sde(context)), z, self.precision)
        sde = self.sde(context)
        if self.blueprint.config.deterministic:
            sde = without_noise(sde.f)
        noise: dict = {"bm": self._tree(z, seeds)} if tree else {"seed": seeds}
        states = sdesolve.trajectory(
            sde, z, np.append(0.0, hours), dt=stepping.hours, method=stepping.method, on_nonfinite="ignore", **noise
        )
        next(states)
        for lead, (_, state) in zip(hours, states, strict=True):
            yield self.settled(state, context, float(lead))[0]

    def _tree(self, z: Tensor, seeds: Sequence[int]) -> sdesolve.BrownianInterval:
        """One Brownian path for all leads and steppings, with a node at the end of every interval."""
        end, tol = self.interval_hours * TREE_INTERVALS, self.interval_hours / 256
        return sdesolve.BrownianInterval(
            0, end, z.shape, z.dtype, z.device, seeds, tol=tol, levy_area_approximation="space-time"
        )

    def follow(self, z: Tensor, context: Context, hours: np.ndarray, steps: int) -> Tensor:
        ode, dt = without_noise(self.drift(context)), self.interval_hours / steps
        path = sdesolve.sdeint(ode, z, hours, dt=dt, method="rk4", seed=0, on_nonfinite="ignore")
        return torch.stack([self.settled(state, context, float(t))[0] for t, state in zip(hours, path, strict=True)])

    def tendency(self, fields: Tensor, times: np.ndarray, given: Tensor | None = None) -> Tensor:
        z, context = self.started(fields, times, given)
        return self.drift(context)(z.new_zeros(()), z) * self.normaliser.slope(z)

    def noise_strength(self, fields: Tensor, times: np.ndarray, given: Tensor | None = None) -> Tensor:
        z, context = self.started(fields, times, given)
        if self.blueprint.config.deterministic:
            return torch.zeros_like(z)
        g = self._log_spread(z, context, z.new_zeros(1, 1)).exp() / math.sqrt(self.blueprint.unit_hours)
        if (operator := self.noise.operator()) is not None:
            g = g * operator.deviation()
        return (g * self.normaliser.slope(z)).expand_as(z)

    def between(
        self, before: Tensor, after: Tensor, times: np.ndarray, fractions: np.ndarray, given: Tensor | None = None
    ) -> Tensor:
        """The posterior's mean or, if that is dropped, the drift's path, with its miss at the end spread over it."""
        z0, context = self.started(before, times, given)
        z1 = self.normaliser.encode(after.to(self.device))
        hours = np.asarray(fractions, float) * self.interval_hours
        if self.bridged:
            bridge = self.bridge(z0, z1, context, self.sde(context, for_bridge=True))
            means = [self.settled(bridge(torch.zeros_like(z0), t), context, t)[0] for t in hours.tolist()]
            return self.normaliser.decode(torch.stack(means))
        ts = np.union1d([0.0, self.interval_hours], hours)
        path = self.follow(z0, context, ts, int(self.accurate_steps))
        shares = z0.new_tensor(hours / self.interval_hours).view(-1, 1, 1, 1, 1)
        return self.normaliser.decode(path[np.searchsorted(ts, hours).tolist()] + shares * (z1 - path[-1]))
