"""A latent SDE learns the Lorenz attractor from noisy observations: by SDE Matching, and through the solver.

    python examples/latent_lorenz.py [--seconds 60] [--out latent_lorenz.png]

Both runs train the same prior, decoder and encoder for the same time, on the same bound: reconstruction, plus the
KL of the initial state, plus the path KL. They differ in the posterior. SDE Matching (Bartosh, Vetrov and Naesseth,
2025) writes down its marginals and simulates nothing. The other (Li, Wong, Chen and Duvenaud, 2020) writes down its
drift, and backpropagates through a solve.
"""

import argparse
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

import sdesolve
from sdesolve import matching

OBSERVATIONS, SPACING = 41, 0.025
TIMES = SPACING * torch.arange(OBSERVATIONS, dtype=torch.float64)
NOISE = 0.05  # of an observation, in standard deviations of the attractor
LATENT, CONTEXT, BATCH = 4, 32, 64
RATE = 10.0  # the size of the Lorenz drift, in standard deviations per unit of time


def lorenz_data(paths: int, seed: int) -> Tensor:
    """Noisy, standardised stretches of a stochastic Lorenz system on its attractor: (paths, OBSERVATIONS, 3)."""

    def drift(t: Tensor, state: Tensor) -> Tensor:
        x, y, z = state.unbind(1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    lorenz = sdesolve.SDE(drift, lambda t, state: torch.full_like(state, 2.0))
    start = 8 * torch.randn(paths, 3) + torch.tensor([0.0, 0.0, 25.0])
    ts = torch.cat([torch.zeros(1), 5 + TIMES])
    clean = sdesolve.sdeint(lorenz, start, ts, dt=0.0025, method="euler", seed=seed)[1:].transpose(0, 1)
    clean = (clean - clean.mean((0, 1))) / clean.std((0, 1))
    return clean + NOISE * torch.randn_like(clean)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def spline_weights(t: Tensor) -> Tensor:
    """Cubic B-spline weights at times t for knots at the observations and one beyond each end: (len(t), knots)."""
    distance = (t[:, None] / SPACING - torch.arange(-1, OBSERVATIONS + 1)).abs()
    return (((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6).to(torch.get_default_dtype())


class LatentSDE(nn.Module):
    """The prior dz = f(z) dt + g dW, a linear decoder and a convolutional encoder. Subclasses add a posterior."""

    noise_type, sde_type, additive = "diagonal", "ito", True
    dt: float  # of Euler's scheme

    def __init__(self) -> None:
        super().__init__()
        self.drift = mlp(LATENT, LATENT)
        self.log_diffusion = nn.Parameter(torch.zeros(LATENT))
        self.initial = nn.Parameter(torch.zeros(2, LATENT))  # mean and log deviation
        self.decoder = nn.Linear(LATENT, 3)
        self.log_noise = nn.Parameter(torch.full((3,), -1.5))
        self.encoder = nn.Sequential(
            nn.Conv1d(3, CONTEXT, 7, padding=4),  # one knot beyond each end
            nn.SiLU(),
            nn.Conv1d(CONTEXT, CONTEXT, 5, padding=2),
            nn.SiLU(),
            nn.Conv1d(CONTEXT, CONTEXT, 1),
        )
        self.marginal = nn.Linear(CONTEXT, 2 * LATENT)

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        return RATE * self.drift(z)

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return self.log_diffusion.exp().expand_as(z)

    def initial_prior(self) -> Normal:
        return Normal(self.initial[0], self.initial[1].exp())

    def mean_and_scale(self, context: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_scale = self.marginal(context).chunk(2, -1)
        return mean, (log_scale - 2).exp()

    def states_and_path_kl(self, knots: Tensor, marginals: Normal) -> tuple[Tensor, Tensor]:
        """Posterior states at the observation times, (B, OBSERVATIONS, LATENT), and the path KL, (B,)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """The negative evidence lower bound, in nats per observation."""
        knots = self.encoder(x.mT).mT
        marginals = Normal(*self.mean_and_scale(spline_weights(TIMES) @ knots))
        z, path_kl = self.states_and_path_kl(knots, marginals)
        initial_kl = kl_divergence(Normal(marginals.loc[:, 0], marginals.scale[:, 0]), self.initial_prior()).sum(1)
        reconstruction = -Normal(self.decoder(z), self.log_noise.exp()).log_prob(x).sum((1, 2))
        return (reconstruction + initial_kl + path_kl).mean() / OBSERVATIONS

    @torch.no_grad()
    def generate(self, paths: int, duration: float) -> Tensor:
        """Decoded paths of the prior, which has seen no observation: (paths, times, 3)."""
        ts = SPACING * torch.arange(round(duration / SPACING) + 1, dtype=torch.float64)
        zs = sdesolve.sdeint(self, self.initial_prior().sample((paths,)), ts, dt=self.dt, method="euler")
        return self.decoder(zs).transpose(0, 1)


class ByMatching(LatentSDE):
    """The encoder gives the posterior's marginal at every time."""

    dt = SPACING / 16  # for sampling only: the drift is learned in continuous time, so it needs an accurate solve

    def states_and_path_kl(self, knots: Tensor, marginals: Normal) -> tuple[Tensor, Tensor]:
        def mean_and_scale(t: Tensor) -> tuple[Tensor, Tensor]:
            return self.mean_and_scale((spline_weights(t)[:, None] @ knots)[:, 0])

        posterior = matching.Affine(mean_and_scale, 0.0, TIMES[-1], like=marginals.loc[:, 0])
        return marginals.rsample(), matching.loss(self, posterior, draws=4)


class BySolver(LatentSDE):
    """The encoder gives the first marginal, and from there steers the prior: dz = (f + g u) dt + g dW."""

    dt = SPACING / 2  # for training, and so for sampling too: the drift learns to make up for this step's error

    def __init__(self) -> None:
        super().__init__()
        self.control = mlp(LATENT + CONTEXT, LATENT)

    def states_and_path_kl(self, knots: Tensor, marginals: Normal) -> tuple[Tensor, Tensor]:
        # The last component of the state has no noise and accumulates the path KL, the integral of |u|^2 / 2.
        def f(t: Tensor, y: Tensor) -> Tensor:
            z, context = y[:, :-1], spline_weights(t.reshape(1))[0] @ knots
            u = RATE * self.control(torch.cat([z, context], 1))
            return torch.cat([self.f(t, z) + self.g(t, z) * u, u.square().sum(1, keepdim=True) / 2], 1)

        def g(t: Tensor, y: Tensor) -> Tensor:
            return nn.functional.pad(self.g(t, y[:, :-1]), (0, 1))

        y0 = nn.functional.pad(marginals.rsample()[:, 0], (0, 1))
        ys = sdesolve.sdeint(sdesolve.SDE(f, g), y0, TIMES, dt=self.dt, method="euler")
        return ys[:, :, :-1].transpose(0, 1), ys[-1, :, -1]


@dataclass
class Run:
    """A model and its training so far. `history` holds pairs of seconds and the held-out bound."""

    model: LatentSDE
    steps: int = 0
    seconds: float = 0.0
    history: list[tuple[float, float]] = field(default_factory=list)


def train(model: LatentSDE, data: Tensor, held_out: Tensor, seconds: float, steps: int | None) -> Run:
    """Train for `steps` steps if given, and otherwise for `seconds`. Validation is off the clock."""
    run, progress, reports = Run(model), 0.0, 10
    optimiser = torch.optim.Adam(model.parameters())
    model(data[:BATCH]).backward()  # any kernel is compiled before the clock starts
    while progress < 1:
        start = time.perf_counter()
        optimiser.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * progress))
        optimiser.zero_grad()
        model(data[torch.randint(len(data), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        run.steps += 1
        run.seconds += time.perf_counter() - start
        progress = run.steps / steps if steps else run.seconds / seconds
        if progress * reports >= len(run.history) + 1:
            with torch.no_grad():
                run.history.append((run.seconds, model(held_out).item()))
            print(f"  {run.seconds:5.1f} s  step {run.steps:5d}  held-out bound {run.history[-1][1]:7.3f}", flush=True)
    return run


def draw(data: Tensor, runs: dict[str, Run], out: Path) -> None:
    figure = Figure(figsize=(15, 4), layout="constrained")
    *panels, curves = figure.subplots(1, len(runs) + 2)
    samples = {"Noisy observations": data[:24]}
    samples |= {
        f"Prior, trained {name}": run.model.generate(6, 6.0)[:, round(2 / SPACING) :] for name, run in runs.items()
    }
    for panel, colour, (title, paths) in zip(panels, ["0.3", "C0", "C1"], samples.items(), strict=True):
        panel.plot(paths[:, :, 0].T, paths[:, :, 2].T, color=colour, linewidth=0.6)
        panel.set(title=title, xlabel="x", ylabel="z", xlim=(-3, 3), ylim=(-3, 3))
    for name, run in runs.items():
        curves.plot(*zip(*run.history, strict=True), marker=".", label=f"{name}, {run.steps} steps")
    curves.set(title="Held-out negative bound", xlabel="training time (s)", ylabel="nats per observation")
    curves.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=110)


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60.0, help="training time for each model (default: 60)")
    parser.add_argument("--steps", type=int, help="train each model for this many steps instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("latent_lorenz.png"), help="where to save the picture")
    options = parser.parse_args(arguments)
    if not 0 < options.seconds < math.inf or (options.steps is not None and options.steps < 1):
        parser.error("--seconds and --steps must be positive")

    torch.manual_seed(options.seed)
    data, held_out = lorenz_data(2048 + 512, options.seed).split([2048, 512])
    runs = {}
    for name, kind in {"by SDE Matching": ByMatching, "through the solver": BySolver}.items():
        print(f"Training {name}")
        torch.manual_seed(options.seed)
        runs[name] = train(kind(), data, held_out, options.seconds, options.steps)

    print(f"\n{'trained':20}{'steps':>7}{'ms a step':>11}{'held-out bound':>16}{f'noise (true {NOISE})':>19}")
    for name, run in runs.items():
        pace, noise = 1000 * run.seconds / run.steps, run.model.log_noise.exp().mean().item()
        print(f"{name:20}{run.steps:7d}{pace:11.1f}{run.history[-1][1]:16.3f}{noise:19.3f}")
    draw(data, runs, options.out)
    print(f"Saved {options.out}")
    return runs


if __name__ == "__main__":
    main()
