"""Train a model by SDE Matching. With no --data: simulate SQG turbulence, train, score and draw a picture."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from . import cli
from .config import Config
from .evaluate import evaluate

RUNS = Path("runs")
DEMO_DATA = RUNS / "sqg-demo.nc"
DEMO_SIMULATION: dict[str, Any] = {"trajectories": 4, "days": 100, "spinup_days": 80}
DEMO_SCORING: dict[str, Any] = {"leads": "6h,12h,24h,48h", "members": 8, "max_starts": 8}


def train(data: list[str] | None, out: Path | None, overwrite: bool, **settings: Any) -> None:
    config = Config(**settings)

    from . import fit, open_data, save
    from .files import fresh_folder
    from .folder import check_model_output
    from .simulate import simulate

    with fresh_folder(RUNS / ("model" if data else "demo")) if out is None else nullcontext(out) as folder:
        check_model_output(folder, overwrite)
        if not data and not DEMO_DATA.exists():
            print(f"Simulating SQG turbulence. Later runs will reuse {DEMO_DATA}.", flush=True)
            simulate(DEMO_DATA, overwrite=False, device=config.device, **DEMO_SIMULATION)
        save(fit(open_data(data or DEMO_DATA, config.variables), config, progress=True), folder, overwrite)
    print(f"Saved the model in {folder}", flush=True)
    if not data:
        print("\nForecasting held-out states.", flush=True)
        evaluate(folder, [str(DEMO_DATA)], folder, overwrite, config.device, **DEMO_SCORING)


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "--data": {},
        "--out": {"metavar": "DIR", "help": "The model folder to write. By default, a new one under runs/."},
        "--overwrite": {},
        "--config": {"action": "config", "metavar": "FILE", "help": "A YAML or JSON file of these settings."},
    }
    flags |= cli.flags_of(Config())
    flags["--variables"] |= {"type": str, "nargs": "+", "metavar": "NAME"}
    cli.run(cli.new_parser("train", __doc__, flags), train, argv)


if __name__ == "__main__":
    main()
