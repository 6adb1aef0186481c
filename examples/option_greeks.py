"""Monte Carlo prices and Greeks of European calls, beside the Black-Scholes formulas.

    python examples/option_greeks.py [--paths N] [--out FILE]

Each path has its own spot, volatility and rate, so one backward pass gives every path's sensitivities, and with them
the standard errors.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import sdesolve

STRIKE, RATE, VOLATILITY, YEARS, STEPS = 100.0, 0.03, 0.25, 1.0, 128
NAMES = "price", "delta", "vega", "rho"


def with_greeks(price_of, spots):
    """The price and its derivatives by spot, volatility and rate, stacked along a new first axis."""
    inputs = [
        x.requires_grad_() for x in (spots.clone(), torch.full_like(spots, VOLATILITY), torch.full_like(spots, RATE))
    ]
    price = price_of(*inputs)
    return torch.stack([price.detach(), *torch.autograd.grad(price.sum(), inputs)])


def black_scholes(spot, volatility, rate):
    spread = volatility * YEARS**0.5
    d1 = ((spot / STRIKE).log() + rate * YEARS) / spread + spread / 2
    return spot * torch.special.ndtr(d1) - STRIKE * (-rate * YEARS).exp() * torch.special.ndtr(d1 - spread)


def discounted_payoff(spot, volatility, rate):
    sde = sdesolve.SDE(lambda t, s: rate * s, lambda t, s: volatility * s)
    final = sdesolve.sdeint(sde, spot, [0, YEARS], dt=YEARS / STEPS, method="milstein", seed=0)[-1]
    return (-rate * YEARS).exp() * (final - STRIKE).relu()


def estimate(spots, paths):
    """The means and standard errors of `NAMES`, each (4, spots)."""
    samples = with_greeks(discounted_payoff, spots.repeat_interleave(paths)).view(4, len(spots), paths)
    return samples.mean(2), samples.std(2) / paths**0.5


def main(paths, out):
    spots, fine = torch.linspace(70, 130, 13), torch.linspace(65, 135, 200)
    estimate(spots, 1000)  # compiles
    start = time.perf_counter()
    means, errors = estimate(spots, paths)
    print(f"{len(spots) * paths:,} paths of {STEPS} steps, with Greeks, in {time.perf_counter() - start:.2f} s")
    scores = (means - with_greeks(black_scholes, spots)) / errors
    figure, axes = plt.subplots(1, 4, figsize=(13, 3.2), layout="constrained")
    for name, axis, mean, error, exact, score in zip(
        NAMES, axes, means, errors, with_greeks(black_scholes, fine), scores, strict=True
    ):
        print(f"{name:>6} at the money {mean[6]:8.4f} +- {error[6]:.4f}, worst miss {score.abs().max():.1f} s.e.")
        axis.plot(fine, exact, label="Black-Scholes")
        axis.errorbar(spots, mean, 2 * error, fmt="o", markersize=4, label="Monte Carlo")
        axis.set(title=name, xlabel="spot")
    axes[0].legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=120)
    print(f"Wrote {out}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", type=int, default=200_000, help="paths for each spot")
    parser.add_argument("--out", type=Path, default=Path("runs/option_greeks.png"))
    main(**vars(parser.parse_args()))
