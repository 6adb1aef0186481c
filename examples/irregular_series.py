"""Learn an SDE from a time series with irregular times, check it on the last fifth, and forecast from its end.

    python examples/irregular_series.py [FILE.csv] [--steps N] [--out FILE]

The file has a header. One column holds times, as numbers or dates: that named time or date, or else the first. The
others hold the state. Rows with a blank are skipped. With no file, the series is a double well,
dx = (x - x^3) dt + 0.7 dW, seen at random times.

Each pair of neighbouring rows is one training case, so the columns must hold the whole state, with little observation
noise. Otherwise see latent_lorenz.py.
"""

import argparse
import csv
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


def read(path, time=None, columns=None, date_format=None, decimal=".", skip_rows=0, encoding="utf-8-sig"):
    """The state's columns by time. Where the file could be read in two ways, it raises ValueError."""
    options = {"header": None, "dtype": str, "skiprows": skip_rows, "encoding": encoding, "skipinitialspace": True}
    try:
        cells = pd.read_csv(path, sep=None, engine="python", **options).apply(lambda column: column.str.strip())
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text. Give --encoding.") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{error}. Pass over a title with --skip-rows, and quote any decimal commas.") from error
    cells = cells.replace("", None).dropna(how="all").dropna(how="all", axis=1)
    if cells.shape[1] < 2 or cells.iloc[0, 1:].isna().any() or cells.iloc[0].duplicated().any():
        raise ValueError("its first row must give two or more columns a name each. Pass over a title with --skip-rows.")
    names = cells.iloc[0].fillna("").tolist()
    cells = cells[1:].set_axis(names, axis=1).dropna(how="all", axis=1)
    if len(cells) < 20 or cells.shape[1] < 2:
        raise ValueError("it needs 20 rows, each with a time and a state. Pass over a title with --skip-rows.")

    time = time_column(cells) if time is None else time
    state = columns or [name for name in cells if name not in (time, "")]
    if unknown := {time, *state} - set(cells):
        raise ValueError(f"it has no values in a column {unknown.pop()!r}. Its columns are {names}.")
    cells = cells[[time, *state]].dropna()
    table = cells[state].apply(numbers, decimal=decimal)
    table = table.set_axis(times(cells[time], date_format, decimal)).sort_index()
    if table.index.has_duplicates:
        raise ValueError(f"it has more than one row at {table.index[table.index.duplicated()][0]}.")
    if len(table) < 20 or not state:
        raise ValueError(f"it needs 20 rows with a time and all of {state}. See --columns and --skip-rows.")
    for name, steps in table.diff()[1:].items():
        if (steps == 0).all() or (not columns and ((steps > 0).all() or (steps < 0).all())):
            raise ValueError(f"{name!r} is constant, or runs one way like a clock. Name the state with --columns.")
    return table


def time_column(cells):
    named = [name for name in cells if name.lower() in ("t", "time", "date", "datetime", "timestamp")]
    if named:
        return named[0]
    first = cells.columns[0]
    if first[:1].isdigit():
        raise ValueError(f"its first row starts with {first!r}, which is no name. Add a header, or give --time.")
    if not first and cells.shape[1] > 2 and cells[first].str.isdigit().all():
        raise ValueError("its first column has no name, and may hold row numbers. Give --time NAME, or --time ''.")
    return first


def as_numbers(column, decimal):
    """NaN for what is no number. With decimal commas that includes 1.234, whose point may mark the thousands."""
    return pd.to_numeric(column.str.translate(str.maketrans(decimal + ".", "." + decimal)), errors="coerce")


def require_all(column, good, what):
    if not good.all():
        raise ValueError(f"{column[~good].iloc[0]!r} in the column {column.name!r} is not {what}.")


def numbers(column, decimal):
    values = as_numbers(column, decimal).astype(float)
    require_all(column, np.isfinite(values), "a number. See --decimal, --columns and --skip-rows")
    return values


def times(column, date_format, decimal):
    values = as_numbers(column, decimal)
    if date_format is None and values.notna().mean() > 0.5:
        digits = column.str.removesuffix(".0")
        for compact in "%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S":  # 20210131 is no count of days
            if (digits.str.len() == len(compact) + 2).all():
                dates = pd.to_datetime(digits, format=compact, utc=True, errors="coerce")
                if dates.notna().mean() > 0.9:
                    require_all(column, dates.notna(), "a date")
                    return pd.DatetimeIndex(dates)
        return pd.Index(numbers(column, decimal))
    dates = pd.to_datetime(column, format=date_format or "ISO8601", utc=True, errors="coerce")
    require_all(column, dates.notna(), "a number or a date such as 2021-01-31. See --date-format and --decimal")
    return pd.DatetimeIndex(dates)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs))


class Model(sdesolve.SDEIto):
    """A neural drift that ignores the time, and one noise level for each column.

    It starts as the Brownian motion with the data's mean `trend` and `noise`, and learns in units of that noise.
    """

    additive = True

    def __init__(self, trend, noise):
        super().__init__("diagonal")
        self.trend, self.unit = trend, noise
        self.drift, self.log_noise = network(len(noise), len(noise)), nn.Parameter(noise.log())

    def f(self, t, y):
        return self.trend + self.unit * self.drift(y)

    def g(self, t, y):
        return self.log_noise.exp()


def fit(before, after, gaps, steps):
    """SDE Matching. The model ignores the time, so each pair can start at t = 0."""
    size, trend = before.shape[1], (after - before).sum(0) / gaps.sum()
    noise = ((after - before - trend * gaps[:, None]) / gaps[:, None].sqrt()).std(0)
    model, corrections = Model(trend, noise), network(2 * size + 1, 2 * TERMS * size)
    optimiser = torch.optim.Adam([*model.parameters(), *corrections.parameters()], lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    first_term = torch.eye(TERMS, 1)
    for rows in torch.randint(len(gaps), (steps, BATCH)):
        x0, x1, gap = before[rows], after[rows], gaps[rows, None]
        mean, log_scale = corrections(torch.cat([x0, x1, gap.log()], 1)).view(-1, 2, TERMS, size).unbind(1)
        increment = (noise * gap.sqrt())[:, None]  # the unit of both corrections
        polynomial = matching.Polynomial(increment * mean, log_scale + first_term * increment.log())
        optimiser.zero_grad()
        matching.loss(model, matching.Bridge(polynomial, x0, x1, 0.0, gap[:, 0])).mean().backward()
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


def main(path, steps, out, **reading):
    torch.manual_seed(0)
    try:
        table = read(path, **reading) if path else double_well()
    except (OSError, LookupError, ValueError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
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
    parser.add_argument("--time", metavar="NAME", help="the column of times")
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="the state (default: all other columns)")
    parser.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y (default: year first)")
    parser.add_argument("--decimal", default=".", choices=[".", ","], metavar="MARK", help="a point or a comma")
    parser.add_argument("--skip-rows", default=0, type=int, metavar="N", help="lines above the header")
    parser.add_argument("--encoding", default="utf-8-sig")
    main(**vars(parser.parse_args()))
