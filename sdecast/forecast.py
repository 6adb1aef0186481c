"""Make an ensemble forecast at any lead times."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cli


def forecast(
    model: Path, data: list[str], init: list[str] | None, out: Path, overwrite: bool, device: str, **settings: Any
) -> None:
    import numpy as np

    from . import load, open_data
    from .data.layout import times_of
    from .data.series import at_times
    from .data.sources import expand
    from .files import check_dataset_output, write_dataset
    from .times import parse_time, show_span

    check_dataset_output(out, overwrite)
    if out.exists() and any(out.samefile(file) for path in data for file in expand(path)):
        raise ValueError(f"{out} is one of the --data files. Choose another name for the forecast.")
    loaded = load(model, device)
    dataset = open_data(data, loaded.layout.names)
    asked = [parse_time(time.strip(), "--init") for text in init or () for time in text.split(",")]
    times = np.unique(asked or [times_of(dataset).max()])
    write_dataset(loaded.forecast(at_times(dataset, times), **settings, progress=True), out, overwrite)
    print(f"Wrote {out}: {settings['members']} members from {show_span(times)}")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "model": {},
        "--data": {"required": True},
        "--init": {"type": str, "nargs": "+", "metavar": "TIME", "help": "Initial times. By default, the data's last."},
        "--leads": {"default": "6h,12h,1d,2d,3d"},
        "--members": {"default": 24},
        "--out": {"required": True},
        "--method": {},
        "--dt": {},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
    }
    cli.run(cli.new_parser("forecast", __doc__, flags), forecast, argv)


if __name__ == "__main__":
    main()
