"""Train every SQG model for the same time, score them on the same runs, and write the docs' tables and figure.

    python examples/sqg_comparison.py [--minutes N] [--truth FILE] [--out DIR] [--only NAME ...]

Whatever is already in the folder is kept, so a stopped comparison goes on where it was, and two can share the work
through --only. The truth is a fresh simulation, unless a file of other runs in the same layout is given.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import sdecast
from sdecast.storage.files import new_file, write_dataset
from sdecast.verification.published import TABLES

PAPER = {"preset": "paper-small"}
# name: the label, the data's interval in hours, and the settings
MODELS = {
    "ours": ("ours: transport drift, matching then CRPS", 6, {}),
    "paper": ("the paper's method, small U-Nets", 6, PAPER),
    "linear": ("the same, linear posterior", 6, PAPER | {"posterior": {"kind": "none"}}),
    "deterministic": ("the same, deterministic", 6, None),
    "flow": ("flow matching at 6 h", 6, PAPER | {"method": "flow", "scheme": None}),
    "paper-1h": ("the paper's method, hourly data", 1, PAPER),
    "flow-1h": ("flow matching at 1 h (AR-1h)", 1, PAPER | {"method": "flow", "scheme": None}),
}
LEADS = np.array([1, 3, 6, 12, 24, 48, 96]) * np.timedelta64(1, "h")
SHOWN = (6, 24, 96)
METRICS = {"rmse": "RMSE", "crps": "CRPS", "spread_skill": "spread/skill"}
SIMULATIONS = {
    "training": {"trajectories": 8, "days": 60, "spinup_days": 120, "seed": 0},
    "truth": {"trajectories": 24, "days": 4, "spinup_days": 300, "seed": 1},
}


def simulated(name, out):
    if not (path := out / f"{name}.nc").exists():
        write_dataset(sdecast.simulate_sqg(every="1h", progress=True, **SIMULATIONS[name]), path)
    return path


def trained(name, options):
    _, hours, settings = MODELS[name]
    if settings is None:
        model = trained("paper", options)
        without_noise = replace(model.config, deterministic=True)
        model.dynamics.blueprint = replace(model.dynamics.blueprint, config=without_noise)
        return model
    if not ((folder := options.out / name) / "model.json").exists():
        data = sdecast.open_data(simulated("training", options.out), every=f"{hours}h")
        model = sdecast.fit(data, minutes=options.minutes, checkpoints=folder, progress=True, **settings)
        sdecast.save(model, folder, overwrite=True)
    return sdecast.load(folder)


def scored(name, options):
    if not (path := options.out / f"{name}.scores.nc").exists():
        model, truth = trained(name, options), xr.open_dataset(options.truth or simulated("truth", options.out))
        leads = LEADS if model.dynamics.continuous else LEADS[LEADS % model.interval == np.timedelta64(0)]
        members, first = 2 if model.config.deterministic else options.members, truth.time.values[0]
        scores = sdecast.score(model, truth, leads, members, start=first, end=first, max_starts=options.starts)
        write_dataset(scores, path)
    scores = xr.load_dataset(path, decode_timedelta=True).sel(channel="theta")
    return scores.assign_coords(prediction_timedelta=scores.prediction_timedelta / np.timedelta64(1, "h"))


def line(cells):
    return "| " + " | ".join(cells) + " |"


def number(value):
    return f"{value:.3g}" if np.isfinite(value) and value > 1e-4 else ""


def tables(results):
    header = ["model", *(f"{label} {hours} h" for label in METRICS.values() for hours in SHOWN)]
    rows = {MODELS[name][0]: scores.sel(forecast="model") for name, scores in results.items()}
    rows |= {baseline: results["ours"].sel(forecast=baseline) for baseline in ("persistence", "climatology")}
    lines = [line(header), line(["---"] * len(header))]
    for label, row in rows.items():
        lines.append(
            line([label, *(number(row[m].sel(prediction_timedelta=h).item()) for m in METRICS for h in SHOWN)])
        )
    for label, by_lead in TABLES["sqg"].items():
        rmse, crps = by_lead[6]
        lines.append(line([f"*published:* {label}", str(rmse), "", "", str(crps), *[""] * 5]))

    lines += [
        "",
        line(["model", "drift's error (K/h)", "in-between error (K)", "straight line's (K)"]),
        line(["---"] * 4),
    ]
    for name, scores in results.items():
        if "between_rmse" in scores and name != "deterministic":
            between = np.sqrt((scores.between_rmse**2).mean("offset"))
            errors = [between.sel(interpolation=kind).item() for kind in ("posterior mean", "straight line")]
            known = "true tendency" in scores.get("reference", xr.DataArray([])).values
            drift = scores.tendency_error.sel(rate="learned drift", reference="true tendency").item() if known else 0
            lines.append(line([MODELS[name][0], *map(number, [drift, *errors])]))
    return "\n".join([*lines, "", "Our model has a prior that the flow advects, which the U-Nets lack.", ""])


def figure(results):
    drawing, axes = plt.subplots(1, 4, figsize=(15, 4.2), layout="constrained")
    for index, (name, scores) in enumerate(results.items()):
        style = {"color": f"C{index}", "linestyle": "-" if MODELS[name][1] == 6 else "--"}
        for axis, metric in zip(axes, METRICS, strict=False):
            values = scores[metric].sel(forecast="model")
            axis.plot(
                values.prediction_timedelta, values.where(values > 1e-4), marker=".", label=MODELS[name][0], **style
            )
        power = scores.spectrum.sel(prediction_timedelta=96, wavenumber=slice(1, 31))
        axes[3].loglog(power.wavenumber, power.sel(source="members") / power.sel(source="truth"), **style)
    for axis, (metric, label) in zip(axes, METRICS.items(), strict=False):
        axis.set(xscale="log", xlabel="lead (h)", title=label)
        axis.set_xticks(ticks := [1, 3, 6, 12, 24, 48, 96], ticks)
        if metric != "spread_skill":
            axis.set(yscale="log", ylabel="K")
            for baseline, dashes in ("persistence", ":"), ("climatology", "-."):
                values = results["ours"][metric].sel(forecast=baseline)
                axis.plot(values.prediction_timedelta, values, dashes, color="grey", label=baseline)
    axes[3].set(xlabel="wavenumber", title="power over the truth's, 96 h")
    for axis in axes[2:]:
        axis.axhline(1, color="black", linewidth=0.5)
    drawing.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return drawing


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=3, help="for each model")
    parser.add_argument("--truth", type=Path, help="runs with states at 0, 1, 3, 6, 12, 24, 48 and 96 h")
    parser.add_argument("--out", type=Path, default=Path("runs/comparison"))
    parser.add_argument("--members", type=int, default=6)
    parser.add_argument("--starts", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=MODELS, help="train and score these, and write no table")
    options = parser.parse_args(argv)
    results = {name: scored(name, options) for name in options.only or MODELS}
    if not options.only:
        with new_file(options.out / "tables.md") as path:
            path.write_text(text := tables(results), encoding="utf-8")
        with new_file(options.out / "comparison.png") as path:
            figure(results).savefig(path, dpi=90)
        print(text)


if __name__ == "__main__":
    main()
