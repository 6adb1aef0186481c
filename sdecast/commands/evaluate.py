"""Score a model or a forecast file, beside persistence and climatology, and write a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cli


def evaluate(
    model: str | Path,
    data: list[str],
    out: Path | None,
    overwrite: bool,
    device: str,
    convention: str = "fair",
    **settings: Any,
) -> None:
    from ..report.tables import score_table
    from ..report.writing import NETCDF, PAGE, PICTURE, TABLE, check_report_output, write_report
    from ..storage import ranks
    from ..verification.inputs import open_inputs
    from ..verification.score import score

    if out is not None:
        check_report_output(out, overwrite)
    scores = score(*open_inputs(str(model), data, settings.get("variables"), device), **settings, progress=True)
    if ranks.rank() > 0:
        return
    print(score_table(scores, convention), flush=True)
    if out is not None:
        write_report(scores, out, overwrite, name=Path(model).absolute().name)
        print(f"\nWrote {out / PAGE}, with {PICTURE}, {TABLE} and {NETCDF} beside it")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "model": {
            "type": str,
            "help": "A training run's --out folder, a packaged model, or a NetCDF, Zarr or GRIB file of forecasts.",
        },
        "--data": {"required": True},
        "--out": {"metavar": "DIR", "help": "A folder for the report and scores. Without it, they are only printed."},
        "--leads": {"help": "Such as 6h,1d. By default, those of 1, 3, 6, 12, 24, 48 and 72 h that the data verify."},
        "--members": {"help": "The size of a model's ensembles: 8 by default."},
        "--period": {"choices": ["test", "validation"], "default": "test", "help": "The model's period to score."},
        "--start": {"type": str, "metavar": "TIME", "help": "The first initial time. By default, the period's."},
        "--end": {"type": str, "metavar": "TIME", "help": "The last initial time."},
        "--max-starts": {"type": int, "default": 100, "metavar": "N", "help": "Beyond this, score a spread of starts."},
        "--variables": {"type": str, "nargs": "+", "metavar": "NAME", "help": "Those of a forecast file to score."},
        "--place": {"type": float, "nargs": 2, "metavar": ("LAT", "LON"), "help": "Where the plume is (or Y X)."},
        "--convention": {"choices": ["fair", "andrae"], "default": "fair", "help": "That of the printed scores."},
        "--method": {},
        "--dt": {},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
    }
    cli.run(cli.Parser("evaluate", __doc__, flags), evaluate, argv)
