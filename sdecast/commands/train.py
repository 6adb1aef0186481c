"""Train a model: SDE Matching, then CRPS through the solver.

With no --data: simulate SQG turbulence, train, score and draw a report.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config.presets import PRESETS, configure
from ..config.settings import Config
from . import cli

RUNS = Path("runs")
DEMO_DATA = RUNS / "sqg-demo.nc"
DEMO_SIMULATION: dict[str, Any] = {"trajectories": 8, "days": 60, "spinup_days": 120}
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
    configure(None, preset, **settings)  # Mistakes show before torch is imported.
    if resume and (out is None or overwrite):
        raise ValueError("--resume needs the --out of the run to go on with, and no --overwrite.")

    from ..data.sources import open_data
    from ..model.folder import load, save
    from ..storage import checkpoint, ranks
    from ..storage.files import fresh_folder
    from ..training.fit import fit, inherited
    from .evaluate import evaluate

    with ExitStack() as stack:
        if out is None:
            out = ranks.on_first(lambda: stack.enter_context(fresh_folder(RUNS / ("model" if data else "demo"))))
        stored = _claim(out, resume, overwrite)
        source = None if init_from is None else load(init_from, "cpu")
        config = configure(stored or inherited(source), preset, **settings)
        paths = data or [str(ranks.on_first(lambda: _demo_data(config)))]
        dataset = open_data(paths, source.layout.names if source else config.variables, every)
        if overwrite:
            ranks.on_first(lambda: (out / checkpoint.NAME).unlink(missing_ok=True))
        model = fit(dataset, config, static=static, init_from=source, checkpoints=out, progress=True)

        def finish() -> None:
            save(model, out, overwrite=True)
            (out / checkpoint.NAME).unlink()
            print(f"Saved the model in {out}", flush=True)

        ranks.on_first(finish)
    if not data:
        evaluate(out, paths, out, overwrite=True, device=config.device, **DEMO_SCORING)


def _claim(out: Path, resume: bool, overwrite: bool) -> Config | None:
    """Refuse a folder that must not be written. If it holds a run to resume, return that run's settings."""
    from ..model.folder import DESCRIPTION, check_model_output
    from ..storage import checkpoint

    if (out / checkpoint.NAME).exists():
        if resume:
            return Config(**checkpoint.read(out)[0]["config"])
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
    flags["--variables"] |= {"type": str, "nargs": "+", "metavar": "NAME"}
    cli.run(cli.Parser("train", __doc__, flags), train, argv)
