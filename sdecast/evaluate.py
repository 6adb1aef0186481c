"""Score a model's forecasts, beside persistence and climatology."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cli


def evaluate(model: Path, data: list[str], out: Path | None, overwrite: bool, device: str, **settings: Any) -> None:
    from . import load, open_data, score
    from .verification.report import PICTURE, TABLE, check_report_output, score_table, write_report

    if out is not None:
        check_report_output(out, overwrite)
    loaded = load(model, device)
    dataset = open_data(data, loaded.layout.names)
    scores = score(loaded, dataset, **settings, progress=True)
    print(score_table(scores))
    if out is not None:
        write_report(scores, loaded, dataset, out, overwrite)
        print(f"\nWrote {out / TABLE} and {out / PICTURE}")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "model": {},
        "--data": {"required": True},
        "--out": {
            "metavar": "DIR",
            "help": "A folder for the scores and a picture. Without it, they are only printed.",
        },
        "--leads": {"help": "Such as 6h,1d. By default, those of 1, 3, 6, 12, 24, 48 and 72 h that the data verify."},
        "--members": {"default": 8},
        "--start": {"type": str, "metavar": "TIME", "help": "The first initial time. By default, the test period's."},
        "--end": {"type": str, "metavar": "TIME", "help": "The last initial time."},
        "--max-starts": {"type": int, "default": 100, "metavar": "N", "help": "Beyond this, score a spread of times."},
        "--dt": {},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
    }
    cli.run(cli.new_parser("evaluate", __doc__, flags), evaluate, argv)


if __name__ == "__main__":
    main()
