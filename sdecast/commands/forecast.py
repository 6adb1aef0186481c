"""Make an ensemble forecast at any lead times."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cli
from .values import thresholds


def forecast(
    model: str,
    data: list[str],
    init: list[str] | None,
    out: Path,
    device: str,
    above: list[str] | None,
    below: list[str] | None,
    **settings: Any,
) -> None:
    settings |= {"above": thresholds("--above", above), "below": thresholds("--below", below)}

    from ..config.times import show_span
    from ..data.axes import at_times, times_of
    from ..data.opening import find_files
    from ..data.sources import open_data
    from ..forecasting.schedule import parse_inits
    from ..forecasting.writing import write_forecast
    from ..model.folder import load
    from ..storage import ranks
    from ..storage.claim import protect_inputs
    from ..storage.files import check_dataset_output

    check_dataset_output(out, settings["overwrite"] or settings["resume"])
    loaded = load(model, device)
    protect_inputs([out], [model, *find_files(data, loaded.layout.names)])
    dataset = open_data(data, loaded.layout.names, keep_names=True)
    available = times_of(dataset)
    times = parse_inits(init, available) if init else available[[available.argmax()]]
    write_forecast(loaded, at_times(dataset, times), out, **settings, progress=True)
    if ranks.rank() == 0:
        print(f"Wrote {out}: {settings['members']} members from {show_span(times)}")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "model": {},
        "--data": {"required": True},
        "--init": {
            "type": str,
            "nargs": "+",
            "metavar": "TIME",
            "help": "Initial times, or ranges such as 2021-05-01..2021-05-09/12h. By default, the data's last time.",
        },
        "--leads": {"default": "6h,12h,1d,2d,3d"},
        "--members": {"default": 24},
        "--out": {"required": True},
        "--keep": {
            "type": str,
            "nargs": "*",
            "default": ["members"],
            "metavar": "WHAT",
            "help": "Any of members, mean and spread.",
        },
        "--above": cli.BY_NAME | {"help": "Also write the probability of a value above these, in the data's units."},
        "--below": cli.BY_NAME | {"help": "The same for a value below these."},
        "--method": {},
        "--dt": {},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
        "--resume": {"action": "store_true", "help": "Go on from where the same forecast stopped."},
        "--config": {},
    }
    cli.run(cli.Parser("forecast", __doc__, flags), forecast, argv)
