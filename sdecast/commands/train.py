"""Train a model: SDE Matching, then CRPS through the solver.

With no --data: simulate SQG turbulence, train, score and draw a report.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config.presets import PRESETS, configure
from ..config.settings import Config
from . import cli

RUNS = Path("runs")
DEMO_DATA = RUNS / "sqg-demo.nc"
DEMO_SIMULATION: dict[str, Any] = {"trajectories": 16, "days": 80, "spinup_days": 120}
DEMO_SCORING: dict[str, Any] = {"leads": "6h,12h,24h,48h,96h", "members": 8, "max_starts": 8}


def train(
    data: list[str] | None = None,
    out: Path | None = None,
    preset: str | None = None,
    static: list[str] | None = None,
    every: str | None = None,
    init_from: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> None:
    started = time.monotonic()
    configure(None, preset, **settings)  # Mistakes show before torch is imported.
    if resume and (out is None or overwrite):
        raise ValueError("--resume needs the --out of the run to go on with, and no --overwrite.")

    from ..data.sources import open_data
    from ..model.folder import DESCRIPTION, WEIGHTS, load, save
    from ..storage import checkpoint, ranks
    from ..storage.claim import claimed, protect_inputs
    from ..storage.files import fresh_folder
    from ..training.fit import train_model
    from ..training.origin import inherited
    from .evaluate import evaluate

    with ExitStack() as stack:
        if out is None:
            out = stack.enter_context(ranks.held_by_first(fresh_folder(RUNS / ("model" if data else "demo"))))
        stack.enter_context(ranks.held_by_first(claimed(out)))
        stored = _check_output(out, resume, overwrite)
        source = None if init_from is None else load(init_from, "cpu")
        model_files = [Path(init_from).expanduser() / DESCRIPTION] if init_from else []
        protect_inputs([out / DESCRIPTION, out / WEIGHTS], [*model_files, *(data or ()), *(static or ())])
        config = configure(stored or inherited(source), preset, **settings)
        if not data:
            data_file = ranks.on_first(lambda: _demo_data(config))
            started = time.monotonic()
        paths = data or [str(data_file)]
        own = source is not None and not source.config.subsets and config.variables in (None, source.config.variables)
        dataset = open_data(paths, source.inputs if source and own else _inputs(config), every)
        model = train_model(dataset, config, static, source, out, resume=resume, progress=True, started=started)

        def finish() -> None:
            save(model, out, overwrite=True)
            (out / checkpoint.NAME).unlink()
            print(f"Saved the model in {out}", flush=True)

        ranks.on_first(finish)
    if not data:
        evaluate([str(out)], paths, out, overwrite=True, device=config.device, **DEMO_SCORING)


def _inputs(config: Config) -> list[str] | None:
    """The variables to open, or None for all."""
    return None if config.variables is None else list(dict.fromkeys(config.variables + (config.forcing or [])))


def _check_output(out: Path, resume: bool, overwrite: bool) -> Config | None:
    """Refuse a folder that must not be written. If it holds a run to resume, return that run's settings."""
    from ..model.folder import DESCRIPTION, check_model_output
    from ..storage import checkpoint

    if (out / checkpoint.NAME).exists():
        if resume:
            return Config.from_json(checkpoint.read(out)[0]["config"])
        if not overwrite:
            raise FileExistsError(
                f"{out} holds an unfinished run. Pass --resume to go on, or --overwrite to start anew."
            )
    elif resume and (out / DESCRIPTION).exists():
        raise FileExistsError(f"The run in {out} has finished. To train it further, pass --init-from and a new --out.")
    check_model_output(out, overwrite)
    return None


def _demo_data(config: Config) -> Path:
    from .simulate import simulate

    if not DEMO_DATA.exists():
        print(f"Simulating SQG turbulence. Later runs will reuse {DEMO_DATA}.", flush=True)
        simulate(DEMO_DATA, overwrite=False, device=config.device, **DEMO_SIMULATION)
    return DEMO_DATA


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "--data": {},
        "--out": {"metavar": "DIR", "help": "The model folder to write. By default, a new one under runs/."},
        "--preset": {"type": str, "metavar": "NAME", "help": f"Settings to start from: {', '.join(PRESETS)}."},
        "--config": {},
        "--static": {
            "type": str,
            "nargs": "+",
            "metavar": "PATH",
            "help": "Files of static fields, such as orography.",
        },
        "--every": {"type": str, "metavar": "STEP", "help": "Keep only times this far apart, such as 6h."},
        "--init-from": {"type": str, "metavar": "MODEL", "help": "A model to go on from."},
        "--resume": {"action": "store_true", "help": "Go on with the unfinished run in --out."},
        "--overwrite": {},
    }
    flags |= cli.flags_of(Config())
    for flag in "--variables", "--forcing", "--subsets":
        flags[flag] |= {"type": str, "nargs": "+", "metavar": "NAME"}
    flags["--bounds"] |= cli.BY_NAME
    cli.run(cli.Parser("train", __doc__, flags), train, argv)
