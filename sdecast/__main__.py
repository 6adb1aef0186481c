"""The `sdecast` script."""

import argparse
import sys
from collections.abc import Sequence

from .commands import evaluate, forecast, prepare, simulate, train

COMMANDS = {"prepare": prepare, "train": train, "forecast": forecast, "evaluate": evaluate, "simulate": simulate}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="sdecast", description="Ensemble weather forecasts from a Neural SDE.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    COMMANDS[parser.parse_args(argv[:1]).command].main(argv[1:])


if __name__ == "__main__":
    main()
