"""Simulate surface quasi-geostrophic (SQG) turbulence."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cli


def simulate(out: Path, overwrite: bool, **settings: Any) -> None:
    from ..sqg.simulation import simulate_sqg
    from ..storage.claim import claimed
    from ..storage.files import check_dataset_output, write_dataset

    check_dataset_output(out, overwrite)
    with claimed(out):
        write_dataset(simulate_sqg(**settings, progress=True), out, overwrite)
    print(f"Wrote {out}")


def main(argv: Sequence[str] | None = None) -> None:
    flags: cli.Flags = {
        "--out": {"required": True},
        "--trajectories": {"type": int, "default": 4, "help": "Independent runs."},
        "--days": {"type": float, "default": 100, "help": "The length of each run, after its spin-up."},
        "--every": {"type": str, "default": "6h", "help": "The time between saved states: a multiple of 20min."},
        "--spinup-days": {"type": float, "default": 300, "help": "Days to simulate before the first saved state."},
        "--size": {"type": int, "default": 64, "help": "Grid points along each side."},
        "--advection": {"type": float, "default": 2.25, "help": "The factor on the Jacobian. The benchmark has 2.25."},
        "--seed": {},
        "--device": {},
        "--overwrite": {},
    }
    cli.run(cli.Parser("simulate", __doc__, flags), simulate, argv)
