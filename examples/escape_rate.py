"""The rate of escape from a double well, beside Kramers' formula.

    python examples/escape_rate.py [--paths N] [--out FILE]

A particle with dx = -U'(x) dt + sqrt(2 T) dW, in U = (x^2 - 1)^2 / 4, starts in the left well and stops at the bottom
of the right one. Kramers' rate holds as the temperature T falls. At any T, the mean time is a double integral.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import sdesolve

BARRIER, DT = 0.25, 2**-7


def potential(x):
    return (x**2 - 1) ** 2 / 4


def kramers(temperature):
    """sqrt(U''(well) |U''(top)|) / (2 pi) exp(-barrier / T)."""
    return math.sqrt(2 * 1) / (2 * math.pi) * math.exp(-BARRIER / temperature)


def exact(temperature):
    """One over the mean time, which is the integral of exp((U(x) - U(w)) / T) / T over w < x and -1 < x < 1."""
    x = torch.linspace(-3, 1, 4001, dtype=torch.float64)
    inner = torch.cumulative_trapezoid(torch.exp(-potential(x) / temperature), x)
    outer = (torch.exp(potential(x[1:]) / temperature) * inner)[x[1:] >= -1]
    return temperature / float(torch.trapezoid(outer, dx=1e-3))


def measured(temperature, paths):
    """The rate and its standard error. The horizon is generous, since paths that have escaped cost nothing."""
    sigma = math.sqrt(2 * temperature)
    sde = sdesolve.SDE(lambda t, x: x - x**3, lambda t, x: sigma)
    horizon = math.ceil(20 / kramers(temperature))
    x0 = torch.full((paths,), -1.0)
    _, when = sdesolve.sdeint(sde, x0, [0, horizon], dt=DT, method="euler", seed=0, stop=lambda t, x: 1 - x)
    escapes = int(when.isfinite().sum())
    rate = escapes / float(when.clamp(max=horizon).sum())
    return rate, rate / escapes**0.5


def main(paths, out):
    """Returns the measured rates over the exact ones, and over Kramers'."""
    heights = torch.arange(1.0, 6.0)
    temperatures = (BARRIER / heights).tolist()
    rates, errors = torch.tensor([measured(temperature, paths) for temperature in temperatures]).T
    by_integral, by_kramers = (torch.tensor(list(map(formula, temperatures))) for formula in (exact, kramers))
    print("barrier / T   measured      exact    Kramers")
    for row in zip(heights, rates, by_integral, by_kramers, strict=True):
        print("{:11.0f}{:11.5f}{:11.5f}{:11.5f}".format(*row))

    figure, axis = plt.subplots(figsize=(6.5, 4), layout="constrained")
    axis.errorbar(heights, rates, 2 * errors, fmt="o", markersize=4, label=f"{paths:,} paths")
    axis.plot(heights, by_integral, color="C0", linewidth=1, label="exact")
    axis.plot(heights, by_kramers, color="C1", linestyle=":", label="Kramers")
    axis.set(xlabel="barrier / temperature", ylabel="escape rate", yscale="log", title="Escape from a double well")
    axis.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=120)
    print(f"Wrote {out}")
    return rates / by_integral, rates / by_kramers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", type=int, default=10_000, help="paths for each temperature")
    parser.add_argument("--out", type=Path, default=Path("runs/escape_rate.png"))
    main(**vars(parser.parse_args()))
