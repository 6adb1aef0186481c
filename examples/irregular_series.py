"""Learn an SDE from a time series with irregular times, check it on the last fifth, and forecast from its end.

    python examples/irregular_series.py [FILE.csv] [--steps N] [--out FILE]

The file's first column holds times, as numbers or ISO dates, and the others hold the state. Rows with a blank are
skipped. With no file, the series is a double well, dx = (x - x^3) dt + 0.7 dW, seen at random times.

Each pair of neighbouring rows is one training case, so the columns must hold the whole state, with little observation
noise. Otherwise see latent_lorenz.py.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import nn

import sdesolve
from sdesolve import matching

BATCH, TERMS, MEMBERS = 512, 3, 200
DT = 0.05  # of the median gap between rows, which is the model's unit of time


def double_well(rows=4000):
    times = np.random.default_rng(0).uniform(0.05, 0.5, rows).cumsum()
    sde = sdesolve.SDE(lambda t, x: x - x**3, lambda t, x: 0.7)
    states = sdesolve.sdeint(sde, torch.ones(1, 1), times, dt=0.01, method="euler", seed=0)
    return pd.DataFrame(states[:, 0].numpy(), pd.Index(times, name="time"), ["x"])


def read(path):
    table = pd.read_csv(path, index_col=0).dropna().astype(float)
    if not pd.api.types.is_numeric_dtype(table.index):
        table.index = pd.to_datetime(table.index, format="ISO8601", utc=True)
    table = table[table.index.notna()].sort_index()
    if table.index.has_duplicates:
        raise SystemExit(f"{path} has more than one row at {table.index[table.index.duplicated()][0]}.")
    if len(table) < 20 or table.empty or not (table.std() > 0).all():
        raise SystemExit(f"{path} needs 20 complete rows, and comma-separated columns that vary after the time.")
    return table


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs))


class Model(sdesolve.SDEIto):
    """A neural drift that ignores the time, and one noise level for each column."""

    additive = True

    def __init__(self, noise):
        super().__init__("diagonal")
        self.drift, self.log_noise = network(len(noise), len(noise)), nn.Parameter(noise.log())

    def f(self, t, y):
        return 0.2 * self.drift(y)

    def g(self, t, y):
        return self.log_noise.exp()


def fit(before, after, gaps, steps):
    """SDE Matching. The model ignores the time, so each pair can start at t = 0."""
    size, noise = before.shape[1], ((after - before) / gaps[:, None].sqrt()).std(0)
    model, corrections = Model(noise), network(2 * size + 1, 2 * TERMS * size)
    optimiser = torch.optim.Adam([*model.parameters(), *corrections.parameters()], lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(gaps), (steps, BATCH)):
        x0, x1, gap = before[rows], after[rows], gaps[rows, None]
        mean, log_scale = (0.1 * corrections(torch.cat([x0, x1, gap.log()], 1))).view(-1, 2, TERMS, size).unbind(1)
        brownian = model.log_noise + gap.log() / 2  # the scale of a Brownian bridge over this gap
        log_scale = log_scale + nn.functional.pad(brownian[:, None], (0, 0, 0, TERMS - 1))
        bridge = matching.Bridge(matching.Polynomial(mean, log_scale), x0, x1, 0.0, gap[:, 0])
        optimiser.zero_grad()
        matching.loss(model, bridge).mean().backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


def coverage(model, before, after, gaps):
    """How often the next row lies in the central 90% of an ensemble from the row before."""
    ts = torch.stack([torch.zeros_like(gaps), gaps]).repeat(1, MEMBERS)  # each member has its own times
    ends = sdesolve.sdeint(model, before.repeat(MEMBERS, 1), ts, dt=DT, method="euler", seed=0)[1]
    low, high = np.quantile(ends.view(MEMBERS, *after.shape), [0.05, 0.95], axis=0)
    return ((low <= after.numpy()) & (after.numpy() <= high)).mean()


def plot(table, future, forecast, out):
    figure, axes = plt.subplots(table.shape[1], sharex=True, squeeze=False, figsize=(9, 1 + 2 * table.shape[1]))
    for n, (axis, name) in enumerate(zip(axes[:, 0], table, strict=True)):
        axis.plot(table[name].iloc[-150:], ".-", color="black", linewidth=0.5, label="observed")
        axis.fill_between(future, *np.quantile(forecast[..., n], [0.05, 0.95], axis=1), alpha=0.25, label="90%")
        axis.plot(future, forecast[:, :3, n], linewidth=0.7)
        axis.set_ylabel(name, parse_math=False)
    axes[0, 0].legend()
    figure.autofmt_xdate()
    figure.savefig(out, bbox_inches="tight")


def main(path, steps, out):
    torch.manual_seed(0)
    table = read(path) if path else double_well()
    split, gaps = len(table) * 4 // 5, pd.Series(table.index).diff()[1:]
    unit, mean, std = gaps.median(), table.iloc[:split].mean().to_numpy(), table.iloc[:split].std().to_numpy()
    states = torch.tensor((table.to_numpy() - mean) / std, dtype=torch.float32)
    pairs = states[:-1], states[1:], torch.tensor((gaps / unit).to_numpy(), dtype=torch.float32)
    model = fit(*(x[: split - 1] for x in pairs), steps)
    covered = coverage(model, *(x[split:][:500] for x in pairs))
    noise = model.log_noise.exp().numpy() * std
    print(f"Noise over the median gap, {unit}: {dict(zip(table, noise.tolist(), strict=True))}")
    print(f"{covered:.0%} of held-out values lie in the forecast's 90% interval. Writing {out}")
    leads = np.linspace(0, 50, 201)
    forecast = sdesolve.sdeint(model, states[-1].repeat(MEMBERS, 1), leads, dt=DT, method="euler", seed=0)
    plot(table, [table.index[-1] + lead * unit for lead in leads], forecast.numpy() * std + mean, out)
    return noise, unit, covered


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path, metavar="FILE.csv")
    parser.add_argument("--steps", default=1500, type=int)
    parser.add_argument("--out", default="forecast.png", type=Path)
    main(**vars(parser.parse_args()))
