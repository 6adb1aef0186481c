"""Prices of down-and-out calls on a stock that can crash, by Monte Carlo.

    python examples/barrier_option.py [--paths N] [--out FILE]

The log price is a Brownian motion with drift, plus Merton's normal jumps. A path stops where it first reaches the
barrier, between steps too, and then the option is void. Two closed forms check the ends of the plot: that of the
barrier option without jumps, and Merton's series for a barrier that is out of reach.
"""

import argparse
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import sdesolve

SPOT, STRIKE, RATE, VOLATILITY, YEARS, STEPS = 100.0, 100.0, 0.03, 0.2, 1.0, 128
JUMPS_A_YEAR, JUMP_MEAN, JUMP_SPREAD = 1.0, -0.15, 0.2
MEAN_GAIN = math.expm1(JUMP_MEAN + JUMP_SPREAD**2 / 2)


def price(barrier, jumps_a_year, paths):
    """The price and its standard error."""
    drift = RATE - VOLATILITY**2 / 2 - jumps_a_year * MEAN_GAIN
    jumps = sdesolve.Jumps(lambda t, x: jumps_a_year, lambda t, x, z: JUMP_MEAN + JUMP_SPREAD * z)
    sde = sdesolve.SDE(lambda t, x: drift, lambda t, x: VOLATILITY, jumps=jumps)
    x0, floor = torch.full((paths,), math.log(SPOT)), math.log(barrier)
    xs, when = sdesolve.sdeint(
        sde, x0, [0, YEARS], dt=YEARS / STEPS, method="euler", seed=0, stop=lambda t, x: x - floor
    )
    payoff = math.exp(-RATE * YEARS) * (xs[-1].exp() - STRIKE).relu() * when.isinf()
    return float(payoff.mean()), float(payoff.std()) / paths**0.5


def black_scholes(spot, variance=VOLATILITY**2 * YEARS):
    def normal(x):
        return math.erfc(-x / 2**0.5) / 2

    d1 = (math.log(spot / STRIKE) + RATE * YEARS + variance / 2) / variance**0.5
    return spot * normal(d1) - STRIKE * math.exp(-RATE * YEARS) * normal(d1 - variance**0.5)


def without_jumps(barrier):
    """By the reflection principle, for a barrier below the strike."""
    weight = (barrier / SPOT) ** (2 * RATE / VOLATILITY**2 - 1)
    return black_scholes(SPOT) - weight * black_scholes(barrier**2 / SPOT)


def without_barrier():
    """Given n jumps, the final price is log-normal."""
    expected, total = JUMPS_A_YEAR * YEARS, 0.0
    for n in range(30):
        spot = SPOT * math.exp(-expected * MEAN_GAIN) * (1 + MEAN_GAIN) ** n
        probability = math.exp(-expected) * expected**n / math.factorial(n)
        total += probability * black_scholes(spot, VOLATILITY**2 * YEARS + n * JUMP_SPREAD**2)
    return total


def main(paths, out):
    """Returns the misses of the closed forms, in standard errors."""
    barriers = [30, 50, 60, 70, 80, 85, 90, 95, 98]
    calm, crashing = (
        torch.tensor([price(barrier, rate, paths) for barrier in barriers]).T for rate in (0, JUMPS_A_YEAR)
    )
    exact = torch.tensor([without_jumps(barrier) for barrier in barriers])
    print("barrier  with jumps  without  closed form")
    for row in zip(barriers, crashing[0], calm[0], exact, strict=True):
        print("{:7}{:12.3f}{:9.3f}{:13.3f}".format(*row))
    print(f"Merton's price with no barrier is {without_barrier():.3f}")

    figure, axis = plt.subplots(figsize=(6.5, 4), layout="constrained")
    fine = torch.linspace(30, 100, 141).tolist()
    axis.errorbar(barriers, crashing[0], 2 * crashing[1], fmt="o-", markersize=4, label="with jumps")
    axis.axhline(without_barrier(), color="C0", linestyle=":", label="Merton, with no barrier")
    axis.errorbar(barriers, calm[0], 2 * calm[1], fmt="o", color="C1", markersize=4, label="without jumps")
    axis.plot(fine, [without_jumps(barrier) for barrier in fine], color="C1", linestyle=":", label="its closed form")
    axis.set(xlabel="barrier", ylabel="price", title=f"A down-and-out call with spot and strike {SPOT:.0f}")
    axis.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=120)
    print(f"Wrote {out}")
    return torch.cat([(calm[0] - exact) / calm[1], (crashing[0, :1] - without_barrier()) / crashing[1, :1]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paths", type=int, default=500_000, help="paths for each barrier")
    parser.add_argument("--out", type=Path, default=Path("runs/barrier_option.png"))
    main(**vars(parser.parse_args()))
