"""A latent SDE learns the Lorenz attractor from noisy observations with gaps, by SDE Matching.

    python examples/latent_lorenz.py [--steps 600] [--missing 0.3] [--out latent_lorenz.png]

Nothing is simulated in training. The picture shows the data, smoothed paths through one held-out series, and paths
of the learned SDE that have seen no observation.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Normal

import sdesolve
from sdesolve import matching

OBSERVATIONS, SPACING = 41, 0.025
TIMES = SPACING * torch.arange(OBSERVATIONS, dtype=torch.float64)
NOISE = 0.05  # of an observation, in standard deviations of the attractor
LATENT, BATCH = 4, 8
RATE = 10.0  # the size of the Lorenz drift, in standard deviations per unit of time


def lorenz_data(paths: int, seed: int, missing: float = 0.0) -> Tensor:
    """Noisy, standardised stretches of a stochastic Lorenz system, (paths, OBSERVATIONS, 3), with NaN for gaps."""

    def drift(t: Tensor, state: Tensor) -> Tensor:
        x, y, z = state.unbind(1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    lorenz = sdesolve.SDE(drift, lambda t, state: torch.full_like(state, 2.0))
    start = 8 * torch.randn(paths, 3) + torch.tensor([0.0, 0.0, 25.0])
    ts = torch.cat([torch.zeros(1), 5 + TIMES])
    clean = sdesolve.sdeint(lorenz, start, ts, dt=0.0025, method="euler", seed=seed)[1:].transpose(0, 1)
    clean = (clean - clean.mean((0, 1))) / clean.std((0, 1))
    noisy = clean + NOISE * torch.randn_like(clean)
    return noisy.masked_fill(torch.rand_like(noisy) < missing, math.nan)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


class LatentSDE(sdesolve.SDEIto):
    """dz = f(z) dt + g dW, seen through a linear decoder with Gaussian noise."""

    additive = True

    def __init__(self) -> None:
        super().__init__("diagonal")
        self.drift = mlp(LATENT, LATENT)
        self.log_diffusion = nn.Parameter(torch.zeros(LATENT))
        self.start = nn.Parameter(torch.zeros(2, LATENT))  # mean and log deviation
        self.decoder = nn.Parameter(torch.eye(3, LATENT))
        self.log_noise = nn.Parameter(torch.full((3,), -1.5))

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        return RATE * self.drift(z)

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return self.log_diffusion.exp().expand_as(z)

    def initial(self) -> Normal:
        return Normal(self.start[0], self.start[1].exp())

    def likelihood(self, z: Tensor) -> Normal:
        return Normal(z @ self.decoder.T, self.log_noise.exp())

    def posterior(self, x: Tensor) -> matching.Series:
        """With a linear decoder, the observations themselves are the evidence. Otherwise an encoder gives it."""
        return matching.Series(self, self.initial(), TIMES, x, self.log_noise.exp(), matrix=self.decoder)

    def forward(self, x: Tensor) -> Tensor:
        """The negative bound on the log likelihood, in nats for each time."""
        bound = matching.elbo(self, self.posterior(x), self.initial(), TIMES, x, self.likelihood)
        return -bound.mean() / OBSERVATIONS


def train(model: nn.Module, data: Tensor, steps: int, batch: int = BATCH, lr: float = 0.02) -> Iterator[int]:
    """Yields the number of each step, once it is taken."""
    optimiser = torch.optim.Adam(model.parameters(), lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        model(data[torch.randint(len(data), (batch,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        yield step


@torch.no_grad()
def draw(model: LatentSDE, held_out: Tensor, out: Path) -> None:
    def decoded(sde: nn.Module, z0: Tensor, duration: float) -> Tensor:
        ts = torch.linspace(0, duration, round(200 * duration) + 1, dtype=torch.float64)
        return model.likelihood(sdesolve.sdeint(sde, z0, ts, dt=SPACING / 10, method="euler")).mean

    posterior = model.posterior(held_out[:1].expand(12, -1, -1))
    smoothed = decoded(matching.posterior_sde(model, posterior), posterior(torch.randn(12, LATENT), 0.0), 1.0)
    free = decoded(model, model.initial().sample((6,)), 6.0)[400:]

    figure = Figure(figsize=(13, 4), layout="constrained")
    data, series, prior = figure.subplots(1, 3)
    data.plot(held_out[:24, :, 0].T, held_out[:24, :, 2].T, ".-", color="0.3", linewidth=0.6, markersize=2)
    prior.plot(free[..., 0], free[..., 2], linewidth=0.6, color="C0")
    for panel, title in (data, "Observations"), (prior, "The learned SDE"):
        panel.set(title=title, xlabel="x", ylabel="z", xlim=(-3, 3), ylim=(-3, 3))
    for component, name in enumerate("xyz"):
        colour = f"C{component}"
        series.plot(torch.linspace(0, 1, len(smoothed)), smoothed[..., component], color=colour, linewidth=0.3)
        series.plot(TIMES, held_out[0, :, component], "o", color=colour, markersize=3, label=name)
    series.set(title="Smoothed paths of one held-out series", xlabel="time")
    series.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=110)


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns the held-out negative bound after each tenth of the training."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--missing", type=float, default=0.3, help="the share of values that are not observed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("latent_lorenz.png"), help="where to save the picture")
    options = parser.parse_args(arguments)
    if options.steps < 1 or not 0 <= options.missing < 1:
        parser.error("--steps must be positive, and --missing at least 0 and below 1")

    torch.manual_seed(options.seed)
    data, held_out = lorenz_data(2048 + 256, options.seed, options.missing).split([2048, 256])
    model, bounds = LatentSDE(), []
    for step in train(model, data, options.steps):
        if 10 * step >= (len(bounds) + 1) * options.steps:
            with torch.no_grad():
                bounds.append(model(held_out).item())
            noise = model.log_noise.exp().mean().item()
            print(f"step {step:5d}  held-out negative bound {bounds[-1]:7.3f}  noise {noise:.3f} (true {NOISE})")
    draw(model, held_out, options.out)
    print(f"Saved {options.out}")
    return bounds


if __name__ == "__main__":
    main()
