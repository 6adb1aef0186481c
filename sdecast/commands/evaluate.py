"""Score a model or files of forecasts, beside persistence and climatology, and write a report."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from . import cli
from .values import thresholds


def evaluate(
    model: list[str],
    data: list[str],
    out: Path | None,
    overwrite: bool,
    device: str,
    convention: str = "fair",
    **settings: Any,
) -> None:
    for side in "above", "below":
        settings[side] = thresholds(f"--{side}", settings.get(side))

    from ..data.opening import find_files
    from ..report.tables import score_table
    from ..report.writing import FILES, NETCDF, PAGE, PICTURE, TABLE, check_report_output, write_report
    from ..storage import ranks
    from ..storage.claim import claimed, protect_inputs
    from ..verification.inputs import forecast_files, open_inputs
    from ..verification.score import score

    if out is not None:
        protect_inputs([out / name for name in FILES], [*forecast_files(model), *find_files(data)])
    with nullcontext() if out is None else ranks.held_by_first(claimed(out)):
        if out is not None:
            check_report_output(out, overwrite)
        scores = score(*open_inputs(model, data, settings.get("variables"), device), **settings, progress=True)
        if ranks.rank() > 0:
            return
        print(score_table(scores, convention), flush=True)
        if out is not None:
            name = Path(model[0]).absolute().name
            write_report(scores, out, overwrite, name if len(model) == 1 else f"{name} and {len(model) - 1} more")
            print(f"\nWrote {out / PAGE}, with {PICTURE}, {TABLE} and {NETCDF} beside it")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "model": {
            "type": str,
            "nargs": "+",
            "help": "A training run's --out folder, a packaged model, or NetCDF, Zarr or GRIB files of forecasts.",
        },
        "--data": {"required": True},
        "--out": {"metavar": "DIR", "help": "A folder for the report and scores. Without it, they are only printed."},
        "--leads": {"help": "Such as 6h,1d. By default, those of 1, 3, 6, 12, 24, 48 and 72 h that the data verify."},
        "--members": {"help": "The size of a model's ensembles: 8 by default."},
        "--period": {"choices": ["test", "validation"], "default": "test", "help": "The model's period to score."},
        "--start": {"type": str, "metavar": "TIME", "help": "The first initial time. By default, the period's."},
        "--end": {"type": str, "metavar": "TIME", "help": "The last initial time."},
        "--max-starts": {"type": int, "default": 100, "metavar": "N", "help": "Beyond this, score a spread of starts."},
        "--variables": {"type": str, "nargs": "+", "metavar": "NAME", "help": "Those to score. By default, all."},
        "--region": {
            "type": float,
            "nargs": 4,
            "metavar": ("SOUTH", "NORTH", "WEST", "EAST"),
            "help": "Score only the cells within these latitudes and longitudes (or y and x).",
        },
        "--above": cli.BY_NAME | {"help": "Add Brier scores for values above these, in the data's units."},
        "--below": cli.BY_NAME | {"help": "The same for values below these."},
        "--place": {"type": float, "nargs": 2, "metavar": ("LAT", "LON"), "help": "Where the plume is (or Y X)."},
        "--convention": {"choices": ["fair", "andrae"], "default": "fair", "help": "That of the printed scores."},
        "--method": {},
        "--dt": {},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
    }
    cli.run(cli.Parser("evaluate", __doc__, flags), evaluate, argv)
