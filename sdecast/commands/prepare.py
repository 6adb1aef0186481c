"""Select, regrid and check weather data, and write a store that training reads at random."""

from collections.abc import Sequence
from typing import Any

from . import cli


def prepare(source: list[str], out: str, **settings: Any) -> None:
    from ..config.times import commonest_step, show_duration
    from ..data.axes import times_of
    from ..data.layout import Layout
    from ..data.preparation import prepare_data
    from ..data.static import static_fields

    store = prepare_data(source, out, **settings, progress=True)
    layout = Layout.of(store)
    times = times_of(store, layout.calendar)
    rows, columns = layout.grid.shape
    print(f"Wrote {out} ({store.nbytes / 1e6:,.1f} MB): {', '.join(layout.channels)} on a {rows}x{columns} grid")
    spacing = ""
    if len(times) > 1:
        step = commonest_step(times)
        spacing = f", {show_duration(step)} apart, with {(times[1:] - times[:-1] != step).sum():,} gap(s)"
    print(f"Times: {len(times):,}, {layout.calendar.span(times)}{spacing}")
    if layout.masked:
        print(f"Masked: {1 - layout.valid.mean():.1%} of the cells")
    print(f"Static fields: {', '.join(static_fields(store)) or 'none'}")


def main(argv: Sequence[str] | None = None) -> None:
    text: dict[str, Any] = {"type": str}
    flags: cli.Flags = {
        "source": text | {"nargs": "+", "metavar": "SOURCE", "help": "Files, folders, Zarr stores, patterns or URLs."},
        "--out": text | {"required": True, "metavar": "STORE", "help": "The store, whose name ends in .zarr."},
        "--variables": text | {"nargs": "+", "metavar": "NAME", "help": "Such as z500,t850,t2m. By default, all."},
        "--start": text | {"metavar": "TIME", "help": "The first time to keep."},
        "--end": text | {"metavar": "TIME", "help": "The last time to keep. A year, month or day counts whole."},
        "--every": text | {"metavar": "STEP", "help": "Keep only times this far apart, such as 6h."},
        "--resolution": {"type": float, "metavar": "DEGREES", "help": "Regrid to WeatherBench's grid, such as 5.625."},
        "--like": text | {"metavar": "FILE", "help": "Regrid to the grid of this file."},
        "--static": text | {"nargs": "+", "metavar": "PATH", "help": "Static fields. By default, the source's own."},
        "--overwrite": {},
    }
    cli.run(cli.Parser("prepare", __doc__, flags), prepare, argv)
