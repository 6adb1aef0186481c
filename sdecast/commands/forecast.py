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
    forcing: list[str] | None,
    boundary: list[str] | None,
    place: list[float] | None,
    above: list[str] | None,
    below: list[str] | None,
    **settings: Any,
) -> None:
    settings |= {"above": thresholds("--above", above), "below": thresholds("--below", below)}
    if place and len(place) % 2:
        raise ValueError(f"--place has {len(place)} numbers, but takes pairs of latitude and longitude, as in 51.5 0.")
    places = list(zip(place[::2], place[1::2], strict=True)) if place else None

    from ..data.axes import at_times, times_of
    from ..data.opening import find_files
    from ..data.sources import open_data
    from ..forecasting.schedule import parse_inits
    from ..model.folder import load
    from ..model.writing import write_forecast
    from ..storage import ranks
    from ..storage.claim import protect_inputs
    from ..storage.files import check_dataset_output

    check_dataset_output(out, settings["overwrite"] or settings["resume"])
    loaded = load(model, device)
    layout, blueprint = loaded.layout, loaded.dynamics.blueprint
    protect_inputs([out], find_files([*data, *(forcing or ()), *(boundary or ())], loaded.inputs))
    dataset = open_data(data, layout.names, keep_names=True)
    if forcing or blueprint.forcing:
        settings["forcing"] = _open_given(forcing or data, loaded.inputs[len(layout.names) :], "forcing")
    if boundary or blueprint.config.boundary:
        settings["boundary"] = _open_given(boundary, layout.names, "boundary") if boundary else dataset
    available = times_of(dataset, layout.calendar)
    times = parse_inits(init, available, layout.calendar) if init else available[[available.argmax()]]
    initial = at_times(dataset, times, layout.calendar)
    write_forecast(loaded, initial, out, places=places, past=dataset, **settings, progress=True)
    if ranks.rank() == 0:
        print(f"Wrote {out}: {settings['members']} members from {layout.calendar.span(times)}")


def _open_given(paths: list[str], names: list[str], what: str) -> Any:
    """A forecast as it is, or else data joined by their valid times."""
    from ..data.opening import find_files, open_parts
    from ..data.sources import open_data
    from ..forecasting.given import is_forecast

    try:
        files = find_files(paths, names)
        parts = open_parts(files[0]) if len(files) == 1 else []
        return parts[0] if len(parts) == 1 and is_forecast(parts[0]) else open_data(paths, names)
    except ValueError as error:
        raise ValueError(f"The {what} cannot be read: {error}") from error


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
        "--forcing": cli.FLAGS["--data"] | {"help": "The model's forcing at every lead. By default, --data."},
        "--boundary": cli.FLAGS["--data"] | {"help": "Data or a forecast for the outer cells. By default, --data."},
        "--place": {
            "type": float,
            "nargs": "+",
            "action": cli.Gather,
            "metavar": "LAT LON",
            "help": "Write only these points (on a plane, Y X).",
        },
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
